"""Large tensors that come from the inputs alone, such as an attention mask, without their memory.

While a model is recorded, such a tensor is fake, and its storage carries a recipe: the operator that made
it or last wrote to it, and that operator's arguments. If the code derives anything small from it, the
recipe is carried out. Two runs compare recipes where they would compare contents. So the tensor behaves
like a real one, and its size changes nothing about the recording.
"""

from __future__ import annotations

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs

_RECIPE = "_swaprt_recipe"


@dataclass(eq=False)
class Recipe:
    operator: private.Operator
    structure: tree.Structure  # of (args, kwargs)
    leaves: list[object]
    size: int  # of the storage, in bytes
    digest: int
    place: View  # where in the storage the result goes
    result: int | None = None  # its index among the operator's results, if it is new
    written: int | None = None  # or the index of the leaf that is written in place
    number: int = field(default_factory=itertools.count().__next__)  # higher than those of its inputs


class View:
    """A tensor as it was when an operator got it."""

    def __init__(self, tensor: Tensor) -> None:
        self.recipe, self.device = recipe_of(tensor), tensor.device
        self.dtype, self.geometry = tensor.dtype, (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, *self.geometry)


def recipe_of(tensor: Tensor) -> Recipe | None:
    return getattr(tensor.untyped_storage(), _RECIPE, None) if tensor.layout is torch.strided else None


def checksum(tensor: Tensor) -> object:
    """Something that changes with the tensor's contents, where they are known."""
    with private.no_torch_function(), private.no_dispatch_modes():
        if private.is_fake(tensor):
            recipe = recipe_of(tensor)
            return recipe and (recipe.digest, View(tensor).geometry)
        if tensor.is_meta or tensor.layout is not torch.strided:
            return None
        if tensor.dtype is torch.bool:  # a sum would first copy a whole attention mask into eight times its bytes
            return repr(float(tensor.count_nonzero()))
        return repr(tensor.detach().sum(dtype=torch.complex128 if tensor.is_complex() else torch.float64).item())


def note(
    operator: private.Operator, args: Args, kwargs: Kwargs, results: Sequence[Tensor], written: Sequence[Tensor]
) -> None:
    """The operator has made the fake `results`, or changed the `written` ones, from tensors with known contents."""
    given, structure = tree.flatten((args, kwargs))
    described = [(tuple(leaf.shape), checksum(leaf)) if isinstance(leaf, Tensor) else leaf for leaf in given]
    digest = zlib.crc32(repr((str(operator), described)).encode())
    leaves = [_as_it_is_now(leaf) for leaf in given]
    for index, tensor in enumerate(written or results):
        storage = tensor.untyped_storage()
        recipe = Recipe(operator, structure, leaves, storage.nbytes(), digest + index, View(tensor))
        if written:
            recipe.written = next(position for position, leaf in enumerate(given) if leaf is tensor)
        else:
            recipe.result = index
        setattr(storage, _RECIPE, recipe)


def forget(tensor: Tensor) -> None:
    """It was written with something unknown."""
    if recipe_of(tensor) is not None:
        setattr(tensor.untyped_storage(), _RECIPE, None)


def _as_it_is_now(leaf: object) -> object:
    if not isinstance(leaf, Tensor):
        return leaf
    return View(leaf) if private.is_fake(leaf) else leaf.detach().clone()


def contents(tensor: Tensor) -> Tensor:
    """Of a fake tensor that has a recipe. Each step's result is freed, or written to in place, at its last use."""
    view = View(tensor)
    assert view.recipe is not None
    steps, pending, readers = {view.recipe}, [view.recipe], Counter([view.recipe])
    while pending:
        inputs = _inputs(pending.pop())
        readers.update(inputs)
        pending += set(inputs) - steps
        steps.update(inputs)
    done: dict[Recipe | None, torch.UntypedStorage] = {}
    for recipe in sorted(steps, key=lambda step: step.number):
        done[recipe] = _carry_out(recipe, done, readers)
        for source in _inputs(recipe):
            readers[source] -= 1
            if not readers[source]:
                del done[source]
    return view.on(done[view.recipe])


def _inputs(recipe: Recipe) -> list[Recipe]:
    return [leaf.recipe for leaf in recipe.leaves if isinstance(leaf, View) and leaf.recipe is not None]


def _carry_out(
    recipe: Recipe, done: dict[Recipe | None, torch.UntypedStorage], readers: Counter[Recipe]
) -> torch.UntypedStorage:
    leaves: list[Any] = [leaf.on(done[leaf.recipe]) if isinstance(leaf, View) else leaf for leaf in recipe.leaves]
    if recipe.written is not None:
        storage = leaves[recipe.written].untyped_storage()
        if readers[cast(Any, recipe.leaves[recipe.written]).recipe] > 1:  # another needs it as it was before the write
            storage = storage.clone()
        leaves[recipe.written] = recipe.place.on(storage)
    args, kwargs = tree.unflatten(leaves, recipe.structure)
    results = tree.tensors(recipe.operator(*args, **kwargs))
    if recipe.result is not None:  # a fake need not have the strides of the real result
        storage = torch.UntypedStorage(recipe.size, device=recipe.place.device)
        recipe.place.on(storage).copy_(results[recipe.result])
    return storage
