"""Reads a checkpoint on any number of ranks. Everything is checked, on every rank, before anything changes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from swaprt import tree
from swaprt.checkpoint import format
from swaprt.checkpoint.format import SavedOptimizer
from swaprt.checkpoint.saving import describe_optimizers, outside_parameters
from swaprt.comm.world import World
from swaprt.errors import CheckpointError
from swaprt.model import randomness
from swaprt.weights.average import MovingAverage
from swaprt.weights.files import TensorFiles
from swaprt.weights.store import Weights
from swaprt.weights.train_state import TrainState, write_entry

AVERAGE = MovingAverage.__name__


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, format.read_manifest(folder)
        self._files = TensorFiles()

    def check_files(self) -> None:
        for file, size in self.manifest.files.items():
            path = self.folder / file
            if not path.is_file():
                raise CheckpointError(f"The checkpoint is missing its shard {path}. Copy the whole folder again.")
            if (found := path.stat().st_size) != size:
                damage = "truncated" if found < size else "altered"
                raise CheckpointError(f"{path} is {damage}: it has {found} bytes, not {size}. Restore it from a copy.")

    def tensor(self, key: str) -> Tensor:
        stored = self.manifest.tensors[key]
        path = self.folder / stored.file
        try:
            tensor = self._files.read(path, key).clone()
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is altered or unreadable: {error}. Restore it from a copy.") from None
        if format.describe(stored.file, tensor) != stored:
            raise CheckpointError(f"{path} is altered: the checksum of {key} does not match. Restore it from a copy.")
        return tensor

    def value(self, encoded: object) -> Any:
        return format.decode(encoded, self.tensor)


def _check_model(weights: Weights, reader: Reader, trains: bool) -> None:
    manifest, states = reader.manifest, weights.anatomy.states

    def mismatch(what: str) -> CheckpointError:
        return CheckpointError(f"{reader.folder} is a checkpoint of another model: {what}.")

    if extra := manifest.states.keys() - {state.name for state in states}:
        raise mismatch(f"it has {min(extra)}, and this model does not")
    for state in states:
        if state.name not in manifest.states:
            raise mismatch(f"it lacks {state.name}")
        stored, own = manifest.tensors[state.name], (list(state.tensor.shape), tree.dtype_name(state.tensor.dtype))
        if (stored.shape, stored.dtype) != own and (state.is_parameter or stored.dtype != own[1]):
            raise mismatch(f"its {state.name} is {stored.dtype} {stored.shape}, and this one is {own[1]} {own[0]}")
    mine, saved = (
        [optimizer for optimizer in side if optimizer.kind != AVERAGE]
        for side in (describe_optimizers(weights, lambda group, _: group), manifest.optimizers)
    )
    kinds = [[(o.kind, [group["params"] for group in o.groups]) for o in side] for side in (mine, saved)]
    if (mine or trains) and saved and kinds[0] != kinds[1]:
        names = [" and ".join(kind for kind, _ in side) or "no optimizer" for side in kinds]
        difference = "other parameter groups" if names[0] == names[1] else f"{names[1]}, not {names[0]}"
        raise CheckpointError(
            f"{reader.folder} was saved with {difference}. Pass Pipeline the optimizers as they were then."
        )


def exists(world: World, folder: Path) -> bool:
    return world.from_main("looking for a checkpoint", bool, lambda: format.holds_checkpoint(folder))


def check(weights: Weights, folder: Path, trains: bool) -> Reader:
    """Every rank reads and verifies all that it will need."""
    reader: Reader

    def verify() -> str:
        nonlocal reader
        reader = Reader(folder)
        reader.check_files()
        _check_model(weights, reader, trains)
        manifest = reader.manifest
        shared = [manifest.attributes, manifest.extra, *([o.groups, o.outside] for o in manifest.optimizers)]
        for encoded in [*shared, *(manifest.states[state.name] for state in weights.local())]:
            reader.value(encoded)
            weights.world.state.progress += 1
        return min(manifest.files, default="")  # each save has a name of its own

    if len(set(weights.world.gather("checking a checkpoint", str, verify))) > 1:
        raise CheckpointError(f"The hosts have different checkpoints in {folder}. All must share that folder.")
    return reader


def missing_averages(reader: Reader, weights: Weights) -> int:
    own = sum(isinstance(optimizer, MovingAverage) for optimizer in weights.optimizers)
    return max(0, sum(optimizer.kind == AVERAGE for optimizer in reader.manifest.optimizers) - own)


def _counterparts(weights: Weights, saved: Sequence[SavedOptimizer]) -> list[int | None]:
    """Each optimizer's number in the checkpoint. Averages may come in any place among the others."""
    numbers = {kind: iter([n for n, o in enumerate(saved) if (o.kind == AVERAGE) == kind]) for kind in (False, True)}
    return [next(numbers[isinstance(optimizer, MovingAverage)], None) for optimizer in weights.optimizers]


def _install_settings(reader: Reader, weights: Weights, optimizer: Optimizer, saved: SavedOptimizer) -> None:
    for group, saved_group in zip(optimizer.param_groups, reader.value(saved.groups), strict=True):
        group.update({key: value for key, value in saved_group.items() if key != "params"})
    for parameter, entry in zip(
        outside_parameters(weights, optimizer), reader.value(saved.outside) or (), strict=False
    ):
        write_entry(optimizer, parameter, entry, parameter.device)


def install(reader: Reader, weights: Weights, scaler: GradScaler | None) -> object:
    """Returns the checkpoint's `extra`."""
    world, named, names, manifest = weights.world, weights.anatomy.named, weights.anatomy.names, reader.manifest
    numbers = _counterparts(weights, manifest.optimizers)

    def work() -> None:
        for state in weights.local():
            value, gradient, entries = TrainState(**reader.value(manifest.states[state.name]))
            chosen = [None if number is None else entries[number] for number in numbers]
            weights.install(state, TrainState(value, gradient, chosen))
            weights.memory.admit(state)
            world.state.progress += 1
        saved = reader.value(list(manifest.attributes.values()))
        known = {(names[id(named[module])], name): value for module, name, value in saved if module in named}
        weights.attributes.load(known)
        for optimizer, number in zip(weights.optimizers, numbers, strict=True):
            if isinstance(optimizer, MovingAverage):
                optimizer.start(weights)
            elif number is not None:
                _install_settings(reader, weights, optimizer, manifest.optimizers[number])
        if scaler is not None and manifest.scaler:
            scaler.load_state_dict(reader.value(manifest.scaler))

    world.together("loading a checkpoint", work)
    randomness.restore(world.device, randomness.RandomState(*reader.value(manifest.random)))
    return reader.value(manifest.extra)
