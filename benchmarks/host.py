"""The host's own work for one microbatch, which on a GPU is what can starve the device.

python benchmarks/host.py
"""

import statistics
import time

import torch
import torch.distributed as dist
from common import launch, print_table, quiet_pipeline
from torch import nn

MICROBATCHES = 64


def loss_fn(model, x):
    return model(x).mean()


def main():
    launch(2, CUDA_VISIBLE_DEVICES="")
    model, half = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(count))) for count in (10, 5))
    x, options = torch.randn(MICROBATCHES, 8), {"schedule": "1f1b", "placement": {"": 0, "[5-9]": 1}}
    pipe = quiet_pipeline(model, loss_fn, example=x, microbatches=MICROBATCHES, **options)

    def plain():
        for part in x.chunk(MICROBATCHES):
            loss_fn(half, part).backward()

    def seconds(work):
        start = time.thread_time()
        work()
        return (time.thread_time() - start) / MICROBATCHES

    turns = [(seconds(lambda: pipe.step(x)), seconds(plain)) for _ in range(100)]
    medians = [torch.zeros(2) for _ in range(2)]
    dist.all_gather(medians, torch.tensor([statistics.median(column) for column in zip(*turns, strict=True)]))
    rows = [[rank, f"{own * 1e6:.0f} µs", f"{(total - own) * 1e6:.0f} µs"] for rank, (total, own) in enumerate(medians)]
    print_table(["rank", "its five layers in plain PyTorch", "swaprt adds"], rows)


if __name__ == "__main__":
    main()
