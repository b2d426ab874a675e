"""Weights files as people have them give the right numbers or a clear error, and exports reopen as they were."""

import json

import pytest
import torch
from nets import Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from twins import shared_folder
from zoo import GROUPED, ZOO, hub, own_loss, text

import swaprt
from swaprt.checkpoint.export import export_checkpoint
from swaprt.errors import CheckpointError


def on_main(job, work):
    job._world.from_main("testing", bool, lambda: work() is None)


def read(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def empty_like(model):
    with torch.device("meta"):
        return type(model)(model.config)


def state_from(job, files):
    def write():
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content)) if ".json" in name else save_file(content, folder / name)

    with shared_folder(job) as folder:
        on_main(job, write)
        with swaprt.Pipeline(Net(count=1), mse, example=pairs(), weights=folder) as pipe:
            return dict(pipe.state_dict())


@on_ranks(2)
def test_what_would_be_read_wrongly_is_refused(job):
    good = Net(count=1).state_dict()
    eighth = {"last.weight": good["last.weight"].to(torch.float8_e4m3fn), "last.weight_scale_inv": torch.ones(1)}
    for tensors, why in (
        (good | eighth, r"last\.weight .* quantised \(float8 with scales\)"),
        (good | {"first.bias": good["first.bias"].to(torch.int8)}, r"first\.bias .* quantised \(integers\)"),
        ({f"{copy}.{key}": value.clone() for copy in ("net", "ema") for key, value in good.items()}, "model twice"),
    ):
        with pytest.raises(CheckpointError, match=why):
            state_from(job, {"model.safetensors": tensors})


@on_ranks(2)
def test_the_index_decides_between_shards(job):
    new, old = Net(count=1).state_dict(), Net(count=1).state_dict()
    homes = {key: "a.safetensors" if "weight" in key else "b.safetensors" for key in new}
    files = {home: {key: (new if homes[key] == home else old)[key] for key in new} for home in set(homes.values())}
    state = state_from(job, files | {"model.safetensors.index.json": {"weight_map": homes}})
    assert_close(state, dict(new) if job.is_main else {})


@on_ranks(slow=[2])
def test_converted_keys_in_and_a_current_description_out(job):
    saved, auto, batch = ZOO["mixtral"][0]().bfloat16(), hub().AutoModelForCausalLM, text()
    saved.generation_config.eos_token_id = [2, 5]
    with shared_folder(job) as folder:
        on_main(job, lambda: saved.save_pretrained(folder))
        assert not load_file(folder / "model.safetensors").keys() >= saved.state_dict().keys()
        with torch.device("meta"):
            model = auto.from_config(hub().AutoConfig.from_pretrained(folder)).float()
        model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
        with swaprt.Pipeline(model, own_loss, example=batch, weights=folder) as pipe:
            pipe.export(folder / "out")
        reopened = auto.from_pretrained(folder / "out")
        assert_close(read(folder / "out"), {key: value.float() for key, value in read(folder).items()})
    assert_close(reopened.state_dict(), saved.float().state_dict(), rtol=0, atol=0)
    assert reopened.generation_config.eos_token_id == [2, 5]


