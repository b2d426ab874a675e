"""The one definition of a model's state: all that can be reached from its modules' attributes, and that a call changes.

A `Key` names an attribute. A `Snapshot` tells which keys have changed since it was taken, and puts them back. The
recording, the checks on every run, moves and checkpoints all speak of these keys.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import random
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from swaprt.devices import host
from swaprt.model import companions
from swaprt.model.anatomy import Anatomy, join
from swaprt.state.contents import SCALARS, Contents, KeptTensor, same
from swaprt.support import private
from swaprt.support.stamps import Stamps

Key = tuple[str, str]  # a module's name, and one of: "calls", "_buffers.mean", "_parameters.weight", "weight.scale"
BUFFER, PARAMETER = "_buffers.", "_parameters."
SMALL = 1 << 20  # bytes: a smaller tensor is worth a copy for every call
_DICT_VIEW: type = type(dict.values({}))
_PLAIN_CONTAINERS = frozenset([dict, OrderedDict, set, list])
_NEVER_OURS = private.MODULE_BOOKKEEPING - {private.CALL_SLOT}
ABSENT: Any = type("Absent", (), {})  # the value of an attribute that does not exist


def spell(key: Key) -> str:
    return join(key[0], key[1].removeprefix(BUFFER).removeprefix(PARAMETER))


def state_keys(anatomy: Anatomy) -> dict[Key, int]:
    """The indices of the parameters and buffers."""
    keys = {}
    for state in anatomy.states:
        for module, _, name in (name.rpartition(".") for name in state.names):
            path = anatomy.names[id(anatomy.named[module])]
            keys[path, (PARAMETER if state.is_parameter else BUFFER) + name] = state.index
    return keys


def tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Where a module keeps things, by the prefix of their keys."""
    parameters = private.parameter_slots(module)
    found = {"": vars(module), BUFFER: private.buffer_slots(module), PARAMETER: parameters}
    return found | {f"{name}.": vars(tensor) for name, tensor in parameters.items() if tensor is not None}


def locate(module: nn.Module, attribute: str) -> tuple[dict[str, Any], str]:
    """The table that has a key's value, and its name there."""
    prefix, dot, name = attribute.rpartition(".")
    return tables(module).get(prefix + dot, {}) if dot else vars(module), name


def value_of(modules: Mapping[str, nn.Module], key: Key) -> object:
    """The class may have a default."""
    table, name = locate(modules[key[0]], key[1])
    return table[name] if name in table else getattr(type(modules[key[0]]), key[1], ABSENT)


class _Table:
    def __init__(self, module: str, prefix: str, table: dict[str, Any], copied: float) -> None:
        self.module, self.prefix, self.table, self.copied = module, prefix, table, copied
        self.values: dict[str, Any] = {}
        self.found: dict[str, Any] | None = None  # all of the table, with swaprt's own entries
        self.contents: dict[str, Contents] = {}
        self.empty: dict[str, Any] = {}  # containers. Most of a module's attributes are such.

    def is_ours(self, name: str) -> bool:
        of_tensor = self.prefix not in ("", BUFFER, PARAMETER)
        return (
            name.startswith("_swaprt") or name == private.CALL_SLOT or (of_tensor and private.is_fake_attribute(name))
        )

    def keep(self, values: dict[str, Any]) -> None:
        """A large model has a quarter of a million of these."""
        self.values = values
        for name in itertools.compress(
            values, map(operator.not_, map(SCALARS.__contains__, map(type, values.values())))
        ):
            if name in private.MODULE_TABLES or (value := values[name]) is ABSENT:
                continue
            if type(value) in _PLAIN_CONTAINERS and not value:
                self.empty[name] = value
            else:
                self.contents[name] = Contents(self.copied)
                self.contents[name].keep(value)

    def keep_all(self) -> None:
        self.found = dict(self.table.items())  # TorchScript's tables are no dicts
        values = dict(self.found)
        for name in filter(self.is_ours, values.keys() - _NEVER_OURS):
            del values[name]
        self.keep(values)

    def stands(self) -> bool:
        """True if nothing has been rebound, and sometimes False although nothing has."""
        now, then = self.table, self.found
        if then is None or type(now) is not dict or len(now) != len(then):
            return False
        return all(map(operator.is_, now.values(), then.values())) and all(map(operator.is_, now, then))


