"""Joins what the loss function returns for each microbatch, and seeds the backward passes.

The mean of a single number, which is the usual case, is added up where it is made. An entry with another rule travels.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler

from swaprt.devices.device import Device
from swaprt.errors import UsageError
from swaprt.runtime.results import Collector, LossEntry, Outputs, Roots, Summary
from swaprt.support import arguments

Rules = Mapping[Hashable, str]
RULES = "mean", "sum", "max", "min", "cat"


def check_rules(rules: object) -> None:
    if not isinstance(rules, Mapping):
        raise arguments.wrong("reduce", rules, 'Give a dict such as {"correct": "sum"}.')
    for key, rule in rules.items():
        allowed = RULES[:2] if key == "loss" else RULES
        if not isinstance(rule, str) or rule not in allowed:
            raise arguments.wrong(f"reduce[{key!r}]", rule, f"Choose from {', '.join(allowed)}.")


class Losses(Collector):
    def __init__(
        self,
        device: Device,
        shares: Sequence[float],
        rules: Rules,
        training: bool,
        scale: float = 1.0,
        scaler: GradScaler | None = None,
    ) -> None:
        self._device, self._shares, self._rules, self._scale = device, shares, rules, scale
        self._scaler, self._training, self._summed = scaler, training, rules.get("loss") == "sum"
        self.ruled = Outputs(set(), [1])
        self.reset()

    def reset(self) -> None:
        self._trained = False
        self._values: dict[Hashable, list[tuple[Tensor, float]]] = {}
        self.ruled.reset()

    def finish(self, microbatch: int, result: Any) -> Roots | None:
        share, named = self._shares[microbatch], type(result) is not Tensor and isinstance(result, Mapping)
        if named and "loss" not in result and self._training:
            raise UsageError(f'The loss function returned a dict without "loss". Its keys are {list(result)}.')
        weight, ruled = 1.0 if self._summed else share, {}
        for key, value in result.items() if named else [(None, result)]:
            if key in (None, "loss"):
                self._add(key, value, weight)
            elif key in self._rules:
                ruled[key] = value if self._rules[key] == "cat" else self._as_tensor(key, value)
            else:
                self._add(key, value, share)
        if ruled:
            self.ruled.finish(microbatch, ruled)
        loss = result.get("loss") if named else result
        if not (self._training and weight and isinstance(loss, Tensor) and loss.requires_grad):
            return None
        self._trained = True
        if self._scaler is not None:
            loss = self._scaler.scale(loss.float() * (weight * self._scale))
            return Roots([loss], [torch.ones_like(loss)])
        return Roots([loss], [torch.full_like(loss, weight * self._scale)])

    def _as_tensor(self, key: Hashable, value: object) -> Tensor:
        if isinstance(value, int | float):
            return torch.full(
                (), value, device=self._device.torch, dtype=None if isinstance(value, int) else torch.float32
            )
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return self._device.upload(torch.as_tensor(value, device="cpu"))
        if not isinstance(value, Tensor):
            raise _unfit(key, type(value).__name__)
        return value

    def _add(self, key: Hashable, given: object, weight: float) -> None:
        if (value := self._as_tensor(key, given)).numel() != 1:
            raise _unfit(key, f"a tensor of shape {tuple(value.shape)}")
        entries = self._values.setdefault(key, [])
        if weight:  # a microbatch without labels has a loss of NaN, and counts for nothing
            entries.append((value.detach().reshape(()) if value.dim() else value.detach(), weight))

    def summary(self) -> tuple[Summary, Tensor | None]:
        losses, sums = [], []
        for key, entries in self._values.items():
            wide = any(value.dtype is torch.float64 for value, _ in entries)
            whole = bool(entries) and not any(value.is_floating_point() for value, _ in entries)
            losses.append(LossEntry(key, sum(share for _, share in entries), wide, whole))
            shares = self._device.upload(
                torch.tensor([share for _, share in entries], dtype=torch.float64, device="cpu")
            )
            values = torch.stack([self._device.upload(value) for value, _ in entries]).double() if entries else shares
            sums.append((values * shares).sum())
        summary = Summary(losses, self._trained, self.ruled.summary()[0].outputs)
        return summary, torch.stack(sums) if sums else None

    def combine(self, summaries: Sequence[Summary], sums: Sequence[Tensor], ruled: Sequence[Any] = ()) -> Any:
        """The result, from every rank's summary and the entries that have travelled."""
        if self._training and any(self._shares) and not any(summary.trained for summary in summaries):
            raise UsageError(
                "The loss has no gradient in any microbatch, so this step would train nothing. Return it without "
                ".item() or .detach(), and check that some weight requires a gradient. For a loss alone, call "
                "pipe.evaluate(batch)."
            )
        parts: dict[Hashable, list[tuple[Tensor, float, bool]]] = {}
        for summary, vector in zip(summaries, sums, strict=True):
            for position, entry in enumerate(summary.losses):
                parts.setdefault(entry.key, []).append((vector[position], entry.weight, entry.wide))
        results: dict[Hashable, object] = {}
        for key, entries in parts.items():
            values, weights, wides = zip(*entries, strict=True)
            total = sum(values[1:], values[0])
            mean = total if self._summed and key in (None, "loss") else total / (sum(weights) or 1.0)
            results[key] = mean if any(wides) else mean.float()
        shares = [self._shares[number] for number in sorted(n for summary in summaries for n in summary.outputs)]
        for key in dict.fromkeys(itertools.chain.from_iterable(ruled)):
            pairs = [(own[key], share) for own, share in zip(ruled, shares, strict=True) if key in own]
            results[key] = (
                _concatenate(key, [v for v, _ in pairs])
                if self._rules[key] == "cat"
                else _fold(key, self._rules[key], pairs)
            )
        return results.get(None, results)


