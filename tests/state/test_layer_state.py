"""All that a layer carries from call to call: it is updated once, in order, and moves, saves and loads with it."""

import types

import pytest
import torch
from jobs import TESTS
from nets import WIDTH, Block, Net, chain, mse, pairs
from ranks import on_ranks
from stateful import Counting, Decaying, Hoarder, Tabled, Viewing, eight_bit, followed, hoarding, observed, renormalised
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Twins, sgd, shared_folder

import swaprt

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}


@on_ranks(2)
def test_it_moves_and_outlives_the_pipeline(job):
    with Twins(hoarding, mse, pairs(), placement=HALVES) as twins:
        twins.train(pairs())
        twins.at_every_cut(pairs)
    with swaprt.Pipeline(twins.model, mse, example=pairs(), optimizer=twins.optimizers, microbatches=3) as twins.pipe:
        twins.train(pairs())
        twins.check_state_dict()


@on_ranks(1, 2)
def test_a_checkpoint_holds_it(job):
    with shared_folder(job) as folder:
        with Twins(hoarding, mse, pairs()) as first:
            first.pipe.save(folder / "before")
            first.train(pairs(), pairs())
            first.pipe.save(folder / "after")
        torch.manual_seed(0)
        with Twins(hoarding, mse, pairs(), placement={"blocks.0": job.world_size - 1}) as twins:
            twins.pipe.step(pairs())
            twins.pipe.load(folder / "before")
            twins.train(pairs())
            twins.pipe.load(folder / "after")
            twins.plain, twins.plain_optimizers = first.plain, first.plain_optimizers
            twins.train(pairs())
            twins.check_state_dict()


@on_ranks(1, 2, first=[True, False])
def test_a_flag_that_goes_with_hooks_stays_in_its_process(job, first):
    class SettingUp(Block):
        ready = False

        def forward(self, x):
            if begun and not self.ready:
                self.up.register_forward_hook(lambda _, __, out: out * 2)
                self.ready = True
            return super().forward(x)

    begun = first
    with shared_folder(job) as folder:
        with Twins(lambda: Net(block=SettingUp), mse, pairs()) as twins:
            begun = True
            twins.train(pairs())
            twins.pipe.reassign({"blocks.0": job.world_size - 1, "blocks.3": 0})
            twins.train(pairs())
            twins.pipe.save(folder)
        net = Net(block=SettingUp)
        with swaprt.Pipeline(net, mse, example=pairs(), optimizer=sgd(net), microbatches=3) as twins.pipe:
            twins.pipe.load(folder)
            batch = pairs()
            twins.close(twins.pipe.evaluate(batch), twins.plain_loss(batch), "the loss after loading")


@on_ranks(1, 2)
def test_format_2_still_opens(job):
    with swaprt.Pipeline(Net(block=Hoarder, count=1), mse, example=pairs(), microbatches=2) as pipe:
        extra = pipe.load(TESTS / "data" / "checkpoint-2")
        assert pipe.evaluate(extra["batch"]).item() == pytest.approx(extra["loss"], rel=1e-5)


ORDERED = {
    "called twice": lambda: Net(lambda net, x: chain(net, chain(net, x)), Counting),
    "read by glue": lambda: Net(lambda net, x: chain(net, x) * (1 + net.blocks[0].calls % 2), Counting),
    "read by a layer": followed,
    "run again by a checkpoint": lambda: Net(
        lambda net, x: checkpoint(net.norm, chain(net, x), use_reentrant=True),
        norm=lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    ),
    "its own weight": lambda: Net(block=Decaying),
    "max_norm": renormalised,
    "observers": observed,
    "8 bits": eight_bit,
}


@on_ranks(2, name=list(ORDERED))
def test_microbatches_meet_it_in_order(job, name):
    with Twins(
        ORDERED[name], mse, pairs(), placement={"first": 0, "blocks.0": 0, "blocks.1": 1, "last": 0}, schedule="gpipe"
    ) as twins:
        twins.train(pairs(), pairs())
        twins.pipe.reassign({"blocks.0": 1, "blocks.1": 0})
        twins.train(pairs())
        batch = pairs()
        twins.close(twins.pipe.evaluate(batch), twins.plain_loss(batch), "the loss without gradients")


