"""Dropping padding, running uneven microbatches by size, and cuts that the model cannot take."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import Block, Net, mse, pairs
from ranks import on_ranks
from torch import nn
from twins import Twins
from zoo import DECODER, hub

import swaprt
from swaprt.errors import UsageError
from swaprt.plan import ordering

LENGTHS = [5, 24, 9, 3, 17, 6, 12, 4]


def padded(side="right", lengths=LENGTHS, ignored=True, width=24):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, 90, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100) if ignored else ids}


def labels_in(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def llama(**more):
    return hub().LlamaForCausalLM(hub().LlamaConfig(**DECODER | {"use_cache": False} | more))


def own_loss(model, batch):
    WIDTHS.append(batch["input_ids"].shape[1])
    return model(**batch).loss


WIDTHS = []
OPTIONS = {"padding": "attention_mask", "loss_weight": labels_in, "schedule": "auto"}


@on_ranks(2, slow=[1], side=["right", "left"], microbatches=[4, "auto", 3], replicas=[1, "auto"])
def test_the_numbers_are_those_of_the_padded_batch(job, side, microbatches, replicas):
    with Twins(llama, own_loss, padded(side), microbatches=microbatches, replicas=replicas, **OPTIONS) as twins:
        twins.train(padded(side), padded(side, LENGTHS[::-1]), padded(side, [30, 2, 2, 7, 7], width=30))
        twins.backward(padded(side), 0.5)
        twins.train(padded(side))
        twins.close(twins.pipe.evaluate(batch := padded(side)), twins.plain_loss(batch), "the loss without gradients")
        WIDTHS.clear()
        twins.pipe.step(batch)
        assert microbatches != 4 or min(WIDTHS) <= 7


@on_ranks(1, 2, rig="cpu", accumulating=[False, True], matters=["to the loss", "to a buffer"])
def test_rows_are_regrouped_only_until_the_model_begins_to_care(job, accumulating, matters):
    class Late(nn.Linear):
        def forward(self, x):
            if begun:
                self.mean.lerp_(x.detach().mean(0), 0.5)
            return super().forward(x - self.mean if matters == "to the loss" else x)

    def build():
        model = nn.Sequential(nn.Linear(1, 4), Late(4, 4), nn.Linear(4, 1))
        model[1].mean = nn.Buffer(torch.zeros(4))
        return model

    def loss_fn(model, batch):
        return model(batch["attention_mask"].sum(1, keepdim=True) / 9).square().mean()

    begun = False
    with Twins(build, loss_fn, padded(), microbatches=2, padding="attention_mask") as twins:
        twins.train(padded())
        assert twins.pipe._driver.planner.cutter.trim.regroup
        twins.backward(padded(), 0.5) if accumulating else None
        begun = True
        twins.train(padded(), padded())
        twins.check_state_dict()


@on_ranks(2, rig="cpu")
def test_without_loss_weight_rows_stay_in_their_microbatches(job):
    with (
        pytest.warns(match="loss_weight"),
        Twins(llama, own_loss, padded(), padding="attention_mask", microbatches=4) as twins,
    ):
        twins.train(padded(), padded())
        assert not twins.pipe._driver.planner.cutter.trim.regroup


@on_ranks(2, rig="cpu")
def test_dropout_does_not_hide_that_it_is_exact(job):
    with swaprt.Pipeline(llama(attention_dropout=0.5), own_loss, example=padded(), microbatches=4, **OPTIONS) as pipe:
        assert pipe.step(padded()).isfinite() and pipe._driver.planner.cutter.trim.regroup


def gpt2():
    return hub().GPT2LMHeadModel(hub().GPT2Config(**DECODER))


def pooled(model, batch):
    return model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state.mean(1).square().mean()


@on_ranks(2, rig="cpu")
def test_it_is_refused_where_it_would_change_the_loss(job):
    for model, loss_fn, batch in [
        (llama(), own_loss, padded(ignored=False)),
        (llama(), pooled, padded()),
        (gpt2(), own_loss, padded("left")),
    ]:
        with pytest.raises(UsageError, match="padding='attention_mask' would change"):
            swaprt.Pipeline(model, loss_fn, example=batch, microbatches=4, **OPTIONS)
    with pytest.raises(UsageError, match=r"padding='mask' must name.*attention_mask"):
        swaprt.Pipeline(llama(), own_loss, example=padded(), padding="mask")


@on_ranks(2, rig="cpu")
def test_a_later_batch_of_another_kind_is_checked_too(job):
    with Twins(llama, own_loss, padded(lengths=[24] * 8), microbatches=4, **OPTIONS) as twins:
        twins.train(padded())
        with pytest.raises(UsageError, match="would change the numbers at step 1"):
            twins.pipe.step(padded(ignored=False))
        twins.train(padded())


@on_ranks(2, rig="cpu")
def test_the_plan_suggests_it_where_it_would_gain(job):
    for lengths, suggested in [(LENGTHS, True), ([24, 23] * 4, False)]:
        with swaprt.Pipeline(llama(), own_loss, example=padded(lengths=lengths), loss_weight=labels_in) as pipe:
            assert ('padding="attention_mask"' in str(pipe.plan)) == suggested


@on_ranks(2, slow=[3], schedule=["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_uneven_microbatches_run_by_size(job, schedule):
    def rows():
        return swaprt.Microbatches([padded(lengths=[n], width=n) for n in LENGTHS])

    with Twins(llama, own_loss, rows(), microbatches="auto", loss_weight=labels_in, schedule=schedule) as twins:
        twins.train(rows(), rows())
        WIDTHS.clear()
        twins.pipe.step(rows())
        assert list(dict.fromkeys(WIDTHS)) == [3, 5, 9, 17, 24, 12, 6, 4]


def test_replicas_get_even_loads_and_each_microbatch_once():
    draw = torch.Generator().manual_seed(0)
    for _ in range(100):
        sizes = torch.randint(1, 400, (12,), generator=draw).tolist()
        shares = ordering.shares(sizes, [4, 4, 4])
        loads = [sum(sizes[index] for index in share) for share in shares]
        assert sorted(sum(shares, [])) == list(range(12)) and max(loads) - min(loads) <= max(sizes)  # noqa: RUF017


@on_ranks(2, rig="cpu", rows=[5, 8, 3])
def test_an_automatic_cut_never_leaves_batch_norm_one_row(job, rows):
    model = Net(block=lambda: nn.Sequential(Block(), nn.BatchNorm1d(8, eps=0.1)))
    plain = copy.deepcopy(model)
    with swaprt.Pipeline(model, mse, example=(batch := pairs(rows))) as pipe:
        parts = zip(*(side.tensor_split(pipe.plan.microbatches) for side in batch), strict=True)
        expected = sum(F.mse_loss(plain(x), y) * len(x) / rows for x, y in parts)
        torch.testing.assert_close(pipe.step(batch), expected.detach())
        assert pipe.step(pairs(3)).isfinite()  # a short last batch
