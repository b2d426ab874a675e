"""Bytes, seconds and counts as people write them."""

from __future__ import annotations

import math
import re

from swaprt.support.arguments import wrong

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?(b|bytes)?", re.IGNORECASE)


def parse_bytes(size: object, what: str = "memory_budget") -> int:
    """Read 1024, "20GB" (decimal), "20 GiB" (binary) or "512m" (binary, as in Docker and Slurm)."""
    amount = 0.0
    if isinstance(size, int | float) and not isinstance(size, bool):
        amount = size
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary, unit = match.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        amount = float(number) * (1024 if binary or not unit else 1000) ** power
    if not 1 <= amount < 2**62:
        raise wrong(what, size, 'Give a positive number of bytes, or text such as "20GiB".')
    return int(amount)


def format_bytes(size: float, round_up: bool = False) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            scaled = size / 1024**power
            return f"{math.ceil(scaled * 10) / 10 if round_up else scaled:.1f} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 1 else f"{seconds * 1e3:.1f} ms"


def format_count(count: float) -> str:
    for power, unit in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if count >= 10**power:
            return f"{count / 10**power:.2f} {unit}"
    return f"{count:.0f}"
