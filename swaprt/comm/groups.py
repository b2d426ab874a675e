"""swaprt's own process groups for one set of workers, and the way out of them when one of those is lost.

They are built straight on the job's store. `new_group` would derive them from a default group that has a `device_id`,
and then all pairs of ranks would share one communicator and its one stream.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import torch
import torch.distributed as dist

from swaprt import private

# Heartbeats find a stuck rank. A timeout here would close healthy links and blame the wrong one.
PATIENCE = datetime.timedelta(days=20)
_UNUSED_TAG = 1 << 20

Group = Any  # a ProcessGroupGloo or ProcessGroupNCCL. torch has no types for their methods.
T = TypeVar("T")


class Work(Protocol):
    def wait(self) -> object: ...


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


class Groups:
    def __init__(self, name: str = "job") -> None:
        self.name = name
        self.on_devices: list[Group] = []

    def store(self) -> dist.Store:
        return private.default_store()

    def make(self, name: str, rank: int, ranks: Sequence[int], nccl: bool = False, blocks: int | None = None) -> Group:
        """Only `ranks` call this. NCCL connects on first use."""
        store, own = dist.PrefixStore(f"swaprt/{self.name}/{name}", self.store()), ranks.index(rank)
        if not nccl:
            return self._make_gloo(store, own, len(ranks))
        options: Any = dist.ProcessGroupNCCL.Options()
        options.group_name, options.global_ranks_in_group = f"swaprt {self.name} {name}", list(ranks)
        private.set_timeout(options, PATIENCE)
        if blocks is not None:
            options.config.min_ctas, options.config.max_ctas = 1, blocks
        self.on_devices.append(group := self._make_nccl(store, own, len(ranks), options))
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
        groups, self.on_devices = self.on_devices, []
        if failed and groups:
            private.abort_together(groups)
        for group in () if failed else groups:
            group.shutdown()


class AbortableGroups(Groups):
    """Another thread may `abort` them, and then whatever waits on them raises a RuntimeError.

    gloo cannot be woken from joining a group, nor from a message that is half read. So a helper does the waiting, and
    is left behind if need be.
    """

    def __init__(self, name: str, root: Any) -> None:
        super().__init__(name)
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
        options.config.blocking = 0  # NCCL allows an abort from another thread only then
        with variables(TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):  # or torch's watchdog would end the survivors too
            return super()._make_nccl(store, rank, size, options)

    def _help(self) -> None:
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
        self.close(failed=True)
        for group in self._on_hosts:  # gloo has no abort, but a wait that times out closes all of a group's sockets
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    byte = torch.empty(1, dtype=torch.uint8, device="cpu")
                    group.recv([byte], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
