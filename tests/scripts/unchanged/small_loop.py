"""A plain loop for the tests of processes: `train()` may be imported, and the script trains until it is stopped."""

import itertools
import os
import sys
import time

import torch
from torch import nn


def train(steps, pause=0.0, between=lambda step: None):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    for step in itertools.islice(itertools.count(), steps):
        loss = model(torch.randn(4, 8)).square().sum()
        between(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} in {os.getpid()}: {loss.item():.5f}", flush=True)
        time.sleep(pause)
    return model


if __name__ == "__main__":
    train(int(sys.argv[1]) if sys.argv[1:] else None, 0.02)
