"""`swaprt.deferred()` gives the values that the library would, and each rank reads only its own."""

import copy
import subprocess
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import GROUPED, hub, own_loss, text

import swaprt
from swaprt.driver import deploy
from swaprt.driver.planner import Planner
from swaprt.errors import CheckpointError, PlacementError
from swaprt.loading import deferral, loaders
from swaprt.loading.files import TensorFiles
from swaprt.plan.revise import Change
from swaprt.swap.tiers import Disk
from swaprt.weights import store

SIZES = GROUPED | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6}
FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
QUANTISED = {"4 bits": FOUR, "twice": FOUR | {"bnb_4bit_use_double_quant": True}, "8 bits": {"load_in_8bit": True}}


def save(folder, model=None, **sizes):
    model = model or hub().LlamaForCausalLM(hub().LlamaConfig(**SIZES | sizes)).bfloat16()
    with mock.patch("torch.distributed.is_initialized", lambda: False):
        model.save_pretrained(folder, max_shard_size="1MB")
    return folder


def load(folder, bits=None, **options):
    if bits:
        options["quantization_config"] = hub().BitsAndBytesConfig(**QUANTISED[bits])
    return hub().AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def with_lora(base, **more):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **more)
    return peft.get_peft_model(base, config).train()


def for_k_bits(base):
    import peft

    return with_lora(peft.prepare_model_for_kbit_training(base))


def resized(base):
    base.resize_token_embeddings(101)
    with torch.no_grad():
        base.model.layers[1].mlp.up_proj.weight.data[0] = 1.0
    return with_lora(base, modules_to_save=["lm_head"], use_dora=True)


def second_is_deferred(make):
    """`Twins` builds the plain model first."""
    contexts = iter([torch.enable_grad, swaprt.deferred])

    def build():
        with next(contexts)():
            return make()

    return build


def counting_reads():
    return mock.patch.object(TensorFiles, "read", autospec=True, side_effect=TensorFiles.read)


WAYS = {
    "4 bits": lambda folder: for_k_bits(load(folder, "4 bits", dtype=torch.bfloat16)),
    "cast": lambda folder: load(folder).train(),
    "converted later": lambda folder: with_lora(load(folder, dtype="auto").float()),
    "resized": lambda folder: resized(load(folder)),
    "twice": lambda folder: with_lora(load(folder, "twice")),
    "8 bits": lambda folder: with_lora(load(folder, "8 bits")),
    "quantised already": lambda folder: with_lora(load(folder)),
    "tied": lambda folder: load(folder).train(),
}


@on_ranks(2, rig="cpu late gpu", way=list(WAYS))
def test_the_values_are_the_librarys_and_a_rank_reads_its_own(job, way):
    if job.device.type != "cpu" and way not in ("cast", "tied"):
        return
    with shared_folder(job) as root:
        folder = save(root / str(job.rank), tie_word_embeddings=way == "tied")
        if way == "quantised already":
            folder = save(root / f"{job.rank} small", load(folder, "twice"))
        build, halves = (
            second_is_deferred(lambda: WAYS[way](folder)),
            {"": 0, "*layers.[345]": 1, "*model.norm": 1, "*lm_head": 1},
        )
        with counting_reads() as read:
            twins = Twins(build, own_loss, text(2, 4), adamw, 2e-3, microbatches=2, placement=halves)
        with twins:
            layers = {int(key.split(".")[2]) for (_, _, key), _ in read.call_args_list if key.endswith("o_proj.weight")}
            assert layers == {3 * job.rank + number for number in range(3)}
            twins.train(text(2, 4))
            twins.pipe.reassign({"*layers.2": 1})
            twins.train(text(2, 4))
            assert_close(twins.model.state_dict(), twins.plain.state_dict(), check_device=False, rtol=2e-3, atol=1e-4)


@on_ranks(2, rig="cpu late", way=["cast", "tied"], refused=[False, True])
def test_weights_that_the_timings_move_are_read_again_and_not_held_twice(job, way, refused):
    def retimed(planner, old, _):
        other = {unit: 1 - rank for unit, rank in old.plan.placement.items()}
        return old, planner.changed(old, Change(pins=other))

    def carry(world, parcels, pack, carry=store.carry):
        carried.extend(parcels)
        return carry(world, parcels, pack)

    def check_room(problem, old, new):
        if refusals and not all(old):
            raise refusals.pop()

    carried, refusals, halves = [], [PlacementError()] * refused, {"": 0, "*layers.[345]": 1, "*model.norm": 1}
    with (
        shared_folder(job) as root,
        mock.patch.object(Planner, "retimed", retimed),
        mock.patch.object(store, "carry", carry),
        mock.patch.object(deploy, "_check_room", check_room),
    ):
        folder = save(root / str(job.rank), tie_word_embeddings=way == "tied")
        build = second_is_deferred(lambda: load(folder))
        with Twins(build, own_loss, text(2, 4), adamw, 2e-3, microbatches=2, placement=halves) as twins:
            assert twins.pipe.placement["model.layers.0"] == (not refused) and not carried
            twins.train(text(2, 4), text(2, 4))
            twins.check_state_dict()


def is_unread(model):
    return all(map(deferral.pending_of, model.parameters()))


def values_of(model):
    return {key: value + 0 for key, value in model.state_dict().items()}


