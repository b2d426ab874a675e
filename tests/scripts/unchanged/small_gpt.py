"""A GPT from scratch in a loop of its own: tied weights, a rate set by hand, evaluation first, and a checkpoint.

small_gpt.py plain|fabric OUTPUT [CHECKPOINT]
"""

import math
import os
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

WIDTH, LENGTH, WORDS, BATCHES, UPDATES = 32, 12, 50, 3, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        heads = [part.unflatten(2, (2, -1)).transpose(1, 2) for part in self.mix(self.norms[0](x)).chunk(3, 2)]
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        tables = {"words": nn.Embedding(WORDS, WIDTH), "places": nn.Embedding(LENGTH, WIDTH)}
        self.body = nn.ModuleDict(tables | {"blocks": nn.ModuleList(Block() for _ in range(4))})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.body.words.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.body.words(ids) + self.body.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.body.blocks:
            x = block(x)
        logits = self.head(x)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def continued(self, ids, count):
        for _ in range(count):
            ids = torch.cat([ids, self(ids)[0][:, -1:].argmax(2)], 1)
        return ids


kind, output, *resumed = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
text = (torch.arange(5000) * 7 % WORDS).to(device)
raw = model = Gpt()
matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], eps=1e-3)
state = {"model": model.to(device), "optimizer": optimizer, "update": 0}
if kind == "fabric":
    import lightning

    (fabric := lightning.Fabric(devices=1)).launch()
    state["model"], state["optimizer"] = model, optimizer = fabric.setup(model, optimizer)
if resumed and kind == "fabric":
    fabric.load(f"{resumed[0]}/state.pt", state)
elif resumed:
    saved = torch.load(f"{resumed[0]}/state.pt", map_location=device)
    model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
    state["update"] = saved["update"]


def batch(number):
    row = text[number * 5 :][: LENGTH + 1][None]
    return row[:, :-1], row[:, 1:]


while (update := state["update"]) < UPDATES:
    with torch.no_grad():
        print(f"before update {update}: {model.eval()(*batch(99))[1]:.4f}")
    for group in optimizer.param_groups:
        group["lr"] = 3e-3 * (1 + math.cos(update / UPDATES))
    for number in range(BATCHES):
        loss = model.train()(*batch(update * BATCHES + number))[1] / BATCHES
        fabric.backward(loss) if kind == "fabric" else loss.backward()
    if kind == "fabric":
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
    else:
        print(f"norm {nn.utils.clip_grad_norm_(model.parameters(), 1.0):.4f}")
    optimizer.step(), optimizer.zero_grad()
    state["update"] += 1
    os.makedirs(folder := f"{output}/checkpoint-{state['update']}", exist_ok=True)
    if kind == "fabric":
        fabric.save(f"{folder}/state.pt", state)
    else:
        torch.save(state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")
print(raw.continued(batch(0)[0][:, :3], 4).tolist())
save_file({name: weight.detach().clone() for name, weight in raw.named_parameters()}, f"{output}/model.safetensors")
