"""Divides a batch into microbatches, weighs them, and takes the digest by which ranks compare batches."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from swaprt.devices.device import Device
from swaprt.errors import UsageError
from swaprt.state.contents import SCALARS
from swaprt.support import arguments, private, tree

SAMPLED = 4096  # elements of each tensor that go into the digest
IGNORED_LABEL = -100
_REMEDY = "Split it yourself and pass swaprt.Microbatches([...])."


class Microbatches(list[Any]):
    """A batch that is already split. Each item goes to the function as it is."""

    def __init__(self, microbatches: Iterable[Any]) -> None:
        if isinstance(microbatches, str | Mapping) or not isinstance(microbatches, Iterable):
            raise arguments.wrong("microbatches", microbatches, "Give a list with one item for each.")
        super().__init__(microbatches)
        if not self:
            raise UsageError("swaprt.Microbatches needs at least one microbatch.")


@dataclass
class Microbatch:
    """One microbatch, taken apart, so that each stage can be given containers of its own to change."""

    leaves: list[Any]
    structure: tree.Structure
    size: int

    def build(self, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        leaves = [leaf.copy() if type(leaf) is list else leaf for leaf in self.leaves]
        value = tree.unflatten(leaves, self.structure)
        return value if change is None else tree.map_tensors(change, value)

    def as_given(self) -> Microbatch:
        """Before anything was dropped from it."""
        return self

    def with_rows(self, rows: slice | list[int]) -> Microbatch:
        """Only what is as long as the batch is divided."""

        def take(leaf: Any) -> Any:
            if not _has_rows(leaf, self.size):
                return leaf
            return leaf[rows] if is_array(leaf) or isinstance(rows, slice) else type(leaf)(leaf[row] for row in rows)

        made = {id(leaf): take(leaf) for leaf in self.leaves}
        size = len(range(self.size)[rows] if isinstance(rows, slice) else rows)
        return Microbatch([made[id(leaf)] for leaf in self.leaves], self.structure, size)

    def made_of(self, parts: list[Microbatch]) -> None:
        """The layers are about to run on these in its place."""

    def holds_cache(self) -> bool:
        """Whether it has tensors that earlier calls have left on the ranks."""
        return False

    def undoable(self) -> bool:
        """Whether it can be run again."""
        return True

    def elements(self) -> int:
        return sum(map(torch.numel, tree.tensors(self.leaves))) or 1

    def tokens(self) -> int:
        """The elements of its largest table of integers, padding included."""
        tables = [leaf for leaf in self.leaves if type(leaf) is Tensor and leaf.dim() == 2]
        return max([0, *[table.numel() for table in tables if table.dtype in (torch.int64, torch.int32)]])

    def signature(self) -> Hashable:
        """What may send the model down another path. Sizes and contents are no part of it."""
        return self.structure, tuple([_kind(leaf) for leaf in self.leaves])


def _kind(leaf: object) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.dim(), leaf.requires_grad, leaf.numel() == 0
    return leaf if isinstance(leaf, bool) else type(leaf)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def _has_rows(leaf: Any, size: int) -> bool:
    """Whether it has one for each of a batch's. Anything else goes to all microbatches."""
    return (is_array(leaf) or type(leaf) in (list, tuple)) and len(leaf) == size


def flatten_batch(batch: object) -> tuple[list[Any], tree.Structure]:
    """A list with no array in it, such as a batch's texts, stays one leaf."""

    def is_column(value: object) -> bool:
        if type(value) is not list and not (type(value) is tuple and value and isinstance(value[0], str)):
            return False
        return not any(isinstance(leaf, Tensor | np.ndarray) for leaf in tree.flatten(value)[0])

    return tree.flatten(batch, stop=is_column)


def batch_size(batch: object) -> int:
    if isinstance(batch, Microbatches):
        return sum(microbatch.size for microbatch in split(batch, 0))
    return _size(*flatten_batch(batch))


def is_ambiguous(batch: object) -> bool:
    return len({len(leaf) for leaf in flatten_batch(batch)[0] if is_array(leaf)} - {1}) > 1


def _size(leaves: list[Any], structure: tree.Structure) -> int:
    lengths = {len(leaf) for leaf in leaves if is_array(leaf)} or {len(x) for x in leaves if type(x) in (list, tuple)}
    if not lengths:
        raise UsageError(f"The batch has no tensor with a batch axis that swaprt can reach. {_REMEDY}")
    if len(lengths - {1}) > 1:
        named = zip(tree.paths(structure, "batch"), leaves, strict=True)
        shapes = {len(leaf): f"{path} has shape {tuple(leaf.shape)}" for path, leaf in named if is_array(leaf)}
        raise UsageError(f"The batch axis is ambiguous: {' but '.join(list(shapes.values())[:3])}. {_REMEDY}")
    if 0 in lengths:
        raise UsageError("The batch is empty.")
    return max(lengths)


