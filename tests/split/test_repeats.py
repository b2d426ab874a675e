"""A recording that imitates repeated blocks equals one that runs them all."""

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


LEFT, SCALE = {}, [1]


class Block(nn.Module):
    def __init__(self, number, habit):
        super().__init__()
        self.number, self.habit, self.inner = number, habit, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gate", torch.tensor(number == 4 and habit == "reads_a_buffer"))

    def forward(self, x):
        y = self.inner(x).tanh()
        if self.habit == "leaks" or (self.habit == "leaks_by_number" and self.number == 4):
            LEFT[self] = y
        if self.habit == "counts_by_number" and self.number == 4:
            self.calls = getattr(self, "calls", 0) + 1
        for _ in range(SCALE[0] + bool(self.gate) + (self.habit == "draws" and bool(torch.rand(()) < 0.5))):
            y = self.inner(y)
        return x + y


class Stack(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.blocks = habit, nn.ModuleList(Block(number, habit) for number in range(DEPTH))
        if habit == "is_hooked":
            self.blocks[4].register_forward_hook(lambda module, _, output: LEFT.update({module: output}))
        if habit == "is_frozen":
            self.blocks[4].requires_grad_(False)

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            SCALE[0] = 1 + (self.habit == "reads_a_global" and number == 4)
            x = checkpoint(block, x, use_reentrant=False) if self.habit == "is_checkpointed" else block(x)
            if number == 3 and self.habit in ("has_glue", "detaches"):
                x = x.detach().requires_grad_() if self.habit == "detaches" else x.sin()
        return (x + LEFT.pop(self.blocks[4], 0)).square().mean()


HABITS = {  # with the fewest and the most imitations
    "none": (4, 4),
    "is_checkpointed": (4, 4),
    "has_glue": (1, 3),
    "is_frozen": (3, 3),
    "reads_a_buffer": (3, 3),
    "reads_a_global": (3, 3),
    "is_hooked": (0, 3),
    "detaches": (0, 3),
    "leaks": (0, 0),
    "leaks_by_number": (0, 0),
    "counts_by_number": (0, 0),
    "draws": (0, 0),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_block_that_differs_is_run(habit):
    fewest, most = HABITS[habit]
    assert fewest <= imitated(Stack(habit), lambda model, x: model(x), torch.randn(2, WIDTH)) <= most
    LEFT.clear()
