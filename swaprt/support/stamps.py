"""Tells at once that none of many dicts has changed.

A model with adapters has tens of thousands of small dicts, and to look into each takes milliseconds. Up to 3.12,
CPython stamps a dict whenever it changes (PEP 509). One gather reads all those stamps, and touches nothing else.
In 3.13, setting an attribute leaves the stamp of the instance's dict as it is.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

_WORD = 8
_OFFSET = object.__basicsize__ + _WORD  # after the object's header, and its length
KEPT = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32


class Stamps:
    def __init__(self, tables: Iterable[dict[Any, Any]]) -> None:
        self._tables = list(tables) if KEPT else []  # which keeps their memory alive
        addresses = np.fromiter(map(id, self._tables), np.int64) + _OFFSET
        first, last = (int(addresses.min()), int(addresses.max())) if self._tables else (id(self), id(self))
        self._order = np.argsort(addresses)
        self._places = (addresses[self._order] - first) // _WORD
        pointer = ctypes.cast(first, ctypes.POINTER(ctypes.c_uint64))
        one = np.ctypeslib.as_array(pointer, (1,))
        self._memory = np.lib.stride_tricks.as_strided(one, ((last - first) // _WORD + 1,), (_WORD,), writeable=False)
        self.renew()

    def renew(self) -> None:
        self._seen = self._memory[self._places].tobytes()

    def unchanged(self) -> bool:
        """Since they were renewed. Where Python keeps no stamps, that is never known."""
        return KEPT and self._memory[self._places].tobytes() == self._seen

    def changed(self) -> list[int]:
        """The positions of those that have changed, where Python keeps stamps."""
        return sorted(self._order[self._memory[self._places] != np.frombuffer(self._seen, np.uint64)].tolist())
