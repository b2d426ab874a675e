"""Wires a pipeline together, in order: checks, weights, costs, the first plan, its deployment, calibration."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import nn

from swaprt.batching.dependence import warn_if_dividing_matters
from swaprt.batching.ordering import Ordering
from swaprt.batching.padding import trimming
from swaprt.batching.parts.choosing import Parts
from swaprt.batching.tiles import Tiling
from swaprt.checkpoint.reading import as_weights, is_checkpoint
from swaprt.comm import transactions
from swaprt.comm.failures import over_budget_as_out_of_memory
from swaprt.comm.world import World
from swaprt.compat import splits
from swaprt.compat.device_maps import refuse_device_map
from swaprt.compat.install import Compatibility
from swaprt.devices import gpus, host
from swaprt.driver import hardware
from swaprt.driver.cache_keys import CacheKeys
from swaprt.driver.calls import Calls
from swaprt.driver.costs import Costs, gradient_bytes
from swaprt.driver.driver import Driver
from swaprt.driver.planner import Planner
from swaprt.driver.replicating import plan_with_replicas
from swaprt.driver.settings import Settings, resolve
from swaprt.errors import OutOfStepError, OverBudgetError, UsageError
from swaprt.loading.files import list_tensors, locate
from swaprt.loading.libraries import choose_kernels, conventions_of
from swaprt.loading.source import Source
from swaprt.model.absent import is_away
from swaprt.model.anatomy import Anatomy
from swaprt.model.randomness import draw_seed
from swaprt.own_calls.calls import OwnCalls
from swaprt.plan.plan import Plan
from swaprt.plan.problem import Host, Rank
from swaprt.profiler import optimizers
from swaprt.resilience import survival
from swaprt.resilience.recovery import redundancy
from swaprt.resilience.repeating import Repeating
from swaprt.runtime.compiling import Compiler
from swaprt.runtime.microbatches import Microbatches, batch_size, is_ambiguous, refuse_graphs
from swaprt.state import iterators
from swaprt.state.findings import Findings
from swaprt.support import private, progress, tree
from swaprt.support.sizes import format_bytes
from swaprt.swap.memory import Memory
from swaprt.weights import sharding
from swaprt.weights.attributes import pick_up
from swaprt.weights.masters import keep_masters
from swaprt.weights.optimizers import Optimizers, inseparable
from swaprt.weights.store import Weights

# Until the swap tier is measured.
SWAP_BANDWIDTH = 1.2e10  # between a GPU and its host
HOST_BANDWIDTH = 4.8e10  # for all of its GPUs together
DISK_BANDWIDTH = 1e9
FASTEST_PCIE = 6.4e10  # a link between GPUs that is no faster goes the same way as what they swap


@dataclass
class Preview:
    """Set by `swaprt plan`: the first pipeline is planned for these devices, and never built."""

    hardware: hardware.Hardware
    memory: int
    hosts: list[str]
    show: Callable[[Plan], NoReturn]
    host_memory: int | None = None
    swap_bandwidth: float = SWAP_BANDWIDTH
    host_bandwidth: float = HOST_BANDWIDTH
    disk_bandwidth: float = DISK_BANDWIDTH


preview: Preview | None = None
has_split = False  # this process, some model
_split_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def call_model(model: nn.Module, arguments: Any) -> Any:
    args, kwargs = arguments
    return model(*args, **kwargs)


def _as_arguments(example: Any) -> Any:
    """An example for a pipeline without a loss function, in the form that `pipe(...)` takes."""
    if isinstance(example, Microbatches):
        return Microbatches(map(_as_arguments, example))
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if type(example) in (tuple, list) else (example,), {}


def as_a_batch(arguments: Any) -> Any:
    """Arguments that share no batch axis, as an image model's positions do not, stay whole."""
    return (
        arguments if isinstance(arguments, Microbatches) or not is_ambiguous(arguments) else Microbatches([arguments])
    )


@dataclass
class Assembly:
    driver: Driver
    weights: Weights
    calls: Calls
    own_calls: OwnCalls
    parts: Parts


