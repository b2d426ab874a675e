"""Reads a checkpoint on any number of ranks. Everything is checked, on every rank, before anything changes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from swaprt import tree
from swaprt.checkpoint import format
from swaprt.checkpoint.saving import describe_optimizers
from swaprt.errors import CheckpointError
from swaprt.runtime import randomness
from swaprt.runtime.engine import Engine


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, format.read_manifest(folder)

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
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(key).clone()
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is altered or unreadable: {error}. Restore it from a copy.") from None
        if format.describe(stored.file, tensor) != stored:
            raise CheckpointError(f"{path} is altered: the checksum of {key} does not match. Restore it from a copy.")
        return tensor

    def value(self, encoded: Any) -> Any:
        return format.decode(encoded, self.tensor)


def _check_model(engine: Engine, reader: _Reader) -> None:
    manifest, states = reader.manifest, engine.anatomy.states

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
    mine = describe_optimizers(engine, lambda group, _: group)
    kinds = [[(o.kind, [group["params"] for group in o.groups]) for o in side] for side in (mine, manifest.optimizers)]
    if (mine or engine.settings.loss_fn is not None) and manifest.optimizers and kinds[0] != kinds[1]:
        names = [" and ".join(kind for kind, _ in side) or "no optimizer" for side in kinds]
        difference = "other parameter groups" if names[0] == names[1] else f"{names[1]}, not {names[0]}"
        raise CheckpointError(
            f"{reader.folder} was saved with {difference}. Pass Pipeline the optimizers as they were then."
        )


def load(engine: Engine, folder: Path, missing_ok: bool) -> Any:
    world, residence, placer, device = engine.world, engine.residence, engine.placer, engine.world.device
    if missing_ok and not world.from_main((folder / format.MANIFEST).exists):
        return None
    local = [state for state in engine.anatomy.states if world.rank in residence.homes[state.index]]
    reader: _Reader

    def check() -> str:
        nonlocal reader
        reader = _Reader(folder)
        reader.check_files()
        _check_model(engine, reader)
        manifest = reader.manifest
        shared = [manifest.attributes, manifest.extra, *(optimizer.groups for optimizer in manifest.optimizers)]
        for encoded in [*shared, *(manifest.states[state.name] for state in local)]:
            reader.value(encoded)
            world.state.progress += 1
        return min(manifest.files, default="")  # each save has a name of its own

    if len(set(world.together(check))) > 1:
        raise CheckpointError(f"The hosts have different checkpoints in {folder}. All must share that folder.")
    manifest = reader.manifest
    if engine.settings.microbatches == "auto" and manifest.microbatches != placer.microbatches:
        placer.replan(placer.example, manifest.microbatches)
        local = [state for state in engine.anatomy.states if world.rank in residence.homes[state.index]]

    def install() -> None:
        for state in residence.memory.admitting(local):
            saved = reader.value(manifest.states[state.name])
            residence.install(state, saved["value"], saved["gradient"], saved["optimizers"])
            world.state.progress += 1
        for name, attributes in reader.value(manifest.attributes).items():
            if name in engine.anatomy.named:
                residence.set_attributes(name, tree.map_tensors(lambda t: t.to(device.torch), attributes))
        for optimizer, saved_optimizer in zip(residence.optimizers, manifest.optimizers, strict=False):
            for group, saved_group in zip(optimizer.param_groups, reader.value(saved_optimizer.groups), strict=True):
                group.update({key: value for key, value in saved_group.items() if key != "params"})
        if engine.settings.scaler is not None and manifest.scaler:
            engine.settings.scaler.load_state_dict(reader.value(manifest.scaler))

    world.together(install)
    engine.steps, engine.calls, engine.seed = manifest.step, manifest.calls, manifest.seed
    randomness.restore(device, reader.value(manifest.random))
    return reader.value(manifest.extra)
