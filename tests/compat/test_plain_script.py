"""A script for one process, with two lines added, gives the same numbers and files."""

import json
import subprocess
import sys

import pytest
import torch
from jobs import TESTS, environment, swaprt
from safetensors.torch import load_file
from torch.testing import assert_close

SCRIPT = TESTS / "scripts/plain_script.py"


def results(folder, output):
    numbers = [json.loads(line.partition("numbers ")[2]) for line in output.splitlines() if "numbers [" in line]
    files = {
        path.name: load_file(path) if path.suffix == ".safetensors" else path.read_text()
        for path in (folder / "model").iterdir()
    }
    return numbers, [torch.load(path, weights_only=True) for path in folder.glob("*.pt")], files


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [2, 3])
def test_two_lines_added(tmp_path, nproc):
    plain, split = tmp_path / "plain", tmp_path / "split"
    lines = SCRIPT.read_text().splitlines()
    assert sum(line.startswith("swaprt.") for line in lines) == 2
    source = "\n".join(line for line in lines if "swaprt" not in line)
    alone = subprocess.check_output(
        [sys.executable, "-c", source, plain], env=environment(tmp_path), text=True, timeout=200
    )
    done = swaprt(tmp_path, "launch", "--nproc", nproc, SCRIPT, split)
    assert done.returncode == 0, done.stderr

    numbers, states, files = results(split, done.stdout)
    expected_numbers, expected_states, expected_files = results(plain, alone)
    assert_close(numbers, expected_numbers * nproc, rtol=1e-4, atol=1e-5)
    assert_close(states, expected_states * nproc, rtol=1e-3, atol=1e-5)
    assert_close(files.pop("model.safetensors"), expected_files.pop("model.safetensors"), rtol=1e-3, atol=1e-5)
    assert files == expected_files
