"""`swaprt launch`: host the coordinator, run the workers, and leave nothing behind however they end."""

from __future__ import annotations

import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from swaprt.control import registry
from swaprt.control.client import connect
from swaprt.control.coordinator import Coordinator
from swaprt.control.departures import Departure
from swaprt.errors import ControlError
from swaprt_launcher.command import CommandAndWorkers
from swaprt_launcher.departures import Departures
from swaprt_launcher.hosts import Hosts
from swaprt_launcher.options import Options
from swaprt_launcher.workers import Failure, Seats, Workers

POLL_SECONDS = 0.05
FAILURE_GRACE = 2.0
OTHER_HOSTS_SECONDS = 5.0  # for them to say how they ended, after a failure
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NOTHING_SPLIT = (
    "no model was split. One is when it is called with gradients, or is too large to keep whole, in a Python that "
    "has swaprt installed."
)


class _Interrupted(Exception):
    pass


def _say(text: str) -> None:
    print(f"swaprt: {text}", file=sys.stderr, flush=True)


class _Launcher:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.signals: list[int] = []
        self.stall, self.told = "", False
        self.workers: Workers | None = None
        self.coordinator: Coordinator | None = None

    def on_signal(self, number: int, _: Any) -> None:
        if self.workers is not None and self.workers.takes(number):
            return
        if number in _ENDING:
            self.signals.append(number)
        if self.workers is not None and (number not in _ENDING or len(self.signals) > 1):
            self.workers.send(signal.SIGKILL if number in _ENDING else number)

    def check_signals(self) -> None:
        if self.signals:
            raise _Interrupted

    def run(self, count: int, stack: contextlib.ExitStack) -> int:
        options = self.options
        hosts = stack.enter_context(contextlib.closing(Hosts(options, self.check_signals)))
        self._join_control_plane(hosts, stack)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="swaprt-", ignore_cleanup_errors=True)))
        for generation in range(options.max_restarts + 1):
            seats = hosts.seats(generation, count)
            self.stall, self.workers = "", self._start(seats, generation, folder, hosts)
            own, failure = self._supervise(self.workers, hosts, seats)
            if failure is None:
                if not self.workers.has_split():
                    _say(_NOTHING_SPLIT)
                return 0
            if failure.text or own is None:
                _say(failure.text or f"the command has ended with status {failure.status}.")
            if failure.final:
                break
            if generation < options.max_restarts:
                count -= own is not None and own.killed and count > (options.min_nproc or count)
                _say(
                    f"starting again with {count} process{'es' * (count > 1)} "
                    f"({generation + 1} of {options.max_restarts})."
                )
        return failure.status if failure is not None else 0

    def _start(self, seats: Seats, generation: int, folder: Path, hosts: Hosts) -> Workers:
        if self.options.pipeline is None:
            return Workers(self.options, seats, generation, folder, hosts.environment)
        return CommandAndWorkers(self.options, seats, generation, folder, hosts)

    def _join_control_plane(self, hosts: Hosts, stack: contextlib.ExitStack) -> None:
        options = self.options
        if hosts.node == 0:
            self.coordinator = Coordinator(
                options.name, lambda why: setattr(self, "stall", why), options.timeout, hosts.bind, hosts.key
            )
            stack.callback(self.coordinator.close)
            if options.nnodes > 1:
                hosts.publish("coordinator", self.coordinator.address.endpoint.rpartition(":")[2])
            return
        port = hosts.fetch("coordinator")
        address = registry.Address(options.name, f"tcp://{options.master_addr}:{port}", hosts.key)
        known = registry.running().get(options.name)
        if known is None or known.key != address.key:  # hosts may share a file system
            stack.callback(registry.Registration(address).close)

    def _still_busy(self, sign: str) -> bool:
        """A step, and a save in the script's handler, may take far longer than the grace."""
        with contextlib.suppress(ControlError), connect(self.options.name) as client:
            if client.status()[sign] and not self.stall:
                if not self.told:
                    self.told = True
                    _say("waiting for the script to stop. Press Ctrl-C again to end it at once.")
                return True
        return False

    def _supervise(self, workers: Workers, hosts: Hosts, seats: Seats) -> tuple[Failure | None, Failure | None]:
        """How this host's workers failed, and what ended the job, if anything did."""
        own, departures = None, self._follow_departures(workers, hosts, seats)

        def verdict() -> tuple[bool, Failure | None]:
            return hosts.verdict(seats.emptied_by(departures.dead))

        try:
            while True:
                self.check_signals()
                done = workers.finished()
                own = workers.failure(departures.tell) or (Failure(self.stall) if self.stall else None)
                if own is not None or done:
                    hosts.tell(own)
                complete, failure = verdict()
                if complete or failure is not None:
                    break
                time.sleep(POLL_SECONDS)
        except _Interrupted:
            number, sign = (
                (signal.SIGINT, "placement") if self.signals[0] == signal.SIGINT else (signal.SIGTERM, "stopping")
            )
            workers.stop(number, self.options.grace, lambda: self._still_busy(sign))
            if (report := workers.first_report()) is not None:
                _say(f"while stopping, {report.text}")
            hosts.tell(Failure(f"host {hosts.node} got {signal.Signals(self.signals[0]).name}.", 128 + self.signals[0]))
            time.sleep(0.3 * (self.options.nnodes > 1))
            raise
        finally:
            own = own or (None if self.signals else workers.failure(departures.tell))
            departures.close()
            workers.stop(signal.SIGTERM, FAILURE_GRACE)
            if self.coordinator is not None:
                self.coordinator.forget_workers()
        hosts.tell(own)
        deadline = time.monotonic() + OTHER_HOSTS_SECONDS
        while not verdict()[0] and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        failure = verdict()[1]
        time.sleep(0.3 * (self.options.nnodes > 1 and hosts.node == 0))  # the others still read from this host's store
        if departures.pending:  # even if the others have finished, the lost one may have had more to do
            text = " ".join(why for why in departures.pending if failure is None or why not in failure.text)
            own = failure = Failure(f"{text}\n{failure.text if failure else ''}".strip(), 137, killed=True)
        return own, failure

    def _follow_departures(self, workers: Workers, hosts: Hosts, seats: Seats) -> Departures:
        def on_loss(loss: Departure) -> None:
            workers.kill(loss.worker)  # if it has only stopped, it must never wake up
            _say(f"{loss.why} The others take over its layers.")
            if self.coordinator is not None:
                self.coordinator.lose(loss.worker, loss.why)

        departures = Departures(hosts.reach, seats.store_port, seats.world_size, on_loss)
        if self.coordinator is not None:
            self.coordinator.on_silence = lambda worker, why: departures.tell(Departure(worker, why, died=True))
        return departures


def run(options: Options) -> int:
    launcher = _Launcher(options)
    for number in (*_ENDING, signal.SIGUSR1, signal.SIGUSR2):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, launcher.on_signal)
    count = options.processes(torch.cuda.device_count())
    with contextlib.ExitStack() as stack:
        try:
            return launcher.run(count, stack)
        except _Interrupted:
            _say(f"stopped by {signal.Signals(launcher.signals[0]).name}.")
            return 128 + launcher.signals[0]