@on_ranks(slow=[2], name=["mixtral", "gpt2", "llava"])
def test_lora_on_the_meta_device_and_its_exports(job, name):
    import peft

    build, _, batches = ZOO[name]
    base, batch = build(), batches()
    targets = ["c_attn"] if name == "gpt2" else ["q_proj", "o_proj"]
    lora = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["input_layernorm", "ln_f"])
    with shared_folder(job) as folder:
        on_main(job, lambda: base.save_pretrained(folder))
        with torch.device("meta"):
            model = peft.get_peft_model(empty_like(base), lora)
        optimizer = torch.optim.SGD(model.parameters(), lr=2)
        with swaprt.Pipeline(model, own_loss, example=batch, optimizer=optimizer, weights=folder) as pipe:
            for key, value in model.state_dict().items():
                assert "lora_B" not in key or not value.any()
                assert "lora_A" not in key or 0.5 < value.abs().max() * value.shape[1] ** 0.5 <= 1
            assert_close(model(**batch).logits, base(**batch).logits)
            for _ in range(2):
                pipe.step(batch)
                optimizer.step()
            logits = model(**batch).logits.detach()
            assert not torch.allclose(logits, base(**batch).logits, atol=1e-3)
            pipe.export(folder / "adapter")
            pipe.export(folder / "merged", merge=True)
            pipe.save(folder / "checkpoint", frozen=False)
        on_main(job, lambda: export_checkpoint(folder / "checkpoint", folder / "offline"))
        assert {path.name for path in (folder / "adapter").iterdir()} == {
            "adapter_config.json",
            "adapter_model.safetensors",
        }
        assert read(folder / "merged").keys() >= read(folder).keys()
        assert_close(type(base).from_pretrained(folder / "merged")(**batch).logits, logits)
        for adapter in ("adapter", "offline"):
            reopened = peft.PeftModel.from_pretrained(type(base).from_pretrained(folder), folder / adapter)
            assert_close(reopened(**batch).logits, logits)
        again = peft.get_peft_model(type(base).from_pretrained(folder), lora)
        with swaprt.Pipeline(again, example=batch, weights=folder / "adapter") as pipe:
            assert_close(again(**batch).logits, logits)


@pytest.mark.slow
@on_ranks(2, rig="cpu", way=["untying", "untying with a saved head", "a saved head", "untying from a bin file"])
def test_a_tied_head_that_the_file_has_once(job, way):
    import accelerate
    import peft

    def adapted(model):
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(model, lora) if "head" in way else model

    def trained(model, **options):
        optimizer = torch.optim.SGD([(n, p) for n, p in model.named_parameters() if "lora" not in n], lr=1)
        with swaprt.Pipeline(model, own_loss, example=batch, optimizer=optimizer, **options) as pipe:
            for _ in range(2):
                pipe.step(batch)
                optimizer.step()
            group = optimizer.param_groups[0]
            assert list(map(model.get_parameter, group["param_names"])) == group["params"]
            return model(**batch).logits.detach(), len(group["params"])

    def write():
        torch.save(base.state_dict(), weights) if "bin" in way else base.save_pretrained(weights)

    config, batch = hub().LlamaConfig(**GROUPED, tie_word_embeddings=True), text()
    base = hub().LlamaForCausalLM(config)
    with shared_folder(job) as folder:
        weights = folder / "model.bin" if "bin" in way else folder
        on_main(job, write)
        with accelerate.init_empty_weights() if "untying" in way else torch.device("meta"):
            model = adapted(hub().LlamaForCausalLM(config))
        assert_close(trained(model, weights=weights), trained(adapted(base)))


@pytest.mark.slow
@on_ranks(2, rig="cpu", name=["t5", "gpt2"], way=["meta", "untying", "cpu"])
def test_a_head_of_its_own_under_a_configuration_that_ties_it(job, name, way):
    import accelerate

    build, _, batches = ZOO[name]
    saved, batch = build(), batches()
    saved.lm_head.weight = torch.nn.Parameter(torch.randn_like(saved.lm_head.weight))
    with shared_folder(job) as folder:
        on_main(job, lambda: saved.save_pretrained(folder))
        with accelerate.init_empty_weights() if way == "untying" else torch.device(way):
            model = type(saved)(saved.config)
        optimizers = [torch.optim.SGD(own.parameters(), lr=0.1) for own in (model, saved)]
        with swaprt.Pipeline(model, example=batch, optimizer=optimizers[0], weights=folder) as pipe:
            for own, optimizer in zip((model, saved), optimizers, strict=True):
                own_loss(own, batch).backward()
                optimizer.step()
            pipe.export(folder / "out")
        assert_close(type(saved).from_pretrained(folder / "out").state_dict(), saved.state_dict())


