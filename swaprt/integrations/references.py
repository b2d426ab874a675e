"""TRL's `sync_ref_model`, which moves a reference model toward the one that trains. Either may be split."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from swaprt.comm.transactions import Changes, survives
from swaprt.compat.splits import call_on, shares_in
from swaprt.model.absent import is_away


def adapt(callback: Any) -> None:
    if hasattr(callback, "sync_target_model"):
        callback.sync_target_model = _sync


@survives("sync_ref_model", Changes.ANYTHING)
def _sync(model: nn.Module, reference: nn.Module, alpha: float) -> None:
    """One weight at a time visits the other ranks."""
    shares = shares_in(model)
    homes = {id(state.tensor): (split.weights, state) for split, states in shares for state in states}
    with call_on(shares, "sync_ref_model") if shares else contextlib.nullcontext(), torch.no_grad():
        for target, source in zip(reference.parameters(), model.parameters(), strict=True):
            weights, state = homes.get(id(source), (None, None))
            lent = weights.borrow(range(weights.world.size), [state]) if weights and state else ()
            if not is_away(target):
                target.mul_(1.0 - alpha).add_((lent[0][1] if lent else source).to(target.device), alpha=alpha)
