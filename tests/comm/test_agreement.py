"""What all ranks must share: random numbers, batches, calls and errors."""

import random

import pytest
import torch
from nets import WIDTH, Block, Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from twins import Twins

import swaprt
from swaprt.errors import OutOfStepError


def noisy_loss(model, batch):
    ids = torch.where(torch.rand(batch["ids"].shape) < 0.1, random.randrange(256), batch["ids"])
    return next_token(model, batch | {"ids": ids}) * (1 + 0.01 * torch.randn(()))


@pytest.mark.slow
@on_ranks(3)
def test_dropout_is_bit_identical_under_every_placement(job):
    def losses(placement, **options):
        torch.manual_seed(1)
        model = Lm(dropout=0.2)
        optimizer = torch.optim.AdamW(model.parameters())
        with swaprt.Pipeline(
            model, noisy_loss, example=tokens(), microbatches=4, placement=placement, **options
        ) as pipe:
            found, batch = [], tokens()
            for _ in range(4):
                found.append(pipe.step(batch).item())
                found.append(pipe.clip_grad_norm_(0.5).item())
                optimizer.step()
                optimizer.zero_grad()
            return found, torch.rand(()).item()

    alone = losses({"": 0})
    assert losses({"": 0, "blocks.[23]": 1, "head": 1}, schedule="gpipe") == alone
    assert losses(None) == alone
    assert losses({"": 0, nn.Dropout: 1, "blocks.*.down": 2}, schedule="zero-bubble") == alone


@on_ranks(2)
def test_dropout_differs_between_microbatches_and_steps(job):
    net, x = Net(block=lambda: Block(dropout=0.5)), torch.ones(4, WIDTH)
    with swaprt.Pipeline(net, example=x, microbatches=4) as pipe:
        assert len(torch.cat([pipe(x), pipe(x)]).unique(dim=0)) == 8


@on_ranks(2)
def test_checkpointed_dropout_is_recomputed_alike(job):
    from torch.utils.checkpoint import checkpoint

    def gradients(reentrant):
        def glue(net, x):
            for block in net.blocks:
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            return x

        torch.manual_seed(1)
        net = Net(glue, lambda: Block(dropout=0.5))
        with swaprt.Pipeline(net, mse, example=pairs(), microbatches=2, placement={"": 0, "blocks.[23]": 1}) as pipe:
            pipe.step(pairs())
        return [parameter.grad for parameter in net.parameters()]

    for reentrant in (False, True):
        assert_close(gradients(reentrant), gradients(None), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(2, 3)
def test_an_unseeded_loader_stays_in_step(job):
    loader = DataLoader(TensorDataset(*pairs(22)), batch_size=6, shuffle=True)
    with swaprt.Pipeline(Net(block=lambda: Block(dropout=0.3)), mse, example=next(iter(loader))) as pipe:
        firsts = [batch[0][0, 0].item() for _ in range(3) for batch in loader if pipe.step(batch) > 0]
    assert len(firsts) == 12 and firsts[:4] != firsts[4:8]
    assert job._world.exchange("testing", object, firsts) == [tuple(firsts)] * job.world_size


@on_ranks(2, 3)
def test_ranks_that_part_ways_are_told(job):
    data, net = TensorDataset(*pairs(24)), Net()
    with swaprt.Pipeline(net, mse, example=pairs()) as pipe:
        with pytest.raises(OutOfStepError, match=r"different batches.*DistributedSampler"):
            pipe.step(next(iter(DataLoader(data, 4, sampler=DistributedSampler(data)))))
        batch = pairs()
        with pytest.raises(OutOfStepError, match=r"Rank 0 called pipe.state_dict\(\) while rank 1 called pipe.step"):
            pipe.state_dict() if job.is_main else pipe.step(batch)
        net.train(job.is_main)
        with pytest.raises(OutOfStepError, match="train and eval"):
            pipe.step(batch)
        net.train()
        assert pipe.step(batch) > 0


@on_ranks(2, 3, rig="cpu strict", phase=["forward", "backward"])
def test_an_error_reaches_every_rank_and_the_pipeline_lives_on(job, phase):
    def explode(*_):
        calls.append(None)
        if len(calls) == fuse:
            raise KeyError("boom")

    calls, fuse = [], 0
    with Twins(Net, mse, pairs(), placement={"blocks.2": 1}) as twins:
        block = twins.model.blocks[2]
        (block.register_forward_hook if phase == "forward" else block.up.weight.register_hook)(explode)
        twins.train(pairs())
        calls, fuse = [], 2
        with pytest.raises(KeyError if job.rank == 1 else swaprt.SwaprtError, match="boom"):
            twins.pipe.step(pairs())
        twins.model.zero_grad()
        twins.train(pairs())


@on_ranks(2)
def test_a_model_built_before_the_ranks_agreed_on_a_seed(job):
    batch = pairs()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = mse(Net(), batch)
        torch.manual_seed(job.rank)
        net = Net()
    with swaprt.Pipeline(net, mse, example=batch) as pipe:
        assert_close(pipe.evaluate(batch), expected.detach())
