"""A change of plan happens whole or not at all, and what is refused leaves the pipeline as it was."""

import dataclasses
import errno
import os
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from nets import Block, Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from twins import Twins, adamw

import swaprt
from swaprt.control import channel
from swaprt.errors import ControlError, OutOfStepError, SwapError
from swaprt.model import absent
from swaprt.swap.store import Store
from swaprt.weights import train_state

HALVES = {"": 0, "blocks.[345]": 1, "head": 1}


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@on_ranks(2)
def test_a_change_builds_a_new_deployment(job):
    with Twins(Net, mse, pairs(), placement={"": 0, "last": 1}) as twins:
        old = twins.pipe._driver.deployment
        twins.pipe.reassign({"blocks.3": 1})
        assert twins.pipe._driver.deployment is not old and old.plan.placement["blocks.3"] == 0
        assert [units[-1] for program in old.programs.values() for units in program.units] == ["blocks.3", "last"]
        with pytest.raises(dataclasses.FrozenInstanceError):
            old.blueprint.microbatches = 1


@on_ranks(2, rig="cpu strict", budget=["1.9MiB", "5MiB"], room_after=[0, 3])
def test_a_move_onto_a_full_disk_loses_nothing(job, budget, room_after):
    """With the larger budget, it is the move that starts the swapping."""

    def write(*args):
        written.append(None)
        return full_disk() if len(written) > room_after and job.rank == 1 else pwritev(*args)

    written, pwritev = [], os.pwritev
    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, memory_budget=budget, placement=HALVES) as twins:
        twins.train(tokens(8, 2))
        twins.backward(tokens(8, 2))
        deployment = twins.pipe._driver.deployment
        assert deployment.plan.swaps == (budget == "1.9MiB")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SwapError, match="No space left"):
            patch.setattr(os, "pwritev", write)
            twins.pipe.reassign({"blocks.*": 1, "head": 0})
        assert twins.pipe._driver.deployment is deployment
        twins.check_state_dict()
        twins.train(tokens(8, 2), tokens(8, 2))
        twins.pipe.reassign({"blocks.*": 1, "head": 0})
        twins.train(tokens(8, 2))
        twins.check_state_dict()


@on_ranks(3)
def test_a_move_that_fails_on_one_rank_is_undone_on_all(job):
    def fail_on_the_second(*args):
        calls.append(None)
        if len(calls) == 2 and job.rank == 2:
            raise KeyError("boom")
        write(*args)

    calls, write = [], train_state.write
    with Twins(lambda: Lm(tied=True), next_token, tokens(), adamw) as twins:
        twins.train(tokens())
        before = twins.pipe.placement
        with pytest.MonkeyPatch.context() as patch, pytest.raises((KeyError, swaprt.SwaprtError), match="boom"):
            patch.setattr(train_state, "write", fail_on_the_second)
            twins.pipe.reassign({name: (rank + 1) % 3 for name, rank in before.items()})
        assert twins.pipe.placement == before
        twins.train(tokens(), tokens())
        twins.check_state_dict()


@on_ranks(2)
def test_a_move_may_end_the_swapping_on_one_rank(job):
    options = {"memory_budget": "5MiB", "placement": {"": 1, "embed": 0}}
    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, **options) as twins:
        assert [rank.swapping is not None for rank in twins.pipe.plan.ranks] == [False, True]
        twins.train(tokens(8, 2))
        twins.pipe.reassign({"blocks.[012]": 0})
        assert not twins.pipe.plan.swaps and twins.pipe._weights.memory.swapper is None
        twins.train(tokens(8, 2))


@on_ranks(2)
def test_weights_that_cannot_be_read_back_after_a_move_stay_swapped(job):
    def unreadable(*_):
        assert absent.is_away(twins.model.blocks[0].up.weight), "departing weights make room first"
        raise SwapError("unreadable")

    def let_go(*args):
        real(*args)
        patch.setattr(Store, "get", unreadable)

    options = {"memory_budget": "5MiB", "placement": {"": 1, "embed": 0}}
    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, **options) as twins:
        twins.train(tokens(8, 2))
        real = twins.pipe._weights._let_go
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(twins.pipe._weights, "_let_go", let_go)
            twins.pipe.reassign({"blocks.[012]": 0})
        assert (twins.pipe._weights.memory.swapper is not None) == (job.rank == 1)
        twins.train(tokens(8, 2), tokens(8, 2))
        twins.check_state_dict()


