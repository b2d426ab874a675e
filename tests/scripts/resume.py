"""Prints the losses of steps 3 to 5 and the weights' checksums, after saving at step 3 or after loading that."""

import json
import sys
import zlib

import torch
from nets import Lm, next_token, tokens

import swaprt
from swaprt.autograd import weight_grads

weight_grads.MIN_ELEMENTS = 1 << 15  # so that this small model has weights whose gradients are deferred
folder, how = sys.argv[1:]
job = swaprt.init()
model = Lm(6, dropout=0.1)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
options = {"microbatches": 5} if how == "save" else json.loads(how)  # the count comes back with the checkpoint
pipe = swaprt.Pipeline(model, next_token, example=tokens(), optimizer=optimizer, **options)


def step():
    loss = pipe.step(tokens())
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return loss.item().hex()


if how == "save":
    for _ in range(3):
        step()
    pipe.save(folder, scheduler.state_dict())
else:
    scheduler.load_state_dict(pipe.load(folder))
losses = [step() for _ in range(3)]
job.print(losses, [zlib.crc32(weight.numpy()) for weight in pipe.state_dict().values()])
