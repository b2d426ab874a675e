"""Keeps a pipeline's mirrors up to date through each call, and rebuilds the pipeline from them on the survivors."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from torch.optim import Optimizer

from swaprt.checkpoint.saving import Run, Saving
from swaprt.comm import transactions
from swaprt.comm.failures import is_out_of_memory
from swaprt.comm.transactions import Changes, Transactions
from swaprt.control.departures import Departure
from swaprt.driver import hardware
from swaprt.driver.driver import Driver
from swaprt.driver.features import Feature, Request
from swaprt.errors import LinkError, LostWorkerError, PlacementError, SwapError
from swaprt.hooks.steps import Depth, around_step
from swaprt.model import randomness
from swaprt.own_calls.calls import THE_MODEL, OwnCalls
from swaprt.resilience import journal, restoring, survival
from swaprt.resilience.journal import GRADIENT, Journal, Part
from swaprt.resilience.mirrors import ATTRIBUTES, Mirrors
from swaprt.state.side_state import SideState
from swaprt.state.snapshot import Key, spell
from swaprt.support import private, tree
from swaprt.support.sizes import format_seconds
from swaprt.swap.slots import cell_of
from swaprt.weights import edits
from swaprt.weights.store import Weights


class Report(NamedTuple):
    """What a survivor says."""

    calls: int
    obstacle: str
    stock: restoring.Stock
    recordings: int


@contextlib.contextmanager
def redundancy(driver: Driver, weights: Weights, calls: OwnCalls, alone: Callable[[], bool]) -> Iterator[None]:
    """Every rank calls this. `alone` tells whether no other pipeline is open."""
    own, guardian = survival.start(weights.world), Recovery(driver, weights, calls, alone)
    with contextlib.ExitStack() as stack:

        def noting(optimizer: Optimizer) -> Callable[[], None]:
            return around_step(optimizer, Depth.JOURNAL, functools.partial(guardian.journal.step, optimizer)).remove

        stack.enter_context(weights.optimizers.for_each(noting))
        own.guardian, transactions.current, edits.listener = guardian, own, guardian.journal.noting
        for owner, name in ((edits, "listener"), (transactions, "current"), (own, "guardian")):
            stack.callback(setattr, owner, name, None)
        calls.core.features.append(_Undoing(own))
        own.run("Pipeline()", Changes.NOTHING, lambda: None)
        stack.enter_context(own.covering())
        yield


class _Undoing(Feature):
    """Notes what a call does outside the model."""

    def __init__(self, running: Transactions) -> None:
        self._transactions = running

    def begin(self, request: Request, side: SideState) -> None:
        self._transactions.undo.append(side.keep().restore)
        if self._transactions.running == THE_MODEL and request.whole and request.whole.holds_cache():
            self._transactions.undo.append(_lose_cache)


def _lose_cache() -> None:
    raise LostWorkerError("A worker is lost, and its part of the cache with it. Only model.generate can start again.")


class Recovery:
    """See `survival.Guardian`."""

    def __init__(self, driver: Driver, weights: Weights, calls: OwnCalls, alone: Callable[[], bool]) -> None:
        self._driver, self._weights, self._calls, self._alone = driver, weights, calls, alone
        self._world, self._anatomy = weights.world, weights.anatomy
        self._mirrors = Mirrors(weights, driver.number)
        self.journal = Journal(weights, lambda: bool(getattr(transactions.current, "running", True)))
        self._count, self._name, self._recovered, self._unsure = 0, "", False, False
        self._meddling: dict[tuple[str, ...], str] = {}  # by stretch of the script: what it has meddled with there
        self._hardware = dict(zip(self._world.workers, driver.planner.costs.ranks, strict=True))
        self._prints: dict[Key, int] = {}
        self._mirrors.connect()

    def _layer_state(self) -> dict[Key, int]:
        """Fingerprints of what only this rank's layers carry from call to call."""
        attributes, rank = self._weights.attributes, self._world.rank
        keys = [key for key in attributes.carried if attributes.holders[key] == {rank}]
        if not keys:
            return {}
        freezer = attributes.freezer()
        with private.no_torch_function():
            tensors = tree.tensors(freezer.read(keys))
            distinct = list({id(tensor): tensor for tensor in tensors}.values())
            sampled = iter(journal.samples(distinct))
        return freezer.fingerprints(keys, lambda _: next(sampled))

    # A call

    @private.outside_inference_mode()
    def begin(self, name: str, changes: Changes) -> None:
        driver, own = self._driver, self.journal
        self._stretch: tuple[str, ...] = self._name, *(entry.kind for entry in own.entries), name
        self._count, self._name, self._changes, self._recovered = self._count + 1, name, changes, False
        own.look(self._mirrors.held())
        self._meddled = "" if own.meddled is None else self._anatomy.states[own.meddled[0]].name
        if reset := [key for key, now in self._layer_state().items() if self._prints.get(key, now) != now]:
            self._meddled = spell(reset[0])
        self._mirrors.keep(self._mirrors.held() if self._unsure else {ATTRIBUTES, *own.changed})
        own.changed = set()
        self._blueprint, self._position, self._holders = driver.blueprint, driver.position, self._weights.holders
        homes, workers = self._weights.attributes.holders, self._world.workers
        self._homes = {key: {workers[rank] for rank in ranks} for key, ranks in homes.items()}
        self._random, self._graphs = randomness.capture(self._world.device), bool(self._calls.open_calls.open)
        self._optimizers, self._began = len(self._weights.optimizers.entries), 0.0

    def open(self, vote: Callable[[], None]) -> None:
        """What a buddy could not work out from its journal is confirmed at once."""
        with self._world.call(self._name, tuple[str, bool], lambda: (self._meddled, self._unsure)) as notes:
            if meddled := max(name for name, _ in notes):
                self._meddling[self._stretch] = meddled
            else:
                self._stretch = ()
            self._mirrors.send_kept()
            if meddled or any(unsure for _, unsure in notes):
                self._mirrors.flush()
                vote()
                self._confirm()

    def _touched(self) -> set[Part]:
        held, changes = self._mirrors.held(), self._changes
        if changes is Changes.ANYTHING or self._recovered:
            return held
        if changes is Changes.NOTHING:
            return set()
        states, written = self._anatomy.states, self._driver.blueprint.written | self._driver.runner.noted.written
        moved = {i for i, (old, new) in enumerate(zip(self._holders, self._weights.holders, strict=True)) if old != new}
        with private.no_torch_function():
            trained = {s.index for s in states if changes is Changes.GRADIENTS and s.tensor.requires_grad}
        wholly = moved | written
        return {ATTRIBUTES, *(p for p in held if p[0] in wholly or (p[1] == GRADIENT and p[0] in trained))}

    def close(self) -> None:
        with self._world.call(f"the end of {self._name}", None, lambda: None):
            if touched := self._touched():
                self._mirrors.send_changed(touched)
                self.journal.mark(touched)
            self._mirrors.flush()

    def _confirm(self) -> None:
        self._mirrors.commit()
        self.journal.clear()
        self._meddled, self._unsure, self._stretch = "", False, ()

    @private.outside_inference_mode()
    def commit(self) -> None:
        states, held = self._anatomy.states, self._mirrors.held() - {ATTRIBUTES}
        self.journal.mark(part for part in held if self._count == 1 or cell_of(states[part[0]].tensor))  # calls swap
        self._prints = self._layer_state()
        self._confirm()
        if self._recovered and self._world.size > 1:
            self._tell("the mirrors are whole again", aloud=False)

    def fail(self) -> None:
        self._unsure = True
        with contextlib.suppress(LinkError):
            self._mirrors.flush()
        self._mirrors.drop_staged()

    # A loss

    @private.outside_inference_mode()
    def go_back(self) -> None:
        self._began = self._began or time.monotonic()
        restoring.go_back(self._weights, self._mirrors.own, self._mirrors.own if self._recovered else self._touched())
        self._recovered = True

    def _obstacle(self) -> str:
        if self._graphs and self._world.relay is None:  # a script that runs once has such calls made again
            return "a call of the model was waiting for its backward pass, whose activations are lost. Use pipe.step"
        if not self._alone():
            return "another Pipeline is open"
        if self._unsure:
            return "the last call raised, so the mirrors were out of date"
        if name := self._meddled or self._meddling.get(self._stretch):
            return f"the script changes {name} by itself, and the mirrors did not have that yet"
        return ""

    def recover(self, lost: Sequence[Departure]) -> None:
        world, driver, weights, costs = self._world, self._driver, self._weights, self._driver.planner.costs
        why = " ".join(loss.why for loss in lost)
        with world.call("the recovery", None, lambda: None):
            self._mirrors.connect()
            own = Report(self._count, self._obstacle(), restoring.stock(world, self._mirrors), driver.cache_keys.count)
            standings = world.exchange("taking stock", Report, own)
            obstacle = max(standing.obstacle for standing in standings)
            if len({standing.calls for standing in standings}) > 1:
                obstacle = "they were in different calls"
            stocks = [standing.stock for standing in standings]
            if obstacle := obstacle or restoring.lacking(weights, stocks, self._homes):
                raise LostWorkerError(f"{why} The others cannot go on, because {obstacle}.")
            self._rewind(max(standing.recordings for standing in standings))
            restoring.restore(weights, self._mirrors, self.journal, stocks, self._homes)
            ranks = [self._hardware[worker] for worker in world.workers]
            hardware.known[world] = replace(costs.hardware, speeds=[rank.speed for rank in ranks])
            driver.planner.costs = replace(costs, ranks=ranks, hardware=hardware.known[world], hints=())
            try:
                driver.start_over(self._blueprint)
            except Exception as error:
                if not isinstance(error, PlacementError | SwapError) and not is_out_of_memory(error):
                    raise
                self._save_and_end(why, error)
        randomness.restore(world.device, self._random)
        left, seconds = f"{world.size} rank{'s' * (world.size > 1)}", format_seconds(time.monotonic() - self._began)
        self._tell(f"recovered on {left} in {seconds}, and {self._name} runs again", aloud=True)

    def _rewind(self, recordings: int) -> None:
        driver = self._driver
        driver.position, driver.cache_keys.count = self._position, recordings
        self._weights.optimizers.truncate(self._optimizers)
        self._calls.core.forget_batches()
        self._calls.open_calls.close()

    def _save_and_end(self, why: str, error: Exception) -> NoReturn:
        folder = Path(
            self._world.from_main("naming a folder", str, lambda: str(Path(f"{self._world.name}-rescue").resolve()))
        )
        run = Run(self._position, self._blueprint.microbatches, None, True)
        randomness.restore(self._world.device, self._random)
        Saving(self._weights, self._driver.planner.settings.scaler, run, folder, False).finish()
        raise LostWorkerError(
            f"{why} The model does not fit on the others, so they have saved it, as it was after step "
            f"{self._position.step}, in {folder}. Resume with pipe.load. {error}"
        ) from None

    def _tell(self, event: str, aloud: bool) -> None:
        if self._world.rank == 0:
            self._world.agent.tell("event", event)
        if aloud and self._world.is_main:
            print(f"swaprt: {event}.\n{self._driver.plan}", file=sys.stderr, flush=True)
