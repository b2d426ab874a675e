"""Shows whether two batches give a function the same results for *all* weights, such as one with and without padding.

A comparison of two real runs cannot. In 16 bits it must allow errors that may be most of an update, and a term that is
zero today may not be tomorrow. So the function runs on fake tensors, and each value that comes from weights and the
batch gets a *sketch*: the same value in float64, for weights that are made up.

    what comes from the batch alone     is real, so masks, positions and labels are the true ones
    a product with a weight             has rank 4, so it costs little, and each result depends on all of its row
    a kink, a threshold, a factor 0     lets something through, so that no dependence can hide behind it
    an operator that cannot be run      must get the same operands in both runs

Two expressions that agree at such a random point are the same expression. What is compared is every single number that
the function computes, whatever becomes of it, and all that it returns or keeps.
"""

from __future__ import annotations

import gc
import math
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swaprt.batching.padding.branches import Step
from swaprt.profiler import recipes
from swaprt.profiler.standins import StandIns, written_by
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

TOLERANCE = 1e-6  # tables that the model makes from the batch, such as sines of positions, are in float32
LARGE = 1 << 22  # elements: no more of a weight are made up
RANK = 4

_SKETCH = "_swaprt_sketch"
_PRODUCT = re.compile(r"(^|_|::)(b?mm|addmm|baddbmm|gem[mv]|matmul|linear)($|_)")
_KINKED = re.compile(r"(relu|clamp(_min|_max)?|hardtanh|threshold|maximum|minimum|\w+shrink|sign|round|floor|ceil)_?")
_COMPARISONS = "eq", "ne", "lt", "gt", "le", "ge"
_DRAWN = 0.75  # in place of any random number, since those depend on shapes


class Unsketchable(Exception):
    pass


@dataclass
class Sketch:
    """What a run has shown: each with what it is, and some numbers that stand for it."""

    seen: list[tuple[str, list[float]]] = field(default_factory=list)
    results: dict[Any, float] = field(default_factory=dict)  # the entries of its loss
    steps: set[Step] = field(default_factory=set)

    def difference(self, other: Sketch) -> str:
        for (what, one), (_, two) in zip(self.seen, other.seen, strict=False):
            if len(one) != len(two) or not all(map(agree, one, two)):
                return f"{what} changes"
        return "" if len(self.seen) == len(other.seen) else "it computes other things"


def agree(one: float, other: float) -> bool:
    return math.isfinite(one) and math.isclose(one, other, rel_tol=TOLERANCE, abs_tol=1e-12)


def _noise(places: Tensor, seed: float) -> Tensor:
    """Between -1 and 1, and fixed by the place."""
    places = places.double()
    return (places * (0.754 + 0.01 * math.sin(seed)) + places.square().remainder(97) * 0.569 + 1.7 * seed).sin()


