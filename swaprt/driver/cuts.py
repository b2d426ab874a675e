"""Tells the user when it matters that a batch is cut into microbatches: for an error, or for the loss."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from swaprt.comm.failures import is_out_of_memory
from swaprt.driver.reference import loss_of
from swaprt.driver.settings import Settings
from swaprt.driver.trial import without_trace
from swaprt.errors import LinkError, SwaprtError, UsageError
from swaprt.model.findings import Findings
from swaprt.model.side_state import SideState
from swaprt.profiler.standins import contents
from swaprt.runtime import microbatches
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.losses import Losses
from swaprt.runtime.microbatches import Microbatch, Microbatches
from swaprt.runtime.runner import Runner
from swaprt.split.discovery import Discovery
from swaprt.support import progress, tracebacks
from swaprt.support.signatures import BatchFunction
from swaprt.weights.store import Weights

ROUNDING = {False: 1e-3, True: 2e-2}  # of the loss, by whether any product is in 16 bits


def trial_on(weights: Weights, function: BatchFunction, side: SideState, part: Microbatch) -> Discovery:
    """For a run on fake tensors, on this rank alone."""
    anatomy, device = weights.anatomy, weights.world.device.torch
    return Discovery(
        anatomy, device, function, part.build(), contents, lambda: None, set(), Findings(), (), False, side
    )


def raises_on(weights: Weights, function: BatchFunction, side: SideState, part: Microbatch) -> bool:
    return trial_on(weights, function, side, part).fails()


@contextlib.contextmanager
def blaming_the_cut(
    weights: Weights, function: BatchFunction, side: SideState, batch: object, parts: Sequence[Microbatch]
) -> Iterator[None]:
    """The rank on which the function has raised tries it again by itself."""
    fails = functools.partial(raises_on, weights, function, side)
    try:
        yield
    except Exception as error:
        ours = isinstance(error, SwaprtError) or is_out_of_memory(error)
        trimmed = [part for part in parts if part.as_given() is not part]
        if not ours and trimmed and fails(shortest := min(trimmed, key=Microbatch.elements)):
            if not fails(shortest.as_given()):
                raise UsageError(
                    f"The loss function raises {type(error).__name__} once a microbatch's padding is dropped, and not "
                    "with it. Remove padding= from Pipeline's arguments."
                ) from error
        if not ours and len(parts) > 1 and not isinstance(batch, Microbatches):
            failing = next(filter(fails, {part.size: part for part in parts}.values()), None)
            if failing is not None and not fails(whole := microbatches.split(batch, 1)[0]):
                tracebacks.annotate(
                    error,
                    f"the whole batch of {whole.size} rows does not raise this, but it was cut into {len(parts)} "
                    f"microbatches, and one of {failing.size} row{'s' * (failing.size > 1)} does. Pass Pipeline fewer "
                    "microbatches, drop a short last batch, or cut it yourself and pass swaprt.Microbatches([...]).",
                )
        raise


@progress.doing("checking the loss")
def loss_depends_on_the_cut(
    runner: Runner, weights: Weights, deployment: Deployment, settings: Settings, call: Call
) -> bool:
    """Every rank calls this, with a call on the example. It warns if so.

    It compares two microbatches with their union. Eval mode keeps dropout and BatchNorm out of that. Only torch's own
    modules are put in it, since another may then take a path that was never recorded, and change its weights for good.
    """
    pair, world = [call.microbatches[0], call.microbatches[-1]], weights.world
    modules, found = [module for module in weights.anatomy.modules if _has_an_eval_mode(type(module))], []
    for parts in (pair, [microbatches.united(*pair)]):
        own = replace(call, training=False, microbatches=parts, programs=call.programs[:1] * len(parts))
        modes = [module.training for module in modules]
        try:
            losses = Losses(world.device, microbatches.weigh(parts, settings.loss_weight), call.rules, training=False)
            with without_trace(runner, weights, deployment, call, hooks=False), torch.no_grad():
                for module in modules:
                    module.training = False
                outcome = runner.run(deployment, own, losses)
        except LinkError:
            raise
        except Exception:  # it takes only one size, or only train mode
            return False
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
        if outcome.drew or not any(entry.key in (None, "loss") for s in outcome.summaries for entry in s.losses):
            return False
        found.append(loss_of(losses.combine(outcome.summaries, outcome.loss_sums)))
    halved = is_halved(call, weights)
    if not all(map(math.isfinite, found)) or math.isclose(
        *found, rel_tol=ROUNDING[halved], abs_tol=ROUNDING[halved] / 10
    ):
        return False
    warnings.warn(
        f"The loss depends on how the batch is cut: two of the example's microbatches give {found[0]:.4g}, and the "
        f"same rows as one give {found[1]:.4g}. If rows belong together, as chosen and rejected ones do, keep them in "
        "one microbatch: give each its own key, or pass swaprt.Microbatches([...]). If it is a mean over tokens, pass "
        'loss_weight. If it is a sum, pass reduce={"loss": "sum"}.',
        stacklevel=6,
    )
    return True


@functools.cache
def _has_an_eval_mode(cls: type) -> bool:
    """As one of torch's own modules. To switch any other would only make the checks on every run start afresh."""
    methods = (own for base in cls.__mro__[:-2] for own in vars(base).values() if inspect.isfunction(own))
    return cls.__module__.startswith("torch.nn.") and any("training" in own.__code__.co_names for own in methods)


def is_halved(call: Call, weights: Weights) -> bool:
    """Whether any product or weight is in 16 bits."""
    dtypes = [dtype for visit in call.programs[0].record.visits for dtype in visit.work.forward.by_dtype]
    return any("16" in dtype for dtype in dtypes) or any(s.tensor.itemsize == 2 for s in weights.anatomy.parameters)
