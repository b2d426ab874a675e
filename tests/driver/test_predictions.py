"""The plan's peak memory against real steps, and how timings become its step time."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from allocations import most_allocated
from nets import Lm, Net, mse, next_token, pairs, tokens, with_autocast
from problems import even
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close

import swaprt
from swaprt.devices.device import Device
from swaprt.driver.calibration import allocation_seconds, enough, later_samples
from swaprt.model.absent import is_away
from swaprt.plan.problem import VisitCost, Weight
from swaprt.plan.search import make_plan
from swaprt.plan.timings import calibrated
from swaprt.profiler.optimizers import study
from swaprt.support import tree


def convolutions():
    """Each block saves its own output, which the next one saves too."""
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(96, 96, 3, padding=1), nn.ReLU()) for _ in range(10)))


HALVES = {"": 0, "blocks.[345]": 1, "head": 1}
MODELS = {
    "language": (lambda: Lm(6, width=256), next_token, lambda: tokens(8, 96), HALVES),
    "autocast": (lambda: Lm(6, width=256), with_autocast, lambda: tokens(8, 96), HALVES),
    "convolutions": (
        convolutions,
        lambda m, x: F.l1_loss(m(x), x),
        lambda: torch.randn(8, 96, 24, 24),
        {"": 0, "[5-9]": 1},
    ),
}


@on_ranks(2, rig="cpu", name=MODELS, schedule=["gpipe", "zero-bubble"])
def test_peak_memory_with_and_without_accumulation(job, name, schedule):
    build, loss_fn, make_batch, placement = MODELS[name]
    model, batch = build(), make_batch()
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"microbatches": 4, "schedule": schedule, "placement": placement, "rebalance": False}
    with swaprt.Pipeline(model, loss_fn, example=batch, optimizer=optimizer, **options) as pipe:

        def train(steps):
            for _ in range(steps):
                pipe.step(batch)
            optimizer.step()
            optimizer.zero_grad()

        train(1)
        resting = tree.tensors(
            [batch, list(optimizer.state.values()), [p for p in model.parameters() if not is_away(p)]]
        )
        measured = [sum(t.nbytes for t in resting) + most_allocated(lambda n=n: train(n)) for n in (1, 2)]
        planned = pipe.plan.ranks[job.rank]
        assert_close([planned.cleared_peak_bytes, planned.peak_bytes], measured, rtol=0.1, atol=0)


@on_ranks(slow=[1])
def test_layers_are_timed_beside_the_users_phase_hooks(job):
    """On a clock that moves only when a layer's hook says so, each pass is charged to its own layer."""
    net, clock, samples = Net(), [0.0], []

    def spend(seconds):
        return lambda *_: clock.append(clock[-1] + seconds)

    for index, block in enumerate(net.blocks):
        swaprt.hooks.on_phases(block.up, forward_end=spend(index + 1), backward_begin=spend(10 * index + 10))
    with swaprt.Pipeline(net, mse, example=pairs(), microbatches=2) as pipe, pytest.MonkeyPatch.context() as patch:
        patch.setattr(job._world.device, "mark", lambda: clock[-1])
        patch.setattr(job._world.agent, "add_sample", lambda _, sample: samples.append(sample))
        pipe.step(pairs())
    blocks = {f"blocks.{index}": (index + 1, 10 * index + 10, 0) for index in range(4)}
    assert samples == [{"first": (0, 0, 0), **blocks, "last": (0, 0, 0)}]


@pytest.mark.parametrize(("schedule", "cleared"), [("gpipe", 8 * 40 - 3 * 10), ("1f1b", 2 * 40)])
def test_gradients_appear_as_backward_reaches_them(schedule, cleared):
    """Under GPipe the last of them appears once three of the four layers have let go of their activations."""
    problem = even(schedule=schedule)
    rank = make_plan(replace(problem, weights=[replace(w, gradient=100, direct=True) for w in problem.weights])).ranks[
        0
    ]
    assert rank.cleared_peak_bytes == 800 + cleared
    assert rank.peak_bytes == 800 + (8 if schedule == "gpipe" else 2) * 40


@pytest.mark.parametrize(
    ("kind", "for_gpu", "expected"), [("SGD", True, (0, 0)), ("AdamW", False, (2, 0)), ("AdamW", True, (0, 1))]
)
def test_an_optimizers_temporaries_are_measured(kind, for_gpu, expected):
    optimizer = getattr(torch.optim, kind)(nn.Linear(2, 2).parameters())
    traits = study(optimizer, Device(torch.device("cpu")), for_gpu)
    assert (traits.temp_of_largest, traits.temp_of_all) == pytest.approx(expected, abs=0.01)


def test_a_trial_goes_on_while_it_is_short_and_unsteady():
    assert not any(map(enough, ([], [1], [5, 1], [5, 1, 1.1])))
    assert all(map(enough, ([60], [1, 30], [5, 1, 1.01], [5, 1, 1.1, 2])))


def test_a_step_pays_once_for_allocating_gradients():
    record = SimpleNamespace(uses={"layer": [0]})
    rounds = [[[{"layer": (1.0, backward, 0.0)} for backward in (first, 2.0, 2.0)], []] for first in (2.5, 3.5)]
    assert later_samples(rounds) == [[{"layer": (1.0, 2.0, 0.0)}] * 4, []]
    seconds = allocation_seconds(record, [Weight("w", 10**9, 10**9)], rounds)
    problem = replace(even(budget=10**12), weights=[Weight("w", 10**9, 10**9)] * 8)
    slower = make_plan(replace(problem, allocation_seconds=seconds))
    assert slower.step_seconds - make_plan(problem).step_seconds == pytest.approx(4.0)  # a second for each of 4 layers


@pytest.mark.parametrize(("hiccup", "expected"), [(1.8, 1.1), (60.0, 1.15)])
def test_a_hiccup_lengthens_the_step_but_moves_no_cut(hiccup, expected):
    calls = [VisitCost("one", counts=(1,)), VisitCost("other", counts=(2,))]
    samples = [[{"one": (seconds, 0.0, 0.0)} for seconds in (1.0, 1.0, hiccup, 1.0)], [{"other": (1.0, 0.0, 0.0)}] * 4]
    found = calibrated(calls, samples, [1.0, 1.0]).units
    assert found["one"] == found["other"] == pytest.approx((expected, 0, 0))


def test_calibration_evens_out_a_busy_rank_only_by_layers_that_matter():
    flops = {"block 0": 100, "block 1": 100, "dropout": 0, "norm": 0, "head": 500}
    calls = [VisitCost(unit, counts=(count,)) for unit, count in flops.items()]

    def forward_seconds(*ranks):
        samples = [[{unit: (seconds, 0.0, 0.0) for unit, seconds in own.items()}] for own in ranks]
        return {unit: seconds[0] for unit, seconds in calibrated(calls, samples, [1.0, 1.0]).units.items()}

    found = forward_seconds({"block 0": 1.0}, {"block 1": 1.5, "head": 6.0})
    assert found == pytest.approx({"block 0": 1.25, "block 1": 1.25, "head": 5.0})
    found = forward_seconds({"dropout": 0.001, "head": 6.0}, {"block 0": 1.0, "block 1": 1.0, "norm": 0.002})
    assert (found["head"], found["block 0"]) == pytest.approx((6.0, 1.0))
