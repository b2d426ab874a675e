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
from swaprt.driver import probing
from swaprt.driver.probing import Work
from swaprt.hooks.calls import intercept
from swaprt.hooks.handle import Handle
from swaprt.job import init
from swaprt.support.signatures import Args, Function, Kwargs

Splitter = Callable[[nn.Module, Work, tuple[Args, Kwargs]], None]

_waiting: weakref.WeakKeyDictionary[nn.Module, Handle] = weakref.WeakKeyDictionary()


def wait_for(model: nn.Module, split: Splitter) -> None:
    def first(name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        def work(inputs: Any) -> object:
            return getattr(module, name)(*inputs[0], **inputs[1])

        example = args, kwargs if name == "generate" else probing.without_caches(kwargs)
        if init()._world.in_call:
            return call(*args, **kwargs)
        split(module, work, example)
        return work((args, kwargs))

    forget(model, within=False)
    handle = _waiting[model] = intercept(model, functools.partial(first, "__call__"), runtime=True)
    if hasattr(model, "generate"):
        own = weakref.ref(model)
        handle.add(wrap(model, "generate", lambda call, *a, **k: first("generate", own(), call, a, k)).remove)  # type: ignore[arg-type]


def forget(model: nn.Module, within: bool = True) -> None:
    for module in model.modules() if within else [model]:
        if module in _waiting:
            _waiting.pop(module).remove()


class _Enough(Exception):
    pass


class Probe(probing.Probe):
    """A generation ends after its first token."""

    def __call__(self, model: nn.Module, inputs: object) -> Tensor:
        with _one_token(model), contextlib.suppress(_Enough):
            return super().__call__(model, inputs)
        return torch.zeros((), device="cpu")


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
