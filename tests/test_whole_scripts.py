"""Features together give one process's numbers. See whole_scripts.py."""

import pytest
from ranks import on_ranks, worst_of
from torch.testing import assert_close
from twins import shared_folder
from whole_scripts import Script


def fault(job, seed):
    def compare():
        assert_close(script.run(), expected, rtol=1e-6, atol=1e-9)

    with shared_folder(job) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("swaprt.driver.calibration.ROUNDS", 1)
        expected = Script(seed, job.world_size, folder, split=False).run()
        script = Script(seed, job.world_size, folder, split=True)
        text = worst_of(job, compare)[1]
    return text and f"seed {seed}: {script.done}\n{text}"


def sweep(job, seeds):
    faults = "".join([fault(job, seed) for seed in seeds])
    assert not faults, faults


@on_ranks(2, rig="cpu")
def test_a_few(job):
    sweep(job, range(4))


@on_ranks(2, rig="cpu")
def test_a_replicas_own_call_adds_to_a_loaded_gradient_that_is_swapped_out(job):
    sweep(job, [246])


@on_ranks(slow=[2], rig="cpu", first=range(0, 450, 50))
def test_many(job, first):
    sweep(job, range(first, first + 50))


@on_ranks(slow=[3], rig="cpu")
def test_on_three_ranks(job):
    sweep(job, range(450, 500))
