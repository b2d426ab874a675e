"""What swaprt itself costs: replay, a one-rank pipeline, the batch check, planning and profiling.

python benchmarks/overheads.py
"""

import random
import statistics
import time

import torch
from common import WORKLOADS, launch, plain_contender, print_table, quiet_pipeline, swaprt_contender, take_turns
from torch import nn

import swaprt
from swaprt.plan.problem import Link, Problem, Rank, VisitCost
from swaprt.plan.search import make_plan
from swaprt.runtime.microbatches import Digests
from swaprt.split.replay import Run
from swaprt.split.tape import Handover


def timed(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def replay_seconds(layers=200):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))), torch.zeros(2, 8)
    with quiet_pipeline(model, example=x) as pipe:
        (program,) = pipe._driver.deployment.programs.values()
        first = Run(program.route, Handover())
        first(lambda: model(x), last=False)
        return timed(lambda: Run(program.route, Handover(list(first.tape)))(lambda: model(x), last=True), 200) / layers


def large_problem(schedule, layers=1000, spread=1.0):
    rng = random.Random(0)
    times = [1e-3 * (1 + spread * rng.random()) for _ in range(layers)]
    calls = [VisitCost(str(i), t, 2 * t, t, saved=1, held=1, incoming=1 << 20) for i, t in enumerate(times)]
    return Problem(calls, [Rank(1 << 40)] * 64, 128, schedule=schedule, near=Link(1e-5, 1e11))


def profile_seconds():
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    return timed(lambda: swaprt.profile(model, input_ids=torch.zeros(1, 2048, dtype=torch.long)))


def main():
    job, uniform = launch(1, CUDA_VISIBLE_DEVICES=""), WORKLOADS["uniform"]
    _, step = swaprt_contender(uniform)
    times = take_turns({"swaprt": step, "plain": plain_contender(uniform)}, 30)
    ratio = statistics.median(a / b for a, b in zip(times["swaprt"], times["plain"], strict=True))
    digest, batch = Digests(job._world.device), uniform.data()
    rows = [
        ["replay of one skipped layer", f"{replay_seconds() * 1e6:.1f} µs"],
        ["one-rank Pipeline over a plain loop, uniform", f"{ratio - 1:+.1%}"],
        ["checksum of uniform's batch", f"{timed(lambda: digest(batch), 200) * 1e6:.0f} µs"],
        ["planning 1,000 layers on 64 ranks", f"{timed(lambda: make_plan(large_problem('auto'))):.1f} s"],
        ["profiling a 7B Llama on the meta device", f"{profile_seconds():.1f} s"],
    ]
    print_table(["cost", "measured"], rows)
    plans = {name: make_plan(large_problem(name, 1024, 0)) for name in ("gpipe", "1f1b", "interleaved", "zero-bubble")}
    rows = [[name, f"{plan.step_seconds:.2f} s", f"{plan.bubble:.0%}"] for name, plan in plans.items()]
    print_table(["64 ranks, simulated", "step", "bubble"], rows)


if __name__ == "__main__":
    main()