@on_ranks(2)
def test_refused_calls_leave_the_pipeline_usable(job):
    class Averaging(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(8)

        def forward(self, x):
            return super().forward(x) - self.running_mean

    def build():
        return Net(lambda net, x: net.norm(net.blocks[0](x)), count=1, norm=lambda: Averaging().eval())

    with Twins(build, mse, pairs(), replicas=2) as twins:
        twins.model.norm.train()
        with pytest.raises(swaprt.SwaprtError, match="replicas would each see different"):
            twins.pipe.step(pairs())
        twins.model.norm.eval()
        twins.pipe.reassign({"first": 0})
        twins.train(pairs())
    with Twins(Net, mse, pairs(), placement={"": 0, "last": 1}) as twins:
        for refused in (
            lambda: twins.pipe.step([(), pairs(4)][job.rank]),
            lambda: twins.pipe.reassign({"blocks.0.up": 2}),
            lambda: twins.pipe.predict(pairs(), lambda model, batch: object()),
            lambda: twins.pipe.load("no such folder"),
        ):
            with pytest.raises(swaprt.SwaprtError):
                refused()
            twins.train(pairs())


@on_ranks(2)
def test_ranks_that_fail_differently_do_not_retry_alone(job):
    class Failing(Block):
        def forward(self, x):
            if armed:
                raise KeyError("boom") if job.rank else swaprt.errors.RemoteValueError("left the path")
            return super().forward(x)

    def loss_fn(model, batch):
        return mse(model, batch)

    armed = []
    with Twins(lambda: Net(block=Failing, count=2), loss_fn, pairs(), replicas=2) as twins:
        armed.append(True)
        with pytest.raises(KeyError if job.rank else swaprt.errors.RemoteValueError):
            twins.pipe.step(pairs())
        armed.clear()
        twins.train(pairs())


class Asking(threading.Thread):
    """A client of the job, on rank 0."""

    def __init__(self, job, request):
        super().__init__(daemon=True)
        self.job, self.request, self.answer = job, request, None
        if job.is_main:
            self.start()

    def run(self):
        with swaprt.connect(self.job.name) as client:
            try:
                self.answer = self.request(client)
            except swaprt.SwaprtError as error:
                self.answer = error

    def train_until_answered(self, twins):
        for _ in range(400):
            twins.train(pairs())
            if not self.job.any(self.is_alive()):
                return self.answer
            time.sleep(0.02)
        raise AssertionError("the order was never answered")


def move(client):
    return client.reassign({"blocks.3": 1})


@pytest.mark.slow
@on_ranks(2)
def test_a_trace_that_is_too_large_blocks_no_later_order(job):
    with Twins(Net, mse, pairs(), placement={"": 0, "last": 1}) as twins, tempfile.TemporaryDirectory() as folder:
        twins.train(pairs())
        time.sleep(0.2)  # for the coordinator to hear of the plan
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(channel, "MAX_BYTES", 20_000)
            answer = Asking(job, lambda client: client.trace(Path(folder, "t"), 20)).train_until_answered(twins)
        assert job.rank or (isinstance(answer, ControlError) and "Ask for less" in str(answer))
        Asking(job, move).train_until_answered(twins)
        assert twins.pipe.placement["blocks.3"] == 1


@on_ranks(2)
def test_a_long_trace_blocks_no_later_order(job):
    with Twins(Net, mse, pairs(), placement={"": 0, "last": 1}) as twins, tempfile.TemporaryDirectory() as folder:
        twins.train(pairs())
        time.sleep(0.2)
        Asking(job, lambda client: client.trace(Path(folder, "t"), 1000))
        time.sleep(0.2)
        Asking(job, move).train_until_answered(twins)
        assert twins.pipe.placement["blocks.3"] == 1 and twins.pipe._driver.trace is not None


@on_ranks(2)
def test_an_order_outlives_a_refused_call_and_one_that_fails_is_answered(job):
    with Twins(Net, mse, pairs(), placement={"": 0, "last": 1}) as twins:
        twins.train(pairs())
        time.sleep(0.2)
        asking = Asking(job, move)
        while not job.any(job._world.agent._order):
            time.sleep(0.05)
        batch = pairs()
        with pytest.raises(OutOfStepError):
            twins.pipe.step(batch) if job.is_main else twins.pipe.evaluate(batch)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(train_state, "write", lambda *_: torch.zeros(2) @ torch.zeros(3))
            answer = asking.train_until_answered(twins)
        assert job.rank or "Rank 1 raised RuntimeError" in str(answer)
        Asking(job, move).train_until_answered(twins)
        assert twins.pipe.placement["blocks.3"] == 1
