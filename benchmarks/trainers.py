"""Pipelined trainers beside a hand-written `pipe.step` loop, and beside the same trainers in one process.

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
from common import launch, llama, print_table, quiet_pipeline, ratio, summary, time_step

import swaprt
from swaprt.integrations.transformers import pipelined

ACCUMULATED, LENGTH, WARM_UP, ROUNDS = 8, 128, 2, 12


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


def make(kind, config, steps, **more):
    ids = torch.randint(8192, (ACCUMULATED * steps, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ACCUMULATED, "max_steps": steps}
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
    model, ids = llama(), torch.randint(8192, (ACCUMULATED, 1, LENGTH))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), swaprt.Microbatches(list(ids))
    pipe = stack.enter_context(quiet_pipeline(model, make_loss(model), example=batch, optimizer=optimizer))

    def step():
        pipe.step(batch)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_one_process(job, kind, config):
    """Rank 0 runs the plain trainer's own `training_step` and update, while the other rank rests."""
    launched = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    plain = {key: value for key, value in os.environ.items() if key not in launched}
    with mock.patch.dict(os.environ, plain, clear=True), mock.patch.object(dist, "is_initialized", lambda: False):
        trainer = make(kind, config, 1)
    optimizer, batches = trainer.create_optimizer(), list(trainer.get_train_dataloader())
    trainer.current_gradient_accumulation_steps = ACCUMULATED

    def step():
        for batch in batches:
            trainer.training_step(trainer.model, dict(batch), torch.tensor(ACCUMULATED * (LENGTH - 1)))
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step if job.is_main else lambda: None


def compare(job, kind, config):
    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        others = {"by hand": by_hand(stack, own_loss), "one process": in_one_process(job, kind, config)}
        if config is trl.SFTConfig:
            others["by hand, with TRL's loss"] = by_hand(stack, trl_loss)
        turns = Turns(others)
        trainer = make(pipelined(kind), config, WARM_UP + ROUNDS)
        trainer.add_callback(turns)
        trainer.train()
        trainer.pipeline.close()
    times = {name: seconds[WARM_UP:] for name, seconds in turns.times.items()}
    rows = [[name, summary(own), f"{ratio(own, times['trainer']):.2f}×"] for name, own in times.items()]
    print_table([kind.__name__, "update", "against the pipelined trainer"], rows)


if __name__ == "__main__":
    job = launch(2, *sys.argv[1:])
    datasets.disable_progress_bars()
    compare(job, transformers.Trainer, transformers.TrainingArguments)
    compare(job, trl.SFTTrainer, trl.SFTConfig)
