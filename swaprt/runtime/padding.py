"""Cuts a padded batch so that little padding is left: rows of like length go together, without empty columns."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swaprt.errors import UsageError
from swaprt.runtime.microbatches import Microbatch, Microbatches, split
from swaprt.support import tree

WORTH_TELLING = 0.1  # of a batch's elements
_KEY = re.compile(r"(.*)(?:\['([^']*)'\]|\.(\w+))")


class Trim(NamedTuple):
    regroup: bool  # rows are sorted by length first
    margin: int  # columns of padding that stay on each side. Shifted labels may be predicted from one.


TRIMS = Trim(True, 0), Trim(True, 1), Trim(False, 0), Trim(False, 1)  # best first
UNTRIMMED = Trim(False, 1 << 30)


class Tentative(str):
    """The name of a mask whose padding is dropped only where a check finds that exact, and is otherwise left alone."""


@dataclass
class Trimmed(Microbatch):
    padded: Microbatch

    def as_given(self) -> Microbatch:
        return self.padded


@functools.lru_cache(maxsize=64)
def _names(structure: tree.Structure) -> list[tuple[str, str]]:
    """For each leaf, the path of its container, and its key or attribute there."""
    matches = [(path, _KEY.fullmatch(path)) for path in tree.paths(structure, "")]
    return [(found[1], found[2] or found[3] or "") if found else (path, "") for path, found in matches]


def _is_table(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 1 and leaf.layout is torch.strided and leaf.shape[1] > 0


class Padding:
    def __init__(self, name: str) -> None:
        self.name, self.tentative = name, isinstance(name, Tentative)
        self._apart: set[tuple[str, str]] = set()  # leaves that have had another length than their mask, as targets may

    def _masks(self, part: Microbatch) -> dict[int, list[int]]:
        """The positions of the masks among the leaves, each with those of the leaves that it covers."""
        names, leaves = _names(part.structure), part.leaves
        masks = [
            i for i, (_, key) in enumerate(names) if key == self.name and _is_table(leaves[i]) and leaves[i].dim() == 2
        ]
        found: dict[int, list[int]] = {mask: [] for mask in masks}
        for mask in masks:
            prefix = names[mask][0] if len(masks) > 1 else ""
            for index, (leaf, name) in enumerate(zip(leaves, names, strict=True)):
                if _is_table(leaf) and name[0].startswith(prefix) and name not in self._apart:
                    if leaf.shape[1] != leaves[mask].shape[1]:
                        self._apart.add(name)
                    elif len(leaf) in (1, len(leaves[mask])):
                        found[mask].append(index)
        return found

    def require_mask(self, example: object) -> None:
        if not self.tentative and not self._masks(part := split(example, 1)[0]):
            keys = [
                key
                for leaf, (_, key) in zip(part.leaves, _names(part.structure), strict=True)
                if key and _is_table(leaf)
            ]
            raise UsageError(
                f"padding={self.name!r} must name a mask of rows by tokens in the batch, and the example has none with "
                f"that key. Its keys are {keys}. Give the batch as a dict, and name its mask."
            )

    def split(self, batch: object, count: int, trim: Trim) -> list[Microbatch]:
        if trim.regroup and count > 1 and not isinstance(batch, Microbatches):
            batch = self._longest_first(split(batch, 1)[0])
        return [self.trimmed(part, trim.margin) for part in split(batch, count)]

    def _longest_first(self, whole: Microbatch) -> object:
        masks = [mask for index in self._masks(whole) if len(mask := whole.leaves[index]) == whole.size]
        lengths = sum(((mask != 0).sum(1).cpu() for mask in masks), torch.zeros(whole.size, device="cpu"))
        order = lengths.argsort(descending=True, stable=True).tolist()
        return whole.with_rows(order).build()

    def trimmed(self, part: Microbatch, margin: int, left: bool = True) -> Microbatch:
        leaves = list(part.leaves)
        for mask, covered in self._masks(part).items():
            if len(used := np.flatnonzero((part.leaves[mask] != 0).any(0).cpu().numpy())):
                columns = slice(max(0, used[0] - margin) * left, used[-1] + 1 + margin)
                made = {id(part.leaves[index]): part.leaves[index][:, columns].contiguous() for index in covered}
                leaves = [made.get(id(old), new) for old, new in zip(part.leaves, leaves, strict=True)]
        return Trimmed(leaves, part.structure, part.size, part)

    def traits(self, parts: Sequence[Microbatch]) -> Hashable:
        """What a check of one batch must share with another to hold for it: the padded sides, and what fills them."""
        found: set[Hashable] = set()
        for part in parts:
            for mask, covered in self._masks(part).items():
                if (empty := part.leaves[mask] == 0).any():
                    found.update((mask, side) for side in (0, -1) if empty[:, side].any())
                    for index in covered:
                        if (leaf := part.leaves[index]).shape == empty.shape:
                            cells = leaf[empty.to(leaf.device)]
                            found.add((mask, index, cells[0].item() if (cells == cells[0]).all() else None))
        return frozenset(found), max(part.size for part in parts) > 1


def hint(example: object, count: int) -> list[str]:
    """For a pipeline that was given no `padding`."""
    parts = split(example, count)
    for key in dict.fromkeys(key for _, key in _names(parts[0].structure) if key.endswith("mask")):
        trimmed = Padding(key).split(example, count, TRIMS[0])
        gain = 1 - sum(map(Microbatch.elements, trimmed)) / sum(map(Microbatch.elements, parts))
        if gain >= WORTH_TELLING:
            return [f'padding="{key}" would drop {gain:.0%} of the example, if that key is its mask of padding.']
    return []
