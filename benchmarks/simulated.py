"""A simulation, not a measurement: swaprt's plans for Llama 3 on many GPUs, beside a simple model of FSDP.

python benchmarks/simulated.py

FSDP gets its best case. It takes a rank's share of the batch in one pass, and hides all traffic behind compute. So its
step is the longer of the two. The traffic is two all-gathers and one reduce-scatter of the weights in 16 bits.
"""

import contextlib
from dataclasses import replace

import torch
import transformers
from real_sizes import LLAMA_3, LLAMA_8B, LLAMA_70B

import swaprt
from swaprt import build, job
from swaprt.comm.world import World
from swaprt.driver.hardware import Hardware
from swaprt.errors import PlacementError
from swaprt.model.findings import Findings
from swaprt.plan.pricing import least_seconds
from swaprt.plan.problem import Link, Rank, Rates
from swaprt.plan.search import make_plan

MODELS = {"8B": (LLAMA_8B, (4, 8, 16, 64)), "70B": (LLAMA_70B, (32, 64))}
LINKS = {"NVLink": 300e9, "PCIe": 20e9, "Ethernet": 25e9 / 8}  # bytes a second, for each GPU
RATES, BUDGET, LENGTH, ROWS_A_GPU = Rates(600e12, 2e12, 1e-5, True), 70 << 30, 4096, 4


class Recorded(Exception):
    pass


def record(sizes):
    """The costs and the record of one row, which `Pipeline` makes before it plans."""

    def stop(planner, example, *_):
        raise Recorded(planner.costs, planner.workload(example, 1, (), frozenset(), Findings()).record)

    config = transformers.AutoConfig.for_model(**LLAMA_3 | sizes, max_position_embeddings=LENGTH, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    build.preview = build.Preview(Hardware(RATES, RATES, [1.0], Link(), Link()), BUDGET, [""], print)
    build.plan_with_replicas = stop
    options = {"optimizer": torch.optim.AdamW(model.parameters(), fused=True), "master_weights": True}
    ids = torch.zeros(1, LENGTH, dtype=torch.int64)
    try:
        swaprt.Pipeline(model, lambda model, ids: model(ids, labels=ids).loss, example=ids, **options)
    except Recorded as recorded:
        return recorded.args


def compare(costs, made, gpus, bandwidth):
    link = Link(2e-5, bandwidth)
    costs = replace(costs, all_ranks=[Rank(BUDGET)] * gpus, hardware=replace(costs.hardware, near=link, far=link))
    counts = [count for count in range(1, gpus + 1) if gpus % count == 0]
    problems, best = [costs.problem(made, ROWS_A_GPU * gpus, True, (), count) for count in counts], None
    for problem in reversed(problems):
        if least_seconds(problem) < (best.seconds if best else 1e9):
            with contextlib.suppress(PlacementError):
                plan = make_plan(replace(problem, swap_bandwidth=0.0))
                best = plan if plan.fits and (not best or plan.seconds < best.seconds) else best
    weights, calls = problems[0].weights, problems[0].calls
    compute = ROWS_A_GPU * sum(call.forward + call.backward for call in calls)
    traffic = 3 * sum(weight.size for weight in weights) * (gpus - 1) / gpus / bandwidth
    fsdp = max(compute, traffic) + sum(weight.gradient for weight in weights) * problems[0].update_seconds / gpus
    return f"{best.seconds:.1f} s, {fsdp:.1f} s: {fsdp / best.seconds:.2f}× ({len(best.ranks)} × {best.replicas})"


def main():
    job.pretend(1, World(0, 1, torch.device("cpu")))
    print(f"| Simulated: swaprt, FSDP, and speed (stages × replicas) | {' | '.join(LINKS)} |\n|{' --- |' * 4}")
    for name, (sizes, counts) in MODELS.items():
        costs, made = record(sizes)
        for gpus in counts:
            cells = [compare(costs, made, gpus, bandwidth) for bandwidth in LINKS.values()]
            print(f"| {name} on {gpus} GPUs | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
