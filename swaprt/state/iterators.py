"""An iterator can be neither put back nor sent, so a model may not draw from one while swaprt runs it."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator

from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.model.anatomy import Anatomy, join


class _Guarded(Iterator[object]):
    def __init__(self, name: str, iterator: Iterator[object], in_a_call: Callable[[], bool]) -> None:
        self._name, self._iterator, self._in_a_call = name, iterator, in_a_call

    def __next__(self) -> object:
        if self._in_a_call():
            raise UsageError(
                f"The model draws from the iterator {self._name}, which a dry run would use up, and which cannot "
                "move to another rank. Keep a counter in an attribute, and compute or look up the value from that."
            )
        return next(self._iterator)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_iterator"), name)


def guarding(anatomy: Anatomy, in_a_call: Callable[[], bool]) -> Handle:
    """Those that are attributes of modules."""
    found = [
        (vars(module), name, _Guarded(join(path, name), value, in_a_call))
        for path, module in anatomy.distinct.items()
        for name, value in vars(module).items()
        if hasattr(type(value), "__next__") and not isinstance(value, io.IOBase | _Guarded)
    ]

    def put_back() -> None:
        for table, name, guarded in found:
            if table.get(name) is guarded:
                table[name] = guarded._iterator

    for table, name, guarded in found:
        table[name] = guarded
    return Handle(put_back)
