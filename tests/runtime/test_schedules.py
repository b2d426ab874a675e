"""Every schedule and placement on real ranks, replicas, traces, and the wire's rules."""

import itertools
import json
import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
from checking import BrokenRule
from nets import Lm, Net, mse, next_token, pairs, tokens
from problems import random_stages
from ranks import on_ranks
from torch import nn
from twins import Twins, adamw

import swaprt
from swaprt.model.absent import is_away
from swaprt.plan.schedule import RECEIVE_GRADIENTS, RECEIVES, SEND_GRADIENTS, SENDS, Policy, partner
from swaprt.runtime.timetable import Passes, make_timetable

SCHEDULES = ["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"]


@on_ranks(2, 3, rig="cpu strict", schedule=SCHEDULES)
def test_every_schedule(job, schedule):
    with Twins(lambda: Lm(6, tied=True), next_token, tokens(), adamw, schedule=schedule, microbatches=7) as twins:
        assert schedule in ("auto", twins.pipe.plan.schedule)
        assert schedule != "interleaved" or len(twins.pipe.plan.stages) > job.world_size
        twins.train(tokens(7), tokens(2), tokens(1))
        ranks = [*range(job.world_size), *reversed(range(job.world_size))]
        for layout in (ranks, ranks[: job.world_size] * 2):  # a V, and a loop
            layers = twins.pipe.layers
            twins.pipe.reassign({name: layout[i * len(layout) // len(layers)] for i, name in enumerate(layers)})
            twins.train(tokens(9))
        twins.check_state_dict()


@on_ranks(slow=[3], rig="strict")
def test_random_schedules_deliver_every_message(job):
    """Follow the transfers of random schedules, with no model. Each message says where it belongs."""
    transport = job._world.transport
    transport.warm(itertools.combinations(range(job.world_size), 2))
    for seed in range(60):
        rng = random.Random(seed)
        stages = random_stages(rng, job.world_size)
        policy = Policy(rng.choice(SCHEDULES[1:]), rng.randint(0, 2), forward_first=rng.random() < 0.5)
        timetable, incoming = make_timetable(stages, rng.randint(1, 12), policy, Passes.BOTH, 0, job.rank), {}
        padding = bytes(rng.choice([0, 0, 1 << 20]))  # a header that comes in two parts
        for peer, count in timetable.expected.items():
            transport.announce(peer, count)
        for action in timetable.actions:
            kind, stage, microbatch = action
            if kind in SENDS.values():
                transport.send(
                    timetable.ranks[partner(action)[1]],
                    str(partner(action)),
                    [partner(action), padding],
                    [torch.tensor([float(seed)] * 8)],
                    [32] if kind == SEND_GRADIENTS else None,
                )
            elif kind in RECEIVES.values():
                sizes = [32] if kind == RECEIVE_GRADIENTS else None
                incoming[action] = transport.expect(timetable.ranks[partner(action)[1]], str(action))
                transport.post(incoming[action], sizes)
            elif (expected := (RECEIVES.get(kind), stage, microbatch)) in incoming:
                data, (tensor,) = transport.finish(incoming.pop(expected))
                assert data == (expected, padding) and tensor.tolist() == [seed] * 8
        transport.flush()
        assert job._world.exchange("testing", int, len(incoming)) == [0] * job.world_size


@on_ranks(2, rig="cpu", length=[2, 512])
def test_small_and_large_messages_on_plain_gloo(job, length):
    with Twins(lambda: Lm(tied=True), next_token, tokens(), placement={"embed": 0, "head": 1}) as twins:
        twins.at_every_cut(lambda: tokens(length=length))
        ids = tokens(length=min(length, 128))["ids"]
        twins.close(twins.pipe(ids), twins.plain(ids), "output")
        twins.close(
            torch.tensor(twins.pipe.predict(ids, lambda m, b: m(b).tolist())), twins.plain(ids), "a long header"
        )


@on_ranks(2, rig="cpu")
def test_only_the_transports_threads_give_way_to_compute(job):
    policies = [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]
    assert os.SCHED_BATCH in policies and os.sched_getscheduler(0) == os.SCHED_OTHER


@on_ranks(2)
def test_all_layer_norms_on_one_rank(job):
    with Twins(Lm, next_token, tokens(), placement={nn.LayerNorm: 1}) as twins:
        twins.train(tokens(), tokens(5))
        assert [twins.pipe.placement[f"blocks.{index}.norm"] for index in range(4)] == [1] * 4
        assert all(is_away(block.norm.weight) == (job.rank == 0) for block in twins.model.blocks)


@on_ranks(2, rank=[0, 1])
def test_a_pin_on_a_tied_weights_second_name(job, rank):
    with Twins(
        lambda: Lm(tied=True), next_token, tokens(), placement={"embed": 1 - rank, "head.weight": rank}
    ) as twins:
        assert twins.pipe.placement["head"] == rank
        if job.rank == 0:
            with swaprt.connect(job.name) as client:
                assert client.reassign({"head.weight": 1 - rank}, dry_run=True).moved == {"head": (rank, 1 - rank)}
        twins.train(tokens())
        with pytest.raises(swaprt.SwaprtError, match="Give the class itself"):
            twins.pipe.reassign({"LayerNorm": 1})


@on_ranks(2)
def test_a_layer_too_coarse_to_balance_is_opened(job):
    class Lopsided(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Lm(8, width=256), nn.LayerNorm(256)])

        def forward(self, ids):
            return self.blocks[1](self.blocks[0](ids))

    with Twins(Lopsided, next_token, tokens(8, 32), microbatches=4) as twins:
        assert {rank for name, rank in twins.pipe.placement.items() if name.startswith("blocks.0.blocks.")} == {0, 1}
        twins.train(tokens())


@on_ranks(slow=[4], rig="strict", schedule=["1f1b", "zero-bubble"])
def test_two_replicas_of_two_stages(job, schedule):
    options = {"replicas": 2, "microbatches": 5, "schedule": schedule, "placement": {"embed": 0, "head": 1}}
    with Twins(lambda: Lm(tied=True), next_token, tokens(), adamw, **options) as twins:
        twins.train(tokens(), tokens(3), tokens(1))
        twins.backward(tokens())
        twins.pipe.reassign({"blocks.0": 1, "blocks.3": 0})  # in the middle of an accumulation
        twins.backward(tokens())
        twins.close(twins.pipe.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1), "norm")
        twins.update()
        ids = tokens()["ids"]
        twins.close(twins.pipe(ids), twins.plain(ids), "output")
        twins.check_state_dict()


@on_ranks(2)
def test_replicas_alone_keep_unused_gradients_none(job):
    with Twins(lambda: Net(spare=lambda: nn.Linear(2, 2)), mse, pairs(), replicas=2) as twins:
        twins.train(pairs(), pairs())


@on_ranks(2)
def test_trace(job):
    with tempfile.TemporaryDirectory() as folder, Twins(Lm, next_token, tokens(), schedule="1f1b") as twins:
        twins.pipe.trace(Path(folder, "trace.json"), steps=2)
        twins.train(tokens(), tokens(), tokens())
        if job.is_main:
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
            tracks = {(e["pid"], e["args"]["name"]) for e in events if e["name"] == "thread_name"}
            assert tracks == {(rank, name) for rank in (0, 1) for name in ("compute", "transfer", "swap")}
            assert sum(e.get("cat") == "compute" for e in events) == 2 * 2 * 3 * 2  # steps, ranks, microbatches, ways
            starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
            assert len(starts) == 12 and starts.keys() == ends.keys()
            assert all(starts[i]["ts"] < ends[i]["ts"] and starts[i]["pid"] != ends[i]["pid"] for i in starts)


@on_ranks(2, rig="strict")
def test_the_checking_wire_catches_what_gloo_forgives(job):
    wire, peer = job._world.transport.wire, 1 - job.rank
    job._world.transport.warm([(0, 1)])
    with pytest.raises(BrokenRule, match="both receive first"):
        wire.receive(torch.zeros(4), peer).wait()
    with pytest.raises(BrokenRule, match="size or dtype"):
        (wire.send(torch.zeros(3), peer) if job.is_main else wire.receive(torch.zeros(4), peer)).wait()
    with pytest.raises(BrokenRule, match="contiguous"):
        wire.send(torch.zeros(2, 3).t(), peer)


@on_ranks(2)
def test_a_deferred_product_is_safe_from_what_autograd_adds_to_its_gradient(job):
    class Positioned(nn.Module):
        """With one sample in a microbatch, the table's gradient takes over the memory of the product's."""

        def __init__(self):
            super().__init__()
            self.linear, self.table = nn.Linear(768, 768), nn.Parameter(torch.zeros(3, 768))

        def forward(self, x):
            return (self.table.unsqueeze(0) + self.linear(x)).tanh()

    def batch():
        return torch.randn(4, 3, 768), torch.randn(4, 3, 768)

    options = {"schedule": "zero-bubble", "microbatches": 4, "placement": {"[01]": 0, "[23]": 1}}
    with Twins(lambda: nn.Sequential(*(Positioned() for _ in range(4))), mse, batch(), **options) as twins:
        twins.train(batch(), batch())


@on_ranks(2)
def test_rows_of_zeros_stay_in_a_sparse_gradient(job):
    def loss_fn(model, batch):
        return (model(batch[0]).square().mean(1) * batch[1]).mean()

    def batch(step):
        return torch.arange(6), (torch.arange(6) % 3 != step).float()

    def build():
        return nn.Sequential(nn.Embedding(8, 4, sparse=True))

    with Twins(build, loss_fn, batch(0), lambda m: torch.optim.SparseAdam(m.parameters(), 0.1), replicas=2) as twins:
        twins.train(*map(batch, range(3)))


@on_ranks(2)
def test_an_output_is_joined_along_the_axis_that_grows_with_the_batch(job):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 8, num_layers=2, batch_first=True))

    x = torch.randn(6, 2, 8)
    with Twins(build, lambda m, b: m(b)[0].sum(), x) as twins, torch.no_grad():
        torch.testing.assert_close(twins.pipe(x), twins.plain(x))


@on_ranks(2)
def test_nothing_is_deferred_if_backward_overwrites_what_forward_saved(job):
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x * 2)
            return y

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].div_(2)
            return gradient * 2

    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(Reversible.apply(x)).tanh()

    def batch():
        return torch.randn(6, 768), torch.randn(6, 768)

    with Twins(
        lambda: nn.Sequential(*(Wide(768, 768) for _ in range(4))), mse, batch(), schedule="zero-bubble"
    ) as twins:
        twins.train(batch())


@on_ranks(2)
def test_an_attribute_that_a_layer_sets_on_its_result_crosses_the_cut(job):
    class Noting(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * getattr(x, "factor", 1.0)
            y.factor = 0.5
            return y

    with Twins(lambda: nn.Sequential(Noting(8, 8), Noting(8, 8)), mse, pairs()) as twins:
        twins.train(pairs())
