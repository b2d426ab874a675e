"""What layers do to the objects that they are handed, told to the ranks that skip those layers.

    rank 0   runs layer 3      cache.layers[3].keys = <tensor>     tells "layers[3].keys: tag (7, 0), shape ..."
    rank 1   replays layer 3   cache.layers[3].keys = <shadow>     so that get_seq_length() is right

Plain values are told as they are, tensors of one element by value, and other tensors by tag and shape. So no cache
travels. The last stage tells what the call returns, and what it has done to its arguments, in the same words.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from swaprt.errors import SplitError
from swaprt.model.absent import Ghost
from swaprt.model.anatomy import Anatomy
from swaprt.split.arguments import CAPTURES, GIVEN, VALUE, Arguments, Tag, is_small
from swaprt.split.shadows import Shadow, make_shadow
from swaprt.split.tape import TapeEntry
from swaprt.state import ledger
from swaprt.state.contents import SCALARS
from swaprt.state.freezing import KIND, Codec, Foreign, Frozen
from swaprt.state.ledger import Change, Ledger, Path
from swaprt.state.snapshot import ABSENT
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs

_CPU, _KEY = torch.device("cpu"), operator.itemgetter(1)
Told = bytes | tuple[Path, Frozen]  # a change


class Unavailable:
    """In place of something that a call has made and that cannot travel, such as a function."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise SplitError(f"The model has made {self._what}, which cannot travel between ranks. Return tensors.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __iter__ = __getitem__ = _refuse


class Teller(Codec):
    def __init__(
        self, anatomy: Anatomy, device: torch.device, arguments: Arguments, tape: Sequence[TapeEntry] = ()
    ) -> None:
        super().__init__(anatomy, device)
        self.arguments, self.tape = arguments, tape
        self.tags = iter(list[Tag]())  # for the tensors that have none yet

    def freeze(self, value: Any, around: tuple[int, ...] = ()) -> Frozen:
        if type(value) in SCALARS or isinstance(value, Tensor):
            return super().freeze(value, around)
        if (tag := self.arguments.tag_of(value)) is not None:
            return {KIND: "given", "tag": tag}
        if isinstance(value, type) and value is not ABSENT:
            return {KIND: "class", "name": tree.class_name(value)}
        items, structure = tree.flatten(value, stop=lambda inner: inner is not value)
        if structure is None or type(value) in (list, tuple, dict) or id(value) in around:
            return self._tagged_if_opaque(value, super().freeze(value, around))
        return {KIND: "tree", "structure": tree.pack(structure), "items": self.freeze(items, (*around, id(value)))}

    def _tagged_if_opaque(self, value: object, frozen: Frozen) -> Frozen:
        """The rank that has made it keeps it."""
        if type(frozen) is not dict or frozen[KIND] != "opaque":
            return frozen
        self.arguments.name(tag := next(self.tags), value)
        return {KIND: "given", "tag": tag, "name": frozen["name"]}

    def thaw(self, frozen: Frozen, own: Any = ABSENT) -> Any:
        kind = frozen.get(KIND) if type(frozen) is dict else None
        if kind == "given":
            if (found := self.arguments.find(frozen["tag"])) is None:
                found = Unavailable(f"a {frozen.get('name', 'Python object')}")
                self.arguments.name(frozen["tag"], found)
            return found
        if kind == "class":
            return tree.find_class(frozen["name"])
        if kind == "tree":
            return tree.unflatten(self.thaw(frozen["items"]), tree.unpack(frozen["structure"]))
        try:
            return super().thaw(frozen, own)
        except Foreign as what:
            return Unavailable(str(what))

    def freeze_tensor(self, tensor: Tensor) -> Frozen:
        return self._describe(tensor, self.arguments.tag_of(tensor))

    def _describe(self, tensor: Tensor, tag: Tag | None) -> Frozen:
        arguments = self.arguments
        if tag is None:
            tag = next(self.tags)
            arguments.name(tag, tensor)
        if type(tensor) is Shadow:
            layer, traced = tensor.layer, tensor.traced
        else:
            layer, traced = self.tape[tag[0]][0] if 0 <= tag[0] < len(self.tape) else "the model", tensor.requires_grad
        told = tensor.numel() <= 1 and is_small(tensor) and not arguments.is_as_given(tensor)
        contents = tensor.flatten().tolist() if told else None
        about = tag, layer, tuple(tensor.shape), tree.DTYPE_NAMES[tensor.dtype], tensor.is_cpu, traced, contents
        return {KIND: "kept", "about": about}

    def thaw_tensor(self, frozen: Frozen) -> Tensor:
        tag, layer, shape, dtype, on_host, traced, contents = frozen["about"]
        tensor, device = self.arguments.find(tag), _CPU if on_host else self._device
        if tensor is not None and contents is None:  # the usual case, on the rank that has made it
            return tensor
        if contents is not None and tensor is None:
            tensor = torch.tensor(contents, dtype=tree.DTYPES[dtype], device=device).view(shape).clone()
        elif contents:
            private.outside_inference(tensor).fill_(contents[0])
        elif tensor is None:
            tensor = make_shadow(layer, shape, tree.DTYPES[dtype], device, traced)
        if tag[0] != GIVEN:
            self.arguments.name(tag, tensor)
        return tensor

    def tell(self, change: Change) -> Told:
        value: Any = change.value
        if type(value) in (Tensor, Shadow) and set(map(type, map(_KEY, change.path))) <= SCALARS:
            return change.path, self.freeze_tensor(value)  # most are such, and it needs no more packing
        path = tuple((kind, self.freeze(key)) for kind, key in change.path)
        refilled = change.in_place and not isinstance(change.value, Tensor)
        return to_bytes((path, Codec.freeze(self, change.value) if refilled else self.freeze(change.value), refilled))

    def apply(self, root: object, told: Told) -> None:
        if type(told) is tuple:
            ledger.put(root, told[0], self.thaw_tensor(told[1]))
            return
        steps, frozen, refilled = from_bytes(told)  # type: ignore[arg-type]
        path: Path = tuple((kind, self.thaw(key)) for kind, key in steps)
        if refilled:
            self.thaw(frozen, ledger.find(root, path))
        else:
            ledger.put(root, path, self.thaw(frozen))


