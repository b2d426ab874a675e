"""`swaprt run`: the user's command in the place of the last rank, and workers that wait for it.

The command is an ordinary child. It has the terminal, and its output, signals and exit status are its own.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from swaprt.comm.groups import Rendezvous
from swaprt.control.client import connect
from swaprt.devices import gpus
from swaprt.errors import ControlError, UsageError
from swaprt.support.environment import COMMAND_ENDED, QUIET_VARIABLE, RUN_VARIABLE, SCRIPTS, Ticket
from swaprt_launcher.hosts import Hosts
from swaprt_launcher.options import Options, command_of
from swaprt_launcher.worker import PR_SET_PDEATHSIG
from swaprt_launcher.workers import Failure, Seats, Workers

STARTUP = str(Path(__file__).with_name("startup"))
_FOR_THE_SCRIPT = "OMP_", "CUDA_", "PYTHONHASHSEED", "GLOO_", "NCCL_", gpus.SHARE_VARIABLE
_NO_MEMORY = " If nobody killed it, the host may have run out of memory."
HEARD_SECONDS = 2.0  # until a heartbeat has said that the script is saving
STUCK_SECONDS = 1.0  # after a second Ctrl-C


def _has_a_terminal() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty"):
        return True
    return False


def _is_in_the_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _die_with_the_launcher() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class CommandAndWorkers(Workers):
    def __init__(self, options: Options, seats: Seats, generation: int, folder: Path, hosts: Hosts) -> None:
        self._name, self._hosts = options.name, hosts
        self._command: subprocess.Popen[bytes] | None = None
        self._store: Any = None
        self._family: set[psutil.Process] = set()
        self._looked, self._interrupts = 0.0, list[float]()
        self._own_group = not _has_a_terminal()  # only the launcher's group may read from that
        super().__init__(options, seats, generation, folder, hosts.environment)

    def _start(self, options: Options, shared: dict[str, str]) -> None:
        """The script gets the first GPU, which a notebook may have used already."""
        seats, leads = self._seats, self._seats.node == 0
        own = {i: shared | gpus.only(i + leads) for i in range(seats.count - leads)}
        if own:
            self._start_processes(options.name, ["serving", "swaprt.remote.serving"], own)
        if not leads:
            return
        self._store = Rendezvous(self._hosts.reach, seats.store_port).connect()
        where = self._hosts.reach, seats.store_port, self._hosts.bind, str(self._folder)
        ticket = Ticket(options.name, seats.world_size, *where, options.pipeline or {})
        environment = os.environ | {name: value for name, value in shared.items() if name.startswith(_FOR_THE_SCRIPT)}
        path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
        environment |= gpus.only(0) | {RUN_VARIABLE: ticket.text(), "PYTHONPATH": path}
        command = command_of(options.script, options.module, options.args)
        try:
            self._command = subprocess.Popen(
                command, env=environment, start_new_session=self._own_group, preexec_fn=_die_with_the_launcher
            )
        except OSError as error:
            self.stop(signal.SIGKILL, 0)
            raise UsageError(f"Cannot start {options.script}: {error.strerror}.") from None

    def takes(self, number: int) -> bool:
        if self._command is None or number != signal.SIGINT:
            return False
        self._interrupts.append(time.monotonic())
        if not _is_in_the_foreground():  # or the terminal has sent it there too
            self.send(number)
        return True

    def has_split(self) -> bool:
        return self._command is None or QUIET_VARIABLE in os.environ or self._store.add(SCRIPTS, 0) > 0

    def finished(self) -> bool:
        if self._command is None:
            return super().finished()
        if self._command.poll() is None:
            if time.monotonic() > self._looked + 1:
                self._looked = time.monotonic()
                with contextlib.suppress(psutil.Error):
                    self._family = set(psutil.Process(self._command.pid).children(recursive=True))
            return False
        self._store.set(COMMAND_ENDED, "")
        return True

    def _other_failures(self) -> list[Failure]:
        """A script that has raised has said why. That may be a worker's death, which is then the cause."""
        status = self._command.poll() if self._command is not None else 0
        if status is None:
            return [Failure("stopped by SIGINT.", 130, final=True)] * self._is_stuck_in_a_call()
        if status >= 0 or status == -signal.SIGINT:
            return [Failure("", status if status > 0 else 130, secondhand=True, final=status < 0)] * bool(status)
        why = f"the script's process was killed by {signal.Signals(-status).name}."
        return [Failure(why + _NO_MEMORY * (status == -signal.SIGKILL), 128 - status, secondhand=True)]

    def _is_stuck_in_a_call(self) -> bool:
        """Python runs no handler while it waits for another rank."""
        if len(self._interrupts) < 2 or time.monotonic() < self._interrupts[-1] + STUCK_SECONDS:
            return False
        is_repeated, self._interrupts = self._interrupts[-1] < self._interrupts[-2] + 5, []
        with contextlib.suppress(ControlError, IndexError), connect(self._name) as client:
            return is_repeated and bool(client.status()["ranks"][-1]["activity"])
        return False

    def send(self, number: int, whole_groups: bool = False) -> None:
        """The workers hear only of their end, so that the script can still save."""
        if number in (signal.SIGKILL, signal.SIGCONT):
            super().send(number, whole_groups)
        if self._command is None or (self._command.poll() or 0) > 0 or self._command.returncode == 0:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            is_for_all = number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
            os.killpg(self._command.pid, number) if self._own_group and is_for_all else self._command.send_signal(
                number
            )
        for process in self._family if number == signal.SIGKILL else ():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def stop(self, number: int, grace: float, busy: Callable[[], bool] = lambda: False) -> None:
        super().stop(number, max(grace, HEARD_SECONDS), busy)
        if self._command is not None:
            self._command.wait()
