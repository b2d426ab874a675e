"""What each worker process starts in. It labels the output, watches the launcher, and runs the script.

An uncaught exception goes to a file instead of the screen. The launcher prints the one that came
first, after everything else, so that it does not drown in the complaints of its peers.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, TextIO

from swaprt.errors import TooFewLayersError

PR_SET_PDEATHSIG = 1


class Labelled:
    """A text stream that starts each line with a label, and writes lines whole so that ranks do not mix."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream, self._label = stream, label
        self._pending, self._at_start = "", True
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            self._pending += text
            if end := max(self._pending.rfind("\n"), self._pending.rfind("\r")) + 1:
                self._emit(end)
        return len(text)

    def writelines(self, lines: Sequence[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._lock:
            self._emit(len(self._pending))

    def _emit(self, end: int) -> None:
        text, self._pending, parts = self._pending[:end], self._pending[end:], []
        for line in text.splitlines(keepends=True):
            parts.append(self._label + line if self._at_start and line != "\r" else line)
            self._at_start = line.endswith(("\n", "\r"))
        self._stream.write("".join(parts))
        self._stream.flush()

    def isatty(self) -> bool:
        return False  # a live display would trample on rank 0's

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _die_with(launcher: int, folder: str) -> None:
    """Workers outlive a launcher that was killed with SIGKILL, unless they look."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # a stopped worker must wake up to see it

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        shutil.rmtree(Path(folder).parent, ignore_errors=True)  # it has a folder for each generation
        os.killpg(0, signal.SIGKILL)  # each worker leads a process group, with its data loaders in it

    threading.Thread(target=watch, name="swaprt-watchdog", daemon=True).start()


def users_traceback(error: BaseException) -> str:
    if isinstance(error, TooFewLayersError):  # the fault is in the command, not at some line of the script
        return str(error)
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def run_script(script: str, module: bool, args: Sequence[str]) -> None:
    sys.argv = [script, *args]
    sys.path[0] = os.getcwd() if module else str(Path(script).resolve().parent)
    if module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


def _label_output(rank: str, serving: bool) -> None:
    """On a terminal, rank 0 keeps its progress bars. A worker that serves a script would only repeat what that says."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if serving:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115
        elif rank != "0" or not stream.isatty():
            setattr(sys, name, Labelled(stream, f"[rank {rank}] "))


def _say_if_nothing_was_split() -> None:
    if not getattr(sys.modules.get("swaprt.build"), "has_split", False):
        remedy = "To run a script for one process unchanged, use swaprt run in place of swaprt launch"
        print(f"swaprt: no model was split, so each process ran all of it. {remedy}.", file=sys.stderr, flush=True)


def main() -> None:
    launcher, folder, device, kind, script, *args = sys.argv[1:]
    rank, pid = os.environ["RANK"], os.getpid()
    _die_with(int(launcher), folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _label_output(rank, kind == "serving")

    def report(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if os.getpid() != pid:
            sys.__excepthook__(kind, error, frames)
        elif not isinstance(error, KeyboardInterrupt):
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            failure = {
                "time": time.time(),
                "secondhand": getattr(error, "secondhand", False),
                "text": users_traceback(error),
            }
            Path(folder, f"{rank}.part").write_text(json.dumps(failure))
            Path(folder, f"{rank}.part").rename(Path(folder, f"{rank}.json"))

    sys.excepthook = report
    try:
        if device == "cuda":  # or a model that is loaded before `swaprt.init()` would land on GPU 0 on every rank
            importlib.import_module("swaprt.devices.gpus").reserve(int(os.environ["LOCAL_RANK"]))
        try:
            run_script(script, kind != "script", args)
        except SystemExit as ending:
            if ending.code:
                raise
        if rank == "0":
            _say_if_nothing_was_split()
    except BaseException:
        sys.excepthook = report  # torch.distributed wraps it in one that prints
        raise


if __name__ == "__main__":
    main()
