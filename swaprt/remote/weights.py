"""Lets the script use a weight, a gradient or an optimizer's state that lives on another rank, as in one process.

    weight.data, weight[:3], weight.grad, state_dict()      a `Remote`: a view that has only its place and its shape
    an operation that reads one                             fetches the values, and runs here
    one that writes to it                                   then sends the result to its holders

So the script's card holds only what one operation needs, and a view that the script keeps stays up to date.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swaprt.compat import splits
from swaprt.errors import RemoteValueError, UsageError
from swaprt.loading import deferral
from swaprt.model import absent
from swaprt.profiler.standins import written_by
from swaprt.remote import crew, places
from swaprt.remote.places import GRADIENT, Place
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights import spilling

IN_MEMORY = 256 << 20  # bytes of fetched values that are kept. Beyond that, those with a known address lie in files.
_MEMORY = "untyped_storage storage _typed_storage data_ptr numpy tolist __array__ __dlpack__"
_EXPOSING = frozenset(_MEMORY.split())
_PRINTING = frozenset(["__repr__", "__format__"])
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
ONLY_BACKWARD = "Gradients of chosen weights of a split model cannot be asked for. Call backward(), and read .grad."
_GRAD: Any = Tensor.grad


class _Fetched:
    """Copies on the host, until a request may have changed anything."""

    def __init__(self) -> None:
        self._epoch, self._bytes = -1, 0
        self._values: dict[Place, Tensor] = {}
        self._pinned: dict[Place, Tensor] = {}
        self._gradients: dict[int, set[int]] = {}

    def check(self) -> None:
        if self._epoch != (epoch := crew.get().epoch):
            self._epoch, self._bytes, self._values, self._pinned, self._gradients = epoch, 0, {}, {}, {}

    def get(self, place: Place) -> Tensor:
        crew.get().world.settle()
        self.check()
        if (found := self._pinned.get(place, self._values.get(place))) is None:
            while sum(own.nbytes for own in self._values.values()) > IN_MEMORY // 4:
                del self._values[next(iter(self._values))]
            with private.outside_inference_mode():
                found = self._values[place] = places.fetch(place)
        return found

    def pinned(self, place: Place) -> Tensor:
        """Whoever has taken its address may use that later, or compare it to find tied weights."""
        values = self.get(place)
        if place not in self._pinned:
            self._bytes += values.nbytes
            spills = self._bytes > IN_MEMORY
            with private.outside_inference_mode():
                self._pinned[place] = spilling.on_the_host(place.weights.memory.folder(), values) if spills else values
        return self._pinned[place]

    def put(self, place: Place, value: Tensor | None, add: bool = False) -> None:
        crew.get().world.settle()
        self.check()
        places.store(place, value, add)
        self._values.pop(place, None)
        self._pinned.pop(place, None)
        if place.part == GRADIENT and (known := self._gradients.get(place.pipeline)) is not None:
            known.discard(place.state) if value is None else known.add(place.state)

    def has_gradient(self, place: Place) -> bool:
        crew.get().world.settle()
        self.check()
        if place.pipeline not in self._gradients:
            self._gradients[place.pipeline] = places.with_gradients(place.pipeline)
        return place.state in self._gradients[place.pipeline]


fetched = _Fetched()


class Source:
    """What some `Remote` tensors are views of. It outlives its pipeline, `zero_grad`, and a new `.data`."""

    def __init__(self, owner: Tensor, part: Any = None) -> None:
        self.owner, self.part = owner, part
        self.values: Tensor | None = None  # once it is on its own
        _sources.setdefault(id(owner), weakref.WeakSet()).add(self)

    def place(self) -> Place | None:
        place = places.place_of(self.owner) if self.values is None else None
        return place if place is None or self.part is None else place._replace(part=self.part)

    def here(self) -> Tensor:
        """If it has no place."""
        if self.values is not None:
            return self.values
        if absent.is_away(self.owner):
            raise UsageError(
                "This tensor was part of a split model, which has been freed, or has failed to be planned."
            )
        owner, part = self.owner, self.part
        own = owner if part is None else owner.grad if part == GRADIENT else part[0].state[owner][part[1]]
        return own.detach().contiguous()  # type: ignore[union-attr]


_sources: dict[int, weakref.WeakSet[Source]] = {}  # by their owners' ids


def set_free(weights: Sequence[Tensor], part: Any) -> None:
    """Before these weights get another tensor for this part. Views that the script holds keep the old one."""
    for weight in weights if _sources else ():
        for source in [own for own in _sources.get(id(weight), ()) if own.part == part]:
            if (place := source.place()) is not None and (part != GRADIENT or fetched.has_gradient(place)):
                source.values = fetched.get(place).clone()
        if not _sources.get(id(weight), True):
            del _sources[id(weight)]


class Remote(Tensor):
    source: Source
    is_the_part = False  # it is a gradient or an optimizer's tensor itself, and no view of that

    @staticmethod
    def of(source: Source, like: Tensor, device: torch.device) -> Remote:
        """`like` has its shape and strides."""
        geometry = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
        with torch.inference_mode(False):
            made = private.make_storageless(Remote, like.shape, device=device, **geometry)
        made.source = source
        return made

    def within(self, whole: Tensor) -> Tensor:
        """The same view of the values."""
        empty = torch.empty(0, dtype=self.dtype, device=whole.device)
        return empty.set_(whole.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def with_values(self) -> Tensor:
        """On the host."""
        place = self.source.place()
        return self.within(self.source.here() if place is None else fetched.pinned(place))

    def read_for_good(self) -> None:
        """In `other.data = self`, which would take this tensor's empty storage."""
        self._become(self.detach().clone())

    def _become(self, values: Tensor) -> None:
        vars(self).clear()
        private.renew(self, values)
        self.__class__ = Tensor  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _EXPOSING or name in _PRINTING:
            values = args[0].with_values()
            result = func(values.to(args[0].device) if name in _PRINTING else values, *args[1:], **kwargs)
            if isinstance(result, np.ndarray):
                result.flags.writeable = False  # a write would not reach the holders
            return result
        if func == _SET_DATA and type(args[0]) is Remote:
            return args[0]._set_data(args[1])
        if any(issubclass(own, absent.Away) for own in types):
            return NotImplemented
        with private.no_subclass_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, private.operator_name(func)
        if (parts := private.decompose(func, args, kwargs)) is not NotImplemented:  # as in inference mode
            return parts
        if func.is_view and type(args[0]) is Remote:
            first = args[0]
            like = torch.empty(0, dtype=first.dtype, device="meta")
            like = like.as_strided(first.shape, first.stride(), first.storage_offset())
            return tree.map_tensors(
                lambda own: Remote.of(first.source, own, first.device), func(like, *args[1:], **kwargs)
            )
        if name.endswith("_like") or name.startswith("new_"):
            return func(absent.filler(args[0], args[0].device), *args[1:], **kwargs)
        if name.startswith("_foreach_") and len(args[0]) > 1:
            return _one_at_a_time(func, args, kwargs)
        return _on_values(func, args, kwargs, overwrites=name in ("copy_", "zero_", "fill_"))

    def _set_data(self, data: Tensor) -> None:
        if type(data) is Remote and data.source is self.source and data.shape == self.shape and data.is_contiguous():
            return  # as after `gradient.data *= 2`
        values, owner, part = real(data).detach(), self.source.owner, self.source.part
        if not self.is_the_part or (place := self.source.place()) is None:
            self._become(values)
            return
        set_free([owner], part)
        fetched.put(place, values)
        self.source = Source(owner, part)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return _copy_of(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.with_values().__reduce_ex__(protocol)


def _one_at_a_time(func: private.Operator, args: Args, kwargs: Kwargs) -> Any:
    count = len(args[0])
    rows = [
        [[own[k]] if isinstance(own, list | tuple) and len(own) == count else own for own in args] for k in range(count)
    ]
    results = [func(*row, **kwargs) for row in rows]
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _on_values(func: private.Operator, args: Args, kwargs: Kwargs, overwrites: bool) -> Any:
    written = [tensor for tensor in written_by(func, args, kwargs) if type(tensor) is Remote]
    wholes: dict[Source, Tensor] = {}
    views: dict[int, Tensor] = {}

    def real(tensor: Any) -> Tensor:
        if type(tensor) is not Remote:
            return tensor
        if (source := tensor.source) not in wholes:
            changes = any(own.source is source for own in written)
            if (place := source.place()) is None:
                wholes[source] = source.here().to(tensor.device)
            elif overwrites and changes and source.part is None and _is_all_of(tensor, source.owner, args[1:]):
                wholes[source] = torch.empty(source.owner.shape, dtype=tensor.dtype, device=tensor.device)
            else:
                wholes[source] = fetched.get(place).to(tensor.device, copy=changes)
        views[id(view := tensor.within(wholes[source]))] = tensor
        return view

    given, named = tree.map_tensors(real, (args, kwargs))
    result = func(*given, **named)
    for source in {tensor.source for tensor in written}:
        if (place := source.place()) is not None:
            fetched.put(place, wholes[source])
        elif wholes[source].device != source.here().device:
            source.here().copy_(wholes[source])
    return tree.map_tensors(lambda tensor: views.get(id(tensor), tensor), result)


def _is_all_of(view: Tensor, owner: Tensor, others: Args) -> bool:
    alone = Remote not in map(type, others)
    return alone and (view.shape, view.dtype) == (owner.shape, owner.dtype) and view.is_contiguous()


def _copy_of(remote: Remote) -> Tensor:
    """A copy of a whole model may not fit on the card."""
    if remote.is_cpu or (place := remote.source.place()) is None:
        return remote.detach().clone()
    return deferral.waiting_on_the_host(remote.within(fetched.get(place)).clone(), remote.device)


def view_of(owner: Tensor, part: Any = None, like: Tensor | None = None, device: torch.device | None = None) -> Remote:
    with private.no_torch_function():
        dtype = private.gradient_dtype(owner) if part == GRADIENT else owner.dtype
        like = torch.empty(owner.shape, dtype=dtype, device="meta") if like is None else like
        made = Remote.of(Source(owner, part), like, device or owner.device)
    made.is_the_part = part is not None
    return made


class _Reach(torch.autograd.Function):
    """Leads the gradient to the weight's stand-in, from which `send_gradients` takes it to the holders."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return view_of(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def send_gradients() -> None:
    """After the script's backward pass, which may have reached weights that are away, as a penalty on them does."""
    for split in list(splits.living.values()):
        with private.no_torch_function():
            found = [
                (state, tensor) for state, tensor in split.weights.census.away if _GRAD.__get__(tensor) is not None
            ]
        for state, tensor in found:
            with private.no_torch_function():
                gradient = _GRAD.__get__(tensor)
                _GRAD.__set__(tensor, None)
            fetched.put(Place(split.number, state.index, GRADIENT), gradient, add=True)


class Courier:
    """See `absent.Courier`."""

    def __init__(self, make_whole: Callable[[Tensor], None]) -> None:
        self._make_whole = make_whole

    def serves(self, weight: Tensor) -> bool:
        return not crew.thread.in_request

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if func is absent.Away.__deepcopy__:
            return self._copy(*args)
        if func is absent.Away.__reduce_ex__:
            return self._like(args[0], view_of(args[0]).with_values(), vars(args[0])).__reduce_ex__(args[1])
        if func is torch.autograd.grad or func is torch.autograd.backward:
            raise RemoteValueError(ONLY_BACKWARD)
        if func == _SET_DATA and isinstance(args[0], absent.Away):
            self._set_data(*args)
            return None
        views: dict[int, tuple[Tensor, Tensor]] = {}

        def view(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, absent.Away):
                return tensor
            with private.no_torch_function():
                made = _Reach.apply(tensor) if tensor.requires_grad and torch.is_grad_enabled() else view_of(tensor)
            views[id(made)] = made, tensor
            return made

        args, kwargs = tree.map_tensors(view, (args, kwargs))
        result = func(*args, **kwargs)
        return views[id(result)][1] if id(result) in views else result

    def _like(self, weight: Tensor, values: Tensor, attributes: Mapping[str, Any]) -> Tensor:
        with private.no_python_dispatch():
            made = deferral.mark(private.make_subclass(absent.own_class(weight), values, weight.requires_grad))
        vars(made).update({name: value for name, value in attributes.items() if not name.startswith("_swaprt")})
        return made

    def _copy(self, weight: Tensor, memo: dict[int, object]) -> Tensor:
        attributes = {name: value for name, value in vars(weight).items() if not name.startswith("_swaprt")}
        memo[id(weight)] = made = self._like(weight, _copy_of(view_of(weight)), copy.deepcopy(attributes, memo))
        return made

    def _set_data(self, weight: Tensor, data: Tensor) -> None:
        if (data.shape, data.dtype, data.device) != (weight.shape, weight.dtype, weight.device):
            data = data.clone() if isinstance(data, Remote | absent.Away) else data
            self._make_whole(weight)
            weight.data = data
        elif not (_is_the_weight(data, weight)):
            with torch.no_grad():
                values = real(data)
                set_free([weight], None)
                view_of(weight).copy_(values)

    def gradient(self, weight: Tensor) -> Tensor | None:
        place = places.place_of(weight) if isinstance(weight, nn.Parameter) else None
        return view_of(weight, GRADIENT) if place is not None and fetched.has_gradient(place) else None

    def set_gradient(self, weight: Tensor, gradient: Tensor | None) -> None:
        if (place := places.place_of(weight)) is None:
            return
        if type(gradient) is Remote and gradient.source.owner is weight and gradient.source.part == GRADIENT:
            if gradient.source.values is None:  # as after `weight.grad *= 2`
                return
        values = gradient.clone() if isinstance(gradient, Remote | absent.Away) else gradient
        set_free([weight], GRADIENT)
        if gradient is not None or fetched.has_gradient(place):
            fetched.put(place._replace(part=GRADIENT), None if values is None else values.detach())


def _is_the_weight(data: Tensor, weight: Tensor) -> bool:
    """As after `weight.data += 1`."""
    source = data.source if type(data) is Remote and data.is_contiguous() else None
    return source is not None and source.owner is weight and source.part is None and source.values is None


def new_parameter(original: Function, cls: type, data: Any = None, *args: object, **options: object) -> Tensor:
    """One that is made of a weight elsewhere gets a copy."""
    return original(cls, real(data.detach()) if isinstance(data, Remote | absent.Away) else data, *args, **options)


def real(tensor: Tensor) -> Tensor:
    """With values of its own, if it has none here."""
    return tensor.clone() if isinstance(tensor, Remote | absent.Away) else tensor
