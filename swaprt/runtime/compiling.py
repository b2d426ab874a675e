"""Compiles the layers that this rank runs, each when it is first called.

The compiler is shown plain parameters, so it would compute each weight's gradient in backward. A pass over its graph
puts an operator in that place which queues the product instead, as `autograd.weight_grads` does for eager code.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from swaprt.autograd import weight_grads
from swaprt.hooks.handle import Handle
from swaprt.model.anatomy import Anatomy, why_sealed
from swaprt.split.interception import current
from swaprt.support import patches, private
from swaprt.support.signatures import Function
from swaprt.swap.slots import cell_of


@functools.cache
def _queueing_linear() -> Function:
    """Made on first use, since defining an operator is slow."""

    @torch.library.custom_op("swaprt::linear_backward", mutates_args=())
    def backward_operator(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        rows = gradient.reshape(-1, gradient.shape[-1])
        weight_grads.add_compiled(weight, rows.t(), x.reshape(-1, x.shape[-1]))
        return rows.mm(weight.to(rows.dtype)).view(x.shape)

    backward_operator.register_fake(lambda gradient, x, weight: x.new_empty(x.shape))

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            ctx.save_for_backward(x, weight)
            return F.linear(x, weight, bias).detach()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
            return backward_operator(gradient, *ctx.saved_tensors), None, for_bias

    def linear(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return Linear.apply(x.to(dtype), weight.detach(), None if bias is None else bias.to(dtype))

    return linear


def _drop_checkpoints(graph: fx.GraphModule) -> None:
    """The compiler keeps a checkpointed region as a graph within the graph. The plan decides what is recomputed."""
    for node in private.checkpoint_nodes(graph):
        body, *inputs = node.args
        inner = getattr(graph, body.target).graph
        if not inner.find_nodes(op="get_attr", sort=False):
            with graph.graph.inserting_before(node):
                results = graph.graph.graph_copy(
                    inner, dict(zip(inner.find_nodes(op="placeholder"), inputs, strict=True))
                )
            for item in list(node.users):  # each takes one result
                item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
                graph.graph.erase_node(item)
            graph.graph.erase_node(node)
            graph.graph.erase_node(body)
    graph.recompile()


def _queue_products(graph: fx.GraphModule, on_a_gpu: bool) -> None:
    for node in graph.graph.find_nodes(op="call_function", target=F.linear):
        if node.kwargs or node.args[1].op != "placeholder":
            continue
        x, weight, result = map(private.example_value, (*node.args[:2], node))
        trains = isinstance(weight, nn.Parameter) and weight.requires_grad and result.requires_grad
        if trains and x.requires_grad and weight_grads.qualifies(weight, on_a_gpu):
            node.target, node.args = _queueing_linear(), (result.dtype, *node.args)
    graph.recompile()


def _call(function: Function, /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


class Compiler:
    def __init__(self, anatomy: Anatomy, options: Mapping[str, Any], on_a_gpu: bool) -> None:
        """`options` are `torch.compile`'s."""
        self._anatomy, self._on_a_gpu, self._options = anatomy, on_a_gpu, dict(options)
        inner = private.compiler_backend(
            self._options.pop("backend", "inductor"),
            self._options.pop("mode", None),
            self._options.pop("options", None),
            self._options.get("dynamic"),
        )

        def backend(graph: fx.GraphModule, inputs: list[Tensor]) -> Function:
            if current.keeping:
                _drop_checkpoints(graph)
            _queue_products(graph, on_a_gpu)
            with private.compiling_like_eager():
                return inner(graph, inputs)

        self._backend = backend
        self._compiled_call = torch.compile(_call, backend=backend, **self._options)
        self._layers: dict[str, Function] = {}

    def layer(self, name: str, call: Function) -> Function:
        """A single operator, such as a head or an embedding, gains nothing and stays as it is."""
        module = self._anatomy.named[name]
        if name not in self._layers:
            if not any(True for _ in module.children()) or any(map(why_sealed, module.modules())):
                return call
            compiled = torch.compile(call, backend=self._backend, **self._options)
            self._layers[name] = functools.partial(self._run, list(module.parameters()), call, compiled)
        return self._layers[name]

    def _region(self, checkpoint: Function, function: Any = None, *args: object, **kwargs: object) -> object:
        """If the compiler cannot take a checkpoint as a whole, it leaves out all that runs in it."""
        if function is not None and private.checkpoint_region() is None and current.keeping:
            function = functools.partial(self._compiled_call, function)
        return checkpoint(function, *args, **kwargs)

    def _run(
        self, weights: list[Tensor], call: Function, compiled: Function, /, *args: object, **kwargs: object
    ) -> Any:
        routed: list[tuple[Tensor, type]] = [
            (weight, type(weight)) for weight in weights if isinstance(weight, weight_grads.Routed)
        ]
        paged = [weight for weight in weights if cell_of(weight)]
        foreign = any(not isinstance(weight, weight_grads.Routed) for weight in paged)
        if foreign or private.transforming() or not weight_grads.may_compile(weights, self._on_a_gpu):
            return call(*args, **kwargs)
        _resident = [weight.detach() for weight in paged]  # each view keeps its weight from being evicted
        for weight, _ in routed:
            weight.__class__ = nn.Parameter
        try:
            with Handle(
                patches.detour("torch.utils.checkpoint", private.intercept_checkpoint_calls, self._region, "call")
            ):
                return compiled(*args, **kwargs)
        finally:
            for weight, cls in routed:
                weight.__class__ = cls
