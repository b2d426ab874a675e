"""The one scheduler. It turns stages on any ranks into a list of actions for each rank.

First it orders the compute: whichever rank can start soonest takes its most urgent ready action,
within a limit on the microbatches that each stage has in flight. Every limit is at least one and each
stage takes microbatches in order, so the oldest microbatch can always advance. A rank that would wait for a gradient
recomputes that microbatch's activations meanwhile, if it has room for them.

Then it sorts all transfers by when they are produced, and every rank issues its share in that one
order. This is what keeps NCCL, which has no tags and blocks until matched, free of deadlock.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

FORWARD, BACKWARD, RECOMPUTE, WEIGHT, SEND_VALUES, RECEIVE_VALUES, SEND_GRADIENTS, RECEIVE_GRADIENTS = range(8)
Action = tuple[int, int, int]  # kind, stage, microbatch. A transfer names the stage on its own side.
Span = tuple[float, float, Action]  # a compute action, with its start and end
Array = np.ndarray

INSTANT = 1e-9  # no action takes less, so that causes sort before their effects


@dataclass
class Stage:
    rank: int
    forward: float = 0.0
    backward: float = 0.0  # all of it
    postponable: float = 0.0
    latency: float = 0.0  # of a transfer between the stage before and this one
    saved: int = 0
    held: int = 0
    recompute: float = 0.0  # the part of backward that runs layers again
    revived: int = 0  # what those layers then save
    forward_temp: int = 0
    backward_temp: int = 0
    after: int = -1  # a later stage whose forward must be done with the previous microbatch: they share state
    behind: int = -1  # an earlier stage of this rank whose backward must be done with the previous microbatch
    alone: bool = False  # it has one microbatch in flight at most


@dataclass(frozen=True)
class Policy:
    """The named schedules are presets of this."""

    name: str
    slack: int = 0  # microbatches in flight beyond the fewest that fill the pipeline
    window: int = 1 << 30  # at most this many in flight in a stage: the memory cap
    forward_first: bool = False
    patience: float = 0.1  # how much of a weight action's length to wait for other work instead
    whole: bool = False  # never split backward
    backlog: int = 1 << 30  # at most this many backward passes of a stage wait for their weight gradients
    group: int = 0  # if set, a rank runs so many microbatches through one stage before it turns to another
    feeding: bool = False  # of the actions that are ready, a rank takes those that are earliest on their way
    recompute: tuple[str, ...] = ()  # the units that save only their inputs
    rooms: tuple[int, ...] = field(default=(), compare=False)  # by rank: the bytes that activations may take, if known

    @property
    def split(self) -> bool:
        """Whether weight gradients are actions of their own."""
        return self.name == "zero-bubble" and not self.whole and not self.group

    def unrestrained(self) -> Policy:
        """Without what was done to make it fit."""
        return replace(self, window=Policy.window, backlog=Policy.backlog, whole=False, recompute=())


def preset(name: str, ranks: int) -> Policy:
    return Policy(name, ranks if name == "interleaved" else 0, forward_first=name in ("interleaved", "zero-bubble"))


def for_parts(stages: int, whole: bool) -> Policy:
    """For the parts of one batch, all of which go forward before any goes backward."""
    return Policy("zero-bubble", backlog=stages, whole=whole, feeding=True)


def duration(stage: Stage, kind: int, split: bool) -> float:
    """A backward pass includes its recomputation."""
    if kind in (FORWARD, RECOMPUTE):
        return max(stage.forward if kind == FORWARD else stage.recompute, INSTANT)
    postponed = stage.postponable if split else 0.0
    return max(stage.backward - postponed if kind == BACKWARD else postponed, INSTANT)


def memory(stage: Stage, kind: int, split: bool) -> tuple[int, int]:
    """By how much an action raises the bytes of activations at its peak, and for good."""
    held = stage.held if split and stage.postponable > 0 else 0
    if kind == FORWARD:
        return stage.saved + stage.forward_temp, stage.saved
    if kind == WEIGHT:
        return 0, -held
    during = stage.backward_temp + max(0, held - stage.saved)
    return (during, held - stage.saved) if kind == BACKWARD else (during + stage.revived, 0)


def narrowest(stages: Sequence[Stage], policy: Policy, microbatches: float, seconds: float) -> int:
    """With a smaller window they take longer than that, since each stays in flight for its whole way there and back."""
    trip = sum(stage.forward + duration(stage, BACKWARD, policy.split) - stage.recompute for stage in stages)
    return max(1, int(trip * microbatches / seconds))


def _limits(stages: Sequence[Stage], policy: Policy, microbatches: int, training: bool) -> list[tuple[int, int]]:
    """By stage: how far forward may run ahead of backward, and of the weight gradients."""
    count, ranks = len(stages), len({stage.rank for stage in stages})
    limits = []
    for index in range(count):
        ahead = count - index + (policy.slack if index < count - 1 or count > ranks else 0)
        if policy.name == "gpipe":
            ahead = microbatches
        held = max(ahead, count + policy.slack)
        window = 1 if stages[index].alone else policy.window
        limits.append((min(ahead, window), min(held, window)) if training else (microbatches,) * 2)
    return limits


def _breadth_first(
    stages: Sequence[Stage],
    scales: Sequence[float],
    lengths: Sequence[Sequence[float]],
    group: int,
    training: bool,
    forwarded: bool,
) -> list[Span]:
    """Each group of microbatches goes forward through all stages, and back. So fetched weights serve a whole group.

    The last stage turns each microbatch round at once, so that the others need not wait for all of its forward passes.
    """
    free, ends, ordered = dict.fromkeys((stage.rank for stage in stages), 0.0), dict[Action, float](), []
    forward = [(FORWARD, s, -1) for s in range(len(stages)) if not forwarded]
    backward = [(BACKWARD, s, 1) for s in reversed(range(len(stages))) if training]
    passes = [*([one] for one in forward[:-1]), forward[-1:] + backward[:1], *([one] for one in backward[1:])]
    for first, together in itertools.product(range(0, len(scales), group), passes):
        for k, (kind, s, step) in itertools.product(range(first, min(first + group, len(scales))), together):
            given = ends.get((kind, s + step, k))
            start = max(free[stages[s].rank], 0.0 if given is None else given + stages[max(s, s + step)].latency)
            free[stages[s].rank] = ends[kind, s, k] = start + lengths[s][kind] * scales[k]
            ordered.append((start, ends[kind, s, k], (kind, s, k)))
    return sorted(ordered)


def group_seconds(ranks: Sequence[int], forward: Array, backward: Array, group: int, training: bool) -> Array:
    """What `_breadth_first` takes for one group, with no time for transfers, for many choices of the stages at once.

    `ranks` is by stage, and the seconds are by stage and choice.
    """
    passes = list(zip(ranks, forward, strict=True))
    if training:
        passes[-1:] = [(ranks[-1], forward[-1] + backward[-1]), *zip(ranks[-2::-1], backward[-2::-1], strict=True)]
    places, ends = np.arange(group)[:, None], np.zeros((group, forward.shape[1]))
    free = dict.fromkeys(ranks, ends[-1])
    for rank, seconds in passes:
        ends = np.maximum.accumulate(np.maximum(ends - places * seconds, free[rank])) + (places + 1) * seconds
        free[rank] = ends[-1]
    return ends[-1]


def _order_compute(
    stages: Sequence[Stage], scales: Sequence[float], policy: Policy, training: bool, forwarded: bool
) -> list[Span]:
    """Each compute action with its start and end, in an order that respects its dependencies."""
    last, split, microbatches = len(stages) - 1, policy.split and training, len(scales)
    limits = _limits(stages, policy, microbatches, training)
    lengths = [[duration(stage, kind, split) for kind in range(WEIGHT + 1)] for stage in stages]
    sizes = [[memory(stage, kind, split) for kind in range(WEIGHT + 1)] for stage in stages]
    ends: list[list[list[float]]] = [
        [[0.0] * microbatches * forwarded, [], [], []] for _ in stages
    ]  # by stage and kind
    own: dict[int, list[int]] = {}
    waiting: dict[int, list[int]] = {}  # by stage: the ranks that share state with it
    for index, stage in enumerate(stages):
        own.setdefault(stage.rank, []).append(index)
        waiting.setdefault(stage.after, []).append(stage.rank)
    postponing = [split and stage.postponable > 0 for stage in stages]
    # The microbatches that go through a stage together.
    group = microbatches if policy.feeding else len(own) if policy.name == "interleaved" else 1
    forward_rank = 0 if policy.forward_first or policy.name == "gpipe" else 2
    free, version = dict.fromkeys(own, 0.0), dict.fromkeys(own, 0)
    live = {rank: forwarded * microbatches * sum(stages[s].saved for s in mine) for rank, mine in own.items()}
    queue: list[tuple[float, int, int, float, int, int]] = []
    if policy.group and not any(stage.after >= 0 or stage.behind >= 0 or stage.alone for stage in stages):
        return _breadth_first(stages, scales, lengths, policy.group, training, forwarded)

    def offer(rank: int) -> None:
        now, options = free[rank], []
        for s in own[rank]:
            forwards, backwards, _, weights = ends[s]
            f, b, w = len(forwards), len(backwards), len(weights)
            stage = stages[s]
            if (
                f < microbatches
                and (s == 0 or len(ends[s - 1][FORWARD]) > f)
                and f - b < limits[s][0]
                and (not postponing[s] or f - w < limits[s][1])
                and (stage.after < 0 or len(ends[stage.after][FORWARD]) >= f)
            ):
                start = max(now, ends[s - 1][FORWARD][f] + stage.latency) if s else now
                options.append((start, forward_rank, f // group, s, start, FORWARD, s))
            if (
                training
                and b < f
                and (not postponing[s] or b - w < policy.backlog)
                and (s == last or len(ends[s + 1][BACKWARD]) > b)
                and (stage.behind < 0 or len(ends[stage.behind][BACKWARD]) >= b)
            ):
                start = max(now, ends[s + 1][BACKWARD][b] + stages[s + 1].latency) if s < last else now
                kind = BACKWARD
                if stage.recompute and start > now and policy.rooms:
                    if live[rank] + sizes[s][RECOMPUTE][0] <= policy.rooms[rank]:
                        start, kind = max(now, start - lengths[s][RECOMPUTE] * scales[b]), RECOMPUTE
                options.append((start, 1, b // group, -s, start, kind, s))
            if postponing[s] and w < b:
                options.append((now + policy.patience * lengths[s][WEIGHT] * scales[w], 3, w, -s, now, WEIGHT, s))
        version[rank] += 1
        if options:
            best = min(options)
            heapq.heappush(queue, (best[0], rank, version[rank], *best[4:]))

    for rank in own:
        offer(rank)
    ordered = []
    while queue:
        _, rank, seen, start, kind, s = heapq.heappop(queue)
        if seen != version[rank]:
            continue
        early, kind = kind == RECOMPUTE, BACKWARD if kind == RECOMPUTE else kind
        done = ends[s][kind]
        end = start + lengths[s][kind] * scales[len(done)]
        if early:
            middle = start + lengths[s][RECOMPUTE] * scales[len(done)]
            ordered.append((start, middle, (RECOMPUTE, s, len(done))))
            start, end = middle, max(end, middle + INSTANT)
        ordered.append((start, end, (kind, s, len(done))))
        free[rank], live[rank] = end, live[rank] + sizes[s][kind][1]
        done.append(end)
        offer(rank)
        if kind == FORWARD and s < last:
            offer(stages[s + 1].rank)
        elif kind == BACKWARD and s > 0:
            offer(stages[s - 1].rank)
        for other in waiting.get(s, ()) if kind == FORWARD else ():
            offer(other)
    assert all(len(own[BACKWARD if training else FORWARD]) == microbatches for own in ends)
    return ordered


def partner(action: Action) -> Action:
    """The other half of a transfer."""
    kind, stage, microbatch = action
    other, step = _PARTNERS[kind]
    return other, stage + step, microbatch


_PARTNERS = {
    SEND_VALUES: (RECEIVE_VALUES, 1),
    RECEIVE_VALUES: (SEND_VALUES, -1),
    SEND_GRADIENTS: (RECEIVE_GRADIENTS, -1),
    RECEIVE_GRADIENTS: (SEND_GRADIENTS, 1),
}
SENDS = {FORWARD: SEND_VALUES, BACKWARD: SEND_GRADIENTS}
RECEIVES = {FORWARD: RECEIVE_VALUES, BACKWARD: RECEIVE_GRADIENTS}


def make_schedule(
    stages: Sequence[Stage],
    microbatches: int,
    policy: Policy,
    training: bool = True,
    forwarded: bool = False,
    scales: Sequence[float] = (),
) -> dict[int, list[Action]]:
    """The actions of each rank that has a stage. Neighbouring stages must be on different ranks.

    If the microbatches are already `forwarded`, only backward is left. `scales` has their relative lengths.
    """
    return with_transfers(stages, _order_compute(stages, scales or [1.0] * microbatches, policy, training, forwarded))


def with_transfers(stages: Sequence[Stage], compute: Sequence[Span]) -> dict[int, list[Action]]:
    """Adds the transfers that the `compute` needs. What an earlier turn has produced is sent first."""
    ends = {action: end for _, end, action in compute}
    sources = [
        (kind, s - 1, k) if kind == FORWARD else (kind, s + 1, k)
        for kind, s, k in ends
        if (kind == FORWARD and s > 0) or (kind == BACKWARD and s < len(stages) - 1)
    ]
    places = {action: index for index, action in enumerate(ends)}
    transfers: dict[int, list[tuple[float, Action]]] = {stage.rank: [] for stage in stages}
    for end, _, (kind, s, k) in sorted((ends.get(own, -math.inf), places.get(own, own[2]), own) for own in sources):
        send = SENDS[kind], s, k
        receive = partner(send)
        transfers[stages[s].rank].append((end, send))
        transfers[stages[receive[1]].rank].append((end, receive))
    position = {action: i for share in transfers.values() for i, (_, action) in enumerate(share)}
    actions: dict[int, list[Action]] = {rank: [] for rank in transfers}
    issued = dict.fromkeys(transfers, 0)

    def issue(rank: int, through: int) -> None:
        if through >= issued[rank]:
            actions[rank] += [action for _, action in transfers[rank][issued[rank] : through + 1]]
            issued[rank] = through + 1

    for start, end, action in compute:
        kind, s, k = action
        rank = stages[s].rank
        if kind in SENDS:
            issue(rank, position.get((RECEIVES[kind], s, k), -1))
        # Post early what can arrive during this action. The size of a gradient is known. That of a value
        # comes in a header, for which the host has to wait, so it is posted only if it is long since sent.
        share = transfers[rank]
        while issued[rank] < len(share):
            produced, (next_kind, _, _) = share[issued[rank]]
            if not (produced < end if next_kind == RECEIVE_GRADIENTS else produced < start - (end - start) / 2):
                break
            issue(rank, issued[rank])
        actions[rank].append(action)
        if kind in SENDS:
            issue(rank, position.get((SENDS[kind], s, k), -1))
    for rank, share in transfers.items():
        issue(rank, len(share) - 1)
    return actions
