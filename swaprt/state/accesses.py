"""Reports who reads or sets certain attributes of modules, and who reaches a parameter through `.data`."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.model.absent import Ghost, is_away
from swaprt.state.snapshot import ABSENT, BUFFER, Key
from swaprt.support import patches, private

READ, SET, ADD = range(3)  # to add is to put something into a container without looking at what it holds
Listener = Callable[[Key, int], None]
_PLAIN_CONTAINERS = list, dict, set, deque, defaultdict, OrderedDict
_ADDING = re.compile(r"(item BINARY_SUBSCR )*(\.append|\.extend|\.add|item STORE_SUBSCR) ")


@functools.lru_cache(maxsize=4096)
def _use_at(code: types.CodeType, offset: int) -> int:
    """What the code does with the attribute that it loads there. Anything unfamiliar is a read."""
    words = []
    for step in itertools.islice((step for step in dis.get_instructions(code) if step.offset > offset), 6):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            words.append(f".{step.argval}")
        else:
            words.append("item" if step.opname.startswith(("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF")) else step.opname)
    return ADD if _ADDING.match(" ".join([*words, ""])) else READ


class _Reporting:
    """A descriptor on a module's class, which therefore goes before the instance's own attribute."""

    def __init__(self, cls: type, name: str, listener: Listener) -> None:
        self.name, self._listener = name, listener
        self.keys: dict[int, Key] = {}  # by the module's id
        self.default = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if not torch.compiler.is_compiling() and id(module) in self.keys:
            caller, is_plain = sys._getframe(1), type(module.__dict__.get(self.name)) in _PLAIN_CONTAINERS
            self._listener(self.keys[id(module)], _use_at(caller.f_code, caller.f_lasti) if is_plain else READ)
        if module is not None and self.name in module.__dict__:
            return module.__dict__[self.name]
        if self.default is ABSENT:
            raise AttributeError(self.name)  # the module then looks among its buffers
        return self.default.__get__(module, cls) if hasattr(type(self.default), "__get__") else self.default

    def __set__(self, module: Any, value: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in self.keys:
            self._listener(self.keys[id(module)], SET)
        module.__dict__[self.name] = value

    def __delete__(self, module: Any) -> None:
        if module.__dict__.pop(self.name, ABSENT) is ABSENT:
            raise AttributeError(self.name)


@contextlib.contextmanager
def reporting(modules: Mapping[str, nn.Module], keys: Iterable[Key], listener: Listener) -> Iterator[None]:
    descriptors: dict[tuple[type, str], _Reporting] = {}
    for key in keys:
        module, name = modules[key[0]], key[1].removeprefix(BUFFER)
        if "." not in name and name not in private.MODULE_BOOKKEEPING:
            if (type(module), name) not in descriptors:
                descriptors[type(module), name] = _Reporting(type(module), name, listener)
            descriptors[type(module), name].keys[id(module)] = key
    with contextlib.ExitStack() as stack:
        for (cls, name), descriptor in descriptors.items():
            if not hasattr(type(descriptor.default), "__set__"):
                stack.enter_context(patches.attribute("the model's classes", cls, name, descriptor))
        yield


class DataWrites:
    """`parameter.data` has a version counter of its own, so a write through it does not show in the parameter's."""

    BACKUP_BYTES = 32 << 20

    def __init__(self, watched: Mapping[int, int]) -> None:
        """`watched` has states' indices by their tensors' ids."""
        self._watched = watched
        self._counters: list[tuple[int, Tensor, int]] = []
        self._written: set[int] = set()
        self._backups: dict[int, tuple[Tensor, Tensor]] = {}
        self._room = self.BACKUP_BYTES

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return patches.attribute("Parameter.data", nn.Parameter, "data", property(self._get, self._set))

    def _get(self, parameter: Tensor) -> Tensor:
        alias: Tensor = Tensor.data.__get__(parameter)  # type: ignore[attr-defined]
        self._follow(parameter, alias)
        return alias

    def _follow(self, parameter: Tensor, alias: Tensor) -> bool:
        """False if there is nothing to watch here, as when a stage only replays the access."""
        if id(parameter) not in self._watched or is_away(parameter) or type(alias) is Ghost:
            return False
        with private.no_torch_function():
            if alias.is_inference() or private.storage_id(alias) != private.storage_id(parameter):
                return False
            index, counter = self._watched[id(parameter)], alias.detach()
            room = min(self._room, alias.untyped_storage().nbytes())  # a weight that is swapped out has none
            if index not in self._backups and alias.nbytes <= room:
                self._backups[index], self._room = (parameter, alias.clone()), self._room - alias.nbytes
            counter.data = counter.new_empty(0)  # it keeps the count, and lets go of the memory
            self._counters.append((index, counter, private.version(counter)))
        return True

    def _set(self, parameter: Tensor, data: Tensor) -> None:
        with private.no_torch_function():
            followed = self._follow(parameter, Tensor.data.__get__(parameter))  # type: ignore[attr-defined]
            old = private.storage_id(parameter)
        Tensor.data.__set__(parameter, data)  # type: ignore[attr-defined]
        with private.no_torch_function():
            if followed and private.storage_id(parameter) != old:
                self._written.add(self._watched[id(parameter)])

    def written(self) -> set[int]:
        self._written.update(index for index, counter, version in self._counters if private.version(counter) != version)
        self._counters.clear()
        return self._written

    def restorable(self) -> bool:
        return self.written() <= self._backups.keys()

    def restore(self) -> None:
        for parameter, backup in map(self._backups.__getitem__, self.written() & self._backups.keys()):
            if (parameter.shape, parameter.dtype) == (backup.shape, backup.dtype):
                parameter.data.copy_(backup)
            else:
                private.set_data(parameter, backup)
        self.forget()

    def forget(self) -> None:
        self._written, self._counters = set(), []
