"""Schedules a step that stays open, one call of the model at a time.

A script that accumulates calls the model, then `backward()`, and then the model again. It needs each call's result at
once, but no gradient before it updates. So the backward passes are *owed*, and run while a rank would wait for a later
call's forward pass. What the ranks do during one call is a *turn*. No message is under way between two turns.

    the script   model(a)     |  model(b)     |  model(c)     |  optimizer.step()
    rank 0       F a          |  F b  B a  W a |  F c  B b  W b |       B c  W c
    rank 1            F a     |  B a  W a  F b |  B b  W b  F c |  B c  W c

One forward pass through all stages then bounds a turn's length. If the coming calls are foreseen, the earlier stages
also run *ahead* on those, which lifts that bound.

A turn numbers its microbatches in the script's order: the owed ones, those that are due, and the foreseen ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from swaprt.plan.schedule import (
    BACKWARD,
    FORWARD,
    RECOMPUTE,
    WEIGHT,
    Action,
    Span,
    Stage,
    duration,
    memory,
    with_transfers,
)
from swaprt.plan.simulate import Timeline, peak_bytes, simulate

CALLS = 8  # in an update, as far as prices go. The schedule itself need not know.
LEEWAY = 1.02  # a turn may grow by this factor, rather than put work off to the next
LATE = 0.2  # of a backward pass: a rank that has nothing to fill a wait with expects its gradient so much later
PATIENCE = 0.1  # how much of a weight action's length to wait for other work instead

# Why an action may run. One of each kind is taken only if there is none of an earlier kind.
_IN_TIME, _NEEDED, _MAKES_ROOM = range(3)


class Progress(NamedTuple):
    """By stage, in microbatches."""

    owed: tuple[int, ...]  # whose backward pass it has yet to run
    ahead: tuple[int, ...]  # whose forward pass it has run before they were due

    @classmethod
    def none(cls, stages: int) -> Progress:
        return cls((0,) * stages, (0,) * stages)

    def owing(self, count: int) -> Progress:
        return self._replace(owed=tuple(owed + count for owed in self.owed))


class Limits(NamedTuple):
    rooms: tuple[float, ...]  # by rank: the bytes that activations may take
    split: bool  # weight gradients are actions of their own
    most: int = 1 << 30  # microbatches in flight in a stage
    least: int = 1  # that any stage but the last may have in flight, whatever its room


class _Option(NamedTuple):
    why: int
    when: float
    urgency: int
    start: float
    action: Action
    recomputes: bool = False  # while it waits for the gradient


class _Turn:
    """Whichever rank can start soonest takes its most urgent action, unless that would hold up the call's result."""

    def __init__(self, stages: Sequence[Stage], before: Progress, due: int, foreseen: int, limits: Limits) -> None:
        self._stages, self._limits, self._last = stages, limits, len(stages) - 1
        self._owed = before.owed[0]
        self._due, self._known = self._owed + due, self._owed + due + foreseen
        self._lengths = [[duration(stage, kind, limits.split) for kind in range(WEIGHT + 1)] for stage in stages]
        self._sizes = [[memory(stage, kind, limits.split) for kind in range(WEIGHT + 1)] for stage in stages]
        self._postpones = [limits.split and stage.postponable > 0 for stage in stages]
        backward = [self._owed - owed for owed in before.owed]
        self._next = {FORWARD: [self._owed + ahead for ahead in before.ahead], BACKWARD: backward, WEIGHT: backward[:]}
        self._needed = self._needed_backward(before, due)
        self._free = dict.fromkeys((stage.rank for stage in stages), 0.0)
        self._live, self._work = dict.fromkeys(self._free, 0), dict(self._free)  # bytes, and seconds that are to come
        for s, stage in enumerate(stages):
            self._live[stage.rank] += (self._next[FORWARD][s] - backward[s]) * stage.saved
            self._work[stage.rank] += len(self._due_forward(s)) * self._lengths[s][FORWARD]
        self._ends: dict[Action, float] = {}
        self._length = self._shortest_length(due) * LEEWAY if due else math.inf
        self._latest = self._latest_starts()

    def _due_forward(self, s: int) -> range:
        return range(self._next[FORWARD][s], self._due)

    def _needed_backward(self, before: Progress, due: int) -> list[int]:
        """By stage: up to which microbatch it must get. Each may lag one call behind the next, and no more."""
        needed, reach = [], 0
        for s, owed in enumerate(before.owed):
            if owed > (self._last - s) * due:
                reach = max(reach, self._owed - owed + min(due or owed, owed))
            needed.append(reach)
        return needed

    def _shortest_length(self, due: int) -> float:
        """That of a turn which keeps up with the script."""
        stages, lengths, busy = self._stages, self._lengths, dict.fromkeys(self._free, 0.0)
        starts: list[float] = []
        ends: list[dict[int, float]] = []
        for s, stage in enumerate(stages):
            now, own = 0.0, {}
            for k in self._due_forward(s):
                arrival = ends[-1][k] + stage.latency if s and k in ends[-1] else 0.0
                now = own[k] = max(now, arrival) + lengths[s][FORWARD]
            starts.append(min(own.values(), default=0.0) - lengths[s][FORWARD])
            ends.append(own)
            busy[stage.rank] += due * (lengths[s][FORWARD] + stage.backward)
        chain = max(ends[-1].values())
        if not self._owed:
            return chain
        # A backward pass has to fit in before a stage's forward passes, or after them.
        around = (min(chain - starts[s], max(ends[s].values(), default=0.0)) for s in range(len(stages)))
        return max(chain, *busy.values(), *(rest + own[BACKWARD] for rest, own in zip(around, lengths, strict=True)))

    def _latest_starts(self) -> dict[tuple[int, int], float]:
        """Of the forward passes that are due."""
        latest: dict[tuple[int, int], float] = {}
        for s in range(self._last, -1, -1):
            for k in reversed(self._due_forward(s)):
                onward = latest[s + 1, k] - self._stages[s + 1].latency if s < self._last else self._length
                latest[s, k] = min(onward, latest.get((s, k + 1), math.inf)) - self._lengths[s][FORWARD]
        return latest

    def _deadlines(self) -> dict[int, float]:
        """By rank: when it has to begin its next forward pass that is due."""
        found = dict.fromkeys(self._free, math.inf)
        for s, stage in enumerate(self._stages):
            found[stage.rank] = min(found[stage.rank], self._latest.get((s, self._next[FORWARD][s]), math.inf))
        return found

    def _start(self, kind: int, s: int, k: int) -> float:
        """Once its rank is free, and what it needs from a neighbour has arrived."""
        other = s - 1 if kind == FORWARD else s + 1
        arrival = 0.0
        if 0 <= other <= self._last:
            arrival = self._ends.get((kind, other, k), 0.0) + self._stages[max(s, other)].latency
        return max(self._free[self._stages[s].rank], arrival)

    def _is_in_time(self, rank: int, end: float, deadline: float, then: float = 0.0) -> bool:
        return end <= deadline and end + then + self._work[rank] <= self._length

    def _has_room(self, s: int) -> bool:
        """For one more forward pass."""
        rank, flying, limits = self._stages[s].rank, self._next[FORWARD][s] - self._next[WEIGHT][s], self._limits
        if flying >= limits.most:
            return False
        fits = self._live[rank] + self._sizes[s][FORWARD][0] <= limits.rooms[rank]
        return fits or (flying < limits.least and s < self._last)

    def _owes(self, rank: int) -> bool:
        return any(own.rank == rank and k < self._owed for own, k in zip(self._stages, self._next[WEIGHT], strict=True))

    def _options(self) -> Iterator[_Option]:
        deadlines, short_of_room = self._deadlines(), False
        for s, stage in enumerate(self._stages):
            rank, lengths, deadline = stage.rank, self._lengths[s], deadlines[stage.rank]
            f, b, w = self._next[FORWARD][s], self._next[BACKWARD][s], self._next[WEIGHT][s]
            has_room = self._has_room(s)
            short_of_room |= not has_room  # for this call, or for the next
            if f < self._known and (s == 0 or self._next[FORWARD][s - 1] > f):
                start = self._start(FORWARD, s, f)
                if f < self._due and (has_room or not self._owes(rank)):
                    yield _Option(_IN_TIME, start, 1, start, (FORWARD, s, f))
                elif has_room and f - self._due < self._last - s:  # to be further ahead would only take memory
                    if self._is_in_time(rank, start + lengths[FORWARD], deadline):
                        yield _Option(_IN_TIME, start, 2, start, (FORWARD, s, f))
            if b < self._owed and (s == self._last or self._next[BACKWARD][s + 1] > b) and b - w <= self._last:
                yield from self._backward_options(s, b, deadline, short_of_room)
            if w < b:
                start = self._free[rank]
                why = _IN_TIME if start + lengths[WEIGHT] <= deadline else _NEEDED
                yield _Option(why, start + PATIENCE * lengths[WEIGHT], 3, start, (WEIGHT, s, w))

    def _backward_options(self, s: int, k: int, deadline: float, short_of_room: bool) -> Iterator[_Option]:
        stage, lengths, start = self._stages[s], self._lengths[s], self._start(BACKWARD, s, k)
        now, room = self._free[stage.rank], self._limits.rooms[stage.rank] - self._live[stage.rank]
        if self._next[WEIGHT][s] < k and self._sizes[s][BACKWARD][0] > room:
            return
        if recomputes := stage.recompute > 0 and start > now and self._sizes[s][RECOMPUTE][0] <= room:
            start = max(now, start - lengths[RECOMPUTE])
        just_made = (BACKWARD, s + 1, k) in self._ends and not self._postpones[s] and not recomputes
        late = max(0.0, self._ends[BACKWARD, s + 1, k] + LATE * lengths[BACKWARD] - start) if just_made else 0.0
        if self._is_in_time(
            stage.rank, start + late + lengths[BACKWARD], deadline, lengths[WEIGHT] * self._postpones[s]
        ):
            why = _IN_TIME
        elif k < self._needed[s]:
            why = _NEEDED
        elif short_of_room:
            why = _MAKES_ROOM
        else:
            return
        yield _Option(why, start, 0, start, (BACKWARD, s, k), recomputes)

    def _take(self, option: _Option) -> Iterator[Span]:
        (kind, s, k), start = option.action, option.start
        rank, lengths = self._stages[s].rank, self._lengths[s]
        end = start + lengths[kind]
        if option.recomputes:
            yield start, start + lengths[RECOMPUTE], (RECOMPUTE, s, k)
            start += lengths[RECOMPUTE]
            end = max(end, math.nextafter(start, math.inf))
        yield start, end, option.action
        self._free[rank] = self._ends[option.action] = end
        self._live[rank] += self._sizes[s][kind][1]
        self._next[kind][s] += 1
        if kind == BACKWARD and self._postpones[s]:
            self._work[rank] += lengths[WEIGHT]
        elif kind == BACKWARD:
            self._next[WEIGHT][s] += 1
        elif k < self._due:
            self._work[rank] -= lengths[kind]

    def order(self) -> list[Span]:
        ordered: list[Span] = []
        while (option := min(self._options(), default=None)) is not None:
            ordered += self._take(option)
        assert self._next[FORWARD][-1] == self._due
        return ordered

    def progress(self) -> Progress:
        owed = tuple(self._owed - k for k in self._next[BACKWARD])
        return Progress(owed, tuple(k - self._due for k in self._next[FORWARD]))


def make_turn(
    stages: Sequence[Stage], before: Progress, due: int, foreseen: int, limits: Limits
) -> tuple[dict[int, list[Action]], Progress]:
    """Each rank's actions, and what they leave. With no microbatch `due`, they are all that is owed."""
    turn = _Turn(stages, before, due, foreseen, limits)
    return with_transfers(stages, turn.order()), turn.progress()


def time_update(stages: Sequence[Stage], limits: Limits, calls: int = CALLS, foresight: bool = False) -> Timeline:
    """Of so many calls with one microbatch each, and of what is owed after the last."""
    whole, progress = Timeline(0.0, {}, {}, {}), Progress.none(len(stages))
    made: dict[tuple[Progress, int, int], tuple[Timeline, Progress]] = {}
    for call in range(calls + 1):
        key = progress, int(call < calls), max(0, calls - 1 - call) * foresight
        if key not in made:
            actions, after = make_turn(stages, *key, limits)
            made[key] = simulate(stages, actions, limits.split), after
        whole.extend(made[key][0], first=call - progress.owed[0])
        progress = made[key][1].owing(1)
    for rank, spans in whole.spans.items():
        whole.peak[rank] = peak_bytes(stages, [action for _, _, action in spans], limits.split)
    return whole
