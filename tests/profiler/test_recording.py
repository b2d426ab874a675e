"""What is recorded on fake tensors, and what a recording on real ones may hold."""

import gc
import math
import weakref

import pytest
import torch
from nets import WIDTH, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from twins import Twins

import swaprt
from swaprt.profiler.guesses import Guess, NeedsValues
from swaprt.support import private


def record_of(pipe):
    return pipe._driver.blueprint.record


@on_ranks(2, rig="cpu gpu")
def test_triton_kernels_are_recorded_on_fake_tensors_and_their_backward_is_metered(job):
    from triton_kernels import Scaled

    def build():
        return Net(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), Scaled(WIDTH)))

    found = swaprt.profile(mse, build().to(job.device), [tensor.to(job.device) for tensor in pairs(4)])
    assert found.uncounted == {"the FLOPs of _scale": 8}
    assert found.backward_flops == 2 * found.forward_flops - 2 * 4 * WIDTH**2  # the input needs no gradient
    with Twins(build, mse, pairs()) as twins:
        assert not record_of(twins.pipe).real_bytes
        twins.at_every_cut(pairs)
        assert twins.pipe.check(pairs()) < 1e-4


@on_ranks(2, rig="cpu gpu", target=["like a value", "plain"])
def test_a_launch_between_layers(job, target):
    from triton_kernels import scale

    def glue(net, x):
        x, factors = net.blocks[0](x), torch.linspace(1, 2, WIDTH, device=x.device)
        gate = scale(x.detach(), factors, torch.empty(x.shape, device=x.device) if target == "plain" else None)
        return net.blocks[2](net.blocks[1](x)) * gate

    with Twins(lambda: Net(glue, count=3), mse, pairs()) as twins:
        assert not record_of(twins.pipe).real_bytes
        twins.at_every_cut(pairs)


@on_ranks(2)
def test_a_branch_on_what_a_kernel_wrote_needs_real_tensors(job):
    from triton_kernels import scale

    def glue(net, x):
        largest = scale(x.detach().abs(), torch.ones(WIDTH), torch.zeros(x.shape)).max()
        return chain(net, x) if largest > 0 else x

    with Twins(lambda: Net(glue), mse, pairs()) as twins:
        assert record_of(twins.pipe).real_bytes and "blocks.3" in record_of(twins.pipe).keys
        twins.train(pairs())


@on_ranks(2, rig="strict gpu")
def test_a_kernel_that_overwrites_the_factor_of_a_weights_gradient(job):
    from triton_kernels import FrugalSigmoid

    def build():
        blocks = (nn.Sequential(nn.Linear(256, 256), FrugalSigmoid(), nn.Linear(256, 256)) for _ in range(4))
        return nn.Sequential(*blocks)

    def batch():
        return torch.randn(6, 256), torch.randn(6, 256)

    with Twins(build, mse, batch(), schedule="zero-bubble") as twins:
        twins.train(batch(), batch())


@on_ranks(2, use=["a log", "a branch", "a branch in C", "a tensor", "an attribute"])
def test_a_number_that_is_only_read_out_needs_no_real_tensors(job, use):
    def glue(net, x):
        size = 2 * x.abs().mean().item() / 3
        if use == "an attribute":
            net.total += size
        small = {"a branch": lambda: size < 0.6, "a branch in C": lambda: math.isclose(size, 0.3, abs_tol=0.3)}
        small["a tensor"] = lambda: torch.tensor(size) < 0.6
        return chain(net, x) if small.get(use, lambda: f"{round(size, 3):.2f}")() else x

    with Twins(lambda: Net(glue, total=lambda: 0.0), mse, pairs()) as twins:
        twins.train(pairs(), pairs())
        assert bool(record_of(twins.pipe).real_bytes) == (use != "a log") or use == "a branch in C"
        assert twins.model.total == pytest.approx(twins.plain.total)


def test_nothing_can_be_decided_by_a_guess():
    guess = -(abs(1 - 2 * Guess(1.0) / 3) ** 2)
    assert type(guess) is type(round(guess, 2)) is Guess
    for decision in (bool, int, round, math.floor, lambda g: g > 0, lambda g: g == 0, lambda g: max(0.5, g)):
        with pytest.raises(NeedsValues):
            decision(guess)


class Casts(private.TorchDispatchMode):
    """The most casts of weights that were alive at once."""

    def __init__(self):
        super().__init__()
        self.made, self.most = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten._to_copy.default and not private.is_fake(result):
            if result.dtype is torch.bfloat16 and sorted(result.shape) == [128, 256]:
                self.made.append(weakref.ref(result.untyped_storage()))
                self.most = max(self.most, sum(storage() is not None for storage in self.made))
        return result


def test_a_real_recording_under_autocast_does_not_collect_the_casts():
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = next_token(model, batch)
        return loss if loss > 0 else -loss

    gc.collect()
    with Casts() as casts:
        found = swaprt.profile(loss_fn, Lm(8), tokens())
    assert found.backward_flops and len(casts.made) >= 17 and casts.most <= 3
