"""Writes the weights alone, in the layout that Hugging Face libraries read. Each rank writes its own."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from swaprt.checkpoint import shards
from swaprt.errors import CheckpointError
from swaprt.weights.files import INDEX, SINGLE
from swaprt.weights.store import Weights

_EARLIER = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Shard(NamedTuple):
    file: str
    keys: list[str]
    size: int


def export(weights: Weights, folder: Path) -> None:
    world, model = weights.world, weights.anatomy.model
    draft = folder / world.from_main("naming an export", str, lambda: f".export-{secrets.token_hex(4)}")
    weights.attributes.copy_to([0], weights.attributes.lasting())
    conventions, needed = weights.source.conventions, set(weights.source.conventions.needed_to_describe())
    described = [state for state in weights.anatomy.states if not needed.isdisjoint(state.names)]
    gathered = weights.gather(described)
    writers = {id(state.tensor): min(weights.holders[state.index]) for state in weights.anatomy.states}

    def write() -> list[Shard]:
        entries = model.state_dict(keep_vars=True).items()
        own = [(key, t) for key, t in entries if isinstance(t, Tensor) and writers.get(id(t), 0) == world.rank]
        tensors, written = ((conventions.exported_key(key), shards.on_host(tensor)) for key, tensor in own), []
        with shards.writing(folder):
            draft.mkdir(parents=True, exist_ok=True)
            for path, shard in shards.write_shards(
                tensors, lambda n: draft / f"{world.rank}-{n}", shards.shard_bytes(weights)
            ):
                written.append(Shard(path.name, list(shard), sum(tensor.nbytes for tensor in shard.values())))
                world.state.progress += 1
        return written

    def describe() -> list[str]:
        """A library may look for the weights in the model."""
        with contextlib.ExitStack() as stack:
            for state in described:
                stack.callback(state.rebind, state.tensor)
                copy = gathered[state.index]
                state.rebind(nn.Parameter(copy, state.tensor.requires_grad) if state.is_parameter else copy)
            return conventions.describe(draft, {name: gathered[s.index] for s in described for name in s.names})

    def publish(files: list[Shard]) -> None:
        if not all((draft / name).exists() for name, _, _ in files):
            raise CheckpointError(f"Some ranks' files are not in {folder}. All hosts must share that folder.")
        count = len(files)
        names = [SINGLE] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        with shards.writing(folder):
            for (temporary, _, _), name in zip(files, names, strict=True):
                (draft / temporary).rename(draft / name)
            if count > 1:
                weight_map = {key: name for (_, keys, _), name in zip(files, names, strict=True) for key in keys}
                metadata = {"total_size": sum(size for _, _, size in files)}
                (draft / INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=1))
            unwanted = describe()
            for path in folder.iterdir():
                if _EARLIER.fullmatch(path.name) or path.name in unwanted:  # a reader could mix them up with the new
                    path.unlink()
            for path in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == INDEX):
                (target := folder / path.relative_to(draft)).parent.mkdir(exist_ok=True)
                path.replace(target)

    try:
        files = [file for share in world.gather("writing an export", list[Shard], write) for file in share]
        world.from_main("publishing an export", None, lambda: publish(files))
    finally:
        if world.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