def split(batch: object, count: int) -> list[Microbatch]:
    """At most `count` microbatches, divided along the first axis as `torch.tensor_split` would.

    A tensor whose first axis is 1, and anything else that is not as long as the batch, goes to all.
    """
    if isinstance(batch, Microbatches):
        flat = [flatten_batch(item) for item in batch]
        return [
            Microbatch(leaves, structure, next((len(x) for x in leaves if is_array(x)), 1))
            for leaves, structure in flat
        ]
    leaves, structure = flatten_batch(batch)
    size = _size(leaves, structure)
    count = min(count, size)
    if count == 1:
        return [Microbatch(leaves, structure, size)]
    sizes = [size // count + (index < size % count) for index in range(count)]
    edges = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    columns: dict[int, Any] = {}
    for leaf in leaves:
        if not _has_rows(leaf, size):
            if any(isinstance(value, Tensor) for value in getattr(leaf, "__dict__", {}).values()):
                raise UsageError(
                    f"The batch holds a {type(leaf).__name__}, whose tensors swaprt cannot divide. {_REMEDY}"
                )
            columns[id(leaf)] = [leaf] * count
        else:
            columns[id(leaf)] = [leaf[start:end] for start, end in edges]
            if type(leaf) is Tensor and not leaf.requires_grad:  # so that a write to one is no write to the others
                columns[id(leaf)] = [part.data for part in columns[id(leaf)]]
    return [Microbatch([columns[id(leaf)][k] for leaf in leaves], structure, sizes[k]) for k in range(count)]


def doubled(parts: list[Microbatch]) -> Microbatch:
    """The first of several microbatches, with each sample twice."""
    first = parts[0]
    shared = [
        all(p.leaves[i : i + 1] and p.leaves[i] is leaf for p in parts[1:]) for i, leaf in enumerate(first.leaves)
    ]
    return _join(first, first, shared)


def united(one: Microbatch, other: Microbatch) -> Microbatch:
    """Of two that `split` has made from one batch."""
    return _join(one, other, list(map(operator.is_, one.leaves, other.leaves)))


def _join(one: Microbatch, other: Microbatch, shared: list[bool]) -> Microbatch:
    leaves = []
    for leaf, more, same in zip(one.leaves, other.leaves, shared, strict=True):
        if same or not _has_rows(leaf, one.size):
            leaves.append(leaf)
        else:
            join = torch.cat if isinstance(leaf, Tensor) else np.concatenate
            leaves.append(join([leaf, more]) if is_array(leaf) else leaf + more)
    return Microbatch(leaves, one.structure, one.size + other.size)


def refuse_graphs(batch: object) -> None:
    """Backward would go through such a graph once for each microbatch, and on only some ranks."""
    for tensor in tree.tensors(list(batch) if isinstance(batch, Microbatches) else batch):
        if tensor.grad_fn is not None and ((base := private.view_base(tensor)) is None or not base.is_leaf):
            raise UsageError(
                "The batch holds a tensor that was computed with gradients on. Compute it under torch.no_grad(), "
                "or make what computes it a part of the model and call that in the loss function."
            )


def weigh(microbatches: list[Microbatch], loss_weight: Callable[[Any], SupportsFloat] | None) -> list[float]:
    """Each microbatch's share of the loss. The shares sum to one, unless all weights are zero."""
    given = [part.size if loss_weight is None else loss_weight(part.as_given().build()) for part in microbatches]
    weights = [arguments.number("The result of loss_weight", weight, 0, 1e300) for weight in given]
    total = sum(weights) or 1.0
    return [weight / total for weight in weights]


def _ignored_labels(leaves: object) -> int:
    """Labels on a GPU are not looked at, since that would stall it."""
    labels = [t for t in tree.tensors(leaves) if t.is_cpu and t.dtype is torch.int64 and t.layout is torch.strided]
    return sum(int(np.count_nonzero(t.numpy() == IGNORED_LABEL)) for t in labels)


def has_uneven_labels(batch: object, microbatches: list[Microbatch]) -> bool:
    if not isinstance(batch, Microbatches) and not _ignored_labels(batch):
        return False
    return len({_ignored_labels(part.as_given().leaves) / max(part.size, 1) for part in microbatches}) > 1


def warn_of_uneven_labels() -> None:
    warnings.warn(
        "The microbatches have different numbers of labels (those that are not -100), so the mean of their losses "
        "is not the mean over tokens. Pass loss_weight, such as lambda b: (b['labels'][:, 1:] != -100).sum().",
        stacklevel=5,
    )


@functools.lru_cache(maxsize=64)
def _by_name(structure: tree.Structure) -> list[int]:
    """A dict that was built from a set has another order on each rank."""
    paths = tree.paths(structure, "")
    return sorted(range(len(paths)), key=paths.__getitem__)


class Digests:
    """Checksums of batches. That of a tensor on a GPU comes one call late, so that the host never waits."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._late: list[Tensor] = []
        self._copied: Any = None

    def forget(self) -> None:
        """A call was refused, perhaps before some ranks had taken its digest."""
        self._late = []

    def __call__(self, batch: object, computed: bool = False) -> int:
        """If the script may have `computed` it, ranks on GPUs may differ in the last bits of its floats."""
        if self._late:
            self._device.wait_for(self._copied)
        samples, self._late = self._late, []
        plain: list[Any] = []
        leaves, structure = tree.flatten(list(batch) if isinstance(batch, Microbatches) else batch)
        for leaf in map(leaves.__getitem__, _by_name(structure)):
            if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
                plain.append(leaf.shape)
                if (count := leaf.numel()) and not (computed and not leaf.is_cpu and leaf.is_floating_point()):
                    sample = leaf.detach().reshape(-1)[:: count // SAMPLED | 1]
                    sample = sample.clone(memory_format=torch.contiguous_format).view(torch.uint8)
                    if sample.is_cpu:
                        samples.append(sample)
                    else:
                        self._late.append(self._device.download(sample))
            elif isinstance(leaf, np.ndarray):
                part = leaf.flat[:: leaf.size // SAMPLED | 1]
                texts = [item for item in part if type(item) in SCALARS] if leaf.dtype.hasobject else None
                plain.append((leaf.shape, zlib.crc32(part.tobytes()) if texts is None else texts))
            elif isinstance(leaf, bool | int | float | str | bytes | np.generic):
                plain.append(leaf)
        if self._late:
            self._copied = self._device.mark()
        digest = zlib.crc32(repr(plain).encode(errors="replace"))
        for sample in samples:
            digest = zlib.crc32(sample.numpy().data, digest)
        return digest
