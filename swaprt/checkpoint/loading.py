"""Reads a checkpoint on any number of ranks. Everything is checked, on every rank, before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from torch.amp import GradScaler
from torch.optim import Optimizer

from swaprt.checkpoint import format
from swaprt.checkpoint.format import SavedOptimizer
from swaprt.checkpoint.reading import Reader
from swaprt.checkpoint.saving import describe_optimizers, outside_parameters
from swaprt.comm.world import World
from swaprt.errors import CheckpointError
from swaprt.model import randomness
from swaprt.support import tree
from swaprt.swap.slots import on_the_host
from swaprt.weights.average import MovingAverage
from swaprt.weights.store import Weights
from swaprt.weights.train_state import TrainState, write_entry

AVERAGE = MovingAverage.__name__


def _check_model(weights: Weights, reader: Reader) -> None:
    manifest, anatomy = reader.manifest, weights.anatomy
    described = manifest.tensors | manifest.left_out

    def mismatch(what: str) -> CheckpointError:
        return CheckpointError(f"{reader.folder} is a checkpoint of another model: {what}.")

    names = {state.name for state in anatomy.states}.union(name for name, _ in anatomy.model.named_buffers())
    if extra := (manifest.states.keys() | manifest.left_out.keys()) - names:
        raise mismatch(f"it has {min(extra)}, and this model does not")
    for state in anatomy.states:
        if state.name not in manifest.states and state.name not in manifest.left_out:
            raise mismatch(f"it lacks {state.name}")
        stored, own = described[state.name], (list(state.tensor.shape), tree.dtype_name(state.tensor.dtype))
        if (stored.shape, stored.dtype) != own and (state.is_parameter or stored.dtype != own[1]):
            raise mismatch(f"its {state.name} is {stored.dtype} {stored.shape}, and this one is {own[1]} {own[0]}")
    for state in filter(weights.speaks_for, anatomy.parameters):
        if state.name in manifest.left_out:
            reader.check_base(state.name, weights.contents(state.tensor))
            weights.world.state.progress += 1


def _check_optimizers(weights: Weights, reader: Reader, trains: bool) -> None:
    manifest = reader.manifest
    mine, saved = (
        [optimizer for optimizer in side if optimizer.kind != AVERAGE]
        for side in (describe_optimizers(weights, lambda group, _: group), manifest.optimizers)
    )
    kinds = [[(o.kind, [group["params"] for group in o.groups]) for o in side] for side in (mine, saved)]
    if (mine or trains) and saved and kinds[0] != kinds[1]:
        names = [" and ".join(kind for kind, _ in side) or "no optimizer" for side in kinds]
        difference = "other parameter groups" if names[0] == names[1] else f"{names[1]}, not {names[0]}"
        raise CheckpointError(
            f"{reader.folder} was saved with {difference}. Pass Pipeline the optimizers as they were then, or "
            "read the weights alone with pipe.load(folder, optimizer=False)."
        )


def exists(world: World, folder: Path) -> bool:
    return world.from_main("looking for a checkpoint", bool, lambda: format.holds_checkpoint(folder))


def find_optimizer(weights: Weights, folder: Path, adopt: Callable[[Optimizer], None]) -> None:
    """For a checkpoint's one optimizer, if the script has neither given nor stepped its own. Every rank calls this."""
    found: list[Optimizer] = []

    def look() -> int:
        kinds = [own.kind for own in format.read_manifest(folder).optimizers if own.kind != AVERAGE]
        found.extend(own for own in (weights.optimizers.unknown() if kinds else ()) if [type(own).__name__] == kinds)
        return len(found)

    if all(isinstance(own, MovingAverage) for own in weights.optimizers):
        if set(weights.world.gather("looking for the optimizer", int, look)) == {1}:
            adopt(found[0])


def check(weights: Weights, folder: Path, trains: bool, whole: bool) -> Reader:
    """Every rank reads and verifies all that it will need, which is the weights alone unless it wants the `whole`."""
    reader: Reader

    def verify() -> str:
        nonlocal reader
        reader = Reader(folder)
        reader.check_files()
        _check_model(weights, reader)
        manifest = reader.manifest
        needed = [manifest.states[state.name] for state in weights.local() if state.name in manifest.states]
        if whole:
            _check_optimizers(weights, reader, trains)
            needed += [[optimizer.groups, optimizer.outside] for optimizer in manifest.optimizers]
        else:
            needed = [own["value"] for own in needed]
        for encoded in [manifest.attributes, manifest.extra, *needed]:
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
    parameters, entries = outside_parameters(weights, optimizer), reader.value(saved.outside) or ()
    for general in entries[len(parameters) :]:
        optimizer.state.update(general)
    for parameter, entry in zip(parameters, entries, strict=False):
        if parameter is not None:
            write_entry(optimizer, parameter, entry, parameter.device)


def _install_attributes(reader: Reader, weights: Weights) -> None:
    named, names = weights.anatomy.named, weights.anatomy.names
    saved = reader.value(list(reader.manifest.attributes.values()))
    weights.attributes.load(
        {(names[id(named[module])], name): value for module, name, value in saved if module in named}
    )


def install_weights(reader: Reader, weights: Weights) -> None:
    """Gradients, optimizers and random states stay as they are."""

    def work() -> None:
        for state in weights.local():
            if (saved := reader.manifest.states.get(state.name)) is not None:
                weights.overwrite(state, reader.value(saved["value"]))
            weights.world.state.progress += 1
        _install_attributes(reader, weights)

    weights.world.together("loading a checkpoint", work)
    weights.origins.forget(reader.manifest.trained)


def install(reader: Reader, weights: Weights, scaler: GradScaler | None) -> None:
    world, manifest = weights.world, reader.manifest
    numbers = _counterparts(weights, manifest.optimizers)

    def work() -> None:
        for state in (state for state in weights.local() if state.name in manifest.states):
            value, gradient, entries, _ = TrainState(**reader.value(manifest.states[state.name]))
            saved = {o: None if n is None else entries[n] for o, n in zip(weights.optimizers, numbers, strict=True)}
            chosen = [
                saved[o] if o in saved else on_the_host(o.state.get(state.tensor)) for o in weights.optimizers.all
            ]
            weights.install(state, TrainState(value, gradient, chosen))
            weights.memory.admit(state)
            world.state.progress += 1
        _install_attributes(reader, weights)
        for optimizer, number in zip(weights.optimizers, numbers, strict=True):
            if isinstance(optimizer, MovingAverage):
                optimizer.start(weights)
            elif number is not None:
                _install_settings(reader, weights, optimizer, manifest.optimizers[number])
        if scaler is not None and manifest.scaler:
            scaler.load_state_dict(reader.value(manifest.scaler))

    world.together("loading a checkpoint", work)
    weights.origins.forget(manifest.trained)
    randomness.restore(world.device, randomness.RandomState(*reader.value(manifest.random)))
