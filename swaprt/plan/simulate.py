"""Prices action lists, and proves that they finish under NCCL's rules.

Each pair of ranks has one queue for both directions. A transfer starts only when it is at the head
of that queue on both sides, and blocks the queue until it ends.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from swaprt.errors import SwaprtError
from swaprt.plan.schedule import (
    BACKWARD,
    FORWARD,
    INSTANT,
    RECEIVE_VALUES,
    RECEIVES,
    RECOMPUTE,
    SEND_VALUES,
    WEIGHT,
    Action,
    Span,
    Stage,
    duration,
    memory,
    partner,
)


class DeadlockError(SwaprtError):
    pass


@dataclass
class Timeline:
    seconds: float
    busy: dict[int, float]  # by rank
    peak: dict[int, int]  # by rank: activations and temporaries
    spans: dict[int, list[Span]]  # by rank: its compute

    def extend(self, later: Timeline, first: int = 0) -> None:
        """All ranks begin the `later` one together. Its microbatches count from `first`. Peaks are left out."""
        for rank, spans in later.spans.items():
            moved = ((self.seconds + a, self.seconds + b, (kind, s, first + k)) for a, b, (kind, s, k) in spans)
            self.spans.setdefault(rank, []).extend(moved)
            self.busy[rank] = self.busy.get(rank, 0.0) + later.busy[rank]
        self.seconds += later.seconds

    def stretch(self, factor: float) -> None:
        self.seconds *= factor
        self.busy = {rank: factor * seconds for rank, seconds in self.busy.items()}
        self.spans = {rank: [(factor * a, factor * b, act) for a, b, act in own] for rank, own in self.spans.items()}


def simulate(
    stages: Sequence[Stage], actions: Mapping[int, Sequence[Action]], split: bool, scales: Sequence[float] = ()
) -> Timeline:
    last = len(stages) - 1
    clock, done = dict.fromkeys(actions, 0.0), dict.fromkeys(actions, 0)
    spans: dict[int, list[Span]] = {rank: [] for rank in actions}
    queues: dict[tuple[int, int], deque[tuple[float, Action]]] = defaultdict(deque)
    link_free: dict[tuple[int, int], float] = defaultdict(float)
    arrived: dict[Action, float] = {}  # when a transfer ends, by either half
    headers: dict[Action, float] = {}  # when the header for a receive was sent
    runnable = deque(actions)
    while runnable:
        rank = runnable.popleft()
        mine, now, index = actions[rank], clock[rank], done[rank]
        while index < len(mine):
            action = kind, s, k = mine[index]
            if kind <= WEIGHT:
                if (kind == FORWARD and s > 0) or (kind == BACKWARD and s < last):
                    if (ready := arrived.get((RECEIVES[kind], s, k))) is None:
                        break
                    now = max(now, ready)
                length = duration(stages[s], kind, split)
                if spans[rank] and spans[rank][-1][2][0] == RECOMPUTE:
                    length = max(length - stages[s].recompute, INSTANT)
                start, now = now, now + length * (scales[k] if scales else 1.0)
                spans[rank].append((start, now, action))
            else:
                other = partner(action)
                peer = stages[other[1]].rank
                if kind == RECEIVE_VALUES:
                    if action not in headers:
                        break
                    now = max(now, headers[action])
                elif kind == SEND_VALUES:
                    headers[other] = now
                here, there = queues[rank, peer], queues[peer, rank]
                here.append((now, action))
                if there and partner(here[0][1]) == there[0][1]:
                    (posted, first), (answered, second) = here.popleft(), there.popleft()
                    pair = min(rank, peer), max(rank, peer)
                    latency = stages[max(first[1], second[1])].latency
                    link_free[pair] = arrived[first] = arrived[second] = (
                        max(posted, answered, link_free[pair]) + latency
                    )
                if peer not in runnable:
                    runnable.append(peer)
            index += 1
        clock[rank], done[rank] = now, index
    stuck = {rank: actions[rank][done[rank]] for rank in actions if done[rank] < len(actions[rank])}
    if stuck or any(queues.values()):
        raise DeadlockError(f"This schedule cannot finish. Ranks wait at (kind, stage, microbatch) {stuck}.")
    busy = {rank: sum(end - start for start, end, _ in spans[rank]) for rank in actions}
    peak = {rank: peak_bytes(stages, [action for _, _, action in spans[rank]], split) for rank in actions}
    return Timeline(max(clock.values()), busy, peak, spans)


def peak_bytes(stages: Sequence[Stage], compute: Sequence[Action], split: bool) -> int:
    return max(peaks(stages, compute, split), default=0)


def peaks(stages: Sequence[Stage], compute: Sequence[Action], split: bool) -> Iterator[int]:
    """The most that activations and temporaries take during each of one rank's compute actions."""
    live = 0
    for kind, s, _ in compute:
        during, lasting = memory(stages[s], kind, split)
        yield live + during
        live += lasting
