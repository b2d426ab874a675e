"""Replicas share out the optimizer's state, and start their sums during the last backward pass."""

import copy

import pytest
import torch
from nets import Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins, adamw, sgd, shared_folder

import swaprt
from swaprt.support import tree
from swaprt.weights import sums


def state_bytes(optimizer):
    return sum(tensor.nbytes for tensor in tree.tensors(list(optimizer.state.values())))


def two_optimizers(model):
    rest = [p for name, p in model.named_parameters() if not name.startswith("blocks")]
    return [adamw(model.blocks), torch.optim.RMSprop(rest, 1e-3, eps=1e-3, foreach=True)]


@on_ranks(2, slow=[3, 4], optimizer=["adamw", "two", "momentum"])
def test_each_replica_keeps_a_share(job, optimizer):
    make = {"adamw": adamw, "two": two_optimizers, "momentum": sgd}[optimizer]
    replicas = 3 if job.world_size == 3 else 2
    with Twins(lambda: Lm(tied=True), next_token, tokens(), make, replicas=replicas, microbatches=4) as twins:
        twins.train(tokens(), tokens())
        own, whole = (sum(map(state_bytes, group)) for group in (twins.optimizers, twins.plain_optimizers))
        kept = job._world.exchange("testing", int, own)
        assert whole <= sum(kept) < 1.2 * whole and max(kept) < 1.6 * whole / job.world_size
        twins.backward(tokens())
        twins.close(twins.pipe.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1), "")
        if job.world_size == 4:
            twins.pipe.reassign({"blocks.0": 1, "blocks.3": 0})
        twins.update()
        for mine, theirs in zip(twins.optimizers, twins.plain_optimizers, strict=True):
            assert_close(mine.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-3, atol=1e-6)
            mine.load_state_dict(copy.deepcopy(theirs.state_dict()))
        twins.train(tokens())
        twins.check_state_dict()


@on_ranks(2, slow=[4], counts=[(2, 1), (1, 2)])
def test_a_checkpoint_opens_under_another_number_of_replicas(job, counts):
    with shared_folder(job) as folder:
        with Twins(Lm, next_token, tokens(), adamw, replicas=counts[0]) as first:
            first.train(tokens())
            first.pipe.save(folder / "saved")
        with Twins(Lm, next_token, tokens(), adamw, replicas=counts[1]) as second:
            second.plain, second.plain_optimizers = first.plain, first.plain_optimizers
            second.pipe.load(folder / "saved")
            second.train(tokens(), tokens())


@on_ranks(2)
def test_after_closing_every_replica_has_all_of_the_state(job):
    with Twins(Net, mse, pairs(), adamw, replicas=2) as twins:
        twins.train(pairs())
    (mine,), (theirs,) = twins.optimizers, twins.plain_optimizers
    assert_close(mine.state_dict(), theirs.state_dict(), check_device=False)
    twins.pipe = swaprt.Pipeline(twins.model, mse, example=pairs(), optimizer=mine, microbatches=3)
    with twins:
        twins.train(pairs())


@on_ranks(2)
def test_shares_are_swapped(job):
    with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, replicas=2, memory_budget="3.2MiB") as twins:
        assert twins.pipe.plan.ranks[0].swapping.paged
        twins.train(tokens(8, 2), tokens(8, 2))
        twins.check_state_dict()


@on_ranks(2)
def test_an_optimizer_of_another_library_is_left_whole(job):
    class Own(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["last"] = weight.grad.clone()
                weight.data.sub_(weight.grad, alpha=0.01)

    with Twins(Net, mse, pairs(), lambda model: Own(model.parameters(), {}), replicas=2) as twins:
        twins.train(pairs())
        assert state_bytes(twins.optimizers[0]) == state_bytes(twins.plain_optimizers[0])


@on_ranks(2, twice=[False, True])
def test_sums_start_during_the_last_backward_pass(job, twice):
    """A reentrant checkpoint adds to a weight's gradient once for each use, so some come after their sum began."""

    def glue(net, x):
        for block in [*net.blocks, *net.blocks[: 4 * twice]]:
            x = checkpoint(block, x, use_reentrant=True) if twice else block(x)
        return x

    def start(self, bucket, start=sums.Sums.start):
        early.append(torch._C._current_graph_task_id() != -1)
        start(self, bucket)

    early = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "BUCKET_BYTES", 512)
        patch.setattr(sums.Sums, "start", start)
        with Twins(lambda: Net(glue), mse, pairs(), replicas=2, microbatches=4) as twins:
            early.clear()
            twins.backward(pairs())
            assert sum(early) > 3
            twins.train(pairs(), pairs())
