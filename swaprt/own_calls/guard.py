"""Makes a use of certain tensors wait for something, such as the backward passes that will read or fill them.

Meanwhile each has a class of the same name that sees every operation on it, also a read of its `.grad`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.support import private
from swaprt.support.metadata import FLAG_SETTERS, METADATA, is_in_place
from swaprt.support.signatures import Args, Function, Kwargs

_HARMLESS = (METADATA | FLAG_SETTERS) - {Tensor.__repr__}
_GRADIENT = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_raised: list[Guard] = []


class Guarded(Tensor):
    @classmethod
    @private.never_compiled
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func in _HARMLESS:
            with private.no_torch_function():
                return func(*args, **(kwargs or {}))
        with _admitted(func in _GRADIENT or is_in_place(func)):
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        with _admitted():
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _admitted():
            return self.__reduce_ex__(protocol)


@contextlib.contextmanager
def _admitted(changing: bool = False) -> Iterator[None]:
    """A guard that stays up, since this is no moment to wait, lets this one use pass."""
    for guard in _raised[:1]:
        guard.on_use(changing)
    with contextlib.ExitStack() as stack:
        for guard in list(_raised):
            stack.enter_context(guard.lowered())
        yield


@functools.cache
def _guarded_class(original: type) -> type:
    """It keeps the name, by which libraries tell their own parameters."""
    return type(original.__name__, (Guarded, original) if original is not Tensor else (Guarded,), {})


class Guard:
    """`on_use` comes before a use, and may lower all guards. It is told whether that is of a gradient, or a write."""

    def __init__(self, tensors: Iterable[Tensor], on_use: Callable[[bool], None]) -> None:
        self.on_use, self._tensors = on_use, list(tensors)
        self._classes: list[type] = []

    @property
    def is_up(self) -> bool:
        return self in _raised

    def put_up(self) -> None:
        if not self.is_up:
            kinds = list(map(type, self._tensors))
            self._tensors = [t for t, kind in zip(self._tensors, kinds, strict=True) if not issubclass(kind, Guarded)]
            self._classes = list(map(type, self._tensors))
            self._change(map(_guarded_class, self._classes))
            _raised.append(self)

    def lower(self) -> None:
        if self.is_up:
            self._change(self._classes)
            _raised.remove(self)

    def _change(self, classes: Iterable[type]) -> None:
        deque(map(setattr, self._tensors, repeat("__class__"), classes), 0)

    @contextlib.contextmanager
    def lowered(self) -> Iterator[None]:
        was_up = self.is_up
        self.lower()
        try:
            yield
        finally:
            if was_up:
                self.put_up()


class Aliases:
    """Finds the other tensors on the memory of given ones, such as those in a `state_dict` that a script has kept."""

    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # by storage: how many others there were at the last search
        self._found: list[weakref.ref[Tensor]] = []

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with private.no_torch_function():
            bases = [base for base in map(private.view_base, tensors) if base is not None]
            known = {id(t): t for t in (*tensors, *bases) if t.layout is torch.strided}
            others = Counter(private.users_by_storage(known.values()))
            others.subtract(private.storage_ids(known.values()))
            found = [tensor for reference in self._found if (tensor := reference()) is not None]
            if (shared := dict(+others)) != self._shared or len(found) < len(self._found):
                everything = gc.get_objects() if shared else ()  # slow, but a script seldom makes new ones
                plain = [own for own in everything if type(own) in (Tensor, nn.Parameter) and id(own) not in known]
                found = [own for own in plain if private.may_have_storage(own) and private.storage_id(own) in shared]
                self._shared, self._found = shared, list(map(weakref.ref, found))
        return bases + found
