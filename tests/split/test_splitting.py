"""Awkward models. Each gives the numbers of one process at every cut, or the cut is refused by name."""

import random

import pytest
import torch
from awkward_effects import Tracking  # it also adds its cases to the tables
from awkward_values import PARTLY, REFUSED, RIGHT
from nets import WIDTH, Net, chain, mse, pairs
from ranks import on_ranks
from torch import nn
from twins import Twins

import swaprt
from swaprt.batching.parts import rows
from swaprt.errors import RemoteValueError
from swaprt.model.anatomy import Anatomy
from swaprt.split.dry_run import DryRun
from swaprt.state.side_state import SideState


@on_ranks(2, slow=[3], name=list(RIGHT))
def test_right_at_every_cut(job, name):
    build, loss_fn, _ = RIGHT[name]
    with Twins(build, loss_fn, pairs()) as twins:
        twins.train(pairs(), pairs())
        twins.at_every_cut(pairs)
        if name == "counter_after_the_last_layer":
            assert twins.model.calls == twins.plain.calls
        assert all(module.training for module in twins.model.modules())


@on_ranks(2, 3, name=list(PARTLY))
def test_unsafe_cuts_are_refused(job, name):
    build, loss_fn, reason = PARTLY[name]
    with Twins(build, loss_fn, pairs(), recompute="script") as twins:
        twins.train(pairs())
        refusals = twins.at_every_cut(pairs, may_refuse=True)
        assert refusals
        assert all(reason in refusal and "blocks." in refusal for refusal in refusals), refusals


@on_ranks(2, name=["checkpointed_region", "reentrant_region"])
def test_a_region_that_may_be_recomputed_can_be_cut(job, name):
    with Twins(*PARTLY[name][:2], pairs()) as twins:
        assert not twins.at_every_cut(pairs, may_refuse=True)


@on_ranks(2, name=list(REFUSED))
def test_refused_by_name(job, name):
    build, loss_fn, reason = REFUSED[name]
    with pytest.raises(swaprt.SwaprtError, match=reason):
        swaprt.Pipeline(build(), loss_fn, example=pairs(), microbatches=2)


@on_ranks(2, 3)
def test_frozen_stages_pass_gradients_on(job):
    def build():
        net = Net()
        net.blocks.requires_grad_(False)
        return net

    with Twins(build, mse, pairs()) as twins:
        twins.at_every_cut(pairs)
        for model in (twins.model, twins.plain):
            model.first.requires_grad_(False)
        twins.at_every_cut(pairs)


@on_ranks(2, 3)
def test_the_users_hooks(job):
    def build():
        net = Net()
        net.blocks[0].register_forward_pre_hook(lambda _, args: (args[0] * 2,))
        net.blocks[1].up.register_forward_hook(lambda _, __, out: out.tanh())
        net.blocks[2].register_full_backward_hook(lambda _, given, __: (given[0].clamp(-0.003, 0.003),))
        net.blocks[3].down.weight.register_hook(lambda gradient: gradient.sign() * 0.01)
        swaprt.hooks.on_gradients(net.blocks[1], outputs=lambda _, gradient: gradient * 3)
        net.register_forward_hook(lambda _, __, out: out + 1)
        return net

    with Twins(build, mse, pairs()) as twins:
        twins.at_every_cut(pairs)
        for model in (twins.model, twins.plain):  # added later, and opening a side door
            model.blocks[0].up.register_forward_hook(lambda _, __, out, model=model: setattr(model, "seen", out))
            model.register_forward_hook(lambda model, _, out: out + model.seen.mean())
        twins.at_every_cut(pairs)


@on_ranks(2)
def test_hook_on_a_tied_weight_is_refused(job):
    net = Net()
    net.last.weight = net.first.weight
    net.first.weight.register_hook(torch.sign)
    with pytest.raises(swaprt.SwaprtError, match=r"first\.weight has a gradient hook"):
        swaprt.Pipeline(net, mse, example=pairs(), placement={"first": 0, "last": 1})


@pytest.mark.slow
@on_ranks(2, how=["wrapped", "in_place"])
def test_compiled_blocks(job, how):
    def build():
        net = Net(count=2)
        for index, block in enumerate(net.blocks):
            if how == "wrapped":
                net.blocks[index] = torch.compile(block, backend="aot_eager")
            else:
                block.compile(backend="aot_eager")
        return net

    with Twins(build, mse, pairs(6)) as twins:
        twins.at_every_cut(lambda: pairs(6))


@on_ranks(2)
def test_absent_values_and_weights_raise_by_name(job):
    def keeping(net, x):
        kept.append(x)
        return chain(net, x)

    kept, net = [], Net(keeping)
    with swaprt.Pipeline(net, mse, example=pairs(), placement={"first": 0, "blocks.0": 0, "blocks.[1-3]": 1}) as pipe:
        pipe.step(pairs())
        if job.rank == 1:
            assert kept[-1].shape[1] == WIDTH and net.first.weight.shape == (WIDTH, WIDTH)
            for use in (lambda: kept[-1] + 1, lambda: float(kept[-1][0, 0])):
                with pytest.raises(RemoteValueError, match="The result of first"):
                    use()
            for use in (lambda: pairs()[0] @ net.first.weight, net.first.weight.sum, lambda: net.first.weight.data):
                with pytest.raises(RemoteValueError, match=r"first\.weight lives on rank 0"):
                    use()


@on_ranks(2)
def test_recording_leaves_no_trace(job):
    def noisy(net, x):
        return net.batch_norm(chain(net, x + torch.randn_like(x) * random.random())) / x.abs().max().item()

    net = Net(noisy, block=Tracking, batch_norm=lambda: nn.BatchNorm1d(WIDTH))
    net.last.weight.grad = torch.ones(WIDTH, WIDTH)
    before, example = {key: value.clone() for key, value in net.state_dict().items()}, pairs()
    states = torch.get_rng_state(), random.getstate()
    with swaprt.Pipeline(net, mse, example=example, microbatches=2, placement={"last": 1}) as pipe:
        assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
        assert all(torch.equal(value, before[key]) for key, value in pipe.state_dict().items())
        assert [name for name, p in net.named_parameters() if p.grad is not None] == ["last.weight"] * job.rank
        assert [block.calls for block in net.blocks] == [0] * 4
        assert job.rank == 0 or torch.equal(net.last.weight.grad, torch.ones(WIDTH, WIDTH))


@on_ranks(2, rig="cpu", where=["attribute", "closure"])
def test_no_dry_run_leaves_its_writes_in_a_plain_tensor(job, where):
    def counting(net, x):
        (net.seen if where == "attribute" else seen).add_(len(x))
        return chain(net, x)

    net, seen = Net(counting), torch.zeros(())
    net.seen = torch.zeros(())
    run = DryRun(Anatomy(net), torch.device("cpu"), mse, pairs(), SideState())
    assert not run.fails()
    rows.follow(run, len(pairs()[0]))
    assert net.seen == 0 and seen == 0
