"""Values for weights that have none yet: from files, or from the modules' own initialisers."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.errors import CheckpointError
from swaprt.loading import ties
from swaprt.loading.conventions import Conventions
from swaprt.loading.files import Location, Stored, TensorFiles
from swaprt.loading.unread import Unread
from swaprt.model.anatomy import Anatomy, State
from swaprt.plan.problem import ancestors
from swaprt.support import private

_OLD_NAMES = {"weight": "gamma", "bias": "beta"}  # of normalisation layers, in checkpoints that came from TensorFlow


def _spellings(state: State, drop: int, prefix: str) -> list[str]:
    names = [prefix + ".".join(private.without_wrappers(name).split(".")[drop:]) for name in state.names]
    parts = [name.rpartition(".") for name in names]
    return names + [f"{module}.{_OLD_NAMES[last]}" for module, _, last in parts if last in _OLD_NAMES]


def _match(anatomy: Anatomy, found: Mapping[str, Stored], weights: Location) -> dict[int, str]:
    """Each state's key. A file saved from a model's body lacks a prefix, and one with a head has a prefix too many."""

    def keys(states: list[State], drop: int, prefix: str) -> dict[int, str]:
        pairs = ((state.index, name) for state in states for name in reversed(_spellings(state, drop, prefix)))
        return {index: name for index, name in pairs if name in found}

    direct = keys(anatomy.states, 0, "")
    rest = [state for state in anatomy.states if state.index not in direct]
    prefixes = Counter(key.partition(".")[0] for key in sorted(found.keys() - direct.values()) if rest)
    options = [keys(rest, 1, "")]
    for prefix, count in prefixes.most_common():
        if count >= max(map(len, options)):
            options.append(keys(rest, 0, f"{prefix}."))
    best, *others = sorted(options, key=len, reverse=True)
    if best and others and len(others[0]) == len(best):
        raise CheckpointError(
            f"{weights} holds the model twice, as {min(best.values())} and as {min(others[0].values())}. Save the "
            "copy that you want to a file of its own."
        )
    return direct | best


def _alike(one: Stored, other: Stored) -> bool:
    return one is other or torch.equal(values := one.read(), other.read().to(values.dtype))


def _check(state: State, key: str, found: Mapping[str, Stored], weights: Location) -> None:
    stored, tensor = found[key], state.tensor
    if stored.shape != tuple(tensor.shape):
        raise CheckpointError(
            f"{state.name} has shape {tuple(tensor.shape)}, but {key} in {weights} has {stored.shape}. "
            "Build the model from that checkpoint's configuration."
        )
    if state.is_parameter and tensor.is_floating_point() and tensor.itemsize > 1:
        scaled = stored.dtype.itemsize == 1 and any("scale" in other.rpartition(".")[2] for other in found)
        if scaled or not stored.dtype.is_floating_point:
            how = "float8 with scales" if stored.dtype.is_floating_point else "integers"
            raise CheckpointError(
                f"{key} in {weights} is quantised ({how}), and {state.name} is {tensor.dtype}. Use the "
                "unquantised checkpoint, or load this one with its own library and leave out weights=."
            )


class Source:
    def __init__(self, anatomy: Anatomy, seed: int, conventions: Conventions) -> None:
        self._anatomy, self.seed, self.conventions = anatomy, seed, conventions
        self._stored: dict[int, Stored] = {}
        self._differing: dict[State, list[str]] = {}  # the names under which the file has another value
        self.files, self.unread = TensorFiles(), Unread(anatomy)
        self.lasting = True  # its files can be read for as long as the job runs

    def use(self, weights: Location, path: Path, found: Mapping[str, Stored]) -> None:
        """Read from the tensors that were `found` at this `path`."""
        anatomy, conventions = self._anatomy, self.conventions
        found = {private.without_wrappers(key): stored for key, stored in found.items()}
        keys = _match(anatomy, found, weights)
        if any(state.index not in keys for state in anatomy.parameters):
            converted = {private.without_wrappers(k): own for k, own in conventions.converted(found, path).items()}
            if len(others := _match(anatomy, converted, weights)) >= len(keys):
                keys, found = others, converted
        for index, key in sorted(keys.items()):
            _check(state := anatomy.states[index], key, found, weights)
            stored = self._stored[index] = found[key]
            values = {name: found.get(private.without_wrappers(name), stored) for name in state.names}
            if state.is_parameter and (names := [name for name, own in values.items() if not _alike(stored, own)]):
                self._differing[state] = names
        missing = [s.name for s in anatomy.parameters if s.index not in keys and (s.tensor.is_meta or not keys)]
        missing = [name for name in missing if not conventions.is_computed(name)]
        listed = f"{', '.join(missing[:3])}{f' and {len(missing) - 3} more' * (len(missing) > 3)}"
        if missing and not (keys and all(map(conventions.may_be_new, missing))):
            raise CheckpointError(
                f"{weights} lacks {listed}. If it is the right checkpoint and these are new, build their modules off "
                "the meta device."
            )
        if missing:
            warnings.warn(f"{weights} lacks {listed}, which start at random. Train them before use.", stacklevel=2)
        conventions.adopt(path)

    def settle_ties(self, optimizers: Sequence[Optimizer]) -> bool:
        """As the model's library would, by what the file has. Returns whether that changed the model's weights.

        Some ways to build on the meta device lose a tie, and some configurations claim one that the file lacks.
        """
        states = {id(state.tensor): state for state in self._anatomy.parameters if state.index in self._stored}
        pairs = [(states.get(id(spare)), states.get(id(kept))) for spare, kept in self.conventions.ties()]
        for state, names in self._differing.items():
            if (state, state) not in pairs:
                raise CheckpointError(
                    f"{state.name} and {names[0]} are one weight in the model, but differ in its file. Build the model "
                    "without that tie."
                )
            ties.untie(state, names, optimizers)
        if self._differing:
            return True
        lost = [
            (spare, kept)
            for spare, kept in pairs
            if spare and kept and spare is not kept and spare.tensor.is_meta and kept.tensor.is_meta
            if _alike(self._stored[spare.index], self._stored[kept.index])
        ]
        for spare, kept in dict.fromkeys(lost):
            ties.tie(spare, kept, optimizers)
        return bool(lost)

    def forget_files(self) -> None:
        """Once the first plan is final."""
        self._stored.clear()
        self.unread.results.clear()
        self.files.close()

    def has(self, state: State) -> bool:
        return state.index in self._stored or id(state.tensor) in self.unread.results

    def read(self, state: State | None, like: Tensor) -> Tensor | None:
        """`like` is a state's tensor, or a scale."""
        if state is not None and state.index in self._stored:
            return self._stored[state.index].read().to(like.dtype, copy=True)
        return self.unread.results[id(like)].own() if id(like) in self.unread.results else None

    def first_values(self, state: State) -> tuple[Tensor, Sequence[Tensor]]:
        """With its scales."""
        if state.index not in self._stored and self.has(state):
            return self.unread.compute(state)
        return self.make(state), ()

    def rereader(self, state: State) -> Callable[[], Tensor] | None:
        """What gives a weight's first values again, about as fast as a swap file would."""
        if state.index in self._stored:
            return self._stored[state.index].read if self.lasting else None
        result = self.unread.results.get(id(state.tensor))
        return result.compute if result is not None and result.step.plain else None

    def fill_buffers(self) -> None:
        """Buffers are small, and a recording may need their values."""
        for state in self._anatomy.states:
            if not state.is_parameter and state.tensor.is_meta and not self.has(state):
                private.set_data(state.tensor, self.make(state))

    def make(self, state: State) -> Tensor:
        stored = self.read(state, state.tensor)
        return self._initialise(state) if stored is None else stored

    def _initialise(self, state: State) -> Tensor:
        """Run the initialisers around it while all other weights are on the meta device, where they draw nothing."""
        anatomy, like = self._anatomy, state.tensor
        unset = (
            torch.nan
            if like.is_floating_point() or like.is_complex()
            else like.dtype is torch.bool or torch.iinfo(like.dtype).max
        )
        chain = [anatomy.named[name] for name in ancestors(state.name)]
        initialisers = [private.initializers(module, chain[depth + 1 :]) for depth, module in enumerate(chain)]
        outermost = next((module for module, own in zip(chain[::-1], initialisers[::-1], strict=True) if own), chain[0])
        originals = {anatomy.states[index]: anatomy.states[index].tensor for index in anatomy.states_in(outermost)}

        # One buffer may be computed from another.
        beside = [anatomy.states[index] for index in anatomy.own_states(chain[0]) if not state.is_parameter]
        known = {other for other in beside if not other.is_parameter and not other.tensor.is_meta}

        def attempt(filler: Any) -> Tensor:
            for other, original in originals.items():
                if other is state:
                    made = torch.empty(original.shape, dtype=original.dtype, device="cpu").fill_(filler)
                elif other in known:
                    made = original.to("cpu", copy=True)
                else:
                    made = torch.empty(original.shape, dtype=original.dtype, device="meta")
                other.rebind(nn.Parameter(made, requires_grad=False) if other.is_parameter else made)
            seed = hashlib.blake2b(f"{self.seed} {state.name}".encode(), digest_size=4).digest()
            torch.default_generator.manual_seed(int.from_bytes(seed))
            for initialise in itertools.chain.from_iterable(initialisers):
                initialise()
            return state.tensor.detach()

        try:
            with torch.no_grad(), torch.random.fork_rng([]), torch.device("cpu"):
                values = attempt(unset)
                whole = not values.is_meta and (
                    not values.isnan().any() if unset != unset else torch.equal(values, attempt(0))
                )
        finally:
            for other, original in originals.items():
                other.rebind(original)
        if not whole:
            raise CheckpointError(
                f"{state.name} is on the meta device, no weights file has it, and no initialiser sets it. Give "
                f"{type(chain[0]).__name__} a reset_parameters() that does, or build it off the meta device."
            )
        return values.to(like.dtype)
