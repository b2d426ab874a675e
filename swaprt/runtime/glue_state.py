"""Keeps the state that a model carries from call to call as one process would have it.

Stages stop halfway through the function, and several may run it for the same microbatch. So what glue
counts or toggles is set from the record instead of being left to whichever stage got that far.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from swaprt import private
from swaprt.errors import SplitError
from swaprt.model.anatomy import Anatomy, State, join
from swaprt.runtime.program import Program


class GlueState:
    def __init__(self, anatomy: Anatomy, programs: Sequence[Program], rank_holds: Callable[[int], bool]) -> None:
        """`programs` has an entry for each microbatch of the whole batch."""
        self._anatomy, self._programs = anatomy, programs
        distinct = list(dict.fromkeys(programs))
        self._counts: dict[tuple[str, str], list[float]] = {}  # before each microbatch, and after the last
        for key in {(module, name) for program in distinct for module, name, _ in program.record.counters}:
            counts = self._counts[key] = [getattr(anatomy.named[key[0]], key[1])]
            for program in programs:
                counts.append(counts[-1] + sum(step for *which, step in program.record.counters if tuple(which) == key))
        resets = {key for program in distinct for key in program.record.resets}
        self._resets = [
            (slots, name, slots[name]) for module, name in resets if name in (slots := vars(anatomy.named[module]))
        ]
        kept = {index for program in distinct if program.training for index in program.record.kept if rank_holds(index)}
        self._kept = [(anatomy.states[index], anatomy.states[index].tensor) for index in kept]
        hooked = {name for program in distinct for name in program.record.hooked}
        self._hook_tables = [table for name in hooked for table in private.forward_hook_tables(anatomy.named[name])]
        self._first_hook = 0
        constant = {index for program in distinct for index in program.record.everywhere}
        self._constant = [(s, s.tensor, private.version(s.tensor)) for s in map(anatomy.states.__getitem__, constant)]
        self._routes = [program.route for program in distinct]

    def _set_counts(self, microbatch: int) -> None:
        for (module, name), counts in self._counts.items():
            setattr(self._anatomy.named[module], name, counts[microbatch])

    def before_stage(self, microbatch: int) -> None:
        self._set_counts(microbatch)
        self._first_hook = RemovableHandle.next_id
        for state, _ in self._kept:  # graphs in flight keep the buffer as their own forward left it
            self._rebind(state, state.tensor.clone())

    def after_stage(self, microbatch: int, finished: bool) -> None:
        if not finished:
            for slots, name, value in self._resets:
                slots[name] = value
            for table in self._hook_tables:
                for key in [key for key in table if key >= self._first_hook]:
                    del table[key]
            return
        for (module, name), counts in self._counts.items():
            if not math.isclose(getattr(self._anatomy.named[module], name), counts[microbatch + 1]):
                raise SplitError(
                    f"{join(module, name)} did not grow by the same amount as in the recorded run, so the ranks cannot "
                    "keep it in step. Keep it in a registered buffer that is updated in place."
                )

    def check_constants(self) -> None:
        """Buffers that the recorded run only read have a copy on every rank."""
        for state, tensor, version in self._constant:
            if private.version(tensor) != version:
                raise SplitError(
                    f"{state.name} was updated in this step but not in the recorded run, so the ranks' copies of it "
                    "now differ. Update it in every call, with a weight of zero where need be, or move the update "
                    "into a layer."
                )

    def _rebind(self, state: State, tensor: torch.Tensor) -> None:
        for route in self._routes:
            route.states.pop(id(state.tensor), None)
            route.states[id(tensor)] = state.name
        state.rebind(tensor)

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._set_counts(len(self._programs))
            for state, original in self._kept:
                if state.tensor is not original:
                    original.data = state.tensor
                    self._rebind(state, original)
