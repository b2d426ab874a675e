"""The types of calls that swaprt passes on without looking into them."""

from collections.abc import Callable
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]
BatchFunction = Callable[[Any, Any], Any]  # the user's f(model, microbatch)
