"""How one recorded function runs under one placement."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from swaprt.autograd import weight_grads
from swaprt.devices.device import Device
from swaprt.errors import PlacementError, SplitError
from swaprt.model.anatomy import Anatomy
from swaprt.plan.groups import check_placement, inherited
from swaprt.plan.pricing import Placement, holders, make_stages
from swaprt.plan.problem import Problem
from swaprt.plan.recomputing import recomputed
from swaprt.plan.schedule import Stage
from swaprt.split.record import Record
from swaprt.split.route import Route
from swaprt.state.snapshot import Key
from swaprt.support import private


@dataclass(frozen=True, eq=False)
class Recording:
    number: int  # the same on every rank
    cache_key: Hashable  # this rank's key for the calls that it serves
    record: Record
    training: bool
    elements: int  # in the microbatch that was recorded


class Footprint(NamedTuple):
    """Bytes on this rank, for a microbatch of so many `elements`."""

    elements: int
    room: int  # what the budget leaves for activations
    saved: int
    temporary: int
    largest: int  # what one layer saves
    least_saved: int  # if every layer that the script has checkpointed is recomputed


@dataclass(frozen=True, eq=False)
class Program:
    number: int
    record: Record
    training: bool
    route: Route
    stages: list[Stage]
    units: list[list[str]]  # by stage
    needs: dict[int, set[int]]  # by state: the ranks that use it
    direct: list[Tensor]  # weights whose gradients are added in place, and may be postponed
    eager: set[int]  # ids of those that must not be postponed
    heads: list[Tensor]  # weights whose products are lazy
    recompute: frozenset[str]
    spread: list[int]  # parameters that more than one stage uses
    ranks: dict[str, int]  # by unit
    constant: dict[int, int]  # the indices of the parameters that no call updates, by their ids
    footprint: Footprint

    @functools.cached_property
    def pure(self) -> frozenset[str]:
        return frozenset(self.record.recomputable)

    @functools.cached_property
    def frugal(self) -> frozenset[str]:
        """What to recompute if memory is short: all that the plan or the script would."""
        return self.recompute | self.pure.intersection(self.record.kept)

    @functools.cached_property
    def stateful(self) -> frozenset[str]:
        return frozenset(self.record.carrying.stateful)

    @functools.cached_property
    def followed(self) -> frozenset[Key]:
        """The state in glue that each stage keeps up to date by itself."""
        findings = self.record.findings
        return (findings.carried & findings.in_glue).difference(self.record.carrying.counters)

    def check_hooks(self, anatomy: Anatomy) -> None:
        for index in self.spread if self.training else ():
            if private.has_gradient_hooks(anatomy.states[index].tensor):
                raise SplitError(
                    f"{anatomy.states[index].name} has a gradient hook and is used by several stages, so the hook "
                    "would see only a part of its gradient. Change the gradient after pipe.step instead."
                )


@dataclass
class Binder:
    """Makes the programs of one placement. Ranks count within a replica."""

    anatomy: Anatomy
    device: Device
    rank: int
    placement: Placement
    written: Collection[int]
    owners: dict[int, int]  # by state: a rank that uses it. Each program adds those that no earlier one used.
    recompute: Collection[str]

    def bind(self, recording: Recording, problem: Problem) -> Program:
        """Raises `PlacementError` if the function cannot run under this placement."""
        record, anatomy = recording.record, self.anatomy
        ranks, recompute = self._place(record, problem), self._recomputed(recording)
        frugal = recomputed(problem, recompute.union(set(record.kept).intersection(record.recomputable)))
        problem = recomputed(problem, recompute)
        for unit, indices in record.uses.items():
            for index in indices:
                self.owners.setdefault(index, ranks[unit])
        runs = itertools.groupby(record.visits, lambda visit: ranks[visit.unit])
        units, stages = [[visit.unit for visit in visits] for _, visits in runs], make_stages(problem, ranks)
        users = defaultdict(list)  # by state: the stage of each unit that uses it
        for stage, own in enumerate(units):
            for unit in dict.fromkeys(own):
                for index in record.uses[unit]:
                    users[index].append(stage)
        needs, compiled = holders(problem, ranks), anatomy.compiled_states()
        local = [s for s in anatomy.parameters if self.rank in needs.get(s.index, ()) and s.index not in compiled]
        return Program(
            recording.number,
            record,
            recording.training,
            self._route(record, ranks),
            stages,
            units,
            needs,
            direct=[state.tensor for state in local if weight_grads.qualifies(state.tensor, self.device.asynchronous)],
            # Where autograd adds to the same gradient in the same backward pass, the order of the two must not vary.
            eager={id(state.tensor) for state in local if len(set(users[state.index])) < len(users[state.index])},
            heads=[state.tensor for state in local if state.index in record.heads],
            recompute=recompute,
            spread=[state.index for state in anatomy.parameters if len(set(users[state.index])) > 1],
            ranks=ranks,
            constant={id(state.tensor): state.index for state in anatomy.parameters if state.index not in self.written},
            footprint=self._footprint(recording.elements, problem, stages, needs, make_stages(frugal, ranks)),
        )

    def _recomputed(self, recording: Recording) -> frozenset[str]:
        """Another function may have opened a layer that the plan recomputes."""
        chosen = dict.fromkeys(self.recompute if recording.training else (), 0)
        return frozenset(unit for unit in recording.record.recomputable if inherited(unit, chosen) is not None)

    def _footprint(
        self, elements: int, problem: Problem, stages: list[Stage], needs: dict[int, set[int]], frugal: list[Stage]
    ) -> Footprint:
        own = [stage for stage in stages if stage.rank == self.rank]
        resident = sum(problem.weights[index].resident for index, ranks in needs.items() if self.rank in ranks)
        return Footprint(
            elements,
            room=problem.ranks[self.rank].budget - resident - problem.everywhere,
            saved=sum(stage.saved for stage in own),
            temporary=max((max(stage.forward_temp, stage.backward_temp) for stage in own), default=0),
            largest=max(call.saved for call in problem.calls),
            least_saved=sum(stage.saved for stage in frugal if stage.rank == self.rank),
        )

    def _place(self, record: Record, problem: Problem) -> dict[str, int]:
        """A unit that the plan does not know goes where its weights are, or else with the unit before it."""
        ranks, rank = {}, 0
        for unit in problem.units():
            placed = inherited(unit, self.placement)
            if placed is None:
                placed = next((self.owners[index] for index in record.uses[unit] if index in self.owners), rank)
            rank = ranks[unit] = placed
        check_placement(problem, ranks)
        for unit, indices in record.uses.items():
            for index in indices:
                if index in self.written and self.owners.get(index, ranks[unit]) != ranks[unit]:
                    raise PlacementError(
                        f"{unit} on rank {ranks[unit]} uses {self.anatomy.states[index].name}, which rank "
                        f"{self.owners[index]} updates as the model runs. Place them on one rank."
                    )
        return ranks

    def _route(self, record: Record, ranks: Mapping[str, int]) -> Route:
        states = [state for state in self.anatomy.states if state.is_parameter or state.index in self.written]
        everything = {state.name: self.owners.get(state.index, 0) for state in states} | dict(ranks)
        route = Route(
            layers={id(self.anatomy.named[name]): name for name in record.layers},
            states={id(state.tensor): state.name for state in self.anatomy.parameters},
            local=frozenset(name for name, rank in everything.items() if rank == self.rank),
            device=self.device.torch,
            generators=self.device.generators,
            random=frozenset(record.random),
            keeping=record.regions > 0,
        )
        for state in states:
            if not state.is_parameter:
                route.track(state.name, state.tensor)
        return route
