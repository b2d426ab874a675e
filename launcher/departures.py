"""While a pipeline has redundancy, a dead worker is announced to the others instead of ending the job."""

from __future__ import annotations

import contextlib
import datetime
import queue
import threading
from collections.abc import Callable

import torch.distributed as dist

from swaprt.control import departures
from swaprt.control.departures import Departure

POLL_SECONDS = 0.03


class Departures:
    """This host's view of them. A thread does the talking, since a call to the store blocks while the link is down."""

    def __init__(self, address: str, port: int, size: int, on_loss: Callable[[Departure], object]) -> None:
        self._size = size
        self.covered = False  # a pipeline has redundancy
        self.dead: dict[int, str] = {}  # by worker: why
        self.pending: list[str] = []  # of those that the survivors have not yet made up for
        self._all: list[Departure] = []
        self._told: set[int] = set()
        self._outbox, self._stop = queue.SimpleQueue[Departure](), threading.Event()
        self._thread = threading.Thread(target=self._talk, args=[address, port, on_loss], daemon=True)
        self._thread.start()

    def tell(self, loss: Departure) -> bool:
        """Whether the others take care of it."""
        gone = self._told | self.dead.keys()
        if self.covered and loss.worker not in gone and len(gone) + 1 < self._size:
            self._told.add(loss.worker)
            self._outbox.put(loss)
        return loss.worker in self._told or loss.worker in self.dead

    def close(self) -> None:
        """After a last look."""
        self._stop.set()
        self._thread.join(2)

    def _talk(self, address: str, port: int, on_loss: Callable[[Departure], object]) -> None:
        with contextlib.suppress(dist.DistError):
            store, last = dist.TCPStore(address, port, timeout=datetime.timedelta(seconds=30)), False
            while not last:
                last = self._stop.is_set()
                with contextlib.suppress(queue.Empty):
                    departures.announce(
                        store, self._outbox.get(timeout=POLL_SECONDS if self.covered else 3 * POLL_SECONDS)
                    )
                self.covered = departures.cover(store)
                for loss in departures.read(store, len(self._all)):
                    self._all.append(loss)
                    if loss.died and loss.worker not in self.dead:
                        self.dead = self.dead | {loss.worker: loss.why}
                        on_loss(loss)
                if self.dead:
                    self.pending = [loss.why for loss in self._all[departures.made_good(store) :] if loss.died]
