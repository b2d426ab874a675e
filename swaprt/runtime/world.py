"""This process's place in the job: its device, its links, and how the ranks agree on success or failure."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from swaprt import gpus
from swaprt.control import registry
from swaprt.control.agent import Agent
from swaprt.control.coordinator import DEFAULT_TIMEOUT, Coordinator
from swaprt.control.messages import Heartbeat
from swaprt.device import open_device
from swaprt.errors import LinkError, OutOfStepError, SwaprtError
from swaprt.runtime.failures import raise_together, report
from swaprt.runtime.transport import Transport

if TYPE_CHECKING:
    from swaprt.profiler.hardware import Hardware

T = TypeVar("T")


def usual_links(size: int) -> int:
    """The communicators that a rank opens at the start: to its neighbours, and that of all ranks."""
    return min(size, 3) if size > 1 else 0


def spare_links(size: int) -> int:
    """Those that a plan may add: from the last rank to the first, and a team for a tied weight."""
    return 2 if size > 2 else 0


class World:
    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, open_device(device)
        self.state = Heartbeat(rank)
        self.transport = Transport(rank, size, self.device, self.state)
        host = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
        self.seats = [gpus.Seat(*seat) for seat in self.transport.exchange((host, self.device.identity()))]
        self.hosts = [seat.host for seat in self.seats]
        if device.type == "cuda":
            gpus.prepare_nccl(rank, self.seats)
        self.pipeline_numbers = itertools.count()
        self.hardware: Hardware | None = None  # measured when the first pipeline needs it
        self._coordinator: Coordinator | None = None
        self.broken: BaseException | None = None  # it left messages under way, so the ranks cannot meet again
        self._issued = self.device.mark()
        self.agent = Agent(self._find_coordinator(), self.state, self._observe)
        self._pid = os.getpid()
        atexit.register(self._close)

    def _find_coordinator(self) -> registry.Address | None:
        """The launcher's, or else one in a thread of rank 0."""
        self.name: str = os.environ.pop(registry.JOB_VARIABLE, "")  # a child process is no part of this job
        if self.name:
            return registry.find(self.name)
        if self.rank == 0:
            timeout = float(os.environ.get("SWAPRT_TIMEOUT", DEFAULT_TIMEOUT)) if self.size > 1 else float("inf")
            self._coordinator = Coordinator(registry.fresh_name(sys.argv[0]), _abort, timeout)
        self.name = self.transport.exchange(self._coordinator and self._coordinator.address.name)[0]
        # Without the launcher the key has no safe way to other hosts, so ranks there send no heartbeats.
        return registry.running().get(self.name) if self.hosts[self.rank] == self.hosts[0] else None

    def _observe(self) -> tuple[int, bool]:
        """On a GPU it is the device that waits for other ranks, while the host goes on."""
        return self.device.used_bytes(), not self.device.reached(self._issued)

    def _close(self) -> None:
        if os.getpid() == self._pid:
            self.agent.close()
            if self._coordinator is not None:
                self._coordinator.close()
            self.transport.close(failed=self.broken is not None or hasattr(sys, "last_value"))

    def free_bytes(self) -> int:
        """What this rank may allocate, after the links that it may yet open."""
        unopened = spare_links(self.size) * self.device.link_bytes
        return max(0, self.device.free_bytes() // self.seats.count(self.seats[self.rank]) - unopened)

    @contextlib.contextmanager
    def call(self, name: str, pipeline: int = -1, note: Callable[[], Any] = lambda: None) -> Iterator[list[Any]]:
        """Begin something that all ranks do together. It yields their notes, once all are known to do the same."""
        if self.broken is not None:
            raise SwaprtError(
                f"This rank broke off in the middle of a transfer, and the job must restart: {self.broken!r}"
            )
        outer, self.state.activity = self.state.activity, name
        try:
            own, error = None, None
            try:
                own = note()
            except Exception as caught:
                error = caught
            stamps = self.transport.exchange([name, pipeline, own, report(error)])
            for rank, stamp in enumerate(stamps):
                if stamp[:2] != stamps[0][:2]:
                    other = stamp[0] if stamp[0] != stamps[0][0] else "that of another pipeline"
                    raise OutOfStepError(
                        f"Rank 0 called {stamps[0][0]} while rank {rank} called {other}. Every rank must make the same "
                        "pipeline calls in the same order, so do not put one under `if job.is_main`."
                    )
            raise_together(error, [stamp[3] for stamp in stamps])
            yield [stamp[2] for stamp in stamps]
        finally:
            self.state.activity, self._issued = outer, self.device.mark()
            self.state.progress += 1

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result, which must be plain data. If `work` raises on any rank, all raise."""
        result, error = None, None
        try:
            result = work()
        except LinkError:
            raise
        except Exception as caught:
            error = caught
        notes = self.transport.exchange([result, report(error)])
        raise_together(error, [failure for _, failure in notes])
        return [result for result, _ in notes]

    def from_main(self, work: Callable[[], T]) -> T:
        return self.together(work if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]


def _abort(diagnosis: str) -> None:
    print(f"swaprt: {diagnosis}", file=sys.stderr, flush=True)
    os._exit(1)
