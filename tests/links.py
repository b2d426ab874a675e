"""Links of a given speed in place of the measured ones, so that a plan does not depend on how busy the machine is."""

import contextlib

import pytest

from swaprt.driver import hardware
from swaprt.plan.problem import Link

FAST, SLOW = Link(1e-6, 1e12), Link(1e-6, 1e7)


@contextlib.contextmanager
def linked(job, link):
    world = job._world
    known = hardware.Hardware(hardware.NOMINAL_CPU, hardware.NOMINAL_CPU, [1.0] * job.world_size, link, link)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(hardware.known, world, known)
        yield
