"""All that the workers have been sent of one model. It keeps their copies up to date.

Both sides number each object that has an identity. So a later pickle refers to it, and a change is made in place.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from swaprt.remote import code, handles, tensors, watching
from swaprt.remote.code import Scope
from swaprt.remote.handles import Reference
from swaprt.remote.packing import Packer, Unpacker
from swaprt.remote.tensors import Memory, Reduction
from swaprt.remote.watching import Attributes, Change, Group, Watched
from swaprt.support import private
from swaprt.support.signatures import Function

MANY = 200  # objects that come at once, and are not expected to go


class Cargo:
    def __init__(self) -> None:
        self.things: dict[int, Any] = {}
        self.number = -1
        self.outside: list[Tensor] = []  # on a worker: tensors that need gradients, and are no part of the model
        self._count = 0
        self._places: dict[int, Reference] = {}
        self._scopes: dict[int, Scope] = {}
        self._variables: dict[int, Attributes] = {}  # by scope
        self._groups: list[Group] = []
        self._late: dict[int, list[Watched]] = {}  # by place
        self._finalizers: list[Callable[[], object]] = []
        self._parts: dict[int, tuple[object, type, Collection[str], Mapping[str, object]]] = {}

    # In the script's process

    def packer(self) -> Packer:
        """For what is used once, such as a call's arguments."""
        return Packer(self._places, {})

    def send_only(self, thing: object, cls: type, names: Collection[str], more: Mapping[str, object]) -> None:
        """The workers get an instance of `cls` with these of its attributes, and `more`."""
        self._parts[id(thing)] = thing, cls, names, more

    def _part(self, identity: int) -> Callable[[], Reduction]:
        thing, cls, names, more = self._parts[identity]
        state = {name: value for name, value in vars(thing).items() if name in names} | dict(more)
        return lambda: (object.__new__, (cls,), tuple(state.items()), None, None, tensors.set_attributes)

    def pack(
        self,
        value: object,
        hollow: Mapping[int, Memory] | None = None,
        unwatched: Collection[int] = (),
        code_owners: Iterable[object] = (),
        by_value: Iterable[object] = (),
    ) -> bytes:
        """For what the workers keep. Later patches of the `code_owners`, which are classes and modules, follow it."""
        packer, seen, code_owners = Packer(self._places, self._scopes), dict[int, object](), list(code_owners)
        packer.hollow, packer.special = dict(hollow or {}), {key: self._part(key) for key in self._parts}
        packer.by_value = {id(own) for member in by_value for own in code.functions_in(member)}
        packer.add(list(packer.hollow.values()))
        packer.seen = seen
        packer.add(value)
        packer.seen = None
        new = [thing for thing in seen.values() if not isinstance(thing, Scope | Memory)]
        watched = {id(thing): self._watch(thing) for thing in new if id(thing) not in packer.replaced}
        for identity in watched.keys() & unwatched:
            watched[identity] = []
        packer.add((new, [(thing, self._name(thing, watched.values())) for thing in packer.missing]))
        self._enter(new, watched)
        tables = [
            Attributes(own, watching.own_table(own) if isinstance(own, type) else vars(own)) for own in code_owners
        ]
        self._groups += [Group(tables)] * bool(tables)
        self._variables = {key: Attributes(own, own.table, own.names) for key, own in self._scopes.items() if own.names}
        return packer.data()

    def _watch(self, thing: object) -> list[Watched]:
        if id(thing) in self._parts:
            return [Attributes(thing, vars(thing), self._parts[id(thing)][2])]
        with private.no_torch_function():
            return watching.ways_to_watch(thing)

    def _name(self, thing: object, watched: Iterable[list[Watched]]) -> str:
        tables = [
            (f"{type(own.thing).__name__}.", own.table) for ways in watched for own in ways if type(own) is Attributes
        ]
        tables += [("the variable ", scope.table) for scope in self._scopes.values()]
        names = (f"{prefix}{name}" for prefix, table in tables for name, value in table.items() if value is thing)
        return next(names, "something")

    def _enter(self, new: list[object], watched: Mapping[int, list[Watched]]) -> None:
        stays, shared = len(new) > MANY or not self.things, []
        for place, thing in enumerate(new, self._count):
            self.things[place], self._places[id(thing)] = thing, (self.number, place)
            if not stays:
                self._late[place] = watched.get(id(thing), [])
            elif isinstance(thing, nn.Module | nn.Parameter):  # an optimizer may have those of several models
                shared.append(id(thing))
                handles.references[id(thing)] = self.number, place
        self._count += len(new)
        if stays:
            self._groups.append(Group(own for ways in watched.values() for own in ways))
            self._finalizers.append(weakref.finalize(self, _forget, shared, self.number))

    def withdraw(self) -> None:
        """Its objects may be sent again, in another. The workers drop their copies."""
        for finalizer in self._finalizers:
            finalizer()

    def _suspects(self) -> list[Watched]:
        late = [own for ways in self._late.values() for own in ways]
        return [*(own for group in self._groups for own in group.suspects()), *late, *self._variables.values()]

    def changes(self) -> list[Change]:
        """What the script has done since the last `renew`."""
        with private.no_torch_function():
            return list(filter(None, [own.change() for own in self._suspects()]))

    def renew(self) -> None:
        """After a call, whose changes are the executor's business."""
        with private.no_torch_function():
            for own in self._suspects():
                own.renew()

    def unused(self) -> list[int]:
        """Forgets what the script no longer has, such as the masks that it has set for earlier calls."""
        places = [place for place in self._late if self._holders(place) <= 0]
        for place in places:
            del self._late[place], self._places[id(self.things.pop(place))]
        return places

    def _holders(self, place: int) -> int:
        ours = sum(1 + (own.table is own.thing) + isinstance(own.thing, Tensor) for own in self._late[place])
        return sys.getrefcount(self.things[place]) - 2 - ours

    # On a worker

    def unpack(self, data: bytes) -> Any:
        unpacker = Unpacker(data)
        unpacker.take()
        value, (new, missing) = unpacker.take(), unpacker.take()
        self.things.update(enumerate(new, self._count))
        self._count += len(new)
        self.outside += [thing for thing in new if isinstance(thing, Tensor) and thing.requires_grad]
        for thing, name in missing:
            vars(thing)["_name"] = name
        return value

    def update(self, data: bytes, unused: list[int]) -> None:
        gone = {id(self.things.pop(place)) for place in unused}
        self.outside = [tensor for tensor in self.outside if id(tensor) not in gone] if gone else self.outside
        for function, thing, contents in self.unpack(data):
            function(thing, contents)


def patches_in(changes: Iterable[Change]) -> list[Function]:
    """What these changes put into classes and modules."""
    owners = [own for own in changes if isinstance(own.thing, type | types.ModuleType)]
    return [value for change in owners for _, value in change.contents[0]]


def _forget(identities: list[int], number: int) -> None:
    for identity in identities:
        if isinstance(reference := handles.references.get(identity), tuple) and reference[0] == number:
            del handles.references[identity]
