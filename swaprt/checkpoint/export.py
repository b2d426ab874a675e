"""Writes the weights alone, in the layout that Hugging Face libraries read. Each rank writes its own."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from swaprt.checkpoint import shards
from swaprt.checkpoint.format import Export
from swaprt.checkpoint.reading import Reader
from swaprt.errors import CheckpointError
from swaprt.loading.conventions import Conventions
from swaprt.loading.files import INDEX, SINGLE, on_host
from swaprt.model import companions
from swaprt.model.anatomy import State
from swaprt.weights.store import Weights

_EARLIER = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Shard(NamedTuple):
    file: str
    keys: list[str]
    size: int


def _draft_name() -> str:
    return f".export-{secrets.token_hex(4)}"


def _write(draft: Path, writer: int, tensors: Iterable[tuple[str, Tensor]], limit: int) -> list[Shard]:
    with shards.writing(draft.parent):
        draft.mkdir(parents=True, exist_ok=True)
        written = shards.write_shards(tensors, lambda number: draft / f"{writer}-{number}", limit)
        return [Shard(path.name, list(own), sum(tensor.nbytes for tensor in own.values())) for path, own in written]


def _publish(draft: Path, files: list[Shard], single: str, describe: Callable[[], list[str]]) -> None:
    folder, count = draft.parent, len(files)
    if not all((draft / name).exists() for name, _, _ in files):
        raise CheckpointError(f"Some ranks' files are not in {folder}. All hosts must share that folder.")
    names = [single] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    with shards.writing(folder):
        for (temporary, _, _), name in zip(files, names, strict=True):
            (draft / temporary).rename(draft / name)
        if count > 1:
            weight_map = {key: name for (_, keys, _), name in zip(files, names, strict=True) for key in keys}
            metadata = {"total_size": sum(size for _, _, size in files)}
            (draft / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=1))
        unwanted = describe()
        for path in folder.iterdir() if files and single == SINGLE else ():  # an adapter may lie beside its base
            if _EARLIER.fullmatch(path.name) or path.name in unwanted:  # a reader could mix them up with the new
                path.unlink()
        for path in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == INDEX):
            (target := folder / path.relative_to(draft)).parent.mkdir(exist_ok=True)
            path.replace(target)


def export(weights: Weights, conventions: Conventions, folder: Path) -> None:
    """Of the model, or the part of it, that the `conventions` are for. Every rank calls this."""
    world = weights.world
    states = {id(piece): state for state in weights.anatomy.states for piece in companions.pieces(state)}
    draft = folder / world.from_main("naming an export", str, _draft_name)
    weights.attributes.copy_to([0], weights.attributes.lasting())
    entries = conventions.model.state_dict(keep_vars=True)
    described = {
        name: states[id(entries[name])] for name in conventions.needed_to_describe() if id(entries.get(name)) in states
    }
    copies = weights.gather(list(dict.fromkeys(described.values())))
    gathered = {state.index: copies[id(state.tensor)] for state in described.values() if world.rank == 0}

    # A portion is made by the first holder of its largest weight, which borrows any that it lacks.
    portions, lacking = [], [list[State]() for _ in range(world.size)]
    for portion in conventions.portions():
        needed = [states[id(tensor)] for tensor in portion.tensors if id(tensor) in states]
        writer = min(weights.holders[max(needed, key=lambda state: state.tensor.numel()).index]) if needed else 0
        portions += [portion] * (writer == world.rank)
        lacking[writer] += [state for state in needed if writer not in weights.holders[state.index]]
    borrowed = {id(tensor): copy for rank, own in enumerate(lacking) for tensor, copy in weights.borrow([rank], own)}

    def values(tensor: Tensor) -> Tensor:
        world.state.progress += 1
        return on_host(borrowed.get(id(tensor), tensor))

    def write() -> list[Shard]:
        tensors = (entry for portion in portions for entry in portion.make(values).items())
        return _write(draft, world.rank, tensors, shards.shard_bytes(weights))

    def describe() -> list[str]:
        """A library may look for the weights in the model."""
        with contextlib.ExitStack() as stack:
            for state in set(described.values()):
                stack.callback(state.rebind, state.tensor)
                copy = gathered[state.index]
                state.rebind(nn.Parameter(copy, state.tensor.requires_grad) if state.is_parameter else copy)
            return conventions.describe(draft, {name: gathered[state.index] for name, state in described.items()})

    try:
        files = [file for share in world.gather("writing an export", list[Shard], write) for file in share]
        world.from_main("publishing an export", None, lambda: _publish(draft, files, SINGLE, describe))
    finally:
        if world.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def recipe_for_export(weights: Weights) -> Export | None:
    """A checkpoint must not fail because a library cannot describe the model."""
    conventions, names = weights.source.conventions, {id(s.tensor): s.name for s in weights.anatomy.states}
    with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder:
        keys = {key: names[id(tensor)] for key, tensor in conventions.entries().items() if id(tensor) in names}
        conventions.describe(Path(folder), {})
        return Export(conventions.file, keys, {path.name: path.read_text() for path in Path(folder).glob("*.json")})
    return None


def export_checkpoint(checkpoint: Path, folder: Path) -> list[str]:
    """In one process, a shard at a time. Returns the names of the weights that the checkpoint has left out."""
    reader = Reader(checkpoint)
    reader.check_files()
    manifest = reader.manifest
    recipe = manifest.export or Export(SINGLE, {name: name for name in manifest.states}, {})
    missing = [key for key, name in recipe.keys.items() if name not in manifest.states]
    draft = folder / _draft_name()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        return ((key, reader.tensor(name)) for key, name in recipe.keys.items() if name in manifest.states)

    def describe() -> list[str]:
        """With a configuration, a library would start the missing weights at random."""
        for name, text in () if missing else recipe.texts.items():
            (draft / Path(name).name).write_text(text)
        return []

    try:
        files = _write(draft, 0, tensors(), shards.SHARD_BYTES if recipe.file == SINGLE else 1 << 62)
        _publish(draft, files, Path(recipe.file).name, describe)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return missing
