"""Loops as people write them, which call the model themselves and accumulate, against one process.

python benchmarks/loops.py [ROW ...]
python benchmarks/loops.py sleeping

The ideal is both cores running the plain loop over half of the batches each, with no traffic and no update.
"""

import contextlib
import sys

import torch
import torch.nn.functional as F
from common import launch, llama, print_table, quiet_pipeline, speed, summary, take_turns, with_adapters
from synthetic import LAYERS, Sleeper
from torch import nn

BATCHES, LENGTH, ROUNDS, WARM_UP = 8, 128, 16, 3
SLEEPING_RANKS = 4
ROWS = {  # with the rows in a batch, and the batches in an update
    "plain": (1, BATCHES),
    "reads": (1, BATCHES),
    "reads outside lora": (1, BATCHES),
    "rows": (4, 2),
    "one batch": (BATCHES, 1),
}


def accumulate(model, batches, traits):
    for inputs, target in batches:
        output = model(**inputs)
        loss = F.mse_loss(output.last_hidden_state, target) if "outside" in traits else output.loss
        (loss / len(batches)).backward()
        if "reads" in traits:
            loss.item()


def updating(model, work, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    pipe = quiet_pipeline(model, optimizer=optimizer, **options) if options else None

    def update():
        work(model, pipe)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update, pipe


def race(job, name):
    def make():
        model = llama(num_key_value_heads=2).model if "outside" in name else llama(num_key_value_heads=2)
        return with_adapters(model) if "lora" in name else model

    def batch(rows):
        ids = torch.randint(8192, (rows, LENGTH))
        return {"input_ids": ids} | ({} if "outside" in name else {"labels": ids}), torch.randn(rows, LENGTH, 384)

    rows, count = ROWS[name]
    batches, halves, half = [batch(rows) for _ in range(count)], make(), max(1, rows * count // 2 // rows)
    own = [batch(rows * count // 2 // half) for _ in range(half)]
    split, pipe = updating(make(), lambda model, _: accumulate(model, batches, name), example=batches[0][0])
    whole, _ = updating(make(), lambda model, _: accumulate(model, batches, name))
    contenders = {
        "split": split,
        "whole": whole if job.is_main else lambda: None,
        "ideal": lambda: (accumulate(halves, own, name), halves.zero_grad()),
    }
    with contextlib.closing(pipe):
        times = take_turns(contenders, ROUNDS, WARM_UP)
    speeds = speed(times["whole"], times["split"]), speed(times["whole"], times["ideal"])
    return [name, f"{count} × {rows}", summary(times["split"]), summary(times["whole"]), *speeds]


def sleeping(count):
    """Layers that sleep let two cores stand in for four devices."""

    def loop(foresight):
        def work(model, pipe):
            if foresight:
                pipe.expect(batches)
            for x in batches:
                (loss := model(x).square().mean()).backward()
                loss.item()

        return work

    def make():
        return nn.Sequential(*(Sleeper(nn.Linear(8, 8)) for _ in range(LAYERS)))

    batches = list(torch.randn(count, 1, 8))
    contenders = {
        name: updating(make(), loop(name == "foreseen"), example=batches[0])[0] for name in ("plain", "foreseen")
    }
    times = take_turns(contenders | {"whole": updating(make(), loop(False))[0]}, 2, 1)
    return [count, summary(times["whole"]), *(speed(times["whole"], times[name]) for name in contenders)]


if __name__ == "__main__":
    names = sys.argv[1:] or list(ROWS)
    job = launch(SLEEPING_RANKS if names == ["sleeping"] else 2, *sys.argv[1:], CUDA_VISIBLE_DEVICES="")
    if names == ["sleeping"]:
        print_table(["Batches", "One process", "Speed", "With pipe.expect"], [sleeping(16), sleeping(32)])
    else:
        header = ["Loop", "Batches × rows", "Two ranks", "One process", "Speed", "The ideal's speed"]
        print_table(header, [race(job, name) for name in names])