def _assemble(driver: Driver, weights: Weights) -> Assembly:
    calls, parts = Calls(driver, weights), Parts(driver, weights)
    own_calls = OwnCalls(calls)
    calls.features += trimming.features_for(driver, weights)
    calls.features += [Ordering(driver, weights), parts, own_calls, Repeating(driver, weights.world)]
    return Assembly(driver, weights, calls, own_calls, parts)


def build(
    world: World, model: nn.Module, example: object, settings: Settings, cleanup: contextlib.ExitStack
) -> Assembly:
    global has_split
    if isinstance(model, nn.Module) and (backend := cleanup.enter_context(private.uncompiled(model))) is not None:
        settings = replace(
            settings, compile=settings.compile or {"backend": backend}
        )  # its layers are compiled instead
    with progress.doing("splitting the model"), host.no_full_collections():
        assembly = _build(world, model, example, settings, cleanup)
    if world.relay is None:
        cleanup.enter_context(world.interrupts.putting_off())
    has_split = True
    return assembly


def _build(
    world: World, model: nn.Module, example: object, settings: Settings, cleanup: contextlib.ExitStack
) -> Assembly:
    number, size = next(world.pipeline_numbers), len(preview.hosts) if preview else world.size
    anatomy: Anatomy
    pins: dict[str, int]
    source: Source
    memory: Memory

    def check() -> int:
        nonlocal anatomy, pins, source, memory
        settings.check(model, size)
        refuse_device_map(model)
        if settings.redundancy and world.size > 1:
            _check_redundancy(world)
        try:
            batch_size(example if settings.loss_fn else as_a_batch(_as_arguments(example)))
        except UsageError as error:
            raise UsageError(f"The example will not do. {error}") from None
        if settings.loss_fn is not None and size > 1:
            refuse_graphs(example)
        choose_kernels(model, world.device.torch)
        anatomy = Anatomy(model)
        if not _split_modules.isdisjoint(anatomy.modules):
            raise UsageError("This model, or a part of it, is already in a Pipeline. Close that one first.")
        pins = resolve(settings.placement, anatomy, size // settings.replicas)
        if settings.may_split(size):
            _refuse_shared_memory(anatomy)
        source = Source(anatomy, draw_seed(), conventions_of(model))
        memory = Memory(world, anatomy, settings.swap_dir)
        source.unread.take_over()
        cleanup.callback(source.unread.give_back)
        if not preview:
            source.conventions.start()
            if settings.weights is not None:
                path = locate(settings.weights)
                found = as_weights(path, anatomy) if is_checkpoint(path) else list_tensors(path, source.files)
                source.lasting = not is_checkpoint(path)  # a later save replaces a checkpoint
                source.use(settings.weights, path, found)
                if source.settle_ties(settings.optimizers):
                    source.unread.give_back()
                    source.forget_files()
                    return check()
            source.fill_buffers()
            for metric in anatomy.metrics:
                metric.to(world.device.torch)
            _warn_of_copies(world, anatomy)
            gpus.warn_of_other_contexts(world.device.torch)
        shapes = [(state.name, tuple(state.tensor.shape), state.tensor.dtype) for state in anatomy.states]
        shared: tuple[object, ...] = settings.microbatches, settings.schedule, settings.replicas, settings.deterministic
        shared += (
            settings.master_weights,
            settings.picks_replicas,
            settings.redundancy,
            settings.recompute,
            settings.padding,
        )
        shared += (settings.loss_fn is None, settings.weights is None, bool(settings.scaler), len(settings.optimizers))
        return zlib.crc32(
            repr((shapes, sorted(pins.items()), shared, sorted(map(repr, settings.reduce.items())))).encode()
        )

    inherited = pick_up(world, model)
    with world.call("Pipeline()", int, check, number) as digests:
        if len(set(digests)) > 1:
            raise OutOfStepError(
                "The ranks built different models, gave Pipeline different arguments, or differ in "
                "torch.use_deterministic_algorithms. They must all agree."
            )
        function, example = (
            (settings.loss_fn, example) if settings.loss_fn else (call_model, as_a_batch(_as_arguments(example)))
        )
        if settings.redundancy and world.size > 1:
            survival.start(world)  # first, so that links are opened only once
        source.seed = world.from_main("drawing a seed for the weights", int, draw_seed)
        registry = Optimizers(anatomy, settings.optimizers)
        registry.inherit(world, in_use=settings.training and not settings.optimizers)
        weights = Weights(world, anatomy, registry, source, memory)
        sharding.make_whole(weights, registry.all)  # an earlier pipeline may have ended in an error
        if settings.master_weights:
            cleanup.enter_context(keep_masters((state.tensor for state in anatomy.parameters), settings.optimizers))
        cleanup.callback(memory.close)
        cleanup.enter_context(iterators.guarding(anatomy, lambda: world.in_call))
        weights.attributes.holders |= inherited
        cleanup.callback(weights.attributes.close)
        in_files = frozenset(state.index for state in anatomy.parameters if source.rereader(state))
        costs = replace(_costs(world, anatomy, settings, registry, example), in_files=in_files)
        memory.pinnable = costs.host.pinnable * world.device.asynchronous
        planner = Planner(number, weights, costs, function, trimming.divider_for(settings))
        planner.remedies.append(tiling := Tiling(world))
        cleanup.callback(tiling.remove)
        with over_budget_as_out_of_memory():
            known = Findings(watched=frozenset(inherited), scripted=settings.recompute == "script")
            blueprint = plan_with_replicas(planner, example, pins, known)
        if blueprint.plan.swaps:
            world.together("looking for room on the host", lambda: _check_host(blueprint.plan, settings, memory, world))
        if preview is not None:
            preview.show(blueprint.plan)
        weights.shares = costs.shares(blueprint.mesh)
        cache_keys = cleanup.enter_context(contextlib.closing(CacheKeys(anatomy, world.device.torch)))
        cleanup.callback(world.agent.tell, "closed", number)
        driver = Driver(planner, weights, cache_keys, blueprint)
        if settings.compile is not False:
            options = {} if settings.compile is True else settings.compile
            driver.runner.compiler = Compiler(anatomy, options, world.device.asynchronous)
        host.return_freed_memory()  # of the copies of weights that this rank does not hold
        world.device.start_counting(sum(state.tensor.numel() * state.tensor.itemsize for state in weights.local()))
        assembly = _assemble(driver, weights)
        cleanup.enter_context(Compatibility(driver, weights, assembly.own_calls))
        external = driver.runner.external
        has_copies = world.size > 1 and world.relay is None  # of weights outside the model, each with a script
        if has_copies:
            cleanup.enter_context(external.refuse_training())
        _split_modules.update(anatomy.modules)
        cleanup.callback(_split_modules.difference_update, anatomy.modules)
        if blueprint.mesh.stages > 1 or driver.plan.swaps:
            driver.calibrate()
        source.forget_files()
        assembly.calls.warned = warn_if_dividing_matters(driver, weights)
        for feature in assembly.calls.features:
            feature.start(example)
        if has_copies:
            world.together("looking for weights outside the model", lambda: external.refuse(*settings.optimizers))
    if settings.redundancy and world.size > 1:
        with progress.doing("mirroring the weights"):
            cleanup.enter_context(redundancy(driver, weights, assembly.own_calls, lambda: len(splits.living) == 1))
    return assembly


def _check_host(plan: Plan, settings: Settings, memory: Memory, world: World) -> None:
    """A preview knows no disk, so it counts on one only if the script names a folder."""
    if preview is None:
        folder = memory.folder()
        room, where = memory.pinnable + shutil.disk_usage(folder).free, f"in its memory and in {folder}"
    elif preview.host_memory is not None and settings.swap_dir is None:
        room, where = preview.host_memory, "in its memory"
    else:
        return
    if plan.disk_bytes > room:
        raise OverBudgetError(
            f"The plan swaps {format_bytes(plan.disk_bytes)} to the host, which has room for {format_bytes(room)} "
            f"{where}. Use more host memory, or set swap_dir to a disk with more room. LoRA needs far less."
        )


def _check_redundancy(world: World) -> None:
    if not world.launched:
        raise UsageError(
            "redundancy needs swaprt launch or swaprt run. torchrun's agent, like srun, ends all workers when one dies."
        )
    if transactions.current is not None:
        raise UsageError("Only one Pipeline at a time can have redundancy. Close the other one first.")


def _warn_of_copies(world: World, anatomy: Anatomy) -> None:
    """Until the layers are placed, each rank has the whole model on the host."""
    ranks, tensors = world.hosts.count(world.hosts[world.rank]), [state.tensor for state in anatomy.states]
    one_copy = sum(t.numel() * t.itemsize for t in tensors if t.is_cpu and not is_away(t))
    first_here = world.hosts.index(world.hosts[world.rank]) == world.rank
    if first_here and ranks > 1 and ranks * one_copy > (free := host.free_bytes()):
        warnings.warn(
            f"The {ranks} ranks on this host each loaded the whole model, {format_bytes(ranks * one_copy)} in all, and "
            f"only {format_bytes(free)} is left. Load it under swaprt.deferred(), or build it on the "
            "meta device and pass Pipeline weights=, so that each rank reads only its own layers.",
            stacklevel=2,
        )


def _refuse_shared_memory(anatomy: Anatomy) -> None:
    for one, other in anatomy.overlapping():
        if one.tensor.requires_grad or other.tensor.requires_grad:
            raise UsageError(
                f"{one.name} and {other.name} are two tensors in the same memory, and would drift apart on different "
                "ranks. Tie them by using one Parameter in both places."
            )


@progress.doing("measuring the devices")
def _costs(world: World, anatomy: Anatomy, settings: Settings, registry: Optimizers, example: object) -> Costs:
    device = world.device
    world.transport.open_usual_links()
    if preview is None and world not in hardware.known:
        hardware.known[world] = hardware.measure(world)
    machines, hosts = (preview.hardware, preview.hosts) if preview else (hardware.known[world], world.hosts)
    traits = world.from_main(
        "trying the optimizers",
        list[optimizers.Traits],
        lambda: [optimizers.study(optimizer, device, machines.rates.overlapped) for optimizer in registry.all],
    )
    for entry, found in zip(registry.entries, traits, strict=True):
        optimizer, entry.traits = entry.optimizer, found
        found.streamable &= registry.is_exclusive(optimizer)  # or two pipelines would both take over its step
        if found.separable is False and entry.in_use and settings.may_split(len(hosts)):
            raise inseparable(optimizer)
        if preview is not None:  # Adam's step moves about four bytes for each byte that it keeps
            largest = max(optimizer.param_groups[0]["params"], key=torch.numel, default=torch.empty(1))
            found.seconds = 4 * (2 + found.state_bytes(0, largest) / gradient_bytes(largest)) / machines.rates.bandwidth
    here = [
        state.tensor for state in anatomy.states if not is_away(state.tensor) and state.tensor.device == device.torch
    ]
    free = world.free_bytes() + sum(t.numel() * t.itemsize for t in here)
    budgets = world.exchange("sharing budgets", int, settings.memory_budget or free)
    if preview is not None:
        budgets = [settings.memory_budget or preview.memory] * len(hosts)
    ranks = list(map(Rank, budgets, machines.speeds, hosts))
    batch = list(example) if isinstance(example, Microbatches) else example
    batch_bytes = sum(t.numel() * t.itemsize for t in tree.tensors(batch))
    bandwidth = preview.swap_bandwidth if preview else SWAP_BANDWIDTH if machines.rates.overlapped else DISK_BANDWIDTH
    bandwidth *= settings.swap_dir is not False
    # Copies hide behind compute on a GPU, and on a CPU if cores are to spare.
    spare = (os.cpu_count() or 1) > torch.get_num_threads() * hosts.count(hosts[0])
    overlap = 0.95 if machines.rates.overlapped else 0.8 * world.from_main("counting cores", bool, lambda: spare)
    shared = _host(world, machines) if machines.rates.overlapped else Host()
    return Costs(anatomy, settings, machines, ranks, registry, batch_bytes, bandwidth, overlap, shared, bool(preview))


def _host(world: World, machines: hardware.Hardware) -> Host:
    carries_links = machines.near.bandwidth <= FASTEST_PCIE
    if preview is None:
        free = min(world.exchange("looking at the hosts' memory", int, host.free_bytes()))
        return Host(int(host.PINNABLE * free), HOST_BANDWIDTH, DISK_BANDWIDTH, carries_links)
    pinnable = Host.pinnable if preview.host_memory is None else int(host.PINNABLE * preview.host_memory)
    return Host(pinnable, preview.host_bandwidth, preview.disk_bandwidth, carries_links)
