"""`swaprt plan`: run a script up to its first Pipeline, and plan that for devices described by flags.

A child that is a script of the same Python is run in this way too, and leaves its plan in a file for its parent.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json as json_module
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from swaprt.errors import OverBudgetError, UsageError
from swaprt.plan.plan import Plan
from swaprt.plan.problem import Link, Rates
from swaprt.plan.swapping import Swapping
from swaprt.support import patches
from swaprt.support.signatures import Function
from swaprt.support.sizes import parse_bytes
from swaprt_launcher.options import check_script, command_of
from swaprt_launcher.worker import run_script

NEAR_LATENCY, FAR_LATENCY, OPERATOR_SECONDS = 2e-5, 5e-5, 1e-5


class _Planned(BaseException):
    """Carries the plan's text out of the script."""


class _Trains(BaseException):
    """Stops a script that would train on weights that are made up."""


def _parse_flops(text: str) -> float:
    number = text.strip().upper().removesuffix("FLOP/S").removesuffix("FLOPS").strip()
    power = "KMGTP".find(number[-1:] or " ") + 1
    with contextlib.suppress(ValueError):
        if 0 < (rate := float(number[:-1] if power else number) * 1000**power) < math.inf:
            return rate
    raise UsageError(f"--flops is {text!r}. Give a positive number, such as 3e14 or 300T.")


def _parse_rate(text: str, flag: str) -> float:
    return parse_bytes(text.removesuffix("/s"), flag)


def _as_python(command: Sequence[str]) -> tuple[str, bool, Sequence[str]]:
    """The script or module that it runs, whether it is a module, and its arguments."""
    program, *args = command
    if Path(program).name.startswith("python") and args:
        module = args[0] == "-m"
        check_script(script := args[module], module)
        return script, module, args[1 + module :]
    with open(program, "rb") as file:
        if b"python" not in file.read(512):
            raise UsageError(f"{program} is not written in Python. Give swaprt plan the command that it starts.")
    return program, False, args


def _names_swaprt(script: str, module: bool) -> bool:
    """If not, it is planned as `swaprt run` would run it."""
    spec = importlib.util.find_spec(script) if module else None
    text = Path(spec.origin if spec and spec.origin else script).read_bytes()
    return re.search(rb"(import|from) swaprt|, swaprt", text) is not None and b"swaprt.start(" not in text


def _as_json(plan: Plan) -> dict[str, object]:
    fields = {key: value for key, value in asdict(plan).items() if key not in ("policy", "number", "measured")}
    for rank in fields["ranks"]:
        swapping, recompute = rank.pop("swapping"), rank.pop("recompute")
        rank["relief"] = (swapping or asdict(Swapping())) | {"recompute": recompute} if swapping or recompute else None
    return fields


def _following(flags: Mapping[str, object], answer: Path) -> Callable[[Sequence[str]], list[str] | None]:
    """Patches the wait for a child, and returns what turns its command into one that plans."""

    def wait(original: Function, *args: object, **options: object) -> object:
        status = original(*args, **options)
        if answer.exists():
            text = answer.read_text()
            answer.unlink()
            raise _Planned(text) if text.lstrip().startswith(("Plan:", "{")) else OverBudgetError(text)
        return status

    def planning(command: Sequence[str]) -> list[str] | None:
        program = Path(shutil.which(command[0]) or command[0])
        if program.parent != Path(sys.executable).parent or (
            command[1:2] != ["-m"] and "".join(command[1:2])[:1] == "-"
        ):
            return None
        with contextlib.suppress(UsageError, OSError):
            script = _as_python([str(program), *command[1:]])
            return [sys.executable, "-m", __spec__.name, json_module.dumps([flags, str(answer), *script])]
        return None

    patches.method("the end of a child process", subprocess.Popen, wait, "wait")
    return planning


