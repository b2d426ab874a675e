"""`swaprt.connect`: look at a running job and steer it from outside."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from swaprt.control import registry
from swaprt.control.channel import Channel
from swaprt.control.messages import GRACE, Move, Reassign, Trace, check
from swaprt.errors import UsageError
from swaprt.plan.revise import Change
from swaprt.support import arguments


class Client:
    def __init__(self, address: registry.Address) -> None:
        self.job = address.name
        self._channel = Channel(address)

    def status(self) -> dict[str, Any]:
        """The job's state, as `swaprt status --json` prints it."""
        return self._channel.ask("status", None, timeout=5)

    def reassign(
        self,
        placement: Mapping[str, int] | None = None,
        *,
        auto: bool = False,
        drain: int | None = None,
        dry_run: bool = False,
        timeout: float = 600.0,
    ) -> Move:
        """Move layers at the next step boundary, and wait until they have moved."""
        arguments.instance("placement", {} if placement is None else placement, Mapping)
        auto, dry_run = arguments.flag("auto", auto), arguments.flag("dry_run", dry_run)
        timeout = arguments.seconds("timeout", timeout)
        for name, rank in [*(placement or {}).items(), *[("drain", drain)] * (drain is not None)]:
            if type(rank) is not int or not 0 <= rank < 2**31:
                raise arguments.wrong("drain" if rank is drain else f"placement[{name!r}]", rank, "Give a rank.")
        if not placement and not auto and drain is None:
            raise UsageError("Nothing to reassign. Name layers and ranks, or ask for auto or drain.")
        if not all(isinstance(key, str) for key in placement or ()):
            raise UsageError("From outside the job, layers are named by text or globs, not by class.")
        request = Reassign(Change(dict(placement or {}), auto, drain), dry_run, timeout)
        return check(self._channel.ask("reassign", request, timeout + GRACE), Move)

    def trace(self, path: str | os.PathLike[str], steps: int = 2, *, timeout: float = 600.0) -> None:
        """Write the next `steps` steps of all ranks to `path`, for Perfetto."""
        check_trace(path, steps)
        timeout = arguments.seconds("timeout", timeout)
        write_trace(path, self._channel.ask("trace", Trace(steps, timeout), timeout + GRACE))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(job: str | None = None) -> Client:
    """Connect to the job with this name, or to the only one that runs on this host."""
    name: Any = getattr(job, "name", job)
    if job is not None and not (isinstance(name, str) and len(name) <= 100):
        raise arguments.wrong("job", job, "Give a job's name.")
    return Client(registry.find(name))


def check_trace(path: str | os.PathLike[str], steps: int) -> None:
    arguments.count("steps", steps, arguments.MOST_TRACED)
    if arguments.path("path", path).is_dir() or not os.access(Path(path).parent, os.W_OK):
        raise UsageError(f"Cannot write a trace to {path}. Name a file in a folder that exists and is writable.")


def write_trace(path: str | os.PathLike[str], events: Any) -> None:
    try:
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
    except OSError as error:
        raise UsageError(f"Cannot write the trace to {path}: {error.strerror}.") from None
