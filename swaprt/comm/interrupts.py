"""Puts off the first Ctrl-C until all ranks can raise it at one point: the start of their next call on a batch.

The weights are then between two updates, and no transfer is under way, so a handler can save them.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from swaprt.control.messages import Heartbeat

NONE, ASKED, RAISED = range(3)
PATIENCE = 3.0  # seconds, besides two steps' time, for which a script may stay away from the pipeline


class Interrupts:
    def __init__(self, state: Heartbeat) -> None:
        self.stage, self._state = NONE, state
        self._signals = self._pipelines = 0
        self._overdue = False

    @contextlib.contextmanager
    def putting_off(self) -> Iterator[None]:
        """While a pipeline is open. A handler of the script's own stays."""
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)
        self._pipelines += 1
        try:
            yield
        finally:
            self._pipelines -= 1

    def fire(self) -> NoReturn:
        self.stage = RAISED
        raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        if self._overdue:
            self._overdue = False
            if self.stage == ASKED and not self._state.activity:
                self.fire()
            return
        self._signals += 1
        if self._signals > 1 or not self._pipelines:
            raise KeyboardInterrupt
        if self.stage == NONE:  # or the others have had theirs sooner
            self.stage = ASKED
            threading.Thread(target=self._wait, name="swaprt-interrupt", daemon=True).start()

    def _wait(self) -> None:
        """A script that is busy with something else gets it where it is."""
        seen, since = self._state.progress, time.monotonic()
        while self.stage == ASKED:
            if self._state.activity or self._state.progress != seen:
                seen, since = self._state.progress, time.monotonic()
            elif time.monotonic() - since > PATIENCE + 2 * self._state.step_seconds and not self._overdue:
                self._overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(0.1)
