"""How many Python calls swaprt's own code makes on a 30-layer Llama. No feature may add many."""

import collections
import sys
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from zoo import DECODER, hub

import swaprt

SOURCE = str(Path(swaprt.__file__).parent)


def calls_in(work):
    counts = collections.Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            counts[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return counts


def llama():
    return hub().LlamaForCausalLM(hub().LlamaConfig(**DECODER | {"num_hidden_layers": 30}))


def own_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def each(counts, many):
    return counts.total() / many, [(name, count // many) for name, count in counts.most_common(45)]


@on_ranks(2, rig="cpu")
def test_calls_for_a_microbatch(job):
    model, ids = llama(), torch.randint(3, 90, (8, 8))
    optimizer, halves = torch.optim.SGD(model.parameters()), {"": 0, "model.layers.1[5-9]": 1, "model.layers.2?": 1}
    options = {"microbatches": 8, "placement": halves | {"model.norm": 1, "lm_head": 1}, "rebalance": False}
    with swaprt.Pipeline(model, own_loss, example=ids, optimizer=optimizer, **options) as pipe:
        found = []
        for _ in range(4):  # some steps are timed
            found.append(each(calls_in(lambda: pipe.step(ids)), 8))
            optimizer.zero_grad()
    assert min(found)[0] <= 1200, min(found)


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_calls_for_a_generated_token(job):
    def generate(count):
        return calls_in(lambda: model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False))

    model, ids = llama().eval(), torch.randint(3, 90, (1, 8))
    with swaprt.Pipeline(model, example=ids, rebalance=False):
        generate(3)
        calls, where = each(generate(7) - generate(3), 4)
    assert calls <= 5000, (calls, where)
