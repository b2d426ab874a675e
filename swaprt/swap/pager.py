"""Keeps weights, gradients and optimizer state within a capacity, by evicting what is needed furthest ahead.

Nothing here relies on foresight to be right. A paged parameter has a class that fetches its data for
any operation on it, and an evicted gradient or optimizer state leaves a proxy that does the same.
The order of uses, which the schedule gives, only decides what to evict and what to fetch early.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.hooks.params import ParamOpHook, observe
from swaprt.model import absent, weight_grads
from swaprt.support import private, tree
from swaprt.support.metadata import FLAG_SETTERS, METADATA
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.swap.store import Geometry, Origin, Store, Ticket, geometry, storage_bytes, view_of

_GET_GRADIENT, _SET_GRADIENT = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_HOOKS = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook
_CELL = "_swaprt_cell"


class Slot:
    """One tensor that can be swapped. Its owner keeps it while it is resident."""

    def __init__(self, pager: Pager, size: int) -> None:
        self.pager, self.size = pager, size
        self.out = False
        self.writes = 0  # fetches for work that may have changed it
        self.ticket: Ticket | None = None  # while resident too, if the copy is still good
        self.origin: Origin | None = None
        self.where: Geometry = ()
        self.uses: list[int] = []  # positions in the pager's order

    def read(self) -> Tensor | None:
        raise NotImplementedError

    def write(self, tensor: Tensor | None) -> None:
        """None leaves a stand-in."""
        raise NotImplementedError

    def proxy(self) -> Tensor:
        dtype, _, shape, stride = self.where
        made = private.make_storageless(Proxy, shape, strides=stride, dtype=dtype, device=self.pager.store.device.torch)
        made.slot = self
        return made


class Proxy(Tensor):
    """A gradient or optimizer state that is swapped out. Any operation on it runs on the real one."""

    slot: Slot

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func in METADATA and func is not Tensor.__repr__:
            with private.no_subclass_function():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        def real(tensor: Any) -> Any:
            return tensor.slot.pager.fetch(tensor.slot, changing=True) if type(tensor) is Proxy else tensor

        args, kwargs = tree.map_tensors(real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.clone().__reduce_ex__(protocol)


def on_the_host(entry: object, keep: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """With copies in place of the tensors that are swapped out, as `keep` returns them."""
    return tree.map_tensors(lambda t: keep(t.to("cpu", copy=True)) if type(t) is Proxy else t, entry)


class DataSlot(Slot):
    def __init__(self, pager: Pager, parameter: Tensor) -> None:
        super().__init__(pager, parameter.nbytes)
        self.parameter = parameter
        self.storage = 0  # its key in the pager's `by_storage`
        self.aliases: list[Tensor] = []

    def adopt(self, aliases: list[Tensor]) -> None:
        for alias in self.aliases:
            alias.__class__ = Tensor
            del vars(alias)[_CELL]
        self.aliases = [alias for alias in aliases if type(alias) is Tensor]
        for alias in self.aliases:
            alias.__class__, vars(alias)[_CELL] = Alias, self

    def read(self) -> Tensor:
        return self.parameter

    def write(self, tensor: Tensor | None) -> None:
        own = self.parameter
        data = absent.filler(own, own.device) if tensor is None else tensor
        for holder in (own, *self.aliases):
            private.set_data(holder, data)


class Alias(Tensor):
    """A second tensor on all of a paged parameter's data. It is evicted and fetched with that."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        aliases = [] if func in METADATA else [t for t in tree.tensors((args, kwargs)) if type(t) is Alias]
        slots = [vars(alias)[_CELL] for alias in aliases]
        with private.no_subclass_function():
            # Each view keeps its data from being evicted while the next is fetched.
            _views = [slot.pager.fetch(slot, changing=not slot.pager.computing).detach() for slot in slots]
            return func(*args, **(kwargs or {}))


class GradientSlot(DataSlot):
    def __init__(self, pager: Pager, parameter: Tensor) -> None:
        super().__init__(pager, parameter)
        self.size = parameter.numel() * private.gradient_dtype(parameter).itemsize

    def read(self) -> Tensor | None:  # type: ignore[override]
        return self.parameter.grad

    def write(self, tensor: Tensor | None) -> None:
        self.parameter.grad = tensor


class StateSlot(Slot):
    def __init__(self, pager: Pager, state: dict[str, Any], key: str) -> None:
        super().__init__(pager, state[key].nbytes)
        self.state, self.key = state, key

    def read(self) -> Tensor | None:
        return self.state.get(self.key)

    def stands_in(self) -> bool:
        return type(held := self.read()) is Proxy and held.slot is self

    def write(self, tensor: Tensor | None) -> None:
        if self.out and tensor is not None and not self.stands_in():  # the script has replaced it meanwhile
            self.state = {}
        self.state[self.key] = self.proxy() if tensor is None else tensor


