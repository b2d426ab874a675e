"""Random programs give one process's numbers, or are refused by name. See programs.py."""

import contextlib

import pytest
import torch
from programs import STEPS, Program, loss_fn
from ranks import on_ranks, worst_of
from twins import Twins

from swaprt.autograd import weight_grads
from swaprt.driver import calibration
from swaprt.errors import PlacementError, SplitError, UsageError


def train(program):
    with Twins(program.build, loss_fn, program.batch(), tolerance=1e-6, **program.options) as twins:
        for step in range(STEPS):
            program.clock.step = step
            for model in (twins.model, twins.plain):
                program.freeze(model)
            if program.accumulating:
                twins.backward(program.batch(), 0.5)
            with contextlib.suppress(PlacementError):  # a move that is refused must change nothing
                twins.pipe.reassign(program.moves[step]) if step in program.moves else None
            twins.train(program.batch())
        batch = program.batch()
        twins.close(twins.pipe.evaluate(batch), twins.plain_loss(batch), "the loss without gradients")
        twins.check_state_dict()


def verdict(job, seed):
    """The refusal, if there is one, and the fault, unless the numbers agree."""

    def attempt():
        torch.manual_seed(seed)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(calibration, "ROUNDS", 1)
            patch.setattr("swaprt.autograd.head_products.CHUNK", 1)
            if program.deferring:
                patch.setattr(weight_grads, "MIN_ELEMENTS", 64)
            try:
                return train(program)
            except (PlacementError, SplitError, UsageError) as error:
                return str(error)

    program = Program(seed, job.world_size)
    refusal, fault = worst_of(job, attempt)
    return refusal, fault and f"seed {seed}: {program}\n{fault}"


def sweep(job, seeds, refusable=0.1):
    verdicts = {seed: verdict(job, seed) for seed in seeds}
    assert not (faults := [fault for _, fault in verdicts.values() if fault]), "\n".join(faults)
    assert len(refused := [seed for seed in seeds if verdicts[seed][0]]) <= len(seeds) * refusable, refused


@on_ranks(2, slow=[3], rig="cpu")
def test_a_few(job):
    sweep(job, range(6), 1 / 3)


@on_ranks(slow=[2], rig="cpu")
def test_padded_ones_whose_rows_must_not_be_regrouped(job):
    sweep(job, [15, 365, 609])


@on_ranks(slow=[3], rig="cpu")
def test_padded_ones_whose_first_layer_writes_to_a_plain_tensor(job):
    sweep(job, [746, 757, 793, 840])


@on_ranks(slow=[2], rig="cpu", first=[0, 350])
def test_many(job, first):
    sweep(job, range(first, first + 350))


@on_ranks(slow=[3, 4], rig="cpu")
def test_on_more_ranks(job):
    sweep(job, {3: range(700, 850), 4: range(850, 1000)}[job.world_size])
