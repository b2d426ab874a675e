"""Records a function until its layers can be skipped safely.

A recording may show that a layer is not self-contained, or that glue writes a buffer. Either changes
what counts as a site, so the layer is opened, or the buffer noted, and the function is recorded again.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from swaprt.autograd import logits
from swaprt.devices import host
from swaprt.hooks import kernels
from swaprt.model.anatomy import why_sealed
from swaprt.model.randomness import python_random
from swaprt.plan.problem import ancestors
from swaprt.profiler.guesses import Guess, NeedsValues
from swaprt.profiler.meter import Meter
from swaprt.profiler.standins import StandIns
from swaprt.split import carrying, interception, replay, tape
from swaprt.split.arguments import Arguments
from swaprt.split.attributes import Changes, home_of
from swaprt.split.dry_run import DryRun, wants_values
from swaprt.split.probe import Rehearsal, first_difference
from swaprt.split.record import Record
from swaprt.split.recorder import LATER, Recorder
from swaprt.split.repeats import Imitator
from swaprt.split.route import Route
from swaprt.split.rules import conclude
from swaprt.state.accesses import reporting
from swaprt.state.findings import Findings, findings_of
from swaprt.state.snapshot import Snapshot, state_keys
from swaprt.support import objects, private, tracebacks, tree


class _Opened(BaseException):
    """Ends a run early. It is no `Exception`, so the user's handlers let it pass."""


