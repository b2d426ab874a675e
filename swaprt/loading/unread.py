"""The weights of a model that `swaprt.deferred()` has left in their files, while a pipeline places them.

Each counts as away until its rank computes it. So do its scales. Its smaller companions, such as one number for each
row, are on all ranks, which get them from the rank that has computed them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swaprt.comm.world import World
from swaprt.loading import deferral
from swaprt.loading.deferral import Result
from swaprt.model import absent, companions
from swaprt.model.anatomy import Anatomy, State
from swaprt.support import private


class Piece(NamedTuple):
    tensor: Tensor
    hollow: Tensor  # its data as the loader left it
    result: Result


def _piece(tensor: Tensor) -> Piece | None:
    if (pending := deferral.still_pending(tensor)) is None:
        return None
    with private.no_torch_function():
        return Piece(tensor, tensor.detach(), pending.result)


class Unread:
    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self.results: dict[int, Result] = {}  # of weights and scales, by their ids
        self._pieces: list[Piece] = []
        self._small: dict[State, list[Piece]] = {}

    def take_over(self) -> None:
        for state in self._anatomy.states:
            if not state.is_parameter:
                deferral.load(state.tensor)
            elif (own := _piece(state.tensor)) is not None:
                self._take(state, own)

    def _take(self, state: State, own: Piece) -> None:
        anatomy, large = self._anatomy, set(map(id, companions.pieces(state)))
        pieces = [own, *filter(None, map(_piece, companions.companions(anatomy, state)))]
        aliases, device = set(map(id, companions.aliases(anatomy, state))), state.tensor.device
        self._pieces += pieces
        with companions.following(anatomy, state, device):
            for piece in pieces:
                tensor = piece.tensor
                if id(tensor) in large:
                    deferral.give(tensor, absent.filler(tensor, device))
                    absent.send_away(tensor, state.name, "of the plan that is yet to be made", device)
                    self.results[id(tensor)] = piece.result
                elif id(tensor) in aliases:
                    deferral.give(tensor, absent.filler(tensor, device))
                else:
                    deferral.give(tensor, torch.ones(tensor.shape, dtype=tensor.dtype, device=device))
                    self._small.setdefault(state, []).append(piece)

    def give_back(self) -> None:
        """No plan has come of it."""
        for tensor, hollow, _ in self._pieces:
            with private.no_torch_function():
                absent.bring_back(tensor, hollow)
            deferral.mark(tensor)
        self._pieces = []

    def compute(self, state: State) -> tuple[Tensor, Sequence[Tensor]]:
        """The weight's values, and its scales."""
        cache: deferral.Cache = {}
        value, *scales = (self.results[id(tensor)].own(cache) for tensor in companions.pieces(state))
        for tensor, _, result in self._small.get(state, ()):
            tensor.copy_(result.compute(cache))
        return value, scales

    def share_small_ones(self, world: World, holders: Sequence[frozenset[int]]) -> None:
        """Every rank calls this, once the weights are placed."""
        if self._small and world.size > 1:
            own = {
                state.index: [piece.tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for piece in pieces]
                for state, pieces in self._small.items()
                if world.rank == min(holders[state.index])
            }
            for share in world.exchange("sharing small scales", dict[int, list[bytes]], own):
                for index, values in share.items():
                    for (tensor, _, _), data in zip(self._small[self._anatomy.states[index]], values, strict=True):
                        tensor.copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape))
        self._pieces, self._small = [], {}
