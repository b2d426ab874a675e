"""Pipelined trainers on two ranks, beside the same in one process and a `pipe.step` loop.

python benchmarks/trainers.py
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from unittest import mock

import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from common import launch, llama, print_table, quiet_pipeline, speed, summary, time_step

import swaprt
from swaprt.integrations.transformers import pipelined

ROWS, LENGTH, WARM_UP, ROUNDS = 8, 128, 4, 12


class Turns(transformers.TrainerCallback):
    """Times each update of a trainer, and lets the other contenders take a step after it."""

    def __init__(self, others):
        self.others, self.times, self.start = others, {name: [] for name in ("trainer", *others)}, time.perf_counter()

    def on_step_end(self, *_, **__):
        self.times["trainer"].append(time_step(lambda: None, self.start))
        for name, step in self.others.items():
            self.times[name].append(time_step(step))
        dist.barrier()
        self.start = time.perf_counter()


def make(kind, config, steps, rows, **more):
    ids = torch.randint(8192, (ROWS * steps, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": ROWS // rows, "max_steps": steps}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    data = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})
    if config is trl.SFTConfig:
        more["processing_class"] = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return kind(
        model=llama(), args=config(tempfile.gettempdir(), disable_tqdm=True, **settings), train_dataset=data, **more
    )


def own_loss(model):
    return lambda model, ids: model(ids, labels=ids, use_cache=False).loss


def trl_loss(model):
    """SFTTrainer computes the head in chunks, twice, and takes entropies for its log."""
    trl.trainer.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    return lambda model, ids: -model(ids, labels=ids, use_cache=False, fused_lm_head=True).log_probs.mean()


def by_hand(stack, make_loss):
    model, ids = llama(), torch.randint(8192, (ROWS, 1, LENGTH))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), swaprt.Microbatches(list(ids))
    pipe = stack.enter_context(quiet_pipeline(model, make_loss(model), example=batch, optimizer=optimizer))

    def step():
        pipe.step(batch)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_one_process(job, kind, config, rows):
    """Rank 0 runs the plain trainer's own `training_step` and update, while the other rank rests."""
    launched = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    plain = {key: value for key, value in os.environ.items() if key not in launched}
    with mock.patch.dict(os.environ, plain, clear=True), mock.patch.object(dist, "is_initialized", lambda: False):
        trainer = make(kind, config, 1, rows)
    optimizer, batches = trainer.create_optimizer(), list(trainer.get_train_dataloader())
    trainer.current_gradient_accumulation_steps = ROWS // rows

    def step():
        for batch in batches:
            trainer.training_step(trainer.model, dict(batch), torch.tensor(ROWS * (LENGTH - 1)))
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step if job.is_main else lambda: None


def with_own_step(kind):
    """Such a subclass calls the model itself, one batch at a time, and its step stays open."""

    class Own(kind):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    Own.__name__ = f"{kind.__name__} with its own training_step"
    return Own


def compare(job, kind, config, rows):
    """A batch has so many `rows`, and an update has eight."""
    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        others = {"one process": in_one_process(job, kind, config, rows)}
        if rows == 1 and kind.__module__ != __name__:
            others["by hand"] = by_hand(stack, trl_loss if config is trl.SFTConfig else own_loss)
        turns = Turns(others)
        trainer = make(pipelined(kind), config, WARM_UP + ROUNDS, rows)
        trainer.add_callback(turns)
        trainer.train()
        trainer.pipeline.close()
    times = {name: seconds[WARM_UP:] for name, seconds in turns.times.items()}
    table = [[name, summary(own), speed(own, times["trainer"])] for name, own in times.items()]
    print_table([f"{kind.__name__}, batches of {rows}", "update", "the pipelined trainer's speed"], table)


if __name__ == "__main__":
    job = launch(2, *sys.argv[1:])
    datasets.disable_progress_bars()
    for rows in (ROWS, 1):
        compare(job, transformers.Trainer, transformers.TrainingArguments, rows)
        compare(job, trl.SFTTrainer, trl.SFTConfig, rows)
    compare(job, with_own_step(transformers.Trainer), transformers.TrainingArguments, 1)
    compare(job, with_own_step(trl.SFTTrainer), trl.SFTConfig, 1)
