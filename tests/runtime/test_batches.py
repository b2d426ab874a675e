"""Batches of every form, and the training loops that people write."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from nets import WIDTH, Lm, Net, mse, next_token, pairs, tokens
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
    head = nn.Linear(WIDTH, 1)
    with pytest.raises(UsageError, match="not part of the model"):
        swaprt.Pipeline(
            Net(), lambda m, b: head(m(b[0])).mean(), example=pairs(), optimizer=torch.optim.SGD(head.parameters())
        )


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
