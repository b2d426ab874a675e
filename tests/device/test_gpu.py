"""The CUDA path. These tests skip on a machine without a GPU. With one, two ranks share it."""

import json
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from jobs import TESTS
from nets import Lm, Net, mse, next_token, pairs, recurrent, tokens
from ranks import GPU, SWAPRT, on_ranks
from twins import Twins, adamw

import swaprt
from swaprt.comm.groups import Groups
from swaprt.comm.wire import Wire
from swaprt.devices.device import open_device
from swaprt.swap.store import Store

pytestmark = pytest.mark.gpu
DELAY = 200_000_000  # cycles, about 0.1 s


@on_ranks(1, 2, rig="gpu")
def test_a_step_never_waits_for_the_device(job):
    with swaprt.Pipeline(Lm(tied=True), next_token, example=tokens(), microbatches=4, rebalance=False) as pipe:
        pipe.step(tokens())
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = [pipe.step(tokens()) for _ in range(3)]
            norm = pipe.clip_grad_norm_(1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.stack([*losses, norm]).isfinite().all()


@on_ranks(1, rig="gpu")
def test_a_pinned_batch_may_be_refilled_as_soon_as_the_step_returns(job):
    with Twins(Net, mse, pairs()) as twins:
        batch = tuple(tensor.pin_memory() for tensor in pairs())
        twins.train(batch)
        expected = twins.plain_loss(batch)
        torch.cuda._sleep(5 * DELAY)
        loss = twins.pipe.step(batch)
        batch[0].zero_()
        twins.close(loss, expected, "loss")


@on_ranks(1, 2, rig="gpu")
def test_recurrent_layers(job):
    with Twins(recurrent, mse, pairs(), tolerance=1e-2) as twins:  # cuDNN may use TF32
        twins.train(pairs(), pairs())


@on_ranks(1, rig="gpu", length=[2, 128])
def test_swapping_with_a_slow_copy_stream(job, length):
    device = job._world.device
    copying = device.copying

    def slowly(*how):
        with copying(*how):
            torch.cuda._sleep(DELAY // 50)
        return copying(*how)

    budget = "1.6MiB" if length == 2 else "14MiB"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "copying", slowly)
        patch.setattr(Store, "bandwidth", lambda _: 1e12)  # or the plan would recompute instead
        with Twins(lambda: Lm(6), next_token, tokens(8, length), adamw, 1e-3, memory_budget=budget) as twins:
            swapping = twins.pipe.plan.ranks[0].swapping
            assert swapping.paged if length == 2 else swapping.swap
            twins.train(tokens(8, length), tokens(8, length))


@pytest.mark.parametrize("pool_bytes", [0, 1 << 22])
@pytest.mark.parametrize("slow", ["compute", "copies"])
def test_copies_wait_for_their_producers_and_consumers_for_the_copies(tmp_path, pool_bytes, slow):
    device = open_device(torch.device("cuda", 0))
    store = Store(device, tmp_path, window=1 << 30)
    store.reserve(pool_bytes, pool_bytes)

    def delay():
        for stream in [device._copies, device._outgoing] if slow == "copies" else [torch.cuda.current_stream()]:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY)

    for value in range(1, 4):  # each round reuses the memory and the extent of the last
        data = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
        delay()
        ticket = store.put(data.fill_(value))
        del data
        scribble = torch.full((1 << 20,), 99, dtype=torch.uint8, device="cuda")
        store.drain()
        delay()
        scribble.fill_(98)
        del scribble
        assert (store.get(ticket) == value).all()
        del ticket
    store.close()


def test_a_large_host_buffer_is_pinned_and_takes_its_own_size_until_it_is_dropped():
    device, process, size = open_device(torch.device("cuda", 0)), psutil.Process(), 600 << 20
    device.large_host_buffer(1 << 20)
    before, buffer = process.memory_info().rss, device.large_host_buffer(size)
    assert buffer.is_pinned() and process.memory_info().rss - before == pytest.approx(size, rel=0.05)
    del buffer
    assert process.memory_info().rss - before < size // 20


@on_ranks(2, rig="gpu")
def test_a_script_survives_running_out_of_memory(job):
    def loss_fn(model, batch):
        logits = model(batch["ids"])
        return logits.new_ones(1 << (58 if len(logits) > 2 else 0)).sum() * logits.square().mean()

    with Twins(Lm, loss_fn, tokens(4), microbatches=2, tolerance=1e-3) as twins:
        with pytest.raises(torch.OutOfMemoryError):
            twins.pipe.step(tokens(8))
        twins.model.zero_grad()
        twins.train(tokens(4))


@on_ranks(2, rig="gpu")
def test_segments_expand_and_links_take_no_more_than_is_set_aside(job):
    world, held = job._world, torch.empty(1 << 24, device=job.device)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    world.transport.open_usual_links()
    wire = Wire(job.rank, job.world_size, job.device, groups := Groups("a test"))

    def free():
        torch.cuda.synchronize()
        world.exchange("testing", object, None)
        return world.exchange("testing", object, torch.cuda.mem_get_info()[0])[job.rank]

    sharing, before = world.seats.count(world.seats[job.rank]), free()
    wire.open(1 - job.rank)
    for sender in (0, 1):
        (wire.send if job.rank == sender else wire.receive)(held, 1 - job.rank).wait()
    assert 0 < before - (between := free()) <= sharing * world.device.link_bytes
    wire.form_team((0, 1))
    wire.sum(held, (0, 1)).wait()
    assert 0 < between - free() <= sharing * world.device.link_bytes
    groups.close(failed=False)


def test_doctor():
    done = subprocess.run([*SWAPRT, "doctor", "--json"], capture_output=True, text=True, timeout=200)
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["ok"] and "NCCL" in str(report), done.stdout + done.stderr


def test_an_adopted_group_with_a_device_id():
    command = [*SWAPRT, "launch", "--nproc", "2", "--share-gpus", TESTS / "scripts/own_group.py", "--adopt"]
    done = subprocess.run(command, env=GPU, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and done.stdout.count("trained on cuda with 2 ranks") == 2, done.stderr


@pytest.mark.parametrize("share", ["1", ""])
def test_srun_with_one_gpu_for_each_task(share):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = GPU | {"MASTER_PORT": str(free.getsockname()[1]), "SWAPRT_SHARE_GPUS": share, "CUDA_VISIBLE_DEVICES": "0"}
    env |= {"SLURM_STEP_NODELIST": "gpu01", "SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_JOB_ID": "1"}
    command, output = [sys.executable, TESTS / "scripts/own_group.py"], {"stdout": -1, "stderr": -2, "text": True}
    tasks = [subprocess.Popen(command, env=env | {"SLURM_PROCID": r, "SLURM_LOCALID": r}, **output) for r in "01"]
    try:
        for task in tasks:
            said = task.communicate(timeout=120)[0]
            assert ("trained on cuda with 2 ranks" if share else "Ranks 0 and 1 are on the same GPU") in said
            assert task.returncode == (not share)
    finally:
        for task in tasks:
            task.kill()
