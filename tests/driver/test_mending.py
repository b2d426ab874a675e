"""A running job moves its layers by itself: after a trial that misled it, and while it swaps."""

import time

import pytest
from nets import Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from twins import Twins, adamw

from swaprt import hooks


def slowed(layers, seconds):
    """Sleeping, unlike computing, takes as long on a busy machine."""
    for layer in layers:
        hooks.on_phases(layer, forward_begin=lambda *_, layer=layer: time.sleep(seconds(layer)))


def blocks_on(pipe, rank):
    return sum(home == rank for name, home in pipe.placement.items() if name.startswith("blocks"))


@on_ranks(rig="cpu", slow=[2])
def test_a_plan_from_a_wrong_trial_is_mended_within_five_steps(job):
    def build():
        models.append(net := Net(count=8))
        if len(models) == 2:
            slowed(net.blocks, lambda layer: 0.12 if layer is net.blocks[7] and misleading else 0.02)
        return net

    models, misleading = [], True
    with Twins(build, mse, pairs(), rebalance=True, microbatches=6) as twins:
        assert blocks_on(twins.pipe, 0) != 4
        misleading = False
        twins.train(*(pairs() for _ in range(5)))
        assert blocks_on(twins.pipe, 0) == 4


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_a_slow_rank_sheds_layers_while_both_swap(job):
    def build():
        models.append(net := Lm(8))
        if len(models) == 2:
            slowed(net.blocks, lambda _: 0.03 * (job.rank == 1))
        return net

    models = []
    with Twins(build, next_token, tokens(4, 2), adamw, rebalance=True, microbatches=2, memory_budget="2.5MiB") as twins:
        before = blocks_on(twins.pipe, 1)
        assert all(rank.swapping for rank in twins.pipe.plan.ranks)
        for _ in range(30):
            twins.train(tokens(4, 2))
            if blocks_on(twins.pipe, 1) < before:
                break
        else:
            pytest.fail("no layer has moved")
        twins.train(tokens(4, 2))
        assert twins.pipe.plan.swaps
