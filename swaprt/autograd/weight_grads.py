"""Splits backward into the part that the previous stage waits for and the part that can wait.

During a step, each large weight has a class that routes its matrix products and lookups through the
Functions below. Their backward computes the input's gradient at once, and only queues the factors of
the weight's. A queued product is later added straight into `.grad`, which also saves a temporary of
the weight's size. No graph is kept or walked. Any other use of a weight runs whole, as usual.

Every schedule and placement takes this path for the same weights, so all round alike.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swaprt.errors import SplitError
from swaprt.model.absent import Away
from swaprt.support import private
from swaprt.support.signatures import Args, Function, Kwargs

# Below these, the detour through Python costs as much as postponing gains.
MIN_ELEMENTS, MIN_ELEMENTS_ON_A_GPU = 1 << 17, 1 << 19


class Product(NamedTuple):
    """A weight's gradient that is yet to be computed."""

    weight: Tensor
    add: Callable[[Tensor, Tensor, Tensor], None]
    one: Tensor
    other: Tensor
    shared: tuple[bool, bool]  # a factor is a gradient that autograd also passes elsewhere, and may yet add to
    versions: tuple[int, int] | None = None  # of the factors, once it is kept
    urgent: bool = False  # its factors are too large to keep

    def kept(self) -> Product:
        """Safe to compute after this backward pass."""
        one, other = (t.clone() if shared else t for t, shared in zip((self.one, self.other), self.shared, strict=True))
        return self._replace(one=one, other=other, versions=(private.version(one), private.version(other)))


_routed: dict[int, Tensor] = {}  # by id
_by_storage: dict[int, Tensor] = {}  # the same, as they were when compiled code last asked
_heads: dict[int, Function] = {}  # by a weight's id: what takes the place of `F.linear`
_unsaved: Sized | None = None  # what a recomputation has yet to save
_sink: Callable[[Product], None] | None = None  # a global, as autograd moves deeply nested passes to other threads


def least_elements(on_a_gpu: bool) -> int:
    return MIN_ELEMENTS_ON_A_GPU if on_a_gpu else MIN_ELEMENTS


def qualifies(weight: Tensor, on_a_gpu: bool) -> bool:
    return weight.dim() == 2 and weight.numel() >= least_elements(on_a_gpu) and weight.is_floating_point()


def _add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    gradient = weight.grad
    if gradient is None or gradient.is_sparse:
        product = left.mm(right).to(private.gradient_dtype(weight))
        weight.grad = product if gradient is None else product.add_(gradient)
    elif left.dtype is gradient.dtype:
        gradient.addmm_(left, right)
    else:
        gradient.add_(left.mm(right))


def _add_rows(weight: Tensor, indices: Tensor, rows: Tensor) -> None:
    if weight.grad is None or weight.grad.is_sparse:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    weight.grad.index_add_(0, indices, rows)


def apply(product: Product) -> None:
    """Gradients must be off, as they are during backward."""
    weight, add, one, other, _, versions, _ = product
    with private.no_torch_function():
        if versions not in (None, (private.version(one), private.version(other))):
            raise SplitError(
                "A backward pass has overwritten a tensor that a postponed weight gradient needs, unlike in the "
                'recorded run. Have the example take that path too, or pass schedule="1f1b".'
            )
        add(weight, one, other)


def _sole_holders() -> tuple[int, ...]:
    """The counts of references that a gradient has when only one node gets it."""
    counts = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, x: Tensor) -> Tensor:
            return x + 1

        @staticmethod
        def backward(ctx: object, gradient: Tensor) -> None:
            counts.append(private.holders_of(gradient))

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(2, 2, device="cpu", requires_grad=True)
        (Probe.apply(x).view(4) * 2).sum().backward()
    return counts[0]


_SOLE = _sole_holders()


def is_shared(gradient: Tensor) -> bool:
    """In a Function's backward: whether it has other holders than this node."""
    return gradient.layout is not torch.strided or any(map(operator.gt, private.holders_of(gradient), _SOLE))


