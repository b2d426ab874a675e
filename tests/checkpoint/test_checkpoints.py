"""Checkpoints, exports, and models that are built on the meta device."""

import concurrent.futures
import errno
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import TESTS, environment
from nets import Block, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import SWAPRT, on_ranks
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import ZOO, hub, own_loss, text

import swaprt
from swaprt.checkpoint import format, shards
from swaprt.errors import CheckpointError
from swaprt.loading.source import Source
from swaprt.model.absent import is_away


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(2,), (4, 1)], ids=str)
def test_resuming_on_other_ranks_is_bit_identical(tmp_path, counts):
    def losses(nproc, *args):
        command = [*SWAPRT, "launch", "--nproc", str(nproc), TESTS / "scripts/resume.py", tmp_path / "saved", *args]
        done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    undisturbed = losses(3, "save")
    options = {
        4: '{"schedule": "zero-bubble"}',
        2: '{"schedule": "gpipe", "placement": {"embed": 1, "head": 0}}',
        1: '{"memory_budget": "2MiB"}',
    }
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(losses, counts, map(options.get, counts))) == [undisturbed] * len(counts)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / (1 + self.calls % 5)


def stateful():
    net = Net(lambda net, x: chain(net, net.norm(x)), Counting, 2, norm=lambda: nn.BatchNorm1d(8, eps=0.1))
    net.last.weight = net.first.weight
    return net


EXTRA = {"a": (1, [2.5, None]), 3: {"$x", "é"}, "inf": float("-inf"), "raw": b"\0", "$": {"/": 1}}


@on_ranks(2, background=[False, True])
def test_everything_comes_back(job, background):
    with shared_folder(job) as folder, Twins(stateful, mse, pairs(), adamw) as twins:
        twins.train(pairs())
        twins.pipe.save(folder)
        twins.backward(pairs())  # in the middle of an accumulation
        twins.pipe.save(folder, EXTRA | {"tensor": torch.ones(2), "array": np.arange(2)}, background=background)
        expected = torch.rand(())
        twins.pipe.step(pairs())
        twins.optimizers[0].step()
        twins.optimizers[0].param_groups[0]["lr"] = 5.0
        twins.pipe.reassign({"first": 1, "blocks.0": 1, "blocks.1": 0})
        extra = twins.pipe.load(folder)
        assert torch.rand(()) == expected
        assert (extra.pop("tensor").tolist(), extra.pop("array").tolist(), extra) == ([1, 1], [0, 1], EXTRA)
        twins.train(pairs(), pairs())
        twins.check_state_dict()
        assert len(list(folder.iterdir())) == 2 and len(list(folder.glob("data-*/rank-*.safetensors"))) == 2


@on_ranks(1, 2)
def test_format_1_still_opens(job):
    net = stateful()
    optimizer = adamw(net)
    with swaprt.Pipeline(net, mse, example=pairs(), optimizer=optimizer, microbatches=2) as pipe:
        extra = pipe.load(TESTS / "data" / "checkpoint-1")
        assert extra["values"] == EXTRA
        for batch, loss in zip(extra["batches"], extra["losses"], strict=True):
            assert pipe.step(batch).item() == pytest.approx(loss, rel=1e-5)
            optimizer.step()
            optimizer.zero_grad()


