"""Repeats a call that has run out of memory, under plans that take less, so a wrong estimate costs only seconds."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace

from swaprt.comm.world import World
from swaprt.driver.attempts import Attempts
from swaprt.driver.driver import Driver
from swaprt.driver.features import Feature
from swaprt.plan.revise import Change
from swaprt.resilience.additions import Additions
from swaprt.runtime.call import Call
from swaprt.runtime.runner import Outcome, Shortage

ATTEMPTS = 6


class Repeating(Feature):
    def __init__(self, driver: Driver, world: World) -> None:
        self._driver, self._world = driver, world

    def run(self, call: Call, attempts: Attempts) -> Outcome | None:
        if call.graphs is None and call.stream and self._driver.planner.is_planned_for(call.function, call.training):
            return _until_it_fits(self._driver, self._world, call, attempts)
        return None


def _until_it_fits(driver: Driver, world: World, call: Call, attempts: Attempts) -> Outcome:
    """If no plan helps, the first one is back in force, and the error is raised."""
    gradients, first, unchanged = attempts.gradients, driver.blueprint, False
    riders = (*call.riders, Additions(gradients.earlier)) if gradients.earlier else call.riders
    call = replace(call, repeatable=True, riders=riders)
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return attempts.until_recorded(call)
        except Shortage as shortage:
            ranks, error = shortage.ranks, shortage.error
        gradients.clear_fresh()
        world.device.return_freed_memory()
        if attempt == ATTEMPTS or any(world.exchange("looking for hooks", bool, gradients.used_by_hooks())):
            break
        if not driver.tighten(ranks):
            if unchanged:
                break
            unchanged = True  # the memory that has just been freed may be enough
        _tell(world.is_main, ranks, call.step)
        numbers = list[int | None](program.number for program in call.programs)
        call = replace(call, programs=driver.adapter.programs(call.function, call.training, call.microbatches, numbers))
    if driver.blueprint.limits != first.limits:
        driver.swap_in(driver.planner.changed(replace(driver.blueprint, limits=first.limits), Change()))
    raise error


def _tell(is_main: bool, short: Sequence[int], step: int) -> None:
    if is_main:
        message = f"swaprt: rank {short[0]} ran out of memory at step {step}. Repeating the step with less."
        print(message, file=sys.stderr, flush=True)
