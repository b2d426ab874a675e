"""Tensors whose values are still in their files.

A deferred tensor has its shape, dtype and device, and one element of storage. That storage carries a `Pending`, which
says how to compute the values. So aliases, such as `.data`, share it as they would share memory.

    a cast, a copy, a change of device      another deferred tensor
    `copy_` from another deferred tensor    it is now computed as that one is
    any operation of a library's loader     another deferred tensor, so fusing and quantising wait too
    any other operation                     runs on values that are read for it, and kept if it writes to them

Native code that goes past torch's functions, as `torch.tensor(weight)` and `other.data = weight` do, gets values too.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swaprt.model.absent import filler
from swaprt.support import patches, private, tree
from swaprt.support.metadata import FLAG_SETTERS, METADATA
from swaprt.support.signatures import Args, Function, Kwargs

READS = 3  # a tensor that has been read so often is kept

_PENDING = "_swaprt_pending"
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ALIASING = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_CASTS = {getattr(Tensor, name) for name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16")}
_COPIES = {Tensor.clone, torch.clone}
_COMPUTING = {F.linear, F.embedding, F.conv1d, F.conv2d, F.conv3d, F.layer_norm, F.group_norm}  # the model is in use
_DESCRIBING = "grad names stride storage_offset is_contiguous data_ptr untyped_storage register_hook"
_HARMLESS = frozenset(
    [*_DESCRIBING.split(), "register_post_accumulate_grad_hook", "grad_dtype", "new_empty", "new_zeros"]
)

Cache = dict["Step", list[Tensor]]
_loaders = 0  # that are running, in any thread


@dataclass(eq=False)
class Step:
    function: Function
    leaves: Sequence[Any] = ()  # of its arguments, with a `Result` for each deferred tensor
    structure: tree.Structure = None
    plain: bool = True  # it only reads, casts and copies, so it is about as fast as reading the result would be


class Result:
    """One of a step's tensors."""

    def __init__(self, step: Step, index: int = 0) -> None:
        self.step, self.index = step, index

    def compute(self, cache: Cache | None = None) -> Tensor:
        """It may lie in a mapped file. Results that share a `cache` share their steps."""
        cache, step = {} if cache is None else cache, self.step
        if step not in cache:
            leaves = [leaf.compute(cache) if type(leaf) is Result else leaf for leaf in step.leaves]
            args, kwargs = tree.unflatten(leaves, step.structure) if step.structure else ((), {})
            with torch.no_grad(), private.no_autocast():
                cache[step] = tree.tensors(step.function(*args, **kwargs))
        return cache[step][self.index]

    def then(self, function: Function, *args: object) -> Result:
        """For a cast or a copy."""
        return Result(Step(function, *tree.flatten(((self, *args), {})), self.step.plain))

    def sources(self) -> list[Function]:
        """The functions that read what it is computed from."""
        earlier = [leaf for leaf in self.step.leaves if type(leaf) is Result]
        return [source for leaf in earlier for source in leaf.sources()] or [self.step.function]

    def own(self, cache: Cache | None = None) -> Tensor:
        """In memory of its own."""
        values = self.compute(cache)
        storage = values.untyped_storage()
        return values if storage.resizable() and storage.nbytes() == values.nbytes else values.clone()


@dataclass(eq=False)
class Pending:
    result: Result
    values: Tensor | None = None  # once they are kept
    reads: int = 0


def pending_of(tensor: Tensor) -> Pending | None:
    with private.no_torch_function():
        if tensor.layout is not torch.strided or tensor.is_meta or not private.has_own_memory(tensor):
            return None
        return getattr(private.unwrapped(tensor).untyped_storage(), _PENDING, None)


@functools.cache
def _deferred_class(original: type) -> type:
    """It keeps the name, by which libraries tell their own parameters."""
    bases = (Deferred,) if original is Tensor else (Deferred, original)
    return type(original.__name__, bases, {"original": original})


def mark(tensor: Tensor) -> Tensor:
    """Give it the class that suits its storage."""
    original = getattr(type(tensor), "original", type(tensor))
    if original is Tensor and vars(tensor).pop("_is_param", False):  # how torch makes a parameter of a subclass
        original = nn.Parameter
    private.become(tensor, original if pending_of(tensor) is None else _deferred_class(original))
    return tensor