def shard(folder):
    return next(folder.glob("data-*/rank-1-0.safetensors"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "is truncated: it has": lambda folder: edit(shard(folder), lambda data: data[:-1]),
    "is altered: the checksum of": lambda folder: edit(shard(folder), lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "missing its shard": lambda folder: shard(folder).unlink(),
    "newer than this release": lambda f: edit(
        f / "manifest.json", lambda d: d.replace(b'"version": 4', b'"version": 5')
    ),
    "was altered": lambda f: edit(f / "manifest.json", lambda d: d.replace(b'"step": 1', b'"step": 7')),
    "it is not JSON": lambda folder: edit(folder / "manifest.json", lambda data: data[:100]),
    "has lost its manifest": lambda folder: (folder / "manifest.json").unlink(),
    "There is no checkpoint": shutil.rmtree,
}


@on_ranks(2)
def test_damage_is_named_before_anything_changes(job):
    with shared_folder(job) as root, Twins(Net, mse, pairs(), adamw) as twins:
        twins.train(pairs())
        twins.pipe.save(root / "good")
        twins.train(pairs())
        for index, (message, damage) in enumerate(DAMAGE.items()):
            copy = root / str(index)
            job._world.from_main("testing", bool, lambda c=copy, d=damage: bool(d(shutil.copytree(root / "good", c))))
            with pytest.raises(CheckpointError, match=message):
                twins.pipe.load(root / str(index))
        assert twins.pipe.load(root / "nothing", missing_ok=True) is None
        with Twins(lambda: Net(count=3), mse, pairs(), adamw) as other:
            with pytest.raises(CheckpointError, match=r"another model: it has blocks\.3"):
                other.pipe.load(root / "good")
        with Twins(Net, mse, pairs()) as other, pytest.raises(CheckpointError, match="with AdamW, not SGD"):
            other.pipe.load(root / "good")
        twins.train(pairs())


@on_ranks(2)
def test_a_lost_manifest_is_no_empty_folder_but_a_killed_first_save_is(job):
    with shared_folder(job) as folder, Twins(Net, mse, pairs()) as twins:
        twins.pipe.save(folder)
        files = sorted(folder.glob("data-*/*"))
        job._world.from_main("testing", None, (folder / "manifest.json").unlink)
        for call in (twins.pipe.save, lambda folder: twins.pipe.load(folder, missing_ok=True)):
            with pytest.raises(CheckpointError, match="has lost its manifest"):
                call(folder)
        assert len(files) == 2 and all(file.exists() for file in files)
        job._world.from_main("testing", None, (files[0].parent / format.UNFINISHED).touch)
        assert twins.pipe.load(folder, missing_ok=True) is None
        twins.pipe.save(folder, "anew")
        assert twins.pipe.load(folder) == "anew" and not files[0].parent.exists()


@on_ranks(2)
def test_hosts_that_have_different_checkpoints_load_neither(job):
    with shared_folder(job) as root, Twins(Net, mse, pairs(), adamw) as twins:
        for name in "01":
            twins.pipe.save(root / name)
            twins.train(pairs())
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="different checkpoints"):
            patch.setattr(type(job._world), "hosts", ["one", "another"])
            twins.pipe.load(root / str(job.rank))
        twins.train(pairs())


@on_ranks(2, background=[False, True])
def test_a_failed_save_leaves_the_last_one_whole(job, background):
    def full(_, path, **__):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with shared_folder(job) as folder, Twins(Net, mse, pairs(), adamw) as twins:
        twins.pipe.save(folder, "first")
        with pytest.raises(CheckpointError, match="extra/model is a Net"):
            twins.pipe.save(folder, {"model": twins.model})
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
            if job.rank == 1:
                patch.setattr(shards, "save_file", full)
            twins.pipe.save(folder, "second", background=background)
            twins.pipe.wait()
        assert twins.pipe.load(folder) == "first" and len(list(folder.iterdir())) == 2


@on_ranks(2)
def test_the_checkpoint_is_whole_at_every_point_of_a_save(job):
    """A process that dies leaves the folder as it is at that moment, so look at it after each write."""
    seen, sync = [], format.sync

    def look(path):
        sync(path)
        if job.is_main:
            manifest = format.read_manifest(folder)
            assert all((folder / file).stat().st_size == size for file, size in manifest.files.items())
            seen.append(manifest.extra)

    with shared_folder(job) as folder, Twins(Net, mse, pairs()) as twins, pytest.MonkeyPatch.context() as patch:
        twins.pipe.save(folder, "old")
        for module in (format, shards):
            patch.setattr(module, "sync", look)
        twins.pipe.save(folder, "new")
    assert not job.is_main or (len(seen) > 4 and seen == ["old"] * (len(seen) - 1) + ["new"])


@on_ranks(slow=[1, 2])
def test_exports_open_elsewhere(job):
    build, loss_fn, make_batch = ZOO["gpt2"]
    with shared_folder(job) as folder, Twins(build, loss_fn, make_batch()) as twins:
        for _ in range(2):
            twins.train(make_batch())
            twins.pipe.export(folder)
        ids = make_batch()["input_ids"]
        twins.model.eval()
        assert_close(hub().AutoModelForCausalLM.from_pretrained(folder)(ids).logits, twins.pipe(ids).logits)
        build().load_state_dict({k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()})
        assert (folder / "model.safetensors.index.json").exists() == (job.world_size > 1)


def bytes_held(model):
    return sum(p.nbytes for p in model.parameters() if not is_away(p))


@pytest.mark.slow
@on_ranks(2, name=["llama", "gpt2"])
def test_weights_are_read_by_the_rank_that_needs_them(job, name):
    auto, read, original = hub().AutoModelForCausalLM, [], Source.read
    with shared_folder(job) as folder, pytest.MonkeyPatch.context() as patch:
        weights = "openai-community/gpt2" if name == "gpt2" else folder
        if name == "llama":
            job._world.from_main(
                "testing", object, lambda: ZOO["llama"][0]().save_pretrained(folder, max_shard_size="30KB")
            )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            batch = text(2)
        with torch.no_grad():
            expected = job._world.from_main(
                "testing", object, lambda: own_loss(auto.from_pretrained(weights), batch).item()
            )
        with torch.device("meta"):
            model = auto.from_config(hub().AutoConfig.from_pretrained(weights)).eval()
        whole, optimizer = bytes_held(model), torch.optim.SGD(model.parameters())
        patch.setattr(Source, "read", lambda *args: read.append(original(*args)) or read[-1])
        with swaprt.Pipeline(
            model, own_loss, example=batch, optimizer=optimizer, weights=weights, microbatches=2
        ) as pipe:
            assert pipe.step(batch).item() == pytest.approx(expected, rel=1e-5)
            assert sum(tensor.nbytes for tensor in read if tensor is not None) < 0.85 * whole
            assert bytes_held(model) < 0.85 * whole
            assert name == "llama" or model.lm_head.weight is model.transformer.wte.weight
            optimizer.step()


@on_ranks(2)
def test_initial_values_do_not_depend_on_the_placement(job):
    def start(placement):
        torch.manual_seed(3)
        with torch.device("meta"):
            model = Lm(tied=True)
        optimizer = torch.optim.AdamW(model.parameters())
        with swaprt.Pipeline(model, next_token, example=tokens(), optimizer=optimizer, placement=placement) as pipe:
            state, batch = pipe.state_dict(), tokens()
            before = pipe.step(batch)
            optimizer.step()
            assert pipe.evaluate(batch) < before
        return state

    state = start({"": 0})
    assert_close(start({"embed": 0, "blocks.*": 1, "head": 1}), state, rtol=0, atol=0)
    if job.is_main:
        assert not torch.equal(state["blocks.0.up.weight"], state["blocks.1.up.weight"])
        assert state["blocks.0.up.weight"].abs().max() <= 128**-0.5 and (state["blocks.0.norm.weight"] == 1).all()


@on_ranks(2)
def test_values_that_cannot_be_found_are_an_error(job):
    def build(**extras):
        with torch.device("meta"):
            return Net(**extras)

    with pytest.raises(CheckpointError, match="table is on the meta device, no weights file has it"):
        swaprt.Pipeline(build(table=lambda: nn.Buffer(torch.arange(4))), mse, example=pairs())
    with pytest.raises(CheckpointError, match="scale is on the meta device"):
        swaprt.Pipeline(build(scale=lambda: nn.Parameter(torch.ones(4))), mse, example=pairs())
    with tempfile.TemporaryDirectory() as folder:
        save_file(Net(count=3).state_dict(), Path(folder, "model.safetensors"))
        with pytest.raises(CheckpointError, match=r"lacks blocks\.3"):
            swaprt.Pipeline(build(), mse, example=pairs(), weights=folder)
        edit(Path(folder, "model.safetensors"), lambda data: data[:-5])
        with pytest.raises(CheckpointError, match="Cannot read"):
            swaprt.Pipeline(build(), mse, example=pairs(), weights=folder)


def test_the_manifest_is_plain_json_under_the_models_own_names():
    document = json.loads((TESTS / "data/checkpoint-1/manifest.json").read_text())
    assert (
        document["version"] == 1
        and {name for name, _ in stateful().named_parameters()} <= document["content"]["tensors"].keys()
    )