@on_ranks(2, slow=[4], momentum=[0.3, None])
def test_batch_norm_and_counters_cover_all_replicas(job, momentum):
    def build():
        return Net(
            lambda net, x: net.norm(chain(net, net.norm(x))),
            Counting,
            norm=lambda: nn.BatchNorm1d(WIDTH, 0.1, momentum),
        )

    with Twins(build, mse, pairs(), replicas=2) as twins:
        twins.train(pairs(), pairs(), swaprt.Microbatches([pairs(4)]))
        assert [block.calls for block in twins.model.blocks] == [7] * 4
        twins.check_state_dict()


@on_ranks(2)
def test_what_replicas_cannot_share_is_refused(job):
    class Initialising(Block):
        mean = None

        def forward(self, x):
            self.mean = x.detach().mean(0) if self.mean is None else self.mean
            return super().forward(x - self.mean)

    for block, why in ((Hoarder, r"updates blocks\.0\.rebound"), (Initialising, r"sets blocks\.0\.mean")):
        with pytest.raises(swaprt.SwaprtError, match=f"{why}.*replicas would each see different microbatches"):
            with swaprt.Pipeline(Net(block=block), mse, example=pairs(), replicas=2) as pipe:
                pipe.step(pairs())


@on_ranks(2)
def test_state_that_cannot_travel_stays(job):
    class Closing(Block):
        def forward(self, x):
            shift = self.recall() if hasattr(self, "recall") else 0.0
            self.recall = x.detach().mean(0).clone
            return super().forward(x - shift)

    with Twins(lambda: Net(block=Closing), mse, pairs(), placement=HALVES) as twins:
        twins.train(pairs())
        with pytest.raises(swaprt.SwaprtError, match=r"blocks\.1\.recall .* cannot travel"):
            twins.pipe.reassign({"blocks.1": 1})
        twins.train(pairs())


@pytest.mark.slow
@on_ranks(2)
def test_views_stay_views_and_what_is_not_read_yet_is_kept(job):
    with shared_folder(job) as folder:
        with Twins(lambda: Net(block=Viewing), mse, pairs(), placement=HALVES) as first:
            first.train(pairs())
            first.pipe.reassign({"blocks.1": 1, "blocks.2": 0})
            first.train(pairs())
            first.pipe.save(folder)
        with Twins(lambda: Net(block=Viewing), mse, pairs()) as twins:
            twins.pipe.load(folder)
            twins.plain, twins.plain_optimizers = first.plain, first.plain_optimizers
            for block in [*twins.model.blocks, *twins.plain.blocks]:
                block.recalls = True
            twins.train(pairs(), pairs())


@on_ranks(2)
def test_replicas_may_grow_tables_and_keep_logs(job):
    with Twins(lambda: Net(block=Tabled), mse, pairs(), replicas=2) as twins:
        for sizes in ((2, 5, 4, 3), (3, 6, 9, 2)):
            twins.train(swaprt.Microbatches(map(pairs, sizes)))


@on_ranks(2)
def test_hooks_may_log_to_the_model_and_a_teacher_may_follow_through_data(job):
    def build():
        net = Net(glue, log=list, teacher=lambda: Block().requires_grad_(False))
        for block in net.blocks:
            block.register_forward_hook(lambda _, __, out: net.log.append(out.mean().item()))
        return net

    def glue(net, x):
        y = chain(net, x)
        for mine, theirs in zip(net.teacher.parameters(), net.blocks[0].parameters(), strict=True):
            mine.data.lerp_(theirs.data, 0.1)
        return y + net.teacher(x.detach())

    with Twins(build, mse, pairs(), placement=HALVES) as twins:
        twins.train(pairs(), pairs())
        assert len(twins.model.log) == 2 * 2 * 3


@on_ranks(2)
def test_one_object_under_several_names_is_one_state(job):
    class Reading(Block):
        def forward(self, x):
            return super().forward(x) / self.shared.count

    def glue(net, x):
        x = chain(net, x)
        net.shared.count += 1
        return x

    net = Net(glue, Reading)
    net.shared = net.blocks[0].shared = shared = types.SimpleNamespace(count=1)
    for block in net.blocks[1:]:
        block.shared = shared
    with pytest.raises(swaprt.SwaprtError, match="shared is read before that point and changed after it"):
        swaprt.Pipeline(net, mse, example=pairs(), placement=HALVES)


@on_ranks(2)
def test_8_bit_layers_outlive_the_pipeline(job):
    with Twins(eight_bit, mse, pairs(), placement=HALVES) as twins:
        twins.train(pairs())
    options = {"optimizer": twins.optimizers, "microbatches": 3, "placement": {"": 1, "blocks.[23]": 0}}
    with swaprt.Pipeline(twins.model, mse, example=pairs(), **options) as twins.pipe:
        twins.train(pairs())
