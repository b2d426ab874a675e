"""Runs the user's own optimizer one large parameter at a time, so that its state is never all resident."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.errors import SwapError
from swaprt.hooks.handle import Handle
from swaprt.hooks.steps import Depth, Step, around_step
from swaprt.support import private
from swaprt.support.signatures import Function
from swaprt.swap.pager import Pager
from swaprt.swap.slots import Cell, Proxy, Slot, StateSlot, cell_of


def track_state(pager: Pager, optimizer: Optimizer, cell: Cell, smallest: int) -> None:
    """Page whatever large tensors the optimizer now keeps for a parameter."""
    state = optimizer.state.get(cell.data.parameter, {})
    for key in list(state):
        known = cell.states.get((id(optimizer), key))
        current = known is not None and known.state is state and known.stands_in()
        if type(state[key]) is Proxy and not current:  # the script has put it here
            state[key] = state[key].detach()
        if type(value := state[key]) is Tensor and value.layout is torch.strided and value.nbytes >= smallest:
            if known is None or known.state is not state or known.out or known.size != value.nbytes:
                if known is not None:  # a stand-in that the script still holds keeps the old values
                    known.state = {} if known.state is state else known.state
                known = cell.states[id(optimizer), key] = StateSlot(pager, state, key)
            pager.discard(known, resident=True)


def stream(optimizer: Optimizer, pager: Pager, smallest: int) -> Handle:
    """Replace the optimizer's step. Its hooks still fire once."""

    def in_slices(step: Step) -> None:
        groups = [(group, group["params"]) for group in optimizer.param_groups]
        slices = [(g, [p]) for g, params in groups for p in params if cell_of(p) and p.grad is not None]
        slices += [(group, [p for p in params if not cell_of(p)]) for group, params in groups]
        cells = [cell for _, params in slices for p in params if (cell := cell_of(p))]
        pager.expect(slot for cell in cells for slot in cell.slots())
        failure = None
        try:
            for own, params in slices:
                for group, _ in groups:
                    group["params"] = params if group is own else []
                if (cell := cell_of(params[0]) if params else None) is not None:
                    track_state(pager, optimizer, cell, smallest)
                failure = _attempt(pager, _fetch, pager, cell.slots() if cell else []) or failure
                with private.no_subclass_function():
                    step()
                if cell is not None:
                    track_state(pager, optimizer, cell, smallest)
                pager.pinned = ()
                failure = _attempt(pager, pager.make_room) or failure
        finally:
            pager.pinned = ()
            for group, params in groups:
                group["params"] = params
        if failure is not None:
            raise failure

    return around_step(optimizer, Depth.STREAMING, in_slices)


def _fetch(pager: Pager, slots: list[Slot]) -> None:
    pager.pinned = slots
    for slot in slots:
        pager.fetch(slot, changing=True)


def _attempt(pager: Pager, work: Function, *args: object) -> SwapError | None:
    """If the disk is full, go over the budget rather than leave the weights half updated."""
    try:
        work(*args)
    except SwapError as error:
        pager.capacity = 1 << 62  # until the next pipeline call
        work(*args)
        return error
    return None
