"""Actions as events in the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from swaprt.comm.world import World
from swaprt.devices.device import Mark
from swaprt.plan.schedule import BACKWARD, FORWARD, WEIGHT, Action
from swaprt.runtime.executor import NAMES
from swaprt.runtime.timetable import Timetable
from swaprt.swap.store import Events

Event = dict[str, Any]

TRACKS = "compute", "transfer", "swap"


class Trace:
    """Collects the next `steps` steps, then gives all ranks' events to `done` on rank 0."""

    def __init__(self, world: World, steps: int, done: Callable[[list[Event]], None]) -> None:
        self._world, self._steps, self._done = world, steps, done
        self._spans: list[tuple[int, Timetable, Sequence[int], list[tuple[Action, Mark, Mark]]]] = []
        self.swaps: Events = []  # by `time.time`
        world.device.synchronize()
        self._origin, self._clock = world.device.mark(), time.time()

    def add(
        self, step: int, timetable: Timetable, numbers: Sequence[int], spans: list[tuple[Action, Mark, Mark]]
    ) -> bool:
        """Every rank calls this after a step. True when the trace is complete."""
        self._spans.append((step, timetable, numbers, spans))
        if len(self._spans) < self._steps:
            return False
        world = self._world
        world.device.synchronize()
        start = min(world.exchange("aligning a trace", float, self._clock))
        shares = world.exchange("collecting a trace", list[Event], self._events(start))
        world.from_main("writing a trace", None, lambda: self._done([event for share in shares for event in share]))
        return True

    def _events(self, zero: float) -> list[Event]:
        rank, device = self._world.rank, self._world.device
        events: list[Event] = [{"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}]
        events += [
            {"ph": "M", "name": "thread_name", "pid": rank, "tid": i, "args": {"name": n}} for i, n in enumerate(TRACKS)
        ]

        def add(name: str, track: int, start: float, seconds: float, **args: int) -> Event:
            place = {"pid": rank, "tid": track, "ts": (start - zero) * 1e6}
            events.append({"ph": "X", "name": name, "cat": TRACKS[track], "dur": seconds * 1e6, "args": args, **place})
            return place | {"ts": place["ts"] + seconds * 5e5}

        for step, timetable, numbers, spans in self._spans:
            for (kind, stage, local), start, end in spans:
                k, began = numbers[local], self._clock + device.seconds(self._origin, start)
                track = int(kind > WEIGHT)
                middle = add(
                    f"{NAMES[kind]} {k}", track, began, device.seconds(start, end), step=step, stage=stage, microbatch=k
                )
                if kind in (FORWARD, BACKWARD):
                    # An arrow is named after the cut that it crosses.
                    arriving, leaving = (stage, stage + 1) if kind == FORWARD else (stage + 1, stage)
                    for phase, cut in (("f", arriving), ("s", leaving)):
                        if 0 < cut < len(timetable.ranks):
                            arrow = ((step % 1024 * 2 + kind) * 4096 + cut) * 65536 + k
                            events.append(
                                {"ph": phase, "bp": "e", "name": NAMES[kind], "cat": "flow", "id": arrow, **middle}
                            )
        for name, start, end in self.swaps:
            add(name, 2, start, end - start)
        return events
