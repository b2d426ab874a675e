"""The workers of one script, and the requests by which it has them make its calls into swaprt."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from swaprt.comm.failures import RaisedElsewhere
from swaprt.comm.transactions import Changes, surviving
from swaprt.comm.world import World
from swaprt.errors import UsageError
from swaprt.model import randomness
from swaprt.model.randomness import RandomState
from swaprt.remote import handles
from swaprt.remote.line import Line
from swaprt.remote.packing import Packer, Unpacker
from swaprt.remote.switches import Switches
from swaprt.support.signatures import Function

T = TypeVar("T")
LEAVING = b""  # in place of a request: an error ends the one that is under way


class Request(NamedTuple):
    switches: Switches
    random: RandomState
    notes: list[bytes]  # calls that need no other rank, to be made first
    released: list[int]
    call: bytes


class _Thread(threading.local):
    in_request = False


thread = _Thread()


@contextlib.contextmanager
def passing_through() -> Iterator[None]:
    """For this rank's own part of something: meanwhile torch's functions act on what it has, and ask no other."""
    outer, thread.in_request = thread.in_request, True
    try:
        yield
    finally:
        thread.in_request = outer


class Crew:
    """See `world.Relay`. A worker has one too, with no lines."""

    def __init__(self, world: World, lines: Sequence[Line]) -> None:
        self.world, self._lines, self._pid = world, list(lines), os.getpid()
        self._lock, self._notes = threading.RLock(), list[bytes]()
        self.is_leaving = False  # on a worker: the requests up to the next `LEAVING` have been given up
        self.epoch = 0  # grows with each request that may change a weight
        self.before: Callable[[], None] = lambda: None  # each of those
        self.after: Callable[[], None] = lambda: None
        world.relay = self

    @property
    def in_request(self) -> bool:
        return thread.in_request

    @property
    def has_workers(self) -> bool:
        return bool(self._lines)

    def settle(self) -> None:
        self.everywhere(_finish_steps)

    def before_leaving(self) -> None:
        self.is_leaving = True
        self._send(LEAVING)

    def note(self, function: Function, *args: object) -> None:
        """The workers call this before the next request."""
        if self._lines:
            self._notes.append(_packed(Packer({}, {}), function, args))

    def everywhere(self, function: Callable[..., T], *args: object, reads: bool = False) -> T:
        """Every rank calls `function(*args)`."""
        with self.request(function, *args, reads=reads):
            return function(*args)

    @contextlib.contextmanager
    def request(
        self, function: Function, *args: object, packer: Packer | None = None, reads: bool = False
    ) -> Iterator[None]:
        """The workers call `function(*args)`, and this rank must make the same calls into swaprt meanwhile."""
        if os.getpid() != self._pid:
            raise UsageError("A forked process cannot use a split model. Use it in the process that has trained it.")
        with self._lock, _putting_off_interrupts():
            if not reads:
                self.before()
                self.epoch += 1
            if self._lines:
                self._send(self._message(_packed(packer or Packer({}, {}), function, args)))
            self.world.forget_error()
            thread.in_request = True
            try:
                yield
            except Exception as error:
                self.world.leave("a request", error)
                if isinstance(error, RaisedElsewhere):
                    raise error.as_raised() from None
                raise
            except KeyboardInterrupt as error:
                self.world.broken = error
                raise
            finally:
                thread.in_request = False
                if not reads:
                    self.after()

    def _message(self, call: bytes) -> bytes:
        device, notes, self._notes = self.world.device, self._notes, []
        released = [handles.released.popleft() for _ in range(len(handles.released))]
        return pickle.dumps(Request(Switches.now(device.torch), randomness.capture(device), notes, released, call))

    def _send(self, message: bytes) -> None:
        for line in list(self._lines):
            try:
                line.send(message)
            except OSError:  # the call will find out, or make up for it
                self._lines.remove(line)

    def hear(self) -> list[Any]:
        """What each worker has sent by `Line.send`, the latest rank's first."""
        heard = []
        for line in reversed(self._lines):
            with contextlib.suppress(OSError, EOFError):  # the next call will find out, or make up for it
                heard.append(Unpacker(line.receive()).take())
        return heard


def _packed(packer: Packer, function: Function, args: Sequence[object]) -> bytes:
    packer.add((function, args))
    return packer.data()


@contextlib.contextmanager
def _putting_off_interrupts() -> Iterator[None]:
    """Until the request has ended on all ranks, so that the script, or a notebook, can go on. A second one is not."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        own := signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    heard: list[tuple[int, Any]] = []
    signal.signal(signal.SIGINT, lambda *arguments: own(*heard.pop()) if heard else heard.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, own)
        if heard:
            own(*heard.pop())


current: Crew | None = None


def get() -> Crew:
    assert current is not None
    return current


def _finish_steps() -> None:
    get().world.finish_steps()


def together(name: str, work: Callable[[], T]) -> T:
    """In a request, for work that moves tensors between ranks and changes nothing. It waits for open steps."""

    def call() -> T:
        with get().world.call(name, None, lambda: None):
            return work()

    return surviving(name, Changes.NOTHING, call)


def agreeing(name: str, work: Callable[[], T]) -> T:
    """In a request, for each rank's own work. If it raises on one, it does on all."""
    results, errors = list[T](), list[Exception]()
    try:
        results.append(work())
    except Exception as error:
        errors.append(error)

    def outcome() -> None:
        if errors:
            raise errors[0]

    def compare() -> None:
        with get().world.call(name, None, outcome, patient=True):
            pass

    surviving(name, Changes.NOTHING, compare)
    return results[0]
