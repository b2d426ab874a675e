"""The arguments of a call that the script makes on the split model itself, which that call may change.

Each stage starts from the objects as the script gave them, and at the end every rank gets the same changes. Changes
speak of a tensor by a tag. A rank that has the tensor under that tag uses it, and any other makes a `Shadow`.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swaprt.split.shadows import Shadow, make_shadow
from swaprt.state import ledger
from swaprt.state.contents import SCALARS
from swaprt.state.ledger import Change, Ledger, Nest, Path
from swaprt.support import private, tree
from swaprt.support.opaque import is_opaque
from swaprt.support.signatures import Args, Kwargs

Tag = tuple[int, int]  # a layer's site, or one of the two below, and a number
GIVEN, VALUE = -1, -2
CAPTURES = 2  # their place in the root
_PLAIN = SCALARS | {torch.dtype, torch.device}


@functools.lru_cache(maxsize=1 << 14)
def _name(path: Path) -> str:
    return repr(path)


def is_small(tensor: Tensor) -> bool:
    """Such a tensor, often a cache's length, is up to date on all ranks."""
    return tensor.numel() <= 1 and type(tensor) is Tensor and not tensor.requires_grad and not tensor.is_meta


@dataclass(eq=False)
class Given:
    """A tensor among the arguments. Holding on to it would keep the old cache beside the new one."""

    tag: Tag
    reference: weakref.ref[Tensor]
    version: int  # or -1, if it was made in inference mode and counts no writes
    outline: tuple[torch.Size, torch.dtype, torch.device]
    copy: Tensor | None  # if it is small
    is_input: bool  # it is in no cache or other such object
    requires_grad: bool

    def intact(self) -> Tensor | None:
        tensor = self.reference()
        if tensor is None or self.copy is not None or self.version < 0:
            return tensor
        return tensor if private.VERSION_GETTER(tensor) == self.version else None


