"""A job that survives a killed worker, and saves and leaves when it is preempted.

swaprt launch --nproc 2 --max-restarts 3 --min-nproc 1 examples/resumable.py checkpoints/run
"""

import argparse
import signal

import torch
from torch import nn

import swaprt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--save-every", type=int, default=50)
args = parser.parse_args()

signals = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: signals.append(number))

torch.manual_seed(0)
job = swaprt.init()
blocks = [nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Dropout(0.05)) for _ in range(6)]
model = nn.Sequential(nn.Linear(16, 128), *blocks, nn.Linear(128, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100, 0.5)


def make_batch():
    x = torch.randn(64, 16)  # the random state is part of a checkpoint
    return x, x.sin().sum(dim=1, keepdim=True)


def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


pipe = swaprt.Pipeline(model, loss_fn, example=make_batch(), optimizer=optimizer, microbatches=4)
done = 0
if saved := pipe.load(args.folder, missing_ok=True):
    done = saved["done"]
    scheduler.load_state_dict(saved["scheduler"])
job.print(f"starting after step {done} on {job.world_size} ranks")

for step in range(done + 1, args.steps + 1):
    loss = pipe.step(make_batch())
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    leaving = job.any(signals)  # a signal reaches the ranks at different steps
    if leaving or step % args.save_every == 0 or step == args.steps:
        pipe.save(args.folder, {"done": step, "scheduler": scheduler.state_dict()})
        job.print(f"saved step {step}  loss {loss:.3f}")
    if leaving:
        break
