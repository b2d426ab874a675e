"""Short measurements of each rank's device and of the links, which turn counts into seconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from swaprt import private
from swaprt.device import Device
from swaprt.plan.problem import Link, Load, Rates

if TYPE_CHECKING:
    from swaprt.runtime.world import World

ALIKE = 0.3  # a short measurement cannot tell devices apart that differ by less

# For choices that must not depend on a clock.
NOMINAL = {"cpu": Rates(5e10, 1e10, 5e-6), "cuda": Rates(1e14, 1e12, 1e-5, overlapped=True)}


@dataclass
class Hardware:
    rates: Rates  # of a rank of speed 1
    speeds: list[float]
    near: Link
    far: Link


def best_time(device: Device, work: Callable[[], Any], repeats: int = 4) -> float:
    times = []
    for _ in range(repeats):
        device.synchronize()
        start = time.perf_counter()
        work()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_rates(device: Device) -> Rates:
    side, length = (4096, 1 << 25) if device.asynchronous else (384, 1 << 20)
    with torch.no_grad(), private.no_torch_function():
        matrix, vector = torch.ones(side, side, device=device.torch), torch.ones(length, device=device.torch)
        tiny = vector[:1]
        return Rates(
            flops=2 * side**3 / best_time(device, lambda: matrix @ matrix, 6),
            bandwidth=2 * vector.nbytes / best_time(device, lambda: vector + 1),
            operator=2 * best_time(device, lambda: [tiny + 1 for _ in range(100)]) / 100,  # autograd doubles it
            overlapped=device.asynchronous,
        )


def _measure_link(world: World, peer: int) -> Link:
    """Between rank 0 and `peer`. Every rank calls this."""
    transport = world.transport
    transport.warm([(0, peer)])

    def measure() -> Any:
        if world.rank not in (0, peer):
            return None

        def round_trip(payload: torch.Tensor) -> None:
            for sender in (0, peer):
                if world.rank == sender:
                    transport.send(peer - sender, None, [payload])
                else:
                    transport.take(sender)
            transport.flush()

        small, large = (torch.zeros(size, dtype=torch.uint8, device=world.device.torch) for size in (1, 4 << 20))
        latency = best_time(world.device, lambda: round_trip(small)) / 2
        return latency, len(large) / max(best_time(world.device, lambda: round_trip(large)) / 2 - latency, 1e-6)

    return Link(*world.together(measure)[0])


def measure(world: World) -> Hardware:
    """Every rank calls this, and all get the same answer."""
    if world.hardware is None:
        own = measure_rates(world.device)
        found = [Rates(*rates) for rates in world.transport.exchange(list(vars(own).values()))]
        sample = Load(10**9, 10**7, 20)
        typical = sorted(found, key=lambda rates: rates.seconds(sample))[(len(found) - 1) // 2]
        speeds = [typical.seconds(sample) / rates.seconds(sample) for rates in found]
        if not world.device.asynchronous:  # CPU ranks on one host share its cores, so any difference is noise
            by_host = {h: [s for s, host in zip(speeds, world.hosts, strict=True) if host == h] for h in world.hosts}
            speeds = [statistics.median_high(by_host[host]) for host in world.hosts]
        peers = range(1, world.size)
        near = next((_measure_link(world, p) for p in peers if world.hosts[p] == world.hosts[0]), None)
        far = next((_measure_link(world, p) for p in peers if world.hosts[p] != world.hosts[0]), near)
        speeds = [1.0 if abs(speed - 1) < ALIKE else speed for speed in speeds]
        world.hardware = Hardware(typical, speeds, near or far or Link(), far or Link())
    return world.hardware
