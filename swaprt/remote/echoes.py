"""What the workers' layers and hooks have left for the script, and how it gets there."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swaprt.errors import SplitError
from swaprt.model.anatomy import Anatomy
from swaprt.remote import crew
from swaprt.remote.cargo import Cargo
from swaprt.remote.line import Line
from swaprt.remote.packing import Missing, Packer
from swaprt.state.contents import refill
from swaprt.state.snapshot import SMALL, Key, locate, spell, value_of
from swaprt.support import objects, private
from swaprt.support.opaque import is_opaque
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


def _hooks_of(anatomy: Anatomy) -> list[object]:
    tables = (table for module in anatomy.modules for table in private.backward_hook_tables(module))
    hooks = [getattr(hook, "hook", hook) for table in tables for hook in table.values()]
    hooks += [hook for _, weight in anatomy.weights for kind in private.gradient_hooks(weight) for hook in kind]
    return hooks + anatomy.forward_hooks()  # which may set more hooks


def _copies_of(things: Iterable[object], found: dict[int, tuple[Any, Any]], depth: int = 3) -> None:
    """Of the containers and tensors within reach, each with what it has now."""
    for thing in things:
        if id(thing) in found or is_opaque(thing) or isinstance(thing, nn.Parameter | Missing):
            continue
        own = thing if isinstance(thing, list | dict | Tensor) else getattr(thing, "__dict__", None)
        if isinstance(own, Tensor):
            found[id(thing)] = own, own.detach().clone()
        elif own is not None:
            found[id(thing)] = own, dict(own) if isinstance(own, dict) else list(own)
            _copies_of(own.values() if isinstance(own, dict) else own, found, depth - 1) if depth else None


def _adds_up(hook: object) -> bool:
    function = getattr(hook, "__func__", getattr(hook, "func", hook))
    steps = dis.get_instructions(function.__code__) if hasattr(function, "__code__") else ()
    return any(step.argrepr in ("+=", "-=") for step in steps)


class News(NamedTuple):
    """Of one container or tensor."""

    place: int
    items: Any  # that are new, or how much a tensor has grown
    sums: Mapping[Any, Any] = {}  # how much numbers in a dict have grown, to which other ranks may add too
    gradient: bool = False


def _news(place: int, now: Any, old: Any, adds: bool) -> News | None:
    if isinstance(now, Tensor):
        return (
            None if torch.equal(now, old) else News(place, now.detach() ^ old if now.dtype is torch.bool else now - old)
        )
    if isinstance(now, list):
        return News(place, now[len(old) :]) if len(now) > len(old) else None
    new = {key: value for key, value in now.items() if key not in old or old[key] is not value}
    is_summed = [key for key, value in new.items() if adds and type(value) in (int, float, Tensor)]
    sums = {key: new.pop(key) - old.get(key, 0) for key in is_summed}
    return News(place, new, sums) if new or sums else None


@contextlib.contextmanager
def around_backward(weights: Weights, cargo: Cargo) -> Iterator[None]:
    """On every rank. It brings what hooks have collected, and the gradients of tensors from outside the model."""
    world, anatomy, before = weights.world, weights.anatomy, dict[int, tuple[Any, Any]]()
    hooks = _hooks_of(anatomy) if not world.is_main and anatomy.is_hooked() else []
    for hook in hooks:
        _copies_of([hook, *objects.named_by(hook), *(getattr(hook, "__defaults__", None) or ())], before)
    world.postponed = False
    yield
    if world.postponed:
        return
    if to_the_script is not None:
        (packer := Packer({}, {})).add(_tell(cargo, before, any(map(_adds_up, hooks))))
        to_the_script.send(packer.data())
        for own, old in before.values():  # the script's will come with the next request
            own.data.copy_(old) if isinstance(own, Tensor) else refill(own, old)
    else:
        cargo.renew()
        for share in crew.get().hear():
            _take(cargo, share)


def _tell(cargo: Cargo, before: Mapping[int, tuple[Any, Any]], adds: bool) -> list[News]:
    reached = [tensor for tensor in cargo.outside if tensor.grad is not None]
    places = {id(thing): place for place, thing in cargo.things.items()} if before or reached else {}
    found = [_news(places[key], now, old, adds) for key, (now, old) in before.items() if key in places]
    found += [News(places[id(tensor)], tensor.grad, gradient=True) for tensor in reached]
    for tensor in reached:
        tensor.grad = None
    return [news for news in found if news is not None]


def _take(cargo: Cargo, share: Sequence[News]) -> None:
    for place, items, sums, is_a_gradient in share:
        thing = cargo.things.get(place)
        if isinstance(thing, Tensor) and is_a_gradient:
            private.run_backward((thing,), (items,), retain=True)
        elif isinstance(thing, Tensor):
            thing.detach().add_(items)
        elif isinstance(thing, list):
            thing.extend(items)
        elif thing is not None:
            table = thing if isinstance(thing, dict) else vars(thing)
            table.update(items | {key: table.get(key, 0) + more for key, more in sums.items()})
