"""What does not fit is swapped out, and not a bit changes."""

import contextlib
import errno
import gc
import json
import os
import random
import re
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from links import FAST, linked, swap_speed
from nets import Block, Lm, chain, next_token, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, deterministic

import swaprt
from swaprt.devices.device import Device
from swaprt.errors import PlacementError, SwapError
from swaprt.swap.slots import Proxy, cell_of
from swaprt.swap.store import Store
from swaprt.swap.tiers import PAGE, Extents, choose_folder


class Awkward(Lm):
    """Dropout, tied weights, views that share a storage, a weight used outside its module, and running statistics."""

    def __init__(self):
        super().__init__(6, dropout=0.1, tied=True)
        self.norm = nn.BatchNorm1d(128)

    def forward(self, ids):
        x = self.embed(ids)
        x = self.norm(x.flatten(0, 1)).view_as(x)
        left, right = F.linear(x, self.blocks[0].up.weight).chunk(2, dim=-1)
        return self.head(chain(self, left * right.sigmoid()))


def train(budget, length, between=None, kind=torch.optim.AdamW, steps=3, head=0, **options):
    """Returns the losses and norms, the final state, and the first plan."""
    torch.manual_seed(1)
    model = Awkward()
    optimizer, hooks = kind(model.parameters(), lr=1e-3), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    last = swaprt.init().world_size - 1
    placement = {"": 0, "blocks.[345]": last, "head": head}
    options = {"microbatches": 2, "placement": placement, "memory_budget": budget, "rebalance": False, **options}
    with (
        deterministic(head != last),  # then two stages of rank 0 add to the tied weight's gradient
        swaprt.Pipeline(model, next_token, example=tokens(8, length), optimizer=optimizer, **options) as pipe,
    ):
        optimizer.register_step_pre_hook(lambda *_: hooks.append(None))
        numbers, plan = [], pipe.plan
        for step in range(steps):
            numbers += [pipe.step(tokens(8, length), scale=0.5).item()]
            if between is not None:
                between(pipe, model, step)
            numbers += [pipe.step(tokens(8, length), scale=0.5).item(), pipe.clip_grad_norm_(0.5).item()]
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        numbers.append(pipe.evaluate(tokens(8, length)).item())
        assert len(hooks) == steps
        return numbers, pipe.state_dict(), plan


def same(one, other):
    assert one[0] == other[0]
    assert_close(one[1], other[1], rtol=0, atol=0)


@on_ranks(1, 2, how=["swap", "recompute"])
def test_activations(job, how):
    free = train(None, 128)
    rank = free[2].ranks[0]
    assert not free[2].swaps
    with swap_speed(1e12 if how == "swap" else 1e3):
        tight = train(
            rank.resident_bytes + (rank.peak_bytes - rank.resident_bytes) // 2 // job.world_size + (3 << 20), 128
        )
    assert ("is swapped out" if how == "swap" else "recomputes") in str(tight[2])
    same(tight, free)


