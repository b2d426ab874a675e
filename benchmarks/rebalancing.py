"""The price of moving a layer, of the idle control plane, and how soon a job heals, on two CPU ranks.

python benchmarks/rebalancing.py
"""

import statistics
import subprocess
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from common import (
    WORKLOADS,
    Workload,
    launch,
    print_table,
    quiet_pipeline,
    swaprt_contender,
    take_turns,
    time_step,
    with_update,
)

import swaprt

SMALL = Workload(128, 64, 256, 8, 8)


def migration(job):
    workload = WORKLOADS["distilgpt2"]
    model, batch = workload.model(), tuple(tensor[:2] for tensor in workload.data())
    optimizer, placement = torch.optim.AdamW(model.parameters()), {"": 0, "transformer.h.[345]": 1}
    with quiet_pipeline(model, workload.loss, example=batch, optimizer=optimizer, placement=placement) as pipe:
        with_update(lambda: pipe.step(batch), optimizer)()
        size, pauses, raws = pipe.reassign({"transformer.h.2": 1}).bytes, [], []
        payload = torch.ones(size, dtype=torch.uint8)
        for turn in range(10):
            pauses.append(time_step(lambda turn=turn: pipe.reassign({"transformer.h.2": turn % 2})))
            raws.append(
                time_step(lambda: dist.send(payload, 1) if job.is_main else dist.recv(torch.empty_like(payload), 0))
            )
    pause, raw = statistics.median(pauses), statistics.median(raws)
    return [
        f"moving a GPT-2 block with its Adam state ({size / 2**20:.0f} MiB)",
        f"{pause * 1e3:.0f} ms; a raw send takes {raw * 1e3:.0f} ms",
    ]


def control_seconds():
    """CPU time of the launcher, which hosts the coordinator, and of this worker's agent and ZeroMQ threads."""

    own, agent = psutil.Process(), next(t for t in threading.enumerate() if t.name == "swaprt-agent")
    names = {t.id: psutil.Process(t.id).name() for t in own.threads()}
    threads = [t for t in own.threads() if t.id == agent.native_id or names[t.id].startswith("ZMQ")]
    return sum(t.user_time + t.system_time for t in threads) + sum(own.parent().cpu_times()[:2]) / 2


def steady(job):
    pipe, step = swaprt_contender(SMALL)
    moves, before, start = 0, control_seconds(), time.perf_counter()
    for _ in range(500):
        placement = pipe.placement
        step()
        moves += pipe.placement != placement
    share = (control_seconds() - before) / (time.perf_counter() - start)
    pipe.close()
    command = [sys.executable, "-m", "swaprt_launcher", "status", "--job", job.name]
    status = [
        time_step(lambda: job.is_main and subprocess.run(command, capture_output=True, check=True)) for _ in range(5)
    ]
    return [
        ["moves of a balanced job in 500 steps", moves],
        ["control plane meanwhile, as a share of each rank's core", f"{share:.2%}"],
        ["`swaprt status`, from start to exit", f"{statistics.median(status):.2f} s"],
    ]


def healing(job, trouble):
    """The speed of the cut that the job has after 20 steps, against the best of those around it."""
    state = {"slowdown": 1, "began": 0.0}

    def start(*_):
        state["began"] = time.perf_counter()

    def dawdle(*_):
        time.sleep((state["slowdown"] - 1) * (time.perf_counter() - state["began"]))

    def build(**options):
        model, batch = SMALL.model(), SMALL.data()
        for layer in model if trouble == "slow" else ():
            swaprt.hooks.on_phases(
                layer, forward_begin=start, forward_end=dawdle, backward_begin=start, backward_end=dawdle
            )
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        pipe = quiet_pipeline(
            model, SMALL.loss, example=batch, optimizer=optimizer, microbatches=8, schedule="1f1b", **options
        )
        return model, pipe, with_update(lambda: pipe.step(batch), optimizer)

    rivals = {cut: build(placement={str(i): int(i >= cut) for i in range(10)}, rebalance=False) for cut in range(4, 10)}
    model, pipe, step = build()
    for _ in range(10):
        step()
    state["slowdown"] = 1 + 2 * job.rank
    for frozen in [model, *(rival[0] for rival in rivals.values())] if trouble == "frozen" else ():
        frozen[:5].requires_grad_(False)
    placements = [pipe.placement]
    for _ in range(20):
        step()
        placements.append(pipe.placement)
    moved = next((index for index, placement in enumerate(placements) if placement != placements[0]), "no")
    cut = list(placements[-1].values()).count(0)
    times = take_turns({cut: rival[2] for cut, rival in rivals.items()}, 21, warm_up=1)
    speeds = {cut: 1 / statistics.median(values) for cut, values in times.items()}
    for _, other, _ in [(model, pipe, step), *rivals.values()]:
        other.close()
    label = "one rank three times slower" if trouble == "slow" else "half the layers frozen"
    best = max(speeds.values())
    return [
        label,
        f"moved after {moved} steps; {speeds[cut] / best:.0%} of the best cut's speed, up from {speeds[5] / best:.0%}",
    ]


def main():
    job = launch(2, CUDA_VISIBLE_DEVICES="")
    print_table(["case", "measured"], [migration(job), healing(job, "slow"), healing(job, "frozen"), *steady(job)])


if __name__ == "__main__":
    main()
