"""Writes a checkpoint. Each rank writes its own tensors, and the model is never gathered.

The files go into a new folder inside the checkpoint's. Each rank ends with a note of what it wrote.
When rank 0 has seen every note, it replaces the manifest, and only then removes the older files. The
ranks meet through the file system, so a background save needs no messages in the middle of a step.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from swaprt.checkpoint import format, shards
from swaprt.checkpoint.export import recipe_for_export
from swaprt.checkpoint.format import Manifest, Part, Position, SavedOptimizer
from swaprt.errors import CheckpointError, SwaprtError
from swaprt.loading.files import on_host
from swaprt.model import randomness
from swaprt.weights import train_state
from swaprt.weights.average import MovingAverage
from swaprt.weights.optimizers import general_state, parameters_of, placed
from swaprt.weights.store import Weights

VISIBLE_SECONDS = 60.0  # for a network file system to show what another host wrote
ABANDON_SECONDS = 3600.0
_SUFFIXES = {"value": "", "gradient": "/gradient", "optimizers": "/optimizer"}  # of tensors' keys, by field


class Run(NamedTuple):
    """What a checkpoint holds besides the weights and the optimizers."""

    position: Position
    microbatches: int
    extra: object
    frozen: bool  # whether it holds the weights that were never trained


def outside_parameters(weights: Weights, optimizer: Optimizer) -> list[Tensor | None]:
    """With None for a weight of another pipeline, whose own checkpoints have its state."""
    own = {id(state.tensor) for state in weights.anatomy.parameters}
    return [None if p in placed else p for p in parameters_of(optimizer) if id(p) not in own]


def describe_optimizers(weights: Weights, encode: Callable[[object, str], object]) -> list[SavedOptimizer]:
    names = {id(state.tensor): state.name for state in weights.anatomy.parameters}
    described = []
    for number, optimizer in enumerate(weights.optimizers):
        groups = [group | {"params": [names.get(id(p)) for p in group["params"]]} for group in optimizer.param_groups]
        encoded = [encode(group, f"optimizer {number}/{index}") for index, group in enumerate(groups)]
        entries = [None if p is None else optimizer.state.get(p) for p in outside_parameters(weights, optimizer)]
        general = general_state(optimizer)
        outside = encode([*entries, general] if general else entries, f"outside {number}")
        described.append(SavedOptimizer(type(optimizer).__name__, encoded, outside))
    return described


class Saving:
    """Every rank makes one, and later calls `finish`."""

    def __init__(self, weights: Weights, scaler: GradScaler | None, run: Run, folder: Path, background: bool) -> None:
        self._world, self._folder = weights.world, folder
        self._tensors: list[tuple[str, Tensor]] = []
        self._error: Exception | None = None
        self._written, self._deadline = threading.Event(), time.monotonic() + ABANDON_SECONDS
        self._keys = weights.attributes.lasting()
        own = list(filter(weights.speaks_for, weights.anatomy.states))
        self._left_out = set() if run.frozen else weights.origins.unchanged(own, weights.contents)
        self._world.together("collecting a checkpoint", lambda: self._collect(weights, scaler, run, background))
        self._data = folder / self._world.from_main("making its folder", str, lambda: self._prepare(run.position.step))
        self._thread = threading.Thread(target=self._run, args=[background], name="swaprt-save")
        if background:
            self._thread.start()  # not a daemon, so a script that ends still finishes its save
        else:
            self._write()  # here, since swapped tensors can only be fetched by this thread
            self._thread.start()

    def _encode(self, value: object, key: str) -> Any:
        return format.encode(value, lambda *entry: self._tensors.append(entry), key)

    def _collect(self, weights: Weights, scaler: GradScaler | None, run: Run, copy: bool) -> None:
        if any(isinstance(optimizer, MovingAverage) and optimizer.applied for optimizer in weights.optimizers):
            raise CheckpointError("An average is applied. Call pipe.save outside that `with`, or pipe.export in it.")
        self._part = Part({}, {}, {}, {})
        for state in filter(weights.speaks_for, weights.anatomy.states):
            if state in self._left_out:
                self._part.left_out[state.name] = format.describe("", on_host(weights.contents(state.tensor)))
                self._world.state.progress += 1
                continue
            own = train_state.read(state, list(weights.optimizers))._asdict()
            self._part.states[state.name] = {
                field: self._encode(own[field], state.name + suffix) for field, suffix in _SUFFIXES.items()
            }
        own_keys = [key for key in self._keys if self._world.rank == min(weights.attributes.holders[key])]
        for (module, name), frozen in weights.attributes.freezer().read(own_keys).items():
            self._part.attributes[f"{module}:{name}"] = self._encode((module, name, frozen), f"{module}:{name}")
        if self._world.rank == 0:
            self._header: tuple[Any, ...] = (
                *run.position,
                run.microbatches,
                describe_optimizers(weights, self._encode),
                self._encode(scaler and scaler.state_dict(), "scaler"),
                self._encode(randomness.capture(self._world.device), "random state"),
                self._encode(run.extra, "the argument extra"),
                sorted(weights.origins.trained),
                recipe_for_export(weights),
            )
        if copy:
            self._tensors = [(key, on_host(tensor)) for key, tensor in self._tensors]
        self._copied, self._limit = copy, shards.shard_bytes(weights)

    def _prepare(self, step: int) -> str:
        """Removes what killed saves left, so that it cannot fill the disk."""
        name = f"data-{step}-{secrets.token_hex(4)}"
        with shards.writing(self._folder):
            try:
                self._remove_unused()
            except CheckpointError as error:
                raise CheckpointError(f"Nothing was saved, since it would replace what is there. {error}") from None
            (self._folder / name).mkdir(parents=True)
            (self._folder / name / format.UNFINISHED).touch()
        return name

    def _remove_unused(self, files: Iterable[str] | None = None) -> None:
        if files is None:
            files = format.read_manifest(self._folder).files if format.holds_checkpoint(self._folder) else ()
        used = {Path(file).parts[0] for file in files}
        for path in self._folder.glob("data-*"):
            if format.DATA_FOLDER.fullmatch(path.name) and path.name not in used:
                with contextlib.suppress(OSError):
                    for shard in path.glob("*.safetensors"):  # first, so that what a kill leaves is still marked
                        shard.unlink()
                shutil.rmtree(path, ignore_errors=True)

    def _write(self) -> None:
        rank, part = self._world.rank, self._part
        tensors = ((key, tensor if self._copied else on_host(tensor)) for key, tensor in self._tensors)
        try:
            with shards.writing(self._folder):
                self._data.mkdir(parents=True, exist_ok=True)
                for path, shard in shards.write_shards(
                    tensors, lambda n: self._data / f"rank-{rank}-{n}.safetensors", self._limit
                ):
                    file = f"{self._data.name}/{path.name}"
                    part.files[file] = path.stat().st_size
                    part.tensors |= {key: format.describe(file, tensor) for key, tensor in shard.items()}
                    self._world.state.progress += 1
                note = self._data / f"rank-{rank}.json"
                format.write_whole(note, json.dumps(msgspec.to_builtins(part)), note.with_suffix(".part"))
        except Exception as error:
            self._error = error
        self._tensors = []
        self._written.set()

    def _run(self, background: bool) -> None:
        if background:
            self._write()
        if self._error is None and self._world.rank == 0:
            try:
                with shards.writing(self._folder):
                    self._commit()
            except SwaprtError as error:
                self._error = error
        if background and self._error is not None:
            print(f"swaprt: a save in the background failed. {self._error}", file=sys.stderr, flush=True)

    def _commit(self) -> None:
        notes = [self._data / f"rank-{rank}.json" for rank in range(self._world.size)]
        while missing := [rank for rank, note in enumerate(notes) if not note.exists()]:
            if time.monotonic() > self._deadline:
                cause = "All hosts must share that folder." if self._deadline else "The last whole checkpoint stays."
                raise CheckpointError(f"Rank {missing[0]}'s files are not in {self._folder}. {cause}")
            time.sleep(0.005)
        whole = Part({}, {}, {}, {})
        for note in notes:
            for field, entries in vars(msgspec.convert(json.loads(note.read_text()), Part)).items():
                getattr(whole, field).update(entries)
            note.unlink()
        format.sync(self._folder)
        manifest = Manifest(
            whole.files, whole.tensors, whole.states, whole.attributes, *self._header, left_out=whole.left_out
        )
        format.write_manifest(self._folder, manifest, self._data / "manifest.part")
        (self._data / format.UNFINISHED).unlink()
        self._remove_unused(whole.files)

    def _raise(self) -> None:
        if self._error is not None:
            raise self._error

    def abandon(self) -> None:
        """A worker is lost, and maybe its part with it. The last whole checkpoint stays."""
        self._deadline = 0.0
        self._thread.join()

    def finish(self) -> None:
        self._written.wait()
        try:
            self._world.together("writing a checkpoint", self._raise)
            self._deadline = time.monotonic() + VISIBLE_SECONDS
            self._thread.join()
            self._world.together("committing a checkpoint", self._raise)
        except SwaprtError:
            self.abandon()
            if self._world.rank == 0:
                self._remove_unused()
            raise
