"""One output for the whole batch, from those of its microbatches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swaprt.errors import UsageError
from swaprt.runtime.microbatches import flatten_batch
from swaprt.support import tree

Axes = Sequence[Sequence[int]]  # for each tensor of an output, those that are known to grow with the batch


def is_ambiguous(output: object, sizes: Sequence[int]) -> bool:
    """Whether several axes of some tensor could be the batch's."""
    return len(sizes) > 1 and len(set(sizes)) == 1 and any(t.shape.count(sizes[0]) > 1 for t in tree.tensors(output))


def join(outputs: Sequence[Any], sizes: Sequence[int], growing: Axes = ()) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    flat = [flatten_batch(output) for output in outputs]
    structure = flat[0][1]
    if any(other != structure for _, other in flat):
        raise UsageError(
            "The microbatches' outputs differ in structure, so they cannot be joined. Run them one by one."
        )
    joined: dict[tuple[int, ...], Any] = {}  # an output may hold one tensor in several places
    leaves, known = [], iter(growing if len(growing) == len(tree.tensors(outputs[0])) else ())
    for path, parts in zip(
        tree.paths(structure, "output"), zip(*(leaves for leaves, _ in flat), strict=True), strict=True
    ):
        key, axes = tuple(map(id, parts)), next(known, None) if isinstance(parts[0], Tensor) else None
        if key not in joined:
            joined[key] = _join_leaf(path, parts, sizes, axes)
        leaves.append(joined[key])
    return tree.unflatten(leaves, structure)


def _join_leaf(path: str, parts: Sequence[Any], sizes: Sequence[int], growing: Sequence[int] | None = None) -> Any:
    first, pairs = parts[0], list(zip(parts, sizes, strict=True))
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        return _join_leaf(path, [torch.from_numpy(part) for part in parts], sizes).numpy()
    if isinstance(first, np.ndarray) and first.ndim and all(len(part) == size for part, size in pairs):
        return np.concatenate(parts)
    if isinstance(first, Tensor):
        if first.dim() == 0 and first.is_floating_point():
            return sum(part * (size / sum(sizes)) for part, size in pairs)

        def joinable(axis: int) -> bool:
            return len({(*part.shape[:axis], None, *part.shape[axis + 1 :]) for part in parts}) == 1

        axes = [a for a in range(first.dim()) if joinable(a) and all(part.shape[a] == size for part, size in pairs)]
        if growing is not None and len(axes) > 1:
            axes = [axis for axis in axes if axis in growing]
        if axes and (axes[0] == 0 or list(growing or ()) == axes[:1]):
            return torch.cat(list(parts), axes[0])
        if all(torch.equal(first, part) for part in parts):
            return first
        if len(axes) == 1:
            return torch.cat(list(parts), axes[0])
        if (
            first.dim()
            and joinable(0)
            and len({divmod(len(part), size) for part, size in pairs}) == 1
            and len(first) % sizes[0] == 0
        ):
            return torch.cat(list(parts))  # samples and positions share the first axis
    elif type(first) in (list, tuple) and all(len(part) == size for part, size in pairs):
        return type(first)(itertools.chain.from_iterable(parts))
    elif len({tree.pack(tree.flatten(part)) for part in parts}) == 1:
        return first
    raise UsageError(
        f"{path} differs between microbatches and has no batch axis along which to join it. Return one value for each "
        "sample, of the same shape in all microbatches."
    )
