"""Layers move while the job runs, and the numbers do not notice."""

import gc
import random
import time

import pytest
import torch
from nets import WIDTH, Block, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from twins import Twins, adamw

import swaprt
from swaprt.comm import layouts
from swaprt.comm.transport import FRAME, INLINE
from swaprt.errors import PlacementError
from swaprt.model.absent import is_away


def tensor_bytes():
    gc.collect()
    with torch._C.DisableTorchFunction():
        found = [t.untyped_storage() for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in found if storage.device.type == "cpu"}
    return sum(size for size in sizes.values() if size != FRAME + INLINE)  # a peer's frames are kept for reuse


@on_ranks(slow=[3])
def test_a_hundred_random_moves_change_no_bit(job):
    def train(moving):
        torch.manual_seed(1)
        model, rng, losses, memory = Lm(dropout=0.1), random.Random(0), [], []
        optimizer = torch.optim.AdamW(model.parameters())
        with swaprt.Pipeline(
            model, next_token, example=tokens(), optimizer=optimizer, microbatches=2, rebalance=False
        ) as pipe:
            start = pipe.placement
            for step in range(100):
                if moving:
                    pipe.reassign({name: rng.randrange(3) for name in rng.sample(pipe.layers, 2)})
                losses.append(pipe.step(tokens()).item())
                optimizer.step()
                optimizer.zero_grad()
                if moving and step in (9, 99):
                    pipe.reassign(start)
                    memory.append(tensor_bytes())
        return losses, memory

    losses, memory = train(moving=True)
    assert losses == train(moving=False)[0]
    assert memory[1] < memory[0] + 200_000


@on_ranks(3, rig="cpu strict")
def test_ties_statistics_and_accumulated_gradients_move(job):
    def build():
        net = Net(lambda net, x: chain(net, net.norm(x)), norm=lambda: nn.BatchNorm1d(WIDTH, eps=0.1))
        net.last.weight = net.blocks[0].tied = net.first.weight
        return net

    rng = random.Random(0)
    with Twins(build, mse, pairs(), adamw) as twins:
        identities = list(map(id, twins.model.parameters()))
        for _ in range(6):
            for _ in range(2):
                twins.backward(pairs(), scale=0.5)
                twins.pipe.reassign({name: rng.randrange(3) for name in twins.pipe.layers})
            twins.update()
        twins.check_state_dict()
        assert list(map(id, twins.model.parameters())) == identities
        assert not any(map(is_away, twins.optimizers[0].state))


@on_ranks(2)
def test_a_layers_own_tensors_move_even_if_they_print_alike(job):
    class Drifting(Block):
        def __init__(self):
            super().__init__()
            self.history = [torch.zeros(2000)]  # its middle is left out of its repr

        def forward(self, x):
            self.history = [self.history[0] + (torch.arange(2000) == 1000)]
            return super().forward(x) / self.history[0][1000]

    with Twins(lambda: Net(block=Drifting, count=2), mse, pairs()) as twins:
        for rank in (0, 1, 0):
            twins.pipe.reassign({"blocks.*": rank})
            twins.train(pairs())


@on_ranks(2)
def test_a_move_that_cannot_be_made_changes_nothing(job):
    halves = {"": 0, "blocks.[23]": 1, "head": 1}
    with Twins(Lm, next_token, tokens(), adamw, placement=halves, memory_budget="4MiB", swap_dir=False) as twins:
        twins.train(tokens())
        before = twins.pipe.placement
        with pytest.raises(PlacementError, match=r"Rank 1 needs .* budget is 4\.0 MiB"):
            twins.pipe.reassign({"": 1})

        def no_memory(*_):
            raise torch.OutOfMemoryError("out of memory")

        with pytest.MonkeyPatch.context() as patch, pytest.raises(PlacementError, match="Rank 1 has no room"):
            if job.rank == 1:
                patch.setattr(layouts, "empty", no_memory)
            twins.pipe.reassign({"embed": 1, "head": 0})
        assert twins.pipe.placement == before
        twins.train(tokens(), tokens())


@on_ranks(2)
def test_an_optimizer_that_was_not_passed_keeps_its_state(job):
    with Twins(Net, mse, pairs(), lambda _: []) as twins:
        twins.optimizers, twins.plain_optimizers = [adamw(twins.model)], [adamw(twins.plain)]
        twins.at_every_cut(pairs)


@on_ranks(2)
def test_standby_weights_are_not_copied(job):
    def build():
        model = Lm()
        model.blocks.requires_grad_(False)
        return model

    with Twins(build, next_token, tokens(), placement={"": 0, "head": 1}) as twins:
        twins.pipe.standby({"blocks.[23]": 1})
        for rank in (1, 0, 1):
            assert twins.pipe.reassign({"blocks.[23]": rank}).bytes == 0
            twins.train(tokens())
        twins.pipe.standby({})
        assert is_away(twins.model.blocks[3].up.weight) == (job.rank == 0)
        assert twins.pipe.reassign({"blocks.3": 0}).bytes == sum(p.nbytes for p in twins.plain.blocks[3].parameters())


@pytest.mark.slow
@on_ranks(2, rig="cpu", rebalance=[True, False])
def test_a_job_with_a_slow_rank_heals_itself(job, rebalance):
    class Pause(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            time.sleep(0.003 * slowdown)
            return x.clone()

        backward = forward

    class Sleepy(Block):
        def forward(self, x):
            return super().forward(Pause.apply(x))

    slowdown, net = 1, Net(block=Sleepy, count=8)
    with swaprt.Pipeline(net, mse, example=pairs(), microbatches=4, rebalance=rebalance, schedule="1f1b") as pipe:
        before, slowdown = pipe.placement, 1 + 4 * job.rank
        for _ in range(100 if rebalance else 10):
            pipe.step(pairs())
            if pipe.placement != before:
                break
        assert (sum(pipe.placement.values()) < sum(before.values())) == rebalance
