"""Checkpoints without their optimizer, without their frozen weights, and without a job."""

import copy

import pytest
import torch
from click.testing import CliRunner
from jobs import TESTS
from nets import Lm, next_token, tokens
from ranks import on_ranks
from safetensors.torch import load_file
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import ZOO, hub

import swaprt
from swaprt.errors import CheckpointError
from swaprt_launcher.cli import cli


@on_ranks(2, rig="cpu late gpu", budget=[None, 3 << 20])
def test_the_weights_alone(job, budget):
    with shared_folder(job) as folder:
        with Twins(lambda: Lm(12, tied=True), next_token, tokens(), adamw) as twins:
            twins.train(tokens())
            twins.pipe.save(folder, {"epoch": 2})
            expected = twins.plain.state_dict()
        with Twins(lambda: Lm(12, tied=True), next_token, tokens(), memory_budget=budget) as twins:
            twins.train(tokens())
            with pytest.raises(CheckpointError, match="optimizer=False"):
                twins.pipe.load(folder)
            state = torch.get_rng_state()
            assert twins.pipe.load(folder, optimizer=False) == {"epoch": 2}
            assert torch.equal(state, torch.get_rng_state())
            twins.plain.load_state_dict(expected)
            twins.train(tokens())  # with the momentum that it had
        with torch.device("meta"):
            model = Lm(12, tied=True)
        with swaprt.Pipeline(model, example=tokens()["ids"], weights=folder):
            assert_close(model.state_dict(), expected, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@on_ranks(2)
def test_frozen_weights_are_left_out_and_checked(job):
    def build():
        model = copy.deepcopy(base)
        for part in (model.embed, model.blocks[1:], model.head):
            part.requires_grad_(False)
        return model

    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))

    base = Lm(8)
    with shared_folder(job) as folder:
        with Twins(build, next_token, tokens()) as first:
            first.train(tokens())
            first.pipe.save(folder / "small", frozen=False)
            first.pipe.save(folder / "whole")
            assert size(folder / "small") < 0.25 * size(folder / "whole")
            for model in (first.model, first.plain):  # one was trained and is frozen now, and one is written by hand
                model.blocks[0].requires_grad_(False)
                model.blocks[2].requires_grad_(True)
                model.head.load_state_dict({"weight": base.head.weight * 2})
            first.train(tokens())
            first.pipe.save(folder / "later", frozen=False, background=True)
        with Twins(build, next_token, tokens()) as second:
            second.pipe.load(folder / "later")
            second.pipe.save(folder / "again", frozen=False)
        with Twins(build, next_token, tokens()) as third:
            third.pipe.load(folder / "again")
            assert_close(third.model.state_dict(), first.plain.state_dict())
        with torch.no_grad():
            base.blocks[6].up.weight[3, 5] += 1e-3
        with Twins(build, next_token, tokens()) as other:
            with pytest.raises(CheckpointError, match=r"another base: its blocks\.6\.up\.weight"):
                other.pipe.load(folder / "small")
            other.train(tokens())
        with pytest.raises(CheckpointError, match="another base"):
            swaprt.Pipeline(build(), example=tokens()["ids"], weights=folder / "small")


@on_ranks(2)
def test_the_export_command_needs_no_model(job):
    build, loss_fn, batches = ZOO["gpt2"]
    with Twins(build, loss_fn, batches()) as twins, shared_folder(job) as folder:
        twins.train(batches())
        twins.pipe.save(folder / "saved")
        own = folder / f"export {job.rank}"
        assert CliRunner().invoke(cli, ["export", str(folder / "saved"), str(own)]).exit_code == 0
        assert_close(hub().AutoModelForCausalLM.from_pretrained(own).state_dict(), twins.plain.state_dict())
        assert load_file(own / "model.safetensors").keys() == twins.plain.state_dict().keys()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_can_be_exported(tmp_path, version):
    assert CliRunner().invoke(cli, ["export", str(TESTS / f"data/checkpoint-{version}"), str(tmp_path)]).exit_code == 0
    assert any(key.endswith(".weight") for key in load_file(tmp_path / "model.safetensors"))
    failed = CliRunner().invoke(cli, ["export", str(tmp_path), str(tmp_path)])
    assert "no checkpoint" in str(failed.exception)


@on_ranks(1, 2)
def test_format_3_still_opens(job):
    model = sample_model()
    with swaprt.Pipeline(model, next_token, example=tokens(), optimizer=adamw(model), microbatches=2) as pipe:
        extra = pipe.load(TESTS / "data/checkpoint-3")
        assert pipe.evaluate(extra["batch"]).item() == pytest.approx(extra["loss"], rel=1e-5)
        with pipe.average(0.5).applied():
            assert pipe.evaluate(extra["batch"]).item() == pytest.approx(extra["averaged"], rel=1e-5)


@on_ranks(1, 2)
def test_format_4_still_opens(job):
    model = sample_model()
    with swaprt.Pipeline(model, next_token, example=tokens(), optimizer=adamw(model), microbatches=2) as pipe:
        extra = pipe.load(TESTS / "data/checkpoint-4")
        assert pipe.evaluate(extra["batch"]).item() == pytest.approx(extra["loss"], rel=1e-5)
        assert extra["sparse"].layout is torch.sparse_csr and extra["sparse"].values().tolist() == [0.0, 2.0]


def sample_model():
    model = Lm(2, width=4)
    model.embed.requires_grad_(False).weight.copy_(torch.arange(1024).view(256, 4) % 7 / 8)
    return model
