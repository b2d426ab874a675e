"""Models from transformers, PEFT and diffusers give the numbers of one process, wherever they are cut."""

import pytest
import torch
from ranks import on_ranks
from twins import Twins
from zoo import ZOO, hub, illustrated, no_dropout, own_loss, text

import swaprt
from swaprt.driver.driver import Driver
from swaprt.model.absent import is_away


@on_ranks(2, slow=[3], name=list(ZOO))
def test_every_cut(job, name):
    build, loss_fn, make_batch = ZOO[name]
    with Twins(build, loss_fn, make_batch(), tolerance=1e-3 if name == "resnet" else 1e-4) as twins:
        assert set(twins.pipe.placement.values()) == set(range(job.world_size))
        twins.train(make_batch(), make_batch())
        twins.at_every_cut(make_batch)


@on_ranks(2)
def test_a_cache_that_nobody_reads_opens_no_layer(job):
    build, loss_fn, make_batch = ZOO["llama"]
    with Twins(build, loss_fn, make_batch(), placement={"model.layers.*": 1, "model.embed_tokens": 0}) as twins:
        blocks = [f"model.layers.{index}" for index in range(3)]
        assert twins.pipe.layers == ["model.embed_tokens", *blocks, "model.norm", "lm_head"]


@on_ranks(slow=[2])
def test_microbatches_with_and_without_images_in_one_step(job):
    build, loss_fn, _ = ZOO["llava"]
    with Twins(build, loss_fn, illustrated(False)) as twins:
        twins.at_every_cut(lambda: swaprt.Microbatches(map(illustrated, (False, True, False))))


@on_ranks(slow=[2])
def test_router_loss_above_frozen_layers(job):
    def build():
        model = ZOO["mixtral_router"][0]().requires_grad_(False)
        model.model.layers[-1].requires_grad_(True)
        return model

    with Twins(build, own_loss, text()) as twins:
        twins.at_every_cut(text)


@pytest.mark.slow
@on_ranks(2, rig="cpu", checkpointed=[False, True], schedule=["1f1b", "zero-bubble"])
def test_lora_on_fused_experts(job, checkpointed, schedule):
    """PEFT parametrizes their weights anew in each call."""
    import peft

    def build():
        base, names = ZOO["mixtral"][0](), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        if checkpointed:
            base.gradient_checkpointing_enable()
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=names, init_lora_weights=False)
        return peft.get_peft_model(base, config).train()

    with Twins(build, own_loss, text(), schedule=schedule) as twins:
        twins.train(text(), text())
        assert not twins.pipe._driver.blueprint.written
        twins.at_every_cut(text)


def continued(model, batch):
    ids = batch["input_ids"]
    cache = model(input_ids=ids[:, :3], use_cache=True).past_key_values
    return model(input_ids=ids[:, 3:], past_key_values=cache, labels=ids[:, 3:]).loss


@on_ranks(slow=[2], how=["reused", "prefix"])
def test_caches_that_are_read(job, how):
    import peft

    def build():
        model = ZOO["gpt2"][0]()
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(model, config).train() if how == "prefix" else model

    with Twins(build, own_loss if how == "prefix" else continued, text()) as twins:
        twins.at_every_cut(text)


@on_ranks(2, reentrant=[False, True])
def test_the_models_own_checkpointing(job, reentrant):
    def build():
        model = ZOO["llama"][0]()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    with Twins(build, own_loss, text()) as twins:
        assert "model.layers.1" in twins.pipe.layers  # it cannot be cut, so opening it gains nothing
        twins.at_every_cut(text)


@on_ranks(2)
def test_outputs(job):
    build, loss_fn, make_batch = ZOO["gpt2"]
    with Twins(build, loss_fn, make_batch()) as twins:
        twins.train(make_batch())
        model, batch = twins.model.eval(), hub().BatchEncoding(text(7, 5))
        assert model.device == job.device
        for options in ({}, {"output_hidden_states": True}):
            output = twins.pipe(**batch.to(model.device), **options)
            expected = twins.plain.eval()(**batch, **options)
            assert type(output) is type(expected)
            assert output.past_key_values is None
            for key in ("loss", "logits", "hidden_states"):
                torch.testing.assert_close(getattr(output, key), getattr(expected, key), atol=1e-5, rtol=1e-4)
        model.train(), twins.plain.train()
        twins.train(batch)


def distilgpt2():
    config = no_dropout(hub().AutoConfig.from_pretrained("distilbert/distilgpt2"))
    return hub().AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", config=config).train()


@on_ranks(slow=[1, 2, 4])
def test_pretrained_distilgpt2(job):
    from pydoc_data.topics import topics

    tokenizer = hub().AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    lines = [line for line in topics["assignment"].splitlines() if len(line) > 20]
    batches = [tokenizer(lines[i : i + 4], padding=True, return_tensors="pt") for i in (4, 8, 0)]
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    def count(batch):
        return (batch["labels"][:, 1:] != -100).sum()

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=1e-3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Driver, "calibrate", lambda _: None)  # the cut must not depend on a busy machine's timings
        options = {"microbatches": 2, "loss_weight": count, "schedule": "1f1b"}
        # Its plain gradients are further than this from those in float64, and the head's chunks round otherwise.
        twins = Twins(distilgpt2, own_loss, batches[0], optimizer, 5e-4, **options)
    with twins:
        with torch.no_grad():  # the exact mean over tokens, as if there were no microbatches
            twins.close(twins.pipe.evaluate(batches[0]), own_loss(twins.plain, batches[0]), "loss")
        twins.train(*batches)
        twins.check_state_dict()
        model, placement = twins.model, twins.pipe.placement
        assert model.lm_head.weight is model.transformer.wte.weight
        for name, parameter in model.transformer.h.named_parameters(prefix="transformer.h"):
            rank = next(rank for layer, rank in placement.items() if name.startswith(f"{layer}."))
            assert is_away(parameter) == (rank != job.rank)
            with torch._C.DisableTorchFunction():
                assert parameter.untyped_storage().nbytes() == (parameter.nbytes if rank == job.rank else 4)
        if job.world_size == 2:  # the head weighs about five blocks, so it has at most two for company
            assert {placement.get(f"transformer.h.{index}", 0) for index in range(4)} == {0}


@on_ranks(slow=[2], rig="cpu")
def test_lora_on_an_8_bit_pretrained_model(job):
    import peft

    def build():
        eight_bits = hub().BitsAndBytesConfig(load_in_8bit=True)
        base = hub().AutoModelForCausalLM.from_pretrained(name, quantization_config=eight_bits, dtype=torch.float32)
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lines = ["The river runs past the old mill.", "She opened the window at dawn."]
    ids = torch.tensor([hub().AutoTokenizer.from_pretrained(name)(line).input_ids[:7] for line in lines])
    batch = {"input_ids": ids, "labels": ids}
    with Twins(build, own_loss, batch, microbatches=2, tolerance=1e-3) as twins:
        twins.train(batch)
        assert twins.pipe.check(batch) < 1e-3
        twins.pipe.reassign({"*.layers.1": 1})
        twins.train(batch)
