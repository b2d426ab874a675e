"""Numbers out of a step, metrics, awkward batches, and errors in the loss."""

import contextlib
import copy
import functools
import io
import random
import sys
import traceback
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from twins import Twins, chunks, cuts
from zoo import hub

import swaprt

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}
RULES = {"right": "sum", "n": "sum", "top": "max", "low": "min", "out": "cat", "names": "cat", "by class": "mean"}


def refused(text):
    return pytest.raises(swaprt.SwaprtError, match=text)


@contextlib.contextmanager
def warnings_seen():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield lambda text: sum(text in str(warning.message) for warning in seen)


def scored(model, batch):
    out = model(batch[0])
    right = (out.argmax(1) == batch[1].argmax(1)).sum()
    names = [f"{x:.3f}" for x in batch[0][:, 0].tolist()]
    extremes = {"top": out.max(), "low": out.amin(0), "by class": out.mean(0)}
    return {"loss": F.mse_loss(out, batch[1]), "right": right, "n": len(out), "out": out, "names": names, **extremes}


@on_ranks(1, 3, 2, rig="cpu strict late gpu", replicated=[False, True])
def test_entries_are_joined_by_their_rules(job, replicated):
    replicas = job.world_size if replicated else 1
    with warnings_seen() as seen, Twins(Net, scored, pairs(), reduce=RULES, replicas=replicas) as twins:
        batch = pairs(16)
        expected = scored(twins.plain, [tensor.to(job.device) for tensor in batch])
        for result in (twins.backward(batch), twins.pipe.evaluate(batch)):
            assert result.pop("names") == expected["names"] and result.pop("n") == 16
            assert_close(result, {key: expected[key].detach() for key in result})
            assert len(result) == 6
        assert not seen("")


@on_ranks(2)
def test_counts_without_a_rule_and_a_summed_loss(job):
    def summed(model, batch):
        return {"loss": F.mse_loss(model(batch[0]), batch[1], reduction="sum"), "n": len(batch[0])}

    with warnings_seen() as seen, Twins(Net, summed, pairs(), reduce={"loss": "sum"}) as twins:
        for _ in range(2):
            result = twins.pipe.step(batch := pairs(7))
            (expected := summed(twins.plain, batch)["loss"]).backward()
            assert_close(result["loss"], expected.detach())
        twins.check_gradients()
        assert seen("'n' is an integer") == seen("") == 1
        with refused('reduce={.out.: "cat"}'):
            twins.pipe.evaluate(batch, lambda model, batch: {"out": model(batch[0])})
    for rules in ({"n": "total"}, {"loss": "max"}, "sum"):
        with refused("reduce"):
            swaprt.Pipeline(Net(), summed, example=pairs(), reduce=rules)


@on_ranks(2)
def test_evaluate_takes_another_function_and_follows_the_seed(job):
    def noisy(model, batch):
        return {"error": (model(batch[0] + torch.randn_like(batch[0])) - batch[1]).abs().mean()}

    def twice():
        torch.manual_seed(0)
        return [float(twins.pipe.evaluate(batch, noisy)["error"]) for _ in range(2)]

    with Twins(Net, mse, batch := pairs(6)) as twins:
        state = torch.get_rng_state()
        exact = twins.pipe.evaluate(batch, lambda model, batch: model(batch[0]).abs().mean())
        assert_close(exact, twins.plain(batch[0]).abs().mean().detach())
        assert torch.equal(state, torch.get_rng_state())
        first = twice()
        twins.backward(batch)
        assert first == twice() and first[0] != first[1]


class Average:
    n_sequences = 1  # it also stands in for a tokenizer's record, which cannot travel

    def __init__(self):
        self.reset()

    def reset(self):
        self.total, self.count = 0.0, 0

    def update(self, value, count):
        self.total, self.count = self.total + value * count, self.count + count


