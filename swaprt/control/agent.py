"""A worker's side of the control plane. A thread does the talking, so a training step never waits."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from swaprt.control.channel import Channel
from swaprt.control.health import NOTICE_SECONDS
from swaprt.control.messages import TOO_LATE, Heartbeat, Order, Outcome, PlanRequest, check
from swaprt.control.registry import Address
from swaprt.errors import ControlError
from swaprt.plan.problem import Seconds
from swaprt.plan.rebalance import FIRST
from swaprt.plan.revise import Decision
from swaprt.support import tracebacks

HEARTBEAT_SECONDS = 0.4


def _main_threads_line() -> str:
    collecting = gc.isenabled()
    gc.disable()  # early releases of Python 3.11 deadlock if a collection starts in the next line
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if collecting:
        gc.enable()
    return tracebacks.users_line(frame) if frame else ""


class Agent:
    def __init__(self, address: Address | None, state: Heartbeat, observe: Callable[[], tuple[int, bool]]) -> None:
        """The worker keeps `state` up to date, and the agent sends copies of it.

        `observe` gives the memory in use, and whether the device is still behind on the last call.
        """
        self.address, self.state, self._observe = address, state, observe
        state.pid = os.getpid()
        self._samples: deque[tuple[int, dict[str, Seconds]]] = deque(maxlen=16)
        self._sampled = 0, 0  # a plan's number, and its samples so far
        self._outbox: deque[tuple[str, Any]] = deque()
        self._lock = threading.Lock()
        self._advanced = -1, 0.0  # its progress, and when that was first seen
        self._order: Order | None = None
        self._taken: Order | None = None
        self._order_deadline, self._last_order = 0.0, 0
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, args=[address], name="swaprt-agent", daemon=True)
        if address is not None:
            self._thread.start()

    def plan(self, request: PlanRequest) -> Decision:
        """The one request that the caller waits for."""
        assert self.address is not None, "only rank 0 asks, and the coordinator is on its host"
        with contextlib.closing(Channel(self.address)) as channel:
            return check(channel.ask("plan", request, timeout=600), Decision)

    def tell(self, op: str, body: object) -> None:
        self._outbox.append((op, body))
        self._wake.set()

    def add_sample(self, plan: int, sample: dict[str, Seconds]) -> None:
        """A plan's first samples go at once, since they may show that it is wrong."""
        self._samples.append((plan, sample))
        self._sampled = plan, 1 + self._sampled[1] * (self._sampled[0] == plan)
        if self._sampled[1] <= 2 * FIRST:
            self._wake.set()

    def take_order(self, pipeline: int) -> Order | None:
        """It must then be put back, or else answered or refused, at once or after being postponed."""
        self._taken = None
        if self._order is not None:
            with self._lock:
                if self._order is not None and self._order.pipeline == pipeline:
                    self._taken, self._order = self._order, None
        return self._taken

    def put_order_back(self) -> None:
        """The call that took it was refused, so the next one will."""
        with self._lock:
            self._order, self._taken = self._order or self._taken, None

    def answer(self, order: Order, result: object, error: str = "") -> None:
        self._taken = None
        if self.state.rank == 0:
            self.tell("outcome", Outcome(order.number, result, error))

    def refuse(self, order: Order, error: Exception) -> None:
        self.answer(order, str(error), type(error).__name__)

    def postpone(self, order: Order) -> None:
        """Its answer will take some steps, and later orders need not wait for that."""
        self._taken = None
        if self.state.rank == 0:
            self.tell("postponed", order.number)

    def close(self) -> None:
        if self._thread.is_alive():
            self._closing = True
            self.tell("goodbye", self.state.worker)
            self._thread.join(timeout=2)

    def _run(self, address: Address) -> None:
        with contextlib.closing(Channel(address)) as channel:
            while True:
                closing = self._closing
                with contextlib.suppress(ControlError):  # training goes on without a coordinator
                    while self._outbox:
                        op, body = self._outbox.popleft()
                        self._deliver(channel, op, body)
                        if op == "goodbye":
                            return
                    if not closing:
                        self._beat(channel)
                if closing and not self._outbox:
                    return
                self._wake.wait(HEARTBEAT_SECONDS)
                self._wake.clear()

    def _deliver(self, channel: Channel, op: str, body: object) -> None:
        try:
            channel.ask(op, body, timeout=10)
        except ControlError as error:
            if not isinstance(body, Outcome):
                raise
            complaint = f"The job could not send its answer. {error} Ask for less, or call pipe.trace in the script."
            channel.ask(op, Outcome(body.order, complaint, ControlError.__name__), timeout=10)

    def _beat(self, channel: Channel) -> None:
        taken = [self._samples.popleft() for _ in range(len(self._samples))]
        plan = taken[-1][0] if taken else 0
        samples = [sample for number, sample in taken if number == plan]
        memory, behind = self._observe()
        beat = replace(self.state, memory=memory, waiting=self.state.waiting or behind, plan=plan, samples=samples)
        if beat.progress != self._advanced[0]:
            self._advanced = beat.progress, time.monotonic()
        elif time.monotonic() - self._advanced[1] > NOTICE_SECONDS / 2:
            beat.place = _main_threads_line()
        body = channel.ask("heartbeat", beat, timeout=10)
        with self._lock:
            if body is not None and (order := check(body, Order)).number != self._last_order:
                self._order, self._last_order = order, order.number
                self._order_deadline = time.monotonic() + order.seconds_left
            elif self._order is not None and (body is None or time.monotonic() > self._order_deadline):
                self.tell("outcome", Outcome(self._order.number, TOO_LATE, "ControlError"))
                self._order = None
