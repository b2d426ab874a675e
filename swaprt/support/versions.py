"""The releases of other libraries that swaprt can work with."""

from __future__ import annotations

import re
import sys

from swaprt.errors import VersionError

# The first that is accepted and the last that is tested. tests/oldest.txt has the former too.
RANGES = {
    "torch": ("2.11", "2.16"),
    "accelerate": ("1.4", "1.16"),
    "diffusers": ("0.36", "0.44"),
    "lightning": ("2.5", "2.6"),
    "pytorch_lightning": ("2.5", "2.6"),
    "transformers": ("4.57", "5.27"),
    "trl": ("0.24", "1.21"),
}


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))


def _installed(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", ""))


def is_before(library: str, release: str) -> bool:
    """Whether the library has been imported, and is older than `release`."""
    return bool(version := _installed(library)) and _numbers(version) < _numbers(release)


def unusable(library: str, why: str) -> VersionError:
    remedy = "Install an earlier release of it."
    if library in RANGES:
        first, last = RANGES[library]
        remedy = f"swaprt works with {library} {first} to {last}: pip install '{library}>={first},<={last}.99'"
    return VersionError(f"{library} {_installed(library)} cannot be used: {why}. {remedy}")


def require(library: str) -> None:
    """Of one that has been imported. A release after the last tested one passes, if every patch fits it."""
    if is_before(library, RANGES[library][0]):
        raise unusable(library, "it is too old")
