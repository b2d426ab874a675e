"""A simulation, not a measurement: swaprt's plans for Llama 3 on several GPUs, beside a simple model of FSDP.

python benchmarks/simulated.py [--only "24 GB"]

FSDP checkpoints every block, has a chunked loss, and takes as many rows in a pass as fit. A pass takes the longer of
its compute and its traffic, which is two all-gathers of the weights and a reduce-scatter of the gradients, in 16 bits.
"""

import argparse
import contextlib
from dataclasses import dataclass, replace

import torch
import transformers
from common import with_adapters
from real_sizes import LLAMA_3, LLAMA_8B, LLAMA_70B

import swaprt
from swaprt import build, job
from swaprt.comm.world import World
from swaprt.driver.hardware import Hardware
from swaprt.errors import PlacementError
from swaprt.plan.mesh import Mesh
from swaprt.plan.pricing import least_seconds
from swaprt.plan.problem import Link, Rank, Rates
from swaprt.plan.search import make_plan
from swaprt.state.findings import Findings

LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
ROWS_A_GPU = 8


@dataclass
class Card:
    rates: Rates
    budget: int
    length: int
    links: dict  # bytes a second, for each GPU
    jobs: dict  # the model's sizes, whether it is LoRA, and counts of GPUs


CARDS = {
    "24 GB": Card(
        Rates(150e12, 1e12, 1e-5, True),
        21 << 30,
        2048,
        {"3 GB/s": 3e9, "10 GB/s": 10e9},
        {"8B, LoRA": (LLAMA_8B, True, (2, 4)), "3B": (LLAMA_3B, False, (4, 8)), "8B": (LLAMA_8B, False, (8,))},
    ),
    "80 GB": Card(
        Rates(600e12, 2e12, 1e-5, True),
        70 << 30,
        4096,
        {"25 Gbit/s": 25e9 / 8, "20 GB/s": 20e9, "300 GB/s": 300e9},
        {"8B": (LLAMA_8B, False, (8,)), "70B": (LLAMA_70B, False, (32,))},
    ),
}


class Recorded(Exception):
    pass


def record(card, sizes, lora):
    """The costs and the record of one row, which `Pipeline` makes before it plans."""

    def stop(planner, example, *_):
        raise Recorded(planner.costs, planner.workload(example, 1, Mesh(1), (), frozenset(), Findings()).record)

    config = transformers.AutoConfig.for_model(**LLAMA_3 | sizes, max_position_embeddings=card.length, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    if lora:
        model = with_adapters(model)
    build.preview = build.Preview(Hardware(card.rates, card.rates, [1.0], Link(), Link()), card.budget, [""], print)
    build.plan_with_replicas = stop
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids, options = torch.zeros(1, card.length, dtype=torch.int64), {"optimizer": optimizer, "master_weights": True}
    try:
        swaprt.Pipeline(model, lambda model, ids: model(ids, labels=ids).loss, example=ids, **options)
    except Recorded as recorded:
        return recorded.args


def fsdp_seconds(problem, budget, gpus, bandwidth):
    """None if even one row does not fit."""
    weights, calls = problem.weights, problem.calls
    gathered = 2 * max(sum(weights[index].size for index in own) for own in problem.uses.values())
    room = budget - sum(weight.resident for weight in weights) / gpus - gathered
    row = sum(call.incoming for call in calls) + max(call.saved + call.backward_temp for call in calls)
    if room < row:
        return None
    passes = -(-ROWS_A_GPU // int(room // row))
    compute = ROWS_A_GPU * sum(call.forward + call.again * call.recomputable + call.backward for call in calls)
    traffic = sum(weight.size * (2 + bool(weight.gradient)) for weight in weights) * (gpus - 1) / gpus / bandwidth
    return max(compute, passes * traffic) + sum(weight.gradient for weight in weights) * problem.update_seconds / gpus


def compare(card, costs, made, gpus, bandwidth):
    link = Link(2e-5, bandwidth)
    costs = replace(costs, ranks=[Rank(card.budget)] * gpus, hardware=replace(costs.hardware, near=link, far=link))
    meshes = [Mesh(gpus // count, count) for count in range(1, gpus + 1) if gpus % count == 0]
    problems, best = [costs.problem(made, ROWS_A_GPU * gpus, True, (), mesh) for mesh in meshes], None
    for problem in problems:
        if least_seconds(problem) < (best.seconds if best else 1e9):
            with contextlib.suppress(PlacementError):
                plan = make_plan(replace(problem, swap_bandwidth=0.0))
                best = plan if plan.fits and (not best or plan.seconds < best.seconds) else best
    fsdp = fsdp_seconds(problems[0], card.budget, gpus, bandwidth)
    if best is None or fsdp is None:
        return f"{f'{best.seconds:.1f} s' if best else 'swaps'}, {f'{fsdp:.1f} s' if fsdp else 'does not fit'}"
    return f"{best.seconds:.1f} s, {fsdp:.1f} s: {fsdp / best.seconds:.2f}× ({len(best.ranks)} × {best.replicas})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=list(CARDS), action="append")
    job.pretend(1, World(0, 1, torch.device("cpu")))
    for kind in parser.parse_args().only or CARDS:
        card = CARDS[kind]
        print(f"\n| {kind} cards | {' | '.join(card.links)} |\n|{' --- |' * (1 + len(card.links))}")
        for name, (sizes, lora, counts) in card.jobs.items():
            costs, made = record(card, sizes, lora)
            for gpus in counts:
                cells = [compare(card, costs, made, gpus, bandwidth) for bandwidth in card.links.values()]
                print(f"| {name} on {gpus} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
