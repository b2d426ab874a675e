"""Work that runs after the host has moved on: on a double of a GPU whose streams are late, and on a real one."""

import json
import math
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from nets import Block, Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch.utils.checkpoint import checkpoint
from twins import Twins, adamw

import swaprt
from swaprt.batching.padding import masks
from swaprt.comm.wire import Wire
from swaprt.errors import OutOfStepError, SwapError
from swaprt.profiler.timing import best_time
from swaprt.resilience.journal import Journal
from swaprt.resilience.mirrors import Mirrors, assemble
from swaprt.runtime import runner
from swaprt.runtime.microbatches import Digests
from swaprt.swap.store import Store
from swaprt.weights import sums
from swaprt.weights.migration import Parcel, carry


def shared_folder(job):
    return Path(job._world.from_main("testing", object, tempfile.mkdtemp))


@on_ranks(2, rig="late gpu")
def test_statistics_of_replicas(job):
    def build():
        return Net(lambda net, x: net.norm(x), count=0, norm=lambda: torch.nn.BatchNorm1d(8, eps=0.1))

    with Twins(build, mse, pairs(), replicas=2) as twins:
        twins.train(pairs(), pairs())


@on_ranks(2, rig="gpu")
def test_the_check(job):
    with swaprt.Pipeline(Lm(dropout=0.1, tied=True), next_token, example=tokens(), microbatches=2) as pipe:
        assert pipe.check(tokens()) < 1e-4


@on_ranks(2, rig="late gpu", schedule=["1f1b", "zero-bubble", "interleaved"])
def test_steps_sums_and_moves(job, schedule):
    with Twins(lambda: Lm(tied=True), next_token, tokens(), adamw, schedule=schedule) as twins:
        assert all(p.device == job.device for p in twins.model.parameters())
        twins.train(tokens(), tokens(5, 9))
        twins.backward(tokens())
        twins.pipe.reassign({"blocks.0": 1, "blocks.3": 0})
        twins.train(tokens())
        twins.check_state_dict()


@on_ranks(3, 2, rig="late gpu")
def test_the_host_runs_several_steps_ahead(job):
    batches = [tokens(12) for _ in range(3)]
    options = {
        "microbatches": 12,
        "schedule": "gpipe",
        "placement": {"": 0, "blocks.[23]": 1, "head": job.world_size - 1},
    }
    with Twins(lambda: Lm(tied=True), next_token, batches[0], **options) as twins:
        results = []
        for batch in batches:
            results += [twins.pipe.step(batch), twins.pipe.clip_grad_norm_(0.5)]
            twins.optimizers[0].step()
            twins.optimizers[0].zero_grad()
        logits = twins.pipe(batches[0]["ids"])
        for batch, loss, norm in zip(batches, results[::2], results[1::2], strict=True):
            twins.close(loss, twins.plain_loss(batch, 1.0), "loss")
            twins.close(norm, torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.5), "norm")
            twins.plain_optimizers[0].step()
            twins.plain_optimizers[0].zero_grad()
        twins.close(logits, twins.plain(batches[0]["ids"].to(job.device)), "logits")


@on_ranks(2, rig="late gpu")
def test_a_value_that_gets_no_gradient_crosses_the_cut(job):
    def glue(net, x):
        unused, x = net.blocks[0](x), net.blocks[1](x)
        return net.blocks[2](x) + unused.detach()

    with Twins(lambda: Net(glue, count=3), mse, pairs(), placement={"": 0, "blocks.2": 1, "last": 1}) as twins:
        twins.train(pairs(), pairs())


@on_ranks(1, 2, rig="late gpu", what=["weights", "activations"], tier=["pool", "disk"])
def test_swapping(job, what, tier):
    length, budget = (2, "1.9MiB") if what == "weights" else (128, f"{9 - job.world_size}MiB")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "bandwidth", lambda _: 1e12)  # or the plan would recompute instead
        if tier == "disk":
            patch.setattr(Store, "reserve", lambda *_: None)
        with Twins(lambda: Lm(6), next_token, tokens(8, length), adamw, memory_budget=budget) as twins:
            assert any(
                r.swapping and (r.swapping.paged if what == "weights" else r.swapping.swap)
                for r in twins.pipe.plan.ranks
            )
            twins.train(tokens(8, length), tokens(8, length))
            twins.check_state_dict()


@on_ranks(2, rig="late gpu")
def test_tensors_on_the_host_pass_through_the_device_one_after_another(job):
    world, parcel = job._world, Parcel(0, 1, "weights")
    tensors = [torch.full([1 << 12], float(number), device="cpu") for number in range(16)]
    with world.call("the move", None, lambda: None):
        world.transport.warm([(0, 1)])
        arrived, _ = carry(world, [parcel], lambda _: tensors)
    if job.rank == 1:
        torch.testing.assert_close(arrived[parcel], tensors, check_device=False)


