"""The list of workers that a job has lost. Launchers add to it in the job's store, so all read it in one order.

A worker keeps the number that it was started with. Its rank is its place among those that are left.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import msgspec

_COUNT, _ENTRY, _COVERED, _MADE_GOOD = (f"swaprt/losses/{key}" for key in ("count", "entry", "covered", "made good"))


class Store(Protocol):
    """What is used of torch's."""

    def add(self, key: str, amount: int, /) -> int: ...

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...


class Departure(NamedTuple):
    worker: int
    why: str
    died: bool  # or it has reached the end of its script


def announce(store: Store, loss: Departure) -> None:
    store.set(f"{_ENTRY}/{store.add(_COUNT, 1) - 1}", msgspec.json.encode(loss).decode())


def read(store: Store, known: int) -> list[Departure]:
    """Those after the first `known`."""
    numbers = range(known, store.add(_COUNT, 0))
    return [msgspec.json.decode(store.get(f"{_ENTRY}/{number}"), type=Departure) for number in numbers]


def set_cover(store: Store, covered: bool) -> None:
    store.set(_COVERED, str(int(covered)))


def cover(store: Store) -> bool:
    """Whether a pipeline with redundancy is open."""
    return store.add(_COVERED, 0) > 0


def make_good(store: Store, count: int) -> None:
    """The survivors have recovered from the first `count` losses, and have finished a call since."""
    store.add(_MADE_GOOD, count - made_good(store))


def made_good(store: Store) -> int:
    return store.add(_MADE_GOOD, 0)
