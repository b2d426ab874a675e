"""How code that the ranks run together says what it may change, so that it can run again if a worker is lost.

Without redundancy all this does nothing. `resilience.survival` has the transactions themselves.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Changes(enum.IntEnum):
    """What a call may change."""

    NOTHING = enum.auto()
    LAYERS = enum.auto()  # what running them changes, and where they are
    GRADIENTS = enum.auto()  # that, and the gradients
    ANYTHING = enum.auto()


class Transactions(abc.ABC):
    def __init__(self) -> None:
        self.running = ""  # the name of the script's call
        self.undo: list[Callable[[], object]] = []  # for what the running call does outside the model
        self.on_loss: list[Callable[[], object]] = []  # before the ranks get new numbers
        self.on_recovery: list[Callable[[], object]] = []

    @abc.abstractmethod
    def run(self, name: str, changes: Changes, work: Callable[[], T]) -> T: ...


current: Transactions | None = None  # while a pipeline has redundancy


@contextlib.contextmanager
def uncovered(name: str) -> Iterator[None]:
    """For work that cannot be repeated. If a worker is lost meanwhile, it raises."""
    if (own := current) is None or own.running:
        yield
        return
    own.running = name
    try:
        yield
    finally:
        own.running = ""


def surviving(name: str, changes: Changes, work: Callable[[], T]) -> T:
    """`work` makes calls that every rank makes. With redundancy, it runs again if a worker is lost meanwhile."""
    return work() if current is None or current.running else current.run(name, changes, work)


def survives(name: str, changes: Changes) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            return surviving(name, changes, lambda: function(*args, **kwargs))

        return run

    return decorate