@on_ranks(2, rig="late gpu")
def test_a_background_save_has_the_weights_of_its_step(job):
    folder, batches = shared_folder(job), [tokens() for _ in range(3)]
    with Twins(Lm, next_token, tokens(), adamw) as twins:
        for number, batch in enumerate(batches):
            twins.pipe.step(batch)
            twins.optimizers[0].step()
            twins.optimizers[0].zero_grad()
            if number == 0:
                twins.pipe.save(folder, background=True)
        twins.pipe.load(folder)
        twins.plain_loss(batches[0], 1.0)
        twins.plain_optimizers[0].step()
        twins.plain_optimizers[0].zero_grad()
        twins.train(batches[1])
    job._world.from_main("testing", object, lambda: shutil.rmtree(folder))


@on_ranks(2, rig="late gpu")
def test_dropout_is_the_same_on_one_rank_and_on_two(job):
    def losses(placement):
        torch.manual_seed(1)
        net = Net(block=lambda: Block(dropout=0.3))
        with swaprt.Pipeline(net, mse, example=pairs(), microbatches=2, placement=placement) as pipe:
            return [pipe.step(pairs()).item() for _ in range(2)]

    assert losses({"": 0}) == losses({"": 0, "blocks.[23]": 1, "last": 1})


@on_ranks(2, rig="late gpu")
def test_batches_that_differ_on_the_device_are_caught_by_the_next_call(job):
    with swaprt.Pipeline(Net(), mse, example=pairs(8)) as pipe:
        pipe.step([tensor.to(job.device) + job.rank for tensor in pairs(8)])
        with pytest.raises(OutOfStepError, match="different batches"):
            pipe.step(pairs(8))


@on_ranks(1, rig="late gpu")
def test_a_digest_is_of_the_bytes_that_the_device_computes(job):
    def digest(value):
        digests = Digests(job._world.device)
        digests(torch.zeros(4, device=job.device) + value)
        return digests(None)

    assert digest(1) == digest(1) != digest(2)


@on_ranks(1, rig="late gpu")
def test_a_mask_reaches_the_host_as_the_device_computes_it(job):
    mask = torch.zeros(2, 3, dtype=torch.long, device=job.device) + 7
    assert masks.on_the_host({"mask": mask}, job._world.device)["mask"].tolist() == [[7] * 3] * 2


@on_ranks(1, rig="late gpu")
def test_a_trace_has_the_devices_times(job):
    with tempfile.TemporaryDirectory() as folder, swaprt.Pipeline(Net(), mse, example=pairs()) as pipe:
        pipe.step(pairs())
        earlier = job._world.device.mark()
        pipe.trace(Path(folder, "trace"), steps=1)
        assert job._world.device.reached(earlier)  # or the device's clock would be set against an earlier time
        pipe.step(pairs())
        events = [e for e in json.loads(Path(folder, "trace").read_text())["traceEvents"] if e["ph"] == "X"]
    assert events and all(event["dur"] > 0 for event in events)


@on_ranks(1, rig="late gpu")
def test_a_probe_times_its_own_work_and_all_of_it(job):
    device, seen = job._world.device, []
    marks = [device.mark()]

    def work():
        seen.append(device.reached(marks[0]))
        marks.append(device.mark())

    best_time(device, work, repeats=1)
    assert seen == [True] and device.reached(marks[1])


@on_ranks(1, rig="late")
def test_host_memory_stays_pinned_until_the_device_is_done(job):
    device, runtime, done = job._world.device, mock.Mock(), []
    runtime.cudaHostRegister.return_value = 0
    runtime.cudaHostUnregister = lambda address: done.append((address, device.reached(mark)))
    with mock.patch("swaprt.devices.device.torch.cuda.cudart", lambda: runtime, create=True):
        buffer = device.registered_buffer(1 << 12)
    part, address = buffer[8:], buffer.data_ptr()
    torch.zeros(8, device=job.device).add_(1)
    mark = device.mark()
    del buffer
    assert not done
    del part
    assert done == [(address, True)]


@on_ranks(1, rig="late gpu", pool_bytes=[0, 1 << 22])
def test_the_store_waits_for_producers_and_its_consumers_wait_for_it(job, pool_bytes):
    device = job._world.device
    store = Store(device, Path(tempfile.gettempdir()), window=1 << 30)
    store.reserve(pool_bytes, pool_bytes)

    def filled(value):
        return torch.zeros(1 << 12, dtype=torch.uint8, device=job.device) + value

    for value in range(12):  # each round has another order of streams, and reuses the extent of the last
        ticket = store.put(filled(value))
        store.drain()
        store.prefetch(ticket)
        ticket.abandon()
        assert (store.get(ticket) == value).all()
    if not pool_bytes:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SwapError, match="full"):
            patch.setattr(store.disk, "transfer", mock.Mock(side_effect=SwapError("full")))
            ticket = store.put(filled(1))
            store.drain()
    earlier = device.mark()
    store.put(filled(0))
    store.close()
    assert device.reached(earlier)


@on_ranks(1, rig="late")
def test_the_swap_tiers_speed_includes_the_way_back(job):
    from late_streams import GPU

    store = Store(job._world.device, Path(tempfile.gettempdir()), window=0)
    store.reserve(1 << 23, 1 << 23)
    assert store.bandwidth() > 0 and not job._world.device._copies.tasks
    GPU.synchronize()
    store.close()