@on_ranks(1, 3, 2, where=["closure", "model"], schedule=["1f1b", "interleaved"])
def test_metrics_count_each_sample_once(job, where, schedule):
    import torchmetrics as tm

    def make():
        classes = {"task": "multiclass", "num_classes": WIDTH}
        both = tm.MetricCollection([tm.Accuracy(**classes), tm.F1Score(**classes), tm.AUROC(**classes, thresholds=5)])
        return nn.ModuleDict({"both": both, "all": tm.CatMetric(), "sum": tm.SumMetric()})

    def loss_with(outside, average):
        def loss_fn(model, batch):
            metrics = outside if where == "closure" else model.metrics
            loss = F.mse_loss(out := model(batch[0]), batch[1])
            metrics["both"].update(out, batch[1].argmax(1))
            metrics["all"].update(out[:, 0])
            average.update(loss.item(), len(out))
            return loss + 0 * metrics["sum"](loss.detach())

        return loss_fn

    extras = {"metrics": make} if where == "model" else {}
    mine, theirs, averages = dict(make()), dict(make()), (Average(), Average())
    with Twins(lambda: Net(**extras), loss_with(mine, averages[0]), pairs(), schedule=schedule) as twins:
        twins.loss_fn = loss_with(theirs, averages[1])
        twins.pipe.check(pairs())
        if where == "model":
            mine, theirs = twins.model.metrics, twins.plain.metrics
        for placement in list(cuts(twins.pipe.layers, job.world_size))[:2]:
            twins.train(pairs())
            twins.pipe.evaluate(batch := pairs())
            twins.plain_loss(batch)
            twins.pipe.reassign(placement)
            for key, metric in theirs.items():
                for inner in metric.modules():
                    inner._to_sync = False
                assert_close(mine[key].compute(), metric.compute())
            assert vars(averages[0]) == pytest.approx(vars(averages[1]), rel=1e-4)
            mine["sum"].reset(), theirs["sum"].reset()


@on_ranks(2)
def test_a_metric_that_cannot_be_kept_is_refused_unharmed(job):
    import torchmetrics

    def early(model, batch):
        metric.update(model(batch[0]), batch[1])
        return mse(model, batch)

    metric = torchmetrics.MeanSquaredError()
    metric.update(*pairs())
    before = copy.deepcopy(metric.metric_state)
    with refused(rf"metric is updated before that, at .*test_everyday.py, line {early.__code__.co_firstlineno + 1}"):
        swaprt.Pipeline(Net(), early, example=pairs(), placement=HALVES)
    with refused("updates a metric.*replicas=1"):
        swaprt.Pipeline(Net(), early, example=pairs(), replicas=2)
    assert_close(metric.metric_state, before)


@on_ranks(slow=[2], swap_dir=[False, None])
def test_a_long_batch_is_cut_finer(job, swap_dir):
    options = {"microbatches": "auto", "memory_budget": 9 << 20, "swap_dir": swap_dir, "schedule": "auto"}
    with Twins(Lm, next_token, tokens(32, 8), **options) as twins, contextlib.redirect_stderr(io.StringIO()) as said:
        count = twins.pipe.plan.microbatches
        twins.train(tokens(32, 8), *(tokens(32, 100 if swap_dir is False else 400) for _ in range(2)), tokens(32, 8))
        assert twins.pipe.plan.microbatches == count
        assert said.getvalue().count("so it is divided into") == job.is_main
        with refused("budget"):
            twins.pipe.step(tokens(2, 20_000))


@on_ranks(2)
def test_hints_for_one_row_and_for_a_teacher(job):
    teacher = Lm(8).requires_grad_(False)
    size = sum(parameter.nbytes for parameter in teacher.parameters())

    def distil(model, batch):
        return F.mse_loss(model(batch["ids"]), teacher(batch["ids"]))

    plans = []
    for loss_fn in (next_token, distil):
        placement = {"": 0, "blocks.[23]": 1, "head": 1}
        with swaprt.Pipeline(Lm(), loss_fn, example=tokens(1), placement=placement, memory_budget="1GiB") as pipe:
            plans.append(pipe.plan)
    assert "Microbatches" in str(plans[0]) and "teacher" not in str(plans[0]) and "teacher" in str(plans[1])
    for alone, taught in zip(*(plan.ranks for plan in plans), strict=True):
        assert taught.peak_bytes - alone.peak_bytes == pytest.approx(size, rel=0.1)


def paired(model, batch):
    chosen, rejected = model(batch[0]).sum(1).chunk(2)
    return F.softplus(rejected - chosen).mean()


def with_noise(model, batch):
    return mse(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))


