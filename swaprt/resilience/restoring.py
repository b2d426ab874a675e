"""After a loss: the survivors' weights go back to where the call found them, and the lost ones come from mirrors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from swaprt.comm.world import World
from swaprt.model import absent
from swaprt.model.anatomy import State
from swaprt.plan.mesh import Mesh
from swaprt.resilience.journal import GRADIENT, WEIGHT, Journal, Part
from swaprt.resilience.mirrors import ATTRIBUTES, Copies, Mirrors, assemble
from swaprt.state.snapshot import Key, spell
from swaprt.weights import train_state
from swaprt.weights.shares import Shares
from swaprt.weights.store import Weights

Homes = Mapping[Key, Collection[int]]  # the workers that had each attribute's true value


class Stock(NamedTuple):
    """What a survivor has."""

    own: list[int]  # states
    mirrored: list[int]  # states of lost workers
    wards: list[int]  # those workers


def go_back(weights: Weights, own: Copies, touched: Collection[Part]) -> None:
    """The call may have moved layers, and the ranks may have got to different points in that."""
    had = [state for state in weights.anatomy.states if (state.index, WEIGHT) in own]
    weights.let_go([s for s in weights.anatomy.states if (s.index, WEIGHT) not in own and not absent.is_away(s.tensor)])
    for state in had:
        if absent.is_away(state.tensor) or (state.index, WEIGHT) in touched:
            weights.park(state, assemble(own, state.index))
        elif (state.index, GRADIENT) in touched:
            gradient = own[state.index, GRADIENT].value()
            state.tensor.grad = None if gradient is None else gradient.to(state.tensor.device)


def _of_the_lost(world: World, mirrors: Mirrors) -> dict[int, Copies]:
    return {worker: copies for worker, copies in mirrors.wards.items() if worker not in world.workers}


def stock(world: World, mirrors: Mirrors) -> Stock:
    def states(copies: Copies) -> list[int]:
        return [index for index, kind in copies if kind == WEIGHT and index >= 0]

    wards = _of_the_lost(world, mirrors)
    return Stock(states(mirrors.own), [index for copies in wards.values() for index in states(copies)], list(wards))


def lacking(weights: Weights, stocks: Sequence[Stock], homes: Homes) -> str:
    """Why the survivors cannot put the model together, or nothing."""
    there = {index for own in stocks for index in (*own.own, *own.mirrored)}
    known = {*weights.world.workers, *(ward for own in stocks for ward in own.wards)}
    names = [state.name for state in weights.anatomy.states if state.index not in there]
    names += [spell(key) for key in sorted(weights.attributes.carried & homes.keys()) if known.isdisjoint(homes[key])]
    return f"{names[0]} is lost together with its mirror" if names else ""


def restore(weights: Weights, mirrors: Mirrors, journal: Journal, stocks: Sequence[Stock], homes: Homes) -> None:
    """Every rank calls this. A lost weight is then on its buddy's host, from where the next plan takes it."""
    world, states, attributes = weights.world, weights.anatomy.states, weights.attributes
    wards, holders = _of_the_lost(world, mirrors), [set[int]() for _ in states]
    for rank, own in enumerate(stocks):
        for index in own.own:
            holders[index].add(rank)
    revived = {index: rank for rank, own in enumerate(stocks) for index in own.mirrored if not holders[index]}
    weights.holders = [frozenset(ranks or [revived[index]]) for index, ranks in enumerate(holders)]
    weights.shares, attributes.everyone = Shares(Mesh(world.size)), frozenset(range(world.size))
    heirs = {ward: rank for rank, own in enumerate(stocks) for ward in own.wards}
    for key in attributes.holders:
        had = homes.get(key, world.workers)
        alive = [rank for rank, worker in enumerate(world.workers) if worker in had]
        attributes.holders[key] = frozenset(alive or [heirs[w] for w in had if w in heirs][:1] or attributes.everyone)

    def work() -> None:
        frozen: dict[Key, object] = {}
        for copies in wards.values():
            frozen |= dict(copies[ATTRIBUTES].value())
            for index, kind in copies:
                if kind == WEIGHT and revived.get(index) == world.rank:
                    _revive(weights, states[index], copies, journal)
        attributes.load(frozen | dict(mirrors.own[ATTRIBUTES].value()))

    world.together("restoring the lost layers", work)


def _revive(weights: Weights, state: State, copies: Copies, journal: Journal) -> None:
    """The journal is repeated on the device, so that it rounds as it would have."""
    weights.install(state, assemble(copies, state.index))
    journal.repeat(state.tensor)
    own = train_state.read(state, weights.optimizers.all)
    weights.park(state, own._replace(value=weights.contents(state.tensor)))
    weights.world.state.progress += 1
