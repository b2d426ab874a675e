"""Trains a small stand-in for each of the large planned jobs, and compares the allocator's peak with the plan's.

tests/fake_gpus/run python benchmarks/stand_ins.py [ROW ...]

A stand-in has its job's cards, way of training and proportions. Its budget makes it page its weights if the large one
does.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace

import real_sizes

DENSE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_key_value_heads": 1}
DENSE |= {"model_type": "llama", "vocab_size": 2048}
MOE = DENSE | {"model_type": "qwen3_moe", "head_dim": 64, "num_experts": 8, "moe_intermediate_size": 64}
MOE |= {"num_experts_per_tok": 2}
SIZES = {  # the model, its blocks, the batch, the length of a row, and the budget in MiB
    "8b-lora": (DENSE, 8, 4, 128, 17),
    "8b": (DENSE, 8, 8, 128, 24),
    "32b": (DENSE, 16, 16, 32, 16),
    "70b-lora": (DENSE, 20, 8, 128, 13),
    "70b-qlora": (DENSE, 24, 4, 128, 13),
    "8b-64k": (DENSE, 8, 4, 512, 24),
    "30b-moe-lora": (MOE, 24, 4, 128, 13),
}

SWAP_BANDWIDTH = 1.3e8  # to the fake GPUs' products as 12 GB/s is to a real card's, for weights a sixteenth as wide


def script(name, folder):
    import torch
    import transformers

    import swaprt
    from swaprt import build
    from swaprt.swap.memory import Memory

    build.SWAP_BANDWIDTH, Memory.bandwidth = SWAP_BANDWIDTH, lambda _: SWAP_BANDWIDTH
    job, (config, blocks, batch, length, budget) = swaprt.init(), SIZES[name]
    config = config | {"num_hidden_layers": blocks}
    row = replace(real_sizes.ROWS[f"24gb-{name}"], config=config, batch=batch, length=length)
    settings = transformers.AutoConfig.for_model(**config, max_position_embeddings=length)
    transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)
    job.any(False)  # only rank 0 writes
    options = {"memory_budget": budget << 20} | ({"swap_dir": False} if name == "8b-lora" else {})  # it only recomputes
    pipe, optimizer, example = real_sizes.build(row, folder, microbatches=batch, **options)
    for _ in range(2):  # the second has the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        pipe.step(example)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    peaks = job._world.exchange("measuring", int, torch.cuda.max_memory_allocated())
    ranks = pipe.plan.ranks
    found = {
        "measured": peaks,
        "planned": [rank.cleared_peak_bytes for rank in ranks],
        "recomputes": any(rank.recompute for rank in ranks),
        "pages": any(rank.swapping and rank.swapping.paged for rank in ranks),
        "swaps activations": any(rank.swapping and rank.swapping.swap for rank in ranks),
    }
    job.print(pipe.plan, file=sys.stderr)
    job.print(json.dumps(found))


def measure(name):
    cards = real_sizes.ROWS[f"24gb-{name}"].ranks
    command = [sys.executable, "-m", "swaprt_launcher", "launch", "--nproc", str(cards), __file__, "--script", name]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(cards)))}
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.run(
            [*command, folder], env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=800
        ).stdout
    return json.loads(output[output.rindex("{") :])


def main(names):
    print("| Stand-in | Its plan | Planned peak | Measured | Each rank, measured over planned |")
    print("| --- " * 5 + "|")
    for name in names or SIZES:
        found = measure(name)
        measured, planned = found.pop("measured"), found.pop("planned")
        ratios = " ".join(f"{own / other:.2f}" for own, other in zip(measured, planned, strict=True))
        print(
            f"| {name} | {', '.join(filter(found.get, found))} | {max(planned) / 2**20:.1f} MiB "
            f"| {max(measured) / 2**20:.1f} MiB | {ratios} |",
            flush=True,
        )


if __name__ == "__main__":
    script(*sys.argv[2:]) if sys.argv[1:2] == ["--script"] else main(sys.argv[1:])
