"""What belongs to the script's whole process, and may change a model's results: its environment and global hooks."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from swaprt.remote.watching import Change
from swaprt.state.contents import refill
from swaprt.support import private

_OWN = "CUDA_VISIBLE_DEVICES", "GLOO_", "NCCL_", "SWAPRT_", "OMP_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_"
_HOOKS = private.global_hook_tables()


def shared_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_OWN)}


class Surroundings:
    def __init__(self) -> None:
        self._environment: Mapping[str, str] = {}
        self._hooks: list[dict[int, Any]] = [{} for _ in _HOOKS]

    def changes(self) -> list[Change]:
        found = []
        if self._hooks != _HOOKS:
            self._hooks = list(map(dict, _HOOKS))
            found.append(Change(_set_hooks, None, [tuple(table.items()) for table in self._hooks]))
        if (environment := shared_variables()) != self._environment:
            changed = {name: environment.get(name) for name, _ in environment.items() ^ self._environment.items()}
            found += [Change(_set_variables, None, changed)] if self._environment else []
            self._environment = environment
        return found


def _set_hooks(_: None, tables: Sequence[Any]) -> None:
    for table, hooks in zip(_HOOKS, tables, strict=True):
        refill(table, dict(hooks))


def _set_variables(_: None, changed: Mapping[str, str | None]) -> None:
    for name, value in changed.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


current = Surroundings()
