"""When backward enters and leaves a stretch of the forward pass, found without changing the graph.

Backward runs nodes from the newest to the oldest. It has entered a span when it reaches a node that
made one of the span's outputs. It has left when it reaches anything older: the maker of an input, an
earlier span, or the end of the backward call. By then the span's weight gradients are accumulated.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from swaprt.support import private

_open: list[Span] = []


class Span:
    """Create it before the stretch runs, and call `watch` after."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._first, self._thread = private.next_node_number(), threading.get_ident()
        self._older = [node for t in inputs for node in _makers(t)]
        self._exits: list[Any] = []
        self._entered = False

    def watch(
        self, outputs: Sequence[Tensor], begin: Callable[[], object], end: Callable[[], object] = lambda: None
    ) -> None:
        self._begin, self._end = begin, end
        self._last = private.next_node_number()
        nodes = {node for t in outputs for node in _makers(t)}
        for node in [node for node in nodes if private.node_number(node) >= self._first] or nodes:
            node.register_prehook(self._enter)
        self._older = [node for node in self._older if node not in nodes]  # a node must not hold itself

    def _enter(self, _: Any) -> None:
        if self._entered:
            return
        self._leave_from(self._last)
        self._entered = True
        _open.append(self)
        self._exits = [node.register_prehook(lambda _: self._leave_from(self._first)) for node in self._older]

        def finish() -> None:
            self._leave_from(self._first)
            reset()

        reset = weakref.finalize(finish, self._reset)  # a backward that raises drops `finish` uncalled
        private.after_backward(finish)
        self._begin()

    def _reset(self) -> None:
        self._close()
        self._entered = False  # a retained graph may be run again

    def _close(self) -> None:
        if self in _open:
            _open.remove(self)
        while self._exits:
            self._exits.pop().remove()

    def _leave_from(self, number: int) -> None:
        """Only one thread's numbers compare. On a GPU, a checkpoint is recomputed in another than its forward."""
        for span in _open[::-1]:
            if span._first >= number and span._thread == self._thread:
                span._close()
                span._end()


def _makers(tensor: Tensor) -> list[Any]:
    """A later in-place write to a view routes its gradient around the view's node, but not its base's."""
    return [t.grad_fn for t in (tensor, private.view_base(tensor)) if t is not None and t.grad_fn is not None]
