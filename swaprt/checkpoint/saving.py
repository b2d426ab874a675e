"""Writes a checkpoint. Each rank writes its own tensors, and the model is never gathered.

The files go into a new folder inside the checkpoint's. Each rank ends with a note of what it wrote.
When rank 0 has seen every note, it replaces the manifest, and only then removes the older files. The
ranks meet through the file system, so a background save needs no messages in the middle of a step.
"""

from __future__ import annotations

import json
import re
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from swaprt.checkpoint import format, shards
from swaprt.checkpoint.format import Manifest, Part, SavedOptimizer
from swaprt.errors import CheckpointError, SwaprtError
from swaprt.runtime import randomness
from swaprt.runtime.engine import Engine

DATA_FOLDER = re.compile(r"data-\d+-[0-9a-f]{8}")
VISIBLE_SECONDS = 60.0  # for a network file system to show what another host wrote
ABANDON_SECONDS = 3600.0


def describe_optimizers(engine: Engine, encode: Any) -> list[SavedOptimizer]:
    names = {id(state.tensor): state.name for state in engine.anatomy.parameters}
    return [
        SavedOptimizer(
            type(optimizer).__name__,
            [
                encode(group | {"params": [names.get(id(p)) for p in group["params"]]}, f"optimizer {number}/{index}")
                for index, group in enumerate(optimizer.param_groups)
            ],
        )
        for number, optimizer in enumerate(engine.settings.optimizers)
    ]


class Saving:
    """Every rank makes one, and later calls `finish`."""

    def __init__(self, engine: Engine, folder: Path, extra: Any, background: bool) -> None:
        self._engine, self._world, self._folder = engine, engine.world, folder
        self._tensors: list[tuple[str, Tensor]] = []
        self._error: Exception | None = None
        self._written, self._deadline = threading.Event(), time.monotonic() + ABANDON_SECONDS
        self._world.together(lambda: self._collect(extra, background))
        self._data = folder / self._world.from_main(self._prepare)
        self._thread = threading.Thread(target=self._run, args=[background], name="swaprt-save")
        if background:
            self._thread.start()  # not a daemon, so a script that ends still finishes its save
        else:
            self._write()  # here, since swapped tensors can only be fetched by this thread
            self._thread.start()

    def _encode(self, value: Any, key: str) -> Any:
        return format.encode(value, lambda *entry: self._tensors.append(entry), key)

    def _collect(self, extra: Any, copy: bool) -> None:
        engine, rank = self._engine, self._world.rank
        residence, placer, anatomy = engine.residence, engine.placer, engine.anatomy
        self._part = Part({}, {}, {}, {})
        for state in anatomy.states:
            if min(residence.homes[state.index]) == rank:
                tensor = state.tensor
                self._part.states[state.name] = {
                    "value": self._encode(tensor, state.name),
                    "gradient": self._encode(tensor.grad if state.is_parameter else None, f"{state.name}/gradient"),
                    "optimizers": self._encode(
                        [o.state.get(tensor) for o in residence.optimizers], f"{state.name}/optimizer"
                    ),
                }
        for name, changed in placer.changed_attributes().items():
            self._part.attributes[name] = self._encode(changed, f"attributes of {name}")
        if rank == 0:
            scaler = engine.settings.scaler
            self._header: tuple[Any, ...] = (
                engine.steps,
                engine.calls,
                engine.seed,
                placer.microbatches,
                describe_optimizers(engine, self._encode),
                self._encode(scaler and scaler.state_dict(), "scaler"),
                self._encode(randomness.capture(self._world.device), "random state"),
                self._encode(extra, "the argument extra"),
            )
        if copy:
            self._tensors = [(key, shards.on_host(tensor)) for key, tensor in self._tensors]
        self._copied, self._limit = copy, shards.shard_bytes(residence)

    def _prepare(self) -> str:
        """Removes what killed saves left, so that it cannot fill the disk."""
        name = f"data-{self._engine.steps}-{secrets.token_hex(4)}"
        with shards.writing(self._folder):
            if (self._folder / format.MANIFEST).exists():
                try:
                    self._remove_all_but(format.read_manifest(self._folder).files)
                except CheckpointError as error:
                    raise CheckpointError(f"Nothing was saved, since it would replace what is there. {error}") from None
            else:
                self._remove_all_but(())
            (self._folder / name).mkdir(parents=True)
        return name

    def _remove_all_but(self, files: Iterable[str]) -> None:
        used = {Path(file).parts[0] for file in files}
        for path in self._folder.glob("data-*"):
            if DATA_FOLDER.fullmatch(path.name) and path.name not in used:
                shutil.rmtree(path, ignore_errors=True)

    def _write(self) -> None:
        rank, part = self._world.rank, self._part
        tensors = ((key, tensor if self._copied else shards.on_host(tensor)) for key, tensor in self._tensors)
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
                raise CheckpointError(
                    f"Rank {missing[0]}'s files are not in {self._folder}. All hosts must share that folder."
                )
            time.sleep(0.005)
        whole = Part({}, {}, {}, {})
        for note in notes:
            for field, entries in vars(msgspec.convert(json.loads(note.read_text()), Part)).items():
                getattr(whole, field).update(entries)
            note.unlink()
        format.sync(self._folder)
        format.write_manifest(
            self._folder, Manifest(*[*vars(whole).values(), *self._header]), self._data / "manifest.part"
        )
        self._remove_all_but(whole.files)

    def _raise(self) -> None:
        if self._error is not None:
            raise self._error

    def finish(self) -> None:
        self._written.wait()
        try:
            self._world.together(self._raise)
            self._deadline = time.monotonic() + VISIBLE_SECONDS
            self._thread.join()
            self._world.together(self._raise)
        except SwaprtError:
            self._deadline = 0.0
            self._thread.join()
            if self._world.rank == 0:
                self._discard()
            raise

    def _discard(self) -> None:
        committed = (self._folder / format.MANIFEST).exists()
        self._remove_all_but(format.read_manifest(self._folder).files if committed else ())
