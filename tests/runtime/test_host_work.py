"""How many calls swaprt's own code makes on a 30-layer Llama, also of C functions. No feature may add many."""

import collections
import contextlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from twins import shared_folder
from zoo import DECODER, hub

import swaprt

SOURCE = str(Path(swaprt.__file__).parent)


@contextlib.contextmanager
def calls():
    counts = collections.Counter()

    def count(frame, event, _):
        if event in ("call", "c_call") and frame.f_code.co_filename.startswith(SOURCE):
            counts[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def calls_in(work):
    with calls() as counts:
        work()
    return counts


def llama(layers=30):
    return hub().LlamaForCausalLM(hub().LlamaConfig(**DECODER | {"num_hidden_layers": layers}))


def own_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def each(counts, many):
    return counts.total() / many, [(name, count // many) for name, count in counts.most_common(45)]


HALVES = {"": 0, "model.layers.1[5-9]": 1, "model.layers.2?": 1, "model.norm": 1, "lm_head": 1}


@on_ranks(2, rig="cpu")
def test_calls_for_a_microbatch(job):
    """Of a trainer's whole update, on rows of uneven lengths."""
    from swaprt.integrations.transformers import pipelined

    class Counting(hub().TrainerCallback):
        def on_step_begin(self, _, state, *__, **___):
            if state.global_step >= 2:
                found.append(counting.enter_context(calls()))

        def on_step_end(self, *_, **__):
            counting.close()

    lengths, found, counting = [6, 29, 11, 17, 8, 13, 21, 9], [], contextlib.ExitStack()
    rows = [torch.randint(3, 90, (length + step,)) for step in range(6) for length in lengths]
    data = [{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)} for ids in rows]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 6}
    with shared_folder(job) as folder, mock.patch("swaprt.runtime.telemetry.SAMPLE_SECONDS", 1e9):
        args = hub().TrainingArguments(folder, **settings, save_strategy="no", train_sampling_strategy="sequential")
        kind = pipelined(hub().Trainer, placement=HALVES, rebalance=False)
        (trainer := kind(llama(), args, train_dataset=data, callbacks=[Counting()])).train()
        trainer.pipeline.close()
    fewest = min(each(counts, 8) for counts in found)
    assert fewest[0] <= 2200, fewest


@on_ranks(2, rig="cpu")
def test_no_module_is_looked_into_between_calls_that_accumulate(job):
    def iteration():
        own_loss(model, ids).backward()

    model, ids, halves = llama(2), torch.randint(3, 90, (1, 8)), {"": 1, "*.embed_tokens": 0, "*.layers.0": 0}
    with swaprt.Pipeline(model, example=ids, optimizer=torch.optim.SGD(model.parameters()), placement=halves):
        for _ in range(5):
            counts = calls_in(iteration)
        assert counts["_Items.stand"] and not counts.keys() & {"Anatomy._list_members", "hook_counts", "form_teams"}
        assert not counts.keys() & {"Snapshot.changes", "make_turn", "Aliases.of"}


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_calls_for_a_generated_token(job):
    def generate(count):
        return calls_in(lambda: model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False))

    model, ids = llama().eval(), torch.randint(3, 90, (1, 8))
    with swaprt.Pipeline(model, example=ids, rebalance=False):
        generate(3)
        count, where = each(generate(7) - generate(3), 4)
    assert count <= 7000, (count, where)
