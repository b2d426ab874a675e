"""This process's place in the job, and how the ranks agree.

Whatever the ranks decide together goes through one exchange, in which each says where in the program it is
(the label), whether its work failed, and a note of a declared type. All ranks hear the same, so all go on
alike or all raise. An exchange must therefore never sit behind a condition that only one rank can see.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, cast

import msgspec
import torch
from torch import Tensor

from swaprt.comm.failures import Failure, exiting_after, is_out_of_memory, raise_together, report
from swaprt.comm.groups import Groups
from swaprt.comm.interrupts import ASKED, NONE, RAISED, Interrupts
from swaprt.comm.transport import Transport
from swaprt.control import registry
from swaprt.control.agent import Agent
from swaprt.control.coordinator import DEFAULT_TIMEOUT, Coordinator
from swaprt.control.messages import Heartbeat
from swaprt.devices import gpus
from swaprt.devices.device import open_device
from swaprt.errors import LinkError, OutOfStepError, SwaprtError
from swaprt.support import private, progress, tree

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


# In place of a pipeline's number: a rank says this again and again, until all say one or the other.
WAITING, LEAVING = -2, -3
SETTLING = -4  # one rank may say this at any time. The others then join it, and say again what they have said.
LEAVING_SECONDS = 20.0  # for the others to reach an exchange. After that, a rank that has raised ends the job.


class Statement(NamedTuple):
    label: str  # completes the sentence "Rank 3 ..."
    pipeline: int
    failure: Failure | None
    note: bytes
    numbers: Sequence[float] | int  # or how many will follow on the device
    interrupt: int = NONE


class OpenStep(Protocol):
    """Backward passes that `backward()` has left for later. See `own_calls.open_step`."""

    @property
    def pending(self) -> bool:
        """The same on all ranks."""

    def finish(self) -> None:
        """Every rank calls this, unless nothing is pending."""


class Relay(Protocol):
    """Under `swaprt run`, only the last rank runs the script. The others make the calls that it asks of them."""

    @property
    def in_request(self) -> bool:
        """Whether all ranks now make the calls that this thread makes."""

    def settle(self) -> None:
        """Have all ranks finish the open steps."""

    def before_leaving(self) -> None:
        """This rank has raised, and is about to wait for the others. They may be in another request, or in none."""


def usual_links(size: int) -> int:
    """The communicators that a rank opens at the start: to its neighbours, and that of all ranks."""
    return min(size, 3) if size > 1 else 0


def spare_links(size: int) -> int:
    """Those that a plan may add: from the last rank to the first, and a team for a tied weight."""
    return 2 if size > 2 else 0


class World:
    def __init__(self, rank: int, size: int, device: torch.device, joined: Callable[[], None] = lambda: None) -> None:
        self.device = open_device(device)
        self.state = Heartbeat(rank, worker=rank)
        self.interrupts = Interrupts(self.state)
        self.in_call = False  # swaprt itself, or a stage, is at work
        self.check_transaction: Callable[[str], None] = lambda _: None
        self.relay: Relay | None = None
        self.postponed = False  # the latest backward pass of a call has been left for later
        self.open_steps: dict[int, OpenStep] = {}  # by the pipeline's number
        self.connect(range(size), Groups(enter_thread=self.device.enter_thread))
        host = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
        self._seats = self.exchange("joining the job", gpus.Seat, gpus.Seat(host, self.device.identity()))
        if device.type == "cuda":
            gpus.prepare_nccl(rank, self.seats)
        self.pipeline_numbers = itertools.count()
        self._coordinator: Coordinator | None = None
        self._issued = self.device.mark()
        address = self._find_coordinator()
        joined()
        self.agent = Agent(address, self.state, self._observe)
        self._pid = os.getpid()
        progress.is_wanted = lambda: self.is_main
        atexit.register(self._close)

    def connect(self, workers: Sequence[int], groups: Groups) -> None:
        """Build the links among these workers, whose ranks follow their order. Each of them calls this."""
        self.workers = list(workers)
        self._all_raise = False  # the latest exchange has ended in an error on every rank
        self.rank, self.size = self.workers.index(self.state.worker), len(workers)
        self.state.rank = self.rank
        self.broken: BaseException | None = None  # it left messages under way, so the ranks cannot meet again
        self.transport = Transport(self.rank, self.size, self.device, self.state, groups)

    @property
    def main(self) -> int:
        """The rank that speaks to the user."""
        return 0 if self.relay is None else self.size - 1

    @property
    def is_main(self) -> bool:
        return self.rank == self.main

    @property
    def runs_alone(self) -> bool:
        """Whether this is a script's own code, which no other rank runs."""
        return self.relay is not None and not self.relay.in_request

    @property
    def seats(self) -> list[gpus.Seat]:
        return [self._seats[worker] for worker in self.workers]

    @property
    def hosts(self) -> list[str]:
        return [seat.host for seat in self.seats]

    def _find_coordinator(self) -> registry.Address | None:
        """The launcher's, or else one in a thread of rank 0."""
        self.name: str = os.environ.pop(registry.JOB_VARIABLE, "")  # a child process is no part of this job
        self.launched = bool(self.name)  # by swaprt's own launcher
        if self.launched:
            return registry.find(self.name)
        if self.rank == 0:
            timeout = float(os.environ.get("SWAPRT_TIMEOUT", DEFAULT_TIMEOUT)) if self.size > 1 else float("inf")
            self._coordinator = Coordinator(registry.fresh_name(sys.argv[0]), _abort, timeout)
        self.name = self.exchange("naming the job", str, self._coordinator.address.name if self._coordinator else "")[0]
        # Without the launcher the key has no safe way to other hosts, so ranks there send no heartbeats.
        return registry.running().get(self.name) if self.hosts[self.rank] == self.hosts[0] else None

    def _observe(self) -> tuple[int, bool]:
        """On a GPU it is the device that waits for other ranks, while the host goes on."""
        self.state.peak = self.device.peak_bytes()
        return self.device.used_bytes(), not self.device.reached(self._issued)

    def _close(self) -> None:
        if os.getpid() == self._pid:
            if not hasattr(sys, "last_value") and self.relay is None:
                with contextlib.suppress(SwaprtError, RuntimeError):  # only a rank that asks for gradients would care
                    self.settle()
            self.agent.close()
            if self._coordinator is not None:
                self._coordinator.close()
            self.transport.close(failed=self.broken is not None or hasattr(sys, "last_value"))

    def free_bytes(self) -> int:
        """What this rank may allocate, after the links that it may yet open."""
        unopened = spare_links(self.size) * self.device.link_bytes
        return max(0, self.device.free_bytes() // self.seats.count(self.seats[self.rank]) - unopened)

    @contextlib.contextmanager
    def call(
        self,
        name: str,
        kind: TypeForm[T],
        note: Callable[[], T],
        pipeline: int = -1,
        may_stop: bool = False,
        patient: bool = False,
    ) -> Iterator[list[T]]:
        """Begin what the script asked for. It yields all ranks' notes, once they are known to do the same.

        If it `may_stop`, this is where all ranks raise a Ctrl-C. If it is `patient`, steps may stay open.
        """
        if self.broken is not None:
            raise SwaprtError(
                f"This rank broke off in the middle of a transfer, and the job must restart: {self.broken!r}"
            )
        if not patient:
            self.settle()
        outer, self.state.activity, self.in_call = (self.state.activity, self.in_call), name, True
        try:
            with private.outside_inference_mode():
                yield _notes(self._meet(f"called {name}", note, pipeline, may_stop=may_stop), kind)
        except Exception as error:
            self.leave(name, error)
            raise
        finally:
            (self.state.activity, self.in_call), self._issued = outer, self.device.mark()
            self.state.progress += 1

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For the work of one rank, in which torch's functions must not wait for the others."""
        self.settle()
        outer, self.in_call = self.in_call, True
        try:
            yield
        finally:
            self.in_call = outer

    def settle(self) -> None:
        """Finish the open steps. One rank may ask for that alone, and the others join it at their next exchange."""
        if not self.open_steps or self.in_call or self.broken is not None or os.getpid() != self._pid:
            return
        if not any(step.pending for step in self.open_steps.values()):
            self.finish_steps()
        elif self.relay is not None and self.runs_alone:
            self.relay.settle()
        else:
            self._hear(Statement("needs its gradients", SETTLING, None, b"", 0))

    def finish_steps(self) -> None:
        """The same, where every rank is known to call this."""
        for _, step in sorted(self.open_steps.items()):
            step.finish()

    def leave(self, name: str, error: Exception) -> None:
        """Have the other ranks raise too, at their next exchange, unless they know already."""
        if not self._all_raise and not isinstance(error, LinkError) and self.broken is None:
            ours = isinstance(error, SwaprtError)  # those are raised on all ranks
            if self.relay is not None:
                self.relay.before_leaving()
            with contextlib.nullcontext() if ours else exiting_after(LEAVING_SECONDS + self.state.step_seconds, error):
                self._insist(Statement(f"left {name}", LEAVING, report(error), b"", 0))
            self._all_raise = True

    def forget_error(self) -> None:
        """The next one is another, which the ranks have yet to hear of."""
        self._all_raise = False

    @contextlib.contextmanager
    def call_alike(self, name: str, note: Callable[[], str], pipeline: int) -> Iterator[None]:
        """For a call whose arguments, which `note` spells out, must be the same on all ranks."""
        with self.call(name, bytes, lambda: note().encode(errors="replace"), pipeline) as notes:
            for rank, other in enumerate(notes):
                if other != notes[0]:
                    raise OutOfStepError(
                        f"Rank 0 gave {name} {notes[0].decode()[:200]}, and rank {rank} {other.decode()[:200]}. "
                        "They must all give the same."
                    )
            yield

    def wait_for_all(self, name: str) -> None:
        """Before a collective of the script's. A rank that makes a pipeline call instead raises, and may yet come."""
        if self.broken is None:
            with self.transport.unhurried():
                self._insist(Statement(f"waits in {name}", WAITING, None, b"", 0))

    @contextlib.contextmanager
    def leaving_together(self, name: str, may_be_late: Callable[[], bool] = bool) -> Iterator[None]:
        """Around code that makes pipeline calls. If it raises on one rank, between two of them, it does on all.

        If an error after the last of those `may_be_late`, the others hear of it only at their next exchange.
        """
        try:
            yield
        except Exception as error:
            self.leave(name, error)
            raise
        if may_be_late():
            return
        heard = self._insist(Statement(f"left {name}", LEAVING, None, b"", 0))
        self._all_raise = any(failures := [statement.failure for statement in heard])
        raise_together(None, failures)

    def _insist(self, own: Statement) -> list[Statement]:
        while True:
            heard = self._hear(own)
            if all(other.pipeline <= WAITING for other in heard):
                return heard

    def _hear(self, own: Statement) -> list[Statement]:
        heard: list[Statement] = []
        assert not self.runs_alone, f"Only the script's process {own.label}."
        self.check_transaction(own.label)
        self._all_raise = False
        own = own._replace(interrupt=self.interrupts.stage)
        for said, count in self.transport.exchange(tree.pack_quickly(own)):
            heard += [msgspec.convert(tree.unpack(said), Statement)] * count
        if len({other.interrupt == RAISED for other in heard}) > 1:
            if own.interrupt != RAISED:  # another rank has raised it in the script's code, and is in its handler now
                self.interrupts.fire()
            return self._hear(own)
        if SETTLING in [other.pipeline for other in heard]:
            self.finish_steps()
            return heard if own.pipeline == SETTLING else self._hear(own)
        return heard

    def together(self, doing: str, work: Callable[[], None]) -> None:
        """If `work` raises on any rank, all raise."""
        self._meet(f"was {doing}", work)

    def gather(self, doing: str, kind: TypeForm[T], work: Callable[[], T]) -> list[T]:
        """The same, with every rank's result."""
        return _notes(self._meet(f"was {doing}", work), kind)

    def from_main(self, doing: str, kind: TypeForm[T], work: Callable[[], T]) -> T:
        """The same, where only rank 0 has work."""
        return _notes(self._meet(f"was {doing}", work if self.rank == 0 else lambda: None)[:1], kind)[0]

    def exchange(self, doing: str, kind: TypeForm[T], note: T) -> list[T]:
        return self.gather(doing, kind, lambda: note)

    def exchange_numbers(
        self, doing: str, kind: TypeForm[T], note: T, numbers: Tensor | None
    ) -> tuple[list[T], list[Tensor]]:
        """With a vector of float64 from each rank, which on a GPU never visits the host."""
        if numbers is None:
            numbers = torch.empty(0, dtype=torch.float64, device=self.device.torch)
        if self.size == 1:
            return self.exchange(doing, kind, note), [numbers]
        in_header = self.transport.inline >= 0
        heard = self._meet(f"was {doing}", lambda: note, numbers=numbers.tolist() if in_header else len(numbers))
        if in_header:
            vectors = [torch.tensor(statement.numbers, dtype=torch.float64, device="cpu") for statement in heard]
        else:
            vectors = self.transport.gather(numbers, [cast(int, statement.numbers) for statement in heard])
        return _notes(heard, kind), vectors

    def _meet(
        self,
        label: str,
        work: Callable[[], object],
        pipeline: int = -1,
        numbers: Sequence[float] | int = 0,
        may_stop: bool = False,
    ) -> list[Statement]:
        note, error = b"", None
        try:
            note = tree.pack(work())
        except LinkError:
            raise
        except Exception as caught:
            error = caught
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # undoing the work may need that memory
        heard = self._hear(Statement(label, pipeline, report(error), note, numbers))
        if any(other.pipeline == LEAVING for other in heard):
            raise_together(error, [other.failure if other.pipeline == LEAVING else None for other in heard])
        first, self._all_raise = heard[0], True
        for rank, other in enumerate(heard):
            if other.label != first.label or other.pipeline != first.pipeline:
                theirs = other.label if other.label != first.label else "called that of another pipeline"
                raise OutOfStepError(
                    f"Rank 0 {first.label} while rank {rank} {theirs}. Every rank must make the same pipeline calls "
                    "in the same order, so do not put one under `if job.is_main`."
                )
        if may_stop and any(other.interrupt == ASKED for other in heard):
            self.interrupts.fire()
        raise_together(error, [statement.failure for statement in heard])
        self._all_raise = False
        return heard


def _notes(heard: list[Statement], kind: TypeForm[T]) -> list[T]:
    distinct = {statement.note for statement in heard}
    decoded = {note: msgspec.convert(tree.unpack(note), kind) for note in distinct}
    return [decoded[statement.note] for statement in heard]


def _abort(diagnosis: str) -> None:
    print(f"swaprt: {diagnosis}", file=sys.__stderr__, flush=True)
    os._exit(1)
