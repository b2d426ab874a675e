"""One generation of worker processes on this host, started and stopped by torch.distributed.elastic."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from swaprt.control.departures import Departure
from swaprt.control.registry import JOB_VARIABLE
from swaprt.devices import gpus
from swaprt_launcher.options import Options, cores

SETTLE_SECONDS = 3.0  # to wait for the real culprit, when only its peers have spoken
OUT_OF_MEMORY = (
    " If nobody killed it, the host may have run out of memory. Every rank loads its own copy of the model, unless "
    "it is loaded under swaprt.deferred(), or built on the meta device and Pipeline gets weights=."
)


@dataclass
class Failure:
    text: str
    status: int = 1
    time: float = 0.0
    secondhand: bool = False
    killed: bool = False
    final: bool = False  # the job is not to start again

    @property
    def brief(self) -> str:
        return self.text.removesuffix(OUT_OF_MEMORY)


@dataclass
class Seats:
    """This host's place among the ranks."""

    node: int
    first: int
    count: int
    world_size: int
    store_port: int
    ranks: Sequence[range]  # of all hosts

    def emptied_by(self, dead: Collection[int]) -> list[int]:
        """The hosts that have no other workers."""
        return [node for node, ranks in enumerate(self.ranks) if all(rank in dead for rank in ranks)]


class Workers:
    """Each runs the script."""

    def __init__(
        self, options: Options, seats: Seats, generation: int, folder: Path, environment: dict[str, str]
    ) -> None:
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        self._seats, self._folder = seats, folder / str(generation)
        self._folder.mkdir()
        self._first_seen: float | None = None
        self._context: Any = None
        self._processes: dict[int, Any] = {}
        shared = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores() // seats.count))),
            "CUDA_MODULE_LOADING": os.environ.get("CUDA_MODULE_LOADING", "EAGER"),
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # or each rank would order a set differently
            "WORLD_SIZE": seats.world_size,
            "ROLE_WORLD_SIZE": seats.world_size,
            "LOCAL_WORLD_SIZE": seats.count,
            "GROUP_RANK": seats.node,
            "GROUP_WORLD_SIZE": options.nnodes,
            "ROLE_NAME": "default",
            "MASTER_ADDR": options.master_addr,
            "MASTER_PORT": seats.store_port,
            "TORCHELASTIC_RUN_ID": options.name,
            "TORCHELASTIC_RESTART_COUNT": generation,
            "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            JOB_VARIABLE: options.name,
            **({gpus.SHARE_VARIABLE: 1} if options.share_gpus else {}),
            **environment,
        }
        self._start(options, {key: str(value) for key, value in shared.items()})

    def _start(self, options: Options, shared: dict[str, str]) -> None:
        script = "module" if options.module else "script", options.script, *options.args
        self._start_processes(options.name, script, dict.fromkeys(range(self._seats.count), shared))

    def _start_processes(self, name: str, script: Sequence[str], environments: Mapping[int, dict[str, str]]) -> None:
        seats, device = self._seats, "cuda" if torch.cuda.device_count() else "cpu"
        command = "-m", "swaprt_launcher.worker", str(os.getpid()), str(self._folder), device, *script
        own = {
            i: given | {"LOCAL_RANK": str(i), "RANK": str(seats.first + i), "ROLE_RANK": str(seats.first + i)}
            for i, given in environments.items()
        }
        handlers = {
            number: signal.getsignal(number)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
        }
        self._context = start_processes(
            name=name,
            entrypoint=sys.executable,
            args=dict.fromkeys(own, command),
            envs=own,
            logs_specs=DefaultLogsSpecs(log_dir=str(self._folder)),
        )
        for number, handler in handlers.items():  # elastic puts in its own, which raise
            signal.signal(number, handler)
        started = vars(self._context)["subprocess_handlers"]
        self._processes = {seats.first + i: handler.proc for i, handler in started.items()}

    def takes(self, number: int) -> bool:
        """Whether this signal is the script's alone to answer."""
        return False

    def has_split(self) -> bool:
        """Or else the launcher is to say so."""
        return True

    def finished(self) -> bool:
        return all(process.poll() is not None for process in self._processes.values())

    def kill(self, rank: int) -> None:
        """With all that it has started. It may be on another host."""
        if rank in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._processes[rank].pid, signal.SIGKILL)

    def failure(self, excused: Callable[[Departure], bool]) -> Failure | None:
        """The failure that caused the others, once it is known. The other workers may make up for a death."""
        failures = self._other_failures()
        for rank, process in self._processes.items():
            ended, failure = process.poll() is not None, self._failure_of(rank)
            if failure is None and ended:
                excused(Departure(rank, f"Rank {rank} has reached the end of its script.", died=False))
            elif failure is not None and not (failure.killed and excused(Departure(rank, failure.brief, died=True))):
                failures.append(failure)
        if not failures:
            self._first_seen = None
            return None
        self._first_seen = self._first_seen or time.monotonic()
        first = min(failures, key=lambda failure: (not failure.killed, failure.secondhand, failure.time))
        waited = time.monotonic() - self._first_seen
        return first if self.finished() or waited > (SETTLE_SECONDS if first.secondhand else 0.5) else None

    def _other_failures(self) -> list[Failure]:
        return []

    def first_report(self) -> Failure | None:
        """Of an exception, as opposed to an exit status."""
        reports = [report for rank in self._processes if (report := self._report_of(rank)) is not None]
        return min(reports, key=lambda failure: (failure.secondhand, failure.time), default=None)

    def _report_of(self, rank: int) -> Failure | None:
        with contextlib.suppress(FileNotFoundError):
            report = json.loads((self._folder / f"{rank}.json").read_text())
            text = report["text"].rstrip()
            return Failure(
                f"rank {rank} failed:\n{text}" if "\n" in text else text, 1, report["time"], report["secondhand"]
            )
        return None

    def _failure_of(self, rank: int) -> Failure | None:
        status = self._processes[rank].poll()
        if (report := self._report_of(rank)) is not None:
            return report
        if not status:
            return None
        if status > 0:
            return Failure(f"rank {rank} exited with status {status}.", status)
        hint = OUT_OF_MEMORY * (status == -signal.SIGKILL)
        return Failure(f"rank {rank} was killed by {signal.Signals(-status).name}.{hint}", 128 - status, killed=True)

    def send(self, number: int, whole_groups: bool = False) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if whole_groups:
                    os.killpg(process.pid, number)
                else:
                    process.send_signal(number)

    def stop(self, number: int, grace: float, busy: Callable[[], bool] = lambda: False) -> None:
        """Signal the workers, give them `grace` seconds or as long as they are `busy`, then kill all they started."""
        self.send(number)
        self.send(signal.SIGCONT)
        deadline = time.monotonic() + grace
        while not self.finished():
            if time.monotonic() > deadline:
                if not busy():
                    break
                deadline = time.monotonic() + max(grace, 1.0)
            time.sleep(0.02)
        self.send(signal.SIGKILL, whole_groups=True)
        if self._context is not None:
            self._context.close(signal.SIGKILL)