class _Linear(torch.autograd.Function):
    """`x @ weight + bias`, or with `flipped`, `x @ weight.T + bias`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor:
        cast = weight if weight.dtype is x.dtype else weight.to(x.dtype)
        ctx.save_for_backward(x, cast)
        ctx.weight, ctx.flipped = weight, flipped
        ctx.set_materialize_grads(False)
        if _unsaved is not None and len(_unsaved) <= 2:  # a recomputation ends with these, and needs no product
            return x.new_empty(0)
        return F.linear(x, cast if flipped else cast.t(), bias).detach()  # not a view, so it may be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        shared = is_shared(gradient)
        x, cast = ctx.saved_tensors  # a checkpoint recomputes here, and must be routed as it was in forward
        with private.no_subclass_function():
            differentiable = torch.is_grad_enabled()
            if differentiable and not cast.requires_grad:
                cast = ctx.weight.to(x.dtype)
            # The cheap steps come first, since a product leaves the processor's caches cold.
            shape, flipped, needs = x.shape, ctx.flipped, ctx.needs_input_grad
            rows, inputs = gradient.reshape(-1, gradient.shape[-1]), x.reshape(-1, shape[-1])
            left, right = (rows.t(), inputs) if flipped else (inputs.t(), rows)
            for_bias = rows.sum(0) if needs[2] else None
            for_x = rows.mm(cast if flipped else cast.t()).view(shape) if needs[0] else None
            if _sink is None or differentiable or not private.accumulating() or private.has_gradient_hooks(ctx.weight):
                return for_x, left @ right, for_bias, None
            _sink(Product(ctx.weight, _add_product, left, right.detach(), (shared and flipped, shared and not flipped)))
            return for_x, None, for_bias, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding = weight, None if padding is None else padding % len(weight)
        ctx.set_materialize_grads(False)
        return F.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        shared = is_shared(gradient)
        indices, rows = ctx.saved_tensors[0].reshape(-1), gradient.reshape(-1, gradient.shape[-1])
        if ctx.padding is not None:
            rows = rows.masked_fill((indices == ctx.padding)[:, None], 0)
        if (
            _sink is None
            or torch.is_grad_enabled()
            or not private.accumulating()
            or private.has_gradient_hooks(ctx.weight)
        ):
            return None, rows.new_zeros(ctx.weight.shape).index_add(0, indices, rows), None
        _sink(Product(ctx.weight, _add_rows, indices, rows, (False, shared)))
        return None, None, None


_apply_linear, _apply_lookup = private.bare_apply(_Linear), private.bare_apply(_Lookup)


def _linear(x: Any, weight: Any, bias: Any = None, *, flipped: bool = True) -> Any:
    if id(weight) not in _routed or not weight.requires_grad or type(x) is not Tensor or x.layout is not torch.strided:
        return NotImplemented
    if x.is_nested or not x.numel() or (bias is not None and bias.dim() != 1):
        return NotImplemented
    kind = x.device.type
    if torch.is_autocast_enabled(kind) and torch.float64 not in (x.dtype, weight.dtype):
        dtype = torch.get_autocast_dtype(kind)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype is not weight.dtype:
        return NotImplemented
    return _apply_linear(x, weight, bias, flipped)


def _plain_lookup(indices: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, **options: Any) -> bool:
    """Rows must not be summed in half precision, so autograd's own kernel makes such a gradient."""
    special = max_norm is not None or options.get("scale_grad_by_freq") or options.get("sparse")
    return not special and weight.itemsize >= 4


def _embedding(indices: Any, weight: Any, padding_idx: Any = None, *more: Any, **options: Any) -> Any:
    if id(weight) in _routed and weight.requires_grad and _plain_lookup(indices, weight, padding_idx, *more, **options):
        return _apply_lookup(indices, weight, padding_idx)
    return NotImplemented


def _matmul(x: Any, weight: Any) -> Any:
    return _linear(x, weight, flipped=False)


