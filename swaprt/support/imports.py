"""Work that waits for a module, so that swaprt imports no library which the script does not."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

_executed: set[str] = set()  # modules whose code has run to its end


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, work: Callable[[ModuleType], object]) -> None:
        self._name, self._work, self._asking = name, work, False

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def tell(self) -> None:
        if self in sys.meta_path:
            self.stop()
            self._work(sys.modules[self._name])  # it may have put another object in its place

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
                _executed.add(name)
                self.tell()

            spec.loader.exec_module = run_and_tell
        return spec


def is_being_imported(module: ModuleType | None) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def _when_finished(spec: ModuleSpec, work: Callable[[], object]) -> None:
    """Python's last act in an import is to clear this flag."""

    def set_attribute(own: ModuleSpec, name: str, value: object) -> None:
        cls.__setattr__(own, name, value)
        if name == "_initializing" and not value and own.name in sys.modules:
            work()

    cls = type(spec)
    spec.__class__ = type(cls.__name__, (cls,), {"__setattr__": set_attribute})


def when_imported(name: str, work: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Call `work(module)` now, or as soon as it has been imported. Returns the function that ends the wait."""
    watcher = _Watcher(name, work)
    if name not in _executed and is_being_imported(sys.modules.get(name)):
        sys.meta_path.insert(0, watcher)
        _when_finished(cast(ModuleSpec, sys.modules[name].__spec__), watcher.tell)
    elif name in sys.modules:
        work(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.stop
