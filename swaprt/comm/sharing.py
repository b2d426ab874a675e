"""`job.share`: rank 0 iterates, and every rank gets its items."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch import Tensor

from swaprt.comm import layouts
from swaprt.comm.layouts import Outline
from swaprt.comm.transactions import Changes, survives, surviving
from swaprt.comm.world import World
from swaprt.errors import LostWorkerError
from swaprt.model import randomness
from swaprt.model.randomness import RandomState
from swaprt.support import arguments, tree

_NAME, _ITEM = "job.share()", "a shared item"


@survives(_NAME, Changes.NOTHING)
def share(world: World, iterable: Any) -> Shared:
    def length() -> int | None:
        if world.rank:
            return None
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise arguments.wrong("iterable", iterable, "Give a DataLoader, or anything else that a for loop takes.")
        try:
            return len(iterable) if isinstance(iterable, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    with world.call(_NAME, int | None, length, patient=True) as lengths:
        return Shared(world, iterable) if lengths[0] is None else SharedSized(world, iterable, lengths[0])


class Shared:
    def __init__(self, world: World, iterable: Any) -> None:
        self._world, self._iterable = world, iterable
        self._only = _Cursor(world, iterable) if isinstance(iterable, Iterator) else None  # it has only one pass

    def __iter__(self) -> Iterator[Any]:
        cursor = self._only or _Cursor(self._world, self._iterable)
        while next_item := surviving(f"next({_NAME})", Changes.NOTHING, lambda: self._next(cursor)):
            cursor.advance()
            yield next_item.pop()
        cursor.advance()

    def _next(self, cursor: _Cursor) -> list[object]:
        """Rank 0's random state comes along, since loading may have drawn from it."""
        world, transport = self._world, self._world.transport
        item: list[object] = []
        message: list[tuple[Outline, list[Tensor]]] = []

        def load() -> tuple[bool, RandomState]:
            own, state = cursor.current()
            item.extend(own)
            message.extend(layouts.take_apart(_without_extras(own), "The item") for own in item if world.size > 1)
            return bool(item), state

        with world.call(f"next({_NAME})", None, lambda: None, may_stop=True, patient=True):
            more, state = world.from_main("loading an item", tuple[bool, RandomState], load)
            randomness.restore(world.device, state)
            if more:
                outline, tensors = transport.tell_all(0, _ITEM, *(message[0] if message else ()))
                if world.rank:
                    item.append(layouts.put_together(Outline(*outline), tensors))
                transport.flush()
        return item


class _Cursor:
    """A pass over the items. Only rank 0 reads them, so a rank that takes its place has to catch up."""

    def __init__(self, world: World, iterable: Any) -> None:
        self._device, self._iterable, self._start = world.device, iterable, randomness.capture(world.device)
        self._items: Iterator[object] | None = None
        self._current: tuple[list[object], RandomState] | None = None
        self._count = 0

    def advance(self) -> None:
        self._count, self._current = self._count + 1, None

    def current(self) -> tuple[list[object], RandomState]:
        """One item or none, with the random state after it."""
        if self._items is None:
            self._items = self._catch_up()
        self._current = self._current or (list(itertools.islice(self._items, 1)), randomness.capture(self._device))
        return self._current

    def _catch_up(self) -> Iterator[object]:
        if self._iterable is None:
            raise LostWorkerError("The rank that read the items is lost. Give job.share the iterable on every rank.")
        if not self._count:
            return iter(self._iterable)
        now = randomness.capture(self._device)
        randomness.restore(self._device, self._start)  # so that it shuffles alike
        items = iter(self._iterable)
        collections.deque(itertools.islice(items, self._count), maxlen=0)
        randomness.restore(self._device, now)
        return items


class SharedSized(Shared):
    def __init__(self, world: World, iterable: Any, length: int) -> None:
        super().__init__(world, iterable)
        self._length = length

    def __len__(self) -> int:
        return self._length


def _without_extras(item: object) -> object:
    """A private attribute, such as a tokenizer's own record of a batch, need not be able to travel."""
    leaves, structure = tree.flatten(item)
    if all(isinstance(leaf, Tensor) or tree.is_plain(leaf) for leaf in leaves):
        return item
    pairs = zip(tree.paths(structure, ""), leaves, strict=True)
    kept = [
        leaf if "._" not in path or isinstance(leaf, Tensor) or tree.is_plain(leaf) else None for path, leaf in pairs
    ]
    return tree.unflatten(kept, structure)
