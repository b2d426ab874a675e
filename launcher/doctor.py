"""`swaprt doctor`: launch `checkup` as any job, and show what it finds.

The job announces each check before it starts, so one that hangs or crashes is named too.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import click

from swaprt.support.tables import printable

MARKER = "swaprt-check "
STALL_SECONDS = 60


@dataclass
class Finding:
    check: str
    ok: bool | None  # None while it runs
    detail: str = ""


def _findings(nproc: int) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="swaprt-doctor-") as folder, tempfile.TemporaryFile("w+") as errors:
        flags = ["--nproc", str(nproc), "--share-gpus", "--timeout", str(STALL_SECONDS)]
        command = [sys.executable, "-m", "swaprt_launcher", "launch", *flags, "-m", "swaprt_launcher.checkup", folder]
        running = "start"
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace") as job:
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


def run(nproc: int | None, as_json: bool) -> bool:
    """Whether every check passed."""
    if nproc is None:
        import torch

        nproc = max(2, torch.cuda.device_count())
    findings = []
    for finding in _findings(nproc):
        findings.append(finding)
        if not as_json:
            click.echo(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.check:<14} {printable(finding.detail)}")
    healthy = all(finding.ok for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": healthy, "nproc": nproc, "checks": [asdict(finding) for finding in findings]}))
    return healthy
