"""Checks of public arguments. Each error names the argument, and says what it may be."""

from __future__ import annotations

import contextlib
import math
import os
import reprlib
from pathlib import Path
from typing import Any

from swaprt.errors import UsageError

LONGEST_WAIT = 10**6  # seconds
MOST_TRACED = 1000  # steps


def wrong(name: str, value: object, remedy: str) -> UsageError:
    shown = f"a {type(value).__name__}"
    if isinstance(value, str | float | None) or (isinstance(value, int) and value.bit_length() < 100):
        shown = reprlib.repr(value)
    return UsageError(f"{name} is {shown}. {remedy}")


def number(name: str, value: Any, low: float, high: float, remedy: str = "") -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(value, str | bytes) and low <= float(value) <= high:
            return float(value)
    limits = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    raise wrong(name, value, f"Give one number {limits}. {remedy}".strip())


def count(name: str, value: object, high: int, remedy: str = "") -> int:
    if isinstance(value, int) and not isinstance(value, bool) and 1 <= value <= high:
        return value
    raise wrong(name, value, f"Give a count of at least 1 and at most {high:,}{remedy}.")


def seconds(name: str, value: object) -> float:
    return number(name, value, 0, LONGEST_WAIT)


def flag(name: str, value: object) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):
        if value is None or value in (False, True):
            return bool(value)
    raise wrong(name, value, "Give True or False.")


def functions(**given: object) -> None:
    """Each may be None."""
    for name, value in given.items():
        if value is not None and not callable(value):
            raise UsageError(f"{name} must be a function, and is a {type(value).__name__}.")


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise wrong(name, value, f"Give a {kind.__name__}.")


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not isinstance(text := os.fspath(value), str) or "\0" in text:
        raise wrong(name, value, "Give a path.")
    if len(os.fsencode(text)) > 3800 or any(len(os.fsencode(part)) > 255 for part in Path(text).parts):
        raise wrong(name, value, "Give a shorter path.")
    return Path(text)
