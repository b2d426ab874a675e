"""Each public argument, given a wrong type, NaN, a negative or a huge value, raises an error that names it."""

import gc
import math
import tempfile

import numpy as np
import pytest
import torch
from nets import Net, mse, pairs
from ranks import on_ranks
from twins import Twins

import swaprt
from swaprt import hooks

BAD = [object(), math.nan, -7, 10**30, 10**5000, "x" * 5000, torch.ones(2), np.ones(2), {"a": ()}]


def sweep(calls, allowed=()):
    """`allowed` has the pairs of an argument's name and an index into BAD that mean something."""
    problems = []
    for label, call in calls.items():
        name = label.rpartition(" ")[2]
        for index, value in enumerate(BAD):
            try:
                if (name, index) not in allowed:
                    call(value)
                    problems.append(f"{label} took value {index}")
            except Exception as error:
                if not isinstance(error, swaprt.SwaprtError) or name not in str(error) or len(str(error)) > 600:
                    problems.append(f"{label} with value {index}: {type(error).__name__}: {str(error)[:200]}")
    assert not problems, "\n".join(problems)


@on_ranks(2)
def test_of_a_new_pipeline(job):
    def given(name):
        return lambda value: swaprt.Pipeline(**{"model": net, "loss_fn": mse, "example": pairs(), name: value}).close()

    net = Net(count=1)
    names = "model loss_fn example optimizer microbatches loss_weight scaler schedule placement memory_budget swap_dir"
    calls = {
        name: given(name)
        for name in [*names.split(), "rebalance", "replicas", "weights", "master_weights", "redundancy"]
    }
    sweep(calls, allowed=[("example", 6), ("example", 7)])
    with pytest.raises(swaprt.SwaprtError, match=r"microbatches is 1000000000\. .* at most 4,096"):
        calls["microbatches"](10**9)


@on_ranks(2)
def test_of_its_calls(job):
    with Twins(Net, mse, pairs()) as twins, tempfile.TemporaryDirectory() as folder:
        pipe = twins.pipe
        calls = {
            **{f"{call.__name__} batch": call for call in (pipe.step, pipe.evaluate, pipe.check)},
            **{f"{call.__name__} folder": call for call in (pipe.save, pipe.load, pipe.export)},
            **{f"{call.__name__} placement": call for call in (pipe.reassign, pipe.standby)},
            "a rank in placement": lambda v: pipe.reassign({"first": v}),
            "scale": lambda v: pipe.step(pairs(), v),
            "fn": lambda v: pipe.predict(pairs(), v),
            "dst": lambda v: pipe.predict(pairs(), mse, v),
            "max_norm": pipe.clip_grad_norm_,
            "norm_type": lambda v: pipe.clip_grad_norm_(1.0, v),
            "path": pipe.trace,
            "steps": lambda v: pipe.trace(f"{folder}/trace", v),
            "background": lambda v: pipe.save(folder, background=v),
            "missing_ok": lambda v: pipe.load(folder, missing_ok=v),
        }
        sweep(calls, allowed=[("batch", 6), ("batch", 7), ("scale", 2), ("max_norm", 3)])
        with pytest.raises(swaprt.SwaprtError, match="flag"):
            job.any(torch.ones(2))
        with swaprt.connect(job.name) as client:
            remote = {
                name: lambda v, n=name: client.reassign(**{"auto": True, n: v})
                for name in ("placement", "auto", "drain", "dry_run", "timeout")
            }
            remote |= {
                f"trace {name}": lambda v, n=name: client.trace(**{"path": f"{folder}/t", n: v})
                for name in ("path", "steps", "timeout")
            }
            sweep(remote | {"job": swaprt.connect})
        swaprt.connect(job.name).status()  # a client that is only dropped must not block the job's own sockets
        gc.collect()
        twins.pipe.reassign({"blocks.0": 1})
        twins.train(pairs())


def test_of_the_rest():
    net = Net()
    phases = "forward_begin", "forward_end", "backward_begin", "backward_end"
    calls = {
        "target": swaprt.profile,
        "microbatches": swaprt.Microbatches,
        "on_phases module": hooks.on_phases,
        "on_gradients module": hooks.on_gradients,
        "optimizers": hooks.on_optimizer_step,
        "hooks": hooks.use_param_hooks,
        **{name: lambda v, n=name: hooks.on_phases(net, **{n: v}) for name in phases},
        **{name: lambda v, n=name: hooks.on_gradients(net, **{n: v}) for name in ("inputs", "outputs")},
        **{name: lambda v, n=name: hooks.on_optimizer_step([], **{n: v}) for name in ("before", "after")},
    }
    sweep(calls, allowed=[("microbatches", 6), ("microbatches", 7)])


@on_ranks(2)
def test_the_ranks_must_give_the_same(job):
    with Twins(Net, mse, pairs()) as twins:
        x, y = (tensor.numpy() for tensor in pairs(600))
        y[300] += job.rank
        for call, said in (
            (lambda: twins.pipe.step(pairs(), 1.0 + job.rank), "scale=1.0, and rank 1 scale=2.0"),
            (lambda: twins.pipe.clip_grad_norm_(1 + job.rank), "max_norm=1.0 .* rank 1 max_norm=2.0"),
            (lambda: twins.pipe.clip_grad_norm_(1, 1 + job.rank), "rank 1 .* norm_type=2.0"),
            (lambda: twins.pipe.step((x, y)), "different batches"),
        ):
            with pytest.raises(swaprt.SwaprtError, match=said):
                call()
        twins.train(pairs())
