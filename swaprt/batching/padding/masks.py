"""Divides a padded batch so that little padding is left: rows of like length go together, without empty columns."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swaprt.devices.device import Device
from swaprt.errors import UsageError
from swaprt.runtime.microbatches import Microbatch, Microbatches, split
from swaprt.support import tree

WORTH_TELLING = 0.1  # of a batch's elements
PROBE_PADDING = 9  # columns on each padded side of a probe
_KEY = re.compile(r"(.*)(?:\['([^']*)'\]|\.(\w+))")


class Trim(NamedTuple):
    regroup: bool  # rows are sorted by length first
    margin: int  # columns of padding that stay on each side. Shifted labels may be predicted from one.


BEST = Trim(True, 0)
UNPADDED = Trim(False, 0)  # this very object stands for a batch that has nothing to drop
UNTRIMMED = Trim(False, 1 << 30)


class Traits(NamedTuple):
    sides: frozenset[tuple[int, int]]  # each mask's place among the leaves, with 0 or -1 for a side that is padded
    fills: frozenset[tuple[int, float | None]]  # each leaf's place, with what it has where there is padding
    edges: frozenset[int]  # leaves that have something else at a row's first token after padding, such as a label
    several: bool  # rows


class Tentative(str):
    """The name of a mask whose padding is dropped where that is proved exact, and is otherwise kept without a word."""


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
    return isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.layout is torch.strided and leaf.shape[1] > 0


class Padding:
    def __init__(self, name: str) -> None:
        self.name, self.tentative = name, isinstance(name, Tentative)
        self._apart: set[tuple[str, str]] = set()  # leaves that have had another length than their mask, as targets may

    def _places(self, part: Microbatch) -> list[int]:
        """Of the masks among the leaves."""
        named = zip(_names(part.structure), part.leaves, strict=True)
        return [
            i for i, ((_, key), leaf) in enumerate(named) if key == self.name and _is_table(leaf) and leaf.ndim == 2
        ]

    def _masks(self, part: Microbatch) -> dict[int, list[int]]:
        """The positions of the masks among the leaves, each with those of the leaves that it covers."""
        names, leaves = _names(part.structure), part.leaves
        masks = self._places(part)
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

    def traits(self, parts: Sequence[Microbatch]) -> Traits:
        """What a proof for one batch rests on. A batch with no padding has no sides."""
        sides, fills, edges = set[tuple[int, int]](), dict[int, set[float]](), set[int]()
        for part in parts:
            for mask, covered in self._masks(part).items():
                if not (empty := (part.leaves[mask] == 0).cpu()).any():
                    continue
                sides.update((mask, side) for side in (0, -1) if empty[:, side].any())
                for index in covered:
                    if (leaf := part.leaves[index]).shape == empty.shape:
                        cells = (leaf := leaf.detach().cpu())[empty]
                        fills.setdefault(index, set()).update((cells.min().item(), cells.max().item()))
                        firsts = leaf[:, 1:][empty[:, :-1] & ~empty[:, 1:]]
                        edges.update([index] * bool((firsts != cells[0]).any()))
        filled = frozenset((index, own.pop() if len(own) == 1 else None) for index, own in fills.items())
        return Traits(frozenset(sides), filled, frozenset(edges), max(part.size for part in parts) > 1)

    def widest(self, parts: Sequence[Microbatch]) -> tuple[int, Microbatch]:
        """Of those that have padding, with its columns."""
        masks = [(part.leaves[mask], part) for part in parts for mask in self._places(part)]
        return max(((mask.shape[1], part) for mask, part in masks if not mask.all()), key=lambda entry: entry[0])

    def probe(self, parts: Sequence[Microbatch], traits: Traits, lengths: Sequence[int]) -> Microbatch:
        """A small batch with these traits and rows of these lengths, which leaves a dependence the least room to hide.

        All of its real tokens count, as labels for one. A filling that varies is as large as it gets.
        """
        part = max(parts, key=lambda own: sum(int((own.leaves[mask] == 0).sum()) for mask in self._masks(own)))
        made, fills = part.with_rows([0] * len(lengths)), dict(traits.fills)
        for mask, covered in self._masks(part).items():
            before, after = (PROBE_PADDING * ((mask, side) in traits.sides) for side in (0, -1))
            row = int((real := (part.leaves[mask] != 0).cpu()).sum(1).argmax())
            tokens, places = real[row].nonzero().flatten(), torch.arange(before + max(lengths) + after, device="cpu")
            counts = torch.tensor(lengths if before or after else [max(lengths)] * len(lengths), device="cpu")[:, None]
            first = before + (0 if after else max(lengths) - counts)
            inside = (places >= first) & (places < first + counts)
            columns = tokens[(places - first + torch.arange(len(lengths), device="cpu")[:, None]) % max(len(tokens), 1)]
            for index in covered:
                leaf = part.leaves[index].detach().cpu()
                cells = leaf[row % len(leaf)][columns[: len(made.leaves[index])]]
                if index in fills and leaf.shape == real.shape:
                    fill = leaf[~real].max() if fills[index] is None and not real.all() else fills[index] or 0
                    counted = inside & ((places != first) | (index in traits.edges) | (not before))
                    cells = torch.where(cells == fill, leaf[real].max(), cells).masked_fill(~counted, fill)
                made.leaves[index] = cells
        return made


def hint(example: object, count: int) -> list[str]:
    """For a pipeline that was given no `padding`."""
    parts = split(example, count)
    for key in dict.fromkeys(key for _, key in _names(parts[0].structure) if key.endswith("mask")):
        trimmed = Padding(key).split(example, count, BEST)
        gain = 1 - sum(map(Microbatch.elements, trimmed)) / sum(map(Microbatch.elements, parts))
        if gain >= WORTH_TELLING:
            return [f'padding="{key}" would drop {gain:.0%} of the example, if that key is its mask of padding.']
    return []


def on_the_host(batch: object, device: Device) -> object:
    """With its tables of integers there, for one wait in all. Each mask on a GPU would take one of its own."""
    items = list(batch) if isinstance(batch, Microbatches) else batch
    tables = {id(t): t for t in tree.tensors(items) if _is_table(t) and not t.is_cpu and not t.is_floating_point()}
    if not tables:
        return batch
    copies = {key: device.download(table) for key, table in tables.items()}
    device.wait_for(device.mark())
    moved = tree.map_tensors(lambda tensor: copies.get(id(tensor), tensor), items)
    return Microbatches(moved) if isinstance(batch, Microbatches) else moved