class Snapshot:
    """Of all of the modules' keys, or `only` of some. Tensors of less than `copied` bytes can be put back."""

    expected: Collection[Key] = ()  # these are left out

    def __init__(
        self, modules: Mapping[str, nn.Module], copied: float = 0, only: Collection[Key] | None = None
    ) -> None:
        self._tables: list[_Table] = []
        self._whole, self._arguments = only is None, (modules, copied, only)
        with private.no_torch_function(), private.no_dispatch_modes(), host.no_collections():
            for path, attribute in only or ():
                table, name = locate(modules[path], attribute)
                self._tables.append(_Table(path, attribute.removesuffix(name), table, copied))
                self._tables[-1].keep({name: table[name] if name in table else ABSENT})  # noqa: SIM401
            for path, module in modules.items() if only is None else ():
                for prefix, table in tables(module).items():
                    self._tables.append(_Table(path, prefix, table, copied))
                    self._tables[-1].keep_all()

    def _rebound(self, own: _Table) -> Iterator[str]:
        if own.stands():
            return
        now = own.table if type(own.table) is dict else dict(own.table.items())
        for name in {**now, **own.values} if self._whole else own.values:
            if not same(now.get(name, ABSENT), own.values.get(name, ABSENT)) and not own.is_ours(name):
                if (own.module, own.prefix + name) not in self.expected:
                    yield name

    def _contents(self) -> Iterator[tuple[Key, Contents]]:
        for own in self._tables:
            for name, contents in own.contents.items():
                yield (own.module, own.prefix + name), contents

    def rebound(self) -> set[Key]:
        return {(own.module, own.prefix + name) for own in self._tables for name in self._rebound(own)}

    def changes(self) -> set[Key]:
        with private.no_torch_function(), private.no_dispatch_modes():
            filled = {(own.module, own.prefix + name) for own in self._tables for name, c in own.empty.items() if c}
            return self.rebound() | filled | {key for key, contents in self._contents() if contents.changed()}

    def holding(self, storages: Collection[int]) -> set[Key]:
        """The keys that reach a tensor in one of these."""
        with private.no_torch_function():
            pairs = ((key, kept.tensor) for key, contents in self._contents() for kept in contents.tensors)
            return {key for key, tensor in pairs if private.storage_id(tensor) in storages} if storages else set()

    def retains_gradients(self) -> bool:
        """Whether backward will leave a gradient in a tensor that it reaches, and that is no leaf."""
        with private.no_torch_function():
            return any(kept.tensor.retains_grad for _, contents in self._contents() for kept in contents.tensors)

    def restorable(self) -> bool:
        with private.no_torch_function():
            return all(contents.restorable() for _, contents in self._contents())

    def restore(self) -> None:
        with private.no_torch_function(), private.no_dispatch_modes():
            for own in self._tables:
                for name in list(self._rebound(own)):
                    if own.values.get(name, ABSENT) is ABSENT:
                        del own.table[name]
                    else:
                        own.table[name] = own.values[name]
                for container in filter(None, own.empty.values()):
                    container.clear()
            for _, contents in self._contents():
                contents.restore()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Only meanwhile."""
        now = Snapshot(*self._arguments)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Tripwire(Snapshot):
    """Tells within microseconds that nothing has changed, but for the `expected` keys. It serves many calls."""

    def __init__(self, modules: Mapping[str, nn.Module], expected: Collection[Key]) -> None:
        super().__init__(modules)
        self.expected = expected
        every: list[Iterable[object]] = []  # live views of all that is watched
        hollow: list[object] = []  # containers that are empty
        self._kept: list[KeptTensor] = []
        self._irregular: list[Contents] = []
        stamped: list[dict[Any, Any]] = []
        seen: set[int] = set()
        skipped: dict[Key, set[str]] = defaultdict(set)  # by module and prefix
        for module, attribute in expected:
            prefix, dot, name = attribute.rpartition(".")
            skipped[module, prefix + dot].add(name)
        for own in self._tables:
            names = skipped.get((own.module, own.prefix), set())
            if isinstance(own.table, dict) and not own.table and not names:
                hollow.append(own.table)
            elif isinstance(own.table, dict):
                every.append(_Except(own.table, names) if names else dict.values(own.table))
                stamped += [own.table] * (not names)
            for name in names | (private.UNWATCHED if not own.prefix else set()):
                own.contents.pop(name, None)
                own.empty.pop(name, None)
            for name in names:
                own.values.pop(name, None)  # it may be an activation
                own.found = None
            hollow += own.empty.values()
            for name, contents in own.contents.items():
                if id(own.values[name]) in seen:
                    continue
                seen.add(id(own.values[name]))
                every += [dict.values(c) if isinstance(c, dict) else c for c, _ in contents.containers]
                stamped += [container for container, _ in contents.containers if isinstance(container, dict)]
                self._irregular += [contents] * bool(contents.others)
            self._kept += [kept for contents in own.contents.values() for kept in contents.tensors]
        self._items = _Items(every, hollow)
        # Dicts have stamps. A module's set of names of buffers changes only along with its dict of them.
        implied = {id(private.buffer_names(module)) for module in modules.values()}
        tables = [*stamped, *(empty for empty in hollow if isinstance(empty, dict))]
        views = [view for view in every if not isinstance(view, _DICT_VIEW) and id(view) not in implied]
        empty = [own for own in hollow if not isinstance(own, dict) and id(own) not in implied]
        self._stamps, self._unstamped = Stamps(tables), _Items(views, empty)
        with private.no_torch_function():
            self._kept = [kept for kept in self._kept if not kept.tensor.is_inference()]
        self.tensors = [kept.tensor for kept in self._kept]
        constant = {id(tensor) for module in modules.values() for tensor in companions.of_module(module)}
        others = (kept for kept in self._kept if id(kept.tensor) not in constant)  # copies of those would add up
        self._copied = [kept for kept in others if not isinstance(kept.tensor, nn.Parameter)]
        self._versions: list[int] = []

    def arm(self) -> None:
        """Take the tensors as they are now: an optimizer may have stepped."""
        with private.no_torch_function():
            self._versions = private.versions(self.tensors)
            for kept, version in zip(self._kept, self._versions, strict=True):
                kept.version = version
            for kept in self._copied:
                kept.renew(SMALL)

    def same_objects(self) -> bool:
        if not self._stamps.unchanged():
            if not self._items.stand():
                return False
            self._stamps.renew()
        elif not self._unstamped.stand():
            return False
        return not any(contents.others_changed() for contents in self._irregular)

    def violations(self, thorough: bool = False) -> set[Key]:
        """Unless it is `thorough`, it compares only samples of the tensors whose versions stand."""
        look = KeptTensor.changed if thorough else KeptTensor.sample_differs
        with private.no_torch_function():
            quiet = self.same_objects() and private.versions(self.tensors) == self._versions
            if quiet and not any(map(look, self._copied)):
                return set()
        return {key for key in self.changes() if key[1] not in private.UNWATCHED}


class _Items:
    """What some live views show now, and containers that are empty."""

    def __init__(self, views: list[Iterable[object]], empty: list[object]) -> None:
        self._views, self._empty, self._items = views, empty, list(itertools.chain.from_iterable(views))

    def stand(self) -> bool:
        items = list(itertools.chain.from_iterable(self._views))
        return not any(self._empty) and len(items) == len(self._items) and all(map(operator.is_, items, self._items))


class _Except:
    """A table's values, without those that are expected to change."""

    def __init__(self, table: dict[str, Any], skipped: set[str]) -> None:
        self._table, self._skipped = table, skipped

    def __iter__(self) -> Iterator[object]:
        return iter([value for name, value in self._table.items() if name not in self._skipped])


@contextlib.contextmanager
def untouched(
    anatomy: Anatomy, device: torch.device, backward_hooks: bool = False, snapshot: Snapshot | None = None
) -> Iterator[None]:
    """On leaving, attributes, hooks, slots and random state are as they were. Backward hooks may be off."""
    snapshot = snapshot or Snapshot(anatomy.distinct)
    python, numpy = random.getstate(), np.random.get_state()
    hooks = [table for module in anatomy.modules for table in private.backward_hook_tables(module)]
    with private.no_torch_function():
        hooks += [table for state in anatomy.parameters for table in private.gradient_hook_tables(state.tensor)]
    try:
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            private.emptied([] if backward_hooks else hooks),
        ):
            yield
    finally:
        snapshot.restore()
        random.setstate(python)
        np.random.set_state(numpy)
