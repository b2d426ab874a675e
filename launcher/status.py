"""`swaprt status` as text, once or as a live view."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import time
from typing import Any

from swaprt.control.client import Client
from swaprt.errors import ControlError
from swaprt.plan.plan import span
from swaprt.support.sizes import format_bytes, format_seconds
from swaprt.support.tables import printable, table

REFRESH_SECONDS = 0.5


def render(status: dict[str, Any], layers: bool) -> str:
    head = f"Job {status['job']}: step {status['step']}"
    if status.get("loss") is not None:
        head += f", loss {float(status['loss']):.4g}"
    if status["step_seconds"]:
        head += f", {format_seconds(status['step_seconds'])} a step, {status['samples_per_second']:.1f} samples/s"
    if status["tokens_per_second"]:
        head += f", {status['tokens_per_second']:,.0f} tokens/s"
    if status["steps_left"] is not None:
        head += f", {status['steps_left']} steps left"
    if status["seconds_left"] is not None:
        head += f" ({datetime.timedelta(seconds=round(status['seconds_left']))})"
    head += (
        f", {status['schedule']} with {status['microbatches']} microbatches" if status["placement"] else ", no plan yet"
    )
    if status["lost"]:
        head += f", without what started as rank {', '.join(map(str, status['lost']))}"
    rows = []
    for rank in status["ranks"]:
        runs = itertools.groupby(status["placement"], set(rank["layers"]).__contains__)
        spans = [span(list(names)) for own, names in runs if own]
        rows.append(
            [
                rank["rank"],
                ", ".join(spans[:3] + ["…"] * (len(spans) > 3)) or "(none)",
                f"{rank['busy']:.0%}",
                *(format_bytes(rank[f"{name}_bytes"]) for name in ("peak", "planned_peak", "budget", "swapped")),
                f"{rank['heartbeat_age_seconds']:.1f} s ago",
            ]
        )
    parts = [
        head,
        table(["rank", "layers", "busy", "peak", "planned", "budget", "swapped", "heartbeat"], rows, left=(0, 1)),
    ]
    if layers:
        rows = [
            [name, status["placement"][name], *(format_seconds(times[f"{p}_seconds"]) for p in ("forward", "backward"))]
            for name, times in status["layers"].items()
        ]
        parts += ["", table(["layer", "rank", "forward", "backward"], rows)]
    return "\n".join([*parts, *map(printable, status["events"][-3:])])


def watch(client: Client, as_json: bool, layers: bool) -> None:
    from rich.live import Live
    from rich.text import Text

    status = client.status()
    with Live(auto_refresh=False, redirect_stdout=False) as live, contextlib.suppress(KeyboardInterrupt, ControlError):
        while True:
            if as_json or not live.console.is_terminal:
                print(json.dumps(status) if as_json else render(status, layers), flush=True)
            else:
                live.update(Text(render(status, layers)), refresh=True)
            time.sleep(REFRESH_SECONDS)
            status = client.status()
