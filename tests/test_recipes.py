"""The code in docs/recipes.md, beside plain PyTorch."""

import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from ranks import ROOT, on_ranks
from torch import nn
from torch.testing import assert_close
from twins import sgd, shared_folder
from zoo import ZOO, hub, text

import swaprt

SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
RECIPES = {section.partition("\n")[0]: re.search(r"```python\n(.*?)```", section, re.S)[1] for section in SECTIONS}
llama = ZOO["llama"][0]


@contextlib.contextmanager
def following(title, job, model=None, **names):
    names |= {"swaprt": swaprt, "torch": torch, "nn": nn, "F": F, "job": job}
    names |= {} if model is None else {"model": model, "optimizer": sgd(model)}
    exec(RECIPES[title], names)
    with names["pipe"]:
        yield names


def trained(plain, loss_fn, batches):
    optimizer = sgd(plain)
    for batch in batches:
        loss_fn(plain, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return plain.state_dict()


def test_every_recipe_has_a_test():
    assert [title for title in RECIPES if f"test_{re.sub('[ -]', '_', title.lower())}" not in globals()] == []


@on_ranks(2)
def test_token_exact_accumulation(job):
    whole, model = text(12, 9), llama()
    whole["labels"] = whole["labels"].masked_fill(torch.rand(12, 9) < torch.rand(12, 1), -100)
    expected = trained(copy.deepcopy(model), lambda model, batch: model(**batch).loss, [whole])
    batches = [{key: value[rows] for key, value in whole.items()} for rows in torch.arange(12).split(4)]
    with following("Token-exact accumulation", job, model, batches=batches):
        assert_close(model.state_dict(), expected)


@pytest.mark.slow
@on_ranks(2)
def test_metrics(job):
    import torchmetrics

    model, batches = llama(), [text(4, 9), text(5, 9)]
    for batch in batches:
        batch["labels"] = batch["labels"].clamp(min=0)
        batch["labels"][0, 1:] = model(**batch).logits[0, :-1].argmax(-1)
    guesses = torch.cat([model(**batch).logits[:, :-1].argmax(-1) for batch in batches])
    right = guesses == torch.cat([batch["labels"][:, 1:] for batch in batches])
    with following("Metrics", job, model, batches=batches, torchmetrics=torchmetrics) as names:
        assert_close(names["accuracy"].compute(), right.float().mean())
        assert sum(result["right"] for result in names["results"]) == right.sum() > 0
        assert_close(torch.cat([result["guesses"] for result in names["results"]]), guesses)


@pytest.mark.slow
@on_ranks(2)
def test_distillation(job):
    teacher, model, batches = llama(), llama(), [text(4, 9), text(4, 9)]
    plain = copy.deepcopy(nn.ModuleDict({"teacher": teacher, "student": model}))
    with shared_folder(job) as folder:
        with following("Distillation", job, model, teacher=teacher, batches=batches, folder=folder) as names:
            trained(plain, names["loss_fn"], batches)
        assert_close(type(model).from_pretrained(folder).state_dict(), plain.student.state_dict())


@on_ranks(slow=[2])
def test_dpo(job):
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    plain = copy.deepcopy(model)
    batches = [{key: text(4, 9)["input_ids"] for key in ("chosen", "rejected")} for _ in range(2)]
    with following("DPO", job, model, batches=batches) as names:
        assert_close(model.state_dict(), trained(plain, names["loss_fn"], batches))
        assert all(value.any() for key, value in plain.state_dict().items() if "lora_B" in key)


@on_ranks(slow=[2])
def test_quantised_models(job):
    import peft

    base, batch = llama(), {"input_ids": (ids := text(4, 9)["input_ids"]), "labels": ids}
    with shared_folder(job) as folder:
        job._world.from_main("saving", None, lambda: base.save_pretrained(folder / "base"))
        given = {"transformers": hub(), "peft": peft, "name": folder / "base", "folder": folder / "run"}
        with following("Quantised models", job, batches=[batch] * 3, **given) as names:
            with names["model"].disable_adapter():
                before = names["pipe"].evaluate(batch)
            assert names["pipe"].evaluate(batch) < before
            names["pipe"].load(folder / "run")


@on_ranks(2)
def test_debugging(job):
    model, batch = llama(), {"input_ids": (ids := text(4, 9)["input_ids"]), "labels": ids}
    (plain := copy.deepcopy(model))(**batch).loss.backward()
    expected = {name: float(parameter.grad.norm()) for name, parameter in plain.named_parameters()}
    with following("Debugging", job, model, batches=[batch]) as names:
        assert names["norms"] == pytest.approx({name: expected[name] for name in names["norms"]}, rel=1e-3)
        assert 0 < len(names["norms"]) < len(expected)