def to_bytes(frozen: Frozen) -> bytes:
    return tree.pack(tree.flatten(frozen))


def from_bytes(data: bytes) -> Frozen:
    return tree.unflatten(*tree.unpack(data))


def changeable(args: Args, kwargs: Kwargs) -> list[tuple[Any, object]]:
    """Those of a layer's arguments that it could change."""
    found: list[tuple[Any, object]] = []
    for key, value in itertools.chain(enumerate(args), kwargs.items()):
        if False in map(ledger.is_leaf_class, map(type, value if type(value) is tuple else (value,))):
            found.append((key, value))
    return found


class Effects:
    """Of one stage. `told` is by site, and passes from stage to stage with the tape."""

    def __init__(self, teller: Teller, told: dict[int, bytes], last: bool = False) -> None:
        """The `last` stage has nobody to tell, and only tags what its layers make."""
        self._teller, self._told, self._last = teller, told, last
        self._ledgers = teller.arguments.ledgers
        self._captures = teller.arguments.root[CAPTURES]
        self.handed: dict[int, object] = {}  # to any layer, by id

    def around(self, site: int, args: Args, kwargs: Kwargs, call: Callable[[], object]) -> object:
        ledgers: dict[object, Ledger] = {}
        with private.no_torch_function():
            for key, value in changeable(args, kwargs) + [(None, self._captures)] * bool(self._captures):
                ledgers[key] = self._ledger(value)
        result, teller, told = call(), self._teller, []
        teller.tags = zip(itertools.repeat(site), itertools.count())
        if not ledgers:
            return result
        with private.no_torch_function(), private.no_dispatch_modes():
            for key, own in ledgers.items():
                for change in own.update():
                    value = change.value
                    if self._last and type(value) is Tensor and not change.in_place:
                        if teller.arguments.tag_of(value) is None:
                            teller.arguments.name(next(teller.tags), value)
                        continue
                    if change.in_place and isinstance(value, Tensor) and not is_small(value):
                        teller.arguments.name(next(teller.tags), value)  # other ranks' copies are out of date
                    told.append((key, teller.tell(change)))
        if told:
            self._told[site] = tree.pack_quickly(told)
        return result

    def _ledger(self, value: object) -> Ledger:
        self.handed[identity := id(value)] = value
        if identity in self._ledgers:
            self._ledgers[identity].update()  # what glue does, each stage does itself
        else:
            self._ledgers[identity] = Ledger(value)
        return self._ledgers[identity]

    def replay(self, site: int, args: Args, kwargs: Kwargs) -> None:
        if site in self._told:
            with private.no_torch_function(), private.no_dispatch_modes():
                for key, told in tree.unpack(self._told[site]):
                    root = self._captures if key is None else kwargs[key] if isinstance(key, str) else args[key]
                    self.handed[id(root)] = root
                    self._teller.apply(root, told)

    def keep(self, number: int, tensor: Tensor) -> None:
        """A value that is in reach at a cut may be in a cache, if the layer that filled that was opened."""
        if self._teller.arguments.tag_of(tensor) is None:
            self._teller.arguments.name((VALUE, number), tensor)


