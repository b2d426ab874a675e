"""The seam at which a feature joins the calls that run the model. `build` lists the features of a pipeline.

    begin ── note ── the opening exchange ── agreed ── divide ── shape ── run ── attempt, once or more

Each step goes through the features in their order. What a feature needs inside the executor, it gives the call as a
`Rider`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from swaprt.driver.attempts import Attempts
from swaprt.runtime.call import Call
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Program
from swaprt.runtime.results import Collector
from swaprt.runtime.runner import Outcome
from swaprt.state.side_state import SideState
from swaprt.support.signatures import BatchFunction, Function

Notes = Sequence[Any]  # one feature's, by rank


@dataclass
class Request:
    """What the script asks for, before the ranks have agreed on it."""

    name: str
    function: BatchFunction
    batch: object
    training: bool
    loss_weight: Function | None = None
    scale: Callable[[], float] = lambda: 1.0
    gives_a_loss: bool = False  # so the script sees nothing of single rows
    backward_later: bool = False
    whole: Microbatch | None = None  # the batch, if the script calls the model itself
    reopened: bool = False


class Reopen(Exception):
    """On all ranks: a call that gives a loss has left no trace, and is to be asked for again."""


class Feature:
    """Every rank calls each method, which does nothing unless it is overridden."""

    def start(self, example: object) -> None:
        """Once, when the first plan is in force."""

    def begin(self, request: Request, side: SideState) -> None:
        """It may change the request. It must not talk to other ranks, and neither must the next two."""

    def note(self, request: Request, parts: list[Microbatch], program: Program | None) -> object:
        """Plain data for the opening exchange. The first microbatch has this `program`, unless it needs a new one."""
        return None

    def lets_layers_move(self) -> bool:
        return True

    def agreed(self, request: Request, notes: Notes, until_the_end: contextlib.ExitStack) -> None:
        pass

    def divide(
        self, request: Request, parts: list[Microbatch], notes: Notes, call_on: Callable[[list[Microbatch]], Call]
    ) -> list[Microbatch]:
        return parts

    def shape(self, call: Call, request: Request, notes: Notes) -> Call:
        return call

    def run(self, call: Call, attempts: Attempts) -> Outcome | None:
        """None leaves the call to the later features."""
        return None

    def attempt(self, call: Call, collector: Collector, alone: Callable[[Call], Outcome]) -> Outcome | None:
        """The same for one attempt. `alone` makes an ordinary one."""
        return None
