"""Numbers for the objects of the script's process that the workers have their own of, such as a model or an optimizer.

A worker keeps its own until the script's has been freed.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

Reference = int | tuple[int, int]  # a handle, or that of a cargo and a place in it

references: dict[int, Reference] = {}  # in the script's process, by an object's id
released = deque[int]()  # which the workers have yet to hear of
kept: dict[int, Any] = {}  # on a worker
_next = 0


def reserve(count: int = 1) -> int:
    """The first of so many numbers in a row."""
    global _next
    _next += count
    return _next - count


def give(thing: object, number: int) -> int:
    identity = id(thing)
    references[identity] = number
    weakref.finalize(thing, _release, identity, number).atexit = False
    return number


def _release(identity: int, number: int) -> None:
    references.pop(identity, None)
    released.append(number)


def find(reference: Reference) -> Any:
    return kept[reference] if isinstance(reference, int) else kept[reference[0]].things[reference[1]]


def keep(number: int, thing: object) -> None:
    kept[number] = thing
