"""Saves when it is interrupted. Its arguments are a folder, and what else to do."""

import sys
import time

import torch
from nets import Net, mse, pairs

import swaprt

job = swaprt.init()
folder, mode = sys.argv[1:]
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
pipe = swaprt.Pipeline(model, mse, example=pairs(), optimizer=optimizer)
updates, held_out = 0, pairs()
try:
    while True:
        pipe.step(pairs())
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        updates += 1
        if updates == 3:
            print("training", flush=True)
            time.sleep(600 * (mode == "asleep" and job.is_main))
except KeyboardInterrupt:
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {updates}
    print("handling", flush=True)
    time.sleep({"slow": 2, "stuck": 600}.get(mode, 0))
    pipe.save(folder, updates)
    print("saved", updates, "loss", float(pipe.evaluate(held_out)), flush=True)
    assert mode != "slow" or job.is_main, "a fault in the handler"