class Reporter(Teller):
    """Tells how a call has ended. Tensors that are in no cache are `delivered` to all ranks."""

    def __init__(
        self, teller: Teller, caches: Collection[int], number_of: Callable[[Tensor], int | None], site: int
    ) -> None:
        """`number_of` gives a value's number. `site` is one that no layer has."""
        super().__init__(teller._anatomy, teller._device, teller.arguments, teller.tape)
        self._caches, self._number_of = caches, number_of
        self.tags, self.in_cache = ((site, number) for number in itertools.count()), False
        self.delivered: list[Tensor] = []
        self._captured = False

    def tell(self, change: Change) -> Told:
        self._captured = change.path[0][1] == CAPTURES
        return super().tell(change)

    def freeze(self, value: Any, around: tuple[int, ...] = ()) -> Frozen:
        outer = self.in_cache
        self.in_cache |= id(value) in self._caches and tree.flatten(value)[1] is None
        frozen = super().freeze(value, around)
        self.in_cache = outer
        return frozen

    def freeze_tensor(self, tensor: Tensor) -> Frozen:
        tag = self.arguments.tag_of(tensor)
        if tag is not None and self.in_cache and not self._captured:  # the usual case
            return self._describe(tensor, tag)
        number = self._number_of(tensor)
        if number is not None and self.in_cache and tag is None and not is_small(tensor):
            if type(tensor) is Ghost:
                tensor = make_shadow(tensor.site, tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
                if (own := self.arguments.find((VALUE, number))) is not None:
                    tensor = own
            self.arguments.name((VALUE, number), tensor)
        elif type(tensor) is not Shadow and (
            tag is None or self._captured or (number is not None and not self.in_cache)
        ):
            return self.deliver(tensor)
        return self._describe(tensor, tag or self.arguments.tag_of(tensor))

    def deliver(self, tensor: Tensor) -> Frozen:
        self.delivered.append(tensor)
        return {KIND: "delivered", "index": len(self.delivered) - 1}


class Listener(Teller):
    """Reads what a `Reporter` has told."""

    def __init__(
        self, anatomy: Anatomy, device: torch.device, arguments: Arguments, delivered: Sequence[Tensor]
    ) -> None:
        super().__init__(anatomy, device, arguments)
        self._delivered = delivered
        self.cached: list[Tensor] = []  # in the same order on every rank

    def thaw_tensor(self, frozen: Frozen) -> Tensor:
        if frozen[KIND] == "delivered":
            return self._delivered[frozen["index"]]
        tensor = super().thaw_tensor(frozen)
        in_a_stage = tensor.requires_grad and (self.arguments.tag_of(tensor) or (0, 0))[0] != GIVEN
        tensor, (tag, *_, contents) = tensor.detach() if in_a_stage else tensor, frozen["about"]
        if contents is None and tag[0] != GIVEN:
            self.cached.append(tensor)
        return tensor
