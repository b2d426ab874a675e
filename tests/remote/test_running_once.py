"""A script that runs once gets one process's results, whatever it does with its models."""

import subprocess
import sys

import pytest
import torch
from jobs import TESTS, environment
from ranks import GPU, SWAPRT
from torch.testing import assert_close

SCRIPT = TESTS / "scripts/unchanged/habits.py"
SLOWEST = "a_compiled_model", "optimizers_of_its_own_and_closures"
CASES = [line[4:-3] for line in SCRIPT.read_text().split("@case\n")[1:] for line in line.splitlines()[:1]]
slow = pytest.mark.slow


def assert_alike(found, expected, place):
    if isinstance(expected, dict | list):
        assert len(found) == len(expected), place
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(found[key], expected[key], f"{place}[{key!r}]")
    elif isinstance(expected, str | None):
        assert found == expected, place
    else:
        assert_close(found, expected, rtol=1e-3, atol=2e-5, msg=lambda text: f"{place}: {text}")


def compare(folder, cases, flags, variables):
    def run(name, *start):
        command = [*start, SCRIPT, folder / name, *cases]
        done = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr[-5000:]
        return torch.load(folder / name), done.stderr

    (expected, _), (found, said) = run("plain", sys.executable), run("split", *SWAPRT, "run", *flags)
    errors = [f"{name}: {own['error']}" for side in (expected, found) for name, own in side.items() if "error" in own]
    assert not errors, "\n".join(errors)
    assert [part.count("\nPlan:") > 0 for part in said.split("case ")[1:]] == [True] * len(cases)
    assert_alike(found, expected, "")


def test_on_two_ranks(tmp_path):
    cases = [name for name in CASES if name not in SLOWEST]
    compare(tmp_path, cases, ["--nproc", 2, "--memory-budget", "10MiB"], environment(tmp_path))


@slow
@pytest.mark.parametrize("flags", ["--nproc 1", "--nproc 3", "--nproc 2 --schedule gpipe --recompute script"])
def test_with_other_flags(tmp_path, flags):
    compare(tmp_path, CASES, flags.split(), environment(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("budget", ["10MiB", pytest.param("1GiB", marks=slow)])
def test_a_scripts_habits_on_gpus(tmp_path, budget):
    variables = environment(tmp_path) | {"CUDA_VISIBLE_DEVICES": GPU.get("CUDA_VISIBLE_DEVICES", "0,1")}
    cases = [name for name in CASES if name not in SLOWEST]
    compare(tmp_path, cases, ["--nproc", 2, "--share-gpus", "--memory-budget", budget], variables)
