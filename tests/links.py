"""Given speeds in place of the measured ones, so that a plan does not depend on the machine or on how busy it is."""

import contextlib

import pytest

from swaprt.driver import calibration, hardware
from swaprt.plan.problem import Link
from swaprt.profiler import optimizers
from swaprt.swap.memory import Memory

FAST, SLOW = Link(1e-6, 1e12), Link(1e-6, 1e7)


@contextlib.contextmanager
def linked(job, link):
    world = job._world
    known = hardware.Hardware(hardware.NOMINAL_CPU, hardware.NOMINAL_CPU, [1.0] * job.world_size, link, link)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(hardware.known, world, known)
        patch.setattr(calibration, "later_samples", lambda _: [])
        patch.setattr(calibration, "allocation_seconds", lambda *_: 0.0)
        patch.setattr(optimizers, "best_time", lambda *_, **__: 1e-3)
        patch.setattr("os.cpu_count", lambda: job.world_size)  # spare cores would hide swapping
        yield


@contextlib.contextmanager
def swap_speed(bandwidth):
    """As assumed for the first plan, and as measured for the next."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SWAP_BANDWIDTH", "DISK_BANDWIDTH"):
            patch.setattr(f"swaprt.build.{name}", bandwidth)
        patch.setattr(Memory, "bandwidth", lambda _: bandwidth)
        yield
