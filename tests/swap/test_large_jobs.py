"""Groups of microbatches, swapped optimizer state under zero-bubble, tiles of long rows, and spilling."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from allocations import most_allocated
from links import swap_speed
from nets import Lm, next_token, tokens
from ranks import on_ranks
from torch import nn
from twins import Twins, adamw

import swaprt
from swaprt.batching import tiles
from swaprt.errors import PlacementError
from swaprt.plan.schedule import BACKWARD, FORWARD, Policy, Stage, make_schedule
from swaprt.plan.simulate import simulate
from swaprt.swap.store import Store
from swaprt.weights import spilling


def test_breadth_first_schedules_finish_and_visit_a_stage_once_a_group():
    draw = random.Random(0)
    for _ in range(100):
        ranks, loops, count, group = draw.randint(2, 4), draw.randint(1, 4), draw.randint(1, 12), draw.randint(1, 6)
        stages = [
            Stage(index % ranks, draw.random(), draw.random(), latency=draw.random() / 4)
            for index in range(ranks * loops)
        ]
        schedule = make_schedule(stages, count, Policy("interleaved", group=group))
        simulate(stages, schedule, False)
        for actions in schedule.values():
            passes = [  # the last stage's two are one
                (stage, kind if stage < len(stages) - 1 else None, microbatch // group)
                for kind, stage, microbatch in actions
                if kind in (FORWARD, BACKWARD)
            ]
            assert len(passes) == 2 * loops * count and len(list(itertools.groupby(passes))) == len(set(passes))


@pytest.mark.slow
@on_ranks(2, rig="cpu late gpu")
def test_weights_are_fetched_once_for_a_group(job):
    fetched, get, options = [], Store.get, {"microbatches": 8, "schedule": "auto", "memory_budget": "4MiB"}
    with swap_speed(1e6), Twins(lambda: Lm(24), next_token, tokens(), adamw, **options) as twins:
        twins.train(tokens())
        group = twins.pipe.plan.policy.group
        assert group > 1
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Store, "get", lambda store, ticket: fetched.append(ticket.size) or get(store, ticket))
            twins.pipe.evaluate(tokens())
        assert sum(fetched) <= sum(weight.nbytes for _, weight in twins.pipe.named_parameters()) * 8 / group
        twins.backward(tokens(), 0.5)
        twins.train(tokens())


@on_ranks(2, rig="cpu late")
def test_swapping_only_the_optimizers_state_keeps_deferred_gradients(job):
    options = {"microbatches": 4, "schedule": "zero-bubble", "memory_budget": "26MiB"}
    with Twins(lambda: Lm(4, width=512), next_token, tokens(8, 16), adamw, **options) as twins:
        twins.train(tokens(8, 16), tokens(8, 16))
        plan = twins.pipe.plan
        assert plan.swaps and plan.policy.split and all(rank.resident_bytes <= rank.budget for rank in plan.ranks)
        assert "of disk, with copies at" in str(plan) and plan.host_bytes > 0


class Gated(nn.Module):
    def __init__(self, change=lambda x: x, inner=64):
        super().__init__()
        self.up, self.down, self.change = nn.Linear(8, 2 * inner), nn.Linear(inner, 8), change

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.change(F.silu(gate) * value))


def test_only_modules_that_treat_each_token_alone_are_tiled():
    alone = [
        lambda x: x,
        lambda x: x.softmax(-1),
        lambda x: x / x.square().mean(-1, keepdim=True),
        lambda x: F.dropout(x, 0.0),
    ]
    mixing = [
        lambda x: x.cumsum(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x / x.shape[1],
        lambda x: x.flip(1),
    ]
    mixing += [lambda x: F.dropout(x, 0.5), lambda x: x + torch.arange(x.shape[1])[:, None], lambda x: x @ x.mT @ x]
    widths = [tiles.widest_in(Gated(change), torch.empty(1, 5, 8)) for change in alone + mixing]
    assert widths == [128] * len(alone) + [0] * len(mixing)


@on_ranks(2, rig="cpu late")
def test_a_row_that_no_rank_could_hold_runs_in_tiles(job):
    def loss_fn(model, x):
        return model(x).square().mean()

    def build(change=lambda x: x):
        return nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), Gated(change, 1024)) for _ in range(2)))

    rows, options = torch.randn(2, 2048, 8), {"microbatches": 2, "memory_budget": "16MiB"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "TILE", 1 << 16)
        with Twins(build, loss_fn, rows, **options) as twins:
            twins.train(rows, rows[:, :777])
            assert "run in tiles" in str(twins.pipe.plan)
            assert job.device.type != "cpu" or most_allocated(lambda: twins.pipe.step(rows)) < 16 << 20
        with pytest.raises(PlacementError, match="shorten the rows, since") as refusal:
            swaprt.Pipeline(build(lambda x: x.cumsum(1)), loss_fn, example=rows, **options)
        assert "more ranks" not in str(refusal.value)


def test_what_a_save_collects_lies_in_a_file_without_a_name(tmp_path):
    given = torch.randn(600, 600).t()
    spilled = spilling.on_the_host(tmp_path, given)
    assert torch.equal(spilled, given) and not spilled.untyped_storage().resizable() and not any(tmp_path.iterdir())
