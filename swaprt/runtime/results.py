"""What a call returns: the weighted mean of the microbatches' losses, or their outputs joined."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from swaprt import tree
from swaprt.comm import layouts
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.device import Device
from swaprt.errors import UsageError
from swaprt.runtime.joining import is_ambiguous


class LossEntry(NamedTuple):
    key: Any  # None for a loss that came without a dict
    weight: float
    wide: bool  # it is in float64


class Summary(NamedTuple):
    """What one rank's last stages have collected."""

    losses: Sequence[LossEntry] = ()
    trained: bool = False  # some loss had a gradient
    outputs: Sequence[int] = ()  # the microbatches whose outputs it has
    ambiguous: bool = False  # their batch axes cannot be told from their shapes


class Roots(NamedTuple):
    """Where a microbatch's backward pass starts."""

    tensors: list[Tensor]
    gradients: list[Tensor]  # none yet, if that pass is a call of its own


class Delivery(NamedTuple):
    """A microbatch's output."""

    outline: Outline
    needy: Sequence[int]  # the tensors that need gradients
    tensors: list[Tensor]

    def value(self) -> Any:
        return layouts.put_together(self.outline, self.tensors)


class Collector:
    """Gets each microbatch's result on the last stage. This one drops them, and starts backward from zeros."""

    def reset(self) -> None:
        """The call starts again."""

    def finish(self, microbatch: int, result: object) -> Roots | None:
        """None if no backward pass is to follow."""
        roots = [tensor for tensor in tree.tensors(result) if tensor.requires_grad and torch.is_grad_enabled()]
        return Roots(roots, list(map(torch.zeros_like, roots)))

    def summary(self) -> tuple[Summary, Tensor | None]:
        """With the weighted sum of each of its losses."""
        return Summary(), None


class Losses(Collector):
    def __init__(
        self, device: Device, shares: Sequence[float], scale: float, scaler: GradScaler | None, training: bool
    ) -> None:
        self._device, self._shares, self._scale = device, shares, scale
        self._scaler, self._training = scaler, training
        self.reset()

    def reset(self) -> None:
        self._trained = False
        self._values: dict[Hashable, list[tuple[Tensor, float]]] = {}

    def finish(self, microbatch: int, result: Any) -> Roots | None:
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
            return Roots([loss], [torch.ones_like(loss)])
        return Roots([loss], [torch.full_like(loss, share * self._scale)])

    def summary(self) -> tuple[Summary, Tensor | None]:
        losses, sums = [], []
        for key, entries in self._values.items():
            wide = any(value.dtype is torch.float64 for value, _ in entries)
            losses.append(LossEntry(key, sum(share for _, share in entries), wide))
            shares = self._device.upload(
                torch.tensor([share for _, share in entries], dtype=torch.float64, device="cpu")
            )
            values = torch.stack([self._device.upload(value) for value, _ in entries]).double() if entries else shares
            sums.append((values * shares).sum())
        return Summary(losses, self._trained), torch.stack(sums) if sums else None

    def combine(self, summaries: Sequence[Summary], sums: Sequence[Tensor]) -> Any:
        """The result, from every rank's summary."""
        if self._training and any(self._shares) and not any(summary.trained for summary in summaries):
            raise UsageError(
                "The loss has no gradient in any microbatch, so this step would train nothing. Return it without "
                ".item() or .detach(), and check that some weight requires a gradient. For a loss alone, call "
                "pipe.evaluate(batch)."
            )
        parts: dict[Hashable, list[tuple[Tensor, float, bool]]] = {}
        for summary, vector in zip(summaries, sums, strict=True):
            for position, (key, weight, wide) in enumerate(summary.losses):
                parts.setdefault(key, []).append((vector[position], weight, wide))
        means = {}
        for key, entries in parts.items():
            values, weights, wides = zip(*entries, strict=True)
            mean = sum(values[1:], values[0]) / (sum(weights) or 1.0)
            means[key] = mean if any(wides) else mean.float()
        return means.get(None, means)


class Outputs(Collector):
    def __init__(self, caches: set[str], sizes: Sequence[int]) -> None:
        self._caches, self._sizes, self._ambiguous = caches, sizes, False
        self._results: dict[int, Delivery] = {}

    def reset(self) -> None:
        self._results.clear()

    def finish(self, microbatch: int, result: object) -> Roots:
        self._ambiguous |= is_ambiguous(result, self._sizes)
        leaves, structure = tree.flatten(result)
        leaves = [None if tree.class_name(type(leaf)) in self._caches else leaf for leaf in leaves]
        distinct = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
        needy = [index for index, tensor in enumerate(distinct) if tensor.requires_grad and torch.is_grad_enabled()]
        outline, tensors = layouts.take_apart(tree.unflatten(leaves, structure), "The output")
        self._results[microbatch] = Delivery(outline, needy, [tensor.detach() for tensor in tensors])
        return Roots([distinct[index] for index in needy], [])

    def summary(self) -> tuple[Summary, None]:
        return Summary(outputs=list(self._results), ambiguous=self._ambiguous), None

    def deliver(self, world: World, summaries: Sequence[Summary], targets: Sequence[int]) -> list[Delivery]:
        """Send each microbatch's output from the rank that has it to `targets`, where they are returned in order."""
        sources = [rank for rank, summary in enumerate(summaries) if summary.outputs]
        routes = [(source, target) for source in sources for target in targets if target != source]
        world.transport.warm(routes)
        for source, target in routes:
            for microbatch in summaries[source].outputs:
                label = f"the output of microbatch {microbatch}"
                if world.rank == source:
                    own = self._results[microbatch]
                    world.transport.send(target, label, own[:2], own.tensors)
                elif world.rank == target:
                    (outline, needy), tensors = world.transport.take(source, label)
                    self._results[microbatch] = Delivery(Outline(*outline), needy, tensors)
        world.transport.flush()
        results, self._results = self._results, {}
        return [results[microbatch] for microbatch in sorted(results)] if world.rank in targets else []
