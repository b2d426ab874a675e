"""Rank 1 turns three times slower at step 10, and the job moves layers off it.

swaprt launch --nproc 2 examples/self_healing.py

Meanwhile, try `swaprt status --watch` in another terminal.
"""

import time

import torch
from torch import nn

import swaprt

job = swaprt.init()
model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(12)))
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(16, 64, 128)
slowdown, began = 1, 0.0


def start_clock(module, index):
    global began
    began = time.perf_counter()


def dawdle(module, index):
    time.sleep((slowdown - 1) * (time.perf_counter() - began))


for layer in model:
    swaprt.hooks.on_phases(
        layer, forward_begin=start_clock, forward_end=dawdle, backward_begin=start_clock, backward_end=dawdle
    )

pipe = swaprt.Pipeline(
    model, lambda m, x: (m(x) - x).square().mean(), example=batch, optimizer=optimizer, microbatches=8, schedule="1f1b"
)
for step in range(35):
    if step == 10 and job.rank == 1:
        slowdown = 3
    start = time.perf_counter()
    pipe.step(batch)
    optimizer.step()
    optimizer.zero_grad()
    job.print(f"step {step:2}  {time.perf_counter() - start:.2f} s  ranks {''.join(map(str, pipe.placement.values()))}")
