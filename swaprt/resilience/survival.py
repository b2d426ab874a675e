"""Makes each of the script's calls a transaction that outlives a worker.

    begin ── open ── the call ── close ── vote ── commit
      │                  a worker is lost  │
      └──── new links, recover <───────────┘

The vote is in the job's store, where it has one outcome for all: either every survivor returns to the script, or
every one runs the call again. What a worker's layers need to be restored is the business of a `Guardian`.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch.distributed as dist

from swaprt.comm.groups import PATIENCE, AbortableGroups, find_store, variables
from swaprt.comm.transactions import Changes, Transactions
from swaprt.comm.world import World
from swaprt.control import departures
from swaprt.control.departures import Departure
from swaprt.errors import LostWorkerError, PeerLeftError, SwaprtError
from swaprt.support import private

POLL_SECONDS = 0.03
_YES, _NO = "yes", "no"

T = TypeVar("T")


class Guardian(Protocol):
    def begin(self, name: str, changes: Changes) -> None:
        """Note what a recovery would go back to. It does not use the links."""

    def open(self, vote: Callable[[], None]) -> None: ...

    def close(self) -> None: ...

    def commit(self) -> None: ...

    def fail(self) -> None:
        """The call has raised, for a reason of its own."""

    def go_back(self) -> None:
        """The ranks still have their old numbers."""

    def recover(self, lost: Sequence[Departure]) -> None: ...


class Survival(Transactions):
    """One for the rest of the process. Every rank makes it at the same point, with no message under way."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world
        host, port, self._prefix = find_store()
        self._store = cast(Any, dist.TCPStore(host, port))
        self._root = self._store.clone()
        self.guardian: Guardian | None = None
        self._lost: list[Departure] = []
        self._handled = self._made_good = self._votes = 0
        self._ballot = ""
        self._groups = AbortableGroups("0", self._root, world.device.enter_thread)
        self._abandoned: list[object] = []  # freeing a group would wait for its threads
        self._stop = threading.Event()
        world.check_transaction = self._check_transaction
        world.transport.close(failed=False)
        world.connect(world.workers, self._groups)
        watcher = threading.Thread(target=self._watch, args=[self._store.clone()], name="swaprt-losses", daemon=True)
        watcher.start()
        atexit.register(watcher.join, 1)
        atexit.register(self._stop.set)

    @contextlib.contextmanager
    def covering(self) -> Iterator[None]:
        """At any other time, the launcher ends the job when a worker dies."""
        departures.set_cover(self._store, True)
        try:
            yield
        finally:
            self.on_loss.clear()
            self.on_recovery.clear()
            with contextlib.suppress(dist.DistError):
                departures.set_cover(self._store, False)

    def _check_transaction(self, label: str) -> None:
        if self.guardian is not None and not self.running:
            raise SwaprtError(f"This rank {label} outside a transaction, so no loss could be made good. That is a bug.")

    def _watch(self, store: dist.Store) -> None:
        """Without this thread the worker would wait for ever on a dead peer, so it does not go on without it."""
        try:
            self._world.device.enter_thread()
            while not self._stop.wait(POLL_SECONDS):
                if new := departures.read(store, len(self._lost)):
                    self._hear_of(new, store)
        except Exception as error:
            if not self._stop.is_set():
                what = f"rank {self._world.rank} can no longer hear of lost workers, so it ends"
                print(f"swaprt: {what}. {type(error).__name__}: {error}", file=sys.__stderr__, flush=True)
                os._exit(1)

    def _hear_of(self, new: Sequence[Departure], store: dist.Store) -> None:
        if any(loss.died and loss.worker == self._world.state.worker for loss in new):
            os._exit(1)  # it has woken up, and the others have gone on without it
        self._lost += new
        if self._ballot:
            store.compare_set(self._ballot, "", _NO)
        if int((groups := self._groups).name) < len(self._lost):
            groups.abort()

    @property
    def _behind(self) -> bool:
        return len(self._lost) > self._handled

    def _vote(self) -> None:
        """It passes only if every rank has got here."""
        world, store = self._world, self._store
        world.device.synchronize()
        self._votes += 1
        previous, self._ballot = (f"{self._prefix}/votes/{self._handled}/{n}" for n in (self._votes - 1, self._votes))
        if self._behind:
            store.compare_set(self._ballot, "", _NO)
        elif store.add(f"{self._ballot}/count", 1) == world.size:
            store.compare_set(self._ballot, "", _YES)
            for key in (previous, f"{previous}/count"):
                store.delete_key(key)
        with world.transport.blaming(None):
            store.wait([self._ballot], PATIENCE)
        if store.get(self._ballot).decode() != _YES:
            raise PeerLeftError(f"Another rank left the job while rank {world.rank} was ending a call.")

    def run(self, name: str, changes: Changes, work: Callable[[], T]) -> T:
        guardian, self.running = self.guardian, name
        assert guardian is not None
        try:
            guardian.begin(name, changes)
            while True:
                try:
                    self._recover(guardian) if self._behind else guardian.open(self._vote)
                    result = work()
                    guardian.close()
                    self._vote()
                    break
                except LostWorkerError:
                    raise
                except Exception as error:
                    if not self._behind and not isinstance(error, PeerLeftError):
                        raise
                    self._await_news()
                    if not all(loss.died for loss in self._lost):
                        raise
        except BaseException:
            guardian.fail()
            raise
        finally:
            self.running = ""
            self.undo.clear()
        guardian.commit()
        if self._made_good < self._handled and self._world.rank == 0:
            departures.make_good(self._store, self._handled)
        self._made_good = self._handled
        return result

    def _await_news(self) -> None:
        """A launcher names the lost worker, or ends the job."""
        state = self._world.state
        state.waiting = state.cut_off = True
        while not self._behind:
            time.sleep(0.005)
        state.waiting = state.cut_off = False

    def _recover(self, guardian: Guardian) -> None:
        world, lost = self._world, list(self._lost)
        if left := [loss for loss in lost if not loss.died]:
            raise PeerLeftError(f"{left[0].why} Every rank must make the same pipeline calls.")
        for work in (*self.on_loss, *reversed(self.undo), guardian.go_back):
            work()
        self._abandoned.append(world.transport)
        self._groups.abort()
        self._handled, self._votes, self._ballot = len(lost), 0, ""
        self._groups = AbortableGroups(str(len(lost)), self._root, world.device.enter_thread)
        if self._behind:
            raise PeerLeftError("A further rank has left the job.")
        gone = {loss.worker for loss in lost}
        world.connect([worker for worker in world.workers if worker not in gone], self._groups)
        if world.relay is None:
            self._renew_default_group()
        guardian.recover(lost[self._made_good :])
        for work in self.on_recovery:
            work()

    def _renew_default_group(self) -> None:
        """For the script's own collectives. It connects on first use, so this cannot wait for a further lost worker."""
        backend, world = dist.get_backend(), self._world
        self._abandoned.append(dist.group.WORLD)
        private.abandon_process_groups()
        store = dist.PrefixStore(f"swaprt/default/{self._handled}", self._root.clone())
        with variables(TORCH_GLOO_LAZY_INIT="1"), private.keeping_excepthook():
            dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)


@functools.cache
def start(world: World) -> Survival:
    return Survival(world)
