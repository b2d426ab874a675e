"""The recorded functions of a pipeline, and how each runs under the current placement.

A function is recorded again for each *situation* that could change its path: the batch's structure,
train or eval mode, autocast, and the hooks on the model. Sizes and contents are no part of that.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import Tensor

from swaprt import private
from swaprt.errors import PlacementError, SplitError, UsageError
from swaprt.hooks import calls
from swaprt.hooks.handle import Handle
from swaprt.plan.groups import check_placement, inherited
from swaprt.plan.pricing import make_stages
from swaprt.plan.problem import Problem
from swaprt.plan.schedule import Stage
from swaprt.profiler.standins import contents
from swaprt.runtime import products
from swaprt.runtime.microbatches import Piece
from swaprt.runtime.residence import Residence
from swaprt.split import interception
from swaprt.split.discovery import Discovery
from swaprt.split.record import Record
from swaprt.split.route import Route

KEPT = 32  # programs

Function = Callable[[Any, Any], Any]


@dataclass(eq=False)
class Program:
    number: int  # the same on every rank
    record: Record
    training: bool
    # Set by `Programs.bind`:
    route: Route = field(init=False)
    stages: list[Stage] = field(default_factory=list)
    units: list[list[str]] = field(default_factory=list)  # by stage
    needs: dict[int, set[int]] = field(default_factory=dict)  # by state: the ranks that use it
    direct: list[Tensor] = field(default_factory=list)  # weights whose products are routed
    eager: set[int] = field(default_factory=set)  # ids of those that must not be deferred
    spread: list[int] = field(default_factory=list)  # parameters that more than one stage uses
    refusal: str = ""  # why it cannot run under this placement


def _identify(function: Any, depth: int = 3) -> Any:
    """Equal for two closures of the same code over the same flags, so that a fresh lambda is no new function."""
    if isinstance(function, bool | str | None):
        return function
    if depth and isinstance(function, functools.partial):
        return tuple(
            _identify(part, depth - 1) for part in (function.func, *function.args, *function.keywords.values())
        )
    if depth and isinstance(function, types.MethodType):
        return _identify(function.__func__, depth - 1)
    if depth and isinstance(function, types.FunctionType):
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return function.__code__, *(_identify(part, depth - 1) for part in (*cells, *(function.__defaults__ or ())))
    return type(function)


class Programs:
    def __init__(self, residence: Residence) -> None:
        self.residence, self.world, self.anatomy = residence, residence.world, residence.anatomy
        self.opened: set[str] = set()
        self.pinned: set[str] = set()  # these stay layers even if they have no weights
        self.written: set[int] = set()
        self.known: dict[int, Program] = {}
        self._situations: dict[Any, int] = {}
        self._numbers = itertools.count()
        self._intercepted: dict[str, Handle] = {}
        self._functions = interception.intercepting_functions()

    def close(self) -> None:
        for handle in [*self._intercepted.values(), self._functions]:
            handle.remove()
        self.known.clear()

    def setting(self, function: Function, training: bool) -> Any:
        """The part of a situation that all microbatches of a call share."""
        modules, kind = self.anatomy.modules, self.world.device.torch.type
        layers = [self.anatomy.named[name] for name in self._intercepted]
        for module in layers:
            calls.repair(module)
        return (
            _identify(function),
            training,
            tuple([module.training for module in modules]),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            private.hook_counts(modules),
            tuple([name for name, module in zip(self._intercepted, layers, strict=True) if calls.is_compiled(module)]),
        )

    def find(self, situation: Any) -> int | None:
        number = self._situations.get(situation)
        return number if number in self.known else None

    def add(self, situation: Callable[[], Any], record: Record, training: bool) -> Program:
        for name in record.layers:
            if name not in self._intercepted:
                module = self.anatomy.named[name]
                self._intercepted[name] = calls.intercept(module, interception.call_module, runtime=True)
        self.written |= set(record.written)
        stale = [n for n, program in self.known.items() if self.written.intersection(program.record.everywhere)]
        for number in {*stale, *list(self.known)[: max(0, len(self.known) + 1 - KEPT)]}:
            del self.known[number]
        program = Program(next(self._numbers), record, training)
        self.known[program.number] = program
        self._situations = {key: n for key, n in self._situations.items() if n in self.known} | {
            situation(): program.number
        }
        return program

    def record(self, function: Function, piece: Piece, training: bool, opened: set[str]) -> Record:
        """Rank 0 records. If it needs real weights that it lacks, the ranks that hold them lend them."""
        world, homes = self.world, self.residence.homes
        states = {id(state.tensor): state for state in self.anatomy.states}
        lenders = sorted({min(ranks) for ranks in homes if ranks and 0 not in ranks})
        world.transport.warm((0, lender) for lender in lenders)

        def advance() -> None:
            world.state.progress += 1

        def fetch(tensor: Tensor) -> Tensor:
            state = states.get(id(tensor))
            if state is None or not homes[state.index]:
                stored = None if state is None else self.residence.source.read(state, tensor)
                return contents(tensor) if stored is None else stored
            if 0 in homes[state.index]:
                return self.residence.contents(state, tensor)
            world.transport.send(min(homes[state.index]), state.index)
            return world.transport.take(min(homes[state.index]))[1][0]

        def work() -> Any:
            if world.rank == 0:
                known = (set(opened), {i for i in self.written if not self.anatomy.states[i].is_parameter}, self.pinned)
                discovery = Discovery(self.anatomy, world.device.torch, function, piece.build(), fetch, advance, *known)
                try:
                    with torch.inference_mode(False), torch.set_grad_enabled(training):
                        return msgspec.to_builtins(discovery.record())
                finally:
                    for lender in lenders:
                        world.transport.send(lender, None)
                    world.transport.flush()
            while world.rank in lenders and (index := world.transport.take(0)[0]) is not None:
                world.transport.send(0, None, [self.residence.contents(self.anatomy.states[index])])
            world.transport.flush()
            return None

        record = msgspec.convert(world.together(work)[0], Record)
        if not record.visits:
            raise UsageError("The model has no layers or parameters, so there is nothing to place.")
        return record

    def bind(self, program: Program, problem: Problem, placement: Mapping[str, int], owners: dict[int, int]) -> None:
        """Work out how `program` runs. `owners` has a rank for each state that has one, and gains the others."""
        record, anatomy = program.record, self.anatomy
        ranks: dict[str, int] = {}
        rank = 0
        for unit in problem.units():
            placed = inherited(unit, placement)
            rank = ranks[unit] = (
                next((owners[i] for i in record.uses[unit] if i in owners), rank) if placed is None else placed
            )
        program.needs, program.refusal = {}, ""
        try:
            check_placement(problem, ranks)
            for unit, indices in record.uses.items():
                for index in indices:
                    if index in self.written and owners.get(index, ranks[unit]) != ranks[unit]:
                        raise PlacementError(
                            f"{unit} on rank {ranks[unit]} uses {anatomy.states[index].name}, which rank "
                            f"{owners[index]} updates as the model runs. Place them on one rank."
                        )
        except PlacementError as error:
            program.refusal = f"This call cannot run under the present placement. {error}"
            return
        for unit, indices in record.uses.items():
            for index in indices:
                program.needs.setdefault(index, set()).add(ranks[unit])
                owners.setdefault(index, ranks[unit])
        program.stages = make_stages(problem, ranks)
        self._route(program, ranks, owners, self.world.rank % len(problem.ranks))

    def _route(self, program: Program, ranks: dict[str, int], owners: dict[int, int], own: int) -> None:
        record, anatomy = program.record, self.anatomy
        states = [state for state in anatomy.states if state.is_parameter or state.index in self.written]
        everything = {state.name: owners.get(state.index, 0) for state in states} | ranks
        program.route = Route(
            layers={id(anatomy.named[name]): name for name in record.layers},
            states={id(state.tensor): state.name for state in states},
            local=frozenset(name for name, rank in everything.items() if rank == own),
            device=self.world.device.torch,
            generators=self.world.device.generators,
            random=frozenset(record.random),
        )
        program.units = [[v.unit for v in run] for _, run in itertools.groupby(record.visits, lambda v: ranks[v.unit])]
        users: dict[int, list[tuple[int, str]]] = {}  # by state: the stages and units that use it
        for stage, units in enumerate(program.units):
            for unit in dict.fromkeys(units):
                for index in record.uses[unit]:
                    users.setdefault(index, []).append((stage, unit))
        excluded = anatomy.compiled_states()
        local = [s for s in anatomy.parameters if own in program.needs.get(s.index, ()) and s.index not in excluded]
        program.direct = [state.tensor for state in local if products.qualifies(state.tensor)]
        # Where autograd adds to the same gradient in the same backward pass, the order of the two must not vary.
        program.eager = {
            id(s.tensor) for s in local if len({stage for stage, _ in users[s.index]}) < len(users[s.index])
        }
        program.spread = [
            s.index for s in anatomy.parameters if len({stage for stage, _ in users.get(s.index, ())}) > 1
        ]

    def check_hooks(self, *programs: Program) -> None:
        for state in [self.anatomy.states[i] for program in programs if program.training for i in program.spread]:
            if private.has_gradient_hooks(state.tensor):
                raise SplitError(
                    f"{state.name} has a gradient hook and is used by several stages, so the hook would see only a "
                    "part of its gradient. Change the gradient after pipe.step instead."
                )
