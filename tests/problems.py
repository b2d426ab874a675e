"""Inputs for the planner."""

from swaprt.plan.problem import Problem, Rank, VisitCost, Weight
from swaprt.plan.schedule import Stage


def even(layers=8, ranks=2, budget=10**9, **settings):
    calls = [VisitCost(f"l{index}", 1.0, 2.0, saved=10) for index in range(layers)]
    weights, uses = [Weight(call.unit, 100) for call in calls], {call.unit: [i] for i, call in enumerate(calls)}
    return Problem(calls, [Rank(budget)] * ranks, 8, weights, uses, **{"schedule": "1f1b", **settings})


def random_stages(rng, size=4):
    ranks = [0]
    for _ in range(rng.randint(0, 9)):
        ranks.append(rng.choice([rank for rank in range(size) if rank != ranks[-1]]))
    stages = []
    for index, rank in enumerate(ranks):
        forward, postponable, rest, latency = (rng.choice([0, 1, 3 * rng.random()]) for _ in range(4))
        later = range(index + 1, len(ranks))
        after = rng.choice(later) if later and rng.random() < 0.2 else -1
        stages.append(Stage(rank, forward, postponable + rest, postponable, latency, saved=1, held=1, after=after))
        stages[-1].alone = rng.random() < 0.05
    return stages
