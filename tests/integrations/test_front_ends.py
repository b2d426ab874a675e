"""Front ends by their own commands. LLaMA-Factory pins its libraries, so its tests skip unless it is installed."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import TESTS, environment
from ranks import SWAPRT
from test_unchanged import KINDS, TRAINING, WAYS, assert_same_training, compare, contents, resuming, sources  # noqa: F401

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent


def test_trl_sft(tmp_path, sources):  # noqa: F811
    def command(output, checkpoint):
        given = ["--model_name_or_path", "model", "--dtype", "float32", "--output_dir", output, *TRAINING]
        return [BIN / "trl", "sft", *given, *KINDS["sft"], *WAYS["lora"], *resuming(checkpoint)]

    compare(tmp_path, sources, command, ["--replicas", "1"], first=sources / "model")


@pytest.mark.skipif(not importlib.util.find_spec("llamafactory"), reason="needs LLaMA-Factory")
@pytest.mark.parametrize("kind", ["lora", "qlora", "dpo"])
def test_llama_factory(tmp_path, kind):
    def run(*command):
        done = subprocess.run(list(map(str, command)), env=environment(tmp_path), capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()[-5000:]
        return done.stderr.decode()

    def train(name, start, *more):
        said = run(*start, "train", tmp_path / f"{kind}.yaml", f"output_dir={tmp_path / name}", *more)
        logs = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"][:-1]
        return said, logs, *contents(tmp_path / name)

    run(sys.executable, TESTS / "scripts/front_ends/llama_factory.py", tmp_path)
    split = [*SWAPRT, "run", "--nproc", 2, "--replicas", 1, "llamafactory-cli"]
    (_, logs, names, _, weights), (said, own_logs, own_names, _, own) = (
        train("plain", [BIN / "llamafactory-cli"]),
        train("split", split),
    )
    assert "Plan:" in said and "take turns" not in said and own_names == names
    assert own_logs == [pytest.approx(entry, rel=2e-3, abs=1e-4) for entry in logs]
    assert_same_training(own, weights, {}, 0.01)
    resumed = train("resumed", split, f"resume_from_checkpoint={tmp_path / 'split/checkpoint-2'}")[-1]
    assert_same_training(resumed, weights, {}, 0.01)
