"""`job.share`: rank 0 iterates, and every rank gets its items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch import Tensor

from swaprt import arguments, tree
from swaprt.comm import layouts
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.model import randomness
from swaprt.model.randomness import RandomState

_NAME, _ITEM = "job.share()", "a shared item"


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

    with world.call(_NAME, int | None, length) as lengths:
        return Shared(world, iterable) if lengths[0] is None else SharedSized(world, iterable, lengths[0])


class Shared:
    def __init__(self, world: World, iterable: Any) -> None:
        self._world, self._iterable = world, iterable

    def __iter__(self) -> Iterator[Any]:
        def pull() -> Iterator[object]:
            yield from self._iterable

        items = pull()  # it starts inside the first call, so that its errors reach all ranks
        while next_item := self._next(items):
            yield next_item.pop()

    def _next(self, items: Iterator[object]) -> list[object]:
        """Rank 0's random state comes along, since loading may have drawn from it."""
        world, transport = self._world, self._world.transport
        item: list[object] = []
        message: list[tuple[Outline, list[Tensor]]] = []

        def load() -> tuple[bool, RandomState]:
            for own in items:
                item.append(own)
                message.extend([layouts.take_apart(_without_extras(own), "The item")] if world.size > 1 else [])
                break
            return bool(item), randomness.capture(world.device)

        with world.call(f"next({_NAME})", None, lambda: None, may_stop=True):
            more, state = world.from_main("loading an item", tuple[bool, RandomState], load)
            randomness.restore(world.device, state)
            if more:
                transport.warm((0, rank) for rank in range(1, world.size))
                for rank in range(1, world.size) if world.rank == 0 else ():
                    transport.send(rank, _ITEM, *message[0])
                if world.rank:
                    outline, tensors = transport.take(0, _ITEM)
                    item.append(layouts.put_together(Outline(*outline), tensors))
                transport.flush()
        return item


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
