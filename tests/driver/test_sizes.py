"""Real sizes: large values change nothing about a recording, and large models are planned well and quickly."""

import importlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Lm, Net, chain, mse, next_token, pairs, tokens
from problems import even
from ranks import ROOT, on_ranks
from torch import nn
from twins import Twins
from zoo import DECODER, hub, own_loss

import swaprt
from swaprt.devices.device import Device
from swaprt.driver import hardware
from swaprt.driver.costs import choose_microbatches
from swaprt.plan.mesh import Mesh
from swaprt.plan.partition import Segment, even_out
from swaprt.plan.pricing import price
from swaprt.plan.problem import Load, Rates
from swaprt.plan.schedule import preset
from swaprt.profiler import standins

SIDE = 4200  # a square of float32 has 67 MiB


def square(x):
    return x[:, 0].repeat(SIDE)[:SIDE, None] > torch.linspace(-1, 1, SIDE)


def written_in_place(x):
    big = torch.zeros(SIDE, SIDE)
    before = big[:, :9] + 1
    big[1:] += square(x)[1:]
    return big.mul_(0.5) + before.mean()


def written_many_times_and_read(x):
    big = torch.zeros(SIDE, SIDE)
    for row in range(1200):
        big[row] = x[0, 0]
    return big * big[5, 5].item()


def read_on_the_host(x):
    big = square(x).float()
    return big * (2 if big.any() else 3) * float(big.numpy().max()) * big[0, :2].tolist()[0]


def copied_into_a_small_one(x):
    big = square(x).float()
    return big + torch.zeros(WIDTH).copy_(big[0, :WIDTH]).sum()


def of_a_shape_that_depends_on_contents(x):
    big = square(x).float()
    return big / len(big.nonzero())


LARGE = {
    "made": lambda x: square(x).float(),
    **{make.__name__: make for make in (written_in_place, read_on_the_host, copied_into_a_small_one)},
    "written_many_times": written_many_times_and_read,
    "data_dependent": of_a_shape_that_depends_on_contents,
}


class Masked(Block):
    def forward(self, x, mask):
        return super().forward(x + mask[:WIDTH].mean(1))


class WithLargeGlue(Net):
    def __init__(self, make):
        super().__init__(block=Masked, count=2)
        self.make = make

    def forward(self, x):
        mask, hidden = self.make(x), self.first(x)
        return self.last(self.blocks[1](self.blocks[0](hidden, mask), mask))


@on_ranks(slow=[2], rig="cpu", name=list(LARGE))
def test_a_large_tensor_that_comes_from_the_inputs_is_no_site(job, name):
    options = {"placement": {"blocks.0": 0, "blocks.1": 1}, "microbatches": 1}
    with Twins(lambda: WithLargeGlue(LARGE[name]), mse, pairs(), **options) as twins:
        twins.train(pairs())
        record = twins.pipe._driver.blueprint.record
        assert record.keys[:4] == ["first", "blocks.0", "blocks.1", "last"] and not record.real_bytes
        assert max(visit.incoming for visit in record.visits) < 1000


@on_ranks(2, rig="cpu")
def test_a_large_buffer_that_glue_branches_on(job):
    def build():
        net = Net(lambda net, x: chain(net, x + (net.table[0, :WIDTH] if net.table[1].sum() > 0 else 0)))
        net.register_buffer("table", torch.ones(SIDE, SIDE))
        return net

    with Twins(build, mse, pairs(), placement={"blocks.1": 0, "blocks.2": 1}) as twins:
        twins.train(pairs())


@on_ranks(2, rig="cpu")
def test_a_large_tensor_that_differs_between_runs_is_still_caught(job):
    def make(x):
        calls.append(None)
        return torch.full((SIDE, SIDE), float(len(calls)))

    calls = []
    with pytest.raises(swaprt.SwaprtError, match="does not repeat itself"):
        swaprt.Pipeline(WithLargeGlue(make), mse, example=pairs())


@pytest.mark.slow
@on_ranks(2, rig="cpu", attention=["sdpa", "eager"])
def test_a_model_is_recorded_alike_whether_its_mask_is_real_or_a_recipe(job, attention):
    def record(small):
        config = hub().LlamaConfig(**DECODER, attn_implementation=attention)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(standins, "SMALL", small)
            with Twins(lambda: hub().LlamaForCausalLM(config), own_loss, batch, placement=halves) as twins:
                twins.train(batch)
                return twins.pipe._driver.blueprint.record

    ids, halves = torch.randint(96, (6, 40)), {"model.layers.0": 0, "model.layers.1": 1}
    batch = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(40) < 37).long().repeat(6, 1)}
    real, postponed = record(1 << 30), record(1000)
    assert real == postponed


def test_work_is_priced_at_the_rate_of_its_dtype():
    rates = hardware.nominal_gpu((9, 0), 132, tf32=False)
    assert 5e14 < rates.by_dtype["bfloat16"] < 8e14 and 3e13 < rates.flops < 6e13
    assert hardware.nominal_gpu((9, 0), 132, tf32=True).flops == rates.by_dtype["float16"] / 2
    volta = hardware.nominal_gpu((7, 0), 80, tf32=True)
    assert volta.by_dtype["float16"] > 5 * volta.by_dtype["bfloat16"] == 5 * volta.flops
    mixed = Load(3 * 10**12, by_dtype={"bfloat16": 2 * 10**12})
    assert rates.seconds(mixed) == pytest.approx(2e12 / rates.by_dtype["bfloat16"] + 1e12 / rates.flops)