def in_bfloat16(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return mse(model, batch)


@on_ranks(1, 2, loss=["paired", "mse", "with_noise", "in_bfloat16"])
def test_a_loss_that_depends_on_the_cut_warns(job, loss):
    model = Net(lambda net, x: net.norm(chain(net, x)), lambda: Block(dropout=0.2), norm=lambda: nn.BatchNorm1d(WIDTH))
    with warnings_seen() as seen, swaprt.Pipeline(model, globals()[loss], example=pairs(8), microbatches=2) as pipe:
        pipe.step(pairs(8))
        assert seen("loss_weight") == seen("Microbatches") == seen("") == (loss == "paired")
        assert all(module.training for module in model.modules())


@on_ranks(2)
def test_an_error_that_only_the_cut_causes_says_so(job):
    def normed():
        return Net(lambda net, x: net.norm(chain(net, x)), norm=lambda: nn.BatchNorm1d(WIDTH))

    def notes(work):
        with pytest.raises((ValueError, RuntimeError, swaprt.SwaprtError)) as caught:
            work()
        return "".join(job._world.exchange("testing", str, "".join(getattr(caught.value, "__notes__", ()))))

    assert "one of 1 row does" in notes(lambda: swaprt.Pipeline(normed(), mse, example=pairs(4), microbatches=4))
    with swaprt.Pipeline(normed(), mse, example=pairs(8), microbatches=4) as pipe:
        assert "whole batch of 7 rows does not" in notes(lambda: pipe.step(pairs(7)))
        assert "whole batch" not in notes(lambda: pipe.step((torch.randn(8, 3), torch.randn(8, 3))))


@on_ranks(2)
def test_an_error_shows_the_users_frames(job):
    def loss_fn(model, batch):
        loss = mse(model, batch)
        return loss @ loss if len(batch[0]) == 2 else loss

    with swaprt.Pipeline(Net(), loss_fn, example=pairs(9), microbatches=3, placement=HALVES) as pipe:
        pipe.step(pairs(9))
        with pytest.raises(swaprt.SwaprtError if job.is_main else RuntimeError) as caught:
            pipe.step(pairs(8))
    if not job.is_main:
        frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
        assert frames == ["test_an_error_shows_the_users_frames", "step", "loss_fn"]
        assert "at step 1, on rank 1, in pipe.step(), forward of microbatch 2" in caught.value.__notes__[0]


COINS = {
    "torch": lambda: torch.rand(()) < 0.5,
    "python": lambda: random.random() < 0.5,
    "numpy": lambda: np.random.rand() < 0.5,
}


@on_ranks(2, coin=list(COINS), seed=[0, 1, 2])
def test_self_conditioning_on_a_coin_flip(job, coin, seed):
    def loss_fn(model, batch):
        x, heads = batch[0], bool(COINS[coin]())
        return {"loss": conditioned(model, (x, batch[1]), heads), "heads": heads}

    def conditioned(model, batch, heads):
        with torch.no_grad():
            guess = model(batch[0]) if heads else 0
        return mse(model, (batch[0] + guess, batch[1]))

    torch.manual_seed(seed)
    with Twins(Net, loss_fn, pairs(), reduce={"heads": "cat"}, placement=HALVES) as twins:
        flips = []
        for _ in range(5):
            flips += (heads := twins.pipe.step(batch := pairs(6))["heads"])
            for (part, _), flip in zip(chunks(batch, 3), heads, strict=True):
                (conditioned(twins.plain, part, flip) / 3).backward()
            twins.check_gradients()
            twins.update()
        assert set(flips) == {False, True}


class Augmenting(torch.utils.data.Dataset):
    loads = 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.loads += 1
        return {
            "x": torch.tensor(np.random.default_rng().random(WIDTH)).float(),
            "y": torch.randn(WIDTH),
            "name": f"{index}",
        }


@on_ranks(1, 3, 2, rig="cpu strict late gpu")
def test_rank_0_loads_for_all(job):
    def failing():
        yield transformers.BatchEncoding({"ids": torch.ones(2), "array": np.arange(3)}, encoding=[Average()])
        raise KeyError("on purpose")

    transformers, data = hub(), Augmenting()  # the other ranks may never have asked it for that class
    loader = job.share(DataLoader(data, 6, shuffle=True) if job.is_main else None)
    with Twins(Net, mse, pairs()) as twins:
        for stop in (2, None, None):
            for number, batch in enumerate(loader):
                twins.train((batch["x"] + torch.randn(1), batch["y"]))
                if number == stop:
                    break
    assert (len(loader), number, len(batch["name"]), data.loads) == (4, 3, 2, 58 * job.is_main)
    stream = iter(job.share(failing()))
    assert next(stream).array.tolist() == [0, 1, 2] and not hasattr(job.share(failing()), "__len__")
    with pytest.raises(KeyError if job.is_main else swaprt.SwaprtError, match="on purpose"):
        next(stream)
    with refused("iterable is 3"):
        job.share(3)


def test_a_class_that_its_package_defines_only_when_asked(monkeypatch):
    package = types.ModuleType("lazy")
    package.__getattr__ = functools.cache(lambda name: type(name, (), {"__module__": "lazy.inner"}))
    monkeypatch.setitem(sys.modules, "lazy", package)
    assert swaprt.support.tree.find_class("lazy.inner:Encoding") is package.Encoding


@on_ranks(2)
def test_building_a_pipeline_sends_no_layer_down_its_path_for_eval_mode(job):
    class Repacking(torch.nn.Linear):
        def forward(self, x):
            if not self.training:
                self.weight.data = self.weight.data.flip(0)
            return super().forward(x)

    with Twins(lambda: Net(block=lambda: Repacking(8, 8)), mse, pairs()) as twins:
        twins.train(pairs())
        twins.check_state_dict()
