"""The longest batch that a transformers `Trainer` can meet."""

from __future__ import annotations

import copy
import heapq
import random
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

READ = 100_000  # rows: a larger dataset that is not an Arrow table is not read for this


def _lengths(dataset: Any) -> list[int]:
    """Of the rows' lists of tokens. A dataset that makes its rows as they are asked for has none to read."""
    if type(dataset) in (list, tuple):
        rows = dataset[:READ]
        return [sum(len(own) for own in row.values() if _is_tokens(own)) for row in rows if isinstance(row, Mapping)]
    if not hasattr(dataset, "with_format") or not isinstance(dataset, Sized):
        return []
    import pyarrow.compute as compute

    names = [name for name in dataset.column_names if name.endswith("_ids")]  # type: ignore[attr-defined]
    tables = dataset.select_columns(names).with_format("arrow").iter(10_000) if names else ()  # type: ignore[attr-defined]
    sums = (np.sum([compute.list_value_length(table[name]) for name in names], axis=0) for table in tables)
    return [int(length) for own in sums for length in own]


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) == 1


def longest_batch(trainer: Any, usual: object) -> object | None:
    """Its longest rows as one batch, if that is larger than the `usual` one and has the same form."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            lengths, dataset = _lengths(trainer.train_dataset), trainer.train_dataset
            rows = heapq.nlargest(trainer._train_batch_size, range(len(lengths)), lengths.__getitem__)
            made = trainer.data_collator([dataset[row] for row in rows]) if rows else None
    except Exception:  # the trainer prepares its rows in a way of its own
        return None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    if not isinstance(made, Mapping) or not isinstance(usual, Mapping):
        return None
    tensors = {key for key, value in usual.items() if isinstance(value, torch.Tensor) and value.dim()}
    if not tensors <= made.keys():
        return None
    longest: Any = copy.copy(usual)
    longest.update({key: made[key].to(usual[key].device) for key in tensors})
    return longest if sum(made[key].numel() - usual[key].numel() for key in tensors) > 0 else None
