"""Runs modules that treat each token alone, such as a block's MLP, in tiles of a long row.

Each tile is checkpointed, so the wide tensors inside exist for one tile at a time. Such a module is known by its
operators on fake tensors: all of them keep the tokens apart, and none depends on how many there are.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.comm.world import World
from swaprt.driver.planner import Planner
from swaprt.hooks.calls import intercept
from swaprt.hooks.handle import Handle
from swaprt.runtime.deployment import Workload
from swaprt.split.dry_run import DryRun
from swaprt.split.interception import current
from swaprt.state.snapshot import Snapshot
from swaprt.support import private, progress, tree
from swaprt.support.signatures import Args, Function, Kwargs

TILE, MOST_TILES = 1 << 22, 8  # elements of the widest tensor in a tile, unless that would make too many
TOKENS = 7, 11  # in the rows that a module is tried on

_RESHAPING = frozenset(["view", "_unsafe_view", "reshape", "alias", "detach", "clone", "_to_copy", "contiguous"])
_PRODUCTS = {"mm": 0, "addmm": 1, "linear": 0, "gemm_4bit": 0, "native_layer_norm": 0}  # where the tokens come in
_ALONG_AN_AXIS = {"split": 2, "split_with_sizes": 2, "slice": 1, "cat": 1, "mean": 1, "sum": 1, "_softmax": 1, "glu": 1}


class _MixesTokens(Exception):
    pass


class _Following(private.TorchDispatchMode):
    """Follows the tensors that have a row for each token, and raises at an operator that may mix those."""

    def __init__(self, given: Tensor) -> None:
        super().__init__()
        self._tokens, self._derived = math.prod(given.shape[:-1]), WeakIdKeyDictionary({given: True})
        self.widest, self.trace = given.shape[-1], list[object]()

    def __torch_dispatch__(
        self, operator: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result, name = operator(*args, **(kwargs or {})), private.operator_name(operator).rpartition(":")[2]
        operands = tree.tensors((args, kwargs))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise _MixesTokens
        if name not in _RESHAPING:
            self.trace.append(
                (name, [leaf for leaf in tree.flatten((args, kwargs))[0] if not isinstance(leaf, Tensor)])
            )
        if any(tensor in self._derived for tensor in operands) and operator.namespace != "prim":
            if not self._keeps_apart(operator, name, args, operands):
                raise _MixesTokens
            for made in tree.tensors(result):
                if made.dim() < 2 or math.prod(made.shape[:-1]) != self._tokens:
                    raise _MixesTokens
                self._derived[made], self.widest = True, max(self.widest, made.shape[-1])
        return result

    def _keeps_apart(self, operator: private.Operator, name: str, args: Args, operands: list[Tensor]) -> bool:
        others = [tensor for tensor in operands if tensor not in self._derived]
        if name in _PRODUCTS:
            return len(others) == len(operands) - 1 and args[_PRODUCTS[name]] in self._derived
        if name in _ALONG_AN_AXIS:
            axes = tree.flatten(args[_ALONG_AN_AXIS[name] :][:1])[0]
            return not others and axes in ([-1], [operands[0].dim() - 1])
        alike = torch.Tag.pointwise in operator.tags or name in _RESHAPING or name in ("silu", "gelu")
        return alike and all(math.prod(tensor.shape[:-1]) == 1 for tensor in others)


def widest_in(module: nn.Module, like: Tensor) -> int:
    """The most features that a token has inside `module`, or 0 unless that treats each alone. Call it on fakes."""
    before, found = Snapshot(dict(module.named_modules())), []
    for tokens in TOKENS:
        given = like.new_empty((1,) * (like.dim() - 2) + (tokens, like.shape[-1]))
        try:
            with torch.no_grad(), _Following(given) as following:
                result = module.forward(given)
        except Exception:
            return 0
        if not isinstance(result, Tensor) or result.shape[:-1] != given.shape[:-1]:
            return 0
        found.append(following)
    return found[0].widest if found[0].trace == found[1].trace and not before.changes() else 0


def find(model: nn.Module, run: Callable[[], object]) -> dict[str, int]:
    """The outermost modules that gain by tiles in `run`, on fakes, each with its `widest_in`."""
    found, seen, trying = dict[str, int](), set[str](), False

    def look(name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        nonlocal trying
        if not trying and name not in seen and not name.startswith(tuple(f"{outer}." for outer in found)):
            seen.add(name)
            if (x := _only_tensor(args, kwargs)) is not None and not private.forward_hooks(module.modules()):
                trying = True
                width, trying = widest_in(module, x), False
                if width > 1.5 * x.shape[-1] and _count(x, width) > 1:
                    found[name] = width
        return call(*args, **kwargs)

    blocks = {name: module for name, module in model.named_modules() if name and any(True for _ in module.children())}
    with Handle(*(intercept(own, functools.partial(look, name)).remove for name, own in blocks.items())):
        run()
    return found


def _only_tensor(args: Args, kwargs: Kwargs) -> Tensor | None:
    return args[0] if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dim() > 1 else None


def _count(x: Tensor, width: int) -> int:
    return min(MOST_TILES, math.prod(x.shape[:-1]) * width // TILE)


def _in_tiles(width: int, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
    x = _only_tensor(args, kwargs)
    if x is None or (count := min(_count(x, width), x.shape[-2])) < 2 or private.forward_hooks(module.modules()):
        return call(*args, **kwargs)
    keeping, current.keeping = current.keeping, False  # these checkpoints are the plan's own
    try:
        run = functools.partial(checkpoint, call, use_reentrant=False) if torch.is_grad_enabled() else call
        return torch.cat([run(tile) for tile in x.tensor_split(count, -2)], -2)
    finally:
        current.keeping = keeping


def install(model: nn.Module, widths: dict[str, int]) -> Handle:
    return Handle(
        *(
            intercept(model.get_submodule(name), functools.partial(_in_tiles, width)).remove
            for name, width in widths.items()
        )
    )


class Tiling(Handle):
    """A remedy for a model that no plan fits. It holds until it is removed."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world, self._installed = world, False

    @progress.doing("looking for modules that can take a long row in tiles")
    def __call__(self, planner: Planner, workload: Workload) -> bool:
        """False if there are no token-wise modules, or if they run in tiles already."""
        if self._installed:
            return False
        run = planner.dry_run(planner.divider.largest(workload.example, workload.microbatches))
        if widths := self._world.from_main("looking for modules to tile", dict[str, int], lambda: _token_wise(run)):
            self._installed = True
            self.add(install(planner.anatomy.model, widths).remove)
            hint = (
                f"{len(widths)} modules that treat each token alone, such as {min(widths)}, run in tiles of a long row."
            )
            planner.costs = replace(planner.costs, hints=(*planner.costs.hints, hint))
        return bool(widths)


def _token_wise(run: DryRun) -> dict[str, int]:
    """It finds none if the function needs real tensors."""
    with contextlib.suppress(Exception), run.whole() as (standins, batch):
        with standins.unmetered(), standins, torch.no_grad():
            return find(run.anatomy.model, lambda: run.function(run.anatomy.model, batch))
    return {}
