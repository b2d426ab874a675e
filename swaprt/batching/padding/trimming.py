"""How dropping padding joins a pipeline: as its divider, as a feature of its calls, and as a rider of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from swaprt.batching.padding import masks
from swaprt.batching.padding.masks import BEST, UNPADDED, UNTRIMMED, Padding, Traits, Trim
from swaprt.batching.padding.proofs import Proofs
from swaprt.comm.world import World
from swaprt.driver.dividing import Divider, Fails
from swaprt.driver.driver import Driver
from swaprt.driver.features import Feature, Notes, Reopen, Request
from swaprt.driver.settings import Settings
from swaprt.errors import UsageError
from swaprt.runtime.call import Call, Rider
from swaprt.runtime.microbatches import Microbatch, Microbatches
from swaprt.runtime.program import Program
from swaprt.runtime.watch import GuardFailure
from swaprt.split.record import Record
from swaprt.split.tape import TapeEntry
from swaprt.state.findings import Findings
from swaprt.state.side_state import SideState
from swaprt.weights.store import Weights


def divider_for(settings: Settings) -> type[Divider]:
    return _Suggesting if settings.padding is None else _Trimmer


def features_for(driver: Driver, weights: Weights) -> list[Feature]:
    divider = driver.planner.divider
    return [_Trimming(driver, weights, divider)] if isinstance(divider, _Trimmer) else []


class _Suggesting(Divider):
    def hints(self, example: object, count: int) -> list[str]:
        return [] if self._settings.loss_fn is None else masks.hint(example, count)


class _Trimmer(Divider):
    is_even = False

    def __init__(self, world: World, settings: Settings, fails: Fails) -> None:
        super().__init__(world, settings, fails)
        self.padding = Padding(cast(str, settings.padding))
        self.trim = UNTRIMMED if self.padding.tentative else BEST  # the way that is proved for the latest batch

    def split(self, batch: object, count: int) -> list[Microbatch]:
        return self.padding.split(batch, count, self.trim)

    def check(self, example: object) -> None:
        self.padding.require_mask(example)

    def narrowed(self, whole: Microbatch, parts: list[Microbatch]) -> tuple[list[Microbatch], Rider] | None:
        if self.trim == UNTRIMMED:
            return None
        trimmed = [self.padding.trimmed(part, self.trim.margin, left=False) for part in parts]
        if sum(map(Microbatch.elements, trimmed)) == sum(map(Microbatch.elements, parts)):
            return None
        return trimmed, _OnTheProvedPath((self.padding.traits([whole]), self.trim))

    def _explain(self, error: Exception, fails: Fails, batch: object, parts: Sequence[Microbatch]) -> None:
        trimmed = [part for part in parts if part.as_given() is not part]
        if trimmed and fails(shortest := min(trimmed, key=Microbatch.elements)) and not fails(shortest.as_given()):
            raise UsageError(
                f"The loss function raises {type(error).__name__} once a microbatch's padding is dropped, and not "
                "with it. Remove padding= from Pipeline's arguments."
            ) from error
        super()._explain(error, fails, batch, parts)


class _Regrouped(Rider):
    """The rows have been sorted by length, which is proved harmless only on the recorded path."""

    needs_checks = True

    def after_setback(self, call: Call, start_over: Callable[[], bool]) -> Call:
        if start_over():
            raise Reopen
        return call


@dataclass(frozen=True)
class _OnTheProvedPath(Rider):
    """The microbatches have lost padding. On any other path they get it back."""

    kind: tuple[Traits, Trim] | None = None  # of the batch, for a caller that checks each kind once
    needs_checks = True

    def check_path(self, tape: Sequence[TapeEntry], record: Record) -> None:
        if [entry[0] for entry in tape] != record.keys[:-1]:
            raise GuardFailure("the function has left the path on which its padding does not matter", Findings())

    def after_setback(self, call: Call, start_over: Callable[[], bool]) -> Call:
        others = tuple(rider for rider in call.riders if rider is not self)
        return replace(call, microbatches=[part.as_given() for part in call.microbatches], riders=others)


class _Trimming(Feature):
    def __init__(self, driver: Driver, weights: Weights, divider: _Trimmer) -> None:
        self._driver, self._weights, self._divider = driver, weights, divider
        self._proofs = Proofs(driver, weights, divider.padding)

    def start(self, example: object) -> None:
        """Say at once if the padding has to stay."""
        call = self._driver.call_on_the_example()
        if len({part.signature() for part in call.microbatches}) == 1:  # otherwise the first step checks it
            self._divider.trim = self._proofs.way(call, example)

    def begin(self, request: Request, side: SideState) -> None:
        if request.gives_a_loss:
            request.batch = masks.on_the_host(request.batch, self._weights.world.device)

    def note(self, request: Request, parts: list[Microbatch], program: Program | None) -> bool:
        """Whether this rank would let rows change microbatches. With earlier gradients it could not start over."""
        return not request.reopened and not (request.training and self._weights.by_gradient()[1])

    def divide(
        self, request: Request, parts: list[Microbatch], notes: Notes, call_on: Callable[[list[Microbatch]], Call]
    ) -> list[Microbatch]:
        if not request.gives_a_loss:
            return parts
        self._divider.trim = self._proofs.way(call_on(parts), request.batch, all(notes))
        with torch.set_grad_enabled(request.training):
            return parts if self._divider.trim is UNPADDED else self._divider.split(request.batch, len(parts))

    def shape(self, call: Call, request: Request, notes: Notes) -> Call:
        divided = request.gives_a_loss and len(call.microbatches) > 1 and not isinstance(request.batch, Microbatches)
        if divided and self._divider.trim.regroup:
            call.riders += (_Regrouped(),)
        if any(part.elements() < part.as_given().elements() for part in call.microbatches):
            call.riders += (_OnTheProvedPath(),)
        return call
