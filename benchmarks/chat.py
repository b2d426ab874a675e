"""Fine-tuning as people write it, against DDP with the same script and against DDP tuned by hand.

python benchmarks/chat.py [--only "checkpointed padded prompts"] [--seconds 600]

    checkpointed  the script turns checkpointing on. Unless it is LoRA, swaprt's budget is DDP's for its weights' state
    uneven        rows have a chat data set's lengths, and all sides get them one by one
    padded        swaprt gets those rows as one padded batch. DDP still gets them one by one
    prompts       the first half of each row has no labels
    lora          only adapters train
    compiled      swaprt has compile=True, and DDP's blocks are compiled
"""

import argparse
import contextlib
import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from alternatives import measured, trainable
from common import counts, is_narrow, launch, llama, print_table, quiet_pipeline, speed, take_turns, with_update
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import swaprt

ROWS = [
    "checkpointed",
    "uneven",
    "padded",
    "checkpointed padded prompts",
    "checkpointed uneven prompts lora",
    "compiled",
]
BATCH, BATCHES = 8, 16


def new_row(traits, draw):
    spread = 105 * (0.6 * torch.randn((), generator=draw)).exp()
    length = int(spread.clamp(16, 384)) if traits & {"uneven", "padded"} else 128
    ids = torch.randint(1, 8192, (1, length), generator=draw)
    labels = ids.masked_fill(torch.arange(length) < length // 2 * ("prompts" in traits), -100)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def labels_in(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def own_loss(model, batch):
    return model(**batch).loss


def build(traits):
    model = llama(num_key_value_heads=2).train()
    if "checkpointed" in traits:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in traits:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return model


class Tuned(torch.nn.Module):
    """No checkpointing, and logits only for the rows that have labels, which here are one chunk."""

    def __init__(self, model):
        super().__init__()
        model.gradient_checkpointing_disable()
        self.body, self.head = model.get_decoder(), model.get_output_embeddings()

    def forward(self, labels, **inputs):
        counted = labels[:, 1:] != -100
        hidden = self.body(**inputs).last_hidden_state[:, :-1][counted]
        return argparse.Namespace(loss=F.cross_entropy(self.head(hidden), labels[:, 1:][counted]))


def ddp(model, data, traits):
    for block in model.get_decoder().layers if "compiled" in traits and not isinstance(model, Tuned) else ():
        block.compile()
    wrapped, batches = DistributedDataParallel(model, gradient_as_bucket_view=True), itertools.cycle(data)

    def step():
        rows = next(batches)
        for row in (own := rows[dist.get_rank() :: 2]):
            with contextlib.nullcontext() if row is own[-1] else wrapped.no_sync():
                (own_loss(wrapped, row) * (2 * labels_in(row) / sum(map(labels_in, rows)))).backward()

    return with_update(step, torch.optim.AdamW(trainable(model), lr=1e-5))


def pipelined(model, data, traits):
    def as_batch(rows):
        if "padded" not in traits:
            return swaprt.Microbatches(rows)
        return {key: pad_sequence([row[key][0] for row in rows], True, -100 * (key == "labels")) for key in rows[0]}

    optimizer, batches = torch.optim.AdamW(trainable(model), lr=1e-5), itertools.cycle(map(as_batch, data))
    limited = "checkpointed" in traits and "lora" not in traits
    pipe = quiet_pipeline(
        model,
        own_loss,
        example=as_batch(data[0]),
        optimizer=optimizer,
        loss_weight=labels_in,
        replicas="auto",
        memory_budget=16 * model.num_parameters() if limited else None,
        padding="attention_mask" if "padded" in traits else None,
        compile="compiled" in traits,
    )
    step = with_update(lambda: pipe.step(next(batches)), optimizer)
    step.pipe = pipe
    return step


def compare(name, seconds):
    traits, draw = set(name.split()), torch.Generator().manual_seed(0)
    data, ids = [[new_row(traits, draw) for _ in range(BATCH)] for _ in range(BATCHES)], torch.zeros(1)
    makers = {"DDP": ddp, "DDP, tuned": lambda model, *more: ddp(Tuned(model), *more), "swaprt": pipelined}
    if "compiled" in traits:
        del makers["DDP, tuned"]
    built = {
        label: measured(lambda model, _, make=make: make(model, data, traits), lambda: build(traits), ids)
        for label, make in makers.items()
    }
    steps = {label: step for label, (step, _) in built.items()}
    counted = {label: ["", "", ""] if "compiled" in traits else counts(step) for label, step in steps.items()}
    times = take_turns(steps, 9, 1, lambda times: is_narrow(times["DDP"], times["swaprt"]), seconds)
    rows = [
        [label, speed(times["DDP"], times[label]), f"{built[label][1] / 2**20:.0f} MiB", *counted[label]]
        for label in steps
    ]
    print_table([f"{name}, {len(times['DDP'])} turns", "speed", "peak", "FLOPs", "sent", "Python calls"], rows)
    swaprt.init().print(steps["swaprt"].pipe.plan, end="\n\n")
    steps["swaprt"].pipe.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", help="traits, with spaces between them")
    parser.add_argument("--seconds", type=float, default=600, help="for a row's ratio to settle")
    args = parser.parse_args()
    launch(2, *sys.argv[1:], CUDA_VISIBLE_DEVICES="")
    small = {"input_ids": (ids := torch.ones(1, 4, dtype=torch.int64)), "attention_mask": ids, "labels": ids}
    pipelined(llama(width=12, layers=2), [[small] * 2], set()).pipe.close()  # so that no peak includes the imports
    for name in args.only or ROWS:
        compare(name, args.seconds)


if __name__ == "__main__":
    main()
