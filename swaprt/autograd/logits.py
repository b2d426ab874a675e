"""Logits that need not exist.

A large head's product returns a `Lazy` tensor, which has only its input and a list of steps:

    F.linear(x, weight)                       Lazy(x)
      .float(), / 30, .tanh(), .log_softmax   a further step, for each row alone
      [:, :-1], .view(-1, classes), [mask]    the same, done to x
      cross_entropy, gather, sum, logsumexp   computed in chunks of rows, by `head_products`
      anything else                           computed in full, so that no model can go wrong

Once one is computed in full, so are all that came from the same product, and from then on they stand for real tensors.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch

from swaprt.autograd import head_products, weight_grads
from swaprt.autograd.labels import on_the_host
from swaprt.errors import SplitError
from swaprt.model.anatomy import Anatomy
from swaprt.support import private, tree
from swaprt.support.metadata import METADATA
from swaprt.support.signatures import Args, Function, Kwargs

MIN_CLASSES = 2048
WORTH_A_WAIT = 1 << 24  # logits. To count labels that a GPU has computed takes a wait, which pays only for so many.


def possible_heads(anatomy: Anatomy) -> list[int]:
    """Matrices with many rows, of a shape that no block repeats."""
    tables = {i for module in anatomy.modules if isinstance(module, nn.Embedding) for i in anatomy.own_states(module)}
    with private.no_torch_function():
        large = [s for s in anatomy.parameters if s.tensor.dim() == 2 and len(s.tensor) >= MIN_CLASSES]
        shapes = Counter(state.tensor.shape for state in large if state.index not in tables)
        plain = [s for s in large if s.tensor.is_floating_point() and private.has_own_memory(s.tensor)]
        return [s.index for s in plain if shapes[s.tensor.shape] <= 2 and len(s.tensor) > s.tensor.shape[1]]


class Step(NamedTuple):
    change: Callable[[Tensor], Tensor]
    autocast: private.Autocast


@dataclass(eq=False)
class Product:
    """What all the lazy tensors from one `F.linear` share."""

    weight: Tensor
    bias: Tensor | None
    gradients: bool  # whether they were enabled
    members: list[weakref.ref[Lazy]] = field(default_factory=list)
    fused: bool = False  # something was computed without all of the logits, or could have been
    spelt_out: bool = False  # something needed all of them


@dataclass(eq=False)
class Formula:
    """How to compute one lazy tensor: from `x` for a chunk of rows, and by `whole` for all."""

    product: Product
    x: Tensor  # its last axis stands for the classes
    steps: tuple[Step, ...]
    dtype: torch.dtype
    whole: Callable[[], Tensor]
    classes_second: bool = False  # the tensor has them on axis 1, as cross_entropy wants
    real: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, _ = self.x.shape
        position = 1 if self.classes_second else len(rows)
        return (*rows[:position], self.product.weight.shape[0], *rows[position:])

    def in_full(self) -> Tensor:
        if self.real is None:
            with torch.set_grad_enabled(self.product.gradients):
                self.real = self.whole()
        return self.real

    def tail(self, logits: Tensor) -> Tensor:
        for change, autocast in self.steps:
            with private.autocast_as(logits.device.type, autocast):
                logits = change(logits)
        return logits


class _Postpone(torch.autograd.Function):
    """Gives a lazy tensor its place in the graph. Only code that goes past torch's functions sends a gradient there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, formula: Formula) -> Tensor:
        ctx.formula = formula
        return private.make_storageless(Lazy, formula.shape, dtype=formula.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        formula, needs, again = ctx.formula, ctx.needs_input_grad[:3], torch.is_grad_enabled()
        inputs: tuple[Any, ...] = formula.x, formula.product.weight, formula.product.bias
        with torch.enable_grad():
            inputs = tuple(None if tensor is None else tensor.view_as(tensor) for tensor in inputs)
            result = formula.tail(F.linear(inputs[0], inputs[1].to(formula.x.dtype), inputs[2]))
            result = result.movedim(-1, 1) if formula.classes_second else result
        wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=again))
        return *(next(found) if needed else None for needed in needs), None


_postpone = private.bare_apply(_Postpone)
_FORMULA = "_swaprt_formula"
_NEEDING_THE_GRAPH = torch.autograd.grad, torch.autograd.backward, Tensor.retain_grad, Tensor.register_hook


