"""A number that a run on fake tensors reads from one of them, as a trainer does for its log.

It is made up. That is harmless for as long as nothing is decided by it, so any attempt to do so raises, and the model
is then recorded on real tensors.
"""

from __future__ import annotations

from typing import NoReturn

from swaprt.support.signatures import Function


class NeedsValues(Exception):
    """The run cannot go on without the contents of a fake tensor."""


def _decide(*_: object) -> NoReturn:
    raise NeedsValues


def _guessing(operation: Function) -> Function:
    def guess(*numbers: float) -> object:
        result = operation(*numbers)
        return Guess(result) if isinstance(result, float) else result

    return guess


class Guess(float):
    """What is computed from it is a guess too."""

    __hash__ = float.__hash__


for _name in ("bool", "eq", "ne", "lt", "le", "gt", "ge", "int", "floor", "ceil", "trunc"):
    setattr(Guess, f"__{_name}__", _decide)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Guess, f"__{_name}__", _guessing(getattr(float, f"__{_name}__")))
    setattr(Guess, f"__r{_name}__", _guessing(getattr(float, f"__r{_name}__")))
for _name in ("neg", "pos", "abs"):
    setattr(Guess, f"__{_name}__", _guessing(getattr(float, f"__{_name}__")))
setattr(Guess, "__round__", lambda self, digits=None: _decide() if digits is None else self)  # noqa: B010
