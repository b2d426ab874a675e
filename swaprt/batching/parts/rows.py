"""Finds the first site at which the rows of a batch meet. Up to there, the layers can run on them in parts.

The function runs on fake tensors, with one row repeated a prime number of times. An axis whose length that number
divides is then an axis of rows, however it has been reshaped, and each operator shows whether it works along one.
Any choice among the rows of a value, such as a shift by one, counts as that too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.split.dry_run import DryRun
from swaprt.split.record import NEVER
from swaprt.split.replay import Run
from swaprt.split.route import Route
from swaprt.split.tape import Handover, value_number
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

PRIMES = 23, 31, 37, 41, 47, 53, 59, 61

_AXES = "dim", "dims", "dimension"
_REARRANGING = frozenset(["cat", "stack", "_unsafe_view", "slice_scatter", "select_scatter", "index"])


@dataclass
class Rows:
    """What a function does with the rows of its batch."""

    keys: list[str] = field(default_factory=list)  # of the sites before they meet
    axes: dict[int, int] = field(default_factory=dict)  # by value number: its axis of rows, if it has one
    folded: list[int] = field(default_factory=list)  # the values whose axis of rows has the tokens in it too
    drawn: int = NEVER  # the first site that draws random numbers for each row
    widest: int = 0  # the bytes that one row has in the largest value
    summed: bool = False  # they meet in a loss that `adds_up`


def adds_up(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether this is the sum or the mean of one term for each label."""
    if func not in (F.cross_entropy, F.nll_loss) or len(args) != 2 or args[1].dtype is not torch.int64:
        return False
    plain = all(kwargs.get(name) is None for name in ("weight", "size_average", "reduce"))
    return plain and kwargs.get("reduction", "mean") in ("mean", "sum")


def telling_count(lengths: Iterable[int]) -> int:
    """A number of rows that cannot be taken for a factor of one of these, or of one that is shifted by a token."""
    near = {length + shift for length in lengths if length > 1 for shift in (-1, 0, 1)}
    return next((prime for prime in PRIMES if all(length % prime for length in near)), PRIMES[-1])


