"""The turns of an open step, for random stages, calls and limits."""

import math
import random
from collections import Counter

import pytest

from swaprt.plan.schedule import BACKWARD, FORWARD, WEIGHT, Stage
from swaprt.plan.simulate import peak_bytes, simulate
from swaprt.plan.turns import Limits, Progress, make_turn, time_update


def random_stages(draw):
    ranks = [draw.randrange(4)]
    for _ in range(draw.randrange(6)):
        ranks.append(draw.choice([rank for rank in range(4) if rank != ranks[-1]]))
    stages = []
    for rank in ranks:
        forward, backward = draw.choice([0, draw.random()]), draw.choice([0, 1, 2]) * draw.random()
        stage = Stage(rank, forward, backward, draw.choice([0, backward / 2]), draw.choice([0, 0.1]), 10, 10)
        stage.recompute, stage.revived = draw.choice([(0, 0), (backward / 3, 5)])
        stages.append(stage)
    return stages


@pytest.mark.parametrize("seed", range(10))
def test_each_pass_runs_once_and_in_order_and_no_turn_deadlocks(seed):
    draw = random.Random(seed)
    for _ in range(30):
        stages, foresight = random_stages(draw), draw.random() < 0.4
        limits = Limits((draw.choice([0, 25, 60, math.inf]),) * 4, draw.random() < 0.5, draw.choice([1, 2, 99]))
        sizes = [1 if foresight else draw.choice([1, 1, 3]) for _ in range(draw.randint(1, 9))]
        progress, made, waiting = Progress.none(len(stages)), Counter(), 0
        for number, due in enumerate([*sizes, 0]):
            first, foreseen = made[BACKWARD, 0], max(0, len(sizes) - 1 - number) * foresight
            actions, after = make_turn(stages, progress, due, foreseen, limits)
            timeline = simulate(stages, actions, limits.split)
            for _, _, (kind, s, k) in (span for spans in timeline.spans.values() for span in spans):
                if kind in (FORWARD, BACKWARD, WEIGHT):
                    assert first + k + waiting * (kind == FORWARD) == made[kind, s]
                    made[kind, s] += 1
            assert made[FORWARD, len(stages) - 1] == sum(sizes[: number + 1])
            assert max(after.owed) <= 3 * len(stages) + 3, "the backward passes fall behind"
            waiting += due
            if foresight or number >= len(sizes) - 1 or draw.random() < 0.7:  # or one backward() serves two calls
                after, waiting = after.owing(waiting), 0
            progress = after
        for s, stage in enumerate(stages):
            assert made[BACKWARD, s] == sum(sizes)
            assert made[WEIGHT, s] == sum(sizes) * (limits.split and stage.postponable > 0)


def even(count, **more):
    return [Stage(rank, 1, saved=10, held=10, **more) for rank in range(count)]


def gain(stages, calls, room=math.inf, foresight=False):
    timeline = time_update(stages, Limits((room,) * len(stages), True), calls, foresight)
    return calls * sum(stage.forward + stage.backward for stage in stages) / timeline.seconds


def test_a_turn_takes_one_forward_pass_or_one_ranks_work():
    assert gain(even(2, backward=2, postponable=1), 8) == pytest.approx(48 / 26)
    assert gain(even(2, backward=2), 8) == pytest.approx(48 / 27)
    assert gain(even(2, backward=2, recompute=1), 8) >= 48 / 27
    assert gain(even(4, backward=2), 16) == pytest.approx(192 / 72)


def test_foresight_is_as_fast_as_one_forward_and_one_backward():
    for count in (4, 8):
        assert gain(even(count, backward=2), 16, foresight=True) == pytest.approx(16 * count / (15 + count))


@pytest.mark.parametrize("room", [10, 20, 30])
@pytest.mark.parametrize("foresight", [False, True])
def test_activations_stay_within_their_room(room, foresight):
    stages = even(4, backward=2, postponable=1)
    timeline = time_update(stages, Limits((room,) * 4, True), 8, foresight)
    for spans in timeline.spans.values():
        assert peak_bytes(stages, [action for _, _, action in spans], True) <= room
