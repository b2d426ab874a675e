"""Keeps the state that a model carries from call to call as one process would have it.

Stages stop halfway through the function, and several may run it for the same microbatch. So what glue counts or
toggles is set from the record, and of whatever else it changes, each stage has a copy of its own.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from torch.utils.hooks import RemovableHandle

from swaprt.errors import SplitError
from swaprt.model.anatomy import Anatomy
from swaprt.runtime.program import Program
from swaprt.state.snapshot import Key, Snapshot, spell
from swaprt.support import private


class GlueState:
    def __init__(
        self, anatomy: Anatomy, programs: Sequence[Program], rank_holds: Callable[[int], bool], in_parts: bool
    ) -> None:
        """`programs` has an entry for each microbatch of the whole batch. Ranks run only `in_parts` of that."""
        self._anatomy, self._programs = anatomy, programs
        distinct, findings = list(dict.fromkeys(programs)), programs[0].record.findings
        self._counts: dict[Key, list[float]] = {}  # before each microbatch, and after the last
        for key in {key for program in distinct for key in program.record.carrying.counters if in_parts}:
            counts = self._counts[key] = [getattr(anatomy.named[key[0]], key[1])]
            for program in programs:
                counts.append(counts[-1] + program.record.carrying.counters.get(key, 0))
        resets = {key for program in distinct for key in program.record.carrying.resets}
        self._resets = Snapshot(anatomy.distinct, only=resets)
        scratch = [key for program in distinct for key in program.record.carrying.scratch]
        self._own = (findings.in_glue & findings.carried.union(findings.local, scratch)) - self._counts.keys()
        self._initial = Snapshot(anatomy.distinct, only=self._own)
        self._copies: dict[int, Snapshot] = {}  # by stage
        self._stage: int | None = None  # whose copy the modules have
        saved = [anatomy.states[index] for index in findings.saved if programs[0].training and rank_holds(index)]
        self._kept = [(state, state.tensor) for state in saved if not state.is_parameter]
        self._buffers = [state for index in findings.written if not (state := anatomy.states[index]).is_parameter]
        hooked = {name for program in distinct for name in program.record.hooked}
        self._hook_tables = [table for name in hooked for table in private.forward_hook_tables(anatomy.named[name])]
        self._first_hook = 0

    def _set_counts(self, microbatch: int) -> None:
        for (module, name), counts in self._counts.items():
            setattr(self._anatomy.named[module], name, counts[microbatch])

    def _switch_to(self, stage: int) -> None:
        if self._own and self._stage is not None and self._stage != stage:
            self._copies[self._stage] = Snapshot(self._anatomy.distinct, only=self._own)
            self._copies.get(stage, self._initial).restore()
        self._stage = stage

    def before_stage(self, stage: int, microbatch: int) -> None:
        self._switch_to(stage)
        self._set_counts(microbatch)
        self._first_hook = RemovableHandle.next_id
        for state, _ in self._kept:  # graphs in flight keep the buffer as their own forward left it
            state.rebind(state.tensor.clone())
        for state in self._buffers:
            self._programs[microbatch].route.track(state.name, state.tensor)

    def after_stage(self, microbatch: int, finished: bool) -> None:
        if not finished:
            self._resets.restore()
            for table in self._hook_tables:
                for key in [key for key in table if key >= self._first_hook]:
                    del table[key]
            return
        for (module, name), counts in self._counts.items():
            count = getattr(self._anatomy.named[module], name)
            if type(count) not in (int, float) or not math.isclose(count, counts[microbatch + 1]):
                raise SplitError(
                    f"{spell((module, name))} did not grow by the same amount as in the dry run, so the ranks "
                    "cannot keep it in step. Keep it in a registered buffer that is updated in place."
                )

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._switch_to(max([*self._copies, self._stage or 0]))
            self._set_counts(len(self._programs))
            for state, original in self._kept:
                if state.tensor is not original:
                    private.set_data(original, state.tensor)
                    state.rebind(original)
