"""A recording that imitates repeated blocks equals one that runs them all."""

import contextvars
import dataclasses

import pytest
import torch
import zoo
from torch import nn
from torch.utils.checkpoint import checkpoint

from swaprt.model.anatomy import Anatomy
from swaprt.split.discovery import Discovery
from swaprt.state.findings import Findings
from swaprt.state.side_state import SideState

DEPTH, WIDTH = 7, 8


def imitated(model, function, batch, opened=(), findings=None):
    """How many layers are, in a record that is the same as without."""

    def record(in_full):
        given = Anatomy(model), torch.device("cpu"), function, batch, SideState(), set(opened), findings or Findings()
        discovery = Discovery(*given, _in_full=in_full)
        return dataclasses.asdict(discovery.record()), len(discovery._recorder.imitations)

    (quick, count), (full, none) = record(frozenset()), record(None)
    assert none == 0
    for own, other in zip(quick["visits"], full["visits"], strict=True):
        assert own == other
    assert quick == full
    return count


def deep(name, **settings):
    return zoo.stock(name, **settings)[0]()


DECODER = zoo.GROUPED | {"num_hidden_layers": DEPTH, "use_cache": False}
GPT2 = {"vocab_size": zoo.VOCABULARY, "n_embd": 32, "n_layer": DEPTH, "n_head": 4, "use_cache": False}
T5 = {"vocab_size": zoo.VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": DEPTH, "num_heads": 4}
VIT = zoo.VISION | {"num_hidden_layers": DEPTH, "problem_type": "single_label_classification"}
STOCK = {
    "gpt2": ("GPT2LMHeadModel", GPT2, zoo.text),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"sliding_window": 4}, zoo.text),
    "bert": ("BertForMaskedLM", zoo.DECODER | {"num_hidden_layers": DEPTH}, zoo.text),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0, "use_cache": False}, zoo.translation),
    "vit": ("ViTForImageClassification", VIT, zoo.images),
}


@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(own, marks=pytest.mark.slow) for own in list(STOCK)[1:])])
def test_stock_models(name):
    cls, settings, batches = STOCK[name]
    assert imitated(deep(cls, **settings), zoo.own_loss, batches()) >= 2


@pytest.mark.parametrize("way", ["lora", *(pytest.param(own, marks=pytest.mark.slow) for own in ("opened", "script"))])
def test_a_checkpointed_llama(way):
    import peft

    model = deep("LlamaForCausalLM", **DECODER)
    model.gradient_checkpointing_enable()
    if way == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], lora_dropout=0.1)).train()
    opened = ["model.layers.3"] * (way == "opened")
    assert imitated(model, zoo.own_loss, zoo.text(), opened, Findings(scripted=way == "script")) >= 3


LEFT, REPEATS, CHOSEN = {}, 1, contextvars.ContextVar("chosen", default=False)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.inner = number, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gate", torch.tensor([False, True]))

    def extra(self, y):
        """How many more products it takes."""
        return 0

    def forward(self, x):
        y = self.inner(x).tanh()
        for _ in range(REPEATS + bool(self.gate[0]) + self.extra(y)):
            y = self.inner(y)
        return x + y


def leak(block, y):
    LEFT[block] = y
    return 0


def count(block, y):
    block.calls = getattr(block, "calls", 0) + 1
    return 0


class Settings(dict):
    pass


EXTRAS = {
    "leaks": leak,
    "leaks_by_number": lambda block, y: block.number == 4 and leak(block, y),
    "counts_by_number": lambda block, y: block.number == 4 and count(block, y),
    "draws": lambda block, y: bool(torch.rand(()) < 0.5),
    "asks_its_parent": lambda block, y: block.parent[0].chosen,
    "asks_a_context": lambda block, y: CHOSEN.get(),
    "asks_its_dict": lambda block, y: vars(block)["number"] == 4,
    "asks_its_settings": lambda block, y: block.settings.chosen,
    "has_an_empty_list": lambda block, y: hasattr(block, "sink"),
    "uses_the_seconds_weight": lambda block, y: (y @ block.borrowed[0]).dim() - 2,
}


class Stack(nn.Module):
    def __init__(self, habit):
        super().__init__()
        kind = type("Kind", (Block,), {"extra": EXTRAS.get(habit, Block.extra)})
        self.habit, self.chosen, self.blocks = habit, False, nn.ModuleList(map(kind, range(DEPTH)))
        for block in self.blocks:
            block.parent, block.settings, block.borrowed = [self], Settings(), [self.blocks[1].inner.weight]
            block.settings.chosen = habit == "asks_its_settings" and block.number == 4
        if habit == "is_hooked":
            self.blocks[4].register_forward_hook(lambda module, _, output: LEFT.update({module: output}))
        self.blocks[4].requires_grad_(habit != "is_frozen")
        self.blocks[4].gate ^= habit == "reads_a_buffer"
        vars(self.blocks[4]).update({"sink": []} if habit == "has_an_empty_list" else {})

    def forward(self, x):
        global REPEATS
        for number, block in enumerate(self.blocks):
            REPEATS = 1 + (self.habit == "reads_a_global" and number == 4)
            CHOSEN.set(number == 4)
            self.chosen = self.habit == "asks_its_parent" and number == 4
            x = checkpoint(block, x, use_reentrant=False) if self.habit == "is_checkpointed" else block(x)
            if number == 3 and self.habit in ("has_glue", "detaches"):
                x = x.detach().requires_grad_() if self.habit == "detaches" else x.sin()
        return (x + LEFT.pop(self.blocks[4], 0)).square().mean()


HABITS = {  # with the fewest and the most imitations
    "none": (4, 4),
    "is_checkpointed": (4, 4),
    "has_glue": (1, 3),
    **dict.fromkeys(["is_frozen", "reads_a_buffer", "reads_a_global", "asks_its_settings"], (3, 3)),
    **dict.fromkeys(["is_hooked", "detaches", "has_an_empty_list"], (0, 3)),
}


@pytest.mark.parametrize("habit", EXTRAS | HABITS)
def test_a_block_that_differs_is_run(habit):
    fewest, most = HABITS.get(habit, (0, 0))
    assert fewest <= imitated(Stack(habit), lambda model, x: model(x), torch.randn(2, WIDTH)) <= most
    LEFT.clear()
