"""One rank's actions for one call, whose microbatches may each follow a different program."""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from swaprt.plan.ordering import GROWTH, profile
from swaprt.plan.schedule import (
    RECEIVE_GRADIENTS,
    RECEIVE_VALUES,
    WEIGHT,
    Action,
    Policy,
    Stage,
    make_schedule,
    partner,
)
from swaprt.plan.simulate import simulate

EFFORT = 1000  # microbatches times stages, over the schedules that are tried for one step


class Passes(enum.Enum):
    """Those that a call runs."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()  # of an earlier call
    BOTH = enum.auto()


@dataclass(eq=False)
class Timetable:
    ranks: list[int]  # by stage: its rank in the job
    actions: list[Action]
    trailing: list[Action]  # weight actions after the last transfer, which gradient sums may overlap
    postponing: set[int]  # the stages that have weight actions
    expected: Counter[int]  # messages, by sender
    in_order: bool  # a microbatch's forward ends before the next one's begins


def _merge(one: list[Stage], other: list[Stage]) -> list[Stage]:
    """The shortest sequence of stages that has the ranks of both in order. A stage with nothing to run relays."""
    table: list[list[list[Stage]]] = [[[] for _ in range(len(other) + 1)] for _ in range(len(one) + 1)]
    for i in range(len(one), -1, -1):
        for j in range(len(other), -1, -1):
            if i == len(one) or j == len(other):
                table[i][j] = one[i:] + other[j:]
            elif one[i].rank == other[j].rank:
                table[i][j] = [one[i], *table[i + 1][j + 1]]
            else:
                table[i][j] = min([one[i], *table[i + 1][j]], [other[j], *table[i][j + 1]], key=len)
    merged = table[0][0]
    return [stage for index, stage in enumerate(merged) if index == 0 or stage.rank != merged[index - 1].rank]


def common_stages(variants: Sequence[list[Stage]], stateful: bool, deterministic: bool) -> list[Stage]:
    alike = len({tuple((stage.rank, stage.after, stage.alone) for stage in stages) for stages in variants}) == 1
    if len(variants) == 1 or (alike and not deterministic):
        return variants[0]
    # A layer may run in different stages for different microbatches, which must then not overtake each other.
    stages = [replace(stage, after=-1) for stage in functools.reduce(_merge, variants)]
    if stateful:
        stages[0].after = len(stages) - 1
        stages[0].alone = any(stage.alone for own in variants for stage in own)
    if deterministic:
        ranks = [stage.rank for stage in stages]
        stages = [replace(stage, behind=ranks.index(stage.rank), postponable=0.0) for stage in stages]
    return stages


class Sizes(NamedTuple):
    """Of microbatches that differ."""

    scales: tuple[float, ...]  # as multiples of the one that was recorded
    flexible: bool  # the script has left the schedule open


def _fitted(stages: list[Stage], policy: Policy, sizes: Sizes) -> dict[int, list[Action]] | None:
    """The fastest schedule for these sizes that has room. With more in flight, a long microbatch holds up fewer."""
    count, growth = len(sizes.scales), (GROWTH ** profile(sizes.scales)[-1]) ** 2
    found: list[tuple[float, int, dict[int, list[Action]]]] = []
    looser = [replace(policy, slack=policy.slack + more, forward_first=True) for more in (0, 1, 3)]
    for tried in [policy, *looser * sizes.flexible][: 1 + EFFORT // (count * len(stages))]:
        schedule = make_schedule(stages, count, tried, scales=sizes.scales)
        timeline = simulate(stages, schedule, tried.split, sizes.scales)
        if all(peak * growth <= policy.rooms[rank] for rank, peak in timeline.peak.items()):
            found.append((timeline.seconds, len(found), schedule))
    return min(found)[2] if found else None


def make_timetable(
    stages: list[Stage], count: int, policy: Policy, passes: Passes, first: int, rank: int, sizes: Sizes | None = None
) -> Timetable:
    """For the replica whose ranks start at `first`."""
    if (schedule := sizes and _fitted(stages, policy, sizes)) is None:
        schedule = make_schedule(stages, count, policy, passes is not Passes.FORWARD, passes is Passes.BACKWARD)
        simulate(stages, schedule, policy.split)  # raises rather than let the ranks deadlock
    return timetable_of(stages, schedule, first, rank)


def timetable_of(stages: Sequence[Stage], schedule: Mapping[int, list[Action]], first: int, rank: int) -> Timetable:
    ranks, actions = [first + stage.rank for stage in stages], schedule.get(rank - first, [])
    end = max((index + 1 for index, action in enumerate(actions) if action[0] != WEIGHT), default=0)
    expected = Counter(ranks[partner(a)[1]] for a in actions if a[0] in (RECEIVE_VALUES, RECEIVE_GRADIENTS))
    postponing, in_order = {s for kind, s, _ in actions if kind == WEIGHT}, stages[0].after == len(stages) - 1
    return Timetable(ranks, actions[:end], actions[end:], postponing, expected, in_order)
