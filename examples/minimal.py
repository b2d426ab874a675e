"""Needs only torch. Run it with: swaprt launch --nproc 2 examples/minimal.py"""

import torch
from torch import nn

import swaprt

job = swaprt.init()
blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(6)]
model = nn.Sequential(nn.Linear(16, 256), *blocks, nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def make_batch():
    x = torch.randn(64, 16)  # every rank draws the same numbers
    return x, x.sin().sum(dim=1, keepdim=True)


def loss_fn(model, batch):
    x, y = batch
    return nn.functional.mse_loss(model(x), y)


pipe = swaprt.Pipeline(model, loss_fn, example=make_batch(), optimizer=optimizer)
for step in range(101):
    loss = pipe.step(make_batch())
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        job.print(f"step {step:3}  loss {loss:.3f}")
