"""Records a function until its layers can be skipped safely.

A recording may show that a layer is not self-contained, or that glue writes a buffer. Either changes
what counts as a site, so the layer is opened, or the buffer noted, and the function is recorded again.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swaprt import private, tree
from swaprt.hooks.calls import intercept
from swaprt.model.absent import is_away
from swaprt.model.anatomy import Anatomy, join, why_sealed
from swaprt.model.snapshot import Snapshot, untouched
from swaprt.objects import reachable
from swaprt.profiler.meter import Meter
from swaprt.profiler.recipes import checksum
from swaprt.profiler.standins import StandIns
from swaprt.signatures import BatchFunction
from swaprt.split import interception, replay, tape
from swaprt.split.probe import Rehearsal, first_difference
from swaprt.split.record import NEVER, Record
from swaprt.split.recorder import Recorder, python_random
from swaprt.split.route import RANDOM, Route
from swaprt.split.rules import conclude


@dataclass
class Discovery:
    anatomy: Anatomy
    device: torch.device
    function: BatchFunction
    batch: object
    fetch: Callable[[Tensor], Tensor]  # a weight's contents, wherever they are
    advance: Callable[[], None]  # called often, so that a long recording is not taken for a stall
    opened: set[str]
    written: set[int]
    pinned: Collection[str]
    random: frozenset[str] = RANDOM
    real: bool = False
    _sealed: dict[str, str] = field(default_factory=dict)

    def record(self) -> Record:
        reasons = {name: why_sealed(module) for name, module in self.anatomy.named.items()}
        self._sealed = {name: why for name, why in reasons.items() if why}
        while True:
            try:
                record = self._attempt()
            except Exception:
                if self.real:
                    raise
                self.real, record = True, None  # if the fault is the user's, the real run shows it plainly
            if record is not None:
                return record

    @contextlib.contextmanager
    def _experiment(self, layers: dict[str, Any]) -> Iterator[tuple[Route, StandIns]]:
        anatomy = self.anatomy
        with contextlib.ExitStack() as stack:
            for module in layers.values():
                stack.enter_context(intercept(module, interception.call_module, runtime=True))
            stack.enter_context(interception.intercepting_functions())
            stack.enter_context(untouched(anatomy, self.device))
            standins = StandIns(self.device, self.real, self.fetch)
            standins.install(anatomy.modules, is_away)
            states = {id(s.tensor): s.name for s in anatomy.states if s.is_parameter or s.index in self.written}
            names = {id(module): name for name, module in layers.items()}
            local = frozenset([*layers, *states.values()])
            yield Route(names, states, local, self.device, [], self.random), standins

    def _run(self, probe: Any, standins: StandIns, batch: object) -> Any:
        def function() -> Any:
            with standins:
                return self.function(self.anatomy.model, batch)

        return probe.probe(function)

    def _fresh_batch(self) -> Any:
        """Every run starts alike."""
        torch.default_generator.manual_seed(0)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        with private.no_dispatch_modes():
            batch = tree.map_tensors(
                lambda t: t.detach().to(self.device, copy=True).requires_grad_(t.requires_grad), self.batch
            )
        return tree.unflatten(*tree.flatten(batch))

    def _record(self, route: Route, standins: StandIns, earlier: Recorder | None) -> Recorder | None:
        """None if the run taught something that calls for another."""
        meter = Meter(standins, [state.tensor for state in self.anatomy.states])
        meter.on_operator = self.advance
        recorder = Recorder(self.anatomy, route, meter, earlier)
        batch = self._fresh_batch()
        recorder.batch = {meter.block(t) for t in tree.tensors(batch)}
        seeded = python_random()
        with meter.running():
            with recorder.watching_attributes():
                result = self._run(recorder, standins, batch)
            recorder.finish(result)
            recorder.python_random = python_random() != seeded
            if self._learn(recorder):
                return None
            loss = result.get("loss") if isinstance(result, dict) else result
            if earlier is None:
                snapshot = Snapshot(self.anatomy.modules)  # a checkpoint runs its layers again
                meter.backward([loss] if isinstance(loss, Tensor) else [])
                snapshot.restore()
        return recorder

    def _attempt(self) -> Record | None:
        layers = self.anatomy.layers(self.opened)
        with self._experiment(layers) as (route, standins):
            snapshot = Snapshot(self.anatomy.modules)
            inner = {id(m) for layer in layers.values() for m in layer.modules()}
            start = self._attributes(inner, ())
            if (recorder := self._record(route, standins, None)) is None:
                return None
            resets = [key for key, value in recorder.set_by_glue.items() if self._is_reset(key, value)]
            counters = []
            if snapshot.changes():
                first = self._attributes(inner, recorder.set_by_glue)
                if (again := self._record(route, standins, recorder)) is None:
                    return None
                start |= {key: value for key, value in recorder.set_by_glue.items() if key not in start}
                counters = self._counters(recorder, again, start, first, self._attributes(inner, recorder.set_by_glue))
        if not self._rehearse(recorder, layers):
            return None
        record = conclude(recorder, list(layers), self.opened, self.written)
        record.counters, record.resets = counters, resets
        if counters:
            record.settled = NEVER
        return record

    def _learn(self, recorder: Recorder) -> bool:
        """Take in what the recorder found. True if that changes the sites."""
        before = len(self.opened), len(self.random)
        for name, (site, why) in recorder.to_open.items():
            if name in self._sealed:
                recorder.forbid(
                    min(site + 1, recorder.count),
                    math.inf,
                    f"{name} {why}, and cannot be opened: it {self._sealed[name]}",
                )
            else:
                self.opened.add(name)
        for name, calls in recorder.calls.items():
            # Without weights, a layer that is called all over, or that needs only inputs, is best left as glue.
            weightless = not any(
                self.anatomy.states[i].is_parameter or i in recorder.written for i in recorder.uses[name]
            )
            if weightless and (calls > 1 or name not in recorder.dependent):
                if name not in self.pinned and name not in self._sealed:
                    self.opened.add(name)
        self.random |= {name for name in recorder.random_names if name not in {e[0] for e in recorder.tape}}
        buffers = {index for index in recorder.written - self.written if not self.anatomy.states[index].is_parameter}
        self.written |= buffers
        return before != (len(self.opened), len(self.random)) or bool(buffers & recorder.read_by_glue)

    def _rehearse(self, recorder: Recorder, layers: dict[str, Any]) -> bool:
        """Check that the function runs the same with every site skipped. If not, open more layers."""
        with self._experiment(layers) as (route, standins), private.eager():
            route.local = frozenset()
            rehearsal = Rehearsal(route, tape.Handover(list(recorder.tape), list(recorder.reads)))
            with contextlib.suppress(Exception, replay.Unwind), standins.unmetered():
                self._run(rehearsal, standins, self._fresh_batch())
        site = first_difference(recorder.prints, rehearsal.prints)
        if site is None or any(first <= site + 1 and last == math.inf for first, last, _ in recorder.no_cuts):
            return True
        suspects = {visit.unit for visit in recorder.visits if visit.site < site} & layers.keys() - self._sealed.keys()
        self.opened |= suspects
        if not suspects:
            key = recorder.prints[min(site, len(recorder.prints) - 1)][0]
            why = (
                f"the loss function does not repeat itself at {key}. Every stage calls it, so it must depend only "
                "on the microbatch and the model, not on the clock or on counters outside the model"
            )
            recorder.forbid(0, math.inf, why)
        return not suspects

    def _is_reset(self, key: tuple[str, str], before: object) -> bool:
        now = vars(self.anatomy.named[key[0]]).get(key[1], ...)
        return now is before or (tree.is_plain(now) and type(now) is type(before) and np.all(now == before))  # type: ignore[return-value]

    def _attributes(self, inner: set[int], also: Collection[tuple[str, str]]) -> dict[tuple[str, str], Any]:
        """The plain state that glue could change. That of a layer stays on its rank and needs no care."""
        found = {}
        for module in self.anatomy.modules:
            name = self.anatomy.names[id(module)]
            for attribute, value in (vars(module) | dict(private.buffer_slots(module).items())).items():
                if attribute not in private.MODULE_BOOKKEEPING and (
                    id(module) not in inner or (name, attribute) in also
                ):
                    for path, leaf in reachable(value, attribute, depth=2):
                        found[name, path] = leaf
        return found

    def _counters(self, first: Recorder, second: Recorder, *states: Any) -> list[tuple[str, str, int | float]]:
        """Attributes that grow by a constant can be kept in step. Other state that glue carries on cannot."""
        start, once, twice = states
        counters, changed = [], []
        for key, value in once.items():
            name, old, new = join(*key), start.get(key), twice.get(key, value)
            if isinstance(value, Tensor) and isinstance(new, Tensor):
                if new is value or first.value_of(value) is not None or value in first.makers:
                    continue
                value, new = checksum(value), checksum(new)
            elif not isinstance(old, Tensor) and not isinstance(value, Tensor) and repr(old) != repr(value):
                changed.append(name)
            if isinstance(value, Tensor) or isinstance(new, Tensor) or repr(value) == repr(new):
                continue
            numbers = all(type(n) in (int, float) for n in (old, value, new))
            if numbers and key in first.set_by_glue and math.isclose(value - old, new - value):
                counters.append((*key, value - old))
            else:
                first.forbid(
                    0,
                    math.inf,
                    f"{name} changes with every call, outside any layer. Keep it in a registered "
                    "buffer that is updated in place, or change it in the training loop",
                )
        first.no_cuts += [entry for entry in second.no_cuts if entry[0] <= 1 and entry[1] == math.inf]
        if changed and not counters and not (self.real and first.written):
            if first_difference(first.prints, second.prints) is not None:
                first.forbid(
                    0,
                    math.inf,
                    f"the first call sets {', '.join(changed[:3])} outside any layer, and later "
                    "calls run differently. Call the model once before you build the Pipeline",
                )
        return counters
