"""Finds the best way to drop a batch's padding that changes neither the loss nor the gradients.

One check serves all batches of the same traits. It runs the real model twice, with chance taken out of it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swaprt.comm.failures import is_out_of_memory
from swaprt.driver.cuts import is_halved
from swaprt.driver.driver import Driver
from swaprt.driver.trial import without_trace
from swaprt.errors import LinkError, UsageError
from swaprt.model.side_state import numbers_in
from swaprt.runtime.executor import Call
from swaprt.runtime.losses import Losses
from swaprt.runtime.microbatches import Microbatch, weigh
from swaprt.runtime.padding import TRIMS, UNTRIMMED, Padding, Trim
from swaprt.support import tree
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights import clipping
from swaprt.weights.store import Weights

FULL, TF32, HALF = 2e-5, 1e-3, 1e-2  # how far rounding may move a result, by the precision of the products
ROOM = 1.25  # gradients are compared too, unless the padded microbatch is larger than planned for by more than this

_NORMS = "the list of gradients"
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout}
_ATTENTIONS: dict[Function, int] = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}  # dropout_p
_DRAWS = {
    torch.rand,
    torch.rand_like,
    torch.randn,
    torch.randn_like,
    Tensor.uniform_,
    Tensor.normal_,
    Tensor.bernoulli_,
}


class NoChance(TorchFunctionMode):
    """What is drawn depends on shapes, so it would hide whether the padding matters."""

    def __torch_function__(self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and kwargs.get("p") != 0 and kwargs.get("training") is not False:
            return args[0].clone()
        if (place := _ATTENTIONS.get(func)) is not None and len(args) > place:
            args = *args[:place], 0.0, *args[place + 1 :]
        elif place is not None:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = func(*args, **kwargs)
        return result.fill_(0.75) if func in _DRAWS and not result.requires_grad else result


def rounding_of(call: Call, weights: Weights) -> float:
    return HALF if is_halved(call, weights) else TF32 if weights.world.device.torch.type == "cuda" else FULL


class Trimming:
    """Every rank calls each method."""

    def __init__(self, driver: Driver, weights: Weights, padding: Padding) -> None:
        self._driver, self._weights, self._padding = driver, weights, padding
        self._known: dict[Hashable, Trim] = {}

    def way(self, call: Call, batch: object, may_regroup: bool = True) -> Trim:
        """`call` has the batch's microbatches with their padding."""
        padding, parts = self._padding, call.microbatches
        trims = [trim for trim in TRIMS if (may_regroup and call.any_order) or not trim.regroup]
        if padding.tentative and all(padding.trimmed(part, 0).elements() == part.elements() for part in parts):
            return trims[0]  # which drops nothing
        key = padding.traits(parts), trims[0], *(program.number for program in dict.fromkeys(call.programs))
        if key not in self._known:
            self._known[key] = self._find(call, batch, trims)
        return self._known[key]

    def _find(self, call: Call, batch: object, trims: Sequence[Trim]) -> Trim:
        cuts = {trim: self._padding.split(batch, len(call.microbatches), trim) for trim in trims}
        fits = max(map(Microbatch.elements, call.microbatches)) <= ROOM * self._driver.blueprint.elements
        call = replace(call, training=call.training and fits, guarded=True)
        tolerance = rounding_of(call, self._weights)
        expected, problem = self._measure(call, call.microbatches), ""
        for trim, parts in cuts.items():
            try:
                found = self._measure(call, parts)
            except Exception as error:
                if isinstance(error, LinkError) or is_out_of_memory(error):
                    raise
                problem = f"the loss function raises ({error})"
                continue
            if not (problem := _difference(expected, found, tolerance)):
                return trim
        if self._padding.tentative:
            return UNTRIMMED
        raise UsageError(
            f"padding={self._padding.name!r} would change the numbers at step {self._driver.position.step}: without "
            f"the padding, {problem}. The model must ignore masked tokens, their labels must be -100, a mean must be "
            "over real tokens, and padding on the left needs position_ids. Mend that, or remove padding=."
        )

    def _measure(self, call: Call, parts: Sequence[Microbatch]) -> dict[str, Tensor]:
        driver, weights, world = self._driver, self._weights, self._weights.world
        shares = weigh(list(parts), driver.planner.settings.loss_weight)

        def attempt(call: Call) -> dict[str, Tensor]:
            losses = Losses(world.device, shares, call.rules, call.training)
            with without_trace(driver.runner, weights, driver.deployment, call, hooks=False):
                ledger = call.side.ledger()
                with NoChance():
                    outcome = driver.runner.run(driver.deployment, replace(call, counted=frozenset()), losses)
                norm = {_NORMS: clipping.each_norm(weights, 2.0)} if call.training else {}
                if self._padding.tentative:  # nobody has asked for it, so it must not change a log either
                    norm["a metric"] = torch.tensor(numbers_in(ledger), dtype=torch.float64, device="cpu")
            ruled = [part.value() for part in losses.ruled.deliver(world, outcome.summaries)]
            leaves, structure = tree.flatten(losses.combine(outcome.summaries, outcome.loss_sums, ruled))
            named = zip(tree.paths(structure, "the loss"), leaves, strict=True)
            return {name: leaf for name, leaf in named if isinstance(leaf, Tensor)} | norm

        return driver.adapter.persist(replace(call, microbatches=list(parts)), attempt)


def _difference(expected: dict[str, Tensor], found: dict[str, Tensor], tolerance: float) -> str:
    for name, value in expected.items():
        if name not in found or found[name].shape != value.shape:
            return f"{name} has another shape"
        if name == _NORMS:  # each weight's, since a small gradient would vanish in the whole norm
            if (
                value.isfinite().all()
                and not (change := torch.dist(found[name], value)) <= 5 * tolerance * value.norm()
            ):
                return f"the gradients change by {change / value.norm():.2%} or more"
        elif not torch.allclose(found[name].double(), value.double(), tolerance, tolerance / 100, equal_nan=True):
            return f"{name} is {found[name].double().mean():.6g} and not {value.double().mean():.6g}"
    return ""
