"""`pipe.check` passes sound models, changes nothing, and names the layer in which a fault was planted."""

import random

import pytest
import torch
from nets import WIDTH, Block, Lm, Net, mse, next_token, pairs, tokens, with_autocast
from ranks import on_ranks
from stateful import eight_bit, hoarding, renormalised
from torch import nn
from twins import Twins
from zoo import ZOO

import swaprt
from swaprt.autograd import weight_grads
from swaprt.comm import layouts
from swaprt.errors import MismatchError
from swaprt.profiler.streaming import Streamed

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}


@on_ranks(2, slow=[1, 3], name=["dropout", "autocast", "bf16", "swapping", "checkpointed"])
def test_sound_models_pass(job, name):
    model, loss_fn, batch, options = Lm(dropout=0.2, tied=True), next_token, tokens(), {}
    if name == "checkpointed":
        build, loss_fn, make_batch = ZOO["gpt2"]
        model, batch = build().train(), make_batch()
        model.gradient_checkpointing_enable()
    loss_fn = with_autocast if name == "autocast" else loss_fn
    options = {"memory_budget": "1.3MiB"} if name == "swapping" else {}
    model = model.bfloat16() if name == "bf16" else model
    with swaprt.Pipeline(model, loss_fn, example=batch, microbatches=4, **options) as pipe:
        assert pipe.check(batch) < (4e-2 if name in ("autocast", "bf16") else 1e-5)
        assert name != "swapping" or job.world_size > 2 or pipe.plan.swaps


@on_ranks(2, name=["hoarding", "renormalised", "eight_bit", "replicas"])
def test_it_changes_nothing(job, name):
    def normed():
        return Net(lambda net, x: net.norm(x), count=0, norm=lambda: nn.BatchNorm1d(WIDTH, eps=0.1))

    build = {"hoarding": hoarding, "renormalised": renormalised, "eight_bit": eight_bit, "replicas": normed}[name]
    with Twins(build, mse, pairs(), replicas=2 if name == "replicas" else 1) as twins:
        for _ in range(2):
            batch, states = pairs(), (torch.get_rng_state(), random.getstate(), twins.pipe._driver.position)
            twins.pipe.check(batch)
            assert torch.equal(torch.get_rng_state(), states[0])
            assert (random.getstate(), twins.pipe._driver.position) == states[1:]
            twins.backward(pairs())
        twins.update()
        twins.check_state_dict()


@on_ranks(2, faulty=[0, 1], layer=["blocks.1", "blocks.2"])
def test_a_layer_that_computes_differently_on_one_rank(job, faulty, layer):
    net = Net(block=lambda: Block(dropout=0.1))
    net.get_submodule(layer).norm.eps = 1e-2 if job.rank == faulty else 1e-5
    with swaprt.Pipeline(net, mse, example=pairs(), placement=HALVES) as pipe:
        with pytest.raises(MismatchError, match=f"is {layer} .*its result for microbatch 0"):
            pipe.check(pairs())
        pipe.step(pairs())


@on_ranks(2, fault=["value", "gradient", "product", "loss"])
def test_planted_faults(job, fault):
    def bent(tensor, layout, device):
        tensor = finish(tensor, layout, device)
        return tensor * 1.01 if tensor.shape == (2, WIDTH) and job.rank == (fault == "value") else tensor

    def loss_fn(model, batch):
        return mse(model, batch) + (fault == "loss") * job.rank

    finish, add = layouts.finish, weight_grads._add_product
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_grads, "MIN_ELEMENTS", 100)
        net = Net()
        with swaprt.Pipeline(net, loss_fn, example=pairs(6), placement=HALVES, microbatches=3) as pipe:
            if fault == "product":
                wrong = net.blocks[2].up.weight
                patch.setattr(weight_grads, "_add_product", lambda w, a, b: add(w, a, b * (1.002 if w is wrong else 1)))
            elif fault != "loss":
                patch.setattr(layouts, "finish", bent)
            named = {
                "value": r"blocks\.2 \(rank 1\): its result",
                "gradient": r"blocks\.1 \(rank 0\): the gradient",
                "product": r"blocks\.2 \(rank 1\): the gradient of blocks\.2\.up\.weight",
                "loss": "the loss",
            }
            with pytest.raises(MismatchError, match=f"is {named[fault]}"):
                pipe.check(pairs(6))


@pytest.mark.slow
@on_ranks(2)
def test_no_rank_has_the_whole_model(job):
    def measuring(self, tensors):
        bring(self, tensors)
        twins = [twin for _, twin in self._twins.values()]
        with torch._C.DisableTorchFunction():
            held.append(sum(t.untyped_storage().nbytes() + (0 if t.grad is None else t.grad.nbytes) for t in twins))

    model, bring, held = Lm(count=8), Streamed.bring, []
    whole = sum(parameter.nbytes for parameter in model.parameters())
    with (
        swaprt.Pipeline(model, next_token, example=tokens(), microbatches=2) as pipe,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Streamed, "bring", measuring)
        pipe.check(tokens())
    assert 0 < max(held) < whole / 5
