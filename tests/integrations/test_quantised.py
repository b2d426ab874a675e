"""LoRA on a bitsandbytes base moves, swaps and resumes with one process's numbers."""

import importlib.util

import pytest
import torch
from ranks import on_ranks
from twins import Twins, adamw, shared_folder
from zoo import GROUPED, hub, own_loss, text

from swaprt import objects, private
from swaprt.model.absent import is_away

pytestmark = [
    pytest.mark.skip(reason=f"needs {name}") for name in ("bitsandbytes", "peft") if not importlib.util.find_spec(name)
]
BITS = {
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    8: {"load_in_8bit": True},
}


def quantised_bytes(model):
    """In this process's memory, under any name."""
    owners = [module for module in model.modules() if type(module).__module__.startswith("bitsandbytes")]
    found = [tensor for module in owners for _, tensor in objects.reachable([vars(module), vars(module.weight)])]
    with private.no_torch_function():
        storages = [t.untyped_storage() for t in found if isinstance(t, torch.Tensor) and t.itemsize == 1]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@on_ranks(2, rig="cpu gpu", bits=list(BITS), swaps=[True, False])
def test_a_quantised_base(job, bits, swaps):
    import peft

    def build():
        settings = {"quantization_config": hub().BitsAndBytesConfig(**BITS[bits]), "device_map": {"": job.device}}
        base = hub().AutoModelForCausalLM.from_pretrained(folder / "base", **settings)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, config).train()

    def split(first):
        return {"": 0} | {f"*.layers.{n}": 1 for n in range(first, 8)} | {"*.model.norm": 1, "*.lm_head": 1}

    config = hub().LlamaConfig(**GROUPED | {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8})
    with shared_folder(job) as folder:
        original = hub().LlamaForCausalLM(config)
        job._world.from_main("saving", None, lambda: original.save_pretrained(folder / "base"))
        options = {"tolerance": 2e-3, "microbatches": 2, "placement": split(4)}
        options |= {"memory_budget": {4: 620_000, 8: 950_000}[bits]} if swaps else {}
        with Twins(build, own_loss, text(2, 4), adamw, **options) as twins:
            whole = quantised_bytes(twins.plain)
            twins.train(text(2, 4), text(2, 4))
            assert twins.pipe.plan.swaps == swaps
            assert 0 < quantised_bytes(twins.model) < (0.45 if swaps else 0.6) * whole
            twins.pipe.reassign(split(3))
            twins.train(text(2, 4))
            twins.check_state_dict()
            twins.pipe.save(folder / "run")
        with Twins(build, own_loss, text(2, 4), adamw, **options) as resumed:
            resumed.pipe.load(folder / "run")
            resumed.plain, resumed.plain_optimizers = twins.plain, twins.plain_optimizers
            resumed.train(text(2, 4))
            resumed.pipe.reassign(split(5))
            resumed.train(text(2, 4))
            assert any(map(is_away, resumed.model.parameters()))
