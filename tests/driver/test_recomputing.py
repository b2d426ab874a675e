"""A script's checkpointing is a permission, and a step that runs out of memory is planned again and repeated."""

import pytest
import torch
from links import FAST, linked
from nets import Block, Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from twins import Twins

import swaprt
from swaprt.errors import UsageError


class Checkpointed(Lm):
    def __init__(self, reentrant, span=1, count=6):
        super().__init__(count)
        self.reentrant, self.span = reentrant, span

    def forward(self, ids):
        x = self.embed(ids)
        for first in range(0, len(self.blocks), self.span):
            x = checkpoint(self.run, x, first, use_reentrant=self.reentrant)
        return self.head(x)

    def run(self, x, first):
        for block in self.blocks[first : first + self.span]:
            x = block(x)
        return x


def block_runs(twins, batch):
    """How often a step runs a block's first product, for each block and microbatch."""
    with torch.profiler.profile() as profiler:
        twins.pipe.step(batch)
    twins.model.zero_grad()
    own = sum(event.name == "aten::gelu" for event in profiler.events())
    return (
        sum(swaprt.init()._world.exchange("counting", int, own))
        / len(twins.model.blocks)
        / twins.pipe.plan.microbatches
    )


@on_ranks(2, rig="cpu strict", reentrant=[False, True], recompute=["auto", "script"])
def test_what_fits_is_kept_unless_the_script_is_to_decide(job, reentrant, recompute):
    with Twins(lambda: Checkpointed(reentrant), next_token, tokens(), recompute=recompute, schedule="auto") as twins:
        twins.train(tokens(), tokens())
        assert block_runs(twins, tokens()) == (1 if recompute == "auto" else 2)


@pytest.mark.slow
@on_ranks(2, rig="cpu late", schedule=["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_a_tight_budget_recomputes_only_some_layers(job, schedule):
    batch, options = tokens(12, 512), {"schedule": schedule, "swap_dir": False, "memory_budget": "24MiB"}
    if schedule == "auto":  # a loop that ends on rank 0 recomputes all of them, and is about as fast
        options["placement"] = {"embed": 0, "head": 1}
    with linked(job, FAST), Twins(lambda: Checkpointed(False), next_token, batch, **options) as twins:
        twins.train(batch, batch)
        assert "recomputes" in str(twins.pipe.plan)
        assert job.device.type != "cpu" or 1 < block_runs(twins, batch) <= 2 - (schedule == "auto") / 6


class Flagged(Checkpointed):
    """As front ends do for adapters on a frozen base, so that a reentrant checkpoint gives them gradients."""

    def __init__(self):
        super().__init__(reentrant=True)
        self.embed.requires_grad_(False)

    def forward(self, ids):
        x = self.embed(ids)
        for first in range(len(self.blocks)):
            x = checkpoint(self.run, x.requires_grad_(True), first, use_reentrant=True)
        return self.head(x)


@on_ranks(2, rig="cpu")
def test_an_input_that_is_flagged_for_its_checkpoint(job):
    with Twins(Flagged, next_token, tokens(), placement={"blocks.2": 0, "blocks.3": 1}) as twins:
        twins.train(tokens(), tokens())


@on_ranks(2, rig="cpu")
def test_a_checkpointed_region_can_be_cut(job):
    with Twins(
        lambda: Checkpointed(False, span=6), next_token, tokens(), placement={"blocks.2": 0, "blocks.3": 1}
    ) as twins:
        twins.train(tokens(), tokens())


@on_ranks(2, rig="cpu", reentrant=[False, True])
def test_a_region_that_changes_state_still_runs_twice(job, reentrant):
    def glue(net, x):
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, eps=0.1), nn.Tanh())

    with Twins(lambda: Net(glue, block), mse, pairs(9)) as twins:
        twins.train(pairs(9), pairs(9))
        assert twins.plain.blocks[0][1].num_batches_tracked == 2 * 2 * 3
        twins.check_state_dict()


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_dropout_draws_the_same_when_it_is_recomputed(job):
    batch, options = tokens(8, 512), {"microbatches": 2, "swap_dir": False}
    with swaprt.Pipeline(Lm(6, dropout=0.3), next_token, example=batch, memory_budget="28MiB", **options) as pipe:
        assert any(rank.recompute for rank in pipe.plan.ranks) and pipe.check(batch) < 1e-5


