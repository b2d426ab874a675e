"""Warns if the loss depends on how a batch is divided into microbatches."""

from __future__ import annotations

import inspect
import math
import warnings
from dataclasses import replace

import torch

from swaprt.driver import rounding
from swaprt.driver.driver import Driver
from swaprt.driver.trial import without_trace
from swaprt.errors import LinkError
from swaprt.runtime import microbatches
from swaprt.runtime.losses import Losses, loss_of
from swaprt.runtime.microbatches import Microbatches
from swaprt.support import progress
from swaprt.weights.store import Weights


@progress.doing("checking the loss")
def warn_if_dividing_matters(driver: Driver, weights: Weights) -> bool:
    """Every rank calls this. True if it has warned. Uneven labels get a warning of their own.

    It compares two microbatches with their union. Eval mode keeps dropout and BatchNorm out of that. Only torch's own
    modules are put in it, since another may then take a path that was never recorded, and change its weights for good.
    """
    runner, deployment, settings = driver.runner, driver.deployment, driver.planner.settings
    example, call = driver.blueprint.example, driver.call_on_the_example()
    if settings.loss_fn is None or isinstance(example, Microbatches) or len(call.microbatches) < 2:
        return False
    uneven = settings.averages_rows and microbatches.has_uneven_labels(example, call.microbatches)
    if any(weights.world.exchange("looking at the labels", bool, uneven)):
        return False
    switched = set(filter(_has_an_eval_mode, set(map(type, weights.anatomy.modules))))
    pair, world = [call.microbatches[0], call.microbatches[-1]], weights.world
    modules, found = [module for module in weights.anatomy.modules if type(module) in switched], []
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
    limit = rounding.tolerance(rounding.precision_of(call, weights), "loss")
    if not all(map(math.isfinite, found)) or math.isclose(*found, rel_tol=limit, abs_tol=limit / 10):
        return False
    warnings.warn(
        f"The loss depends on how the batch is divided: two of the example's microbatches give {found[0]:.4g}, and the "
        f"same rows as one give {found[1]:.4g}. If rows belong together, as chosen and rejected ones do, keep them in "
        "one microbatch: give each its own key, or pass swaprt.Microbatches([...]). If it is a mean over tokens, pass "
        'loss_weight. If it is a sum, pass reduce={"loss": "sum"}.',
        stacklevel=7,
    )
    return True


def _has_an_eval_mode(cls: type) -> bool:
    """As one of torch's own modules. To switch any other would only make the checks on every run start afresh."""
    methods = (own for base in cls.__mro__[:-2] for own in vars(base).values() if inspect.isfunction(own))
    return cls.__module__.startswith("torch.nn.") and any("training" in own.__code__.co_names for own in methods)