class Cell:
    """All that belongs to one paged parameter."""

    def __init__(self, pager: Pager, parameter: Tensor) -> None:
        self.data, self.gradient = DataSlot(pager, parameter), GradientSlot(pager, parameter)
        self.states: dict[tuple[int, str], StateSlot] = {}
        self.original = type(parameter)
        self.accumulator: Any = None  # the autograd node and our hook on it

    def slots(self) -> list[Slot]:
        return [self.data, self.gradient, *self.states.values()]


def cell_of(tensor: Tensor) -> Cell | None:
    return vars(tensor)[_CELL] if issubclass(type(tensor), Paged) else None


def in_shares(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """For work on all of their gradients: each paged one alone, so that they are never resident together."""
    return [[p for p in parameters if not cell_of(p)], *([p] for p in parameters if cell_of(p))]


class _Fetch(ParamOpHook):
    """Has one operation's weights resident while it runs."""

    def __init__(self, through_data: bool) -> None:
        self._through_data = through_data  # then no version counts a write
        self._held: list[tuple[Slot, Tensor, int]] = []  # a view of each, so that fetching one cannot evict another

    def pre_forward(self, params: list[nn.Parameter]) -> None:
        for cell in filter(None, map(cell_of, params)):
            pager = cell.data.pager
            cell.data.origin = None if self._through_data else cell.data.origin
            view = pager.fetch(cell.data, changing=self._through_data or not pager.computing).detach()
            self._held.append((cell.data, view, private.version(view)))

    def post_forward(self, params: list[nn.Parameter]) -> None:
        for slot, view, version in self._held:
            if private.version(view) != version:
                slot.ticket = None
        self._held.clear()


class Paged(nn.Parameter):
    """The class fires the hook, so it costs other tensors nothing, and no `use_param_hooks` can suspend it."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        routed, kwargs = super().__torch_function__, kwargs or {}
        if func == _GET_GRADIENT and (slot := vars(args[0])[_CELL].gradient).out:
            return slot.proxy()
        if func in (_GET_GRADIENT, _SET_GRADIENT):
            slot = vars(args[0])[_CELL].gradient
            if func == _SET_GRADIENT:
                args = args[0], args[1].detach() if type(args[1]) is Proxy else args[1]
                slot.pager.discard(slot, resident=args[1] is not None)
            slot.ticket = None  # whoever holds it may change it
        elif (func not in METADATA or func is Tensor.__repr__) and func not in FLAG_SETTERS and func not in _HOOKS:
            return observe([_Fetch(func in _DATA)], func, args, kwargs, lambda: routed(func, types, args, kwargs))
        return routed(func, types, args, kwargs)

    def __deepcopy__(self, memo: object) -> Any:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


@functools.cache
def _paged_class(original: type) -> type:
    """It keeps the name, by which libraries tell their own parameters."""
    return type(original.__name__, (Paged, weight_grads.Routed if original is nn.Parameter else original), {})


class Pager:
    def __init__(self, store: Store) -> None:
        self.store, self.capacity = store, 0
        self.cells: dict[int, Cell] = {}  # by the parameter's id
        self.used = 0
        self.computing = False  # inside a pipeline call, where the record says that no weight changes
        self.pinned: Sequence[Slot] = ()
        self.by_storage: dict[int, DataSlot] = {}
        self._resident: dict[Slot, None] = {}  # or on its way in
        self._order: list[Slot] = []
        self._cursor = 0

    # Membership

    def manage(self, parameter: Tensor) -> Cell:
        if id(parameter) not in self.cells:
            cell = self.cells[id(parameter)] = vars(parameter)[_CELL] = Cell(self, parameter)
            self._index(cell.data)
            self.admit(cell.data)
            if parameter.grad is not None:
                self.admit(cell.gradient)
            parameter.__class__ = _paged_class(cell.original)
        return self.cells[id(parameter)]

    def release(self, parameter: Tensor, keep: bool) -> None:
        """Stop paging a parameter. With `keep`, all of it is brought back first, and if that fails it stays paged."""
        if (cell := self.cells.get(id(parameter))) is None:
            return
        capacity, self.capacity = self.capacity, 1 << 62  # what comes back must not push out what is still to come
        try:
            for slot in cell.slots():
                if keep and slot.out:
                    self.fetch(slot, changing=True)
        finally:
            self.capacity = capacity
        del self.cells[id(parameter)]
        for slot in cell.slots():
            self.discard(slot, resident=False)
        if cell.accumulator is not None:
            cell.accumulator[1].remove()
        self._unindex(cell.data)
        cell.data.adopt([])
        parameter.__class__ = cell.original
        del vars(parameter)[_CELL]

    def _index(self, slot: DataSlot) -> None:
        slot.storage = private.storage_id(slot.parameter)
        self.by_storage[slot.storage] = slot

    def _unindex(self, slot: DataSlot) -> None:
        if self.by_storage.get(slot.storage) is slot:
            del self.by_storage[slot.storage]

    def watch_gradients(self) -> None:
        """Autograd adds to `.grad` without asking the parameter's class, so fetch it just before."""
        for cell in self.cells.values():
            if cell.accumulator is None and cell.data.parameter.requires_grad:
                with private.no_torch_function(), torch.enable_grad():
                    node = torch.autograd.graph.get_gradient_edge(cell.data.parameter).node

                def before(gradients: Any, slot: Slot = cell.gradient) -> None:
                    if gradients[0] is not None:
                        self.fetch(slot, changing=True)

                cell.accumulator = node, node.register_prehook(before)

    def admit(self, slot: Slot) -> None:
        if slot not in self._resident:
            self._resident[slot] = None
            self.used += slot.size

    def discard(self, slot: Slot, resident: bool) -> None:
        """Forget the swapped copy, because the owner has replaced or dropped the tensor."""
        slot.out, slot.ticket = False, None
        self.admit(slot) if resident else self._dismiss(slot)

    def _dismiss(self, slot: Slot) -> None:
        if slot in self._resident:
            del self._resident[slot]
            self.used -= slot.size

    # Foresight

    def expect(self, order: Iterable[Slot]) -> None:
        """The uses to come, in order. After the last, the order is taken to start again."""
        for slot in self._order:
            slot.uses = []
        self._order, self._cursor = list(order), 0
        for position, slot in enumerate(self._order):
            slot.uses.append(position)

    def seek(self, position: int, horizon: int = 0) -> None:
        """Start to fetch all that is needed up to `horizon`, as far as there is room."""
        self._cursor = position
        for slot in self._order[position:horizon]:
            if not self._fetch_early(slot):
                break

    def _next_use(self, slot: Slot) -> int:
        index = bisect.bisect_left(slot.uses, self._cursor)
        return slot.uses[index] if index < len(slot.uses) else len(self._order) + (slot.uses or [len(self._order)])[0]

    def _look_ahead(self) -> None:
        ahead = 0
        for slot in self._order[self._cursor + 1 : self._cursor + 16]:
            if (ahead := ahead + slot.size) > 2 * self.store.window:
                return
            self._fetch_early(slot)

    def _fetch_early(self, slot: Slot) -> bool:
        """False if there is no room for it."""
        if slot.out and slot not in self._resident:
            if not self.make_room(slot.size, self._next_use(slot)):
                return False
            assert slot.ticket is not None
            self.store.prefetch(slot.ticket)
            self.admit(slot)
        return True

    # Moving

    def fetch(self, slot: Slot, changing: bool) -> Any:
        with private.no_torch_function(), private.no_dispatch_modes(), torch.inference_mode(False):
            if (position := self._next_use(slot)) < min(self._cursor + 64, len(self._order)):
                self._cursor = position
            pinned, self.pinned = self.pinned, (*self.pinned, slot)
            try:
                if slot not in self._resident:
                    self.make_room(slot.size)
                    self.admit(slot)
                if slot.out:
                    assert slot.ticket is not None
                    slot.write(view_of(self.store.get(slot.ticket), slot.where))
                    slot.out = False
                    if type(slot) is DataSlot:
                        self._index(slot)
                if changing:
                    slot.ticket, slot.writes = None, slot.writes + 1
                self._look_ahead()
            finally:
                self.pinned = pinned
            return slot.read()

    def make_room(self, size: int = 0, later_than: int = -1) -> bool:
        """Evict what is needed later than that, until `size` more bytes fit. False if they do not."""
        if self.used + size > self.capacity:
            with private.no_torch_function():
                for slot in sorted(self._resident, key=self._next_use, reverse=True):
                    if self.used + size <= self.capacity or self._next_use(slot) <= later_than:
                        break
                    if slot not in self.pinned:
                        self._evict(slot)
        return self.used + size <= self.capacity

    def _evict(self, slot: Slot) -> None:
        tensor = None if slot.out else slot.read()
        if slot.out and slot.ticket is not None:
            slot.ticket.abandon()  # it was fetched early, in vain
        elif tensor is not None:
            # While something else refers to the memory, evicting frees nothing and could lose a write.
            if tensor.layout is not torch.strided or type(tensor) is Proxy:
                return
            waiting = slot.ticket is not None and slot.ticket.source is not None
            known = 1 + waiting + (len(slot.aliases) if type(slot) is DataSlot else 0)
            if private.storage_users(tensor) > known or (
                type(slot) is not DataSlot and private.python_references(tensor) > (type(slot) is StateSlot)
            ):
                return
            if slot.origin is not None and slot.origin.version != private.version(tensor):
                slot.origin = None
            slot.ticket = slot.ticket or self.store.put(storage_bytes(tensor), slot.origin)
            slot.where, slot.out = geometry(tensor), True
            if type(slot) is DataSlot:
                self._unindex(slot)
            slot.write(None)
        self._dismiss(slot)
