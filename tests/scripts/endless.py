"""Trains until a file appears in the given folder that tells it to do something else."""

import subprocess
import sys
import time
from pathlib import Path

import torch
from nets import Block, Net, mse, pairs

import swaprt

job = swaprt.init()
folder = Path(sys.argv[1])


def told(what):
    return job.rank == 1 and (folder / what).exists()


class Obedient(Block):
    def forward(self, x):
        if told("raise"):
            raise ZeroDivisionError("[bold]the real cause")
        while told("hang"):
            time.sleep(0.1)
        return super().forward(x)


net = Net(block=Obedient)
optimizer = torch.optim.AdamW(net.parameters())
placement = {"first": 0, "blocks.[01]": 0, "blocks.[23]": job.world_size - 1, "last": job.world_size - 1}
pipe = swaprt.Pipeline(net, mse, example=pairs(), optimizer=optimizer, microbatches=2, placement=placement)
helper = subprocess.Popen(["sleep", "600"])  # like a data loader's worker
print("training", flush=True)
while not told("leave"):
    assert pipe.step(pairs()).isfinite()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.02)
