"""Mistakes that would go wrong in silence, or with an obscure error. Each is named, and the pipeline lives on."""

import copy
import pickle
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Net, mse, pairs
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins

import swaprt

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}


def refused(text):
    return pytest.raises(swaprt.SwaprtError, match=text)


@on_ranks(2)
def test_numpy_outputs_are_joined_even_if_they_look_alike(job):
    def padded(model, batch):
        return np.pad(model(batch[0]).numpy(), ((0, 0), (200, 200)))

    with Twins(Net, mse, pairs(), microbatches=2) as twins, torch.no_grad():
        batch = pairs(8)
        assert_close(twins.pipe.predict(batch, padded), padded(twins.plain, batch))
        assert twins.pipe.predict(batch, lambda m, b: (m(b[0]) > 1e9).any(1).numpy()).tolist() == [False] * 8
        assert twins.pipe.predict(batch, lambda m, b: np.array(["no"] * len(m(b[0])))).tolist() == ["no"] * 8


@on_ranks(2)
def test_tensors_outside_the_model_get_no_gradient_from_the_trial_and_no_optimizer(job):
    model, head, (x, y) = Net(), nn.Linear(WIDTH, WIDTH), pairs(6)
    plain, plain_head, plain_x = copy.deepcopy((model, head, x.requires_grad_()))
    F.mse_loss(plain_head(plain(plain_x)), y).backward()
    head.bias.grad = torch.ones(WIDTH)
    with swaprt.Pipeline(model, lambda m, b: F.mse_loss(head(m(b[0])), b[1]), example=(x, y), placement=HALVES) as pipe:
        assert x.grad is None and head.weight.grad is None and head.bias.grad.tolist() == [1] * WIDTH
        pipe.step((x, y))
        if job.is_main:
            assert_close(x.grad, plain_x.grad)
        else:
            assert_close(head.weight.grad, plain_head.weight.grad)
            with refused("SGD trains a parameter that is not part of the model"):
                torch.optim.SGD(head.parameters()).step()
        torch.optim.SGD(nn.Linear(2, 2).parameters()).step()  # another model is the user's own business


@on_ranks(2)
def test_a_model_that_changes_needs_a_new_pipeline(job):
    with Twins(Net, mse, pairs(), placement=HALVES) as twins:
        twins.model.blocks[3].drop = nn.Identity()
        twins.train(pairs())
        twins.model.blocks[3].up = copy.deepcopy(new := nn.Linear(WIDTH, 2 * WIDTH))
        twins.plain.blocks[3].up = new
        for call in (lambda: twins.pipe.step(pairs()), twins.pipe.state_dict, lambda: twins.pipe.clip_grad_norm_(1)):
            with refused(r"blocks\.3\.up\.bias was added, replaced or removed"):
                call()
    with swaprt.Pipeline(twins.model, mse, example=pairs(), microbatches=3) as twins.pipe:
        twins.backward(pairs())


@on_ranks(2)
def test_wrong_calls(job):
    with Twins(Net, mse, pairs()) as twins, tempfile.TemporaryDirectory() as own:
        pipe, (x, y) = twins.pipe, pairs()
        with refused(r"pipe\.step\(\(x, y\)\)"):
            pipe.step(x, y)
        with refused("knows its parameters"):
            pipe.clip_grad_norm_(twins.model.parameters(), 1.0)
        with refused("computed with gradients on"):
            pipe.step((nn.Linear(WIDTH, WIDTH)(x), y))
        for call in (pipe.save, pipe.load, pipe.export):
            with refused("Ranks 0 and 1 gave .* different folders"):
                call(own)
        for whole in (pickle.dumps, copy.deepcopy):
            with refused("pipe.state_dict"):
                whole(twins.model)
        twins.train(pairs())


@on_ranks(2)
def test_a_loss_without_a_gradient(job):
    for cut_off in (torch.Tensor.item, torch.Tensor.detach):
        with swaprt.Pipeline(Net(), lambda m, b, f=cut_off: f(mse(m, b)), example=pairs()) as pipe:
            with refused("would train nothing"):
                pipe.step(pairs())
            assert pipe.evaluate(pairs()) > 0


@on_ranks(2)
def test_wrong_ingredients(job):
    for criterion in (nn.MSELoss(), F.mse_loss):
        with refused("cannot be a bare criterion"):
            swaprt.Pipeline(Net(), criterion, example=pairs())
    with refused("without DataParallel"):
        swaprt.Pipeline(nn.DataParallel(Net()), mse, example=pairs())
    with refused("without DistributedDataParallel"):
        swaprt.Pipeline(nn.parallel.DistributedDataParallel(Net()), mse, example=pairs())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@on_ranks(2)
def test_torchscript_runs_only_without_weights(job):
    with refused("1 is TorchScript"):
        swaprt.Pipeline(nn.Sequential(nn.Tanh(), torch.jit.script(nn.Linear(WIDTH, WIDTH))), mse, example=pairs())

    def weightless_script():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), torch.jit.script(nn.Tanh()), nn.Linear(WIDTH, WIDTH))

    with Twins(weightless_script, mse, pairs()) as twins:
        twins.train(pairs())
