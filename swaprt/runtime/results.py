"""What a call returns: the weighted mean of the microbatches' losses, or their outputs joined."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swaprt import tree
from swaprt.device import Device
from swaprt.errors import UsageError
from swaprt.runtime import layouts
from swaprt.runtime.microbatches import flatten_batch
from swaprt.runtime.world import World


class Losses:
    def __init__(self, device: Device, shares: Sequence[float], scale: float, scaler: Any, training: bool) -> None:
        self._device, self._shares, self._scale, self._scaler, self._training = (
            device,
            shares,
            scale,
            scaler,
            training,
        )
        self._trained = False
        self._values: dict[Any, list[tuple[Tensor, float]]] = {}  # under None, a loss that came without a dict

    def finish(self, microbatch: int, result: Any) -> tuple[Tensor, Tensor] | None:
        share, named = self._shares[microbatch], type(result) is not Tensor and isinstance(result, Mapping)
        if named and "loss" not in result:
            raise UsageError(f'The loss function returned a dict without "loss". Its keys are {list(result)}.')
        for key, value in result.items() if named else [(None, result)]:
            if isinstance(value, int | float):
                value = torch.full((), value, device=self._device.torch, dtype=torch.float32)
            if not isinstance(value, Tensor) or value.numel() != 1:
                got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise UsageError(
                    f"The loss function returned {got}{'' if key is None else f' under {key!r}'}. It must return one "
                    'number, such as the mean loss of the microbatch, or a dict of numbers with a "loss".'
                )
            entries = self._values.setdefault(key, [])
            if share:  # a microbatch without labels has a loss of NaN, and counts for nothing
                entries.append((value.detach().reshape(()) if value.dim() else value.detach(), share))
        loss = result["loss"] if named else result
        if not (self._training and share and isinstance(loss, Tensor) and loss.requires_grad):
            return None
        self._trained = True
        if self._scaler is not None:
            loss = self._scaler.scale(loss.float() * (share * self._scale))
            return loss, torch.ones_like(loss)
        return loss, torch.full_like(loss, share * self._scale)

    def summary(self) -> tuple[Any, Tensor | None]:
        """Each key with its weight and precision, whether any loss had a gradient, and the weighted sums."""
        notes, sums = [], []
        for key, entries in self._values.items():
            notes.append((key, sum(share for _, share in entries), any(v.dtype is torch.float64 for v, _ in entries)))
            shares = self._device.upload(
                torch.tensor([share for _, share in entries], dtype=torch.float64, device="cpu")
            )
            values = torch.stack([self._device.upload(value) for value, _ in entries]).double() if entries else shares
            sums.append((values * shares).sum())
        return (notes, self._trained), torch.stack(sums) if sums else None

    def combine(self, notes: Sequence[Any], sums: Sequence[Tensor]) -> Any:
        """The result, from every rank's summary."""
        if self._training and any(self._shares) and not any(trained for _, trained in notes):
            raise UsageError(
                "The loss has no gradient in any microbatch, so this step would train nothing. Return it without "
                ".item() or .detach(), and check that some weight requires a gradient. For a loss alone, call "
                "pipe.evaluate(batch)."
            )
        parts: dict[Any, list[tuple[Tensor, float, bool]]] = {}
        for (note, _), vector in zip(notes, sums, strict=True):
            for position, (key, weight, wide) in enumerate(note):
                parts.setdefault(key, []).append((vector[position], weight, wide))
        means = {}
        for key, entries in parts.items():
            values, weights, wide = zip(*entries, strict=True)
            mean = sum(values[1:], values[0]) / (sum(weights) or 1.0)
            means[key] = mean if any(wide) else mean.float()
        return means.get(None, means)


class Outputs:
    def __init__(self, caches: set[str]) -> None:
        self._caches = caches
        self._results: dict[int, tuple[Any, list[Tensor]]] = {}

    def finish(self, microbatch: int, result: Any) -> None:
        leaves, structure = tree.flatten(result)
        leaves = [None if tree.class_name(type(leaf)) in self._caches else leaf for leaf in leaves]
        self._results[microbatch] = layouts.take_apart(tree.unflatten(leaves, structure), "The output")

    def summary(self) -> tuple[Any, None]:
        return list(self._results), None

    def deliver(self, world: World, held: Sequence[Sequence[int]], targets: Sequence[int]) -> list[Any]:
        """Send each microbatch's output from the rank that `held` it to `targets`, where they are returned in order."""
        routes = [(source, target) for source, own in enumerate(held) if own for target in targets if target != source]
        world.transport.warm(routes)
        for source, target in routes:
            for microbatch in held[source]:
                if world.rank == source:
                    world.transport.send(target, *self._results[microbatch])
                elif world.rank == target:
                    self._results[microbatch] = world.transport.take(source)
        world.transport.flush()
        return [layouts.put_together(*self._results[k]) for k in sorted(self._results)] if world.rank in targets else []


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """One output for the whole batch, from those of its microbatches."""
    if len(outputs) == 1:
        return outputs[0]
    flat = [flatten_batch(output) for output in outputs]
    structure = flat[0][1]
    if any(other != structure for _, other in flat):
        raise UsageError(
            "The microbatches' outputs differ in structure, so they cannot be joined. Run them one by one."
        )
    joined: dict[tuple[int, ...], Any] = {}  # an output may hold one tensor in several places
    leaves = []
    for path, parts in zip(
        tree.paths(structure, "output"), zip(*(leaves for leaves, _ in flat), strict=True), strict=True
    ):
        key = tuple(map(id, parts))
        if key not in joined:
            joined[key] = _join_leaf(path, parts, sizes)
        leaves.append(joined[key])
    return tree.unflatten(leaves, structure)


def _join_leaf(path: str, parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    first, pairs = parts[0], list(zip(parts, sizes, strict=True))
    if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
        return _join_leaf(path, [torch.from_numpy(part) for part in parts], sizes).numpy()
    if isinstance(first, np.ndarray) and first.ndim and all(len(part) == size for part, size in pairs):
        return np.concatenate(parts)
    if isinstance(first, Tensor):
        if first.dim() == 0 and first.is_floating_point():
            return sum(part * (size / sum(sizes)) for part, size in pairs)

        def joinable(axis: int) -> bool:
            return len({(*part.shape[:axis], None, *part.shape[axis + 1 :]) for part in parts}) == 1

        axes = [a for a in range(first.dim()) if joinable(a) and all(part.shape[a] == size for part, size in pairs)]
        if axes and axes[0] == 0:
            return torch.cat(list(parts))
        if all(torch.equal(first, part) for part in parts):
            return first
        if len(axes) == 1:
            return torch.cat(list(parts), axes[0])
        if (
            first.dim()
            and joinable(0)
            and len({divmod(len(part), size) for part, size in pairs}) == 1
            and len(first) % sizes[0] == 0
        ):
            return torch.cat(list(parts))  # samples and positions share the first axis
    elif type(first) in (list, tuple) and all(len(part) == size for part, size in pairs):
        return type(first)(itertools.chain.from_iterable(parts))
    elif len({tree.pack(tree.flatten(part)) for part in parts}) == 1:
        return first
    raise UsageError(
        f"{path} differs between microbatches and has no batch axis along which to join it. Return one value for each "
        "sample, of the same shape in all microbatches."
    )
