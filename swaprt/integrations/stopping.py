"""Puts off Ctrl-C and SIGTERM until a trainer has finished its update, so that it can write a checkpoint first."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from swaprt import job
from swaprt.comm.interrupts import Interrupts

_SIGNALS = signal.SIGINT, signal.SIGTERM


class Stopping:
    """It also tells `swaprt status` how far the trainer is."""

    def __init__(self) -> None:
        self._pid, self._heard = os.getpid(), 0
        self._updated = 0.0  # the time of the latest update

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
                if old in usual or theirs(old) or isinstance(getattr(old, "__self__", None), Interrupts):
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._pid or self._heard == number == signal.SIGINT or (joined := job.joined()) is None:
            raise _ending(number)
        self._heard, joined._world.state.stopping = number, True

    def after_an_update(self, done: int, total: float, save: Callable[[], object]) -> None:
        """Every rank that runs the trainer calls this. `save` returns where the checkpoint is."""
        if (joined := job.joined()) is None:
            return
        state, now, world = joined._world.state, time.perf_counter(), joined._world
        if self._updated and done == state.updates + 1:
            state.update_seconds = 0.9 * (state.update_seconds or now - self._updated) + 0.1 * (now - self._updated)
        state.updates, state.total_updates, self._updated = done, int(total) if 0 < total < 2**62 else 0, now
        anywhere = bool if world.relay is not None else joined.any
        if anywhere(self._heard):
            number = signal.SIGTERM if anywhere(self._heard == signal.SIGTERM) else signal.SIGINT
            where, self._heard, state.stopping = save(), 0, number == signal.SIGTERM
            if world.is_main:
                print(f"swaprt: stopping on {number.name}, with a checkpoint in {where}.", file=sys.stderr, flush=True)
            raise _ending(number)


def _ending(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
