"""Runs a model on stand-ins for its weights, which have shapes and no storage.

Whatever is computed from a stand-in is fake too. What is computed from the inputs alone, such as a
mask, keeps its contents, so the model's own checks of it still work: it is real, or if it is large, it
has a recipe.

Code that branches on a computed value, or asks for its address, cannot run on fakes. With `real=True`
the stand-ins remain, but each operator gets their true contents for as long as it runs, and autograd
keeps only fakes. So even then the whole model is never resident.

Two things need no real run. A Triton launch on fakes is skipped, since it changes no shape. And a float that is only
read out, as for a log, is a `Guess`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from swaprt.hooks import kernels
from swaprt.loading import deferral
from swaprt.model import companions
from swaprt.profiler import recipes
from swaprt.profiler.guesses import Guess, NeedsValues
from swaprt.profiler.shortcuts import Shortcuts
from swaprt.support import patches, private, tree
from swaprt.support.signatures import Args, Function, Kwargs

SMALL = 1 << 21  # bytes: a larger tensor that comes from the inputs is kept as a recipe
COPIED = 1 << 26  # bytes: a larger buffer gets a stand-in, like a weight
_EXPORTS = Tensor.numpy, Tensor.tolist, Tensor.__array__  # they read contents without an operator
_SHAPED_BY_LATER_ARGUMENTS = ("index", "masked_select")
_READ_OUT = torch.ops.aten._local_scalar_dense.default
_UNTRUE_WHEN_FAKE = ("mkldnn_rnn_layer",)  # it leaves out the workspace, which is most of what an LSTM saves


def contents(tensor: Tensor) -> Tensor:
    """The values of a weight, or plausible ones if it has none."""
    if (pending := deferral.still_pending(tensor)) is not None:
        return pending.result.own()
    if not tensor.is_meta:
        return tensor.detach()
    made = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return made.normal_(0, 0.02, generator=torch.Generator()) if made.is_floating_point() else made


@functools.cache
def _written_arguments(operator: private.Operator) -> list[tuple[int, str]]:
    arguments = private.operator_arguments(operator)
    undeclared = ("running_mean", "running_var") if "batch_norm" in private.operator_name(operator) else ()
    return [(i, name) for i, (name, written) in enumerate(arguments) if written or name in undeclared]


def written_by(operator: private.Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    positions = _written_arguments(operator)
    if not positions or torch.Tag.inplace_view in operator.tags:
        return []
    named = dict(zip((name for name, _ in private.operator_arguments(operator)), args, strict=False)) | kwargs
    if "running_mean" in named and not named.get("training", "no_" not in private.operator_name(operator)):
        return []
    return tree.tensors([named.get(name) for _, name in positions])


class StandIns(TorchFunctionMode):
    """As a mode, it also substitutes weights that the code reaches other than through their module."""

    def __init__(self, device: torch.device, real: bool, fetch: Callable[[Tensor], Tensor] = contents) -> None:
        self.device, self.real, self._fetch = device, real, fetch
        self.may_guess = not real
        self.guessed = self._reading_out = False
        self.on_write: Callable[[Tensor], None] = lambda _: None  # before each one that no `Meter` sees
        self._spoilt: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._mode = private.fake_mode()
        self._shortcuts = Shortcuts(self._mode)
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._originals: dict[int, Tensor] = {}  # by the twin's storage
        self._fetched: dict[int, Tensor] = {}
        self._buffers: set[int] = set()  # the storages of those that were simply copied
        self._installed = 0

    def fake(self, like: Tensor) -> Tensor:
        with private.no_torch_function(), private.no_dispatch_modes():
            device = private.fake_device(like) if private.is_fake(like) and not like.is_meta else self.device
            return private.fake_like(self._mode, like.shape, like.stride(), like.dtype, device)

    def twin(self, tensor: Tensor, absent: bool = False) -> Tensor:
        """The stand-in for a parameter or buffer. A small buffer that is here is simply copied."""
        if id(tensor) not in self._twins:
            with private.no_torch_function(), private.no_dispatch_modes():
                parameter = isinstance(tensor, nn.Parameter)
                if parameter or absent or tensor.is_meta or tensor.numel() * tensor.itemsize > COPIED:
                    twin = self.fake(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                    twin.requires_grad_(tensor.requires_grad)
                    self._originals[private.storage_id(twin)] = tensor
                    if parameter:
                        private.mark_as_parameter(twin)
                        vars(twin).update({k: v for k, v in vars(tensor).items() if k not in vars(twin)})
                else:
                    twin = tensor.detach().to(self.device, copy=True)
                    self._buffers.add(private.storage_id(twin))
            self._twins[id(tensor)] = tensor, twin
        return self._twins[id(tensor)][1]

    def parameters(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._twins.values() if isinstance(tensor, nn.Parameter)]

    def is_weight(self, tensor: Tensor) -> bool:
        return private.storage_id(tensor) in self._originals

    def knows(self, tensor: Tensor) -> bool:
        """Whether its contents are known, as those of what comes from the inputs alone are."""
        return not _is_unknown(tensor) and not self._is_spoilt(tensor)

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(private.storage_id(tensor), tensor)

    def install(self, modules: list[nn.Module], absent: Callable[[Tensor], bool] = lambda _: False) -> None:
        """Put stand-ins into the modules. The caller's snapshot of them takes the stand-ins out again."""
        tables = ((m, slots) for m in modules for slots in (private.parameter_slots(m), private.buffer_slots(m)))
        with private.no_torch_function(), private.no_dispatch_modes():
            for module, slots in tables:
                for name, tensor in slots.items():
                    if tensor is not None:
                        slots[name] = self.twin(tensor, absent(tensor))
                        self._install_companions(module, tensor, slots[name])
        self._installed = len(self._twins)

    def _install_companions(self, module: nn.Module, weight: Tensor, twin: Tensor) -> None:
        """A kernel must find a quantised weight's scales on the device too."""
        scales = set(map(id, companions.scales(weight)))
        for table, name in companions.places(module, weight):
            if not private.is_fake(other := table[name]):
                made = twin.detach() if companions.is_alias(other, weight) else self.twin(other, id(other) in scales)
                (vars(twin) if table is vars(weight) else table)[name] = made

    def outside_bytes(self) -> int:
        """Of the parameters that have been used and are in none of the modules."""
        later = itertools.islice(self._twins.values(), self._installed, None)
        with private.no_torch_function():
            return sum(t.numel() * t.itemsize for t, _ in later if t.device == self.device or t.is_meta)

    def _needs_twin(self, tensor: Tensor) -> bool:
        if private.is_fake(tensor):
            return False
        return id(tensor) in self._twins or getattr(type(tensor), "original", type(tensor)) is nn.Parameter

    def substitute(self, value: object) -> Any:
        if not any(self._needs_twin(t) for t in tree.tensors(value)):
            return value
        return tree.map_tensors(lambda t: self.twin(t) if self._needs_twin(t) else t, value)

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        args, kwargs = self.substitute((args, kwargs or {}))
        if func is Tensor.data_ptr and self.real and self.is_weight(args[0]):  # for a hand-written kernel
            with private.no_torch_function(), private.no_dispatch_modes():
                return self._true_contents(args[0]).data_ptr()
        if func in _EXPORTS:
            with private.no_torch_function(), private.no_dispatch_modes():
                args = (recipes.contents(args[0]), *args[1:]) if recipes.recipe_of(args[0]) else args
        if self.guessed and any(type(leaf) is Guess for leaf in tree.flatten((args, kwargs))[0]):
            if not any(map(_is_unknown, tree.tensors((args, kwargs)))):  # the result would pass for known
                raise NeedsValues
        if func is Tensor.item and self.may_guess:
            return self._read_out(args[0])
        return func(*args, **kwargs)

    def _read_out(self, tensor: Tensor) -> object:
        with private.no_torch_function():
            self._reading_out = tensor.is_floating_point() and (_is_unknown(tensor) or self._is_spoilt(tensor))
        try:
            number = tensor.item()
            self.guessed |= self._reading_out
            return Guess(number) if self._reading_out else number
        finally:
            self._reading_out = False

    def launch(self, _: str, launch: Function, args: Args, kwargs: Kwargs) -> object:
        """Of a Triton kernel. If it is skipped, nobody knows which of its tensors it would have written to."""
        args, kwargs = self.substitute((args, kwargs))
        with private.no_torch_function(), private.no_dispatch_modes():
            operands = tree.tensors((args, kwargs))
            fakes = [tensor for tensor in operands if private.is_fake(tensor) or self._is_spoilt(tensor)]
            if not fakes or (self.real and not private.in_backward() and all(map(self.is_weight, fakes))):
                return self._run_on(self._true_contents, launch, args, kwargs)
            for tensor in operands:
                recipes.forget(tensor) if private.is_fake(tensor) else self._spoil(tensor)
        return None

    def _spoil(self, tensor: Tensor) -> None:
        if tensor.layout is torch.strided:
            self._spoilt[private.storage_id(tensor)] = private.unwrapped(tensor).untyped_storage()

    def _is_spoilt(self, tensor: Tensor) -> bool:
        """It is real, but lacks what a fake, or a launch that was skipped, would have written to it."""
        return bool(self._spoilt) and private.storage_id(tensor) in self._spoilt

    def fetched_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._fetched.values())

    def release(self) -> None:
        """Forget the contents fetched so far."""
        self._fetched.clear()
        if self.real:
            torch.clear_autocast_cache()  # it has a cast of each

    def run(self, operator: private.Operator, args: Args, kwargs: Kwargs, forward: bool) -> Any:
        """Run one operator, below autograd."""
        operands = tree.tensors((args, kwargs))
        if self._reading_out and operator is _READ_OUT:
            return 1.0
        if self._spoilt and not operator.is_view and operator.namespace != "prim":
            if any(map(self._is_spoilt, operands)) and torch.Tag.inplace_view not in operator.tags:
                return self._run_as_fakes(operator, args, kwargs, forward)
        fakes = [t for t in operands if private.is_fake(t)]
        if all(map(recipes.recipe_of, fakes)) and operator.namespace != "prim":
            return self._run_on_known(operator, args, kwargs, operands, forward)
        for tensor in (written := written_by(operator, args, kwargs)):
            if private.is_fake(tensor):
                recipes.forget(tensor)
            elif not self.real and private.storage_id(tensor) not in self._buffers:
                self._spoil(tensor)
        if self.real and forward and not operator.is_view and all(map(self.is_weight, fakes)):
            if operator.namespace == "prim":  # a question about the fake itself, such as its device
                return operator(*args, **kwargs)
            return self._run_on(self._true_contents, operator, args, kwargs)
        try:
            with _quiet():
                if private.operator_name(operator) not in _UNTRUE_WHEN_FAKE:
                    return operator(*args, **kwargs) if written else self._shortcuts.run(operator, args, kwargs)
        except Exception as error:
            shape_is_known = private.operator_name(operator) in _SHAPED_BY_LATER_ARGUMENTS and not any(
                map(_is_unknown, operands[1:])
            )
            if private.is_data_dependent(error) and not shape_is_known and (forward or operator is not _READ_OUT):
                if not forward and operator is torch.ops.aten.equal.default:  # backward is only metered
                    return False
                raise
        result = self._run_on(_known_or_zeros, operator, args, kwargs)  # the operator has no fake form that will do
        return tree.map_tensors(lambda t: t if private.is_fake(t) else self.fake(t), result)

    def _run_as_fakes(self, operator: private.Operator, args: Args, kwargs: Kwargs, forward: bool) -> Any:
        originals: dict[int, Tensor] = {}

        def hollow(tensor: Tensor) -> Tensor:
            if self._is_spoilt(tensor):
                originals[id(made := self.fake(tensor))] = tensor
                return made
            return tensor

        args, kwargs = tree.map_tensors(hollow, (args, kwargs))
        return tree.map_tensors(lambda t: originals.get(id(t), t), self.run(operator, args, kwargs, forward))

    def _run_on_known(
        self, operator: private.Operator, args: Args, kwargs: Kwargs, operands: list[Tensor], forward: bool
    ) -> Any:
        """The contents of all operands are known. The result is real if it is small."""
        written = written_by(operator, args, kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if written:
            postpone = all(map(private.is_fake, written))
        else:
            postpone = not (self.real and forward) and _bound(args) * 8 > SMALL
        if postpone:
            with contextlib.suppress(Exception), _quiet():  # if it has no fake form, it runs for real
                with self._mode:
                    result = operator(*args, **kwargs)
                made = tree.tensors(result)
                if written or sum(t.numel() * t.itemsize for t in made) > SMALL:
                    if torch.Tag.nondeterministic_seeded not in operator.tags:
                        recipes.note(operator, args, kwargs, made, written)
                    elif written:
                        recipes.forget(written[0])
                    return result
        if not any(map(private.is_fake, operands)):
            return operator(*args, **kwargs)
        return self._run_on(recipes.contents, operator, args, kwargs)

    @contextlib.contextmanager
    def unmetered(self) -> Iterator[None]:
        """Run the operators of a forward pass as a `Meter` would, without counting them."""
        with kernels.watching(), kernels.intercepted(self.launch), _Unmetered(self):
            yield

    def _run_on(self, fill: Callable[[Tensor], Tensor], operator: private.Operator, args: Args, kwargs: Kwargs) -> Any:
        filled: dict[int, tuple[Tensor, Tensor]] = {}

        def real(tensor: Tensor) -> Tensor:
            if not private.is_fake(tensor):
                return tensor
            made = fill(tensor)
            filled[id(made)] = made, tensor
            return made

        args, kwargs = tree.map_tensors(real, (args, kwargs))
        return tree.map_tensors(lambda t: filled[id(t)][1] if id(t) in filled else t, operator(*args, **kwargs))

    def _true_contents(self, tensor: Tensor) -> Tensor:
        key = private.storage_id(tensor)
        if key not in self._fetched:
            whole = self._fetch(self._originals[key])
            self._fetched[key] = whole.to(self.device, copy=True, memory_format=torch.contiguous_format)
        flat = self._fetched[key].view(-1).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def no_tensor_swaps() -> contextlib.AbstractContextManager[None]:
    swap = functools.partial(private.swap_unless_fake, torch.utils.swap_tensors)
    return patches.attribute("torch.utils.swap_tensors", torch.utils, "swap_tensors", swap)


class _Unmetered(private.TorchDispatchMode):
    def __init__(self, standins: StandIns) -> None:
        super().__init__()
        self._standins = standins

    def __torch_dispatch__(
        self, operator: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with private.no_torch_function():
            for tensor in written_by(operator, args, kwargs or {}):
                self._standins.on_write(tensor)
            return self._standins.run(operator, args, kwargs or {}, forward=True)


def _is_unknown(tensor: Tensor) -> bool:
    return private.is_fake(tensor) and recipes.recipe_of(tensor) is None


def _bound(args: Args) -> int:
    """Roughly the most elements that an operator could make from these tensors and sizes."""
    sizes = (leaf.numel() if isinstance(leaf, Tensor) else leaf for leaf in tree.flatten(args)[0])
    return math.prod(size for size in sizes if type(size) is int and size > 0)


def _known_or_zeros(like: Tensor) -> Tensor:
    if not _is_unknown(like):
        return recipes.contents(like)
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    private.clear_storage(made)
    return made


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log each failure that they also raise."""
    logger = logging.getLogger(private.FAKE_LOGGER)
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was
