"""What every registration returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self


class Handle:
    """Removes all that a registration added, on `remove()` or on leaving a `with`."""

    def __init__(self, *undo: Callable[[], object]) -> None:
        self._undo = list(undo)
        self.active = True  # graphs recorded earlier check this, so a removed hook never fires late

    def add(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def remove(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
