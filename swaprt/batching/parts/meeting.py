"""One batch, whose rows go through the layers in parts, and meet on the last stage.

    rank 0   part 0  part 1  part 2                                   back 0  back 1  back 2
    rank 1           part 0  part 1  part 2  the rest, and its back   back 0  back 1  back 2

Each part is cut off at the site where rows meet. Their tapes and values are then joined into those that the whole batch
would have had, and the function runs once more, on the whole batch, like any later stage. So the result is the whole
batch's, whatever the loss does with its rows.

If they meet in a loss that is a sum over labels, each part runs that site too, and the whole gets the sum of theirs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from swaprt.autograd.logits import Lazy
from swaprt.batching.parts.rows import adds_up
from swaprt.errors import SplitError
from swaprt.runtime.flights import Flight
from swaprt.runtime.watch import WatchedRun
from swaprt.split import effects
from swaprt.split.tape import END, NEW, Handover, Read, TapeEntry, value_number
from swaprt.state.freezing import KIND
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs


@dataclass(eq=False)
class Meeting:
    keys: Sequence[str]  # of the sites before it
    axes: Mapping[int, int]  # by value number: its axis of rows, if it has one
    ragged: bool = False  # parts have lost their padding on the right, and get zeros in its place
    summed: bool = False  # the last of those sites is such a loss
    lazy: bool = False  # logits that are lazy must not be computed in order to be joined
    drawing: bool = False  # the parts draw random numbers, so each needs a stream of its own
    checking: bool = True  # its result will be compared with the whole batch's
    trusted: set[int] = field(default_factory=set)  # host reads that may differ between a part and the whole

    def join(
        self, parts: Sequence[Handover], sizes: Sequence[int], flights: Sequence[Flight], anchor: Tensor
    ) -> Handover:
        """The gradients of the joined values become the seeds of the parts' `flights`."""
        if any([entry[0] for entry in part.tape] != list(self.keys) for part in parts):
            raise _unlike("takes another path")
        tape = [
            self._entry(site, entries) for site, entries in enumerate(zip(*(part.tape for part in parts), strict=True))
        ]
        told = {site: _told(site, parts, sizes) for site in set().union(*(part.told for part in parts))}
        values = [dict(zip((own[0] for own in part.numbers), part.tensors, strict=True)) for part in parts]
        numbers = [own for own in parts[0].numbers if all(own[0] in part for part in values)]
        columns = [
            flight.hand_on([part[own[0]] for own in numbers], anchor)
            for part, flight in zip(values, flights, strict=True)
        ]
        loss = value_number(len(self.keys) - 1, 0) if self.summed else None
        tensors = [
            _total(pieces, parts) if own[0] == loss else self._value(own[0], pieces)
            for own, *pieces in zip(numbers, *columns, strict=True)
        ]
        places = {index: numbers.index(own) for index, own in enumerate(parts[0].numbers) if own in numbers}
        shared = [[places[index] for index in group if index in places] for group in parts[0].shared]
        return Handover(tape, [], numbers, tensors, parts[-1].random, [own for own in shared if len(own) > 1], told)

    def compare(self, parts: Sequence[Sequence[Read]], whole: Sequence[Read]) -> None:
        """A branch on the batch's contents may be harmless, as for a mask that is all ones. Only a check can tell."""
        expected = set(map(tuple, whole))
        places = {place for reads in parts for place, result in reads if (place, result) not in expected}
        if self.checking:
            self.trusted |= places
        elif not places <= self.trusted:
            raise _unlike("branches otherwise")

    def _shape(self, number: int, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        axis, lengths = self.axes.get(number), list(itertools.zip_longest(*shapes))
        if any(
            None in own or (len(set(own)) > 1 and place != axis and not self.ragged)
            for place, own in enumerate(lengths)
        ):
            raise _unlike("has other shapes")
        return tuple(sum(own) if place == axis else max(own) for place, own in enumerate(lengths))

    def _entry(self, site: int, entries: Sequence[TapeEntry]) -> TapeEntry:
        key, structure, _, writes = entries[0]
        described: list[Any] = []
        columns: Iterable[Sequence[Any]] = itertools.zip_longest(*(entry[2] for entry in entries), fillvalue=(None,))
        for position, leaves in enumerate(columns):
            if all(leaf[0] == NEW for leaf in leaves):
                shape = self._shape(value_number(site, position), [leaf[1] for leaf in leaves])
                leaves = tuple((NEW, shape, *leaf[2:]) for leaf in leaves)
            if len(set(map(tuple, leaves))) > 1:
                raise _unlike(f"gets another result from {key}")
            described.append(leaves[0])
        return key, structure, described, writes

    def _value(self, number: int, pieces: Sequence[Tensor]) -> Tensor:
        shape, axis = self._shape(number, [piece.shape for piece in pieces]), self.axes.get(number)
        if axis is None:
            return max(pieces, key=torch.numel)

        def padded(piece: Tensor) -> Tensor:
            lacking = [0 if place == axis else length - piece.shape[place] for place, length in enumerate(shape)]
            return (
                torch.constant_pad_nd(piece, [n for own in reversed(lacking) for n in (0, own)])
                if any(lacking)
                else piece
            )

        return torch.cat(list(map(padded, pieces)), axis)


class PartRun(WatchedRun):
    """It ends at the meeting."""

    def __init__(self, meeting: Meeting, *args: Any) -> None:
        super().__init__(*args)
        self._meeting, self._stop = meeting, len(meeting.keys)
        self._terms: Tensor | None = None

    def begin_site(self, key: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        if self.count == self._stop:
            self._cut(key, operands)
        super().begin_site(key, args, kwargs, operands)

    def execute(
        self, key: str, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], module: object
    ) -> Any:
        if self._meeting.summed and self.count == self._stop - 1:
            with private.no_torch_function():
                if not adds_up(func, args, kwargs):
                    raise _unlike("has another loss")
                if kwargs.get("reduction", "mean") == "mean":
                    self._terms = (args[1] != kwargs.get("ignore_index", -100)).sum()
            kwargs = {**kwargs, "reduction": "sum"}
        return super().execute(key, func, args, kwargs, operands, module)

    def _note(self, key: str, result: Any, args: Args, kwargs: Kwargs, operands: list[Tensor], before: Any) -> Any:
        result = super()._note(key, result, args, kwargs, operands, before)
        if self._meeting.summed and self.count == self._stop:  # at once, so that no code of the script's sees it
            try:
                self._cut([*self.program.record.keys, END][self._stop], [result])
            finally:
                if self.handover is not None:
                    self.handover.terms = self._terms
        return result

    def _cut(self, key: str, operands: list[Tensor], random: list[Tensor] | None = None) -> None:
        """Lazy logits that the recording did not use again stay behind, even if this part has branched otherwise.

        Should the whole use them all the same, it finds ghosts, and the batch runs again without parts.
        """
        last_use = self.program.record.last_use
        for identity, value in list(self.values.items()) if self.count == self._stop else ():
            if type(value.reference()) is not Lazy:
                continue
            used = any(last_use.get(number, self.count) >= self.count for number in value.numbers)
            if not used and identity not in map(id, operands):
                del self.values[identity]
            elif self._meeting.lazy:
                raise _unlike("needs more of its logits")
        super()._cut(key, operands, random)


def _total(losses: Sequence[Tensor], parts: Sequence[Handover]) -> Tensor:
    total = torch.stack(list(losses)).sum(dtype=torch.promote_types(losses[0].dtype, torch.float32))
    terms = [part.terms for part in parts if part.terms is not None]
    return (total / torch.stack(terms).sum() if terms else total).to(losses[0].dtype)


def _unlike(what: str) -> SplitError:
    return SplitError(f"A part of the batch {what} than the whole.")


def _told(site: int, parts: Sequence[Handover], sizes: Sequence[int]) -> bytes:
    """What a layer has put into a cache, for all rows. See `effects`."""

    def grown(frozen: Any, size: int) -> Any:
        if type(frozen) is dict and frozen.get(KIND) == "kept" and (shape := frozen["about"][2]) and all(shape):
            if shape[0] != size or frozen["about"][6] is not None:
                raise _unlike("fills a cache otherwise")
            return frozen | {"about": (*frozen["about"][:2], (sum(sizes), *shape[1:]), *frozen["about"][3:])}
        if type(frozen) is dict:
            return {key: grown(value, size) for key, value in frozen.items()}
        return type(frozen)(grown(own, size) for own in frozen) if type(frozen) in (list, tuple) else frozen

    def change(told: effects.Told, size: int) -> effects.Told:
        return effects.to_bytes(grown(effects.from_bytes(told), size)) if isinstance(told, bytes) else grown(told, size)

    found = {
        tree.pack_quickly([(key, change(told, size)) for key, told in tree.unpack(part.told[site])])
        if site in part.told
        else b""
        for part, size in zip(parts, sizes, strict=True)
    }
    if len(found) > 1:
        raise _unlike("fills a cache otherwise")
    return found.pop()
