"""Seeded property tests of the partition, the scheduler, the simulator and the search."""

import itertools
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from problems import even, random_stages

from swaprt.errors import PlacementError, UsageError
from swaprt.plan import swap_search
from swaprt.plan.groups import expand
from swaprt.plan.partition import Segment, partition
from swaprt.plan.pricing import make_stages, price
from swaprt.plan.problem import Link, Problem, Rank, Times, VisitCost, Weight
from swaprt.plan.rebalance import FIRST, WINDOW, Monitor, judge, second_opinion
from swaprt.plan.schedule import BACKWARD, FORWARD, WEIGHT, Policy, Stage, make_schedule, narrowest, partner, preset
from swaprt.plan.search import make_plan, plan_for
from swaprt.plan.shortfall import check_fits
from swaprt.plan.simulate import DeadlockError, simulate
from swaprt.plan.timings import calibrated, is_convincing
from swaprt.runtime.timetable import common_stages
from swaprt.support.sizes import parse_bytes

NAMES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]


def every_split(count, parts):
    for cuts in itertools.combinations(range(1, count), parts - 1):
        yield list(itertools.pairwise([0, *cuts, count]))


@pytest.mark.parametrize("seed", range(40))
def test_partition_is_optimal(seed):
    rng = random.Random(seed)
    seconds, sizes = ([rng.choice([0, 1, 5 * rng.random()]) for _ in range(9)] for _ in range(2))
    segments = [Segment(rank, rng.choice([1, 0.4]), rng.uniform(3, 20)) for rank in range(rng.randint(1, 4))]

    def slowest(spans):
        fits = all(sum(sizes[a:b]) <= s.budget for (a, b), s in zip(spans, segments, strict=True))
        return max(sum(seconds[a:b]) / s.speed for (a, b), s in zip(spans, segments, strict=True)) if fits else 1e9

    found = partition(seconds, segments, sizes)
    cost = slowest(list(itertools.pairwise(itertools.accumulate(found, initial=0)))) if found else 1e9
    assert cost == pytest.approx(min(map(slowest, every_split(9, len(segments)))))


def finishes_when_every_transfer_blocks_its_rank(stages, actions):
    """Stricter than the simulator, and written apart from it: it holds only if there is one global order."""
    transfers = {rank: [a for a in own if a[0] > WEIGHT] for rank, own in actions.items()}
    while ready := [
        r for r, own in transfers.items() if own and transfers[stages[partner(own[0])[1]].rank][:1] == [partner(own[0])]
    ]:
        transfers[stages[partner(transfers[ready[0]].pop(0))[1]].rank].pop(0)
    return not any(transfers.values())


@pytest.mark.parametrize("seed", range(200))
def test_any_schedule_finishes_in_order_and_within_its_cap(seed):
    rng = random.Random(seed)
    stages, count, training = random_stages(rng), rng.randint(1, 9), rng.random() < 0.8
    policy = Policy(rng.choice(NAMES), rng.randint(0, 2), rng.choice([1, 2, 99]), rng.random() < 0.5, rng.random())
    policy = replace(policy, feeding=rng.random() < 0.3)
    actions = make_schedule(stages, count, policy, training)
    simulate(stages, actions, policy.split)
    assert finishes_when_every_transfer_blocks_its_rank(stages, actions)
    for index, stage in enumerate(stages):
        own = [(kind, k) for kind, s, k in actions[stage.rank] if s == index]
        last = WEIGHT if policy.split and stage.postponable else BACKWARD
        for kind in (FORWARD, BACKWARD, last) if training else (FORWARD,):
            assert [k for done, k in own if done == kind] == list(range(count))
        in_flight = itertools.accumulate((kind == FORWARD) - (kind == last) for kind, _ in own)
        assert not training or max(in_flight) <= (1 if stage.alone else policy.window)