def made_by(result: Result, like: Tensor, device: torch.device) -> Tensor:
    _watch_aliases()
    tensor = filler(like, device)
    setattr(tensor.untyped_storage(), _PENDING, Pending(result))
    return mark(tensor)


def defer(read: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return made_by(Result(Step(read)), torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))


def waiting_on_the_host(values: Tensor, device: torch.device) -> Tensor:
    """It names the `device`, and takes none of its memory until it is computed with."""
    return made_by(Result(Step(values.cpu().detach)).then(Tensor.to, device), values, device)


@functools.cache
def _watch_aliases() -> None:
    """These give the storage of one tensor to another, and ask neither."""

    def set_data(tensor: Tensor, data: Tensor) -> None:
        if hasattr(data, "read_for_good"):
            data.read_for_good()

    def make_subclass(original: Function, cls: type, data: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not isinstance(data, Deferred):
            return original(cls, data, *args, **kwargs)
        with private.no_python_dispatch():
            return mark(original(cls, data, *args, **kwargs))

    def make_parameter(original: Function, cls: type, data: Any = None, *args: object, **kwargs: object) -> Tensor:
        """torch takes a parameter's data from another one only if that is exactly a `Parameter`."""
        return original(cls, data.detach() if isinstance(data, Deferred) else data, *args, **kwargs)

    patches.detour(name := "Tensor.data and _make_subclass", private.before_setting_data, set_data, "data")
    patches.method(name, Tensor, make_subclass, private.make_subclass.__name__)
    patches.method(name, nn.Parameter, make_parameter, "__new__", "cls data")


def give(tensor: Tensor, data: Tensor) -> None:
    with private.no_torch_function():
        private.set_data(tensor, data)
    mark(tensor)


def load(tensor: Tensor) -> None:
    """For good, if it is deferred."""
    if (pending := pending_of(tensor)) is not None:
        with torch.inference_mode(False):
            pending.values = pending.result.own() if pending.values is None else pending.values
        give(tensor, pending.values)


def still_pending(tensor: Tensor) -> Pending | None:
    """An alias may have been written to."""
    if (pending := pending_of(tensor)) is not None and pending.values is not None:
        load(tensor)
        return None
    return pending


@contextlib.contextmanager
def in_a_loader() -> Iterator[None]:
    """Meanwhile nobody counts on a view sharing memory with its base."""
    global _loaders
    _loaders += 1
    try:
        yield
    finally:
        _loaders -= 1


def _name(func: Function) -> str:
    name = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", name) if name in ("__get__", "__set__") else name


def _is_harmless(func: Function) -> bool:
    name = _name(func)
    public_one = func in METADATA or func in FLAG_SETTERS or name in _HARMLESS or name.endswith("_like")
    return public_one or private.reads_no_values(name, is_attribute=name != getattr(func, "__name__", ""))


def _writes(func: Function, kwargs: Kwargs) -> bool:
    name = _name(func)
    return "out" in kwargs or name == "__setitem__" or name.startswith("__i") or (name[-1:] == "_" != name[-2:-1])


class Deferred(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with private.no_subclass_function():
            if func is Tensor.__repr__:
                return f"<a tensor that is still in its file, shape {tuple(args[0].shape)}>"
            if func is private.may_share_data:  # `Module.to` only asks
                with private.no_python_dispatch():
                    return func(*args, **kwargs)
            if func != _SET_DATA and _is_harmless(func):
                return func(*args, **kwargs)
            operands = tree.tensors((args, kwargs))
            waiting = {id(t): pending for t in operands if (pending := still_pending(t))}
            if func == _SET_DATA:
                return give(*args)
            if func in _ALIASING:
                return mark(func(*args, **kwargs))
            trains = torch.is_grad_enabled() and any(t.requires_grad for t in operands if id(t) in waiting)
            if func is Tensor.copy_ and not trains and len(waiting) == 2 and args[0].shape == args[1].shape:
                waiting[id(args[0])].result = waiting[id(args[1])].result.then(Tensor.to, args[0].device, args[0].dtype)
                return args[0]
            if (
                waiting
                and not trains
                and (func in _CASTS or func in _COPIES or (_loaders and not _writes(func, kwargs)))
            ):
                with contextlib.suppress(_NeedsValues):
                    return _postponed(func, args, kwargs, waiting)
        return _on_values(func, args, kwargs, waiting, keep=trains or func in _COMPUTING)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, private.operator_name(func)
        with private.no_torch_function():
            if (
                name in ("detach", "alias")
                or name.endswith("_like")
                or name.startswith(("new_", "prim::", "sym_", "is_"))
            ):
                with private.no_python_dispatch():
                    result = func(*args, **kwargs)
                return mark(result) if isinstance(result, Tensor) else result
            if name.endswith("_") and isinstance(args[0], Deferred) and (pending := pending_of(args[0])):
                pending.values = args[0].with_values()
            args, kwargs = tree.map_tensors(lambda t: t.with_values() if isinstance(t, Deferred) else t, (args, kwargs))
        return func(*args, **kwargs)

    def with_values(self) -> Tensor:
        """A plain tensor to read from."""
        if (pending := pending_of(self)) is None:
            with private.no_torch_function(), private.no_python_dispatch():
                return self.detach()
        return pending.result.own() if pending.values is None else pending.values

    def read_for_good(self) -> None:
        load(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        if (pending := still_pending(self)) is None:
            return copy.deepcopy(self, memo)
        data = made_by(pending.result.then(Tensor.clone), self, self.device)  # `copy_` gives the original another
        with private.no_python_dispatch():
            made = memo[id(self)] = mark(private.make_subclass(type(self), data, self.requires_grad))
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        load(self)
        return mark(self).__reduce_ex__(protocol)


class _NeedsValues(Exception):
    pass


def _postponed(func: Function, args: Args, kwargs: Kwargs, waiting: dict[int, Pending]) -> Any:
    first, casts = next(tensor for tensor in tree.tensors((args, kwargs)) if id(tensor) in waiting), func in _CASTS
    if casts and first is not args[0]:  # only its dtype and device are wanted
        return func(*args, **kwargs)
    if casts:
        probe = func(torch.empty((1,) * first.dim(), dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if (probe.dtype, probe.device) == (first.dtype, first.device) and not kwargs.keys() & {"copy", "memory_format"}:
            return first
        device, shapes = probe.device, torch.empty(first.shape, dtype=probe.dtype, device="meta")
    else:
        hollow = tree.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs))
        try:
            device, shapes = first.device, func(*hollow[0], **hollow[1])
        except Exception:
            raise _NeedsValues from None
    if not (results := tree.tensors(shapes)) or not all(tensor.is_meta for tensor in results):
        raise _NeedsValues
    leaves, structure = tree.flatten((args, kwargs))
    cheap = casts or func in _COPIES or func in (Tensor.__getitem__, Tensor.contiguous)
    plain = cheap and all(pending.result.step.plain for pending in waiting.values())
    step = Step(func, [waiting[id(leaf)].result if id(leaf) in waiting else leaf for leaf in leaves], structure, plain)
    places = {id(tensor): index for index, tensor in enumerate(results)}
    return tree.map_tensors(lambda like: made_by(Result(step, places[id(like)]), like, device), shapes)


def _on_values(func: Function, args: Args, kwargs: Kwargs, waiting: dict[int, Pending], keep: bool) -> Any:
    borrowed: dict[int, tuple[Tensor, Tensor, int]] = {}

    def real(tensor: Tensor) -> Tensor:
        if (pending := waiting.get(id(tensor))) is None:
            return mark(tensor) if isinstance(tensor, Deferred) else tensor
        pending.reads += 1
        if keep or (pending.reads >= READS and tensor.is_cpu) or pending.values is not None:
            load(tensor)
            return tensor
        with torch.inference_mode(False):
            values = pending.result.own()
        borrowed[id(values)] = tensor, values, private.version(values)
        return values

    args, kwargs = tree.map_tensors(real, (args, kwargs))
    result = func(*args, **kwargs)
    for tensor, values, version in borrowed.values():
        if private.version(values) != version and not values.is_cpu and private.storage_users(values) == 1:
            waiting[id(tensor)].result = Result(Step(values.cpu().detach)).then(Tensor.to, values.device)
        elif private.version(values) != version or private.storage_users(values) > 1 or result is values:
            waiting[id(tensor)].values = values
            load(tensor)
    return borrowed[id(result)][0] if id(result) in borrowed else result
