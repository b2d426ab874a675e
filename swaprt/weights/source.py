"""Values for weights that have none yet: from safetensors files, or from the modules' own initialisers."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from swaprt import private
from swaprt.errors import CheckpointError
from swaprt.model.anatomy import Anatomy, State
from swaprt.plan.problem import ancestors

Location = str | os.PathLike[str]  # a file, a folder or a hub id

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}  # of normalisation layers, in checkpoints that came from TensorFlow


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise CheckpointError(f"weights is {name!r}, which is neither a file, a folder nor a hub id.")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"weights is {name!r}. There is no such folder, and the hub did not give it: {reason}"
        ) from None


def _files(weights: Location) -> list[Path]:
    path = Path(weights).expanduser()
    path = path if path.exists() else _download(str(weights))
    if path.is_file():
        return [path]
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if (path / INDEX).exists():
        try:
            return [path / name for name in sorted(set(json.loads((path / INDEX).read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{path / INDEX} is not an index of shards. Download or export it again.") from None
    if not (found := sorted(path.glob("*.safetensors"))):
        raise CheckpointError(
            f"{path} has no safetensors file. Convert the weights, or use pipe.load for a checkpoint."
        )
    return found


def _spellings(state: State, drop: int, prefix: str) -> list[str]:
    names = [prefix + ".".join(name.split(".")[drop:]) for name in state.names]
    parts = [name.rpartition(".") for name in names]
    return names + [f"{module}.{_OLD_NAMES[last]}" for module, _, last in parts if last in _OLD_NAMES]


class Source:
    def __init__(self, anatomy: Anatomy, weights: Location | None, seed: int) -> None:
        self._anatomy, self.seed = anatomy, seed
        self._stored: dict[int, tuple[Path, str]] = {}
        if weights is not None:
            self._match(weights)

    def _match(self, weights: Location) -> None:
        found: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in _files(weights):
            try:
                with safe_open(path, "pt") as file:
                    found |= {key: (path, tuple(file.get_slice(key).get_shape())) for key in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"Cannot read {path}: {error}. Download or export it again.") from None
        # A file saved from a model's body lacks its prefix, and one saved with a head has a prefix too many.
        states = self._anatomy.states
        shifts = [(1, ""), *((0, f"{key.partition('.')[0]}.") for key in found)]
        votes = Counter(
            {shift: sum(name in found for s in states for name in _spellings(s, *shift)) for shift in set(shifts)}
        )
        shift = votes.most_common(1)[0][0]
        for state in states:
            key = next((name for name in _spellings(state, 0, "") + _spellings(state, *shift) if name in found), None)
            if key is not None and found[key][1] != tuple(state.tensor.shape):
                raise CheckpointError(
                    f"{state.name} has shape {tuple(state.tensor.shape)}, but {key} in {weights} has {found[key][1]}. "
                    "Build the model from that checkpoint's configuration."
                )
            if key is not None:
                self._stored[state.index] = found[key][0], key
        missing = [
            s.name
            for s in self._anatomy.parameters
            if s.index not in self._stored and (s.tensor.is_meta or not self._stored)
        ]
        if missing:
            raise CheckpointError(
                f"{weights} lacks {', '.join(missing[:3])}{f' and {len(missing) - 3} more' * (len(missing) > 3)}. If "
                "it is the right checkpoint and these are new, build their modules off the meta device."
            )

    def has(self, state: State) -> bool:
        return state.index in self._stored

    def read(self, state: State, like: Tensor) -> Tensor | None:
        if not self.has(state):
            return None
        path, key = self._stored[state.index]
        with safe_open(path, "pt") as file:  # opened for each tensor, so that the pages read do not stay mapped
            return file.get_tensor(key).to(like.dtype, copy=True)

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
        originals = [other.tensor for other in anatomy.states]
        unset = (
            torch.nan
            if like.is_floating_point() or like.is_complex()
            else like.dtype is torch.bool or torch.iinfo(like.dtype).max
        )
        chain = [anatomy.named[name] for name in ancestors(state.name)]

        def attempt(filler: Any) -> Tensor:
            for other, original in zip(anatomy.states, originals, strict=True):
                made = torch.empty(original.shape, dtype=original.dtype, device="cpu" if other is state else "meta")
                made = made.fill_(filler) if other is state else made
                other.rebind(nn.Parameter(made, requires_grad=False) if other.is_parameter else made)
            seed = hashlib.blake2b(f"{self.seed} {state.name}".encode(), digest_size=4).digest()
            torch.default_generator.manual_seed(int.from_bytes(seed))
            for depth, module in enumerate(chain):
                for initialise in private.initializers(module, chain[depth + 1 :]):
                    initialise()
            return state.tensor.detach()

        try:
            with torch.no_grad(), torch.random.fork_rng([]), torch.device("cpu"):
                values = attempt(unset)
                whole = not values.is_meta and (
                    not values.isnan().any() if unset != unset else torch.equal(values, attempt(0))
                )
        finally:
            for other, original in zip(anatomy.states, originals, strict=True):
                other.rebind(original)
        if not whole:
            raise CheckpointError(
                f"{state.name} is on the meta device, no weights file has it, and no initialiser sets it. Give "
                f"{type(chain[0]).__name__} a reset_parameters() that does, or build it off the meta device."
            )
        return values.to(like.dtype)