@on_ranks(1, rig="cpu", precision=["float32", "bfloat16", "autocast"])
def test_a_fast_dtype_recomputes_where_a_slow_one_swaps(job, precision):
    def loss_fn(model, batch):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return next_token(model, batch)

    rates, link = Rates(1e9, 1e13, 1e-9, by_dtype={"bfloat16": 1e13}), hardware.Link()
    model = Lm(8).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(hardware.known, job._world, hardware.Hardware(rates, rates, [1.0], link, link))
        patch.setattr("swaprt.swap.store.Store.bandwidth", lambda _: 1e9)
        with swaprt.Pipeline(model, loss_fn, example=tokens(16, 128), microbatches=1, memory_budget="28MiB") as pipe:
            rank, visits = pipe.plan.ranks[0], pipe._driver.blueprint.record.visits
    assert "blocks.0" in (rank.swapping.swap if precision == "float32" else rank.recompute)
    assert set(visits[1].work.backward.by_dtype) == {precision.replace("autocast", "bfloat16")}


@on_ranks(slow=[1], rig="cpu")
def test_a_faster_device_gets_fewer_and_larger_microbatches(job):
    with torch.device("meta"):
        model = Lm(8, width=2048).bfloat16()
    with swaprt.Pipeline(model, next_token, example=tokens(1, 512)) as pipe:
        record = pipe._driver.blueprint.record
    counts = [
        choose_microbatches(
            record,
            lambda count: [-(-32 // count)] * count,
            Mesh(4),
            pipe._settings,
            hardware.nominal_gpu(c, 132, False),
        )
        for c in ((7, 0), (9, 0))
    ]
    assert counts[0] == 16 and 4 <= counts[1] <= 8


def test_the_probe_measures_every_dtype_with_enough_work():
    sizes, linear = [], F.linear
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "linear", lambda *factors: sizes.append(factors[0].dtype) or linear(*factors))
        rates = hardware.measure_rates(Device(torch.device("cpu")))
    assert set(sizes) == {torch.float32, torch.bfloat16, torch.float16} and min(rates.by_dtype.values()) > 0


@on_ranks(2, rig="cpu")
def test_layers_that_are_one_checkpoint_are_not_opened_for_balance(job):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    net = Net(block=lambda: Checkpointed(Block(), Block()), count=3)
    with swaprt.Pipeline(net, mse, example=pairs(), recompute="script") as pipe:
        assert pipe._driver.blueprint.record.checkpointed == ["blocks.0", "blocks.1", "blocks.2"]


def test_a_backlog_of_weight_gradients_is_cut_before_the_pipeline_is_drained():
    problem = even(budget=10**9)
    problem = replace(
        problem, calls=[replace(call, postponable=call.backward / 2, held=1000) for call in problem.calls]
    )
    placement, policy = {call.unit: i // 4 for i, call in enumerate(problem.calls)}, preset("zero-bubble", 2)
    free = price(problem, placement, policy)
    tight = replace(problem, ranks=[replace(rank, budget=max(free.peak) - 1) for rank in problem.ranks])
    found = price(tight, placement, policy)
    assert not found.lacking and (found.policy.backlog, found.policy.window) == (1, policy.window)


def test_ranks_with_two_segments_get_even_loads():
    layout, cuts = [0, 1, 2, 3, 0, 1, 2, 3], [3, 6, 8, 10, 13, 16, 18]
    edges = [0, *even_out([1.0] * 20, [Segment(rank) for rank in layout], cuts), 20]
    assert [edges[r + 1] - edges[r] + edges[r + 5] - edges[r + 4] for r in range(4)] == [5] * 4


@pytest.fixture
def real_sizes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("real_sizes")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seconds", "bubble"),
    [("8b-512", 1.25, 0.12), ("8b-8k", 6.3, 0.15), ("8b-32k", 25.0, 0.35), ("70b", 25.8, 0.2), ("moe", 3.45, 0.2)],
)
def test_real_models_are_planned_on_the_meta_device(real_sizes, name, seconds, bubble):
    row, (plan, _, memory) = real_sizes.ROWS[name], real_sizes.plan(name)
    assert set(plan["placement"].values()) == set(range(row.ranks))
    assert plan["step_seconds"] <= seconds and plan["bubble"] <= bubble
    assert memory < 2 << 30 and all(rank["peak_bytes"] <= rank["budget"] < 71 << 30 for rank in plan["ranks"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "share"),
    [
        *{
            "8b-lora": 0.85,
            "8b": 0.68,
            "32b": 0.48,
            "70b-lora": 0.55,
            "70b-qlora": 0.5,
            "8b-64k": 0.5,
            "30b-moe-lora": 0.6,
        }.items()
    ],
)
def test_large_jobs_fit_small_cards(real_sizes, name, share):
    row, (plan, _, memory) = real_sizes.ROWS[f"24gb-{name}"], real_sizes.plan(f"24gb-{name}")
    assert row.ideal / plan["step_seconds"] >= share
    assert memory < 3 << 30 and all(rank["peak_bytes"] <= rank["budget"] < 24 << 30 for rank in plan["ranks"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [4, 8])
def test_the_automatic_count_of_microbatches_is_about_the_best(real_sizes, monkeypatch, ranks):
    monkeypatch.setattr(real_sizes.ROWS["7b"], "ranks", ranks)
    automatic, *fixed = (real_sizes.plan("7b", count)[0]["step_seconds"] for count in ("auto", 4, 8, 11, 16, 32))
    assert automatic <= 1.05 * min(fixed)
