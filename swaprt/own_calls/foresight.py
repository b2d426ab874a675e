"""Guesses the coming calls of the model from the batches that a script is known to have fetched.

If a call's arguments were one batch's tensors, the next call will probably have the next batch's in their places.
The earlier stages can then start on it. They work on copies, and their work is used only if the real call has equal
arguments. So a wrong guess costs time, and never a number.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.devices.device import Device
from swaprt.model import randomness
from swaprt.own_calls.whole import WholeBatch
from swaprt.runtime.call import Call
from swaprt.runtime.executor import Execution
from swaprt.runtime.flights import Graphs
from swaprt.runtime.microbatches import Microbatch, flatten_batch
from swaprt.runtime.results import Collector
from swaprt.runtime.runner import Runner
from swaprt.state.contents import same
from swaprt.support import tree

MISSES = 3  # after so many wrong guesses in a row, it stops guessing


class Sight(NamedTuple):
    """What a rank makes of a call."""

    guessed: bool = False  # it is the first of those that were foreseen
    coming: int = 0  # otherwise: how many calls can be guessed from it


class Foresight:
    def __init__(self, runner: Runner, device: Device) -> None:
        self._runner, self._device = runner, device
        self._batches: list[Microbatch] = []
        self._coming: list[Microbatch] = []  # the arguments that the latest look has found
        self._taken: Execution | None = None
        self._began, self._left = list[bytes](), list[bytes]()  # the generators before the guesses, and after a call
        self.guesses: deque[Execution] = deque()
        self.hits = self._misses = 0

    def expect(self, batches: Iterable[object]) -> None:
        """The script is about to call the model on each of these, in this order."""
        self._batches = [Microbatch(*flatten_batch(batch), 0) for batch in batches] if self._misses < MISSES else []

    @property
    def is_wanted(self) -> bool:
        return bool(self._batches or self.guesses)

    @property
    def is_ahead(self) -> bool:
        return bool(self.guesses or self._taken)

    @property
    def largest(self) -> int:
        """The elements of the largest call that is foreseen, or could be."""
        known = [*self._coming, *(guess.call.microbatches[0] for guess in self.guesses)]
        return max(map(Microbatch.elements, known), default=0)

    def look(self, call: Call) -> Sight:
        """This needs no other rank."""
        self._coming = []
        if self.guesses:
            guess = self.guesses[0].call
            reseeded = self._left != self._began and self._generators() != self._left
            alike = guess.programs[0] is call.programs[0] and guess.frugal >= call.frugal and not reseeded
            return Sight(guessed=alike and _equal(guess.microbatches[0], call.microbatches[0]))
        if call.programs[0].record.leaves_no_trace:
            self._coming = self._following(call.microbatches[0])
        return Sight(coming=len(self._coming))

    def _following(self, arguments: Microbatch) -> list[Microbatch]:
        given = {id(leaf) for leaf in arguments.leaves if isinstance(leaf, Tensor)}
        if not self._batches or not all(map(_is_simple, arguments.leaves)):
            return []
        first = max(self._batches, key=lambda batch: len(given.intersection(map(id, batch.leaves))))
        places = {id(leaf): place for place, leaf in enumerate(first.leaves) if id(leaf) in given}
        found = []
        for batch in self._batches[list(map(id, self._batches)).index(id(first)) + 1 :] if places else ():
            if batch.signature() != first.signature():
                break
            leaves = [batch.leaves[places[id(leaf)]] if id(leaf) in places else leaf for leaf in arguments.leaves]
            found.append(Microbatch(leaves, arguments.structure, 0))
        return found

    def begin_call(self, call: Call, ranks: Sequence[int], sights: Sequence[Sight]) -> Call:
        """Every rank calls this. It returns the call to run, which is the guess if that was right."""
        coming, self._coming = self._coming[: min(sight.coming for sight in sights)], []
        if all(sight.guessed for sight in sights):
            self._taken, self._misses, self.hits = self.guesses.popleft(), 0, self.hits + 1
            return self._taken.call
        # A few calls of several rows overlap better in parts.
        if not coming or (call.divisible and len(coming) < len(ranks)):
            return call
        self._batches, call = [], replace(call, divisible=False)
        self._began = self._generators()
        seed = randomness.seed_from(*self._began)
        for number, arguments in enumerate(coming):
            copies = {id(leaf): leaf.clone() for leaf in arguments.leaves if isinstance(leaf, Tensor)}
            batch = WholeBatch.of(*arguments.build(lambda tensor, copies=copies: copies[id(tensor)]))  # type: ignore[misc]
            graphs = Graphs(self._device.torch, (), outlive_inputs=True)
            graphs.frugal = call.frugal
            guess = replace(call, microbatches=[batch], graphs=graphs, stream=(seed, number))
            self.guesses.append(self._runner.prepare(guess, ranks, Collector()))
        return call

    def _generators(self) -> list[bytes]:
        return randomness.capture(self._device, python=False).torch

    def end_call(self) -> None:
        """A guess has a random stream of its own. That will not do if the model draws and the script sets seeds."""
        if self.guesses:
            self._left = self._generators()

    def take(self) -> Execution | None:
        """What has begun the call that the ranks are in."""
        taken, self._taken = self._taken, None
        return taken

    def drop(self, wrong: bool = False) -> None:
        self._misses += wrong and bool(self.guesses)
        self.guesses.clear()
        self._taken = None


def _is_simple(leaf: object) -> bool:
    if isinstance(leaf, Tensor):
        return type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.requires_grad
    return tree.is_plain(leaf)


def _equal(guess: Microbatch, real: Microbatch) -> bool:
    def alike(one: Any, other: Any) -> bool:
        if not isinstance(one, Tensor) or not isinstance(other, Tensor):
            return same(one, other)
        described = [(own.dtype, own.device, own.shape, own.requires_grad) for own in (one, other)]
        return described[0] == described[1] and torch.equal(one, other)

    return guess.structure == real.structure and all(map(alike, guess.leaves, real.leaves))