def _count(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def _on_the_cpu(value: object) -> object:
    if isinstance(value, torch.dtype):
        return _wide(value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


class Sketcher(private.TorchDispatchMode):
    """It goes above the mode in which `standins` run the operators."""

    def __init__(self, standins: StandIns) -> None:
        super().__init__()
        self.sketch, self._standins, self._seed = Sketch(), standins, 0
        self._living: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    # Three kinds of tensor: with a sketch, known, and made of weights alone

    def _of(self, tensor: Tensor) -> Tensor | None:
        """Views and writes need no rule, since it is a storage that has the sketch."""
        flat = getattr(tensor.untyped_storage(), _SKETCH, None)
        if flat is not None and flat.dtype is not _wide(tensor.dtype):
            raise Unsketchable("it reads a tensor's bytes as another dtype")
        return None if flat is None else flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _is_weight(self, tensor: Tensor) -> bool:
        return self._of(tensor) is None and not self._standins.knows(tensor)

    def _give(self, tensor: Tensor, values: Tensor | float) -> None:
        if self._of(tensor) is None:
            storage = tensor.untyped_storage()
            flat = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=_wide(tensor.dtype), device="cpu")
            setattr(storage, _SKETCH, flat)
            self._living.add(storage)
        own: Any = self._of(tensor)
        own.copy_(values) if isinstance(values, Tensor) else own.fill_(values)

    def _keep_contents(self, tensor: Tensor) -> None:
        """Of a known tensor, or of all that it is a part of, before a write makes them unknown."""
        if self._of(tensor) is None and self._standins.knows(tensor):
            whole = tensor if (base := private.view_base(tensor)) is None else base
            self._give(whole, self._values(whole))

    def _values(self, tensor: Tensor) -> Tensor:
        if (own := self._of(tensor)) is not None:
            return own
        if self._standins.knows(tensor):
            known = recipes.contents(tensor) if private.is_fake(tensor) else tensor
            return known.detach().to("cpu", _wide(tensor.dtype), copy=True)
        if tensor.numel() > LARGE:
            raise Unsketchable("it uses a large weight other than in a product or a lookup")
        places = torch.full((), int(tensor.storage_offset()), device="cpu")  # so that slices of it agree
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            places = places[..., None] + _count(size) * stride
        made = 0.6 + 0.4 * _noise(places, self._next_seed())
        return made.to(_wide(tensor.dtype))

    def _next_seed(self) -> int:
        self._seed += 1
        return self._seed

    # Looking

    def see(self, what: str, value: object) -> None:
        if isinstance(value, Tensor) and not self._is_weight(value):
            flat = self._values(value).reshape(-1)
            flat = (flat.abs() if flat.is_complex() else flat.double()).nan_to_num(math.nan, 1e3, -1e3)
            self.sketch.seen.append((what, [len(flat), float(flat.abs() @ (2 + _noise(_count(len(flat)), 0)))]))
        elif isinstance(value, int | float):
            self.sketch.seen.append((what, [float(value)]))

    def see_result(self, result: object) -> None:
        for key, value in result.items() if isinstance(result, dict) else [(None, result)]:
            for leaf in tree.flatten(value)[0]:
                self.see("the loss" if key is None else f"its result {key!r}", leaf)
            if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
                self.sketch.results[key] = float(self._values(value) if isinstance(value, Tensor) else value)

    def see_what_is_kept(self) -> None:
        """Once the function's result has been dropped."""
        if self._living:
            gc.collect()
        sizes = sorted(len(getattr(storage, _SKETCH)) for storage in self._living)
        self.sketch.seen.append(("a tensor that it keeps", list(map(float, sizes))))

    def launch(self, name: str, launch: Function, args: Args, kwargs: Kwargs) -> object:
        with private.no_torch_function(), private.no_dispatch_modes():
            for tensor in tree.tensors((args, kwargs)):
                self.see(f"what the kernel {name} is given", tensor)
        return launch(*args, **kwargs)

    # Running

    def __torch_dispatch__(
        self, operator: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "prim" or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        with private.no_torch_function():
            with private.no_dispatch_modes():
                operands = tree.tensors((args, kwargs))
                weights = {id(tensor) for tensor in operands if self._is_weight(tensor)}
                wanted = self._needs_sketch(operator, operands, weights)
                for tensor in written_by(operator, args, kwargs) if wanted else ():
                    self._keep_contents(tensor)
            result = operator(*args, **kwargs)
            with private.no_dispatch_modes(), private.no_autocast():
                made, name = tree.tensors(result), private.operator_name(operator)
                if wanted:
                    self._sketch(operator, args, kwargs, made)
                elif "empty" in name and not private.is_fake(made[0]):
                    made[0].zero_()
        return result

    def _needs_sketch(self, operator: private.Operator, operands: list[Tensor], weights: set[int]) -> bool:
        if torch.Tag.nondeterministic_seeded in operator.tags or any(self._of(t) is not None for t in operands):
            return True
        if weights and private.operator_name(operator).startswith("new_"):  # it takes only a dtype from the weight
            return True
        with_the_batch = any(tensor.dim() and id(tensor) not in weights for tensor in operands)
        return bool(weights) and with_the_batch and "dequantize" not in private.operator_name(operator)

    def _sketch(self, operator: private.Operator, args: Args, kwargs: Kwargs, made: list[Tensor]) -> None:
        name, named = private.operator_name(operator), private.named_arguments(operator, args, kwargs)
        returned, made = made, written_by(operator, args, kwargs) or made
        values = self._by_a_rule(operator, name, named, made)
        if values is None and made and operator.namespace == "aten":
            values = self._as_it_is(operator, name, args, kwargs)
        if values is None:
            for tensor in tree.tensors((args, kwargs)):
                self.see(f"what {name} is given", tensor)
            values = [_noise(_count(own.numel()), self._next_seed()).view(own.shape).abs() for own in made]
        for tensor, own in zip(returned if returned is not made else (), values, strict=False):
            self._give(tensor, own)  # a write to a real tensor returns a fake one
        for tensor, own in zip(made, values, strict=False):
            self._give(tensor, own)
            if tensor.numel() == 1 and tensor.is_floating_point() and "attention" not in name:
                self.see(f"a result of {name}", tensor)

    def _by_a_rule(
        self, operator: private.Operator, name: str, named: Kwargs, made: list[Tensor]
    ) -> Sequence[Tensor | float] | None:
        if name.startswith("_scaled_dot_product"):
            return [self._attention(named)]
        if name in ("native_dropout", "_fused_dropout"):
            return [self._values(next(iter(named.values()))), 1.0]
        if torch.Tag.nondeterministic_seeded in operator.tags:
            shaping = "self" if name.endswith(("_", "_like")) else ""
            for key in [key for key in named if key != shaping and not isinstance(named[key], bool)]:
                self.see(f"the distribution of {name}", named[key])
            return [_DRAWN] * len(made)
        if "empty" in name:
            return [0.0]
        if name in ("new_zeros", "new_ones", "new_full"):
            return [named.get("fill_value", float(name == "new_ones"))]
        if name == "embedding" and self._is_weight(named["weight"]):
            rows = self._values(named["indices"])[..., None]
            return [_noise(rows * 131 + _count(made[0].shape[-1]), self._next_seed())]
        return self._product(name, named, made[0]) if _PRODUCT.search(name) and made else None

    def _attention(self, named: Kwargs) -> Tensor:
        mask = named.get("attn_mask", named.get("attn_bias"))
        query, key, value = (self._values(named[part]) for part in ("query", "key", "value"))
        mask, options = None if mask is None else self._values(mask), {"scale": named["scale"], "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=named["is_causal"], **options)

    def _product(self, name: str, named: Kwargs, result: Tensor) -> list[Tensor] | None:
        """Of rows and a weight. What is added to it comes first."""
        operands = [named[key] for key in named if isinstance(named[key], Tensor)]
        added = operands.pop(0) if "add" in name else None
        if len(operands) < 2 or not self._is_weight(operands[1]) or operands[0].shape[:-1] != result.shape[:-1]:
            return None
        rows, seed = self._values(operands[0]).double(), self._next_seed()
        into, out = (_noise(_count(RANK * own.shape[-1]), seed + 0.5 * i) for i, own in enumerate((rows, result)))
        made = (rows @ into.view(-1, RANK) / math.sqrt(rows.shape[-1])).tanh() @ out.view(RANK, -1)
        return [made if added is None else made + self._values(added)]

    def _as_it_is(self, operator: private.Operator, name: str, args: Args, kwargs: Kwargs) -> list[Tensor] | None:
        leaves, structure = tree.flatten((args, kwargs))
        leaves = [self._values(leaf) if isinstance(leaf, Tensor) else _on_the_cpu(leaf) for leaf in leaves]
        args, kwargs = tree.unflatten(leaves, structure)
        if name.rstrip("_") in _COMPARISONS:
            mixed = torch.as_tensor(37.0 * args[0] + 11.0 * args[1], dtype=torch.float64, device="cpu")
            return [mixed.nan_to_num(0.0, 1.0, 2.0).sin() > -0.5]
        if name in ("mul", "mul_") and any(isinstance(own, Tensor) and own.is_floating_point() for own in args):
            args = tuple(0.37 if _is_a_zero(own) and place else own for place, own in enumerate(args))
            args = (torch.full_like(args[0], 0.37), *args[1:]) if _is_a_zero(args[0]) else args
        if name in ("_softmax", "_log_softmax"):
            args = *args[:2], False
        leak = args[0].nan_to_num(0, 0, 0) / 8 if _KINKED.fullmatch(name) and args[0].is_floating_point() else None
        try:
            results = tree.tensors(operator(*args, **kwargs))
        except (RuntimeError, IndexError):
            if name != "histc":
                return None
            results = [operator(args[0].double(), *args[1:], **kwargs)]
        return results if leak is None else [results[0] + leak]


def _is_a_zero(value: Any) -> bool:
    return (isinstance(value, int | float) or (isinstance(value, Tensor) and not value.dim())) and bool(value == 0)
