"""A line on the terminal that says what a long call is doing, and disappears afterwards."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def showing(wanted: bool) -> Iterator[Callable[[str], None]]:
    """Yields the function that changes the text."""
    columns = SpinnerColumn(), TextColumn("swaprt: {task.description}"), TimeElapsedColumn()
    if not wanted or not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("starting")
        yield lambda doing: progress.update(task, description=doing, refresh=True)