@on_ranks(1, rig="cpu strict gpu", how=["swap", "recompute"])
def test_a_lone_ranks_own_calls_follow_the_plan(job, how):
    def saved_and_gradients(budget):
        torch.manual_seed(1)
        model, ids, sizes = Lm(6).to(job.device), tokens(8, 128)["ids"].to(job.device), []
        if budget:
            optimizer = torch.optim.SGD(model.parameters())
            with swap_speed(1e12 if how == "swap" else 1e3):
                plan = swaprt.Pipeline(
                    model, example=ids, optimizer=optimizer, memory_budget=budget, microbatches=1
                ).plan
            assert ("is swapped out" if how == "swap" else "recomputes") in str(plan)
        gc.collect()
        with torch.autograd.graph.saved_tensors_hooks(lambda own: sizes.append(own.nbytes) or own, lambda own: own):
            output = model(ids)
        output.square().mean().backward()
        return sum(sizes), [weight.grad.clone() for weight in model.parameters()]

    whole, expected = saved_and_gradients(None)
    saved, found = saved_and_gradients(whole // 2)
    assert saved < whole // 10
    assert_close(found, expected)


@on_ranks(1, 2, kind=["AdamW", "Adagrad"])
def test_weights_gradients_and_optimizer_state(job, kind):
    def look(pipe, model, step):
        pager = pipe._weights.memory.swapper.pager
        assert pager.used <= pager.capacity and job._world.state.swapped > 0
        gradients = [p.grad for p in model.blocks.parameters() if p.grad is not None]
        assert any(type(g) is Proxy for g in gradients) and all(g.isfinite().all() for g in gradients)

    tight = train("1.6MiB", 2, between=look, kind=getattr(torch.optim, kind))
    assert all(rank.swapping.paged for rank in tight[2].ranks)
    same(tight, train(None, 2, kind=getattr(torch.optim, kind)))


@on_ranks(1)
def test_the_users_parameter_hooks_neither_suspend_paging_nor_see_it(job):
    class Note(swaprt.hooks.ParamOpHook):
        def pre_forward(self, params):
            seen.extend(params)

    def look(pipe, model, step):
        weights = [block.up.weight for block in model.blocks]
        assert any(cell_of(weight).data.out for weight in weights)
        for hooks in ((), (Note(),)):
            with swaprt.hooks.use_param_hooks(*hooks):
                assert all(weight.sum().isfinite() for weight in weights)
        assert list(map(id, seen)) == list(map(id, weights))

    seen = []
    train("1.6MiB", 2, between=look, steps=1)


@on_ranks(2, rig="strict", schedule=["gpipe", "1f1b", "interleaved", "zero-bubble"], head=[0, 1])
def test_every_schedule_with_moves_while_swapped_out(job, schedule, head):
    def move(pipe, model, step):
        pipe.reassign({"blocks.2": 1 - step % 2, "blocks.4": step % 2})

    same(train("2.2MiB", 8, between=move, head=head, schedule=schedule), train(None, 8, head=head, schedule=schedule))


@on_ranks(1)
def test_the_least_budget_is_named_and_works(job):
    with pytest.raises(PlacementError, match="all that can be swapped out") as refusal:
        train("100KiB", 8)
    least = int(re.search(r"memory_budget to (\d+) bytes", str(refusal.value))[1])
    same(train(least, 8, steps=1), train(None, 8, steps=1))
    with pytest.raises(PlacementError):
        train(least - 1, 8)


class OwnSgd(torch.optim.SGD):
    pass


@on_ranks(1)
def test_an_unknown_optimizer_stays_resident_and_the_plan_says_so(job):
    free = train(None, 128, kind=OwnSgd, steps=1)
    with swap_speed(1e12):
        tight = train(free[2].ranks[0].peak_bytes // 2, 128, kind=OwnSgd, steps=1)
    assert "OwnSgd is not known to treat each parameter alone" in str(tight[2]) and not tight[2].ranks[0].swapping.paged
    same(tight, free)


@on_ranks(1, 2)
def test_growing_shapes_get_a_new_plan(job):
    with Twins(lambda: Lm(6), next_token, tokens(), adamw, memory_budget="12MiB", microbatches=2) as twins:
        twins.train(tokens())
        assert not twins.pipe.plan.swaps and twins.pipe._weights.memory.swapper is None
        assert not any(rank.recompute for rank in twins.pipe.plan.ranks)
        twins.train(tokens(8, 192), tokens())
        plan = twins.pipe.plan
        recomputes = job.world_size > 1 and any(rank.recompute for rank in plan.ranks)  # one rank has to swap
        assert plan.fits and (plan.swaps or recomputes)


@on_ranks(2, rig="cpu gpu", speed=[1e9, 1e8, 1e12])
def test_a_plan_that_has_been_outgrown_leaves_room_for_more(job, speed):
    with (
        linked(job, FAST),
        swap_speed(speed),
        Twins(lambda: Lm(6), next_token, tokens(8, 64), adamw, memory_budget="5MiB", microbatches=2) as twins,
    ):
        plans = set()
        for length in range(68, 96, 4):
            twins.train(tokens(8, length))
            plans.add(twins.pipe._driver.blueprint.elements)
            assert twins.pipe.plan.swaps and twins.pipe.plan.fits
            assert twins.pipe._driver.blueprint.headroom.elements > 1
        assert len(plans) <= 3
        twins.pipe.reassign({})
        assert twins.pipe._driver.blueprint.headroom.elements == 1


@on_ranks(1)
def test_a_run_that_departs_from_its_profile_evicts_on_demand(job):
    class Growing(Block):
        def forward(self, x):
            for _ in range(rounds):
                x = x.sin()
            return super().forward(x)

    def build():
        model = Lm()
        model.blocks = nn.ModuleList(Growing(128) for _ in range(8))
        return model

    rounds = 0
    with swap_speed(1e12), Twins(build, next_token, tokens(8, 64), microbatches=1, memory_budget="16MiB") as twins:
        rounds, usage = 4, twins.pipe._weights.memory.swapper.usage
        twins.train(tokens(8, 64))
        assert usage.peak < usage.allowed + (5 << 20)  # a layer's worth and what is on its way out, of the 8 MiB added


@on_ranks(1)
def test_a_full_disk_loses_nothing(job):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, memory_budget="1.6MiB") as twins:
        twins.train(tokens(8, 2))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SwapError, match=r"No space left.*swap_dir"):
            patch.setattr(os, "pwritev", full)
            twins.pipe.step(tokens(8, 2))
        with contextlib.suppress(SwapError):
            twins.pipe._weights.memory.swapper.store.drain()
        twins.model.zero_grad()
        twins.backward(tokens(8, 2))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SwapError):
            patch.setattr(os, "pwritev", full)
            twins.optimizers[0].step()  # it still updates every weight
        twins.plain_optimizers[0].step()
        for model in (twins.model, twins.plain):
            model.zero_grad()
        twins.train(tokens(8, 2))
        twins.check_state_dict()