@pytest.mark.parametrize("bits", [None, "4 bits", "twice"])
@pytest.mark.parametrize("tied", [False, True])
def test_no_shard_is_read_by_loading_casting_quantising_or_adapting(tmp_path, bits, tied):
    folder = save(tmp_path, tie_word_embeddings=tied)
    assert len(list(folder.glob("*.safetensors"))) > 1
    expected = values_of(load(folder, bits))
    with swaprt.deferred(), counting_reads() as read:
        model = load(folder, bits)
        adapted = for_k_bits(load(folder, bits, dtype=torch.bfloat16))
    assert not read.called and is_unread(model)
    assert all(deferral.pending_of(p) for name, p in adapted.named_parameters() if "lora_" not in name)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_close(values_of(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [None, "4 bits", "quantised already"])
@pytest.mark.parametrize("dtype", ["auto", torch.float32])
def test_a_plan_needs_only_the_configuration(tmp_path, monkeypatch, bits, dtype):
    def layout(model):
        return {name: (parameter.shape, parameter.dtype) for name, parameter in model.named_parameters()}

    folder = save(tmp_path / "whole", tie_word_embeddings=True)
    if bits == "quantised already":
        folder, bits = save(tmp_path / "small", load(folder, "4 bits")), None
    expected = layout(load(folder, bits, dtype=dtype))
    for path in folder.glob("model*"):
        path.unlink()
    monkeypatch.setattr(loaders, "without_files", True)
    monkeypatch.setattr(loaders, "has_made_up", False)
    with swaprt.deferred():
        model = load(folder, bits, dtype=dtype)
    assert loaders.has_made_up and is_unread(model) and layout(model) == expected


def test_a_model_that_is_never_split_works_as_it_is(tmp_path):
    plain, batch = load(save(tmp_path)), text()
    with swaprt.deferred(), counting_reads() as read:
        model = load(tmp_path)
    twin = copy.deepcopy(model.double().float())
    assert not read.called and all(map(deferral.pending_of, twin.parameters()))
    model.lm_head.weight.data.zero_()
    for own in (twin, plain):
        own_loss(own, batch).backward()
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in plain.parameters()])
    assert not model.lm_head.weight.any() and type(twin.lm_head.weight) is torch.nn.Parameter


@pytest.mark.parametrize(
    "compute",
    [
        lambda weight: torch._weight_norm(weight, torch.ones(16, 1), 0),
        lambda weight: torch._grouped_mm(torch.ones(1, 4, 16), weight[None]),
        lambda weight: torch._addmm_activation(torch.ones(16), torch.ones(4, 16), weight),
        lambda weight: torch._foreach_norm([weight]),
    ],
)
def test_private_functions_get_the_values_too(compute):
    values = torch.randn(16, 16)
    assert_close(compute(deferral.defer(values.clone, values.shape, values.dtype)), compute(values))


@pytest.mark.slow
def test_experts_that_are_fused_as_they_load_and_diffusers(tmp_path):
    import diffusers

    config = hub().MixtralConfig(**GROUPED, num_local_experts=2)
    unet = diffusers.UNet2DModel(
        8, block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)
    )
    unet.save_pretrained(tmp_path / "unet")
    save(tmp_path / "moe", hub().MixtralForCausalLM(config))
    for loader in (
        lambda: load(tmp_path / "moe"),
        lambda: type(unet).from_pretrained(tmp_path / "unet", torch_dtype=torch.float16),
    ):
        with swaprt.deferred(), counting_reads() as read:
            model = loader()
        assert not read.called
        assert_close({key: value + 0 for key, value in model.state_dict().items()}, dict(loader().state_dict()))


@pytest.mark.slow
@on_ranks(2, rig="cpu late gpu")
def test_frozen_weights_stream_from_their_files_and_a_change_to_one_is_named(job):
    with shared_folder(job) as root:
        folder = save(root / str(job.rank), num_hidden_layers=16)
        build, batch = second_is_deferred(lambda: with_lora(load(folder))), text(8, 4)
        with mock.patch.object(Disk, "transfer", autospec=True, side_effect=Disk.transfer) as transfer:
            with Twins(build, own_loss, batch, adamw, microbatches=8, memory_budget="2.5MiB", schedule="auto") as twins:
                transfer.reset_mock()
                twins.train(batch)
                written = [call.args[1].numel() for call in transfer.call_args_list if call.args[3]]
                assert twins.pipe.plan.swaps and max(written, default=0) < 32 * 1024 * 4 * 0.5, written
                files = {path: path.read_bytes() for path in folder.glob("*.safetensors")}
                from_files = job.device == torch.device("cpu")  # a GPU has them in its pool on the host
                for path in files if from_files and job.rank == 1 else ():
                    subprocess.run(
                        ["truncate", "-s", "100", path], check=True
                    )  # the script's own write would do no harm
                if from_files:
                    with pytest.raises(CheckpointError, match=r"\.safetensors has been changed or truncated"):
                        twins.pipe.evaluate(batch)
                for path, contents in files.items():
                    subprocess.run(["dd", f"of={path}", "status=none"], input=contents, check=True)
                    path.unlink()
                twins.train(batch)


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_a_pipeline_that_is_refused_leaves_the_model_deferred_and_bad_files_are_named(job):
    with shared_folder(job) as root:
        folder = save(root / str(job.rank))
        with swaprt.deferred():
            model = load(folder)
        with pytest.raises(PlacementError):
            swaprt.Pipeline(model, own_loss, example=text(), memory_budget=1000)
        assert_close(own_loss(copy.deepcopy(model), batch := text()), own_loss(load(folder), batch))
        for path in folder.glob("*.safetensors"):
            subprocess.run(["truncate", "--size=-8", path], check=True)  # the script's own write would do no harm
        with pytest.raises(CheckpointError, match="has been changed or truncated"):
            swaprt.Pipeline(model, own_loss, example=text())
        with swaprt.deferred(), pytest.raises(CheckpointError, match=r"Cannot read .*safetensors"):
            load(folder)
