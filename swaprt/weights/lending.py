"""One rank runs the whole model, and borrows each weight that it lacks for as long as it needs it."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from swaprt.weights.store import Weights

_REQUEST, _LOAN = "a request for a weight", "a lent weight"


class Loans:
    """Every rank makes one. The borrower then calls `fetch` and `give` and at last `end`, and the others `serve`."""

    def __init__(self, weights: Weights, borrower: int, take: Callable[[int, Tensor], None] | None = None) -> None:
        """On a weight's lender, `take` gets what the borrower gives for it."""
        self._weights, self._borrower, self._take = weights, borrower, take
        self._transport = weights.world.transport
        self.lenders = [borrower if borrower in ranks else min(ranks, default=borrower) for ranks in weights.holders]
        self._others = sorted(set(self.lenders) - {borrower})
        self._transport.warm((borrower, lender) for lender in self._others)

    def _contents(self, index: int) -> Tensor:
        return self._weights.contents(self._weights.anatomy.states[index].tensor)

    def fetch(self, index: int, own: Tensor) -> Tensor:
        """`own` is the weight as the borrower has it, which may be away."""
        if (lender := self.lenders[index]) == self._borrower:
            return self._weights.contents(own)
        self._transport.send(lender, _REQUEST, index)
        return self._transport.take(lender, _LOAN).tensors[0]

    def give(self, index: int, tensor: Tensor) -> None:
        if (lender := self.lenders[index]) != self._borrower:
            self._transport.send(lender, _REQUEST, index, [tensor])
            self._transport.flush()
        elif self._take is not None:
            self._take(index, tensor)

    def end(self) -> None:
        for lender in self._others:
            self._transport.send(lender, _REQUEST, None)
        self._transport.flush()

    def serve(self) -> None:
        transport, state = self._transport, self._weights.world.state
        while self._weights.world.rank in self._others:
            index, tensors = transport.take(self._borrower, _REQUEST)
            if index is None:
                break
            if tensors and self._take is not None:
                self._take(index, tensors[0])
            else:
                transport.send(self._borrower, _LOAN, tensors=[self._contents(index)])
            state.progress += 1
        transport.flush()
