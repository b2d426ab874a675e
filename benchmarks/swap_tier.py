"""Swapping on two CPU ranks, and how well the plan predicts it when the swap tier is slow.

python benchmarks/swap_tier.py [ROW ...]

The slow tier sleeps, so that the copies of a step under the fast tier's plan would take as long as its compute.
"""

import gc
import statistics
import sys
import time
from unittest import mock

import torch
import torch.nn.functional as F
from alternatives import allocated, peak_of
from common import launch, print_table, quiet_pipeline, speed, summary, take_turns, time_step, with_update
from torch import nn

from swaprt.swap.tiers import Disk

MIB = 1 << 20
# What outgrows the budget: the width, and the rows. A block with BatchNorm writes to buffers, so it is not recomputed.
STACKS = {"activations": (256, 8192), "activations with BatchNorm": (256, 8192), "weights": (1024, 512)}


def stack(name, **options):
    (width, rows), _ = STACKS[name], torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(16)]
    for block in blocks if "BatchNorm" in name else ():
        block.append(nn.BatchNorm1d(width))
    model, batch = nn.Sequential(*blocks), (torch.randn(rows, width), torch.randn(rows, width))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    options |= {"example": batch, "optimizer": optimizer, "microbatches": 4, "rebalance": False}
    pipe = quiet_pipeline(model, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), **options)
    return pipe, with_update(lambda: pipe.step(batch), optimizer), optimizer, batch


def a_quarter(name, plan):
    rank = max(plan.ranks, key=lambda rank: rank.peak_bytes)
    kept = rank.resident_bytes * (name != "weights")
    return kept + (rank.peak_bytes - kept) // 4


def watching(observe):
    """The disk tier calls `observe` with the bytes of each copy, and the seconds that it took."""

    def transfer(disk, data, offset, write, original=Disk.transfer):
        start = time.perf_counter()
        original(disk, data, offset, write)
        observe(data.numel(), time.perf_counter() - start)

    return mock.patch.object(Disk, "transfer", transfer)


def on_a_slow_tier(job, name, budget, rate):
    gc.collect()
    before = allocated(job.device)
    with watching(lambda size, seconds: time.sleep(max(0.0, size / rate - seconds))):
        pipe, step, optimizer, batch = stack(name, memory_budget=budget)
        plan, times = pipe.plan, []
        for _ in range(6):
            times.append(time_step(lambda: pipe.step(batch)))
            optimizer.step()
            optimizer.zero_grad()
        peaks = job._world.exchange("sharing peaks", int, peak_of(step, job.device) - before)
        pipe.close()
    seconds, planned = statistics.median(times[1:]), max(rank.peak_bytes for rank in plan.ranks)
    job.print(plan, end="\n\n")
    return [
        f"{rate / 1e6:.0f} MB/s" if rate else "nothing is swapped",
        f"{seconds:.2f} s, {plan.step_seconds / seconds - 1:+.0%}",
        f"{max(peaks) / MIB:.0f} MiB, {planned / max(peaks) - 1:+.1%}",
    ]


def compare(job, name):
    free, free_step, *_ = stack(name)
    budget, sizes = a_quarter(name, free.plan), []
    tight, tight_step, *_ = stack(name, memory_budget=budget)
    times = take_turns({"free": free_step, "tight": tight_step}, 9)
    with watching(lambda size, _: sizes.append(size)):
        tight_step()
    job.print(free.plan, tight.plan, sep="\n\n", end="\n\n")
    free.close(), tight.close()
    rate = max(job._world.exchange("sharing bytes", int, sum(sizes))) / statistics.median(times["free"])
    row = [name, f"{budget / MIB:.0f} MiB", summary(times["free"]), speed(times["tight"], times["free"])]
    return row + on_a_slow_tier(job, name, budget, rate)


if __name__ == "__main__":
    job = launch(2, *sys.argv[1:], CUDA_VISIBLE_DEVICES="", KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")
    header = ["cut to a quarter", "budget", "step with none", "time", "slow tier", "its step", "its peak"]
    print_table(header, [compare(job, name) for name in sys.argv[1:] or STACKS])
