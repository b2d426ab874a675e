"""Weights files as people have them give the right numbers or a clear error, and exports reopen as they were."""

import json

import pytest
import torch
from nets import Net, mse, pairs
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from twins import shared_folder
from zoo import ZOO, hub, own_loss, text

import swaprt
from swaprt.errors import CheckpointError


def on_main(job, work):
    job._world.from_main("testing", None, lambda: work() and None)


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
        (good | eighth, r"last\.weight .* quantised \(F8_E4M3\)"),
        (good | {"first.bias": good["first.bias"].to(torch.int8)}, r"first\.bias .* quantised \(I8\)"),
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


@on_ranks(2)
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
    assert_close(reopened.state_dict(), saved.float().state_dict(), rtol=0, atol=0)
    assert reopened.generation_config.eos_token_id == [2, 5]


@on_ranks(2)
def test_a_peft_export_reopens_with_its_adapter(job):
    import peft

    auto, batch, base = hub().AutoModelForCausalLM, text(), ZOO["llama"][0]()
    with shared_folder(job) as folder:
        on_main(job, lambda: base.save_pretrained(folder))
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        model = peft.get_peft_model(auto.from_pretrained(folder), lora)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with swaprt.Pipeline(model, own_loss, example=batch, optimizer=optimizer) as pipe:
            pipe.step(batch)
            optimizer.step()
            pipe.export(folder / "out")
            logits = pipe(batch["input_ids"]).logits
        assert_close(auto.from_pretrained(folder / "out")(batch["input_ids"]).logits, logits)
