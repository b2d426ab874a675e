"""replicas="auto" takes the fastest split of the ranks that fits, and a plan points to a faster one."""

import pytest
from links import FAST, SLOW, linked
from nets import Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from twins import Twins, adamw

import swaprt


@on_ranks(2, slow=[4], rig="cpu", why=["a fast link", "a slow link", "no room", "a stateful layer", "one layer"])
def test_the_fastest_that_fits(job, why):
    def build():
        if why == "one layer":
            return nn.Embedding(256, 256)
        model = Lm(8)
        if why == "a stateful layer":
            model.blocks[1].up = nn.utils.parametrizations.spectral_norm(model.blocks[1].up)
        return model

    options = {"replicas": "auto", "microbatches": 4, "schedule": "auto"}
    options |= {"memory_budget": f"{14 // job.world_size}MiB"} if why == "no room" else {}
    with linked(job, SLOW if why == "a slow link" else FAST), Twins(build, next_token, tokens(), adamw, **options) as t:
        assert t.pipe.plan.replicas == (job.world_size if why in ("a fast link", "one layer") else 1)
        assert not t.pipe.plan.swaps
        t.train(tokens(), tokens())


@on_ranks(2, rig="cpu")
def test_the_plan_points_to_a_faster_count(job):
    def explained(link, **options):
        with linked(job, link), swaprt.Pipeline(Lm(), next_token, example=tokens(), microbatches=2, **options) as pipe:
            return pipe.plan.explain()

    assert "replicas=2 should be" in explained(FAST)
    assert "should be" not in explained(SLOW)
    assert "replicas=1 should be" in explained(SLOW, replicas=2)
    with pytest.raises(swaprt.SwaprtError, match="cannot go with"):
        swaprt.Pipeline(Net(), mse, example=pairs(), replicas="auto", placement={"first": 0})
