"""Gives a script that was written for one process the gradients of the weights that live on other ranks.

Such a script reads them in a loop over all parameters, as for a norm of its own. Each rank comes to one that it lacks,
and there they all exchange what they have. A change to a copy needs no way back, since the holder makes it too.
"""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from swaprt.comm.transactions import Changes, surviving
from swaprt.compat.splits import Share, Split, call_on
from swaprt.hooks.handle import Handle
from swaprt.model import absent

KEPT_ON_THE_DEVICE = 1 << 30  # bytes. Of more than that, each read makes a copy.


class LentGradients(Handle):
    def __init__(self, split: Split) -> None:
        super().__init__()
        self._split, self._stepping = weakref.proxy(split), False
        self._copies: dict[int, Tensor | None] = {}
        self._at = -1  # the world's progress when they were made
        weights = [tensor for _, tensor in split.weights.anatomy.weights]
        split.on_new_gradients = self.forget
        absent.lenders.update((weight, self) for weight in weights)
        self.add(lambda: [absent.lenders.pop(weight, None) for weight in weights])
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
