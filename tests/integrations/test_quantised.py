"""LoRA on a bitsandbytes base moves, swaps and resumes with one process's numbers."""

import copy
import importlib.util

import pytest
import torch
from nets import Lm, mse, next_token, tokens
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import GROUPED, hub, own_loss, text

import swaprt
from swaprt.model.absent import is_away
from swaprt.support import objects, private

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


def scale_bytes(model):
    scales = [weight.quant_state.absmax for weight in model.parameters() if hasattr(weight, "quant_state")]
    with private.no_torch_function():
        return sum(scale.untyped_storage().nbytes() for scale in scales)


@pytest.mark.slow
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
        budget = {4: 620_000 if job.device.type == "cpu" else 800_000, 8: 950_000}[bits]
        options |= {"memory_budget": budget} if swaps else {}
        with Twins(build, own_loss, text(2, 4), adamw, **options) as twins:
            whole = quantised_bytes(twins.plain)
            twins.train(text(2, 4), text(2, 4))
            assert twins.pipe.plan.swaps == swaps
            assert 0 < quantised_bytes(twins.model) < (0.45 if swaps else 0.6) * whole
            assert bits == 8 or 0 < scale_bytes(twins.model) < 0.6 * scale_bytes(twins.plain)
            twins.pipe.reassign(split(3))
            twins.train(text(2, 4))
            twins.check_state_dict()
            assert_close(twins.model.state_dict(), twins.plain.state_dict(), check_device=False, rtol=2e-3, atol=1e-4)
            twins.pipe.save(folder / "run")
        with Twins(build, own_loss, text(2, 4), adamw, **options) as resumed:
            resumed.pipe.load(folder / "run")
            resumed.plain, resumed.plain_optimizers = twins.plain, twins.plain_optimizers
            resumed.train(text(2, 4))
            resumed.pipe.reassign(split(5))
            resumed.train(text(2, 4))
            assert any(map(is_away, resumed.model.parameters()))


def four_bits():
    import bitsandbytes as bnb

    def block():
        return nn.Sequential(
            bnb.nn.Linear4bit(256, 256, quant_type="nf4", compress_statistics=False), nn.LayerNorm(256)
        )

    return nn.Sequential(nn.Linear(256, 256), *(block() for _ in range(4))).to("cpu")


class Scales(private.TorchDispatchMode):
    """Notes the memory in which bitsandbytes' kernels find their scales."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.bitsandbytes.gemm_4bit.default and not private.is_fake(args[3]):
            self.seen.add(args[3].data_ptr())
        return operator(*args, **kwargs or {})


def branching(model, batch):
    loss = mse(model, batch)
    return loss if loss > 0 else -loss


def wide_pairs():
    return torch.randn(4, 256), torch.randn(4, 256)


def test_a_real_recording_uploads_the_scales_with_their_weight():
    """So a kernel must never get the model's own, which are on the host."""
    model = four_bits()
    with Scales() as scales:
        swaprt.profile(branching, model, wide_pairs())
    assert scales.seen and scales.seen.isdisjoint(block[0].weight.quant_state.absmax.data_ptr() for block in model[1:])


@on_ranks(2, rig="cpu")
def test_scales_are_lent_with_their_weights(job):
    with Twins(four_bits, branching, wide_pairs(), microbatches=2) as twins, shared_folder(job) as folder:
        twins.train(wide_pairs())
        assert twins.pipe.check(wide_pairs()) < 1e-4
        batch = wide_pairs()
        twins.close(twins.pipe.evaluate(batch), twins.plain_loss(batch), "a loss that is recorded on borrowed weights")
        twins.pipe.export(folder)
        files = [load_file(path) for path in folder.glob("*.safetensors")]
        exported = {key: value for file in files for key, value in file.items()}
        assert_close(exported, {key: value.cpu() for key, value in twins.plain.state_dict().items()})


@on_ranks(2, rig="cpu", masters=[True, False])
def test_an_optimizer_with_a_load_state_dict_of_its_own(job, masters):
    import bitsandbytes as bnb

    def run(saved=None):
        torch.manual_seed(0)
        model = Lm(2).to(torch.bfloat16 if masters else torch.float32)
        optimizer = bnb.optim.AdamW8bit(model.parameters())
        with swaprt.Pipeline(model, next_token, example=batch, optimizer=optimizer, master_weights=masters) as pipe:
            if saved is None:
                pipe.step(batch)
                optimizer.step()
            else:
                optimizer.load_state_dict(saved)
            assert set(optimizer.state) == {weight for _, weight in pipe.named_parameters()}
            return copy.deepcopy(optimizer.state_dict())

    batch = tokens()
    assert_close(run(saved := run())["state"], saved["state"], rtol=0, atol=0)


@on_ranks(slow=[2], rig="cpu")
def test_a_base_that_repacks_itself_at_its_first_evaluation(job):
    """bitsandbytes does so on CPUs with bfloat16 instructions."""
    with Twins(four_bits, mse, wide_pairs(), microbatches=2, tolerance=2e-2) as twins:
        twins.train(wide_pairs())
        for _ in range(2):
            twins.model.eval(), twins.plain.eval()
            twins.close(twins.pipe.evaluate(batch := wide_pairs()), twins.plain_loss(batch), "the evaluation")
            twins.pipe.reassign({"2": 1 - twins.pipe.placement["2"]})
