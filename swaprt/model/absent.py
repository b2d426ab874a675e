"""What stands in for a value or a weight that lives on another rank. Each has its shape and raises if used."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.errors import RemoteValueError
from swaprt.support import private, tree
from swaprt.support.metadata import FLAG_SETTERS, METADATA, is_in_place
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.support.tracebacks import is_users


def missing_value(site: str) -> RemoteValueError:
    return RemoteValueError(
        f"The result of {site} was computed on another rank and is not here. Either it is used after its "
        "microbatch has ended, or on a path that the dry run gave no sign of. Return it from the loss "
        f"function, or use `placement` to keep {site} on the rank that uses it."
    )


class Ghost(Tensor):
    """The result of a site that an earlier stage ran and that this stage does not need."""

    site: str
    number: int
    __torch_function__ = private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        ghost = next(t for t in tree.tensors((args, kwargs)) if type(t) is Ghost)
        if func is torch.ops.aten.detach.default:  # a checkpoint keeps its arguments even if it never reads them
            return make_ghost(ghost.site, ghost.number, ghost.shape, ghost.dtype, ghost.device, False)
        raise missing_value(ghost.site)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<result of {self.site} on another rank, shape {tuple(self.shape)}>"


class Cached(Tensor):
    """The base of what stands in for another rank's part of a cache. See `split.shadows`."""


def make_ghost(site: str, number: int, shape: Any, dtype: Any, device: Any, requires_grad: bool) -> Ghost:
    ghost = private.make_storageless(Ghost, shape, dtype=dtype, device=device, requires_grad=requires_grad)
    ghost.site, ghost.number = site, number
    return ghost


_HARMLESS = METADATA | FLAG_SETTERS | {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
_ALIASING = Tensor.detach, Tensor.data.__get__  # type: ignore[attr-defined]
_NOTE = "_swaprt_away"
_in_state_dicts = False


@contextlib.contextmanager
def in_state_dicts() -> Iterator[None]:
    """Meanwhile a weight that is away can be listed, and copies into it are skipped, since its holder makes them."""
    global _in_state_dicts
    outer, _in_state_dicts = _in_state_dicts, True
    try:
        yield
    finally:
        _in_state_dicts = outer


lenders = WeakIdKeyDictionary()  # by weight: see `compat.lent_gradients`


class Courier(Protocol):
    """Gives a script that no other rank runs the use of weights that are away. See `remote.weights`."""

    def serves(self, weight: Tensor) -> bool: ...

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object: ...

    def gradient(self, weight: Tensor) -> Tensor | None: ...

    def set_gradient(self, weight: Tensor, gradient: Tensor | None) -> None: ...


courier: Courier | None = None


def _only_writes(func: Function) -> bool:
    return is_in_place(func) or func in (*_ALIASING, Tensor.data.__set__)  # type: ignore[attr-defined]


class Away(Tensor):
    """Mixed into the class of a parameter or buffer while it lives elsewhere. The object stays the same."""

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HARMLESS or getattr(getattr(func, "__self__", None), "__name__", "").startswith("_"):
            with private.no_torch_function():
                return func(*args, **kwargs)
        if _in_state_dicts and (func in _ALIASING or (func is Tensor.copy_ and not isinstance(args[1], Away))):
            return args[0]
        if args and isinstance(args[0], Away) and _only_writes(func) and args[0] in lenders:
            if lenders[args[0]].is_lending():  # an update by hand, which the holder makes too
                return args[0]
        weight = next(t for t in tree.tensors((args, kwargs)) if isinstance(t, Away))
        if courier is not None and courier.serves(weight):
            return courier.run(func, args, kwargs)
        name, ranks, _ = vars(weight)[_NOTE]
        raise RemoteValueError(
            f"{name} lives on rank {ranks}, so it cannot be used here. Call the model or one of pipe.layers, take this "
            "rank's weights from pipe.named_parameters(), or all from model.state_dict()."
        )

    @property
    def grad(self) -> Tensor | None:
        """None, so that optimizers and libraries skip it. The script's own code may have it lent."""
        if courier is not None and courier.serves(self):
            return courier.gradient(self)
        lender = lenders.get(self)
        return lender.read(self) if lender is not None and is_users(sys._getframe(1).f_code.co_filename) else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if courier is not None and courier.serves(self):
            courier.set_gradient(self, value)
        elif (lender := lenders.get(self)) is not None:
            lender.keep(self, value)
        elif value is not None:
            Away.__torch_function__(setattr, (), (self,))

    def __deepcopy__(self, memo: object) -> Any:
        return Away.__torch_function__(Away.__deepcopy__, (), (self, memo))

    def __reduce_ex__(self, protocol: object) -> Any:
        return Away.__torch_function__(Away.__reduce_ex__, (), (self, protocol))

    def __repr__(self) -> str:  # type: ignore[override]
        name, ranks, _ = vars(self)[_NOTE]
        return f"<{name} on rank {ranks}, shape {tuple(self.shape)}>"


@functools.cache
def _away_class(original: type) -> type:
    """It keeps the name, by which libraries tell their own parameters."""
    return type(original.__name__, (Away, original) if original is not Tensor else (Away,), {})


def own_class(tensor: Tensor) -> type:
    return vars(tensor)[_NOTE][2] if is_away(tensor) else type(tensor)


def is_away(tensor: Tensor) -> bool:
    return _NOTE in vars(tensor)


def filler(tensor: Tensor, device: torch.device) -> Tensor:
    """Of the same shape, with one element of storage."""
    value = torch.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape)


def send_away(tensor: Tensor, name: str, where: str, device: torch.device) -> None:
    """Free a weight's storage. It keeps its identity, shape, flags and hooks, and reports `device`."""
    original = own_class(tensor)
    with private.no_torch_function():
        if not is_away(tensor):
            tensor.grad = None
        if not is_away(tensor) or tensor.device != device:
            private.set_data(tensor, filler(tensor, device))
    vars(tensor)[_NOTE] = name, where, original
    tensor.__class__ = _away_class(original)


def bring_back(tensor: Tensor, data: Tensor) -> None:
    if is_away(tensor):
        tensor.__class__ = vars(tensor).pop(_NOTE)[2]
    private.set_data(tensor, data)


def _sender(tensor: Tensor) -> Callable[[torch.device], None]:
    """What sends a weight away again to where it is now. It takes the device to report."""
    name, where, _ = vars(tensor)[_NOTE]
    return functools.partial(send_away, tensor, name, where)


@contextlib.contextmanager
def visiting(copies: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Meanwhile, each weight that is away has the values that it is paired with."""
    with contextlib.ExitStack() as stack:
        for tensor, values in copies:
            if is_away(tensor):  # a library may have given this rank the scales too
                stack.callback(_sender(tensor), tensor.device)
                bring_back(tensor, values)
        yield


@contextlib.contextmanager
def reporting(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Meanwhile, those that are away report this device."""
    with contextlib.ExitStack() as stack:
        for tensor in filter(is_away, tensors):
            send = _sender(tensor)
            stack.callback(send, tensor.device)
            send(device)
        yield