class Arguments:
    def __init__(self, args: Args, kwargs: Kwargs, captures: Sequence[object] = ()) -> None:
        """`captures` are the containers into which the script's hooks put what they see."""
        self.root: list[Any] = [list(args), dict(kwargs), list(captures)]
        self._things: dict[Tag, object] = {}
        self._tags: dict[int, tuple[Tag, Callable[[], object]]] = {}  # by id
        self._given: dict[Tag, Given] = {}
        self._held = tree.tensors(self.root[:CAPTURES])
        self._touched = False
        self.parts: Sequence[Arguments] = ()  # of the batch's rows, if the layers have run on those
        self.ledgers: dict[int, Ledger] = {}  # of what layers are handed, by id
        self.stand_ins: dict[Tag, tuple[Tensor, int]] = {}  # what this stage has for each input, and its version
        with private.no_torch_function():
            self._nest, inputs = Nest(self.root), set(map(id, self._held))
            paths, self._start = self._nest.paths, self._nest.values()  # with a `Given` for each tensor
            # A dict that was built from a set has another order on each rank, and ranks' captures may differ.
            things = [index for index, value in enumerate(self._start) if type(value) not in _PLAIN]
            names = dict(zip(things, map(_name, map(paths.__getitem__, things)), strict=True))
            for number, index in enumerate(sorted(things, key=names.__getitem__)):
                if paths[index][0][1] == CAPTURES and isinstance(self._start[index], Tensor):
                    self._held.append(self._start[index])
                self._start[index] = self._enter(self._start[index], number, inputs)
            self._tensor_places = [(index, self._start[index]) for index in things if type(self._start[index]) is Given]

    def _enter(self, value: object, number: int, inputs: set[int]) -> object:
        if (identity := id(value)) in self._tags and (tag := self.tag_of(value)) is not None:
            return self._given.get(tag, value)
        tag = GIVEN, number
        if not isinstance(value, Tensor):
            self.name(tag, value)
            return value
        self._tags[identity] = tag, (reference := weakref.ref(value))
        outline = value.shape, value.dtype, value.device
        version = -1 if value.is_inference() else private.VERSION_GETTER(value)
        kept = value.clone() if value.numel() <= 1 and is_small(value) else None
        self._given[tag] = Given(tag, reference, version, outline, kept, identity in inputs, value.requires_grad)
        return self._given[tag]

    # Tags

    def name(self, tag: Tag, thing: object) -> None:
        self._things[tag] = thing
        self._tags[id(thing)] = tag, itertools.repeat(thing).__next__  # called as a weak reference is

    def tag_of(self, thing: object) -> Tag | None:
        if (identity := id(thing)) not in self._tags:
            return None
        tag, reference = self._tags[identity]
        return tag if reference() is thing else None

    def find(self, tag: Tag) -> Any:
        """None if this rank does not have it."""
        if self.parts and tag[0] != GIVEN and tag not in self._things:
            self._join(tag)
        return self._given[tag].reference() if tag in self._given else self._things.get(tag)

    def _join(self, tag: Tag) -> None:
        """What layers have cached for each part."""
        first, *_ = pieces = [part.find(tag) for part in self.parts]
        if first is None or type(first) is Shadow:
            return
        with private.no_torch_function():
            has_rows = isinstance(first, Tensor) and first.dim() and first.numel()
            self.name(tag, torch.cat([piece.detach() for piece in pieces]) if has_rows else first)

    def is_as_given(self, tensor: Tensor) -> bool:
        given = self._given.get(self.tag_of(tensor) or (0, 0))
        return given is not None and (
            tensor is not given.reference() or private.version(tensor) == max(given.version, 0)
        )

    def tensors(self) -> list[Tensor]:
        return [tensor for given in self._given.values() if (tensor := given.reference()) is not None]

    def holds_cache(self) -> bool:
        return any(not given.is_input or type(given.reference()) is Shadow for given in self._given.values())

    # Stages

    def begin_stage(self, place: Callable[[Tensor], Tensor] | None) -> None:
        """`place` gives the tensor that the stage is to compute on in place of an input."""
        with private.no_torch_function():
            if self._touched:
                self._go_back(Given.intact)
            self._touched, self.stand_ins = True, {}
            # The others are cached, and serve as they are.
            places = [
                (i, own) for i, own in self._tensor_places if own.is_input or own.requires_grad or own.version < 0
            ]
            intact = {given.tag: given.intact() for _, given in places}
        made: dict[Tag, Tensor] = {}
        for index, given in places:
            if type(tensor := intact[given.tag]) is not Shadow and tensor is not None:
                if given.tag not in made:
                    made[given.tag] = self._stand_in(given, tensor, place)
                if made[given.tag] is not tensor:
                    ledger.put(self.root, self._nest.paths[index], made[given.tag])

    def _stand_in(self, given: Given, tensor: Tensor, place: Callable[[Tensor], Tensor] | None) -> Tensor:
        made = private.outside_inference(tensor)
        if made is not tensor and not given.is_input:  # it takes the other's place for good
            given.reference, given.version = weakref.ref(made), private.version(made)
        if place is not None and (given.is_input or tensor.requires_grad):
            made = place(made)
        self._tags[id(made)] = given.tag, weakref.ref(made)
        if given.is_input:
            self.stand_ins[given.tag] = made, private.version(made)
        return made

    def restore(self) -> None:
        """Put each object back as it was given. What the stages have made keeps its tag."""
        with private.no_torch_function():
            self._go_back(operator.methodcaller("reference"))
        self._touched = False

    def undoable(self) -> bool:
        with private.no_torch_function():
            return type(None) not in map(type, map(Given.intact, self._given.values()))

    def _go_back(self, choose: Callable[[Given], Tensor | None]) -> None:
        tensors = {}
        for tag, given in self._given.items():
            if (tensor := choose(given)) is None:
                tensor = make_shadow("an earlier stage", *given.outline, False)
            elif given.copy is not None and not torch.equal(tensor, given.copy):
                private.outside_inference(tensor).copy_(given.copy)
            tensors[tag], self._tags[id(tensor)] = tensor, (tag, weakref.ref(tensor))
        start = list(self._start)
        for index, given in self._tensor_places:
            start[index] = tensors[given.tag]
        if (differing := self._nest.differing(self._nest.values(), start)) is not None:
            for index in differing:
                ledger.put(self.root, self._nest.paths[index], start[index])
        else:
            places = dict(zip(self._nest.paths, start, strict=True))
            while changes := ledger.differences(Nest(self.root).places(), places):
                for change in changes:
                    ledger.put(self.root, change.path, change.value)
        for contents in self._nest.wholes.values():
            contents.restore()

    def changes(self) -> list[Change]:
        """Since the arguments were given."""
        now, start = self._places(), dict(zip(self._nest.paths, self._start, strict=True))
        for index, given in self._tensor_places:
            path = self._nest.paths[index]
            if path in now and self.tag_of(tensor := now[path]) == given.tag:
                if given.is_input or given.copy is None or torch.equal(tensor, given.copy):
                    start[path] = tensor
        changed = [path for path, contents in self._nest.wholes.items() if path in now and contents.changed()]
        return ledger.differences(start, now) + [Change(path, now[path], True) for path in changed]

    def _places(self) -> dict[Path, Any]:
        values = self._nest.values()
        differing = self._nest.differing(values, self._start)
        changed = [*map(values.__getitem__, differing or ()), *map(self._start.__getitem__, differing or ())]
        if differing is not None and ledger.are_leaves(changed):  # swaprt's own objects are
            return self._nest.places()
        return Nest(self.root).places()

    def copied(self, of_input: Callable[[Tensor], Tensor], of_cached: Callable[[Tensor], Tensor]) -> Arguments:
        """For a recording, which must not change the script's objects. The hooks will, until the next stage begins."""
        self.restore()
        self._touched = True
        memo: dict[int, object] = {id(value): value for value in self._things.values() if is_opaque(value)}
        for given in self._given.values():
            if (tensor := given.reference()) is not None:
                whole = type(tensor) is not Shadow and (
                    given.is_input or given.copy is not None or tensor.requires_grad
                )
                memo[id(tensor)] = of_input(tensor) if whole else of_cached(tensor)
        args, kwargs = copy.deepcopy(self.root[:CAPTURES], memo)
        return Arguments(args, kwargs, self.root[CAPTURES])
