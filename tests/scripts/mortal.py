"""Trains with redundancy, while workers kill themselves as told. It prints each step, and a digest of the weights.

mortal.py '{"deaths": [[worker, step, place], ...], "options": {...}, ...}'

A place is a word of `PLACES`, or a share of a step's time, after which a thread strikes wherever the worker is.
"""

import hashlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from nets import Block, Lm, next_token, tokens
from torch import nn

import swaprt
from swaprt import hooks
from swaprt.checkpoint import saving
from swaprt.resilience import restoring
from swaprt.weights import migration

PLACES = "forward", "backward", "clipping", "update", "between", "move", "save", "recovery", "script", "averaged"
PLACES += ("accumulated",)
given = {"steps": 8, "deaths": [], "options": {}, "habit": "", **json.loads(sys.argv[1])}
job = swaprt.init()
worker, step = job.rank, -1


def die():
    print(f"dying at {time.time()}", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP if given["habit"] == "stopping" else signal.SIGKILL)


def at(place):
    if [worker, step, place] in given["deaths"]:
        if given["habit"] == "raising":
            raise ValueError("a fault of the script's")
        die()


def before(owner, name, place):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: at(place) or original(*args, **kwargs))


class Counting(Block):
    """It has a buffer and an attribute that each call changes, and reads."""

    def __init__(self):
        super().__init__(32, 0.1)
        self.statistics, self.calls = nn.BatchNorm1d(6), 0

    def forward(self, x):
        self.calls += 1
        return super().forward(self.statistics(x) * (1 + 1e-3 * self.calls))


torch.manual_seed(0)
length = given.get("length", 6)
model = Lm(6, 128 if given["habit"] == "large" else 32, dropout=0.1)
if given["habit"] not in ("large", "plain"):
    model.blocks[1], model.blocks[4] = Counting(), Counting()
model.to(getattr(torch, given.get("dtype", "float32")))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler("cpu", enabled=given["habit"] == "scaling")
options = {"microbatches": 4, "redundancy": 1, "scaler": scaler, **given["options"]}
pipe = swaprt.Pipeline(model, next_token, example=tokens(length=length), optimizer=optimizer, **options)
for layer in [model.embed, *model.blocks, model.head]:
    hooks.on_phases(layer, forward_end=lambda *_: at("forward"), backward_begin=lambda *_: at("backward"))
optimizer.register_step_post_hook(lambda *_: at("update"))
before(swaprt.weights.clipping, "norms", "clipping")
before(migration, "_transfer", "move")
before(saving.Saving, "_write", "save")
before(restoring, "restore", "recovery")
batches = torch.utils.data.DataLoader(
    [tokens(length=length) for _ in range(given["steps"])], batch_size=None, shuffle=True
)
average = pipe.average(0.5) if given["habit"] == "averaging" else None


def accumulate(batch):
    if given["habit"] != "calling":
        return pipe.step(batch, 0.5)
    (loss := next_token(model, batch) / 2).backward()
    return loss.detach()


seconds, began = 0.1, time.monotonic()
for step, batch in enumerate(job.share(batches)):
    seconds, began = min(seconds * 3, time.monotonic() - began), time.monotonic()
    for who, when, place in given["deaths"]:
        if (who, when) == (worker, step) and place not in PLACES:
            threading.Timer(place * seconds, die).start()
    accumulate(batch)
    at("between")
    loss = accumulate(tokens())
    at("accumulated")
    scaler.unscale_(optimizer)
    pipe.clip_grad_norm_(0.5)
    scaler.step(optimizer)
    scaler.update()
    if given["habit"] == "meddling":
        with torch.no_grad():
            [weight.mul_(0.99) for name, weight in pipe.named_parameters() if name == "head.weight"]
    if given["habit"] == "resetting":
        model.blocks[4].calls = step
    if average is not None:
        average.update()
        with average.applied():
            at("averaged")
            loss = pipe.evaluate(batch)
    scheduler.step()
    optimizer.zero_grad()
    at("script")
    if "folder" in given:
        pipe.reassign({"blocks.2": step % len(pipe.plan.ranks)})
        pipe.save(Path(given["folder"], "saved"), extra=step, background=step % 2 == 0)
    if given["habit"] == "plain":
        with torch.no_grad():
            loss = loss + model(batch["ids"].to(job.device)).mean()
        dist.barrier()
        assert dist.get_world_size() == job.world_size and dist.get_rank() == job.rank
    print(f"step {step} of worker {worker} has loss {float(loss).hex()}", flush=True)
    time.sleep(given.get("pause", 0))

pipe.wait()
digest = hashlib.sha256(b"".join(t.flatten().view(torch.uint8).numpy().tobytes() for t in pipe.state_dict().values()))
job.print(f"the end, on {job.world_size} ranks{', swapping' * pipe.plan.swaps}: {digest.hexdigest()}")
