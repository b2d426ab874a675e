"""Dropping padding, running uneven microbatches by size, and cuts that the model cannot take."""

import copy
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from nets import Block, Net, mse, pairs
from ranks import on_cpus, on_ranks
from torch import nn
from twins import Twins, shared_folder
from zoo import DECODER, hub

import swaprt
from swaprt.batching.padding.masks import UNTRIMMED
from swaprt.batching.padding.proofs import Proofs
from swaprt.errors import UsageError
from swaprt.plan import ordering

LENGTHS = [5, 24, 9, 3, 17, 6, 12, 4]


def padded(side="right", lengths=LENGTHS, ignored=True, width=24):
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, 90, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100) if ignored else ids}


def labels_in(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def llama(**more):
    return hub().LlamaForCausalLM(hub().LlamaConfig(**DECODER | {"use_cache": False} | more))


def own_loss(model, batch):
    WIDTHS.append(batch["input_ids"].shape[1])
    return model(**batch).loss


WIDTHS = []
OPTIONS = {"padding": "attention_mask", "loss_weight": labels_in, "schedule": "auto"}


@on_ranks(2, slow=[1], side=["right", "left"], microbatches=[4, "auto", 3], replicas=[1, "auto"])
def test_the_numbers_are_those_of_the_padded_batch(job, side, microbatches, replicas):
    with Twins(llama, own_loss, padded(side), microbatches=microbatches, replicas=replicas, **OPTIONS) as twins:
        twins.train(padded(side), padded(side, LENGTHS[::-1]), padded(side, [30, 2, 2, 7, 7], width=30))
        twins.backward(padded(side), 0.5)
        twins.train(padded(side))
        twins.close(twins.pipe.evaluate(batch := padded(side)), twins.plain_loss(batch), "the loss without gradients")
        WIDTHS.clear()
        twins.pipe.step(batch)
        assert microbatches != 4 or min(WIDTHS) <= 7


@on_ranks(1, 2, rig="cpu", accumulating=[False, True], matters=["to the loss", "to a buffer"])
def test_rows_are_regrouped_only_until_the_model_begins_to_care(job, accumulating, matters):
    class Late(nn.Linear):
        def forward(self, x):
            if begun:
                self.mean.lerp_(x.detach().mean(0), 0.5)
            return super().forward(x - self.mean if matters == "to the loss" else x)

    def build():
        model = nn.Sequential(nn.Linear(1, 4), Late(4, 4), nn.Linear(4, 1))
        model[1].mean = nn.Buffer(torch.zeros(4))
        return model

    def loss_fn(model, batch):
        return model(batch["attention_mask"].sum(1, keepdim=True) / 9).square().mean()

    begun = False
    with Twins(build, loss_fn, padded(), microbatches=2, padding="attention_mask") as twins:
        twins.train(padded())
        assert twins.pipe._driver.planner.divider.trim.regroup
        twins.backward(padded(), 0.5) if accumulating else None
        begun = True
        twins.train(padded(), padded())
        twins.check_state_dict()


@on_ranks(2, rig="cpu")
def test_without_loss_weight_rows_stay_in_their_microbatches(job):
    with (
        pytest.warns(match="loss_weight"),
        Twins(llama, own_loss, padded(), padding="attention_mask", microbatches=4) as twins,
    ):
        twins.train(padded(), padded())
        assert not twins.pipe._driver.planner.divider.trim.regroup


@on_ranks(2, rig="cpu")
def test_dropout_does_not_hide_that_it_is_exact(job):
    with swaprt.Pipeline(llama(attention_dropout=0.5), own_loss, example=padded(), microbatches=4, **OPTIONS) as pipe:
        assert pipe.step(padded()).isfinite() and pipe._driver.planner.divider.trim.regroup


def gpt2():
    return hub().GPT2LMHeadModel(hub().GPT2Config(**DECODER, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def hidden(model, batch):
    return model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state


def beside(term):
    return lambda model, batch: own_loss(model, batch) + term(hidden(model, batch), batch)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 20}
LONG_ROPE |= {"short_factor": [1.0] * (HALF := DECODER["hidden_size"] // DECODER["num_attention_heads"] // 2)}
LONG_ROPE |= {"long_factor": [4.0] * HALF}
DEPENDING = {
    "pad tokens as labels": (llama, own_loss, {"ignored": False}),
    "learnt positions": (gpt2, own_loss, {"side": "left"}),
    "a mean over all positions": (llama, beside(lambda h, _: h.mean(1).square().mean()), {}),
    "a factor of zero": (llama, beside(lambda h, _: (0.0 * h).square().mean()), {}),
    "a hinge that is not reached": (llama, beside(lambda h, _: (h.abs() - 1e3).relu().mean()), {}),
    "a length": (llama, beside(lambda h, batch: (h[..., 0] * batch["attention_mask"]).sum() / h.shape[1] / 1e4), {}),
    "columns by their numbers": (
        llama,
        beside(lambda h, batch: (h[..., 0] * batch["attention_mask"])[:, 19:].sum()),
        {},
    ),
    "noise by the width": (
        llama,
        beside(lambda h, _: h[:, 0].mean() * h.new_empty(()).uniform_(*[h.shape[1]] * 2)),
        {},
    ),
    "long rotary positions": (lambda: llama(rope_parameters=dict(LONG_ROPE)), own_loss, {}),
    "the last position": (llama, beside(lambda h, _: h[:, -1].mean() / 1e4), {}),
    "a count of hits": (llama, beside(lambda h, batch: (h.argmax(-1) == batch["input_ids"]).float().mean()), {}),
}


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_it_stays_wherever_the_loss_may_depend_on_it(job):
    for name, (build, loss_fn, options) in DEPENDING.items():
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with Twins(build, loss_fn, padded(**options), microbatches=2, **OPTIONS | {"schedule": "1f1b"}) as twins:
                WIDTHS.clear()
                twins.train(padded(**options))
        assert set(WIDTHS) == {24}, name
        assert job.any(any("drops nothing" in str(warning.message) for warning in said)), name
    with pytest.raises(UsageError, match=r"padding='mask' must name.*attention_mask"):
        swaprt.Pipeline(llama(), own_loss, example=padded(), padding="mask")


@on_ranks(2, rig="cpu", what=["labels", "a penalty"])
def test_a_proof_holds_only_for_its_kind_of_batch_and_its_path(job, what):
    def loss_fn(model, batch):
        WIDTHS.append(batch["input_ids"].shape[1])
        output = model(**batch, output_hidden_states=True)
        return output.loss + output.hidden_states[-1].square().mean() if begun else output.loss

    begun = False
    with Twins(llama, loss_fn, padded(), microbatches=4, **OPTIONS) as twins, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        WIDTHS.clear()
        twins.train(padded())
        assert min(WIDTHS) < 12
        begun = what == "a penalty"
        twins.train(*[padded(ignored=begun)] * 2)
        begun = False
        twins.train(padded())


def classifier():
    return hub().BertForSequenceClassification(hub().BertConfig(**DECODER))


def experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "use_cache": False}
    return hub().Qwen3MoeForCausalLM(hub().Qwen3MoeConfig(**DECODER | sizes))


STOCK = {
    "SFTTrainer": (llama, {}),
    "SFTTrainer with adapters in bfloat16": (llama, {"bf16": True, "gradient_checkpointing": True}),
    "Trainer with GPT-2 in bfloat16": (gpt2, {"bf16": True}),
    "Trainer with eager attention": (lambda: llama(attn_implementation="eager"), {"label_smoothing_factor": 0.1}),
    "Trainer with experts": (experts, {}),
    "Trainer with a classifier": (classifier, {}),
    "DPOTrainer": (llama, {}),
    "DPOTrainer on long rows": (llama, {}),
}


@on_ranks(2, rig="cpu gpu", way=list(STOCK))
def test_stock_trainers_drop_it(job, way):
    import trl
    from test_trainers import lora, texts, tokenizer

    from swaprt.integrations.transformers import pipelined

    (build, settings), kind = STOCK[way], way.split()[0]
    batch = padded() | ({"labels": torch.arange(8) % 2} if "classifier" in way else {})
    given = {"train_dataset": [{key: value[row] for key, value in batch.items()} for row in range(8)]}
    if kind != "Trainer":
        data = texts("prompt", "completion") if kind == "SFTTrainer" else texts("prompt", "chosen", "rejected")
        data = (
            data.map(lambda row: {key: " ".join([text] * 60) for key, text in row.items()}) if "long" in way else data
        )
        given = {"train_dataset": data, "processing_class": tokenizer()}
        given |= {"peft_config": lora()} if "adapters" in way or kind == "DPOTrainer" else {}
    config = getattr(trl, kind.replace("Trainer", "Config")) if kind != "Trainer" else hub().TrainingArguments
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "bf16": False,
    } | settings
    with shared_folder(job) as folder:
        args = config(folder, **settings, use_cpu=on_cpus(job), save_strategy="no", disable_tqdm=True)
        trainer = pipelined(getattr(hub() if kind == "Trainer" else trl, kind), replicas=1)(build(), args=args, **given)
        with mock.patch.object(Proofs, "_margin", autospec=True, side_effect=noting(found := [])):
            trainer.train()
        with trainer.pipeline as pipe:
            assert pipe._driver.planner.divider.trim != UNTRIMMED, job._world.exchange("testing", list[str], found)


def noting(found, original=Proofs._margin):
    def margin(*args):
        try:
            found.append(str(result := original(*args)))
        except Exception:
            found.append(traceback.format_exc())
            raise
        return result

    return margin


@on_ranks(2, rig="cpu")
def test_the_plan_suggests_it_where_it_would_gain(job):
    for lengths, suggested in [(LENGTHS, True), ([24, 23] * 4, False)]:
        with swaprt.Pipeline(llama(), own_loss, example=padded(lengths=lengths), loss_weight=labels_in) as pipe:
            assert ('padding="attention_mask"' in str(pipe.plan)) == suggested


@on_ranks(2, slow=[3], schedule=["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_uneven_microbatches_run_by_size(job, schedule):
    def rows():
        return swaprt.Microbatches([padded(lengths=[n], width=n) for n in LENGTHS])

    with Twins(llama, own_loss, rows(), microbatches="auto", loss_weight=labels_in, schedule=schedule) as twins:
        twins.train(rows(), rows())
        WIDTHS.clear()
        twins.pipe.step(rows())
        assert list(dict.fromkeys(WIDTHS)) == [3, 5, 9, 17, 24, 12, 6, 4]


def test_replicas_get_even_loads_and_each_microbatch_once():
    draw = torch.Generator().manual_seed(0)
    for _ in range(100):
        sizes = torch.randint(1, 400, (12,), generator=draw).tolist()
        shares = ordering.shares(sizes, [4, 4, 4])
        loads = [sum(sizes[index] for index in share) for share in shares]
        assert sorted(sum(shares, [])) == list(range(12)) and max(loads) - min(loads) <= max(sizes)  # noqa: RUF017


@on_ranks(2, rig="cpu", rows=[5, 8, 3])
def test_an_automatic_cut_never_leaves_batch_norm_one_row(job, rows):
    model = Net(block=lambda: nn.Sequential(Block(), nn.BatchNorm1d(8, eps=0.1)))
    plain = copy.deepcopy(model)
    with swaprt.Pipeline(model, mse, example=(batch := pairs(rows))) as pipe:
        parts = zip(*(side.tensor_split(pipe.plan.microbatches) for side in batch), strict=True)
        expected = sum(F.mse_loss(plain(x), y) * len(x) / rows for x, y in parts)
        torch.testing.assert_close(pipe.step(batch), expected.detach())
        assert pipe.step(pairs(3)).isfinite()  # a short last batch
