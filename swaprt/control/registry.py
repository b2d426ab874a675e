"""How clients find a job: one file for each, with its address and key, that only the owner can read.

The coordinator holds a lock on its file. A file that nobody locks was left by a killed job, and is removed.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import stat
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import zmq

from swaprt.control.messages import check
from swaprt.errors import ControlError, UsageError

FORMAT = 1
JOB_VARIABLE = "SWAPRT_JOB"
_NAME = re.compile(r"\w[\w.@+-]{0,99}", re.ASCII)


@dataclass
class Address:
    name: str
    endpoint: str
    key: str  # the CURVE secret key, in Z85. Both ends use it, so the public key admits nobody.
    format: int = FORMAT

    @property
    def keys(self) -> tuple[bytes, bytes]:
        """Public, then secret."""
        return zmq.curve_public(self.key.encode()), self.key.encode()


def new_key() -> str:
    return zmq.curve_keypair()[1].decode()


def folder() -> Path:
    path = Path(os.environ.get("SWAPRT_RUNTIME_DIR") or Path(tempfile.gettempdir(), f"swaprt-{os.getuid()}"))
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        info = path.stat()
    except OSError as error:
        raise ControlError(
            f"Cannot use {path}: {error.strerror}. Set SWAPRT_RUNTIME_DIR to a folder of yours."
        ) from None
    if info.st_uid != os.getuid() or info.st_mode & stat.S_IWOTH:
        raise ControlError(f"Other users can write to {path}. Set SWAPRT_RUNTIME_DIR to a private folder.")
    return path


def job_file(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot be a job's name. Use up to 100 letters, digits, and . _ - + @.")
    return folder() / f"{name}.job"


def fresh_name(script: str) -> str:
    stem = re.sub(r"[^\w.-]", "", Path(script).stem, flags=re.ASCII).lstrip(".-")[:40] or "job"
    return f"{stem}-{secrets.token_hex(3)}"


class Registration:
    def __init__(self, address: Address) -> None:
        self._path = job_file(address.name)
        running()
        descriptor, temporary = tempfile.mkstemp(dir=self._path.parent)  # mode 0600
        self._file: IO[str] = os.fdopen(descriptor, "w")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        json.dump(asdict(address), self._file)
        self._file.flush()
        try:
            os.link(temporary, self._path)  # appears whole and locked, or not at all
        except FileExistsError:
            self._file.close()
            raise UsageError(f"A job named {address.name} is already running. Choose another --name.") from None
        finally:
            os.unlink(temporary)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def running() -> dict[str, Address]:
    jobs = {}
    for path in sorted(folder().glob("*.job")):
        with contextlib.suppress(OSError, ValueError, ControlError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                jobs[path.stem] = check(json.load(file), Address)
            else:
                path.unlink()
    return jobs


def find(name: str | None) -> Address:
    jobs = running()
    if name is None and len(jobs) == 1:
        return next(iter(jobs.values()))
    if name in jobs:
        return jobs[name]
    if not jobs:
        raise ControlError(f"No swaprt job {f'named {name!r} ' if name else ''}is running on this host.")
    problem = f"No job is named {name!r}" if name else f"{len(jobs)} jobs are running"
    raise ControlError(f"{problem}. Choose with --job: {', '.join(jobs)}.")
