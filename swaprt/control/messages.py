"""The control protocol. A request is `{version, id, op, body}` and gets one reply with the same id.

Every body is checked against its dataclass before anything acts on it. A request that is sent again
under the same id gets the first answer and is not carried out twice.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgpack
import msgspec

from swaprt.errors import ControlError
from swaprt.plan.problem import Problem, Seconds
from swaprt.plan.revise import Change, Decision
from swaprt.plan.schedule import Policy
from swaprt.support.sizes import format_bytes, format_seconds
from swaprt.support.tables import printable

VERSION = 1
MAX_BYTES = 16 << 20
GRACE = 30.0  # for an order that the ranks took just before its time ran out
JOINING = "swaprt.init()"
TOO_LATE = "The job reached no step boundary in time. Nothing was changed."

T = TypeVar("T")


@dataclass
class Request:
    version: int
    id: str
    op: str
    body: Any = None


@dataclass
class Reply:
    version: int
    id: str
    body: Any = None
    error: str = ""  # the name of an error class, and then `body` is its message


def encode(message: object) -> bytes:
    return msgpack.packb(msgspec.to_builtins(message))


def check(body: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise ControlError(f"Malformed {kind.__name__} message: {error}.") from None


def decode(data: bytes, kind: type[T]) -> T:
    try:
        body = msgpack.unpackb(data)
    except (ValueError, RecursionError, msgpack.UnpackException):
        raise ControlError("Malformed message: it is not msgpack.") from None
    return check(body, kind)


# From workers


@dataclass
class Heartbeat:
    rank: int
    worker: int = 0  # the rank that it started with
    pid: int = 0
    activity: str = ""  # the pipeline call and action under way, or nothing in the user's own code
    place: str = ""  # the script's line, if there has been no progress for a while
    waiting: bool = False  # for another rank
    cut_off: bool = False  # a link has broken, and it waits to hear who is lost
    progress: int = 0  # grows with every action
    step: int = 0
    step_seconds: float = 0.0  # from the start of one step to the next
    loss: float | None = None
    batch_size: int = 0
    tokens: int = 0  # in a step
    updates: int = 0  # that a trainer has made, of so many in all if it knows, each in so many seconds
    total_updates: int = 0
    update_seconds: float = 0.0
    stopping: bool = False  # a trainer has had a signal, and will end after its next checkpoint
    busy: float = 0.0
    memory: int = 0
    peak: int = 0
    swapped: int = 0
    plan: int = 0  # the number of the plan that the samples were taken under
    samples: list[dict[str, Seconds]] = field(default_factory=list)
    world_size: int = 0  # only while it is joining


@dataclass
class PlanRequest:
    """For a first plan, or with `placement` for a change to the running one."""

    pipeline: int
    problem: Problem
    placement: dict[str, int] | None = None
    change: Change = field(default_factory=Change)
    policy: Policy = field(default_factory=lambda: Policy("1f1b"))  # of the running plan
    basis: int = 0  # that plan's number


@dataclass
class Adoption:
    """All ranks now run this plan."""

    pipeline: int
    problem: Problem
    decision: Decision
    names: list[str]  # of all modules and parameters
    aliases: dict[str, str]  # what the further names of tied weights stand for
    rebalance: bool


@dataclass
class Move:
    """What a reassignment did, or in a dry run what it would do."""

    moved: dict[str, tuple[int, int]]  # by layer: from which rank, to which
    bytes: int
    pause_seconds: float
    step_seconds_before: float  # both predicted
    step_seconds_after: float
    placement: dict[str, int]
    dry_run: bool = False

    def __str__(self) -> str:
        if not self.moved:
            return "Nothing to move."
        routes: dict[tuple[int, int], list[str]] = {}
        for layer, route in self.moved.items():
            routes.setdefault(route, []).append(printable(layer))
        verb, about = ("Would move", "about ") if self.dry_run else ("Moved", "")
        lines = [f"{verb} {', '.join(layers)} from rank {a} to rank {b}." for (a, b), layers in routes.items()]
        change = self.step_seconds_after / self.step_seconds_before - 1
        return "\n".join(lines) + (
            f"\n{format_bytes(self.bytes)} in a pause of {about}{format_seconds(self.pause_seconds)}. Predicted step: "
            f"{format_seconds(self.step_seconds_before)} -> {format_seconds(self.step_seconds_after)} ({change:+.0%})."
        )


@dataclass
class Outcome:
    """How an order ended."""

    order: int
    result: Any = None
    error: str = ""  # as in `Reply`


# To workers, in the reply to rank 0's heartbeat


@dataclass
class Order:
    """A trace if it has `trace_steps`, and otherwise a change of plan."""

    number: int
    pipeline: int
    change: Change | None = None  # from a client
    decision: Decision | None = None  # worked out already, if the plan is still number `basis`
    basis: int = 0
    reason: str = ""
    trace_steps: int = 0
    seconds_left: float = 0.0


# From clients


@dataclass
class Reassign:
    change: Change
    dry_run: bool = False
    timeout: float = 600.0  # the order is withdrawn if no rank has taken it by then


@dataclass
class Trace:
    steps: int = 2
    timeout: float = 600.0
