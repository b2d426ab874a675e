"""`compile=True`, with the features that it must keep. Most cases leave out Inductor's slow code generation."""

import pytest
import torch
from nets import Lm, next_token, tokens, with_autocast
from ranks import on_ranks
from twins import Twins

import swaprt
from swaprt.autograd import weight_grads

QUICK = {"backend": "aot_eager"}


def wide(**more):
    return Lm(width=256, **more)


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return backend


@on_ranks(2, rig="cpu", schedule=["zero-bubble", "1f1b"])
def test_compiled_layers_defer_their_gradients_and_move(job, schedule):
    graphs, deferred, kept = [], [], weight_grads.Product.kept
    options = {
        "compile": {"backend": counting(graphs)},
        "schedule": schedule,
        "placement": {"": 0, "blocks.[23]": 1, "head": 1},
    }
    with Twins(wide, next_token, tokens(6), **options) as twins, pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_grads.Product, "kept", lambda product: deferred.append(product.shared) or kept(product))
        twins.train(tokens(6), tokens(6))
        assert len(graphs) == 1  # blocks share their code
        assert job.rank == 0 or ((True, True) in deferred) == (schedule == "zero-bubble")
        twins.pipe.reassign({"blocks.1": 1})
        twins.train(tokens(6))


VARIANTS = {
    "swapping": ({"memory_budget": "5MiB"}, next_token),
    "recomputing": ({"memory_budget": "18MiB", "swap_dir": False, "microbatches": 1}, next_token),
    "autocast": ({"tolerance": 3e-2}, with_autocast),
    "replicas": ({"replicas": 2}, next_token),
    "inductor": ({"compile": True, "schedule": "auto"}, next_token),
}


@on_ranks(slow=[2], rig="cpu", name=list(VARIANTS))
def test_together_with(job, name):
    torch.compiler.reset()
    (options, loss_fn), length = VARIANTS[name], 160 if name == "recomputing" else 6
    with Twins(wide, loss_fn, tokens(6, length), **{"compile": QUICK} | options) as twins:
        twins.train(tokens(6, length), tokens(6, length))
        assert name != "swapping" or twins.pipe.plan.swaps
        assert name != "recomputing" or any(rank.recompute for rank in twins.pipe.plan.ranks)


@on_ranks(slow=[2], rig="cpu", backend=["aot_eager", "inductor"])
def test_dropout_draws_what_it_would_without(job, backend):
    batch, losses = tokens(6), []
    for compiled in (False, {"backend": backend}):
        torch.manual_seed(0)
        with swaprt.Pipeline(wide(dropout=0.3), next_token, example=batch, microbatches=3, compile=compiled) as pipe:
            losses.append(pipe.step(batch))
    torch.testing.assert_close(*losses)


@on_ranks(2, rig="cpu", way=["wrapped", "in place", "forward"])
def test_a_model_that_is_compiled_as_a_whole_has_its_layers_compiled(job, way):
    def build():
        model, backend = wide(), counting(graphs) if built else "eager"
        built.append(model)
        if way == "in place":
            model.compile(backend=backend)
        elif way == "forward":
            model.forward = torch.compile(model.forward, backend=backend)
        return torch.compile(model, backend=backend) if way == "wrapped" else model

    graphs, built = [], []
    with Twins(build, next_token, tokens(6)) as twins:
        twins.train(tokens(6), tokens(6))
        twins.check_state_dict()
        assert graphs and set(twins.pipe.placement.values()) == {0, 1}
    assert swaprt.hooks.calls.is_compiled(twins.model)