_ROUTES: dict[Any, Function] = {
    F.linear: _linear,
    torch.addmm: lambda bias, x, weight: _linear(x, weight, bias, flipped=False),
    F.embedding: _embedding,
    **dict.fromkeys([torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
}


def adds_in_place(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether this use of a large weight gets by without a temporary gradient of the weight's size."""
    if func is F.embedding:
        return _plain_lookup(*args, **kwargs)
    return (func in _ROUTES and not kwargs) or func is F.multi_head_attention_forward


class Routed(nn.Parameter):
    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if len(types) > 1 and any(issubclass(other, Away) for other in types):
            return NotImplemented  # so that it raises
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and (lazily := _heads.get(id(args[1]))) is not None:
            if (result := lazily(*args)) is not NotImplemented:
                return result
        usable = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if usable and func is F.multi_head_attention_forward and private.redispatch is not None:
            return private.redispatch(func, types, args, kwargs)  # look inside it for its products
        with private.no_subclass_function():
            if usable and func in _ROUTES and (not kwargs or func is F.embedding) and not private.transforming():
                if (result := _ROUTES[func](*args, **kwargs)) is not NotImplemented:
                    return result
            return func(*args, **kwargs)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, even for a head."""
    lazily = _heads.pop(id(weight), None)
    try:
        return F.linear(x, weight, bias)
    finally:
        _heads.update({} if lazily is None else {id(weight): lazily})


def add_gradient(weight: Tensor, left: Tensor, right: Tensor, urgent: bool) -> bool:
    """From a Function's backward: add `left @ right` to a weight's gradient. False if autograd has to be given that."""
    if id(weight) not in _routed or _sink is None or not private.accumulating() or private.has_gradient_hooks(weight):
        return False
    _sink(Product(weight, _add_product, left, right, (False, False), urgent=urgent))
    return True


def may_compile(weights: Sequence[Tensor], on_a_gpu: bool) -> bool:
    """Compiled code queues the products of all large weights that train, so each of those must be routed."""
    with private.no_torch_function():
        others = [weight for weight in weights if id(weight) not in _routed and weight.requires_grad]
        return not torch.is_grad_enabled() or not any(qualifies(weight, on_a_gpu) for weight in others)


def add_compiled(data: Tensor, left: Tensor, right: Tensor) -> None:
    """From compiled backward, which knows a weight only by its `data`, and will reuse the factors' memory."""
    with private.no_torch_function():
        key = private.storage_id(data)
        if key not in _by_storage or private.storage_id(_by_storage[key]) != key:  # swapping changes a storage
            _by_storage.update({private.storage_id(weight): weight for weight in _routed.values()})
    if _sink is not None and private.accumulating():
        _sink(Product(_by_storage[key], _add_product, left, right, (True, True)))


@contextlib.contextmanager
def only_saving(unsaved: Sized) -> Iterator[None]:
    """Around a recomputation, which ends as soon as nothing is `unsaved`."""
    global _unsaved
    outer, _unsaved = _unsaved, unsaved
    try:
        yield
    finally:
        _unsaved = outer


@contextlib.contextmanager
def routing(weights: Sequence[Tensor], heads: Mapping[Tensor, Function]) -> Iterator[None]:
    """Route the products of `weights`. One with gradient hooks is left to autograd, which runs them."""
    with private.no_torch_function():
        eligible = private.without_gradient_hooks([weight for weight in weights if weight.requires_grad])
    routed = [weight for weight in (*eligible, *heads) if type(weight) is nn.Parameter]
    for weight in routed:
        weight.__class__ = Routed
    _routed.update({id(weight): weight for weight in eligible if isinstance(weight, Routed)})
    _heads.update({id(weight): lazily for weight, lazily in heads.items()})
    try:
        yield
    finally:
        _routed.clear()
        _by_storage.clear()
        _heads.clear()
        for weight in routed:
            weight.__class__ = nn.Parameter


@contextlib.contextmanager
def collecting(sink: Callable[[Product], None]) -> Iterator[None]:
    """In this context, backward hands the weights' products to `sink`."""
    global _sink
    _sink = sink
    try:
        yield
    finally:
        _sink = None
