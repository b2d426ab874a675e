"""`Pipeline`'s options as flags, for scripts that build none themselves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import click

from swaprt.errors import UsageError
from swaprt.plan.problem import SCHEDULES
from swaprt.support.sizes import parse_bytes

FLAGS: dict[str, dict[str, Any]] = {
    "memory-budget": {"help": "What a rank may use, such as 22GiB. Default: 90% of what is free."},
    "swap-dir": {"help": "Where to swap what the host's memory cannot hold, or none never to swap."},
    "master-weights": {"is_flag": True, "help": "Keep float32 copies of weights that train in 16 bits."},
    "replicas": {"help": "Copies of the pipeline, or auto."},
    "schedule": {"type": click.Choice(list(SCHEDULES))},
    "placement": {"multiple": True, "metavar": "LAYER=RANK", "help": "Pin a layer, or a glob. It may be repeated."},
    "no-rebalance": {"is_flag": True, "help": "Never move layers unasked."},
    "recompute": {"type": click.Choice(["auto", "script"]), "help": "Who decides what is recomputed."},
    "padding": {"help": "The batch's mask, or none to keep all padding. Default: attention_mask, where that is exact."},
    "compile": {"is_flag": True, "help": "Compile each rank's layers."},
    "weights": {"help": "A file or folder with the first weights of a model on the meta device."},
    "redundancy": {"type": click.IntRange(0, 1), "help": "1 to outlive a worker."},
}


def parse_moves(moves: Iterable[str]) -> dict[str, int]:
    placement = {}
    for move in moves:
        layer, equals, rank = move.rpartition("=")
        if not equals or not rank.strip().removeprefix("-").isdecimal():
            raise UsageError(f"Cannot read {move!r}. Write LAYER=RANK, such as 'transformer.h.5=1'.")
        placement[layer.strip()] = int(rank)
    return placement


def take(given: dict[str, Any]) -> dict[str, Any]:
    """Removes these flags from a command's, and returns the options that they set."""
    flags = {name: given.pop(name) for name in (flag.replace("-", "_") for flag in FLAGS)}
    options = {name: value for name, value in flags.items() if value}
    if options.pop("no_rebalance", False):
        options["rebalance"] = False
    if "memory_budget" in options:
        options["memory_budget"] = parse_bytes(options["memory_budget"], "--memory-budget")
    if "placement" in options:
        options["placement"] = parse_moves(options["placement"])
    if (replicas := options.get("replicas", "auto")) != "auto":
        if not replicas.isdecimal() or not int(replicas):
            raise UsageError(f"--replicas is {replicas}. Give a number that divides --nproc, or auto.")
        options["replicas"] = int(replicas)
    return options | {
        name: off for name, off in (("swap_dir", False), ("padding", None)) if options.get(name) == "none"
    }
