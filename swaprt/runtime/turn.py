"""What the ranks run during one call of a step that stays open: that call, and actions of earlier and coming ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from swaprt.runtime.executor import Execution, Owner
from swaprt.runtime.program import Program
from swaprt.runtime.timetable import Timetable
from swaprt.swap.activations import Stash
from swaprt.weights.sums import Sums


@dataclass
class Turn:
    """An ordinary call is a turn with nothing owed and nothing foreseen."""

    timetable: Timetable
    lead: Execution  # of the call that the ranks are in
    owners: list[Owner]  # by the timetable's microbatch
    sums: Sums | None = None  # if the gradients are complete after it
    owed: list[Execution] = field(default_factory=list)
    foreseen: list[Execution] = field(default_factory=list)
    spoilt: bool = False  # on some rank, a foreseen call has failed

    def programs(self) -> list[Program]:
        return list(dict.fromkeys(own for one in (self.lead, *self.owed) for own in one.call.programs))

    def take_late_error(self) -> tuple[Exception | None, str]:
        """With the place of its call. Its execution goes on sending empty messages, and raises no more."""
        errors = [(own.error, own.call.origin) for own in dict.fromkeys([*self.owed, self.lead]) if own.error]
        for execution in self.owed:
            execution.error = None
        return errors[0] if errors and errors[0][1] else (None, "")

    def wrong_guess(self) -> Exception | None:
        failed = (own.error or (own.objection and own.objection[1]) for own in self.foreseen)
        return next(filter(None, failed), None)

    @contextlib.contextmanager
    def stashes(self, swapping: bool) -> Iterator[dict[tuple[int, int], Stash]]:
        """Those of all its calls, by stage and by the timetable's microbatch."""
        owners = enumerate(self.owners) if swapping else ()
        graphs = [(place, own.execution.call.graphs, own.microbatch) for place, own in owners]
        stages = range(len(self.timetable.ranks))
        homes = {(s, place): (own.stashes, (s, k)) for place, own, k in graphs if own is not None for s in stages}
        joined = {key: table.pop(own) for key, (table, own) in homes.items() if own in table}
        yield joined
        for key in joined.keys() & homes.keys():
            table, own = homes[key]
            table[own] = joined[key]
