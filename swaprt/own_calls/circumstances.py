"""All that a backward pass could read and that a script could change before it runs, apart from tensors' contents.

A recomputed layer reads its attributes, and the variables that its code names. Autograd reads `requires_grad`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from swaprt.model.anatomy import Anatomy
from swaprt.state.snapshot import Tripwire
from swaprt.state.variables import UsersCode, Variables
from swaprt.support import private


class Circumstances:
    def __init__(self, anatomy: Anatomy, attributes: Tripwire, code: UsersCode) -> None:
        """The `attributes` are as they are now."""
        self._anatomy, self._attributes, self._code = anatomy, attributes, code
        self._variables, self._trainable = Variables(code), anatomy.trainable()

    def tensors(self) -> list[Tensor]:
        return [*self._attributes.tensors, *self._variables.tensors]

    def hold(self) -> bool:
        if self._anatomy.trainable() != self._trainable or self._variables.changed():
            return False
        return self._attributes.same_objects()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Meanwhile they are as they were."""
        with contextlib.ExitStack() as stack:
            if not self.hold():
                stack.enter_context(self._attributes.restored())
                stack.callback(Variables(self._code).restore)
                stack.callback(functools.partial(self._set_trainable, self._anatomy.trainable()))
                self._variables.restore()
                self._set_trainable(self._trainable)
            yield

    def _set_trainable(self, flags: Sequence[bool]) -> None:
        with private.no_torch_function():
            for (_, weight), flag in zip(self._anatomy.weights, flags, strict=True):
                if weight.requires_grad != flag:
                    weight.requires_grad_(flag)
