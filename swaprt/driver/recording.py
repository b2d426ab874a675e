"""Rank 0 records a function for all. If it needs real weights that it lacks, the ranks that hold them lend them."""

from __future__ import annotations

import gc
from collections.abc import Collection

import torch
from torch import Tensor

from swaprt.errors import UsageError
from swaprt.model import companions
from swaprt.profiler.standins import contents
from swaprt.runtime.microbatches import Microbatch
from swaprt.split.discovery import Discovery
from swaprt.split.dry_run import DryRun
from swaprt.split.record import Record
from swaprt.state.findings import Findings
from swaprt.state.side_state import SideState
from swaprt.support import progress
from swaprt.support.signatures import BatchFunction
from swaprt.weights.lending import Loans
from swaprt.weights.store import Weights


@progress.doing("making a dry run of the model")
def record(
    weights: Weights,
    function: BatchFunction,
    microbatch: Microbatch,
    training: bool,
    opened: Collection[str],
    findings: Findings,
    pinned: Collection[str],
    replicated: bool,
    side: SideState,
    seed: int = 0,
    tentative: bool = False,
) -> Record:
    """Every rank calls this."""
    world, anatomy = weights.world, weights.anatomy
    states = {id(state.tensor): state for state in anatomy.states}
    weights.attributes.copy_to([0], weights.attributes.lasting())
    loans = Loans(weights, 0)

    def advance() -> None:
        world.state.progress += 1

    def fetch(tensor: Tensor) -> Tensor:
        if loans.has(tensor):
            return loans.fetch(tensor)
        stored = weights.source.read(states.get(id(tensor)), tensor)
        return contents(tensor) if stored is None else stored

    def discover() -> Record:
        batch, device = microbatch.build(), world.device.torch
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(training):
                return Discovery(
                    anatomy,
                    device,
                    function,
                    batch,
                    side,
                    set(opened),
                    findings,
                    fetch,
                    seed,
                    advance=advance,
                    pinned=pinned,
                    replicated=replicated,
                    tentative=tentative,
                ).record()
        finally:
            loans.end()

    made = world.gather("making a dry run", Record | None, loans.serve if world.rank else discover)[0]
    if world.rank == 0 and any(map(companions.of_module, anatomy.modules)):
        # The snapshots' views of those would keep the weights in memory. On fake tensors, no collection has aged them.
        gc.collect(2 if made is None or made.real_bytes else 1)
    if made is None or not made.visits:
        raise UsageError("The model has no layers or parameters, so there is nothing to place.")
    if training:  # each change of which weights train comes through here
        weights.origins.forget(state.name for state in anatomy.parameters if state.tensor.requires_grad)
    weights.origins.forget(anatomy.states[index].name for index in made.findings.written)
    return made


def dry_run(weights: Weights, function: BatchFunction, side: SideState, part: Microbatch) -> DryRun:
    """On this rank alone, which therefore has no real weights to offer."""
    return DryRun(weights.anatomy, weights.world.device.torch, function, part.build(), side)