@pytest.mark.parametrize("seed", range(100))
def test_deterministic_runs_add_to_a_shared_gradient_in_one_order_whatever_the_times(seed):
    def some_stages():
        calls = [VisitCost(unit, *(rng.choice([0, 3 * rng.random()]) for _ in range(3))) for unit in placement]
        problem = Problem(calls, [Rank(1 << 30)] * 4, count, [Weight(str(i), 8, 8) for i in range(4)], uses)
        return make_stages(replace(problem, deterministic=True), placement)

    rng = random.Random(seed)
    placement = {str(index): stage.rank for index, stage in enumerate(random_stages(rng))}
    uses, count = {unit: rng.sample(range(4), rng.randint(0, 2)) for unit in placement}, rng.randint(1, 9)
    stages = common_stages([some_stages() for _ in range(rng.randint(1, 2))], False, deterministic=True)
    policy = Policy(rng.choice(NAMES), rng.randint(0, 2), rng.choice([1, 2, 99]), rng.random() < 0.5, rng.random())
    actions = make_schedule(stages, count, policy)
    simulate(stages, actions, policy.split)
    assert finishes_when_every_transfer_blocks_its_rank(stages, actions)
    for rank, weight in itertools.product(actions, range(4)):
        users = [int(unit) for unit in reversed(placement) if placement[unit] == rank and weight in uses[unit]]
        adding = [(kind, s, k) for kind, s, k in actions[rank] if kind in (BACKWARD, WEIGHT) and s in users]
        assert len(users) < 2 or adding == [(BACKWARD, s, k) for k in range(count) for s in users]


def test_the_simulator_finds_a_deadlock():
    stages = [Stage(0, 1, 1), Stage(1, 1, 1)]
    actions = make_schedule(stages, 3, Policy("1f1b"))
    transfers = [index for index, action in enumerate(actions[1]) if action[0] > WEIGHT]
    actions[1].append(actions[1].pop(transfers[2]))
    with pytest.raises(DeadlockError):
        simulate(stages, actions, False)


@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (4, 8), (4, 12), (8, 32), (64, 128)])
def test_the_published_bubbles(ranks, count):
    """With forward, input backward and weight backward at one second a rank."""

    def bubble(name, layout):
        stages = [Stage(rank, *(n / layout.count(rank) for n in (1, 2, 1))) for rank in layout]
        policy = preset(name, ranks)
        return simulate(stages, make_schedule(stages, count, policy), policy.split).seconds - 3 * count

    line = list(range(ranks))
    assert bubble("gpipe", line) == bubble("1f1b", line) == pytest.approx(3 * (ranks - 1))
    assert bubble("interleaved", line * 2) == pytest.approx(3 * (ranks - 1) / 2)
    assert bubble("zero-bubble", line) == pytest.approx(ranks - 1)  # ZB-H1: (p - 1)(F + B - W)
    assert bubble("zero-bubble", line + line[-2::-1]) == pytest.approx((ranks - 1) / 2)  # ZB-V: only the first fill