def warn_of_counts(summaries: Sequence[Summary], warned: set[Hashable]) -> None:
    for key in (entry.key for summary in summaries for entry in summary.losses if entry.whole):
        if key not in warned and key not in (None, "loss"):
            warned.add(key)
            warnings.warn(
                f"The entry {key!r} is an integer, and is averaged over the microbatches. If it is a count, pass "
                f'Pipeline reduce={{{key!r}: "sum"}}. With "mean" there, this warning goes too.',
                stacklevel=5,
            )


def _unfit(key: Hashable, got: str) -> UsageError:
    remedy = (
        "" if key in (None, "loss") else f' To get it for the whole batch, pass Pipeline reduce={{{key!r}: "cat"}}.'
    )
    return UsageError(
        f"The loss function returned {got}{'' if key is None else f' under {key!r}'}. It must return one number, such "
        f'as the mean loss of the microbatch, or a dict of numbers with a "loss".{remedy}'
    )


def _misfit(key: Hashable, shapes: Sequence[Sequence[int]]) -> UsageError:
    return UsageError(
        f"The entry {key!r} has the shapes {' and '.join(sorted({str(tuple(shape)) for shape in shapes})[:3])} in "
        "different microbatches, so they cannot be joined. Pad them alike, or flatten them."
    )


def _fold(key: Hashable, rule: str, pairs: Sequence[tuple[Tensor, float]]) -> Tensor:
    values = [value for value, _ in pairs]
    if len({value.shape for value in values}) > 1:
        raise _misfit(key, [value.shape for value in values])
    if rule in ("max", "min"):
        return functools.reduce(torch.maximum if rule == "max" else torch.minimum, values)
    dtype = torch.promote_types(values[0].dtype, torch.float32)
    if rule == "sum":
        return torch.stack(values).sum(0, dtype=dtype if values[0].is_floating_point() else None)
    total = sum(share for _, share in pairs)
    return sum((v.to(dtype) * (share / total) for v, share in pairs if share), torch.zeros_like(values[0], dtype=dtype))


def _concatenate(key: Hashable, values: Sequence[Any]) -> object:
    first = values[0]
    if isinstance(first, Tensor | np.ndarray):
        values = [value if value.ndim else value[None] for value in values]
        if len({value.shape[1:] for value in values}) > 1:
            raise _misfit(key, [value.shape for value in values])
        return torch.cat(values) if isinstance(first, Tensor) else np.concatenate(values)
    return list(itertools.chain.from_iterable(values)) if isinstance(first, list | tuple) else list(values)


def loss_of(result: Tensor | Mapping[str, Tensor]) -> float:
    return float(result if isinstance(result, Tensor) else result["loss"])
