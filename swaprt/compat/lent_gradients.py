"""Gives a script that was written for one process the gradients of the weights that live on other ranks.

Such a script reads them in a loop over all parameters, as for a norm of its own. Each rank comes to one that it lacks,
and there they all exchange what they have. A change to a copy needs no way back, since the holder makes it too.

Where all ranks are known to run the same lines, a rank also joins the exchange when it reads a gradient that it has.
Then a script may read any single one.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from swaprt.comm.survival import Changes, surviving
from swaprt.compat.splits import Share, Split, call_on
from swaprt.hooks.handle import Handle
from swaprt.model import absent
from swaprt.support import patches
from swaprt.support.tracebacks import is_users

KEPT_ON_THE_DEVICE = 1 << 30  # bytes. Of more than that, each read makes a copy.


def _watch_reads() -> patches.Undo:
    plain: Any = Tensor.grad

    def read(weight: Tensor) -> Tensor | None:
        if is_users(sys._getframe(1).f_code.co_filename) and (lender := absent.lenders.get(weight)) is not None:
            lender.join(weight)
        return plain.__get__(weight)

    nn.Parameter.grad = property(read, plain.__set__, plain.__delete__)  # type: ignore[assignment]
    return lambda: delattr(nn.Parameter, "grad")


class LentGradients(Handle):
    def __init__(self, split: Split, in_step: bool) -> None:
        super().__init__()
        self._split, self._stepping = weakref.proxy(split), False
        self._copies: dict[int, Tensor | None] = {}
        self._in_step = in_step
        self._at = -1  # the world's progress when they were made
        weights = [tensor for _, tensor in split.weights.anatomy.weights]
        split.on_new_gradients = self.forget
        absent.lenders.update((weight, self) for weight in weights)
        self.add(lambda: [absent.lenders.pop(weight, None) for weight in weights])
        if in_step and split.weights.world.size > 1:
            self.add(patches.hold("Parameter.grad", _watch_reads))
        self.add(register_optimizer_step_pre_hook(lambda *_: self._step(True)).remove)
        self.add(register_optimizer_step_post_hook(lambda *_: self._step(False)).remove)

    def _step(self, begins: bool) -> None:
        """An optimizer of the script's own steps this rank's weights only."""
        self._stepping = begins
        self.forget()

    def forget(self) -> None:
        self._copies, self._at = {}, -1

    def is_lending(self) -> bool:
        return self._at == self._split.weights.world.state.progress

    def keep(self, weight: Tensor, gradient: Tensor | None) -> None:
        self._copies[id(weight)] = gradient

    def join(self, weight: Tensor) -> None:
        if self._in_step:
            self._have_copies(weight)

    def read(self, weight: Tensor) -> Tensor | None:
        copy = self._copies.get(id(weight)) if self._have_copies(weight) else None
        return None if copy is None else copy.to(self._split.weights.world.device.torch)

    def _have_copies(self, weight: Tensor) -> bool:
        world = self._split.weights.world
        if world.in_call or self._stepping or not weight.requires_grad:
            return False
        if not self.is_lending():
            surviving("reading .grad", Changes.NOTHING, self._exchange)
            self._at = world.state.progress
        return True

    def _exchange(self) -> None:
        weights, self._copies = self._split.weights, {}
        states = [state for state in weights.anatomy.parameters if state.tensor.requires_grad]
        with call_on([Share(self._split, states)], "a loop over the gradients of all parameters"):
            arrived = weights.send_to(range(weights.world.size), states, lambda state: state.tensor.grad)
        small = sum(own.nbytes for own in arrived.values() if own is not None) <= KEPT_ON_THE_DEVICE
        for state, own in arrived.items():
            self._copies[id(state.tensor)] = own.to(weights.world.device.torch) if small and own is not None else own
