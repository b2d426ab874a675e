"""Learns what an optimizer costs, and whether it can work on a share of the weights, by trying a copy of it."""

from __future__ import annotations

import inspect
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.devices.device import Device
from swaprt.profiler.meter import Meter
from swaprt.profiler.standins import StandIns
from swaprt.profiler.timing import best_time
from swaprt.support import private, tree


@dataclass
class Traits:
    """The defaults are Adam's, for an optimizer that cannot be copied."""

    state: list[dict[str, float]] = field(default_factory=list)  # by group and dtype: bytes for each weight
    seconds: float = 0.0  # of a step, for each byte of weight
    separable: bool | None = None  # whether each parameter's update depends on that parameter alone
    streamable: bool = False  # it is torch's own and separable, so it can be stepped one parameter at a time
    temp_of_largest: float = 2.0  # a step's temporaries, for each byte of the largest weight
    temp_of_all: float = 0.0  # and for each byte of all weights

    def state_bytes(self, group: int, weight: Tensor) -> int:
        """An optimizer may keep float32 state for weights in 16 bits, or 8-bit state for any."""
        known = self.state[group] if group < len(self.state) else {}
        dtype, master = private.gradient_dtype(weight), 4 * private.has_wide_gradient(weight)
        return int(weight.numel() * (known.get(tree.dtype_name(dtype), 2 * max(weight.itemsize, 4)) + master))


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _copy(optimizer: Optimizer, weights: list[Tensor], number: int = 0) -> Optimizer:
    """With the options of the group that has this `number`."""
    accepted = inspect.signature(type(optimizer)).parameters
    group = {
        key: value for key, value in optimizer.param_groups[number].items() if key not in ("params", "param_names")
    }
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    if isinstance(group.get("lr"), float):
        group["lr"] = group["lr"] or 1e-3  # a warm-up may start at zero
    return type(optimizer)([{**group, "params": weights}], **options)


def _weight(side: int, seed: int, device: torch.device, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    weight = nn.Parameter(torch.randn(side, side, generator=generator, device="cpu").to(device, dtype))
    weight.grad = torch.randn(side, side, generator=generator, device="cpu").to(device, dtype) * scale
    return weight


def _dtypes(parameters: list[Tensor]) -> list[torch.dtype]:
    """That of the largest comes first."""
    trainable = [p for p in parameters if p.is_floating_point() or p.is_complex()]
    return list(dict.fromkeys(private.gradient_dtype(p) for p in sorted(trainable, key=Tensor.numel, reverse=True)))


def _state_per_weight(optimizer: Optimizer, group: int, dtype: torch.dtype, device: torch.device) -> float:
    weight = _weight(256, 0, device, dtype=dtype)
    copy = _copy(optimizer, [weight], group)
    copy.step()
    return sum(t.nbytes for t in tree.tensors(copy.state[weight])) / weight.numel()


def _after_steps(optimizer: Optimizer, weights: list[Tensor]) -> Tensor:
    copy = _copy(optimizer, weights)
    torch.default_generator.manual_seed(0)  # some add noise
    for step in range(4):
        copy.step()
        for weight in weights[1:]:
            weight.grad = torch.full_like(weight, 100.0 * (step + 2))
    return weights[0].detach()


def _temporaries(optimizer: Optimizer, count: int, device: torch.device, foreach: bool) -> float:
    """Of a step over `count` equal weights, as a multiple of one."""
    dtype = _dtypes([p for group in optimizer.param_groups for p in group["params"]])[0]
    weights = [_weight(128, seed, device, dtype=dtype) for seed in range(count)]
    copy = _copy(optimizer, weights)
    if foreach:
        copy.param_groups[0]["foreach"] = True
    copy.step()  # this one makes the state
    meter = Meter(StandIns(device, real=True), weights)
    with meter.running():
        copy.step()
        meter.next_part()
    return meter.parts[0].forward_temp / weights[0].nbytes


def study(optimizer: Optimizer, device: Device, for_gpu: bool) -> Traits:
    """`for_gpu` says where it will run, which need not be on `device`."""
    options, on = optimizer.defaults, device.torch
    foreach = options.get("foreach", False)
    foreach = bool(foreach or (foreach is None and for_gpu and not options.get("fused")))
    traits = Traits(temp_of_largest=0.0, temp_of_all=1.0) if foreach else Traits()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([on] if on.type == "cuda" else []):
            warnings.simplefilter("ignore")
            alone = _after_steps(optimizer, [_weight(8, 0, on)])
            if torch.equal(alone, _after_steps(optimizer, [_weight(8, 0, on)])):
                in_company = _after_steps(optimizer, [_weight(8, 0, on), _weight(8, 1, on, scale=100.0)])
                start = _weight(8, 0, on).detach()
                traits.separable = bool((in_company - alone).norm() <= 0.02 * (alone - start).norm())
            traits.streamable = bool(traits.separable) and type(optimizer).__module__.startswith("torch.optim.")
            weight = _weight(4096 if on.type == "cuda" else 512, 0, on)
            copy = _copy(optimizer, [weight])
            traits.seconds = best_time(device, copy.step, repeats=3) / weight.nbytes
            traits.state = [
                {tree.dtype_name(d): _state_per_weight(optimizer, number, d, on) for d in _dtypes(group["params"])}
                for number, group in enumerate(optimizer.param_groups)
            ]
            one, two, four = (_temporaries(optimizer, count, on, foreach) for count in (1, 2, 4))
            traits.temp_of_all = max(0.0, (four - two) / 2)
            traits.temp_of_largest = max(0.0, one - traits.temp_of_all)
    except Exception:
        pass  # it is the user's own class, and may need arguments or gradients that the copy lacks
    return traits