@on_ranks(slow=[1])
def test_files_are_private_and_use_is_flat(job):
    def loss_fn(model, batch):
        model(batch["ids"])  # a forward that has no backward
        return next_token(model, batch)

    def swap_files():
        links = {path: os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.is_symlink()}
        return [path.stat() for path, target in links.items() if target.startswith(folder)]

    model, use = Lm(2), []
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder, swap_speed(1e12):
        options = {"microbatches": 1, "memory_budget": "1.6MiB", "swap_dir": folder}
        with swaprt.Pipeline(model, loss_fn, example=tokens(4, 4), optimizer=optimizer, **options) as pipe:
            for step in range(500):
                if step == 5:
                    pipe.trace(Path(folder, "trace"), steps=1)
                pipe.step(tokens(4, 4))
                optimizer.step()
                optimizer.zero_grad()
                if step in (50, 499):
                    (file,) = swap_files()
                    use.append((file.st_size, psutil.Process().memory_info().rss))
            assert (file.st_nlink, file.st_mode & 0o077) == (0, 0)  # with no name, it cannot outlive the process
            events = json.loads(Path(folder, "trace").read_text())["traceEvents"]
            assert {e["name"] for e in events if e.get("cat") == "swap"} == {"swap out", "swap in"}
        assert not swap_files() and os.listdir(folder) == ["trace"]
    assert use[1][0] <= 1.2 * use[0][0] and use[1][1] < use[0][1] + (8 << 20)