@on_ranks(2, rig="cpu")
def test_two_values_for_one_weight_of_a_plain_model_are_refused(job):
    with shared_folder(job) as folder:
        on_main(job, lambda: save_file(Lm(tied=False).state_dict(), folder / "model.safetensors"))
        with pytest.raises(CheckpointError, match=r"and head\.weight are one weight"):
            swaprt.Pipeline(Lm(tied=True), next_token, example=tokens(), weights=folder)


@on_ranks(2, form=["shards", "one", "old", "nested", "compiled", "links"])
def test_files_that_torch_has_saved(job, form):
    def write():
        if form == "shards":
            homes = {key: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, key in enumerate(state)}
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
            for home in set(homes.values()):
                torch.save({key: state[key] * (homes[key] == home) for key in state}, folder / home)
        elif form == "links":
            save_file(state, folder / "3f9a")
            (folder / "model.safetensors").symlink_to("3f9a")
        else:
            contents = {
                "nested": {"epoch": 3, "state_dict": state},
                "compiled": {f"_orig_mod.{k}": v for k, v in state.items()},
            }
            torch.save(
                contents.get(form, state), folder / "pytorch_model.bin", _use_new_zipfile_serialization=form != "old"
            )

    state = dict(Net().state_dict())
    with shared_folder(job) as folder:
        on_main(job, write)
        with swaprt.Pipeline(model := Net(), mse, example=pairs(), weights=folder):
            assert_close(dict(model.state_dict()), state)


@on_ranks(2)
def test_a_file_that_would_run_code_or_is_cut_short(job):
    def write():
        torch.save(Net(), folder / "module.pt")
        torch.save(Net().state_dict(), folder / "short.bin")
        (folder / "short.bin").write_bytes((folder / "short.bin").read_bytes()[:2000])
        (folder / "empty.bin").touch()

    with shared_folder(job) as folder:
        on_main(job, write)
        reasons = {"module.pt": "would run code", "short.bin": "Cannot read", "empty.bin": "Cannot read|is damaged"}
        for file, why in reasons.items():
            with pytest.raises(CheckpointError, match=why):
                swaprt.Pipeline(Net(), mse, example=pairs(), weights=folder / file)


@pytest.mark.slow
@on_ranks(2)
def test_a_file_with_a_base_model_only(job):
    whole = ZOO["llama"][0]()
    with shared_folder(job) as folder:
        on_main(job, lambda: whole.model.save_pretrained(folder))
        with pytest.warns(UserWarning, match="lacks lm_head.weight, which start at random"):
            pipe = swaprt.Pipeline(model := empty_like(whole), own_loss, example=text(), weights=folder)
        with pipe:
            assert_close(model.model.state_dict(), whole.model.state_dict())
            assert 0.015 < model.state_dict()["lm_head.weight"].std() < 0.025


@pytest.mark.slow
@on_ranks(3, 2)
def test_one_part_is_exported_as_a_model_of_its_own(job):
    def loss_fn(both, batch):
        return (both.student(**batch).logits - both.teacher(**batch).logits).square().mean()

    both, batch = torch.nn.ModuleDict({"teacher": ZOO["llama"][0](), "student": ZOO["gpt2"][0]()}), text()
    expected = {key: value.clone() for key, value in both.student.state_dict().items()}
    with swaprt.Pipeline(both, loss_fn, example=batch) as pipe, shared_folder(job) as folder:
        pipe.export(folder, module=both.student)
        assert read(folder).keys() == expected.keys()
        assert_close(dict(hub().AutoModelForCausalLM.from_pretrained(folder).state_dict()), expected)
        for options, why in (({"module": Net()}, "part of the pipeline's model"), ({"merge": True}, "with adapters")):
            with pytest.raises(swaprt.SwaprtError, match=why):
                pipe.export(folder, **options)
