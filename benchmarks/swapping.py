"""Memory and time with swapping, on one CPU rank. Each contender runs in a process of its own.

python benchmarks/swapping.py

"Growth" is how far the process's peak resident memory rose over its level before the first step, or for
the large model before it was built. Freed blocks go back to the system for all contenders alike.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import Workload, llama, quiet_pipeline, with_update
from torch.utils.checkpoint import checkpoint

import swaprt


class Deep(Workload):
    def layers(self, blocks=24):
        torch.manual_seed(0)
        block = lambda: torch.nn.TransformerEncoderLayer(self.width, 4, 4 * self.width, 0.0, batch_first=True)  # noqa: E731
        ends = torch.nn.Embedding(self.vocabulary, self.width), torch.nn.Linear(self.width, self.vocabulary)
        return [ends[0], *(block() for _ in range(blocks)), ends[1]]


HEAVY, LARGE, WARM_UP = Deep(128, 256, 256, 16, 1), Deep(512, 64, 256, 2, 1), Deep(64, 8, 64, 2, 1)
MIB = 1 << 20


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def contender(workload, how, budget):
    kind = torch.optim.SGD if workload is HEAVY else torch.optim.AdamW
    with torch.device("meta" if how == "swaprt" and workload is not HEAVY else "cpu"):
        model = workload.model()
    batch, optimizer = workload.data(), kind(model.parameters(), lr=1e-4)
    if how == "swaprt":
        pipe = quiet_pipeline(
            model, workload.loss, example=batch, optimizer=optimizer, microbatches=1, memory_budget=budget
        )
        return pipe, with_update(lambda: pipe.step(batch), optimizer)

    def checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    return None, with_update(
        lambda: workload.loss(checkpointed if how == "checkpoint" else model, batch).backward(), optimizer
    )


def adapting(folder, budget):
    """LoRA on a base that stays in its files, on 4 × 64 tokens."""
    import peft
    import transformers

    with swaprt.deferred():
        base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model, ids = peft.get_peft_model(base, peft.LoraConfig(r=8)).train(), torch.randint(8192, (4, 64))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    options = {"example": ids, "optimizer": optimizer, "memory_budget": budget}
    pipe = quiet_pipeline(model, lambda model, ids: model(ids, labels=ids).loss, **options)
    return pipe, with_update(lambda: pipe.step(ids), optimizer)


def serve(name, how, budget):
    """Takes a step for each line of input, so that the contenders can take turns."""
    workload = HEAVY if name == "heavy" else LARGE
    contender(WARM_UP, "swaprt" if name == "lora" else how, 2 * MIB)[1]()  # the libraries are no part of the growth
    if name == "lora":
        import peft

        peft.get_peft_model(llama(width=12, layers=1), peft.LoraConfig(r=8))(torch.ones(1, 2).long())
    before, budget = status_bytes("VmRSS"), int(budget) or None
    pipe, step = adapting(how, budget) if name == "lora" else contender(workload, how, budget)
    before = status_bytes("VmRSS") if workload is HEAVY else before
    if workload is HEAVY:
        Path("/proc/self/clear_refs").write_text("5")
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        swapper = pipe and pipe._weights.memory.swapper
        own = [pipe.plan.ranks[0].peak_bytes, swapper.store.disk.size(), pipe.plan.notes] if swapper else None
        print(json.dumps([time.perf_counter() - start, status_bytes("VmHWM") - before, own]), flush=True)


def compare(name, contenders, rounds):
    env = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(1 << 18), "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    children = {
        label: subprocess.Popen([sys.executable, __file__, name, how, str(budget)], **pipes)
        for label, (how, budget) in contenders.items()
    }
    results = {label: [] for label in children}
    for _ in range(rounds + 1):
        for label, child in children.items():
            print(file=child.stdin, flush=True)
            results[label].append(json.loads(child.stdout.readline()))
    for child in children.values():
        child.communicate()
    seconds = {label: statistics.median(step[0] for step in steps[1:]) for label, steps in results.items()}
    print(f"| {name} | step | growth | plan's own peak | swap file | plan |\n|{' --- |' * 6}")
    for label, steps in results.items():
        _, growth, own = steps[-1]
        counts = f"{own[0] / MIB:.0f} MiB | {own[1] / MIB:.0f} MiB | {own[2][0]}" if own else " | | "
        print(
            f"| {label} | {seconds[label]:.2f} s ({seconds[label] / next(iter(seconds.values())):.2f}×) | "
            f"{growth / MIB:.0f} MiB | {counts} |"
        )
    print(flush=True)


def main():
    budgets = {f"swaprt, {size} MiB": ("swaprt", size * MIB) for size in (260, 130)}
    compare("heavy", {"plain": ("plain", 0), "checkpointing every layer": ("checkpoint", 0), **budgets}, 5)
    with torch.device("meta"):  # a quarter of weights, gradients and Adam's two
        quarter = sum(parameter.nbytes for parameter in LARGE.model().parameters())
    compare("large", {"plain": ("plain", 0), f"swaprt, {quarter / MIB:.0f} MiB": ("swaprt", quarter)}, 5)
    with tempfile.TemporaryDirectory() as folder:
        llama(width=960, layers=16).save_pretrained(folder)
        quarter = Path(folder, "model.safetensors").stat().st_size // 4
        compare("lora", {"swaprt, no budget": (folder, 0), f"swaprt, {quarter / MIB:.0f} MiB": (folder, quarter)}, 7)


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
