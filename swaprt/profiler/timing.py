"""Timing work on a device that may run it later."""

import time
from collections.abc import Callable

from swaprt.devices.device import Device


def best_time(device: Device, work: Callable[[], object], repeats: int = 4) -> float:
    times = []
    for _ in range(repeats):
        device.synchronize()
        start = time.perf_counter()
        work()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
