"""What the workers' layers and hooks have left for the script, and how it gets there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from swaprt.errors import SplitError
from swaprt.model import captures
from swaprt.model.anatomy import Anatomy
from swaprt.model.snapshot import SMALL, Key, locate, spell, value_of
from swaprt.remote import crew
from swaprt.remote.cargo import Cargo
from swaprt.remote.line import Line
from swaprt.remote.packing import Packer
from swaprt.support import objects, private
from swaprt.weights.store import Weights

to_the_script: Line | None = None  # on a worker


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, anchor: Tensor, copy: Tensor) -> Tensor:
        ctx.attribute = name
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise SplitError(
            f"The loss uses {ctx.attribute}, which a layer has left on another rank, and no gradient can get there. "
            "Return it from the model, or take it with a forward hook."
        )


def bring_attributes(weights: Weights) -> None:
    """After a call, on every rank. Large ones that later calls read, such as a layer's own cache, stay."""
    attributes, world, modules = weights.attributes, weights.world, weights.anatomy.distinct
    keys = sorted(key for key, ranks in attributes.holders.items() if world.main not in ranks)

    def offer() -> list[tuple[Key, bool]]:
        own = [key for key in keys if world.rank == min(attributes.holders[key]) and not key[1].startswith("_buffers.")]
        with private.no_torch_function():
            held = {key: objects.all_tensors(value_of(modules, key)) for key in own}
            small = [key for key in own if key not in attributes.carried or sum(t.nbytes for t in held[key]) < SMALL]
            traced = {key: [tensor.numel() for tensor in held[key] if tensor.grad_fn is not None] for key in small}
        return [(key, bool(sizes)) for key, sizes in traced.items() if sizes != [1]]  # the call delivers such terms

    offers = [offer for share in world.gather("listing attributes", list[tuple[Key, bool]], offer) for offer in share]
    attributes.copy_to([world.main], [key for key, _ in offers])
    for key in [key for key, traced in offers if traced and world.is_main]:
        table, name = locate(modules[key[0]], key[1])
        table[name] = objects.update_tensors(lambda t, key=key: _dead_end(key, t), table[name])  # type: ignore[misc]


def _dead_end(key: Key, tensor: Tensor) -> Tensor:
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _DeadEnd.apply(spell(key), anchor, tensor) if tensor.is_floating_point() else tensor


def _filled_in_backward(anatomy: Anatomy) -> list[Any]:
    hooks = [
        hook for module in anatomy.modules for table in private.backward_hook_tables(module) for hook in table.values()
    ]
    hooks += [hook for _, weight in anatomy.weights for kind in private.gradient_hooks(weight) for hook in kind]
    named = [getattr(hook, "hook", hook) for hook in hooks] + anatomy.forward_hooks()  # which may set more hooks
    return captures.captures_of(named)


@contextlib.contextmanager
def around_backward(weights: Weights, cargo: Cargo) -> Iterator[None]:
    """On every rank. It brings what hooks have collected, and the gradients of tensors from outside the model."""
    world, anatomy = weights.world, weights.anatomy
    watched = _filled_in_backward(anatomy) if not world.is_main and anatomy.is_hooked() else []
    before = [own.copy() for own in watched]
    world.postponed = False
    yield
    if world.postponed:
        return
    if to_the_script is not None:
        own = set(map(id, (weight for _, weight in anatomy.weights)))
        reached = [tensor for tensor in cargo.outside if id(tensor) not in own and tensor.grad is not None]
        news = [(own, _added(own, old)) for own, old in zip(watched, before, strict=True)]
        news = [*((thing, new) for thing, new in news if new), *((tensor, tensor.grad) for tensor in reached)]
        (packer := Packer({}, {})).add(
            [(place, new) for thing, new in news if (place := cargo.place_of(thing)) is not None]
        )
        to_the_script.send(packer.data())
        for tensor in reached:
            tensor.grad = None
        for thing, old in zip(watched, before, strict=True):  # the script's will come with the next request
            thing.clear()
            thing.update(old) if isinstance(thing, dict) else thing.extend(old)
    else:
        cargo.renew()
        for share in crew.get().hear():
            _take(cargo, share)


def _added(now: Any, old: Any) -> Any:
    if isinstance(now, list):
        return now[len(old) :]
    return {key: value for key, value in now.items() if key not in old or old[key] is not value}


def _take(cargo: Cargo, news: Sequence[tuple[int, Any]]) -> None:
    for place, new in news:
        if isinstance(thing := cargo.things.get(place), Tensor):
            private.run_backward((thing,), (new,), retain=True)
        elif thing is not None:
            thing.extend(new) if isinstance(thing, list) else thing.update(new)
