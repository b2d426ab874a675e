"""Tells from heartbeats which rank, if any, holds a job up.

A rank that waits for another times out just as the culprit does, so transfers cannot tell. Heartbeats
can: the culprit is silent, or is the one that makes no progress while it waits for nobody.
"""

from __future__ import annotations

from dataclasses import dataclass

from swaprt.control.messages import JOINING, Heartbeat

AFTER_A_BREAK = 5.0  # seconds of silence that suffice once another rank has seen a link break
NOTICE_SECONDS = 60.0  # without progress, after which the job says where its ranks are


@dataclass
class Pulse:
    beat: Heartbeat
    heard: float
    advanced: float  # when its progress counter last moved

    def doing(self) -> str:
        return f"in {self.beat.activity}" if self.beat.activity else "in the script's own code"


class Health:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.pulses: dict[int, Pulse] = {}  # by worker
        self._noticed: float | None = None  # the latest progress before a standstill that has been told of

    def hear(self, beat: Heartbeat, now: float) -> None:
        last = self.pulses.get(beat.worker)
        still = last is not None and last.beat.progress == beat.progress
        self.pulses[beat.worker] = Pulse(beat, now, last.advanced if last and still else now)

    def silent(self, now: float) -> dict[int, str]:
        """By worker: what can be said of those that have stopped answering."""
        broken = any(pulse.beat.cut_off and now - pulse.heard < 1 for pulse in self.pulses.values())
        return {
            worker: f"rank {worker} has sent no heartbeat for {now - pulse.heard:.0f} s. It was last {pulse.doing()}. "
            "It is stopped, or its host cannot be reached."
            for worker, pulse in sorted(self.pulses.items())
            if now - pulse.heard > (min(self.timeout, AFTER_A_BREAK) if broken else self.timeout)
        }

    def notice(self, now: float) -> str:
        """Where each rank is, once for each standstill in which one of them waits or is in a call."""
        latest = max((pulse.advanced for pulse in self.pulses.values()), default=now)
        involved = any(pulse.beat.waiting or pulse.beat.activity for pulse in self.pulses.values())
        if now - latest < NOTICE_SECONDS or latest == self._noticed or not involved:
            return ""
        self._noticed = latest
        places = (
            f"\n  rank {worker} {'waits' if pulse.beat.waiting else 'is'} {pulse.doing()}"
            + f", at {pulse.beat.place}" * bool(pulse.beat.place)
            for worker, pulse in sorted(self.pulses.items())
        )
        return (
            f"no progress for {now - latest:.0f} s. The job goes on, until --timeout if a rank waits.{''.join(places)}"
        )

    def diagnose(self, now: float) -> str:
        """Why the job cannot go on, or nothing."""
        for why in self.silent(now).values():
            return why
        # While any rank advances, or none waits, the job is slow at worst.
        waiting = [rank for rank, pulse in sorted(self.pulses.items()) if pulse.beat.waiting]
        if not waiting or any(pulse.heard - pulse.advanced <= self.timeout for pulse in self.pulses.values()):
            return ""
        stuck = [f"rank {r} is stuck {p.doing()}" for r, p in sorted(self.pulses.items()) if not p.beat.waiting]
        expected = min(max(pulse.beat.world_size for pulse in self.pulses.values()), len(self.pulses) + 8)
        stuck += [f"rank {rank} has not reached {JOINING}" for rank in range(expected) if rank not in self.pulses]
        cause = " and ".join(stuck) or "all ranks wait for each other, so a link may be down"
        return (
            f"{cause}: no progress for {self.timeout:g} s, while rank {waiting[0]} waits "
            f"{self.pulses[waiting[0]].doing()}. Every rank must make the same pipeline calls. If the work just takes "
            "this long, raise --timeout."
        )
