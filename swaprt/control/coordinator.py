"""Owns the plan. It hears from workers, answers clients, and gives orders that rank 0 picks up.

All state is touched on the server's thread only. Planning runs on a second thread, on values that are
not changed afterwards, so that `status` answers meanwhile.
"""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from swaprt import errors
from swaprt.control import messages, registry
from swaprt.control.health import Health
from swaprt.control.messages import Adoption, Heartbeat, Move, Order, Outcome, PlanRequest, Reassign, check
from swaprt.control.server import Server
from swaprt.errors import ControlError
from swaprt.plan.groups import expand, without_aliases
from swaprt.plan.mesh import Mesh
from swaprt.plan.plan import Plan, RankPlan
from swaprt.plan.problem import Problem
from swaprt.plan.rebalance import Monitor, Verdict, judge, second_opinion
from swaprt.plan.revise import Change, Decision, bytes_to_move, decision, layers_to_open, revise
from swaprt.plan.search import make_plan
from swaprt.support import arguments

DEFAULT_TIMEOUT = 1800.0
RETIME_SHARE = 0.25  # between repricings that move nothing, wait this share of the time since layers last moved


@dataclass
class Pending:
    order: Order
    deadline: float
    answer: Future[Any]
    taken: bool = False
    postponed: bool = False  # the ranks are at it, and ready for the next


