"""Weight gradients that are added in place and deferred."""

import random
from dataclasses import replace

import pytest
import torch
from nets import Lm, next_token, tokens
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Twins, deterministic

import swaprt
from swaprt.autograd import weight_grads
from swaprt.driver import planner
from swaprt.plan.schedule import WEIGHT

SCHEDULES = ["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"]


class Attending(nn.Module):
    """Products inside a composite function, with `@`, and one that cannot be split."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(192, 4, batch_first=True)
        self.plain, self.turned = (nn.Parameter(torch.randn(192, 192) * 0.05) for _ in range(2))

    def forward(self, x):
        x = x + self.attention(x, x, x)[0].relu_() @ self.plain
        return x + torch.einsum("bld,ed->ble", x, self.turned)


@on_ranks(2, rig="strict")
def test_weight_gradients_are_deferred_where_they_can_be(job):
    def build():
        model = Lm(2, width=192)
        model.blocks = nn.ModuleList([Attending(), Attending()])
        return model

    placement = {"embed": 0, "blocks.0": 0, "blocks.1": 1, "head": 1}
    with Twins(build, next_token, tokens(), schedule="zero-bubble", placement=placement) as twins:
        applied, apply = set(), weight_grads.apply
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(weight_grads, "apply", lambda product: (applied.add(id(product[0])), apply(product)))
            twins.train(tokens(), tokens())
        block = twins.model.blocks[job.rank]
        assert id(block.plain) in applied and id(block.turned) not in applied
        *_, timetable = twins.pipe._driver.deployment.timetables.values()
        assert sum(kind == WEIGHT for kind, _, _ in timetable.actions + timetable.trailing) == 3
        assert type(block.plain) is nn.Parameter


@on_ranks(2, rig="strict", reentrant=[False, True])
def test_deferred_weight_gradients_under_checkpointing(job, reentrant):
    class Checkpointed(Lm):
        def forward(self, ids):
            x = self.embed(ids)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return self.head(x)

    with Twins(Checkpointed, next_token, tokens(), schedule="zero-bubble") as twins:
        twins.at_every_cut(tokens)


@on_ranks(2, rig="strict")
def test_autograd_grad_during_backward_adds_nothing_to_the_weights(job):
    class Implicit(nn.Linear):
        def forward(self, x):
            y, z = super().forward(x), x.detach().requires_grad_()
            inner = super().forward(z)
            y.register_hook(lambda gradient: gradient + torch.autograd.grad(inner, z, gradient)[0])
            return y

    def build():
        model = Lm(width=192)
        model.blocks = nn.ModuleList(Implicit(192, 192) for _ in range(2))
        return model

    with Twins(build, next_token, tokens(), schedule="zero-bubble") as twins:
        twins.train(tokens(), tokens())


@on_ranks(2, rig="strict")
def test_deterministic_algorithms_make_a_tied_weights_gradient_independent_of_measured_times(job):
    def noisy(*samples):
        times = calibrated(*samples)
        factors = {unit: 10 ** rng.uniform(-1, 1) for unit in sorted(times.units)}
        return replace(times, units={unit: tuple(x * factors[unit] for x in times.units[unit]) for unit in factors})

    def gradient(schedule):
        torch.manual_seed(0)
        model, options = Lm(tied=True), {"placement": {"": 0, "blocks.[12]": 1}, "microbatches": 4}
        with swaprt.Pipeline(model, next_token, example=tokens(), schedule=schedule, **options) as pipe:
            pipe.step(tokens())
            return model.embed.weight.grad.clone() if job.rank == 0 else None

    rng, calibrated = random.Random(0), planner.calibrated
    with deterministic(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "calibrated", noisy)
        first, *others = map(gradient, [*SCHEDULES, *["zero-bubble"] * 3])
    assert job.rank or all(torch.equal(first, other) for other in others)
    with deterministic(job.rank == 0), pytest.raises(swaprt.SwaprtError, match="use_deterministic_algorithms"):
        gradient("auto")
