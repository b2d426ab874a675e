"""The examples, as users run them."""

import subprocess
import sys

import fake_gpus
import pytest
from jobs import TESTS
from ranks import CPU, GPU, ROOT, SWAPRT
from safetensors.torch import load_file


def launch(env, *args):
    command = [*SWAPRT, "launch", "--nproc", "2", "--share-gpus", *map(str, args)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return done.stdout


def require(model, env):
    import huggingface_hub

    if env.get("HF_HUB_OFFLINE") and not huggingface_hub.try_to_load_from_cache(model, "model.safetensors"):
        pytest.skip(f"{model} is not in the cache")


@pytest.mark.timeout(1600)
@pytest.mark.parametrize(
    "device",
    [pytest.param(d, marks=pytest.mark.gpu if d == "gpu" else pytest.mark.slow) for d in ("cpu", "late", "gpu")],
)
def test_smollm2_matches_one_process(device):
    env, script = GPU if device == "gpu" else CPU, [ROOT / "examples/finetune_smollm2.py", "--compare"]
    require("HuggingFaceTB/SmolLM2-135M-Instruct", env)
    script += [] if device == "gpu" and not fake_gpus.ACTIVE else ["--steps", 3, "--batch-size", 4, "--length", 64]
    output = launch(env, *[TESTS / "scripts/on_late_device.py"] * (device == "late"), *script)
    assert f"On {'cuda' if device == 'gpu' else 'cpu'}, the losses differ by at most 0." in output


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_the_demo_learns(device):
    env = GPU if device == "gpu" else CPU
    require("distilbert/distilgpt2", env)
    words = launch(env, ROOT / "examples/finetune_gpt2.py", "--steps", 6).split()
    assert float(words[-2]) < float(words[-4])


@pytest.mark.slow
def test_a_plain_process_answers_with_the_adapter_that_sft_trained(tmp_path):
    script = ROOT / "examples/sft_lora.py"
    assert launch(CPU, script, tmp_path, "--steps", 2).count("'grad_norm'") == 2
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())
    command = [sys.executable, script, tmp_path, "--ask", "What does assert do in Python?"]
    assert "assert" in subprocess.run(command, env=CPU, capture_output=True, text=True, timeout=300, check=True).stdout


@pytest.mark.slow
def test_qlora_learns(tmp_path):
    words = launch(CPU, ROOT / "examples/qlora.py", tmp_path, "--steps", 3, "--length", 32).split()
    assert float(words[-1]) < float(words[-3])
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())


@pytest.mark.slow
def test_the_lightning_module_learns(tmp_path):
    words = launch(CPU, ROOT / "examples/lightning_module.py", tmp_path, "--steps", 2).split()
    assert float(words[-1]) < float(words[-3])
    assert list(tmp_path.rglob("*.ckpt"))