class Lazy(Tensor):
    @classmethod
    @private.never_compiled
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA and func is not Tensor.__repr__:
            with private.no_subclass_function():
                return func(*args, **kwargs)
        if func in _RULES and args and type(args[0]) is Lazy and (formula := _formula(args[0])).real is None:
            if torch.is_grad_enabled() == formula.product.gradients and "out" not in kwargs:
                if (result := _RULES[func](formula, func, *args[1:], **kwargs)) is not NotImplemented:
                    return result
        if func in _NEEDING_THE_GRAPH:
            _refuse_if_bypassed(tree.tensors((args, kwargs)))
        return _on_real_ones(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with enable_reentrant_dispatch():  # autograd is off here, and later uses of the real ones need their graph
            args, kwargs = tree.map_tensors(lambda t: real(t).detach() if type(t) is Lazy else t, (args, kwargs or {}))
        return func(*args, **kwargs)


class Bypassed(SplitError):
    """The script asks for the gradient of logits that its loss has gone past. They must be real from the start."""


def _refuse_if_bypassed(tensors: Sequence[Tensor]) -> None:
    for product in (_formula(tensor).product for tensor in tensors if type(tensor) is Lazy):
        if product.fused:
            product.spelt_out = True
            raise Bypassed("the gradient of the logits was asked for")


def _formula(tensor: Tensor) -> Formula:
    return vars(tensor)[_FORMULA]


def _lazy(formula: Formula) -> Tensor:
    made = _postpone(formula.x, formula.product.weight, formula.product.bias, formula)
    setattr(made, _FORMULA, formula)
    formula.product.members.append(weakref.ref(made))
    return made


def _spell_out(product: Product) -> None:
    """All at once, so that a later write reaches views of a tensor, and not what was computed from it before."""
    for member in product.members:
        if (tensor := member()) is not None:
            _formula(tensor).in_full()


def real(tensor: Tensor) -> Tensor:
    """The tensor itself, unless it is lazy."""
    if type(tensor) is not Lazy:
        return tensor
    formula = _formula(tensor)
    formula.product.spelt_out |= formula.real is None
    _spell_out(formula.product)
    return formula.in_full()


def alias(tensor: Tensor) -> Tensor:
    """Another lazy tensor for the same logits."""
    return _lazy(_formula(tensor))


def _on_real_ones(func: Function, args: Args, kwargs: Kwargs) -> Any:
    first = args[0] if args else None
    args, kwargs = tree.map_tensors(real, (args, kwargs))
    result = func(*args, **kwargs)
    return first if type(first) is Lazy and result is args[0] else result


class Heads:
    """Makes the lazy tensors of one run. Those that outlive it are computed, since their weights will change."""

    def __init__(self) -> None:
        self.products: list[Product] = []
        self._open = False

    def linear(self, x: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
        """NotImplemented if it has to be an ordinary product."""
        usual = (type(x) is Tensor or private.is_fake(x)) and x.layout is torch.strided and not x.is_nested
        if not (self._open and usual and x.dim() > 1 and x.numel()) or (bias is not None and bias.dim() != 1):
            return NotImplemented
        if private.in_backward() or private.transforming() or private.in_function_forward():
            return NotImplemented
        if torch.compiler.is_compiling() or private.checkpoint_region() is not None:
            return NotImplemented
        autocast = private.autocast_state(x.device.type)
        dtype = weight.dtype if autocast is None or torch.float64 in (x.dtype, weight.dtype) else autocast[0]
        if autocast is None and x.dtype is not dtype:
            return NotImplemented
        x, bias = x.to(dtype, copy=True), None if bias is None else bias.to(dtype)  # the script may write to its own
        self.products.append(product := Product(weight, bias, torch.is_grad_enabled()))
        return _lazy(Formula(product, x, (), dtype, lambda: _product(x, product)))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._open, self.products = True, []
        try:
            yield
        finally:
            self._open = False
        for product in self.products:
            for member in product.members:
                if (tensor := member()) is not None:
                    real(tensor)


def _product(x: Tensor, product: Product) -> Tensor:
    same = x.dtype is product.weight.dtype
    with private.autocast_as(x.device.type, None if same else (x.dtype, False)):
        return weight_grads.linear(x, product.weight, product.bias)


# Steps


def _step(formula: Formula, func: Function, *args: object, **kwargs: object) -> Any:
    """`func` must treat each row alone."""
    if tree.tensors((args, kwargs)):
        return NotImplemented
    autocast = private.autocast_state(formula.x.device.type)
    probe = func(torch.empty((0, 1), dtype=formula.dtype, device=formula.x.device), *args, **kwargs)
    if probe.device != formula.x.device or not probe.is_floating_point():
        return NotImplemented
    step = Step(lambda logits: func(logits, *args, **kwargs), autocast)

    def whole() -> Tensor:
        source = formula.in_full()
        with private.autocast_as(source.device.type, autocast):
            return step.change(source)

    return _lazy(replace(formula, steps=(*formula.steps, step), dtype=probe.dtype, whole=whole))


def _is_class_axis(formula: Formula, dim: object) -> bool:
    return isinstance(dim, int) and not formula.classes_second and dim in (-1, formula.x.dim() - 1)


def _log_softmax(formula: Formula, _: Function, dim: object = None, *more: object, **options: Any) -> Any:
    if not _is_class_axis(formula, dim) or more:
        return NotImplemented
    return _step(formula, torch.log_softmax, -1, dtype=options.get("dtype"))


# Rearranging the rows


def _rearranged(formula: Formula, x: Tensor, change: Callable[[Tensor], Tensor], **fields: Any) -> Tensor:
    return _lazy(replace(formula, x=x, whole=lambda: change(formula.in_full()), **fields))


def _reshape(formula: Formula, func: Function, *shape: Any, **options: object) -> Any:
    sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    if options or formula.classes_second or len(sizes) < 2 or not all(type(size) is int for size in sizes):
        return NotImplemented
    rows = math.prod(formula.x.shape[:-1])
    if sizes[-1] != formula.shape[-1] and not (sizes[-1] == -1 and math.prod(sizes[:-1]) == rows):
        return NotImplemented
    if (
        not rows
        or rows % (math.prod(sizes[:-1]) or rows + 1)
        or (-1 not in sizes[:-1] and math.prod(sizes[:-1]) != rows)
    ):
        return NotImplemented
    return _rearranged(formula, formula.x.reshape(*sizes[:-1], formula.x.shape[-1]), lambda t: func(t, *shape))


def _flatten(formula: Formula, func: Function, start_dim: int = 0, end_dim: int = -1) -> Any:
    if formula.classes_second or _is_class_axis(formula, end_dim):
        return NotImplemented
    return _rearranged(formula, func(formula.x, start_dim, end_dim), lambda t: func(t, start_dim, end_dim))


def _index(formula: Formula, func: Function, index: Any) -> Any:
    parts = list(index) if type(index) is tuple else [index]
    if formula.classes_second or not parts or any(type(part) in (list, bool, Lazy) for part in parts):
        return NotImplemented
    masks = [part.dim() - 1 for part in parts if isinstance(part, Tensor) and part.dtype is torch.bool]
    used = sum(part is not None and part is not ... for part in parts) + sum(masks)
    if used >= formula.x.dim() or any(part is ... for part in parts[:-1]):
        if type(parts[-1]) is not slice or parts[-1] != slice(None):
            return NotImplemented
    parts = [part.clone() if isinstance(part, Tensor) else part for part in parts]
    x = formula.x[tuple(parts)]
    return _rearranged(formula, x, lambda t: func(t, tuple(parts))) if x.dim() > 1 else NotImplemented


def _contiguous(formula: Formula, func: Function, **options: object) -> Any:
    return NotImplemented if options else _rearranged(formula, formula.x, func)


def _along_rows(formula: Formula, func: Function, *args: Any, **options: Any) -> Any:
    """For `chunk` and `split`."""
    dim = options.get("dim", args[1] if len(args) > 1 else 0)
    if formula.classes_second or _is_class_axis(formula, dim):
        return NotImplemented
    parts = enumerate(func(formula.x, *args, **options))
    return tuple(_rearranged(formula, x, lambda t, i=i: func(t, *args, **options)[i]) for i, x in parts)  # type: ignore[misc]


def _permute(formula: Formula, func: Function, *args: Any, **options: Any) -> Any:
    """Only to bring the classes to axis 1."""
    if formula.classes_second or formula.x.dim() != 3:
        return NotImplemented
    with private.no_dispatch_modes():
        order = func(torch.empty(0, 1, 2, device="meta"), *args, **options).shape
    if order != (0, 2, 1):
        return NotImplemented
    return _rearranged(formula, formula.x, lambda t: func(t, *args, **options), classes_second=True)


# What needs no more than a chunk at a time


def _in_chunks(formula: Formula, x: Tensor, finish: Function, extras: list[Tensor], summed: bool = False) -> Tensor:
    """`finish(logits, *extras)` for the rows of `x`, or the sum of that."""
    product, autocast = formula.product, private.autocast_state(x.device.type)
    weight, bias = product.weight, product.bias

    def tail(logits: Tensor, *extras: Tensor) -> Tensor:
        logits = formula.tail(logits)
        with private.autocast_as(logits.device.type, autocast):
            return finish(logits, *extras)

    product.fused = True
    if len(x) <= head_products.chunk_rows(weight):
        return tail(_product(x, product), *extras)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
    with private.autocast_as(x.device.type, None):
        if summed and trains and x.dtype is not torch.float16:  # whose small gradients need the scaler's factor
            return head_products.Total.apply(x, weight, bias, lambda *own: tail(*own).sum(), extras)
        results = head_products.Rows.apply(x, weight, bias, tail, extras)
    return results.sum() if summed else results


def _labelled(target: Tensor, ignored: int, logits: int) -> int | None:
    """How many rows have a label, if that is cheap enough to find out."""
    if private.is_fake(target):
        return None
    copy = on_the_host(target)
    return (
        None if copy is None and logits < WORTH_A_WAIT else int(((target if copy is None else copy) != ignored).sum())
    )


def _loss(formula: Formula, func: Function, target: Any, weight: Any = None, **options: Any) -> Any:
    """For `cross_entropy` and `nll_loss`. Rows without a label are skipped."""
    x, reduction, ignored = formula.x, options.get("reduction", "mean"), options.get("ignore_index", -100)
    old_style = options.get("size_average") is not None or options.get("reduce") is not None
    if old_style or not (formula.classes_second or x.dim() == 2) or reduction not in ("mean", "sum", "none"):
        return NotImplemented
    if target.dtype is not torch.int64 or target.shape != x.shape[:-1] or (weight is not None and weight.requires_grad):
        return NotImplemented
    x, labels, rows = x.flatten(0, -2), target.flatten(), None
    if (counted := _labelled(target, ignored, len(x) * len(formula.product.weight))) is not None and counted < len(x):
        rows = torch.nonzero_static(labels != ignored, size=counted).flatten()
        x, labels = x.index_select(0, rows), labels.index_select(0, rows)
    labels, summed = labels.clone(), reduction != "none"
    if len(x) <= head_products.chunk_rows(formula.product.weight):
        losses = _in_chunks(formula, x, lambda *both: func(*both, weight, **options), [labels])
    else:
        dtype = func(torch.zeros(1, 1, dtype=formula.dtype, device=x.device), labels.new_zeros(1)).dtype
        wide, each = torch.promote_types(dtype, torch.float32), options | {"reduction": "none"}
        losses = _in_chunks(formula, x, lambda *both: func(*both, weight, **each).to(wide), [labels], summed)
        if reduction == "mean":
            counts = labels != ignored
            losses = losses / (counts if weight is None else weight[labels * counts] * counts).sum()
        losses = losses.to(dtype)
    if summed:
        return losses
    if rows is not None:
        losses = losses.new_zeros(target.numel()).index_copy(0, rows, losses)
    return losses.view(target.shape)


def _for_each_row(
    formula: Formula, finish: Function, extras: list[Tensor], func: Function, *args: object, **options: object
) -> Tensor:
    """A few rows are computed in full, by `func`, so that several such uses share one product."""
    x = formula.x.flatten(0, -2)
    if len(x) <= head_products.chunk_rows(formula.product.weight):
        formula.product.fused = True
        _spell_out(formula.product)
        return func(formula.in_full(), *args, **options)
    results = _in_chunks(formula, x, finish, [extra.flatten(0, -2).clone() for extra in extras])
    return results.view(*formula.x.shape[:-1], *results.shape[1:])


def _gather(formula: Formula, func: Function, dim: object, index: Tensor, **options: object) -> Any:
    if not _is_class_axis(formula, dim) or options or index.shape[:-1] != formula.x.shape[:-1]:
        return NotImplemented
    return _for_each_row(formula, lambda logits, own: logits.gather(-1, own), [index], func, dim, index)


def _reduce(formula: Formula, func: Function, dim: object = None, *more: object, **options: object) -> Any:
    if not _is_class_axis(formula, dim):
        return NotImplemented
    return _for_each_row(formula, lambda logits: func(logits, -1, *more, **options), [], func, dim, *more, **options)


def _both(*names: str) -> list[Function]:
    """The methods and the functions with these names."""
    found = [getattr(owner, name, None) for name in names for owner in (Tensor, torch)]
    return [function for function in found if callable(function)]


_ARITHMETIC = "mul", "div", "true_divide", "add", "sub", "neg", "tanh"
_OPERATORS = [f"__{name}__" for name in ("mul", "rmul", "truediv", "add", "radd", "sub", "rsub", "neg")]
_RULES: dict[Function, Function] = {
    **dict.fromkeys(_both("float", "double", "half", "bfloat16", "to", *_ARITHMETIC, *_OPERATORS), _step),
    **dict.fromkeys([*_both("log_softmax"), F.log_softmax], _log_softmax),
    **dict.fromkeys(_both("view", "reshape"), _reshape),
    **dict.fromkeys(_both("flatten"), _flatten),
    **dict.fromkeys(_both("chunk", "split"), _along_rows),
    **dict.fromkeys(_both("transpose", "permute"), _permute),
    **dict.fromkeys(_both("gather"), _gather),
    **dict.fromkeys(_both("sum", "mean", "logsumexp"), _reduce),
    **dict.fromkeys([F.cross_entropy, F.nll_loss], _loss),
    Tensor.__getitem__: _index,
    Tensor.contiguous: _contiguous,
}