class RowProbe(Run):
    def __init__(self, route: Route, count: int) -> None:
        super().__init__(route, Handover())
        self.rows, self.met, self._row_count = Rows(), NEVER, count
        self._mixed = WeakIdKeyDictionary()  # tensors from the batch alone, in which rows have met
        self._hooks = RemovableHandle.next_id

    def found(self) -> Rows:
        self.rows.keys = [entry[0] for entry in self.tape[: self.met]]
        return self.rows

    def axes_of(self, tensor: Tensor) -> list[int]:
        return [axis for axis, length in enumerate(tensor.shape) if length and length % self._row_count == 0]

    def _meet(self) -> None:
        self.met = min(self.met, self.count)

    def begin_site(self, key: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        self._hooks = RemovableHandle.next_id
        if any(tensor in self._mixed for tensor in operands):
            self._meet()

    def execute(
        self, key: str, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], module: object
    ) -> Any:
        apart = self.met == NEVER
        result = super().execute(key, func, args, kwargs, operands, module)
        with private.no_torch_function():
            if apart and self.met != NEVER and adds_up(func, args, kwargs):  # a sum in float16 could overflow
                by_rows = all(self.axes_of(tensor) == [0] for tensor in operands)
                self.rows.summed = by_rows and result.dtype is not torch.float16
        return result

    def _note(self, key: str, result: Any, args: Args, kwargs: Kwargs, operands: list[Tensor], before: Any) -> Any:
        if self._hooks != RemovableHandle.next_id:  # a hook on a gradient would see a part of it
            self._meet()
        for position, leaf in enumerate(tree.flatten(result)[0]):
            if isinstance(leaf, Tensor):  # `.float()` may return its operand here, and a new tensor for lazy logits
                self._note_rows(leaf, value_number(self.count, position))
        return super()._note(key, result, args, kwargs, operands, before)

    def _new(self, tensor: Tensor, number: int) -> Any:
        self._note_rows(tensor, number)
        return super()._new(tensor, number)

    def _note_rows(self, tensor: Tensor, number: int) -> None:
        if number not in self.rows.axes and (axes := self.axes_of(tensor)):
            self.rows.axes[number] = axes[0]
            self.rows.folded += [number] * (tensor.shape[axes[0]] != self._row_count)
            self.rows.widest = max(self.rows.widest, tensor.numel() * tensor.itemsize // self._row_count)

    def see(self, operator: private.Operator, args: Args, kwargs: Kwargs, results: list[Tensor]) -> None:
        named = private.named_arguments(operator, args, kwargs)
        operands = tree.tensors((args, kwargs))
        if torch.Tag.nondeterministic_seeded in operator.tags and _draws(named):
            self.rows.drawn = min(self.rows.drawn, self.count)
            if not self.axes_of(results[0]):  # all rows must get the same
                self._meet()
        if any(tensor in self._mixed for tensor in operands) or self._mixes(operator, named, operands, results):
            self._mixed.update(dict.fromkeys(results, True))
            if self.inside or self._applying is not None:
                self._meet()

    def _mixes(
        self, operator: private.Operator, named: Kwargs, operands: list[Tensor], results: Sequence[Tensor]
    ) -> bool:
        name = private.operator_name(operator)
        if not results or name.startswith("new_") or not any(map(self.axes_of, operands)):
            return False
        if len(self.axes_of(results[0])) > 1:
            return True
        if operator.is_view or name in _REARRANGING:
            return private.is_fake(operands[0]) and self._chooses_rows(name, named, operands[0], results[0])
        if "batch_norm" in name:
            return bool(named.get("training", "no_" not in name))
        return not self.axes_of(results[0]) or not _along(name, named, operands[0]).isdisjoint(
            self.axes_of(operands[0])
        )

    def _chooses_rows(self, name: str, named: Kwargs, source: Tensor, result: Tensor) -> bool:
        if not (axes := self.axes_of(source)):
            return False
        if name == "index":
            index = named["indices"][axes[0]] if axes[0] < len(named["indices"]) else None
            if index is not None and index.dtype is not torch.bool:
                with private.no_dispatch_modes():
                    return private.is_fake(index) or index.flatten().tolist() != list(range(source.shape[axes[0]]))
        return not self.axes_of(result)


def _draws(named: Kwargs) -> bool:
    return named.get("dropout_p", 1.0) != 0 and named.get("train") is not False


def _along(name: str, named: Kwargs, first: Tensor) -> frozenset[int]:
    """The axes of its first operand along which an operator combines elements."""
    axes: Collection[int]
    if "attention" in name:
        axes = [-2]
    elif "convolution" in name or "pool" in name or "rnn" in name:
        axes = range(1, first.dim()) if "rnn" not in name else [0]
    else:
        given = [named[key] for key in _AXES if key in named]
        axes = [axis for axis in tree.flatten(given)[0] if axis is not None] or range(first.dim() * len(given))
    return frozenset(axis % max(first.dim(), 1) for axis in axes)


class Watching(private.TorchDispatchMode):
    def __init__(self, probe: RowProbe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_dispatch__(
        self, operator: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.namespace != "prim":
            with private.no_torch_function():
                self._probe.see(operator, args, kwargs or {}, tree.tensors(result))
        return result


def follow(run: DryRun, count: int) -> Rows:
    """For a batch of `count` equal rows. Where the function raises on those, they count as having met."""
    with run.experiment(run.anatomy.layers(run.opened)) as (route, standins), private.eager():
        probe, batch = RowProbe(route, count), run.fresh_batch(standins)
        with contextlib.suppress(Exception), standins.unmetered(), Watching(probe):
            probe(lambda: run.call(standins, batch), last=True)
    return probe.found()
