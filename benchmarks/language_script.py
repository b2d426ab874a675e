"""A small Llama, one row a batch and eight batches an update, with nothing of swaprt's. See unchanged.py."""

import socket
import sys
import tempfile

import datasets
import torch
import transformers
import trl
from common import llama

BATCHES, LENGTH, UPDATES = 8, 128, 20
address, kind, _ = sys.argv[1:]
rows = torch.randint(8192, (BATCHES * UPDATES, LENGTH), generator=torch.Generator().manual_seed(0))
torch.manual_seed(0)
model = llama()
model.config.use_cache = False


def wait_for_a_turn():
    if not turns.readline():
        sys.exit()


class Turns(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        wait_for_a_turn()

    def on_log(self, *_, logs, **__):
        print(logs["loss"], file=turns, flush=True)
        wait_for_a_turn()


def with_a_trainer(cls, config, **more):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCHES, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    data = datasets.Dataset.from_dict(dict.fromkeys(["input_ids", "labels"], rows.tolist()))
    args = config(tempfile.gettempdir(), disable_tqdm=True, **settings)
    cls(model=model, args=args, train_dataset=data, callbacks=[Turns()], **more).train()


def with_a_loop():
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for batches in rows.view(UPDATES, BATCHES, 1, LENGTH):
        wait_for_a_turn()
        for ids in batches:
            (loss := model(ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item(), file=turns, flush=True)


with socket.socket(socket.AF_UNIX) as link:
    link.connect(address)
    turns = link.makefile("rw")
    if kind == "Trainer":
        with_a_trainer(transformers.Trainer, transformers.TrainingArguments)
    elif kind == "SFTTrainer":
        words = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        with_a_trainer(trl.SFTTrainer, trl.SFTConfig, processing_class=words)
    else:
        with_a_loop()