@on_ranks(2, rig="late")
def test_a_link_is_open_when_warming_returns(job):
    from late_streams import GPU

    transport = job._world.transport
    transport._warm.clear()
    transport.warm([(0, 1)])
    assert not transport.wire._lanes[1 - job.rank][0].tasks
    GPU.synchronize()


@on_ranks(2, rig="late gpu")
def test_shares_of_the_optimizer_and_sums_that_start_early(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "BUCKET_BYTES", 1 << 17)
        with Twins(lambda: Lm(2), next_token, tokens(), adamw, replicas=2) as twins:
            twins.train(tokens(), tokens())


def slow_sums():
    """Or the sum would be over by the time the hosts have met."""
    return mock.patch.object(Wire, "sum", lambda *args, real=Wire.sum: (time.sleep(0.5), real(*args))[1])


@on_ranks(3, rig="late gpu")
def test_a_sum_among_some_of_the_ranks(job):
    """One among all of them shares its stream with the gather that ends the call, and so is waited for twice."""
    placement = {"": 0, "blocks.1": 1, "head": 2}
    with Twins(lambda: Lm(2, tied=True), next_token, tokens(), placement=placement) as twins, slow_sums():
        twins.train(tokens(), tokens())


@pytest.mark.slow
@on_ranks(2, rig="late gpu")
def test_gradients_that_come_after_their_sum_began(job):
    def glue(net, x):
        for block in [*net.blocks, *net.blocks]:
            x = checkpoint(block, x, use_reentrant=True)
        return x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "BUCKET_BYTES", 512)
        patch.setattr(runner, "add_late", add_late := mock.Mock(wraps=sums.add_late))
        with Twins(lambda: Net(glue, count=1), mse, pairs(), replicas=2, recompute="script") as twins, slow_sums():
            add_late.reset_mock()
            twins.train(pairs())
        assert add_late.called


@on_ranks(2, rig="late gpu")
def test_the_gradient_of_an_input_reaches_every_rank(job):
    def script(model):
        x = torch.linspace(0, 1, 16).view(2, 8).to(job.device).requires_grad_()
        model(x).square().sum().backward()
        return x.grad

    with Twins(Net, mse, pairs()) as twins, slow_sums():
        twins.both(script)


class Total:
    def __init__(self):
        self.sum, self.log = 0.0, []

    def update(self, values):
        self.sum = self.sum + values.detach().sum()
        self.log.append(len(values))

    def compute(self):
        return self.sum, self.log


@on_ranks(3, rig="late gpu")
def test_only_the_plans_links_are_opened(job):
    """Each takes memory, and the budget allows for few."""

    def loss_fn(model, batch):
        own.update(output := model(batch[0]))
        return (output - batch[1]).square().mean()

    transport, own, theirs = job._world.transport, Total(), Total()
    earlier, placement = set(transport._warm), {"": 0, "blocks.2": 1, "blocks.3": 2, "last": 2}
    transport._warm.discard((0, 2))
    with Twins(Net, loss_fn, pairs(), placement=placement) as twins:
        for batch in job.share([pairs(6), pairs(6)]):
            twins.pipe.evaluate(batch)
            twins.pipe.step(batch)
            for part in 2 * batch[0].to(job.device).chunk(3):
                theirs.update(twins.plain(part))
        twins.close(own.sum, theirs.sum, "the metric")
        assert own.log == theirs.log
        twins.model.zero_grad()
        with torch.no_grad():
            twins.both(lambda model: model(batch[0].to(job.device)))
        twins.check_state_dict()
        sent = carry(job._world, [Parcel(2, 0, "a small thing")], lambda _: torch.ones(3, device=job.device) + 1)[0]
        assert [thing.tolist() for thing in sent.values()] == [[2, 2, 2]] * job.is_main
        assert (0, 2) not in transport._warm
    transport._warm |= earlier


@on_ranks(2, rig="late")
def test_mirrors_wait_for_the_device_once_and_not_for_each_weight(job):
    from late_streams import GPU

    def waits(count):
        with Twins(lambda: Net(count=count), mse, pairs(), adamw) as twins:
            weights = twins.pipe._weights
            mirrors, journal = Mirrors(weights, 0), Journal(weights, lambda: False)
            twins.train(pairs())
            twins.pipe.step(pairs())
            with (
                mock.patch.object(GPU, "run_until", wraps=GPU.run_until) as waiting,
                mock.patch.object(GPU, "patience", math.inf),  # or the device may catch up unasked
            ):
                journal.mark(mirrors.held())
                journal.step(twins.optimizers[0], twins.optimizers[0].step)
                mirrors._hosts, mirrors._host_count = job._world.hosts, 1
                mirrors.keep(mirrors.held())
                kept = [(assemble(mirrors.own, state.index).value, state) for state in weights.local_parameters()]
            assert all(torch.equal(value, state.tensor.cpu()) for value, state in kept)
            return waiting.call_count

    assert waits(2) == waits(8) <= 5
