"""Puts off Ctrl-C and SIGTERM until a trainer has finished its update, so that it can write a checkpoint first."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from swaprt.job import Job

_SIGNALS = signal.SIGINT, signal.SIGTERM


class Stopping:
    def __init__(self, job: Job) -> None:
        self._job, self._pid, self._heard = job, os.getpid(), 0

    @contextlib.contextmanager
    def listening(self, theirs: Callable[[object], bool] = lambda _: False) -> Iterator[None]:
        """A handler of the script's own stays. One that is `theirs`, the trainer's, does not."""
        on_main, usual = (
            threading.current_thread() is threading.main_thread(),
            (signal.SIG_DFL, signal.default_int_handler),
        )
        with contextlib.ExitStack() as stack:
            for number in _SIGNALS if on_main else ():
                old = signal.getsignal(number)
                if old in usual or theirs(old) or getattr(old, "__self__", None) is self._job._world.interrupts:
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid or self._heard == number == signal.SIGINT:
            raise _ending(number)
        self._heard, self._job._world.state.stopping = number, True

    def save_if_asked(self, save: Callable[[], object]) -> None:
        """Every rank calls this after each update. `save` returns where the checkpoint is."""
        if self._job.any(self._heard):
            number = signal.SIGTERM if self._job.any(self._heard == signal.SIGTERM) else signal.SIGINT
            self._job.print(f"swaprt: stopping on {number.name}, with a checkpoint in {save()}.", file=sys.stderr)
            self._heard = 0
            raise _ending(number)


def _ending(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
