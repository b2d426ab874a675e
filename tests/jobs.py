"""Starts whole jobs in the background, for tests of the launcher and the control plane."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ranks import CPU, SWAPRT

TESTS = Path(__file__).parent


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def environment(folder):
    """Jobs of different tests do not see each other, and all that they leave behind lands in `folder`."""
    Path(folder, "tmp").mkdir(exist_ok=True)
    own = {"SWAPRT_RUNTIME_DIR": str(folder / "run"), "TMPDIR": str(folder / "tmp")}
    return (
        CPU | own | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "HF_DATASETS_CACHE": str(folder / "datasets")}
    )


def swaprt(folder, *args, **options):
    command = [*SWAPRT, *map(str, args)]
    return subprocess.run(command, env=environment(folder), capture_output=True, text=True, timeout=200, **options)


def messages(text):
    """Its lines, but for those that say what takes long, which depend on the machine's speed."""
    return [line for line in text.splitlines() if not line.endswith(" ...")]


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Running:
    def __init__(self, folder, *args, prefix=(), env=(), cwd=None, verb="launch"):
        self.log = folder / f"log-{time.monotonic_ns()}"
        with self.log.open("w") as log:
            command = [*prefix, *SWAPRT, verb, *map(str, args)]
            self.launcher = subprocess.Popen(
                command, env=environment(folder) | dict(env), stdout=log, stderr=log, cwd=cwd
            )
        self.family = []

    def output(self):
        return self.log.read_text()

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output().count(text) >= count or self.launcher.poll() is not None)
        assert self.output().count(text) >= count, self.output()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.family += psutil.Process(self.launcher.pid).children(recursive=True)

    def worker(self, rank):
        return next(
            p for p in psutil.Process(self.launcher.pid).children() if alive(p) and p.environ().get("RANK") == str(rank)
        )

    def end(self, seconds=10):
        """The launcher's status, once no process of the job is left."""
        wait_until(lambda: self.launcher.poll() is not None and not any(map(alive, self.family)), seconds)
        return self.launcher.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launcher.kill()
        self.launcher.wait()
        for process in filter(alive, self.family):
            os.kill(process.pid, 9)
        print(self.output(), file=sys.stderr)