def random_problem(rng, layers, ranks, **settings):
    calls, weights = [], []
    for index in range(layers):
        forward = rng.uniform(0.5, 3)
        calls.append(
            VisitCost(f"l{index}", forward, 2 * forward, forward, saved=rng.randint(0, 9), incoming=rng.randint(0, 5))
        )
        weights.append(Weight(f"w{index}", *[rng.randint(1, 9)] * 3))
    uses = {call.unit: [index] for index, call in enumerate(calls)}
    uses[calls[-1].unit] += [0] * (rng.random() < 0.5)
    machines = [Rank(rng.randint(30, 60) * layers // ranks, rng.choice([1, 1, 0.5])) for _ in range(ranks)]
    return Problem(calls, machines, 6, weights, uses, near=Link(0.05, 10), far=Link(0.05, 10), **settings)


@pytest.mark.parametrize("seed", range(40))
def test_the_planner_equals_brute_force(seed):
    rng = random.Random(seed)
    ranks, schedule = rng.randint(2, 4), rng.choice(["gpipe", "1f1b"])
    problem = random_problem(rng, rng.randint(ranks, 9), ranks, schedule=schedule)
    splits = every_split(len(problem.calls), ranks)
    placements = [{f"l{i}": rank for rank, span in enumerate(spans) for i in range(*span)} for spans in splits]
    lacking, seconds = min(price(problem, placement, Policy(schedule)).cost for placement in placements)
    plan, free = make_plan(problem), make_plan(replace(problem, schedule="auto"))
    assert plan.fits == (lacking == 0)
    assert lacking or (plan.seconds == pytest.approx(seconds) and free.fits)
    assert lacking or schedule == "gpipe" or free.seconds <= plan.seconds * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_the_windows_that_pricing_skips_are_too_narrow_to_win(seed):
    rng = random.Random(seed)
    stages, count = random_stages(rng), rng.randint(2, 12)
    policy = replace(preset(rng.choice(["gpipe", "1f1b", "zero-bubble", "interleaved"]), 4), window=rng.randint(1, 4))
    seconds = simulate(stages, make_schedule(stages, count, policy), policy.split).seconds
    assert narrowest(stages, policy, count, seconds) <= policy.window
    assert narrowest(stages, policy, count, seconds / 100) > policy.window


@pytest.mark.parametrize(("saved", "schedule"), [(1 << 10, "gpipe"), (1 << 20, "1f1b")])
def test_auto_runs_all_forwards_first_only_if_that_holds_next_to_nothing(saved, schedule):
    calls = [VisitCost(str(index), 1.0, 2.0, saved=saved) for index in range(2)]
    assert make_plan(Problem(calls, [Rank(1 << 40)] * 2, 16)).schedule == schedule


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_batch_in_parts_has_a_bubble_in_each_pass(ranks):
    problem = replace(even(ranks=ranks), microbatches=1, parts=6)
    plan = plan_for(problem, {f"l{index}": index * ranks // 8 for index in range(8)})
    assert plan.step_seconds == pytest.approx(8 * 3 / ranks * (6 + ranks - 1) / 6)
    assert plan.bubble == pytest.approx((ranks - 1) / (6 + ranks - 1))
    assert [rank.peak_bytes for rank in plan.ranks] == [8 // ranks * 110] * ranks  # as if it ran whole


def test_one_batch_in_parts_is_balanced_in_each_pass():
    """Cut in the middle, both ranks would be equally busy, one going forward and the other going backward."""
    problem = replace(even(schedule="auto"), microbatches=1, parts=16)
    for index, call in enumerate(problem.calls):
        call.forward, call.backward = (3.0, 0.0) if index < 4 else (0.0, 3.0)
    assert make_plan(problem).step_seconds < 0.6 * 24


def test_a_thousand_layers_on_64_ranks():
    plan = make_plan(replace(even(1000, 64), microbatches=128))
    assert {len(stage.layers) for stage in plan.stages} == {15, 16}


def test_pricing_a_placement_again_keeps_its_best_schedule():
    problem = even(16, 4, schedule="auto")
    looped = make_plan(replace(problem, schedule="interleaved"))
    assert plan_for(problem, looped.placement).seconds <= 1.01 * looped.seconds


def test_pins_in_any_order():
    plan = make_plan(even(pins={"l0": 1, "l7": 0}))
    assert (plan.placement["l0"], plan.placement["l7"]) == (1, 0)
    assert sum(plan.placement.values()) == 4


def test_a_slow_link_between_hosts_moves_the_cut_to_a_narrow_place():
    problem = even(far=Link(0, 1.0))
    for call in problem.calls:
        call.incoming = 0 if call.unit == "l3" else 50
    assert make_plan(problem).stages[1].layers[0] == "l4"
    assert make_plan(replace(problem, ranks=[Rank(10**9, host=h) for h in "ab"])).stages[1].layers[0] == "l3"


def test_a_tight_budget_limits_the_microbatches_in_flight():
    plan = make_plan(even(budget=400 + 3 * 40, schedule="gpipe"))
    assert plan.fits and plan.policy.window == 3


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_is_lost_by_not_searching_where_swapped_state_is_far_behind(seed, monkeypatch):
    rng = random.Random(seed)
    problem = even(budget=rng.randint(1900, 2000), swap_bandwidth=10 ** rng.uniform(-1, 1))
    calls = [replace(call, saved=rng.randint(40, 50)) for call in problem.calls]
    weights = [replace(weight, gradient=100, state=200, pageable=True) for weight in problem.weights]
    plan = make_plan(problem := replace(problem, calls=calls, weights=weights))
    monkeypatch.setattr(swap_search, "FAR_BEHIND", 1e9)
    assert plan.fits and plan.seconds == pytest.approx(make_plan(problem).seconds, rel=0.01)


def test_a_plan_that_cannot_fit_says_who_lacks_what():
    problem = even(budget=410)
    with pytest.raises(PlacementError, match=r"Rank 0 needs 440 B for l0 … l3.*lacks 30 B.*more ranks.*microbatches"):
        check_fits(problem, make_plan(problem))
    with pytest.raises(PlacementError, match=r"more ranks\.$"):
        check_fits(replace(problem, divisible=False), make_plan(problem))


def test_names_and_globs():
    names = ["", "h", "h.0", "h.0.up", "h.1", "h.1.up", "head"]
    assert expand({"h.0": 0, "h.*": 1, "*.up": 2}, names, 3) == {"h.0": 0, "h.1": 1, "h.0.up": 2, "h.1.up": 2}
    with pytest.raises(PlacementError, match="Did you mean 'head'"):
        expand({"haed": 0}, names, 2)


def watched(change, samples=WINDOW):
    problem = replace(even(), measured=True)
    plan = make_plan(problem)
    monitor = Monitor(problem, plan)
    for _, rank in itertools.product(range(samples), range(2)):
        monitor.add(rank, {unit: (*change(rank, index), 0.0) for index, unit in enumerate(plan.placement)})
    return problem, plan, monitor


def test_a_slow_rank_is_told_from_costly_layers():
    problem, plan, monitor = watched(lambda rank, _: (3.0, 6.0) if rank else (1.0, 2.0))
    assert monitor.slow_rank(0) and not monitor.changed_layers()
    verdict = judge(problem, plan, monitor.times(), True)
    assert "rank 1 runs 3.0 times slower" in verdict.reason and sum(verdict.decision.plan.placement.values()) == 2

    problem, plan, monitor = watched(lambda _, index: (1.0, 0.0 if index < 4 else 2.0))
    assert monitor.changed_layers() and not monitor.slow_rank(0)
    verdict = judge(problem, plan, monitor.times(), True)
    assert "costs have changed" in verdict.reason and sum(verdict.decision.plan.placement.values()) == 3
    assert not judge(replace(problem, far=Link(0, 1e-3)), plan, monitor.times(), True).reason  # the pause is too long


@pytest.mark.parametrize(("slowdown", "seconds"), [(1.3, 50), (2.0, 15)])
def test_the_milder_a_slowdown_the_longer_it_must_last(slowdown, seconds):
    *_, monitor = watched(lambda rank, _: (slowdown, 2 * slowdown) if rank else (1.0, 2.0))
    assert [monitor.slow_rank(100 + now) for now in (0, seconds - 1, seconds + 1)] == [False, False, True]


def test_noise_moves_nothing():
    rng = random.Random(0)
    *_, plan, monitor = watched(lambda *_: (1.0, 2.0))
    for step, rank in itertools.product(range(500), range(2)):
        mood = 1.9 if (step // 40) % 4 == rank else 1.0
        monitor.add(
            rank,
            {u: (mood * rng.lognormvariate(0, 0.2), 2 * mood * rng.lognormvariate(0, 0.2), 0) for u in plan.placement},
        )
        assert not monitor.slow_rank(step / 5) and not monitor.changed_layers()


def test_sizes():
    sizes = {
        "20GB": 20 * 10**9,
        "20 GiB": 20 << 30,
        "512m": 512 << 20,
        "1.5 kib": 1536,
        "4096": 4096,
        7: 7,
        2e9: 2 * 10**9,
    }
    assert {size: parse_bytes(size) for size in sizes} == sizes
    for nonsense in ("lots", "", "-1GB", "20 GBs", "1,5GB", 0, True, float("nan"), float("inf"), 0.5, None):
        with pytest.raises(UsageError, match="positive number of bytes"):
            parse_bytes(nonsense)


def test_planning_and_control_never_import_torch():
    code = (
        "import sys, swaprt_launcher.cli, swaprt_launcher.status, "
        "swaprt.control.coordinator; print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "False\n"


def sampled(plan, seconds, count=FIRST):
    """By rank, what `seconds(rank, layer, sample)` gives for the forward pass of each of its layers."""
    own = [[(i, unit) for i, (unit, home) in enumerate(plan.placement.items()) if home == rank] for rank in range(2)]
    return [
        [{unit: ((s := seconds(rank, i, n)), 2 * s, 0.0) for i, unit in own[rank]} for n in range(count)]
        for rank in range(2)
    ]


def test_the_first_steps_mend_what_a_trial_got_wrong():
    misled = even().timed(
        Times({f"l{i}": (4.0, 8.0, 0.0) if i == 7 else (1.0, 2.0, 0.0) for i in range(8)}, [1.0, 1.0])
    )
    plan = make_plan(misled)
    assert sum(plan.placement.values()) < 4
    verdict = second_opinion(misled, plan, sampled(plan, lambda *_: 1.0))
    assert "real steps differ" in verdict.reason and sum(verdict.decision.plan.placement.values()) == 4


@pytest.mark.parametrize("seed", range(20))
def test_noise_in_a_trial_or_in_the_first_steps_moves_nothing(seed):
    rng, problem = random.Random(seed), even()
    plan, moods = make_plan(problem), [rng.uniform(1, 1.7) for _ in range(2)]
    samples = sampled(
        plan, lambda rank, *_: moods[rank] * rng.lognormvariate(0, 0.25) * (1 + 4 * (rng.random() < 0.08))
    )
    fresh = make_plan(problem.timed(calibrated(problem.calls, samples, [1.0, 1.0])))
    assert sum(fresh.placement.values()) == 4 or not is_convincing(problem, samples, plan, fresh)
    assert not second_opinion(problem, plan, samples).reason
