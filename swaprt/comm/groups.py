"""swaprt's own process groups for one set of workers, and the way out of them when one of those is lost.

They are built straight on the job's store. `new_group` would derive them from a default group that has a `device_id`,
and then all pairs of ranks would share one communicator and its one stream.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
import torch.distributed as dist

from swaprt.support import private

# Heartbeats find a stuck rank. A timeout here would close healthy links and blame the wrong one.
PATIENCE = datetime.timedelta(days=20)
ABORT_SECONDS = 10.0  # an abort that takes longer is left behind
# Unless the user has set them. After an error, torch's watchdog sleeps for four times the first while it holds the lock
# that every operation takes. A link that is being opened holds the lock that its abort needs, until the second is up.
_DUMP_WAIT, _OPENING_WAIT = ("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250"), ("TORCH_NCCL_NONBLOCKING_TIMEOUT", "120")
_UNUSED_TAG = 1 << 20

Group = Any  # a ProcessGroupGloo or ProcessGroupNCCL. torch has no types for their methods.
T = TypeVar("T")


class Work(Protocol):
    def wait(self) -> object: ...


class Rendezvous(NamedTuple):
    """The job's store. Several scripts may use it in turn, each with a prefix for its keys."""

    host: str
    port: int
    prefix: str = "swaprt"

    def connect(self) -> Any:
        return dist.TCPStore(self.host, self.port, timeout=PATIENCE)


rendezvous: Rendezvous | None = None  # of a job without a default group


def find_store() -> Rendezvous:
    return rendezvous or Rendezvous(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    """torch reads some settings of a group from the environment, as it builds it."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class _Ender:
    """Ends one group on a device. Freeing a communicator can wait for a kernel of another, which only the abort of that
    one ends, so each has a thread. It starts with the group, since Python allows no new thread as it exits.
    """

    def __init__(self, group: Group, enter_thread: Callable[[], None]) -> None:
        self.group, self._enter_thread = group, enter_thread
        self._orders = queue.SimpleQueue[bool]()
        self._thread = threading.Thread(target=self._run, name="swaprt-abort", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        if self._orders.get():
            try:
                self._enter_thread()
                self.group.abort()
            except Exception as error:
                print(f"swaprt: a link could not be aborted: {error}", file=sys.stderr, flush=True)

    def begin(self, abort: bool) -> None:
        self._orders.put(abort)

    def join(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))


class Groups:
    def __init__(self, name: str = "job", enter_thread: Callable[[], None] = lambda: None) -> None:
        """Any thread that touches the device calls `enter_thread` first."""
        self.name, self._enter_thread = name, enter_thread
        self._on_devices: list[_Ender] = []

    def store(self) -> dist.Store:
        return private.default_store() if rendezvous is None else rendezvous.connect()

    def make(self, name: str, rank: int, ranks: Sequence[int], nccl: bool = False, blocks: int | None = None) -> Group:
        """Only `ranks` call this. NCCL connects on first use."""
        prefix = "swaprt" if rendezvous is None else rendezvous.prefix
        store, own = dist.PrefixStore(f"{prefix}/{self.name}/{name}", self.store()), ranks.index(rank)
        if not nccl:
            return self._make_gloo(store, own, len(ranks))
        options: Any = dist.ProcessGroupNCCL.Options()
        options.group_name, options.global_ranks_in_group = f"swaprt {self.name} {name}", list(ranks)
        private.set_timeout(options, PATIENCE)
        if blocks is not None:
            options.config.min_ctas, options.config.max_ctas = 1, blocks
        os.environ.setdefault(*_DUMP_WAIT)
        group = self._make_nccl(store, own, len(ranks), options)
        self._on_devices.append(_Ender(group, self._enter_thread))
        return group

    def _make_gloo(self, store: dist.Store, rank: int, size: int) -> Group:
        return dist.ProcessGroupGloo(store, rank, size, PATIENCE)

    def _make_nccl(self, store: dist.Store, rank: int, size: int, options: Any) -> Group:
        return dist.ProcessGroupNCCL(store, rank, size, options)

    def blocking(self, call: Callable[[], T]) -> T:
        """For a call that holds up the host until a peer answers."""
        return call()

    def close(self, failed: bool) -> None:
        """After a failure the peers may never answer, and an orderly end would wait for them."""
        enders, self._on_devices, deadline = self._on_devices, [], time.monotonic() + ABORT_SECONDS
        for ender in enders:
            ender.begin(abort=failed)
        for ender in enders:
            ender.join(deadline) if failed else ender.group.shutdown()


class AbortableGroups(Groups):
    """Another thread may `abort` them, and then whatever waits on them raises a RuntimeError.

    gloo cannot be woken from joining a group, nor from a message that is half read. So a helper does the waiting, and
    is left behind if need be.
    """

    def __init__(self, name: str, root: Any, enter_thread: Callable[[], None]) -> None:
        super().__init__(name, enter_thread)
        self._root, self._on_hosts, self._aborted = root, list[Group](), False
        self._calls = queue.SimpleQueue[Callable[[], object] | None]()
        self._answers = queue.SimpleQueue[tuple[object, BaseException | None]]()
        self._helper = threading.Thread(target=self._help, name="swaprt-links", daemon=True)

    def store(self) -> dist.Store:
        return self._root.clone()  # a connection that waits for a key serves nobody else

    def _make_gloo(self, store: dist.Store, rank: int, size: int) -> Group:
        group = self.blocking(lambda: Groups._make_gloo(self, store, rank, size))
        self._on_hosts.append(group)
        return group

    def _make_nccl(self, store: dist.Store, rank: int, size: int, options: Any) -> Group:
        os.environ.setdefault(*_OPENING_WAIT)
        options.config.blocking = 0  # NCCL allows an abort from another thread only then
        with variables(TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):  # or torch's watchdog would end the survivors too
            return super()._make_nccl(store, rank, size, options)

    def _help(self) -> None:
        self._enter_thread()
        while (call := self._calls.get()) is not None:
            try:
                self._answers.put((call(), None))
            except Exception as error:
                self._answers.put((None, error))
            del call

    def blocking(self, call: Callable[[], T]) -> T:
        if self._aborted:
            raise RuntimeError("The links have been given up.")
        if self._helper.ident is None:  # only now, so that it is as polite as the threads that it will start
            self._helper.start()
        self._calls.put(call)
        result, error = self._answers.get()
        if error is not None:
            raise error
        return cast(T, result)

    def abort(self) -> None:
        if self._aborted:
            return
        self._aborted = True  # first, since an aborted NCCL operation ends as if it had worked
        self._answers.put((None, RuntimeError("The links have been given up.")))
        self._calls.put(None)
        for group in self._on_hosts:  # gloo has no abort, but a wait that times out closes all of a group's sockets
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    byte = torch.empty(1, dtype=torch.uint8, device="cpu")
                    group.recv([byte], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
        self.close(failed=True)  # last, since only this can take long
