"""`generate` on a split model gives one process's tokens."""

import contextlib
import copy
import warnings

import architectures
import pytest
import torch
from ranks import on_ranks, worst_of
from torch import nn
from torch.testing import assert_close
from twins import Twins, cuts, shared_folder
from zoo import GROUPED, ZOO, hub, illustrated, lora, own_loss, speech, stock, text

import swaprt
from swaprt.split.shadows import Shadow
from swaprt.support import objects

WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 1.5},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "static": {"cache_implementation": "static"},
    "static beams": {"cache_implementation": "static", "num_beams": 2},
    "no cache": {"use_cache": False},
    "lookup": {"prompt_lookup_num_tokens": 2},
    "hidden states": {"output_hidden_states": True},
}


def prompts(device="cpu", size=3):
    """Padded on the left."""
    batch = text(size, 7)
    return {key: batch[key].flip(1).to(device) for key in ("input_ids", "attention_mask")}


def generation(inputs, **options):
    """The logits tell what tokens would hide: a model with random weights repeats itself."""

    def script(model):
        settings = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0} | options
        out = model.eval().generate(**inputs, return_dict_in_generate=True, output_logits=True, **settings)
        model.train()
        return [out[key] for key in ("sequences", "logits", "hidden_states") if key in out]

    return script


@on_ranks(3, 2, name=["llama", "gemma2", "t5", "whisper", "lora", "llava", "mamba", "gpt2", "mixtral"])
def test_every_way_between_steps_and_moves(job, name):
    build, loss_fn, batches = ZOO[name]
    inputs = {"whisper": speech, "llava": lambda: illustrated(True)}.get(name, prompts)()
    inputs.pop("labels", None)
    ways = ["greedy", "sampling", "beams", "static"] + ["static beams", "no cache", "hidden states"] * (name == "llama")
    with Twins(build, loss_fn, batches(), tolerance=1e-3) as twins:
        placements = list(cuts(twins.pipe.layers, job.world_size))
        for number, way in enumerate(ways):
            if way == "static" and name in ("mamba", "t5"):
                continue  # one process refuses it
            twins.both(generation(inputs, **WAYS[way]))
            if number < 2:
                twins.train(batches())
                twins.pipe.reassign(placements[len(placements) // (2 + number)])


@pytest.mark.slow
@on_ranks(2, rig="late gpu", way=["static", "beams", "sampling"])
def test_on_a_device(job, way):
    build, loss_fn, batches = ZOO["llama"]
    with Twins(build, loss_fn, batches(), tolerance=1e-3) as twins:
        twins.both(generation(prompts(job.device), disable_compile=True, **WAYS[way]))


@pytest.mark.slow
@on_ranks(2, way=["greedy", "static", "beams"], cut=["self_attn", "self_attn.v_proj"], head=[0, 1])
def test_cuts_inside_a_block(job, way, cut, head):
    build, loss_fn, batches = ZOO["gemma2"]
    later = ["self_attn.o_proj"] * (cut != "self_attn") + [cut, "post_*", "pre_*", "mlp"]
    pins = {"": 0, "model.layers.2": 1, "model.norm": 1, "lm_head": head} | {f"model.layers.1.{n}": 1 for n in later}
    with Twins(build, loss_fn, batches(), tolerance=1e-3, placement=pins) as twins:
        twins.both(generation(prompts(), **WAYS[way]))


@pytest.mark.slow
@on_ranks(2)
def test_no_cache_travels_and_no_token_is_recorded(job):
    with Twins(*stock("LlamaForCausalLM", **GROUPED | {"num_hidden_layers": 4})[:2], text()) as twins:
        twins.pipe.reassign({"": 0, "model.layers.[23]": 1, "model.norm": 1, "lm_head": 1})
        model, inputs = twins.model.eval(), prompts()
        model.generate(**inputs, max_new_tokens=1)
        deployment = twins.pipe._driver.deployment
        cache = model.generate(
            **inputs, max_new_tokens=9, min_new_tokens=9, return_dict_in_generate=True
        ).past_key_values
        assert twins.pipe._driver.deployment is deployment
        assert cache.get_seq_length() == 7 + 8
        assert [type(layer.keys) is not Shadow for layer in cache.layers] == [job.rank == 0] * 2 + [job.rank == 1] * 2
        assert sum(type(t) is not Shadow for t in objects.all_tensors(cache) if t.numel() > 1) == 4
        twins.pipe.reassign({"model.layers.2": 0})
        with pytest.raises(swaprt.SwaprtError, match=r"model\.layers\.2 has stored in a cache"), torch.no_grad():
            model(inputs["input_ids"][:, :1], past_key_values=cache)
        twins.both(generation(inputs))


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_a_cache_that_is_kept_on_the_model(job):
    def script(model):
        if not hasattr(model, "kept"):
            model.kept = hub().StaticCache(model.config, max_cache_len=12)
        model.kept.reset()
        return generation(inputs, past_key_values=model.kept)(model)

    with Twins(*ZOO["llama"][:2], text()) as twins, shared_folder(job) as folder:
        for _ in range(2):
            inputs = prompts()
            twins.both(script)
            twins.train(text())
        twins.pipe.save(folder)
        twins.pipe.load(folder)
        twins.both(script)


@pytest.mark.slow
@on_ranks(2, mode=["no_grad", "inference_mode", "enable_grad"])
def test_a_loop_of_the_scripts_own(job, mode):
    def script(model):
        with getattr(torch, mode)():
            out = model.eval()(prompts()["input_ids"])
            branch, logits = copy.deepcopy(out.past_key_values) if mode != "enable_grad" else None, []
            for _ in range(3):
                out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)
                logits.append(out.logits)
            if branch is not None:
                branch.crop(-2)
                logits.append(model(torch.ones(3, 1).long(), past_key_values=branch).logits)
            return logits

    with Twins(*ZOO["gpt2"][:2], text()) as twins:
        logits = twins.both(script)
        if mode == "enable_grad":
            with pytest.raises(swaprt.SwaprtError, match="cache that was filled with gradients on"):
                logits[-1].sum().backward()
        with torch.inference_mode():
            twins.both(generation(prompts(), **WAYS["static beams"]))
        twins.both(generation(prompts(size=1), **WAYS["lookup"]))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, x, cache):
        cache["past"] = x if "past" not in cache else torch.cat([cache["past"], x], 1)
        cache["steps"] = cache.get("steps", 0) + 1
        return self.mix(cache["past"].mean(1, keepdim=True)) + x * cache["steps"]


class OwnDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.blocks = nn.ModuleList(Remembering() for _ in range(4))

    def forward(self, ids, caches=None):
        x = self.embed(ids)
        for block, cache in zip(self.blocks, caches or [{} for _ in self.blocks], strict=True):
            x = block(x, cache)
        return self.head(x)

    @torch.no_grad()
    def generate(self, ids, after_token=lambda: None):
        caches, drawn = [{} for _ in self.blocks], [ids]
        for _ in range(6):
            drawn.append(torch.multinomial(self(drawn[-1], caches)[:, -1].softmax(-1), 1))
            after_token()
        return torch.cat(drawn, 1), torch.tensor([cache["steps"] for cache in caches])


@on_ranks(2, 3, culprit=[0, 1])
def test_a_decoder_of_the_users_own_and_an_exception_between_its_tokens(job, culprit):
    def fail():
        if job.rank == culprit:
            raise KeyError("on purpose")

    ids = torch.randint(0, 16, (4, 3))
    with Twins(OwnDecoder, lambda model, ids: model(ids).square().mean(), ids) as twins:
        with pytest.raises(KeyError if job.rank == culprit else swaprt.SwaprtError, match="on purpose"):
            twins.model.generate(ids, fail)
        torch.manual_seed(3)
        twins.both(lambda model: model.generate(ids))
        torch.manual_seed(job.rank)
        tokens = twins.model.generate(ids)[0].tolist()
        assert job._world.exchange("testing", object, str(tokens)) == [str(tokens)] * job.world_size


@on_ranks(slow=[2])
def test_stopping_criteria_and_a_compiled_static_cache(job):
    class Even(hub().StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return (ids[:, -1] % 2 == 0) & (ids.shape[1] > 8)

    compiling = hub().CompileConfig(backend="eager", mode=None)
    compiling._compile_all_devices = True
    with Twins(lora, own_loss, text()) as twins:
        stopping = {"stopping_criteria": [Even()], "min_new_tokens": 0, "max_new_tokens": 20}
        twins.both(generation(prompts(), **WAYS["sampling"], **stopping))
        inputs = prompts()
        expected = generation(inputs, **WAYS["static"])(twins.plain)
        assert_close(generation(inputs, compile_config=compiling, **WAYS["static"])(twins.model), expected)


def generating(name):
    """A tiny model of this architecture, its inputs, and the ways in which one process generates with it."""
    for auto in ("AutoModelForSeq2SeqLM", "AutoModelForCausalLM"):
        for config in architectures.configs(name):
            with contextlib.suppress(Exception):
                with torch.device("meta"):
                    if (
                        sum(p.numel() for p in getattr(hub(), auto).from_config(config).parameters())
                        > architectures.LARGEST
                    ):
                        continue
                model, inputs, ways = getattr(hub(), auto).from_config(config).float().eval(), prompts(), {}
                extra = {"decoder_start_token_id": 1} if config.is_encoder_decoder else {}
                example = inputs | ({"decoder_input_ids": inputs["input_ids"]} if extra else {})
                model(**example)
                for way in ("greedy", "beams", "static"):
                    with contextlib.suppress(Exception):
                        ways[way] = extra | WAYS[way], generation(inputs, **extra, **WAYS[way])(copy.deepcopy(model))
                if "greedy" in ways:
                    return model, inputs, example, ways
    return None


def tokens_match(name):
    """ "equal", "refused" or None if it does not shrink. If it differs, this raises."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (found := generating(name)) is None:
            return None
        model, inputs, example, ways = found
        try:
            with swaprt.Pipeline(model, example=example) as pipe:
                assert len(set(pipe.placement.values())) == 2
                for options, expected in ways.values():
                    assert_close(generation(inputs, **options)(model), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
        except (swaprt.errors.SplitError, swaprt.errors.PlacementError) as error:
            return f"refused: {error}"
    return "equal"


@on_ranks(slow=[2], rig="cpu", name=["jamba", "qwen3_next", "rwkv"])
def test_unusual_caches(job, name):
    assert tokens_match(name) == "equal"


@on_ranks(slow=[2], rig="cpu")
def test_all_architectures(job):
    auto = hub().models.auto.modeling_auto
    names = sorted({*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swaprt.driver.calibration.ROUNDS", 1)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        outcomes = {name: worst_of(job, lambda name=name: tokens_match(name)) for name in names}
    assert not {name: fault for name, (_, fault) in outcomes.items() if fault}
    assert sum(outcome == "equal" for outcome, _ in outcomes.values()) >= 180
