"""Batches of every form, and the training loops that people write."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw

import swaprt
from swaprt.errors import UsageError
from swaprt.runtime.microbatches import split


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: torch.Tensor
    y: torch.Tensor
    scale: float = 2.0


FORMS = {
    "tensor": (lambda x, y: x, lambda model, b: model(b).square().mean()),
    "list": (lambda x, y: [x, y], mse),
    "dict": (lambda x, y: {"x": x, "more": {"y": y}}, lambda model, b: mse(model, (b.pop("x"), b["more"]["y"]))),
    "dataclass": (Sample, lambda model, b: mse(model, (b.x, b.y)) * b.scale),
    "shared": (lambda x, y: (x, y, y[:1], y.sum()), lambda model, b: mse(model, (b[0] + b[2], b[1])) + b[3]),
}


@on_ranks(2, form=list(FORMS))
def test_forms_and_sizes(job, form):
    wrap, loss_fn = FORMS[form]
    with Twins(Net, loss_fn, wrap(*pairs(8)), microbatches=4) as twins:
        twins.train(*(wrap(*pairs(size)) for size in (8, 7, 3, 1, 13)))


def test_columns_that_are_not_tensors_are_cut_too():
    batch = {"x": torch.zeros(3, 2), "names": ["a", "b", "c"], "array": np.arange(3), "shape": (1, 2, 3), "tag": "t"}
    first, second = (piece.build() for piece in split(batch, 2))
    assert (first["names"], second["names"], second["array"].tolist()) == (["a", "b"], ["c"], [2])
    assert (second["shape"], second["tag"]) == ((1, 2, 3), "t")


@on_ranks(2)
def test_an_ambiguous_batch_axis_points_to_microbatches(job):
    def loss_fn(model, batch):
        return mse(model, (batch["x"], batch["table"][: len(batch["x"])]))

    def batch():
        return {"x": pairs(4)[0], "table": pairs(9)[0]}

    with pytest.raises(UsageError, match=r"batch\['table'\] has shape \(9, 8\).*swaprt\.Microbatches"):
        swaprt.Pipeline(Net(), loss_fn, example=batch())
    with Twins(Net, loss_fn, swaprt.Microbatches([batch(), batch()]), microbatches="auto") as twins:
        twins.train(*(swaprt.Microbatches(batch() for _ in range(count)) for count in (2, 1, 5)))


def count_labels(batch):
    return (batch["labels"] != -100).sum()


def padded():
    batch = tokens()
    batch["labels"][:2] = -100  # a whole microbatch
    batch["labels"][4:, 2:] = -100
    return batch


@on_ranks(2, 3)
def test_loss_weight_gives_the_mean_over_tokens(job):
    with Twins(Lm, next_token, padded(), microbatches=4, loss_weight=count_labels) as twins:
        batch = padded()
        loss, whole = twins.pipe.step(batch), next_token(twins.plain, batch)
        whole.backward()
        assert loss.shape == ()
        assert_close(loss, whole.detach())
        for _, mine, theirs in twins.local(nn.Module.named_parameters):
            assert_close(mine.grad, theirs.grad)


@on_ranks(2)
def test_uneven_labels_get_one_warning(job):
    with swaprt.Pipeline(Lm(), next_token, example=tokens(), microbatches=2) as pipe:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in (tokens(), padded(), padded()):
                pipe.step(batch)
        assert ["loss_weight" in str(warning.message) for warning in caught] == [True]


@on_ranks(2, 3)
def test_a_dict_of_losses(job):
    def loss_fn(model, batch):
        loss = mse(model, batch)
        return {"loss": loss, "target": batch[1].mean(), "twice": 2 * loss.item()}

    with Twins(Net, loss_fn, pairs()) as twins:
        batch = pairs(7)
        means = twins.backward(batch)
        assert_close(means, {"loss": means["loss"], "target": batch[1].mean(), "twice": 2 * means["loss"]})
        assert_close(twins.pipe.evaluate(batch), means)


@on_ranks(2, 3, schedule=["1f1b", "zero-bubble"])
def test_accumulation_and_clipping_with_tied_weights(job, schedule):
    ends = {"embed": 0, "head": job.world_size - 1}
    with Twins(lambda: Lm(tied=True), next_token, tokens(), adamw, placement=ends, schedule=schedule) as twins:
        for _ in range(2):
            for size in (8, 5, 8):
                twins.backward(tokens(size), scale=1 / 3)
            norm = twins.pipe.clip_grad_norm_(0.1)
            assert norm > 0.1
            assert_close(norm, nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1))
            twins.update()
        twins.check_state_dict()


@on_ranks(2, 3)
def test_groups_schedulers_and_several_optimizers(job):
    def optimizers(model):
        groups = [{"params": model.first.parameters(), "lr": 0.01}, {"params": model.last.parameters()}]
        eager = torch.optim.Adagrad(model.blocks.parameters(), initial_accumulator_value=0.1)
        return [torch.optim.AdamW(groups, eps=1e-3), eager]

    with Twins(Net, mse, pairs(), optimizers) as twins:
        local = [parameter for _, parameter, _ in twins.local(nn.Module.named_parameters)]
        assert {id(p) for p in twins.optimizers[1].state} <= set(map(id, local))
        schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in twins.optimizers + twins.plain_optimizers]
        for _ in range(3):
            twins.train(pairs())
            for scheduler in schedulers:
                scheduler.step()
        twins.at_every_cut(pairs)


class GlobalNorm(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        for p in params:
            p.data -= self.defaults["lr"] * p.grad / norm


@on_ranks(2)
def test_optimizers_that_cannot_work_are_refused(job):
    for kind in (torch.optim.LBFGS, GlobalNorm):
        net = Net()
        with pytest.raises(UsageError, match=f"{kind.__name__} looks at all parameters"):
            swaprt.Pipeline(net, mse, example=pairs(), optimizer=kind(net.parameters()))
    with pytest.raises(UsageError, match="not part of the model"):
        swaprt.Pipeline(Net(), mse, example=pairs(), optimizer=torch.optim.SGD(Net().parameters()))


@on_ranks(2, precision=["bfloat16", "autocast_inside", "autocast_outside"])
def test_reduced_precision(job, precision):
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision != "bfloat16"):
            return next_token(model, batch)

    def build():
        return Lm(tied=True).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)

    outside = precision == "autocast_outside"
    with Twins(build, next_token if outside else loss_fn, tokens(), tolerance=0.03) as twins:
        for placement in ({"head": 1, "embed": 0}, {"blocks.*": 0}):
            twins.pipe.reassign(placement)
            with torch.autocast("cpu", torch.bfloat16, enabled=outside, cache_enabled=False):
                twins.backward(tokens())
            twins.update()


@on_ranks(2, 3)
def test_all_ranks_skip_a_step_that_overflows(job):
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.float16):
            return mse(model, batch)

    def build():
        net = Net()
        net.last.requires_grad_(False)  # the last rank has no gradients of its own
        net.first.bias.register_hook(lambda gradient: gradient * poison[0])
        return net

    poison, scalers = [1.0], [torch.amp.GradScaler("cpu", 256.0, growth_interval=2) for _ in range(2)]
    placement = {"first": 0, "blocks.[01]": 0, "blocks.[23]": job.world_size - 2, "last": job.world_size - 1}
    with Twins(build, loss_fn, pairs(), tolerance=0.01, scaler=scalers[0], placement=placement) as twins:
        scales = []
        for poison[0] in (1.0, float("inf"), 1.0, 1.0):
            batch = pairs()
            twins.close(
                twins.pipe.step(batch), twins.plain_loss(batch, float(scalers[1].scale(torch.ones(())))), "loss"
            )
            for scaler, optimizer in zip(scalers, twins.optimizers + twins.plain_optimizers, strict=True):
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            scales.append(scalers[0].get_scale())
        assert scales == [256.0, 128.0, 128.0, 256.0]
        twins.check_state_dict()


def normed(net, x):
    return chain(net, net.batch_norm(x))


@on_ranks(2, 3)
def test_evaluation_and_prediction_between_steps(job):
    with Twins(lambda: Net(normed, batch_norm=lambda: nn.BatchNorm1d(WIDTH, eps=0.1)), mse, pairs()) as twins:
        pipe, plain = twins.pipe, twins.plain
        for size in (11, 1):
            twins.train(pairs())
            batch = pairs(9)
            assert_close(pipe.evaluate(batch), twins.plain_loss(batch))  # in train mode, so the statistics move
            twins.model.eval(), plain.eval()
            x, y = pairs(size)
            expected = plain(x).detach()
            assert_close(pipe.evaluate((x, y)), F.mse_loss(expected, y))
            with torch.inference_mode():
                assert_close(pipe(x), expected)
            best = pipe.predict((x, y), lambda model, b: {"best": model(b[0]).argmax(1), "rows": b[0].tolist()}, dst=1)
            assert best is None if job.rank != 1 else best["rows"] == x.tolist()
            assert job.rank != 1 or torch.equal(best["best"], expected.argmax(1))
            twins.model.train(), plain.train()
        twins.check_state_dict()


@on_ranks(2, 3)
def test_inference_alone_is_pipelined_and_keeps_no_activations(job):
    net, x = Net().eval(), pairs(9)[0]
    expected, seen = net(x).detach(), []
    for block in net.blocks:
        block.register_forward_hook(lambda _, __, out: seen.append((len(out), out.grad_fn)))
    placement = {f"blocks.{index}": index * job.world_size // 4 for index in range(4)}
    with swaprt.Pipeline(net, example=x, microbatches=3, placement=placement) as pipe:
        seen.clear()
        assert_close(pipe(x), expected)
        assert seen == [(3, None)] * 3 * sum(pipe.placement[f"blocks.{i}"] == job.rank for i in range(4))
        with pytest.raises(UsageError, match="needs a loss function"):
            pipe.step(x)


@on_ranks(2)
def test_one_process_habits_say_what_to_call(job):
    with Twins(Net, mse, pairs()) as twins:
        twins.backward(pairs())
        habits = {
            r"pipe\(\.\.\.\)": lambda: twins.model(pairs()[0]),
            r"pipe\.clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(twins.model.parameters(), 1.0),
            r"pipe\.state_dict": twins.model.state_dict,
            r"pipe\.save": twins.optimizers[0].state_dict,
        }
        for remedy, habit in habits.items():
            with pytest.raises(swaprt.SwaprtError, match=remedy):
                habit()
        for model in (twins.model, twins.plain):
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        twins.update()


@on_ranks(2)
def test_closing_and_several_pipelines(job):
    with Twins(Net, mse, pairs()) as one, Twins(Lm, next_token, tokens()) as other:
        for _ in range(2):
            one.train(pairs()), other.train(tokens())
        with pytest.raises(UsageError, match="already in a Pipeline"):
            swaprt.Pipeline(one.model, mse, example=pairs())
    with pytest.raises(UsageError, match="closed"):
        one.pipe.step(pairs())
    assert all(vars(m).keys() == vars(p).keys() for m, p in zip(one.model.modules(), one.plain.modules(), strict=True))
    options = {"optimizer": one.optimizers, "microbatches": 3, "placement": {"first": 1, "last": 0}}
    with swaprt.Pipeline(one.model, mse, example=pairs(), **options) as one.pipe:
        one.train(pairs(), pairs())


@on_ranks(2)
def test_bad_arguments(job):
    bad = {
        "microbatches is 0": {"microbatches": 0},
        "schedule is 'fast'": {"schedule": "fast"},
        "must divide": {"replicas": 3},
        "memory_budget is 'lots'": {"memory_budget": "lots"},
        "Did you mean 'blocks.1'": {"placement": {"block.1": 0}},
        "ranks 0 to 1": {"placement": {"last": 2}},
        "no module that matches": {"placement": {nn.Conv2d: 0}},
    }
    for message, options in bad.items():
        with pytest.raises(swaprt.SwaprtError, match=message):
            swaprt.Pipeline(Net(), mse, example=pairs(), **options)
    with pytest.raises(UsageError, match=r"returned a tensor of shape \(\d, 8\)"):
        swaprt.Pipeline(Net(), lambda model, batch: model(batch[0]), example=pairs())