def run(script: str, module: bool, args: Sequence[str], **flags: Any) -> None:
    def leave() -> None:
        """Collecting the model would take seconds, and Triton reports it as a leak if objects are only frozen."""
        if shown:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    shown = False
    atexit.register(leave)  # before the script's, so that it runs after them
    try:
        text = _plan(*_as_python(command_of(script, module, args)), flags, **flags)
    except OverBudgetError:
        if not flags["json"]:
            print("Plan: It does not fit.", flush=True)
        raise
    if text is None:
        raise UsageError(
            f"{script} ended without building a swaprt.Pipeline or training a model, so there is nothing to plan."
        )
    print(text, flush=True)
    shown = True


def _run_as_a_child(flags: dict[str, Any], answer: str, script: str, module: bool, args: Sequence[str]) -> None:
    descriptor = os.open(Path(answer).parent, os.O_RDONLY)  # by which it gets past the guard on files
    try:
        text = _plan(script, module, args, flags, **flags)
    except OverBudgetError as error:
        text = str(error)
    if text is not None:
        os.write(os.open(Path(answer).name, os.O_WRONLY | os.O_CREAT, dir_fd=descriptor), text.encode())


def _plan(
    script: str,
    module: bool,
    args: Sequence[str],
    flags: Mapping[str, object],
    nproc: int,
    nnodes: int,
    memory: str,
    flops: str,
    memory_bandwidth: str,
    bandwidth: str,
    network_bandwidth: str,
    host_memory: str | None,
    swap_bandwidth: str,
    host_bandwidth: str,
    disk_bandwidth: str,
    json: bool,
    pipeline: Mapping[str, object] | None = None,
) -> str | None:
    size, capacity = nproc * nnodes, parse_bytes(memory, "--memory")
    rates = Rates(_parse_flops(flops), _parse_rate(memory_bandwidth, "--memory-bandwidth"), OPERATOR_SECONDS, True)
    near = Link(NEAR_LATENCY, _parse_rate(bandwidth, "--bandwidth"))
    far = Link(FAR_LATENCY, _parse_rate(network_bandwidth, "--network-bandwidth")) if nnodes > 1 else near
    host = None if host_memory is None else parse_bytes(host_memory, "--host-memory")
    tiers = {"--swap-bandwidth": swap_bandwidth, "--host-bandwidth": host_bandwidth, "--disk-bandwidth": disk_bandwidth}
    copying = [_parse_rate(text, flag) for flag, text in tiers.items()]

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so the plan is the same on any host, and disturbs no job
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from swaprt import build, job
    from swaprt.comm.world import World, spare_links, usual_links
    from swaprt.devices import pretending
    from swaprt.devices.device import HEADROOM, LINK_BYTES
    from swaprt.driver.hardware import Hardware
    from swaprt.integrations import running
    from swaprt.loading import loaders
    from swaprt.remote import crew
    from swaprt_launcher import sparing

    def show(plan: Plan) -> NoReturn:
        raise _Planned(json_module.dumps(_as_json(plan)) if json else plan.explain())

    hosts = [str(rank // nproc) for rank in range(size)]
    links = min((usual_links(size) + spare_links(size)) * LINK_BYTES, capacity // 4)  # so that toy sizes plan too
    budget = int((capacity - links) * (1 - HEADROOM))
    build.preview = build.Preview(Hardware(rates, rates, [1.0] * size, near, far), budget, hosts, show, host, *copying)
    loaders.without_files = True
    job.pretend(size, world := World(0, 1, torch.device("cpu")))

    def refuse_training(*_: object) -> None:
        if not world.in_call and not crew.thread.in_request:
            raise _Trains

    register_optimizer_step_pre_hook(refuse_training)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr if json else sys.stdout),
            pretending.a_gpu(capacity),
            sparing.what_exists(lambda: loaders.has_made_up) as files,
        ):
            files.as_guarded = _following(flags, Path(files.scratch, "plan"))
            if pipeline or not _names_swaprt(script, module):
                running.install(dict(pipeline or {}), lambda: crew.Crew(world, []))
            run_script(script, module, args)
    except _Planned as planned:
        return str(planned.args[0])
    except _Trains:
        raise UsageError(
            f"{script} steps an optimizer before it has built its swaprt.Pipeline or called a model of several layers, "
            "so there is nothing to plan, and it was stopped."
        ) from None
    return None


if __name__ == "__main__":
    _run_as_a_child(*json_module.loads(sys.argv[1]))
