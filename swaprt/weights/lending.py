"""One rank runs the whole model, and borrows each weight that it lacks for as long as it needs it."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from swaprt.model import companions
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
        self._transport.warm_if_free((borrower, lender) for lender in self._others)
        own = [(state.index, piece) for state in weights.anatomy.states for piece in companions.pieces(state)]
        self._pieces, self._indices = [piece for _, piece in own], [index for index, _ in own]
        self._numbers = {id(piece): number for number, piece in enumerate(self._pieces)}

    def has(self, tensor: Tensor) -> bool:
        """Whether it is one of the model's weights or scales, and some rank holds it."""
        return id(tensor) in self._numbers and bool(self._weights.holders[self._indices[self._numbers[id(tensor)]]])

    def fetch(self, own: Tensor) -> Tensor:
        """`own` is the weight or scale as the borrower has it, which may be away."""
        number = self._numbers[id(own)]
        if (lender := self.lenders[self._indices[number]]) == self._borrower:
            return self._weights.contents(own)
        self._transport.send(lender, _REQUEST, number)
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
                transport.send(self._borrower, _LOAN, tensors=[self._weights.contents(self._pieces[index])])
            state.progress += 1
        transport.flush()