class Coordinator:
    def __init__(
        self,
        name: str,
        on_stall: Callable[[str], None],
        timeout: float = DEFAULT_TIMEOUT,
        host: str = "127.0.0.1",
        key: str | None = None,
    ) -> None:
        self._on_stall = on_stall
        self.on_silence: Callable[[int, str], bool] = lambda worker, why: False  # whether the job can do without it
        self._lost: dict[int, str] = {}  # by worker
        self._health = Health(timeout)
        self._pipelines: dict[int, tuple[Adoption, Monitor]] = {}
        self._orders: deque[Pending] = deque()
        self._numbers = itertools.count(1)
        self._events: deque[str] = deque(maxlen=20)
        self._planner = ThreadPoolExecutor(1, "swaprt-planner")
        self._judging, self._judged, self._placed = False, 0.0, 0.0
        key = key or registry.new_key()
        self._server = Server(key, host, self._handle, self._tick)
        self.address = registry.Address(name, self._server.endpoint, key)
        try:
            self._registration = registry.Registration(self.address)
        except Exception:
            self._server.close()
            raise
        self._server.start()

    def close(self) -> None:
        self._registration.close()
        self._planner.shutdown(wait=False, cancel_futures=True)
        self._server.close()

    def forget_workers(self) -> None:
        """The workers have been ended, and new ones may follow."""

        def forget() -> None:
            self._health.pulses.clear()
            self._lost.clear()
            for pipeline in list(self._pipelines):
                self._close_pipeline(pipeline)

        self._server.call_soon(forget)

    def lose(self, worker: int, why: str) -> None:
        """The others go on without it."""
        self._server.call_soon(lambda: self._lose(worker, why))

    def _lose(self, worker: int, why: str) -> None:
        if worker not in self._lost:
            self._note(why)
            self._lost[worker] = why
            self._health.pulses.pop(worker, None)
            while self._orders:  # they name ranks by their old numbers
                self._orders.pop().answer.set_exception(ControlError(f"The request was dropped, since {why}"))

    def _note(self, event: str) -> None:
        self._events.append(f"step {self._step()}: {event}")

    def _handle(self, op: str, body: object) -> Any:
        handlers: dict[str, tuple[Any, Callable[[Any], object]]] = {
            "heartbeat": (Heartbeat, self._heartbeat),
            "plan": (PlanRequest, self._plan),
            "adopted": (Adoption, self._adopted),
            "outcome": (Outcome, self._outcome),
            "postponed": (int, self._postponed),
            "event": (str, self._note),
            "closed": (int, self._close_pipeline),
            "goodbye": (int, lambda worker: bool(self._health.pulses.pop(worker, None))),
            "script ended": (Any, lambda _: self.forget_workers()),
            "status": (Any, lambda _: self._status()),
            "reassign": (Reassign, self._reassign),
            "trace": (messages.Trace, self._trace),
        }
        if op not in handlers:
            raise ControlError(f"There is no request {op[:40]!r}. There are: {', '.join(handlers)}.")
        kind, handler = handlers[op]
        return handler(check(body, kind))

    def _tick(self) -> None:
        now = time.monotonic()
        for pending in [p for p in self._orders if now > p.deadline + messages.GRACE * p.taken]:
            self._orders.remove(pending)
            pending.answer.set_exception(
                ControlError("The job did not answer in time." if pending.taken else messages.TOO_LATE)
            )
        for worker, why in self._health.silent(now).items():
            if self.on_silence(worker, why):
                self._lose(worker, why)
        if notice := self._health.notice(now):
            print(f"swaprt: {notice}", file=sys.stderr, flush=True)
        if diagnosis := self._health.diagnose(now):
            self._health.pulses.clear()
            self._on_stall(diagnosis)

    # Workers

    def _heartbeat(self, beat: Heartbeat) -> Order | None:
        if beat.worker in self._lost:
            return None
        self._health.hear(beat, time.monotonic())
        for adoption, monitor in self._pipelines.values():
            if adoption.decision.plan.number == beat.plan and beat.samples:
                self._pipelines[adoption.pipeline] = self._pipelines.pop(adoption.pipeline)  # the one that trains
                for sample in beat.samples if beat.rank < len(adoption.problem.ranks) else ():
                    monitor.add(beat.rank, sample)
                self._consider(adoption, monitor)
                break
        first = next((pending for pending in self._orders if not pending.postponed), None)
        if beat.rank != 0 or first is None:
            return None
        first.taken = True  # from now on rank 0 says how it ends, also if its time runs out
        return replace(first.order, seconds_left=first.deadline - time.monotonic())

    def _plan(self, request: PlanRequest) -> Future[Decision]:
        problem = request.problem
        if request.placement is None:
            return self._planner.submit(lambda: self._numbered(decision(problem, make_plan(problem))))
        # A request can overtake the news of the plan that it starts from, which may even have fewer ranks.
        monitor = self._pipelines.get(request.pipeline, (None, None))[1]
        if monitor is not None and monitor.plan.number == request.basis and problem.measured:
            problem = problem.timed(monitor.times())
        return self._planner.submit(
            lambda: self._numbered(revise(problem, request.placement or {}, request.policy, request.change))
        )

    def _numbered(self, made: Decision) -> Decision:
        made.plan.number = next(self._numbers)
        return made

    def _adopted(self, adoption: Adoption) -> None:
        plan = adoption.decision.plan
        monitor = self._pipelines.pop(adoption.pipeline, (None, None))[1]
        if (
            monitor is not None
            and monitor.plan.placement == plan.placement
            and len(monitor.plan.ranks) == len(plan.ranks)
        ):
            monitor.retime(adoption.problem, plan)
        else:
            monitor, self._placed = Monitor(adoption.problem, plan), time.monotonic()
        self._pipelines[adoption.pipeline] = adoption, monitor

    def _postponed(self, number: int) -> None:
        for pending in self._orders:
            pending.postponed |= pending.order.number == number

    def _outcome(self, outcome: Outcome) -> None:
        pending = next((pending for pending in self._orders if pending.order.number == outcome.order), None)
        if pending is None:
            return
        self._orders.remove(pending)
        if outcome.error:
            pending.answer.set_exception(errors.by_name(outcome.error)(str(outcome.result)))
            return
        if pending.order.reason and outcome.result:
            self._note(f"rebalanced, because {pending.order.reason}")
        pending.answer.set_result(outcome.result)

    def _close_pipeline(self, pipeline: int) -> None:
        self._pipelines.pop(pipeline, None)
        for pending in [p for p in self._orders if p.order.pipeline == pipeline]:
            self._orders.remove(pending)
            pending.answer.set_exception(ControlError("The pipeline was closed before its next step."))

    # Orders

    def _order(self, adoption: Adoption, timeout: float, answer: Future[Any], **fields: Any) -> Future[Any]:
        order = Order(next(self._numbers), adoption.pipeline, basis=adoption.decision.plan.number, **fields)
        self._orders.append(Pending(order, time.monotonic() + timeout, answer))
        return answer

    def _then(self, work: Callable[[], object], done: Callable[[Future[Any]], None]) -> None:
        self._planner.submit(work).add_done_callback(lambda future: self._server.call_soon(lambda: done(future)))

    def _consider(self, adoption: Adoption, monitor: Monitor) -> None:
        if self._judging or self._orders:
            return
        problem, plan = adoption.problem, adoption.decision.plan
        if adoption.decision.provisional and adoption.rebalance and (samples := monitor.first_samples()):
            adoption.decision.provisional = False
            self._judge(adoption, lambda: second_opinion(problem, plan, samples))
            return
        now = time.monotonic()
        slow = monitor.slow_rank(now)
        changed, rested = (
            slow or monitor.changed_layers(),
            now > self._judged + max(5.0, RETIME_SHARE * (now - self._placed)),
        )
        may_move = changed and adoption.rebalance
        if not (may_move and now > self._judged + 1) and not (rested and (changed or monitor.drifted())):
            return
        times = monitor.times(by_rank=slow)
        self._judge(adoption, lambda: judge(problem, plan, times, may_move))

    def _judge(self, adoption: Adoption, work: Callable[[], Verdict]) -> None:
        def done(future: Future[Verdict]) -> None:
            self._judging, self._judged = False, time.monotonic()
            verdict = future.result()
            # A rank that swaps stays as it is unless layers move, since other times may mean other swapping.
            wanted = verdict.reason or not adoption.decision.plan.swaps
            if wanted and verdict.decision.plan.fits and adoption.pipeline in self._pipelines:
                self._order(adoption, 60, Future(), decision=self._numbered(verdict.decision), reason=verdict.reason)

        self._judging = True
        self._then(work, done)

    # Clients

    def _current(self) -> tuple[Adoption, Monitor]:
        if not self._pipelines:
            raise ControlError(f"Job {self.address.name} has no pipeline yet. Try again when it has printed its plan.")
        return next(reversed(self._pipelines.values()))

    def _trace(self, request: messages.Trace) -> Future[Any]:
        arguments.count("steps", request.steps, arguments.MOST_TRACED)
        return self._order(self._current()[0], request.timeout, Future(), trace_steps=request.steps)

    def _reassign(self, request: Reassign) -> Future[Any]:
        adoption, monitor = self._current()
        problem, plan = adoption.problem, adoption.decision.plan
        problem = problem if plan.swaps else problem.timed(monitor.times())
        pins = expand(request.change.pins, adoption.names, len(problem.ranks))
        change = replace(request.change, pins=without_aliases(pins, adoption.aliases))
        if opening := layers_to_open(change.pins, problem.units()):
            if request.dry_run:
                layer = min(opening.intersection(plan.placement))
                raise ControlError(
                    f"The parts of {layer} have no costs until it is opened, so a dry run cannot predict this."
                )
            return self._order(adoption, request.timeout, Future(), change=change)
        if request.dry_run:
            return self._planner.submit(_predict, problem, plan, change)
        answer: Future[Any] = Future()

        def done(future: Future[Decision]) -> None:
            if (error := future.exception()) is not None:
                answer.set_exception(error)
            else:
                self._order(adoption, request.timeout, answer, change=change, decision=self._numbered(future.result()))

        self._then(lambda: revise(problem, plan.placement, plan.policy, change), done)
        return answer

    def _step(self) -> int:
        return max((pulse.beat.step for pulse in self._health.pulses.values()), default=0)

    def _status(self) -> dict[str, Any]:
        now, pulses = time.monotonic(), {pulse.beat.rank: pulse for pulse in self._health.pulses.values()}
        status: dict[str, Any] = {"job": self.address.name, "step": self._step(), "placement": {}, "layers": {}}
        mesh, planned = Mesh(1), dict[int, RankPlan]()
        if self._pipelines:
            adoption, monitor = self._current()
            plan, times = adoption.decision.plan, monitor.times()
            mesh = Mesh(len(plan.ranks), plan.replicas)
            planned = {rank: own for own in plan.ranks for rank in mesh.at([own.rank])}
            status |= {
                "placement": plan.placement,
                "plan": plan.number,
                "schedule": plan.schedule,
                "microbatches": plan.microbatches,
                "predicted_step_seconds": plan.seconds,
                "layers": {
                    unit: {"forward_seconds": f / times.speeds[rank], "backward_seconds": b / times.speeds[rank]}
                    for unit, rank in plan.placement.items()
                    for f, b, _ in [times.units[unit]]
                },
            }
        lead = pulses[0].beat if 0 in pulses else Heartbeat(0)
        status["step_seconds"] = lead.step_seconds
        status["loss"] = (
            lead.loss if lead.loss is None or math.isfinite(lead.loss) else str(lead.loss)
        )  # JSON has no NaN
        status["samples_per_second"] = lead.batch_size / lead.step_seconds if lead.step_seconds else 0.0
        status["tokens_per_second"] = lead.tokens / lead.step_seconds if lead.step_seconds else 0.0
        counting = next((pulse.beat for pulse in pulses.values() if pulse.beat.total_updates), lead)
        left = max(0, counting.total_updates - counting.updates) if counting.total_updates else None
        status |= {
            "steps_left": left,
            "seconds_left": left * counting.update_seconds if left and counting.update_seconds else None,
        }
        status["stopping"] = any(pulse.beat.stopping for pulse in pulses.values())
        status["ranks"] = [
            {
                "rank": rank,
                "started_as": pulse.beat.worker,
                "pid": pulse.beat.pid,
                "layers": [unit for unit, home in status["placement"].items() if rank in mesh.at([home])],
                "busy": pulse.beat.busy,
                "memory_bytes": pulse.beat.memory,
                "peak_bytes": pulse.beat.peak,
                "planned_peak_bytes": planned[rank].peak_bytes if rank in planned else 0,
                "budget_bytes": planned[rank].budget if rank in planned else 0,
                "swapped_bytes": pulse.beat.swapped,
                "heartbeat_age_seconds": now - pulse.heard,
                "activity": pulse.beat.activity,
            }
            for rank, pulse in sorted(pulses.items())
        ]
        return status | {"events": list(self._events), "lost": sorted(self._lost)}


def _predict(problem: Problem, plan: Plan, change: Change) -> Move:
    made = revise(problem, plan.placement, plan.policy, change)
    old, new = plan.placement, made.plan.placement
    size = bytes_to_move(problem, old, new)
    moved = {unit: (old[unit], rank) for unit, rank in new.items() if old[unit] != rank}
    return Move(moved, size, problem.far.seconds(size), made.seconds_before, made.plan.seconds, new, dry_run=True)
