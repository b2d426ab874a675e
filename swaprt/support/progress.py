"""Says what swaprt is doing, once that has taken long enough for a user to wonder."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

PATIENCE, LOOKS = 2.0, 0.25  # seconds before it says anything, and between its looks at what is being done

is_wanted: Callable[[], bool] = bool  # by the process that speaks to the user
_stack: list[str] = []


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    """For rare work, since it starts a thread. Work inside other work shares its clock."""
    done = threading.Event()
    teller = threading.Thread(target=_tell, args=[done], daemon=True) if not _stack and is_wanted() else None
    _stack.append(what)
    try:
        if teller is not None:
            teller.start()
        yield
    finally:
        done.set()
        _stack.pop()
        if teller is not None:
            teller.join()


def _tell(done: threading.Event) -> None:
    said, wait = set[str](), PATIENCE
    while not done.wait(wait):
        for what in set(_stack[1:][-1:] if said else _stack[-1:]) - said:
            print(f"swaprt: {what} ...\n", end="", file=sys.stderr, flush=True)
            said.add(what)
        wait = LOOKS
