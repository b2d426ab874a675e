"""`swaprt doctor`: start `checkup` and `patch_checks` as any jobs, and show what they find.

A job announces each check before it starts, so one that hangs or crashes is named too.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import click

from swaprt.support.patches import WITNESS_VARIABLE
from swaprt.support.tables import printable

MARKER = "swaprt-check "
STALL_SECONDS = 60


@dataclass
class Finding:
    check: str
    ok: bool | None  # None while it runs
    detail: str = ""


def _findings(verb: str, module: str, nproc: int, environment: dict[str, str]) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="swaprt-doctor-") as folder, tempfile.TemporaryFile("w+") as errors:
        flags = ["--nproc", str(nproc), "--share-gpus", "--timeout", str(STALL_SECONDS)]
        command = [sys.executable, "-m", "swaprt_launcher", verb, *flags, "-m", f"swaprt_launcher.{module}", folder]
        running, env = "start", os.environ | environment
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace", env=env
        ) as job:
            for line in job.stdout or ():
                if MARKER in line:
                    finding = Finding(**json.loads(line.partition(MARKER)[2]))
                    running = finding.check if finding.ok is None else "end"
                    if finding.ok is not None:
                        yield finding
                elif "NCCL" in line:  # what NCCL_DEBUG asked for
                    click.echo(line, err=True, nl=False)
        if job.returncode:
            errors.seek(0)
            complaints = errors.read().strip()
            click.echo(complaints, err=True)
            yield Finding(running, False, f"the job ended: {complaints.rpartition(chr(10))[2]}")


def _all_findings(nproc: int) -> Iterator[Finding]:
    healthy = True
    for finding in _findings("launch", "checkup", nproc, {}):
        healthy &= bool(finding.ok)
        yield finding
    for verb in ("launch", "run") if healthy else ():
        yield from _findings(verb, "patch_checks", 2, {WITNESS_VARIABLE: "1", "HF_HUB_OFFLINE": "1"})


def run(nproc: int | None, as_json: bool) -> bool:
    """Whether every check passed."""
    if nproc is None:
        import torch

        nproc = max(2, torch.cuda.device_count())
    findings = []
    for finding in _all_findings(nproc):
        findings.append(finding)
        if not as_json:
            click.echo(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.check:<14} {printable(finding.detail)}")
    healthy = all(finding.ok for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": healthy, "nproc": nproc, "checks": [asdict(finding) for finding in findings]}))
    return healthy
