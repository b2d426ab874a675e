"""Work that waits for a module, so that swaprt imports no library which the script does not."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, work: Callable[[ModuleType], object]) -> None:
        self._name, self._work, self._asking = name, work, False

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Libraries also ask for a spec only to see whether a package is there, so the wait ends when one is run."""
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                if self in sys.meta_path:
                    self.stop()
                    self._work(sys.modules.get(name, module))  # it may have put another object in its place

            spec.loader.exec_module = run_and_tell
        return spec


def when_imported(name: str, work: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Call `work(module)` now, or as soon as it has been imported. Returns the function that ends the wait."""
    watcher = _Watcher(name, work)
    if name in sys.modules:
        work(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.stop