@dataclass(kw_only=True)
class Discovery(DryRun):
    advance: Callable[[], None] = lambda: None  # called often, so that a long recording is not taken for a stall
    pinned: Collection[str] = ()
    replicated: bool = False
    tentative: bool = False  # an error on fake tensors is final, unless it is for want of their values
    _heads: set[int] = field(default_factory=set)  # weights whose products the function may not need in full
    _sealed: dict[str, str] = field(default_factory=dict)
    _in_full: frozenset[str] | None = frozenset()  # layers that are not imitated, or None for all
    _is_first_run: bool = True
    _recorder: Imitator | None = None  # the latest

    def record(self) -> Record:
        reasons = {name: why_sealed(module) for name, module in self.anatomy.named.items()}
        self._sealed = {name: why for name, why in reasons.items() if why}
        self._states = state_keys(self.anatomy)
        self._heads = set(logits.possible_heads(self.anatomy)) - self.anatomy.compiled_states()
        self.opened |= self.findings.opened
        while True:
            knew_triton, self._recorder = kernels.in_use(), None
            try:
                with contextlib.nullcontext() if self.real else host.no_collections():
                    record = self._attempt()
            except _Opened:
                continue
            except Exception as error:
                if kernels.in_use() and not knew_triton:  # the function has imported it, too late for this attempt
                    continue
                if self._stop_imitating():
                    continue
                if self.real:
                    tracebacks.annotate(error, "this was in the dry run of one microbatch, on rank 0.")
                    raise
                if self.tentative and not wants_values(error):
                    raise
                self.real, record = True, None  # if the fault is the user's, the real run shows it plainly
            if record is not None:
                return record

    def _stop_imitating(self) -> bool:
        """False if the latest run has imitated no layer."""
        if self._recorder is None or not self._recorder.imitations:
            return False
        self._in_full = self._recorder = None
        return True

    def _run(self, probe: Any, standins: StandIns, batch: object) -> Any:
        return probe.probe(functools.partial(self.call, standins, batch))

    def _record(
        self, route: Route, standins: StandIns, earlier: Recorder | None, stands: list[carrying.Stand]
    ) -> Recorder | None:
        """None if the run taught something that calls for another."""
        anatomy = self.anatomy
        meter = Meter(standins, [state.tensor for state in anatomy.states])
        meter.on_operator = self.advance
        owned = set(self.findings.changed - self.findings.in_glue)
        owned.update(key for key, layers in (earlier.changes.by_layers.items() if earlier else ()) if layers)
        changes = Changes(anatomy, self.findings.watched, set(route.layers.values()), owned)
        recorder = self._recorder = Imitator(anatomy, route, meter, changes, earlier, in_full=self._unimitated())
        batch = self.fresh_batch(standins)
        recorder.batch = set(map(meter.block, batch.tensors() if isinstance(batch, Arguments) else tree.tensors(batch)))
        seeded = python_random()
        if earlier is None:
            stands.append(carrying.take_stand(anatomy, recorder))
        if self._is_first_run:
            recorder.on_independent = self._open_at_once
        self._is_first_run = False
        recorder.side, side = self.side, self.side.ledger()
        recorder.heads = {id(anatomy.states[index].tensor): index for index in self._heads - self.findings.written}
        with self.side.untouched(), meter.running():
            with contextlib.suppress(logits.Bypassed), recorder.watching_attributes(), recorder.lazy.running():
                result = self._run(recorder, standins, batch)
            if self._needs_real_logits(recorder):
                return None
            with private.no_torch_function(), private.no_dispatch_modes():
                left = [change.value for change in side.update()]
            recorder.finish(result, objects.all_tensors(left))
            if left:
                recorder.outside_state = recorder.outside_state or "the loss function updates a metric or a log"
            changes.finish(recorder.count, self._states)
            recorder.python_random = python_random() != seeded
            if (recorder.hides_something() and self._stop_imitating()) or self._learn(recorder):
                return None
            stands.append(carrying.take_stand(anatomy, recorder))
            if standins.guessed and any(type(leaf) is Guess for _, leaf in objects.reachable(stands[-1].values)):
                raise NeedsValues  # the model keeps it
            if earlier is None:
                changed = self._backward(
                    meter, changes, result.get("loss", result) if isinstance(result, dict) else result
                )
                if (changed and self._stop_imitating()) or not self._share_costs(recorder):
                    return None
        return recorder if self.findings.watched <= changes.homes.keys() else None

    def _unimitated(self) -> set[str] | None:
        if self._in_full is None:
            return None
        written = (name for index in self.findings.written for name in self.anatomy.states[index].names)
        return {*self._in_full, *(outer for name in written for outer in ancestors(name))}

    def _share_costs(self, recorder: Imitator) -> bool:
        """False if some imitations will not do. Those run in full next time, and all do if that happens again."""
        if unlike := recorder.share_costs():
            self._in_full = None if self._in_full else frozenset(unlike)
        return not unlike

    def _needs_real_logits(self, recorder: Recorder) -> bool:
        """If so, a lazy product would gain nothing, and its cost would be counted for the wrong layer."""
        products = recorder.lazy.products
        needed = {recorder.heads[id(product.weight)] for product in products if product.spelt_out or not product.fused}
        self._heads -= needed
        recorder.fused = bool(products)
        recorder.heads = {id(product.weight): recorder.heads[id(product.weight)] for product in products}
        return bool(needed)

    def _backward(self, meter: Meter, forward: Changes, result: object) -> bool:
        """True if it changes the model's state, as a checkpoint may that runs its layers again."""
        if not (roots := [tensor for tensor in tree.tensors(result) if tensor.requires_grad]):
            meter.backward([])
            return False
        snapshot = Snapshot(self.anatomy.distinct) if forward.touched else forward.start
        meter.backward(roots)
        if changes := snapshot.changes():
            self.findings |= findings_of(snapshot, changes, self._states, in_backward=True)
            snapshot.restore()
        return bool(changes)

    def _attempt(self) -> Record | None:
        layers, stands = self.anatomy.layers(self.opened), list[carrying.Stand]()
        with self.experiment(layers) as (route, standins):
            if (first := self._record(route, standins, None, stands)) is None:
                return None
            second = self._record(route, standins, first, stands) if first.changes.changed else first
            if second is None:
                return None
            if carrying.checkpoints_matter(second):
                self.findings |= Findings(scripted=True)
                return None
            if second is not first:
                first.no_cuts += [entry for entry in second.no_cuts if entry[0] <= 1 and entry[1] == math.inf]
            rules = carrying.Rules(first, second, [*stands, stands[-1]][:3], self._states)
            findings, carried = rules.conclude(self.findings, self.opened)
        # A layer's counter can be kept in step across replicas once it is in glue.
        evolving = [key for key in rules.evolving(carried) if isinstance(stands[0].values[key], int | float)]
        counting = {carried.homes[key] for key in evolving if self.replicated and key in carried.homes}
        if counting := counting - self._sealed.keys():
            self.opened |= counting
            return None
        if not self._rehearse(first, layers):
            return None
        carried.unreplicable = carried.unreplicable or first.outside_state  # the rehearsal may have found some
        return conclude(first, second, list(layers), self.opened, findings, carried)

    def _may_be_glue(self, recorder: Recorder, name: str) -> bool:
        weightless = not any(self.anatomy.states[i].is_parameter or i in recorder.written for i in recorder.uses[name])
        return weightless and name not in self.pinned and name not in self._sealed

    def _open_at_once(self, recorder: Recorder, name: str) -> None:
        """Most models have one such layer before their blocks, for positions. That spares a run of those."""
        if self._may_be_glue(recorder, name):
            self.opened.add(name)
            raise _Opened

    def _learn(self, recorder: Recorder) -> bool:
        """Take in what the recorder found. True if that changes the sites, or what is watched."""
        known, before = self.findings, (len(self.opened), len(self.random))
        self.findings |= Findings(written=frozenset(recorder.written), watched=frozenset(recorder.changes.changed))
        if self.findings.watched != known.watched:
            return True
        carrying.open_leaky_layers(recorder, known)
        for name, (site, why) in recorder.to_open.items():
            if name in self._sealed:
                why = f"{name} {why}, and cannot be opened: it {self._sealed[name]}"
                recorder.forbid(min(site + 1, recorder.count) if site else 0, math.inf, why)
            else:
                self.opened.add(name)
        stateful = {home_of(key, recorder.calls) for key in self.findings.watched}
        for name, calls in recorder.calls.items():
            # Without weights, a layer that is called all over, or that needs only inputs, is best left as glue.
            if (calls > 1 and name not in stateful) or name not in recorder.dependent:
                self.opened.update([name] * self._may_be_glue(recorder, name))
        self.random |= {name for name in recorder.random_names if name not in {e[0] for e in recorder.tape}}
        buffers = {i for i in recorder.written - known.written if not self.anatomy.states[i].is_parameter}
        return before != (len(self.opened), len(self.random)) or bool(buffers & recorder.read_by_glue)

    def _skip_all(self, recorder: Recorder, route: Route, standins: StandIns) -> Rehearsal:
        rehearsal = Rehearsal(route, tape.Handover(list(recorder.tape), list(recorder.reads), told=recorder.told))
        accesses = reporting(self.anatomy.distinct, recorder.changes.homes, interception.report_access)
        with contextlib.suppress(Exception, replay.Unwind), standins.unmetered(), accesses:
            self._run(rehearsal, standins, self.fresh_batch(standins))
        return rehearsal

    def _rehearse(self, recorder: Recorder, layers: dict[str, nn.Module]) -> bool:
        """Check that the function runs the same with every site skipped. If not, open more layers."""
        with self.experiment(layers) as (route, standins), private.eager():
            route.local = frozenset()
            before, rehearsal = self.side.keep(), self._skip_all(recorder, route, standins)
            if before.changed():  # only the last stage has the side state as the microbatch before has left it
                site = first_difference(rehearsal.prints, self._skip_all(recorder, route, standins).prints)
                if site is not None:
                    recorder.forbid(site + 1, math.inf, f"what comes before that uses a metric or a log. {LATER}")
        site = first_difference(recorder.prints, rehearsal.prints)
        if site is None or any(first <= site + 1 and last == math.inf for first, last, _ in recorder.no_cuts):
            return True
        if self._stop_imitating():
            return False
        suspects = {visit.unit for visit in recorder.visits if visit.site < site} & layers.keys() - self._sealed.keys()
        self.opened |= suspects
        if not suspects:
            key = recorder.prints[min(site, len(recorder.prints) - 1)][0]
            why = (
                f"the loss function does not repeat itself at {key}. Every stage calls it, so it must depend only "
                "on the microbatch and the model, not on the clock or on counters outside the model"
            )
            recorder.carries_over(why)
        return not suspects
