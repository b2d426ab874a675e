"""The options of `swaprt launch`, checked before anything starts."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swaprt.control import registry
from swaprt.errors import UsageError

DEFAULT_PORT = 29500


@dataclass
class Options:
    script: str
    module: bool
    args: tuple[str, ...]
    nproc: str
    share_gpus: bool
    name: str
    timeout: float
    grace: float
    max_restarts: int
    min_nproc: int | None
    nnodes: int
    node_rank: int | None  # None: hosts are numbered as they join
    master_addr: str
    master_port: int
    join_timeout: float
    key_file: str | None
    pipeline: dict[str, Any] | None = None  # for `swaprt run`: the options of the pipelines that it builds

    @staticmethod
    def parse(nnodes: str, rdzv_endpoint: str | None, rdzv_id: str | None, **given: Any) -> Options:
        if given.get("pipeline") is None:
            check_script(given["script"], given["module"])
        else:
            command_of(given["script"], given["module"], given["args"])
        if given["nproc"] not in ("auto", "gpu", "cpu") and not (given["nproc"].isdecimal() and int(given["nproc"])):
            raise UsageError(f"--nproc is {given['nproc']}. Give a number of at least 1, or auto, gpu or cpu.")
        for flag in ("timeout", "join_timeout"):
            if not given[flag] > 0:
                raise UsageError(f"--{flag.replace('_', '-')} is {given[flag]}. Give a positive number of seconds.")
        low, _, high = nnodes.partition(":")
        if not low.isdecimal() or not int(low) or high not in ("", low):
            raise UsageError(f"--nnodes is {nnodes}. Give one number of at least 1: the number of hosts is fixed.")
        hosts = int(low)
        if rdzv_endpoint:
            host, _, port = rdzv_endpoint.partition(":")
            if port and not (port.isdecimal() and int(port) < 65536):
                raise UsageError(f"Cannot read --rdzv-endpoint {rdzv_endpoint}. Write HOST or HOST:PORT.")
            given |= {"master_addr": host, "master_port": int(port) if port else given["master_port"]}
        elif hosts > 1 and (given["master_addr"] is None or given["node_rank"] is None):
            raise UsageError("Several hosts need --master-addr and --node-rank, or --rdzv-endpoint.")
        if (given["node_rank"] or 0) >= hosts:
            raise UsageError(f"--node-rank is {given['node_rank']}, but --nnodes {hosts} allows 0 to {hosts - 1}.")
        if hosts == 1:
            given |= {"master_addr": "127.0.0.1", "master_port": given["master_port"] or 0, "node_rank": 0}
        else:
            given["master_port"] = given["master_port"] or DEFAULT_PORT
        given["name"] = given["name"] or rdzv_id or registry.fresh_name(given["script"])
        registry.job_file(given["name"])
        return Options(nnodes=hosts, **given)

    def processes(self, gpus: int) -> int:
        if self.nproc == "gpu" and not gpus:
            raise UsageError("--nproc gpu was given, but torch sees no GPU. Give a number to use CPU processes.")
        count = {"auto": gpus or 1, "gpu": gpus, "cpu": cores()}.get(self.nproc) or int(self.nproc)
        if 0 < gpus < count and not self.share_gpus:
            raise UsageError(
                f"--nproc {count} needs {count} GPUs, and this host has {gpus}. Use --nproc {gpus}, add "
                "--share-gpus, or set CUDA_VISIBLE_DEVICES= to run on CPUs."
            )
        if (self.min_nproc or 0) > count:
            raise UsageError(f"--min-nproc is {self.min_nproc}, which is more than --nproc {count}.")
        return count


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_script(script: str, module: bool) -> None:
    if not module and not Path(script).is_file():
        raise UsageError(f"There is no script {script!r}. Check the path, or use -m for a module.")
    if module:
        sys.path.append(os.getcwd())
        if not script.partition(".")[0] or importlib.util.find_spec(script.partition(".")[0]) is None:
            raise UsageError(f"There is no module {script!r}.")


def command_of(script: str, module: bool, args: Sequence[str]) -> list[str]:
    """For a script of Python's, a module, or any program."""
    is_a_program = not module and not script.endswith(".py") and (os.sep in script or not Path(script).is_file())
    if is_a_program and (
        program := shutil.which(script) or shutil.which(script, path=str(Path(sys.executable).parent))
    ):
        return [program, *args]
    if is_a_program and os.sep not in script:
        raise UsageError(f"There is no script or command {script!r}. Check the path, or use -m for a module.")
    check_script(script, module)
    return [sys.executable, *["-m"] * module, script, *args]
