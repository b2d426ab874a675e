"""How one rank's exception becomes every rank's, so that all leave a call at the same point."""

from __future__ import annotations

import builtins
import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from swaprt import errors
from swaprt.errors import OverBudgetError, PeerError, RemoteValueError, SwaprtError
from swaprt.support import tracebacks

# From the host's allocator, from the libraries that allocate a workspace or a handle, and from CUDA or Triton.
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|CU[A-Z]+_STATUS_\w*ALLOC\w*_FAILED|CUDA[ \]].*out of memory")


class PeerOutOfMemoryError(PeerError, torch.OutOfMemoryError):
    """Another rank ran out of memory. A handler that tries a smaller batch must run on every rank."""


class WouldRunOutOfMemoryError(OverBudgetError, torch.OutOfMemoryError):
    """The planner foresaw it. The same handler applies."""


class Failure(NamedTuple):
    """An exception as plain data."""

    kind: str
    message: str
    ours: bool
    out_of_memory: bool
    builtin: str = ""  # the nearest of Python's own classes
    frames: str = ""  # of its traceback, without swaprt's


class RaisedElsewhere(PeerError):
    """Another rank's code, or a library's, has raised."""

    def __init__(self, rank: int, failure: Failure) -> None:
        super().__init__(f"Rank {rank} raised {failure.kind}: {failure.message}")
        self.rank, self.failure = rank, failure

    def as_raised(self) -> BaseException:
        """For a script that takes itself for the only process."""
        failure = self.failure
        try:
            error = type(failure.kind, (getattr(builtins, failure.builtin),), {"__module__": "builtins"})(
                failure.message
            )
        except TypeError:  # its class takes other arguments
            return self
        error.add_note(f"swaprt: it was raised on rank {self.rank}, in\n{failure.frames}".rstrip())
        return error


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it only where its own allocator on a GPU has failed."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


@contextlib.contextmanager
def over_budget_as_out_of_memory() -> Iterator[None]:
    try:
        yield
    except OverBudgetError as error:
        raise WouldRunOutOfMemoryError(f"{error} As it is, the job would run out of memory.") from None


def report(error: BaseException | None, remark: str = "") -> Failure | None:
    if error is None:
        return None
    builtin = next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins")
    ours, message = isinstance(error, SwaprtError), str(error)[:4000] + remark
    frames = "" if ours else tracebacks.frames_of(error)
    return Failure(type(error).__name__, message, ours, is_out_of_memory(error), builtin, frames)


def shared_error(own: BaseException | None, reports: Sequence[Failure | None]) -> BaseException:
    """What this rank is to raise, once any has failed."""
    if own is not None:
        return own
    rank, failure = next((rank, failure) for rank, failure in enumerate(reports) if failure is not None)
    error: SwaprtError
    if failure.out_of_memory:
        error = PeerOutOfMemoryError(f"Rank {rank} ran out of memory. {failure.message}")
    elif failure.ours:
        error = errors.by_name(failure.kind)(failure.message)
    else:
        error = RaisedElsewhere(rank, failure)
    error.secondhand = True
    return error


def raise_together(own: BaseException | None, reports: Sequence[Failure | None]) -> None:
    """If any rank failed, raise on this one too."""
    if own is not None or any(reports):
        raise shared_error(own, reports)


@contextlib.contextmanager
def exiting_after(seconds: float, error: Exception) -> Iterator[None]:
    """A rank that failed waits for its peers to finish what they are computing, but a stuck one must not hide why.

    It waits as long as it takes after the errors that the pipeline or a script recovers from.
    """

    def give_up() -> None:
        if not isinstance(error, RemoteValueError) and not is_out_of_memory(error):
            sys.excepthook(type(error), error, error.__traceback__)
            sys.stderr.flush()
            os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
