"""How the CPU time of swaprt's own work grows with ten times the layers, and what the checks on every run cost.

python benchmarks/scaling.py
"""

import tempfile
import time

import torch
from common import WORKLOADS, launch, print_table, quiet_pipeline, swaprt_contender
from torch import nn

from swaprt.runtime import watch


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


MODELS = {
    "Linear layers": lambda count: nn.Sequential(*(nn.Linear(8, 8) for _ in range(count))),
    "tensors in 4 layers": lambda count: nn.Sequential(
        *(nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 4))) for _ in range(4))
    ),
    "layers with state": lambda count: nn.Sequential(*(Counting(8, 8) for _ in range(count))),
}


def cpu_seconds(job, work, repeats=3):
    """Of all ranks together."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(sum(job._world.exchange("adding up times", float, time.process_time() - start)))
    return min(times)


def costs(job, build, count, folder):
    batch, made = torch.randn(8, 8), []

    def construct():
        model = build(count)
        optimizer = torch.optim.AdamW(model.parameters())
        pipe = quiet_pipeline(
            model, lambda m, x: m(x).square().mean(), example=batch, optimizer=optimizer, microbatches=4
        )
        made.append((pipe, optimizer))

    found = {"Pipeline()": cpu_seconds(job, construct, 1)}
    pipe, optimizer = made[0]
    with pipe:
        pipe.step(batch)
        optimizer.step()
        found["step"] = cpu_seconds(job, lambda: pipe.step(batch), 9)
        found["save"] = cpu_seconds(job, lambda: pipe.save(folder))
        found["load"] = cpu_seconds(job, lambda: pipe.load(folder))
    return found


def share_of_checks(job, steps=20):
    """The time inside the checks, on the rank that spends most there, over the time of a step."""
    spent = [0.0]

    def timed(function):
        def call(*args):
            start = time.perf_counter()
            try:
                return function(*args)
            finally:
                spent[0] += time.perf_counter() - start

        return call

    class Timed:
        def __init__(self, manager):
            self.enter, self.exit = timed(manager.__enter__), timed(manager.__exit__)

        def __enter__(self):
            return self.enter()

        def __exit__(self, *failure):
            return self.exit(*failure)

    def timed_manager(make):
        return lambda *args: Timed(make(*args))

    for name in ("during_call", "stage", "backward"):
        setattr(watch.Watch, name, timed_manager(getattr(watch.Watch, name)))
    for name in ("undoable", "end_call"):
        setattr(watch.Watch, name, timed(getattr(watch.Watch, name)))
    _, step = swaprt_contender(WORKLOADS["uniform"])
    step()
    spent[0], start = 0.0, time.perf_counter()
    for _ in range(steps):
        step()
    return max(job._world.exchange("comparing times", float, spent[0] / (time.perf_counter() - start)))


def main():
    job, rows = launch(2, CUDA_VISIBLE_DEVICES=""), []
    with tempfile.TemporaryDirectory() as own:
        folder = job._world.exchange("sharing a folder", str, own)[0]
        costs(job, MODELS["Linear layers"], 8, folder)  # imports, and measuring the machine
        for name, build in MODELS.items():
            few, many = (costs(job, build, count, folder) for count in (100, 1000))
            rows.append([name, *(f"{many[call] * 1e3:,.0f} ms, {many[call] / few[call]:.1f}×" for call in few)])
        job.any(False)
    share = share_of_checks(job)
    if job.is_main:
        print_table(["1,000 against 100", *few], rows)
        print(f"The checks take {share:.2%} of a step of uniform.")


if __name__ == "__main__":
    main()
