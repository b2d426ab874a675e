"""Values that are known only by their identity, so that nothing looks into them."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable

from torch import nn

_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial
_MACHINERY = "swaprt", "logging", "threading", "queue", "tqdm", "_io"  # packages whose objects other threads change


def is_opaque(value: object) -> bool:
    """Whether a value is known only by its identity."""
    return is_opaque_class(type(value))


def _is_opaque_class(cls: type) -> bool:
    return issubclass(cls, (nn.Module, *_CODE)) or cls.__module__.partition(".")[0] in _MACHINERY


is_opaque_class: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_opaque_class)
