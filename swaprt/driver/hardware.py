"""Short measurements of each rank's device and of the links, which turn counts into seconds."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from swaprt.comm.world import World
from swaprt.devices.device import Device
from swaprt.plan.problem import Link, Load, Rates
from swaprt.profiler.timing import best_time
from swaprt.support import private, tree

ALIKE = 0.3  # a short measurement cannot tell devices apart that differ by less

PROBE_SECONDS = 0.005  # a probe that is shorter times the launch of its kernels, not the device
HALF_DTYPES = "bfloat16", "float16"

NOMINAL_CPU = Rates(5e10, 1e10, 5e-6)
# By compute capability, from NVIDIA's data sheets: a multiprocessor's FLOPs in a cycle in float32 and in 16 bits, and
# the memory's bytes a second. A GPU counts as the newest class that is not newer than it.
GPU_CLASSES = {
    (0, 0): (256, 256, 4e11),
    (7, 0): (128, 1024, 8e11),
    (7, 5): (128, 1024, 3e11),
    (8, 0): (128, 2048, 1.6e12),
    (8, 6): (256, 1024, 7e11),
    (9, 0): (256, 4096, 2.8e12),
    (10, 0): (256, 8192, 6e12),
    (12, 0): (256, 1024, 1.4e12),
}
SUSTAINED_HERTZ = 1.25e9  # the clock at which those counts give what large products reach


@dataclass
class Hardware:
    rates: Rates  # of a rank of speed 1
    nominal: Rates  # of its class of device, for choices that must not depend on a clock
    speeds: list[float]
    near: Link
    far: Link


def nominal_gpu(capability: tuple[int, int], multiprocessors: int, tf32: bool) -> Rates:
    single, half, bandwidth = GPU_CLASSES[max(known for known in GPU_CLASSES if known <= capability)]
    cycles, ampere = multiprocessors * SUSTAINED_HERTZ, capability >= (8, 0)
    by_dtype = {"float16": half * cycles, "bfloat16": (half if ampere else single) * cycles}
    return Rates((half / 2 if tf32 and ampere else single) * cycles, bandwidth, 1e-5, True, by_dtype)


def _nominal(device: torch.device) -> Rates:
    if device.type != "cuda":
        return NOMINAL_CPU
    gpu, tf32 = torch.cuda.get_device_properties(device), torch.backends.cuda.matmul.fp32_precision == "tf32"
    return nominal_gpu((gpu.major, gpu.minor), gpu.multi_processor_count, tf32)


def _throughput(device: Device, work: Callable[[], object]) -> float:
    """Calls a second. They are queued back to back, so that the device is the limit."""
    repeats = min(math.ceil(PROBE_SECONDS / best_time(device, work, 2)), 32)

    def several() -> None:
        for _ in range(repeats):
            work()

    return repeats / best_time(device, several, 3)


def _product_rate(device: Device, dtype: torch.dtype) -> float:
    """The matrices grow until the device is full, or until a dtype that it only emulates takes too long."""
    for side in (2048, 4096, 8192) if device.torch.type == "cuda" else (96, 192, 384):
        # Constant entries would draw less power, and so run at a higher clock, than real weights do.
        matrix = torch.arange(side * side, device=device.torch, dtype=torch.float32).sin_().view(side, side).to(dtype)
        product = functools.partial(torch.nn.functional.linear, matrix, matrix)
        if best_time(device, product, 2) > PROBE_SECONDS / 2:
            break
    return 2 * side**3 * _throughput(device, product)


def measure_rates(device: Device) -> Rates:
    with torch.no_grad(), private.no_torch_function(), private.no_autocast():
        flops = {name: _product_rate(device, tree.DTYPES[name]) for name in ("float32", *HALF_DTYPES)}
        vector = torch.ones(1 << (26 if device.torch.type == "cuda" else 20), device=device.torch)
        tiny = vector[:1]
        return Rates(
            flops=flops.pop("float32"),
            bandwidth=2 * vector.nbytes * _throughput(device, lambda: vector + 1),
            operator=2 * best_time(device, lambda: [tiny + 1 for _ in range(100)]) / 100,  # autograd doubles it
            overlapped=device.asynchronous,
            by_dtype=flops,
        )


def measure_link(world: World, one: int, other: int) -> Link:
    """Every rank calls this."""
    transport = world.transport
    transport.warm([(one, other)])

    def measure() -> Link:
        if world.rank not in (one, other):
            return Link()

        def round_trip(payload: torch.Tensor) -> None:
            for sender, receiver in ((one, other), (other, one)):
                if world.rank == sender:
                    transport.send(receiver, "a probe", tensors=[payload])
                else:
                    transport.take(sender, "a probe")
            transport.flush()

        sizes = 1, (64 if world.device.torch.type == "cuda" else 4) << 20
        small, large = (torch.zeros(size, dtype=torch.uint8, device=world.device.torch) for size in sizes)
        latency = best_time(world.device, lambda: round_trip(small)) / 2
        return Link(latency, len(large) / max(best_time(world.device, lambda: round_trip(large)) / 2 - latency, 1e-6))

    return world.gather("timing a link", Link, measure)[one]


def measure(world: World) -> Hardware:
    """Every rank calls this, and all get the same answer."""
    found = world.gather("timing the devices", Rates, lambda: measure_rates(world.device))
    nominal = world.from_main("classing the devices", Rates, lambda: _nominal(world.device.torch))
    sample = Load(10**9, 10**7, 20)
    typical = sorted(found, key=lambda rates: rates.seconds(sample))[(len(found) - 1) // 2]
    # Ranks that share a device, as CPU ranks share their host's cores, differ only by noise.
    by_seat = defaultdict(list)
    for seat, rates in zip(world.seats, found, strict=True):
        by_seat[seat].append(typical.seconds(sample) / rates.seconds(sample))
    speeds = [statistics.median_high(by_seat[seat]) for seat in world.seats]
    speeds = [1.0 if abs(speed - 1) < ALIKE else speed for speed in speeds]
    peers, hosts = range(1, world.size), world.hosts
    near = next((measure_link(world, 0, p) for p in peers if hosts[p] == hosts[0]), None)
    far = next((measure_link(world, 0, p) for p in peers if hosts[p] != hosts[0]), near)
    return Hardware(typical, nominal, speeds, near or far or Link(), far or Link())


known: dict[World, Hardware] = {}  # measured when the first pipeline needs it
