"""Tensors that may be swapped out, and that fetch themselves for any operation.

A paged parameter has a class that does so, and an evicted gradient or optimizer state leaves a proxy. So nothing relies
on foresight to be right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from swaprt.autograd import weight_grads
from swaprt.hooks.params import ParamOpHook, observe
from swaprt.model import absent
from swaprt.support import private, tree
from swaprt.support.metadata import FLAG_SETTERS, METADATA
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.swap.store import Geometry, Origin, Store, Ticket, view_of

_GET_GRADIENT, _SET_GRADIENT = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_HOOKS = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook
CELL = "_swaprt_cell"


class Paging(Protocol):
    """What a slot asks of the pager."""

    store: Store
    computing: bool

    def fetch(self, slot: Slot, changing: bool) -> Any: ...

    def discard(self, slot: Slot, resident: bool) -> None: ...

    def watch_gradient(self, cell: Cell) -> None: ...


class Slot:
    """One tensor that can be swapped. Its owner keeps it while it is resident."""

    def __init__(self, pager: Paging, size: int) -> None:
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

    def proxy(self, view: Geometry = ()) -> Tensor:
        """For the tensor, or for a `view` of it that is only read."""
        dtype, _, shape, stride = view or self.where
        made = private.make_storageless(Proxy, shape, strides=stride, dtype=dtype, device=self.pager.store.device.torch)
        made.slot, made.view_at = self, view
        return made


class Proxy(Tensor):
    """A gradient, an optimizer's state or a view of a weight that may be swapped out. Operations get the real one."""

    slot: Slot
    view_at: Geometry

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
            if type(tensor) is not Proxy:
                return tensor
            fetched = tensor.slot.pager.fetch(tensor.slot, changing=not tensor.view_at)
            with private.no_torch_function():
                return view_of(fetched, tensor.view_at) if tensor.view_at else fetched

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
    def __init__(self, pager: Paging, parameter: Tensor) -> None:
        super().__init__(pager, parameter.nbytes)
        self.parameter = parameter
        self.storage = 0  # its key in the pager's `by_storage`
        self.aliases: list[Tensor] = []

    def adopt(self, aliases: list[Tensor]) -> None:
        for alias in self.aliases:
            alias.__class__ = Tensor
            del vars(alias)[CELL]
        self.aliases = [alias for alias in aliases if type(alias) is Tensor]
        for alias in self.aliases:
            alias.__class__, vars(alias)[CELL] = Alias, self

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
        slots = [vars(alias)[CELL] for alias in aliases]
        with private.no_subclass_function():
            # Each view keeps its data from being evicted while the next is fetched.
            _views = [slot.pager.fetch(slot, changing=not slot.pager.computing).detach() for slot in slots]
            return func(*args, **(kwargs or {}))


class GradientSlot(DataSlot):
    def __init__(self, pager: Paging, parameter: Tensor) -> None:
        super().__init__(pager, parameter)
        self.size = parameter.numel() * private.gradient_dtype(parameter).itemsize

    def read(self) -> Tensor | None:  # type: ignore[override]
        return self.parameter.grad

    def write(self, tensor: Tensor | None) -> None:
        self.parameter.grad = tensor


class StateSlot(Slot):
    def __init__(self, pager: Paging, state: dict[str, Any], key: str) -> None:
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

    def __init__(self, pager: Paging, parameter: Tensor) -> None:
        self.data, self.gradient = DataSlot(pager, parameter), GradientSlot(pager, parameter)
        self.states: dict[tuple[int, str], StateSlot] = {}
        self.original = type(parameter)
        self.accumulator: Any = None  # the autograd node and our hook on it

    def slots(self) -> list[Slot]:
        return [self.data, self.gradient, *self.states.values()]


def cell_of(tensor: Tensor) -> Cell | None:
    return vars(tensor)[CELL] if issubclass(type(tensor), Paged) else None


def in_shares(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """For work on all of their gradients: each paged one alone, so that they are never resident together."""
    paged = {cls for cls in set(map(type, parameters)) if issubclass(cls, Paged)}
    return [[p for p in parameters if type(p) not in paged], *([p] for p in parameters if type(p) in paged)]


def _is_computing(operands: list[Tensor]) -> bool:
    return all(cell.data.pager.computing for cell in map(cell_of, operands) if cell is not None)


class _Fetch(ParamOpHook):
    """Has one operation's weights resident while it runs."""

    def __init__(self, through_data: bool) -> None:
        self._through_data = through_data  # then no version counts a write
        self._held: list[tuple[Slot, Tensor, int]] = []  # a view of each, so that fetching one cannot evict another

    def pre_forward(self, params: list[nn.Parameter]) -> None:
        for cell in filter(None, map(cell_of, params)):
            pager = cell.data.pager
            if not pager.computing:  # the script's own operation may lead to a backward pass too
                pager.watch_gradient(cell)
            cell.data.origin = None if self._through_data else cell.data.origin
            view = pager.fetch(cell.data, changing=self._through_data or not pager.computing).detach()
            self._held.append((cell.data, view, private.version(view)))

    def post_forward(self, params: list[nn.Parameter]) -> None:
        for slot, view, version in self._held:
            if private.version(view) != version:
                slot.ticket = None
        self._held.clear()


class _FetchAgain(_Fetch):
    """For the script's own operations, whose backward finds the weights that they have saved in the parameters."""

    pre_backward, post_backward = _Fetch.pre_forward, _Fetch.post_forward


class Paged(nn.Parameter):
    """The class fires the hook, so it costs other tensors nothing, and no `use_param_hooks` can suspend it."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        routed, kwargs = super().__torch_function__, kwargs or {}
        if func == _GET_GRADIENT and (slot := vars(args[0])[CELL].gradient).out:
            return slot.proxy()
        if func in (_GET_GRADIENT, _SET_GRADIENT):
            slot = vars(args[0])[CELL].gradient
            if func == _SET_GRADIENT:
                args = args[0], args[1].detach() if type(args[1]) is Proxy else args[1]
                slot.pager.discard(slot, resident=args[1] is not None)
            slot.ticket = None  # whoever holds it may change it
        elif (func not in METADATA or func is Tensor.__repr__) and func not in FLAG_SETTERS and func not in _HOOKS:
            operands = tree.tensors((args, kwargs))
            hook = _FetchAgain if torch.is_grad_enabled() and not _is_computing(operands) else _Fetch
            return observe([hook(func in _DATA)], func, operands, lambda: routed(func, types, args, kwargs))
        return routed(func, types, args, kwargs)

    def __deepcopy__(self, memo: object) -> Any:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


@functools.cache
def paged_class(original: type) -> type:
    """It keeps the name, by which libraries tell their own parameters."""
    return type(original.__name__, (Paged, weight_grads.Routed if original is nn.Parameter else original), {})
