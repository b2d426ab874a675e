"""Every architecture in transformers that shrinks to a tiny model and trains in plain PyTorch gives its numbers."""

import contextlib
import copy
import warnings
import zlib

import architectures
import pytest
import torch
from ranks import on_ranks, worst_of
from twins import Twins

import swaprt
from swaprt.errors import UsageError


def matches(name):
    """False if it does not shrink and train. If it differs, this raises."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (found := architectures.tiny(name)) is None:
            return False
        model, batch, draws = found

        def gently(model):
            return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        options = {"microbatches": 2}
        if (turn := zlib.crc32(name.encode())) % 2 and model.supports_gradient_checkpointing:
            with contextlib.suppress(ValueError):  # some only claim to
                model.gradient_checkpointing_enable()
        if turn % 16 == 0:
            options["compile"] = {"backend": "aot_eager"}
        if turn % 3 == 0 and "attention_mask" in batch:
            with (
                contextlib.suppress(UsageError),
                swaprt.Pipeline(
                    copy.deepcopy(model), architectures.loss_fn, example=batch, padding="attention_mask", **options
                ),
            ):
                options["padding"] = "attention_mask"  # a loss over all positions is refused
        with Twins(lambda: copy.deepcopy(model), architectures.loss_fn, batch, gently, 2e-3, **options) as twins:
            assert len(set(twins.pipe.placement.values())) == 2
            if draws:  # a plain loop would draw other numbers
                twins.pipe.check(batch)
            else:
                twins.train(batch, batch)
    return True


@on_ranks(2, rig="cpu", name=["big_bird", "ibert", "switch_transformers"])
def test_awkward_ones(job, name):
    assert matches(name)


@on_ranks(slow=[2], rig="cpu", quarter=range(4))
def test_all(job, quarter):
    names = sorted(architectures.names())[quarter::4]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swaprt.driver.calibration.ROUNDS", 1)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some configurations name a pretrained part
        outcomes = {name: worst_of(job, lambda name=name: matches(name)) for name in names}
    assert not (faults := [f"{name}: {fault}" for name, (_, fault) in outcomes.items() if fault]), "\n".join(faults)
    assert sum(matched for matched, _ in outcomes.values()) >= 68
