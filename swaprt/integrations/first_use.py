"""Has a model split when it is first used, since only a call shows what it is for."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.compat.methods import wrap
from swaprt.hooks.calls import intercept
from swaprt.hooks.handle import Handle
from swaprt.job import init
from swaprt.model.side_state import DeclaresSideState
from swaprt.support import tree
from swaprt.support.signatures import Args, Function, Kwargs

Work = Callable[[Any], object]  # of a call's arguments and keywords, as a pair
Splitter = Callable[[nn.Module, Work, tuple[Args, Kwargs]], bool]  # False if it has left the model as it is

_waiting: weakref.WeakKeyDictionary[nn.Module, Handle] = weakref.WeakKeyDictionary()


def wait_for(model: nn.Module, split: Splitter, generating: bool = True) -> None:
    """Unless it watches for `generating`, the model can be copied meanwhile, and a generation splits it midway."""

    def first(name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        def work(inputs: Any) -> object:
            return getattr(module, name)(*inputs[0], **inputs[1])

        example = args, kwargs if name == "generate" else {k: v for k, v in kwargs.items() if not _is_cache(v)}
        if init()._world.in_call or not split(module, work, example):
            return call(*args, **kwargs)
        return work((args, kwargs))

    forget(model, within=False)
    handle = _waiting[model] = intercept(model, functools.partial(first, "__call__"), runtime=True)
    if generating and hasattr(model, "generate"):
        own = weakref.ref(model)
        handle.add(wrap(model, "generate", lambda call, *a, **k: first("generate", own(), call, a, k)).remove)  # type: ignore[arg-type]


def forget(model: nn.Module, within: bool = True) -> None:
    for module in model.modules() if within else [model]:
        if module in _waiting:
            _waiting.pop(module).remove()


def _is_cache(value: object) -> bool:
    """A recording would fill it."""
    return hasattr(value, "get_seq_length")


class _Enough(Exception):
    pass


class Probe(DeclaresSideState):
    """Shows a recording which layers some work calls, and what it keeps for backward if it `trains`.

    A generation ends after its first token.
    """

    calls_the_model = True  # in the script, which then calls backward

    def __init__(self, work: Work, declared: DeclaresSideState | None = None, trains: bool = False) -> None:
        self._work, self._declared, self.trains = work, declared, trains

    def owners(self) -> list[object]:
        return self._declared.owners() if self._declared else []

    def skipped(self) -> list[object]:
        return self._declared.skipped() if self._declared else []

    def __call__(self, model: nn.Module, inputs: object) -> Tensor:
        outputs = []
        with torch.set_grad_enabled(self.trains and torch.is_grad_enabled()), _one_token(model):
            with contextlib.suppress(_Enough):
                outputs = [tensor for tensor in tree.tensors(self._work(inputs)) if tensor.requires_grad]
        losses = [tensor for tensor in outputs if not tensor.dim()] or outputs
        return sum((tensor.mean().float() for tensor in losses), torch.zeros((), device="cpu"))


@contextlib.contextmanager
def _one_token(model: nn.Module) -> Iterator[None]:
    def forward(module: nn.Module, _: Function, *args: object, **kwargs: object) -> None:
        named = dict(zip([getattr(module, "main_input_name", "input_ids")], args, strict=False)) | kwargs
        inputs = {key: value for key, value in named.items() if isinstance(value, Tensor) and key != "labels"}
        if "inputs" in inputs:
            inputs[getattr(module, "main_input_name", "input_ids")] = inputs.pop("inputs")
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            first = next(iter(inputs.values()))
            inputs.setdefault("decoder_input_ids", first.new_zeros((len(first), 1), dtype=torch.int64))
        module(**inputs, use_cache=False)
        raise _Enough

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if hasattr(type(module), "generate"):
                stack.enter_context(wrap(module, "generate", functools.partial(forward, module)))
        yield