@on_ranks(1)
def test_writes_in_place_are_still_caught(job):
    def loss_fn(model, batch):
        logits = model(batch["ids"]).exp()
        return (logits.add_(1) if broken else logits).mean()

    broken, options = [], {"microbatches": 1, "memory_budget": "9MiB"}
    with swap_speed(1e12), swaprt.Pipeline(Lm(), loss_fn, example=tokens(8, 64), **options) as pipe:
        assert pipe.plan.swaps
        broken.append(True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pipe.step(tokens(8, 64))


@on_ranks(1)
def test_unscaling_fetches_one_gradient_at_a_time(job):
    scaler = torch.amp.GradScaler("cpu", 4.0)
    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, memory_budget="1.6MiB", scaler=scaler) as twins:
        pager, batch, used = twins.pipe._weights.memory.swapper.pager, tokens(8, 2), []
        twins.pipe.step(batch)
        twins.plain_loss(batch, 1.0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pager, "_look_ahead", lambda: used.append(pager.used))
            scaler.unscale_(twins.optimizers[0])
        assert 0 < max(used) <= pager.capacity
        twins.update()


def test_the_pool_grows_as_far_as_it_is_allowed(tmp_path):
    def pooled(mebibytes):
        return store.put(torch.full([mebibytes << 20], mebibytes, dtype=torch.uint8))

    store = Store(Device(torch.device("cpu")), tmp_path, window=0)
    store.reserve(5 << 20, allowed=31 << 20)
    assert store.pool.size == 5 << 20
    tickets = [pooled(mebibytes) for mebibytes in (4, 7, 20, 1, 19)]
    assert [ticket.pooled for ticket in tickets] == [True, True, False, True, True] and store.pool.size == 31 << 20
    store.drain()
    assert [store.get(ticket).unique().tolist() for ticket in tickets] == [[4], [7], [20], [1], [19]]
    store.close()


def test_swap_folders(tmp_path):
    (tmp_path / "file").touch()
    for unusable in (tmp_path / "file" / "below", "/proc/swap"):
        with pytest.raises(SwapError, match="Cannot swap to"):
            choose_folder(unusable)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pytest.warns(UserWarning, match="is in memory"):
        choose_folder(folder)


def test_extents_never_overlap_and_merge_again():
    rng, extents, held = random.Random(0), Extents(64 * PAGE), {}
    for _ in range(2000):
        if held and rng.random() < 0.5:
            extents.give(*held.popitem() if rng.random() < 0.5 else (start := rng.choice(list(held)), held.pop(start)))
        elif (start := extents.take(size := rng.randint(1, 9 * PAGE))) is not None:
            assert all(start + size <= other or other + length <= start for other, length in held.items())
            held[start] = size
    for entry in held.items():
        extents.give(*entry)
    assert extents.take(64 * PAGE) == 0


def test_the_pool_fills_before_the_disk(tmp_path):
    store = Store(Device(torch.device("cpu")), tmp_path, window=0)
    store.reserve(2 * PAGE, 2 * PAGE)
    data = [torch.randint(0, 256, (PAGE,), dtype=torch.uint8) for _ in range(4)]
    tickets = [store.put(part) for part in data]
    store.drain()
    assert [(ticket.pooled, ticket.source) for ticket in tickets] == [(True, None)] * 2 + [(False, None)] * 2
    assert_close([store.get(ticket) for ticket in tickets], data)
    tickets.clear()
    assert store.collect() == 0
    store.close()


@on_ranks(1, 2, rig="cpu gpu")
def test_own_calls_and_a_penalty_on_a_whole_model_whose_weights_are_swapped(job):
    def script(model):
        for batch in batches:
            next_token(model, {key: value.to(job.device) for key, value in batch.items()}).backward()
        sum(weight.square().sum() for weight in model.parameters()).backward()
        return [weight.grad.clone() for weight in model.parameters()]

    batches = [tokens(2, 2) for _ in range(2)]
    options = {"replicas": job.world_size, "memory_budget": "5MiB"}
    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, **options) as twins:
        assert twins.pipe.plan.ranks[0].swapping.paged
        twins.both(script)
        twins.train(tokens(8, 2))
        twins.both(script)