@on_ranks(2, rig="cpu strict", phase=["forward", "backward"], accumulated=[True, False], tied=[True, False])
def test_a_step_that_runs_out_of_memory_is_repeated_with_less_and_nothing_is_lost(job, phase, accumulated, tied):
    def allocate(*_):
        if fuse and job.rank == 0 and not fuse.pop():
            raise torch.OutOfMemoryError("no room")

    class Hungry(Block):
        def forward(self, x):
            x = super().forward(x)
            if phase == "forward" and fuse:
                allocate()
            if phase == "backward" and x.requires_grad:
                x.register_hook(allocate)
            return x

    def build():
        model = Lm(width=512, tied=tied)
        model.blocks[0] = Hungry(512)
        return model

    fuse, batch = [], tokens(8, 64)
    with Twins(build, next_token, batch, microbatches=4, schedule="zero-bubble") as twins:
        before = twins.pipe.plan.ranks[0].peak_bytes
        if accumulated:
            twins.backward(batch, 0.5)
        fuse = [False, True, True, True]  # in the last microbatch, when others have added their gradients
        twins.train(batch)
        assert (job.rank or not fuse) and twins.pipe.plan.ranks[0].peak_bytes < before
        fuse = []
        twins.train(batch)


@on_ranks(2, rig="cpu")
def test_if_no_plan_helps_the_error_is_raised_and_the_first_plan_is_back(job):
    class Insatiable(Block):
        def forward(self, x):
            if armed:
                raise torch.OutOfMemoryError("no room")
            return super().forward(x)

    armed = False
    with Twins(lambda: Net(block=Insatiable), mse, pairs()) as twins:
        armed, budgets = True, [rank.budget for rank in twins.pipe.plan.ranks]
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            twins.pipe.step(pairs())
        armed = False
        assert [rank.budget for rank in twins.pipe.plan.ranks] == budgets
        twins.train(pairs())


@on_ranks(1, rig="cpu")
def test_bad_options_are_named(job):
    for name, value in [("recompute", True), ("padding", 1), ("compile", "yes"), ("compile", {"speed": 1})]:
        with pytest.raises(UsageError, match=name):
            swaprt.Pipeline(Net(), mse, example=pairs(), **{name: value})


@on_ranks(2, rig="cpu")
def test_a_checkpoint_that_comes_late_around_state_is_not_dropped(job):
    def glue(net, x):
        x = checkpoint(net.blocks[0], x, use_reentrant=False)
        return checkpoint(net.norm, x, use_reentrant=False) if late else net.norm(x)

    late = False
    with Twins(lambda: Net(glue, count=1, norm=lambda: nn.BatchNorm1d(8, eps=0.1)), mse, pairs(9)) as twins:
        twins.train(pairs(9))
        late = True
        twins.train(pairs(9), pairs(9))


@on_ranks(1, rig="cpu", frozen=[False, True])
def test_a_recomputation_stops_at_the_last_save_and_the_plan_knows(job, frozen):
    def build():
        blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)]
        return nn.Sequential(nn.Linear(256, 256), *(Holder(block).requires_grad_(not frozen) for block in blocks))

    class Holder(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, x):
            return x + self.block(x)

    def flops(recomputed):
        with swaprt.Pipeline(build(), mse, example=batch, microbatches=1) as pipe:
            (program,) = pipe._driver.deployment.programs.values()
            object.__setattr__(program, "recompute", frozenset(recomputed))
            with FlopCounterMode(display=False) as counter:
                pipe.step(batch)
            return counter.get_total_flops(), program.record.visits[1].work

    batch = torch.randn(32, 256), torch.randn(32, 256)
    (kept, work), (repeated, _) = flops([]), flops(["1"])
    assert repeated - kept == work.forward.flops - work.tail.flops == work.forward.flops // 2
