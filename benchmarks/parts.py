"""Runs commands one after another, each with a time limit, and keeps a JSON file of how they went up to date."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

RESULT_VARIABLE = "SWAPRT_PART_RESULT"
GRACE = 5  # seconds in which a launcher may end its workers


class Part(NamedTuple):
    name: str
    command: list[str]
    limit: float  # seconds


def report(**figures):
    """From a part: these go into its row at once, and stay there even if it then hangs."""
    with open(os.environ[RESULT_VARIABLE], "a") as file:
        print(json.dumps(figures), file=file)


def _run(part, limit, environment):
    with tempfile.NamedTemporaryFile("r") as results, tempfile.TemporaryFile("w+", errors="replace") as log:
        started, environment = time.monotonic(), os.environ | environment | {RESULT_VARIABLE: results.name}
        process = subprocess.Popen(part.command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if process.wait(limit) else "ok"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(GRACE)
        row = {"name": part.name, "status": status, "seconds": round(time.monotonic() - started, 1)}
        for line in results:
            row |= json.loads(line)
        log.seek(0)
        return row if status == "ok" else row | {"output": log.read()[-6000:]}


def run_parts(parts, path, seconds, environment=(), complete=lambda row, rows: None):
    """Those that have not begun after `seconds` are left out. `complete` may add to a row, given the earlier ones."""
    deadline, rows, path = time.monotonic() + seconds, {}, Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for part in parts:
        left = deadline - time.monotonic()
        row = (
            _run(part, min(part.limit, left), dict(environment))
            if left > 0
            else {"name": part.name, "status": "no time"}
        )
        complete(row, rows)
        rows[part.name] = row
        path.with_suffix(".part").write_text(json.dumps({"rows": list(rows.values())}, indent=1))
        path.with_suffix(".part").replace(path)
        texts = {key: value for key, value in row.items() if isinstance(value, str) and "\n" in value}
        print(json.dumps({key: row[key] for key in row if key not in texts}), *texts.values(), sep="\n", flush=True)
    return list(rows.values())
