"""With master_weights, a model in 16 bits trains as a hand-written loop with float32 copies does."""

import copy

import pytest
import torch
from nets import Lm, next_token, tokens
from ranks import on_ranks
from torch.testing import assert_close
from twins import adamw, chunks, shared_folder

import swaprt
from swaprt.model.absent import is_away


class ByHand:
    def __init__(self, model, make=adamw):
        self.model, self.masters = copy.deepcopy(model), copy.deepcopy(model).float()
        self.optimizer = make(self.masters)

    def train(self, batch, count):
        both = list(zip(self.model.parameters(), self.masters.parameters(), strict=True))
        for part, size in chunks(batch, count):
            (next_token(self.model, part) * (size / len(batch["ids"]))).backward()
            for weight, master in both:
                master.grad, weight.grad = weight.grad.float() + (0 if master.grad is None else master.grad), None
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.load_state_dict(self.masters.state_dict())


def slowly(model):
    """Each update is far below what bfloat16 can show of a weight."""
    return torch.optim.AdamW(model.parameters(), lr=1e-6, eps=1e-3)


def train(pipe, optimizer, expected, length=6):
    pipe.step(batch := tokens(8, length))
    optimizer.step()
    optimizer.zero_grad()
    expected.train(batch, pipe.plan.microbatches)


def compare(optimizer, expected, start):
    state = optimizer.state_dict()["state"]
    for number, (master, first) in enumerate(zip(expected.masters.parameters(), start.parameters(), strict=True)):
        wanted = expected.optimizer.state[master]
        assert {tensor.dtype for tensor in state[number].values()} == {torch.float32}
        assert (state[number]["master"].cpu() - master).norm() <= 0.1 * (master - first).norm()
        assert (state[number]["exp_avg"].cpu() - wanted["exp_avg"]).norm() <= 0.03 * wanted["exp_avg"].norm()


WAYS = {
    "moved": {},
    "replicas": {"replicas": 2},
    "swapped": {"memory_budget": "1.9MiB"},
    "deferred": {"schedule": "zero-bubble"},
}


@on_ranks(2, way=WAYS)
def test_small_updates_add_up(job, way):
    start = Lm(6, tied=way != "swapped").bfloat16()
    model, expected = copy.deepcopy(start), ByHand(start, slowly)
    optimizer, options = slowly(model), {"microbatches": 4, "master_weights": True, **WAYS[way]}
    with swaprt.Pipeline(model, next_token, example=tokens(8, 2), optimizer=optimizer, **options) as pipe:
        assert pipe.plan.swaps == (way == "swapped")
        train(pipe, optimizer, expected, 2)
        pipe.step(tokens(8, 2), 0.0)
        assert {p.grad.dtype for _, p in pipe.named_parameters()} == {torch.float32}
        if way == "moved":
            pipe.reassign({"blocks.0": 1, "blocks.5": 0})
        for _ in range(2):
            train(pipe, optimizer, expected, 2)
        compare(optimizer, expected, start)
        assert pipe.check(tokens(8, 2)) < 0.04
    assert all(p.dtype == p.grad_dtype == start.head.weight.dtype for p in model.parameters() if not is_away(p))
    assert not any("master" in entry for entry in optimizer.state.values())


@on_ranks(2, through=["a checkpoint", "state dicts"])
def test_the_masters_are_saved(job, through):
    def pipeline(model, **options):
        optimizer, options = slowly(model), {"microbatches": 4, "master_weights": True, **options}
        return swaprt.Pipeline(model, next_token, example=tokens(), optimizer=optimizer, **options), optimizer

    expected = ByHand(start := Lm().bfloat16(), slowly)
    with shared_folder(job) as folder:
        pipe, optimizer = pipeline(model := copy.deepcopy(start))
        with pipe:
            train(pipe, optimizer, expected)
            pipe.save(folder / "saved")
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        with torch.device("meta"):
            model = Lm().bfloat16()
        pipe, optimizer = pipeline(model, replicas=2)
        with pipe:
            if through == "a checkpoint":
                pipe.load(folder / "saved")
            else:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            assert_close(optimizer.state_dict(), saved[1], rtol=0, atol=0)
            train(pipe, optimizer, expected)
            compare(optimizer, expected, start)
        pipe, optimizer = pipeline(Lm().bfloat16(), master_weights=False)
        with pipe:
            pipe.load(folder / "saved")
            train(pipe, optimizer, expected)
            assert {entry["exp_avg"].dtype for entry in optimizer.state.values()} == {torch.bfloat16}


@on_ranks(2)
def test_a_weight_that_the_script_changes_is_not_put_back(job):
    model = Lm(1).bfloat16()
    optimizer, expected = slowly(model), ByHand(model)
    with swaprt.Pipeline(model, next_token, example=tokens(), optimizer=optimizer, master_weights=True) as pipe:
        train(pipe, optimizer, expected)
        for _, weight in pipe.named_parameters():
            weight.data.fill_(0.25)
        train(pipe, optimizer, expected)
        assert all((weight == 0.25).all() for _, weight in pipe.named_parameters())
        with pytest.raises(swaprt.SwaprtError, match="pass this SGD to Pipeline"):
            torch.optim.SGD(model.parameters()).step()


@on_ranks(2)
def test_float16_with_a_scaler(job):
    start, scaler = Lm(2).half(), torch.amp.GradScaler("cpu", init_scale=2.0**10)
    model, expected = copy.deepcopy(start), ByHand(start)
    optimizer, options = adamw(model), {"microbatches": 2, "master_weights": True, "scaler": scaler}
    with swaprt.Pipeline(model, next_token, example=tokens(), optimizer=optimizer, **options) as pipe:
        for batch in (tokens(), tokens()):
            pipe.step(batch)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            expected.train(batch, 2)
        compare(optimizer, expected, start)


@on_ranks(1)
def test_the_plan_counts_them(job):
    def resident(master_weights):
        model = Lm().bfloat16()
        options = {"optimizer": adamw(model), "master_weights": master_weights}
        with swaprt.Pipeline(model, next_token, example=tokens(), **options) as pipe:
            return pipe.plan.ranks[0].resident_bytes / sum(map(torch.numel, model.parameters()))

    assert [resident(False), resident(True)] == pytest.approx([2 + 2 + 4, 2 + 4 + 12], rel=0.02)
    with pytest.raises(swaprt.SwaprtError, match="pass Pipeline optimizer="):
        swaprt.Pipeline(Lm(), next_token, example=tokens(), master_weights=True)
