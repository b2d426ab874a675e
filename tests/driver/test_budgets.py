"""What a budget counts, and what happens when memory runs out all the same."""

import gc
import time
import warnings
import weakref

import psutil
import pytest
import torch
import torch.nn.functional as F
from allocations import most_allocated
from nets import Block, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from twins import Twins

import swaprt
from swaprt.devices import host
from swaprt.devices.device import Device
from swaprt.errors import PlacementError
from swaprt.profiler.optimizers import study
from swaprt.runtime import runner

GIB = 1 << 30


class WideMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, moments=1):
        super().__init__(params, {"lr": lr, "moments": moments})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["moments"] = torch.zeros(group["moments"], *weight.shape, dtype=torch.float32)


def test_optimizer_state_is_counted_in_its_own_dtype_for_each_group():
    half, single = (nn.Parameter(torch.zeros(1000, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32))

    def state_bytes(optimizer):
        traits = study(optimizer, Device(torch.device("cpu")), for_gpu=False)
        return [traits.state_bytes(n, p) for n, group in enumerate(optimizer.param_groups) for p in group["params"]]

    assert state_bytes(WideMomentum([{"params": [half], "moments": 3}, {"params": [single]}])) == [12000, 4000]
    assert state_bytes(torch.optim.AdamW([half, single])) == [4000, 8000]


class Looked(nn.Module):
    def __init__(self, look):
        super().__init__()
        self.embed, self.head, self.look = nn.Embedding(40_000, 64), nn.Linear(64, 1), look

    def forward(self, ids):
        return self.head(self.look(self.embed, ids))


LOOKUPS = {
    "float32": (torch.float32, lambda embed, ids: embed(ids)),
    "bfloat16": (torch.bfloat16, lambda embed, ids: embed(ids)),
    "indexed": (torch.float32, lambda embed, ids: embed.weight[ids]),
    "by_frequency": (torch.float32, lambda embed, ids: F.embedding(ids, embed.weight, scale_grad_by_freq=True)),
}


@on_ranks(slow=[1], rig="cpu", name=list(LOOKUPS))
def test_a_large_embeddings_temporary_gradient_is_counted(job, name):
    dtype, look = LOOKUPS[name]
    model, ids = Looked(look).to(dtype), torch.randint(40_000, (4, 8))
    with swaprt.Pipeline(model, lambda model, ids: model(ids).mean(), example=ids, microbatches=2) as pipe:
        measured = model.embed.weight.nbytes + most_allocated(lambda: pipe.step(ids))
        assert pipe.plan.ranks[0].peak_bytes == pytest.approx(measured, rel=0.02)


@on_ranks(2, rig="cpu")
def test_rank_0_keeps_room_for_a_recording_on_real_tensors(job):
    def peaks(branches):
        def glue(net, x):
            return net.wide(chain(net, -x if branches and x.sum() > 1e9 else x))

        net = Net(glue, wide=lambda: nn.Sequential(nn.Linear(8, 200_000), nn.Linear(200_000, 8)))
        with swaprt.Pipeline(net, mse, example=pairs(2), placement={"": 1, "first": 0}) as pipe:
            return pipe.plan.ranks[0].peak_bytes

    assert peaks(branches=False) < 100_000 and peaks(branches=True) > 200_000 * 8 * 4


@pytest.mark.parametrize(
    ("membership", "limit_file", "usage"),
    [
        ("0::/slurm/job/task", "slurm/job/memory.max", "anon {0}\nshmem {0}\nfile 999"),
        ("0::/docker/unmounted", "memory.max", "anon {0}\nshmem {0}"),
        ("4:memory:/job\n2:cpu:/", "memory/job/memory.limit_in_bytes", "total_rss {0}\ntotal_shmem {0}"),
    ],
)
def test_a_cgroups_limit(tmp_path, monkeypatch, membership, limit_file, usage):
    (tmp_path / "own").write_text(membership)
    (tmp_path / "slurm/job/task").mkdir(parents=True)
    (tmp_path / "slurm/job/task/memory.max").write_text("max\n")
    (tmp_path / limit_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / limit_file).write_text(f"{GIB // 4}\n")
    (tmp_path / limit_file).with_name("memory.stat").write_text(usage.format(GIB // 16))
    monkeypatch.setattr(host, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "GROUP_ROOT", tmp_path)
    assert host.free_bytes() == GIB // 8


@on_ranks(slow=[3], rig="late")
def test_links_are_open_before_the_weights_come_and_spare_ones_are_set_aside(job):
    world, open_then = job._world, []
    with pytest.MonkeyPatch.context() as patch:
        move = "swaprt.weights.store.Weights.install"
        real = swaprt.weights.store.Weights.install
        patch.setattr(move, lambda *args: open_then.append(set(world.transport.wire._lanes)) or real(*args))
        with swaprt.Pipeline(Lm(tied=True), next_token, example=tokens(), schedule="1f1b") as pipe:
            pipe.step(tokens())
            budget = pipe.plan.ranks[0].budget
    assert open_then[0] == set(world.transport.wire._lanes) and (0, 1, 2) in open_then[0]
    assert budget == world.device.free_bytes() // 3 - 2 * world.device.link_bytes


@on_ranks(2, rig="cpu")
def test_a_rank_gives_back_the_weights_that_it_does_not_hold(job):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(128)))  # glibc would keep blocks of this size
    before = psutil.Process().memory_info().rss
    with swaprt.Pipeline(model, example=torch.ones(1, 512), placement={"": 1, "0": 0}):
        assert job.rank == 1 or psutil.Process().memory_info().rss < before - (80 << 20)


@on_ranks(2, rig="cpu")
def test_copies_that_crowd_the_host_point_to_weights(job):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(host, "free_bytes", lambda: 1 << 20)
        swaprt.Pipeline(Lm(), next_token, example=tokens(), memory_budget="1GiB").close()
    assert ["pass Pipeline weights=" in str(warning.message) for warning in caught] == [True] * job.is_main


@on_ranks(2, rig="cpu strict", phase=["forward", "backward", "receive", "send"])
def test_every_rank_can_catch_running_out_of_memory_and_go_on(job, phase):
    def allocate(*_):
        if armed and job.rank == 1:
            armed.pop()
            torch.empty(1 << 60, dtype=torch.uint8)

    class Hungry(Block):
        def forward(self, x):
            seen.append(weakref.ref(x.untyped_storage()))
            if armed and job.rank == 0:
                time.sleep(0.4)  # longer than a rank waits after any other error
            x = super().forward(x)
            if phase == "forward" and len(seen) > 2:
                allocate()
            if phase == "backward" and x.requires_grad:
                x.register_hook(allocate)
            return x

    armed, seen, transport = [], [], job._world.transport
    options = {"placement": {"": 0, "blocks.1": 1, "last": 1}, "schedule": "gpipe"}
    with Twins(lambda: Net(block=Hungry, count=2), mse, pairs(), **options) as twins:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "DRAIN_SECONDS", 0.1)
            patch.setattr("swaprt.resilience.repeating.ATTEMPTS", 1)
            for name in {"receive": ["post"], "send": ["send"]}.get(phase, []):
                patch.setattr(transport, name, lambda *args, real=getattr(transport, name): allocate() or real(*args))  # noqa: B008
            armed, seen = [True], []
            gc.disable()
            try:
                with pytest.raises(
                    torch.OutOfMemoryError if job.rank == 0 else RuntimeError, match="allocate"
                ) as caught:
                    twins.pipe.step(pairs())
                assert caught.value and (job.rank == 0 or not any(storage() for storage in seen))
            finally:
                gc.enable()
        armed = []
        twins.model.zero_grad()
        twins.train(pairs(4))


@on_ranks(2, rig="strict")
def test_running_out_of_memory_between_a_forward_pass_and_its_send(job):
    def send(*args):
        if armed:
            raise torch.OutOfMemoryError(armed.pop())
        real(*args)

    real = job._world.transport.send
    with Twins(Net, mse, pairs(), placement={"": 0, "last": 1}) as twins:
        armed = ["no room"] * job.is_main
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job._world.transport, "send", send)
            twins.train(pairs())
        assert not armed


@on_ranks(2, rig="cpu")
def test_a_batch_that_the_planner_refuses_counts_as_out_of_memory(job):
    with Twins(Lm, next_token, tokens(), memory_budget="8MiB", swap_dir=False) as twins:
        with pytest.raises(torch.OutOfMemoryError, match=r" out of memory\.") as caught:
            twins.pipe.step(tokens(8, 2048))
        assert isinstance(caught.value, PlacementError)
        twins.train(tokens())
