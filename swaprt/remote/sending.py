"""Gives the workers their copy of one of the script's models, with its code as the script has patched it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection

import torch
from torch import nn

from swaprt.devices import host
from swaprt.loading import deferral
from swaprt.model import companions
from swaprt.remote import crew, handles, patched, tensors
from swaprt.remote.cargo import Cargo
from swaprt.remote.models import SplitModel
from swaprt.remote.tensors import Memory
from swaprt.support import private, progress


@progress.doing("sending the model to the workers")
def send(module: nn.Module, with_state: Collection[int]) -> SplitModel:
    """Weights that have optimizer state move with it, so they start in this process."""
    link, load = crew.get(), Cargo()
    paths = link.everywhere(_compare_code, list(sys.path), os.getcwd(), patched.survey(module))
    load.number, hollow = handles.give(load, handles.reserve()), _hollow(module, with_state)
    values, own = patched.read(paths), SplitModel(module, load)
    link.note(_start_cargo, load.number)
    quiet = {id(t) for m in own.modules for t in (*m.buffers(False), *companions.of_module(m))} | hollow.keys()
    quiet |= {id(private.buffer_names(inner)) for inner in own.modules}
    owners, by_value = patched.code_owners(module), patched.functions_among(values)
    data = load.pack((module, values), hollow, quiet, owners, by_value) if link.has_workers else b""
    with link.request(_receive, load, handles.give(own, handles.reserve()), data):
        crew.agreeing("receiving the model", lambda: None)
    return own


def _compare_code(path: list[str], folder: str, survey: patched.Survey) -> set[patched.Path]:
    world = crew.get().world

    def own() -> list[patched.Path]:
        if world.is_main:
            return []
        sys.path[:] = path
        with contextlib.suppress(OSError):  # another host may not have it
            os.chdir(folder)
        return patched.differences(survey)

    with world.transport.unhurried():
        shares = crew.together("splitting a model", lambda: world.gather("importing it", list[tuple[str, ...]], own))
    return set[patched.Path]().union(*shares)


def _hollow(module: nn.Module, with_state: Collection[int]) -> dict[int, Memory]:
    """The tensors that travel without their values. A deferred one that no worker could compute is read here."""
    weights = [
        weight for weight in module.parameters() if private.has_own_memory(weight) and weight.layout is torch.strided
    ]
    beside = [tensor for inner in module.modules() for tensor in companions.of_module(inner)]
    for buffer in module.buffers():
        deferral.load(buffer)
    for tensor in (*weights, *beside):
        pending = deferral.still_pending(tensor)
        if pending is not None and (id(tensor) in with_state or not tensors.lies_in_files(pending)):
            if isinstance(tensor, nn.Parameter) and not companions.scales(tensor):
                pending.values = pending.result.compute().cpu()
            deferral.load(tensor)
    with private.no_torch_function():
        keys = {id(t): (private.storage_id(t), t.shape, t.dtype, id(t) * t.is_meta) for t in (*weights, *beside)}
    memories = {keys[id(t)]: Memory(t) for t in (*weights, *(own for own in beside if deferral.pending_of(own)))}
    return {identity: memories[key] for identity, key in keys.items() if key in memories}


def _start_cargo(number: int) -> None:
    handles.keep(number, Cargo())


def _receive(load: Cargo, number: int, data: bytes) -> None:
    def unpack() -> None:
        with torch.inference_mode(False), host.no_collections():
            module, values = load.unpack(data)
        patched.write(values)
        handles.keep(number, SplitModel(module, load))
        own = set(map(id, module.parameters()))
        load.outside = [tensor for tensor in load.outside if id(tensor) not in own]

    crew.agreeing("receiving the model", unpack)
