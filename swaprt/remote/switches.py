"""torch's global settings, which go with each request, so that a worker computes as the script's process would."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from swaprt.support import private

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _matmul_precision() -> str:
    """torch refuses this question once a script has set it by the newer of two ways."""
    with contextlib.suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


_cuda, _cudnn = torch.backends.cuda, torch.backends.cudnn
_ATTENTION = "flash", "mem_efficient", "math", "cudnn"
_SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (_determinism, lambda flags: torch.use_deterministic_algorithms(flags[0], warn_only=flags[1])),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (_matmul_precision, torch.set_float32_matmul_precision),
    (lambda: _cudnn.conv.fp32_precision == "tf32", functools.partial(setattr, _cudnn, "allow_tf32")),  # type: ignore[attr-defined]
    *(_attribute(_cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(_cuda.matmul, f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
    *((getattr(_cuda, f"{kind}_sdp_enabled"), getattr(_cuda, f"enable_{kind}_sdp")) for kind in _ATTENTION),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
]


class Switches(NamedTuple):
    lasting: list[object]
    gradients: bool
    inference: bool
    autocast: dict[str, private.Autocast]

    @classmethod
    def now(cls, device: torch.device) -> Switches:
        autocast = {kind: private.autocast_state(kind) for kind in ("cpu", device.type)}
        lasting = [read() for read, _ in _SETTINGS]
        return cls(lasting, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        for (read, write), value in zip(_SETTINGS, self.lasting, strict=True):
            if read() != value:
                write(value)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            for kind, state in self.autocast.items():
                stack.enter_context(private.autocast_as(kind, state))
            yield
