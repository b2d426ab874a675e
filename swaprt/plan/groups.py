"""Which units must share a rank, and what the user's pins mean for them."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from swaprt.errors import PlacementError
from swaprt.plan.problem import Problem, ancestors
from swaprt.support.arguments import wrong


def inherited(name: str, ranks: Mapping[str, int]) -> int | None:
    """The rank given to `name`, or else to the nearest module around it."""
    return next((ranks[key] for key in (name, *ancestors(name)) if key in ranks), None)


def check_rank(key: object, rank: object, ranks: int) -> int:
    if not isinstance(rank, int) or isinstance(rank, bool) or not 0 <= rank < ranks:
        what = key if key in ("dst", "--drain") else f"The placement of {key!r}"
        raise PlacementError(str(wrong(str(what), rank, f"This pipeline has ranks 0 to {ranks - 1}.")))
    return rank


def expand(pins: Mapping[str, int], names: Sequence[str], ranks: int) -> dict[str, int]:
    """Turn names and globs into names. An exact name beats a glob, and a later glob an earlier one."""
    known, exact = set(names), {}
    matched: dict[str, int] = {}
    for key, rank in pins.items():
        check_rank(key, rank, ranks)
        if key in known:
            exact[key] = rank
            continue
        hits = {name for name in names if name and fnmatch.fnmatchcase(name, key)}
        if not hits:
            nearest = [name for name in names if name.endswith(f".{key}")] or difflib.get_close_matches(
                key, names, 1, 0.3
            )
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "pipe.layers lists the layers."
            raise PlacementError(f"The model has no module or parameter {key!r}. {hint}")
        matched |= {name: rank for name in hits if hits.isdisjoint(ancestors(name))}
    return matched | exact


def without_aliases(pins: Mapping[str, int], aliases: Mapping[str, str]) -> dict[str, int]:
    """Replace each alias by what it stands for, unless that has a pin of its own."""
    kept = dict(pins)
    for alias in filter(pins.__contains__, aliases):
        kept.setdefault(aliases[alias], kept.pop(alias))
    return kept


def bonds(problem: Problem) -> Iterator[tuple[str, str, str]]:
    """Pairs of units that cannot be on different ranks, and why."""
    for before, call in itertools.pairwise(problem.calls):
        if call.no_cut:
            yield before.unit, call.unit, call.no_cut
    writers: dict[int, str] = {}
    for unit, indices in problem.uses.items():
        for index in indices:
            if problem.weights[index].written and writers.setdefault(index, unit) != unit:
                yield (
                    writers[index],
                    unit,
                    f"both use {problem.weights[index].name}, which the model updates as it runs",
                )


def check_placement(problem: Problem, placement: Mapping[str, int]) -> None:
    for one, other, why in bonds(problem):
        if placement[one] != placement[other]:
            raise _apart(one, placement[one], other, placement[other], why)


def _apart(one: str, rank: int, other: str, other_rank: int, why: str) -> PlacementError:
    return PlacementError(
        f"{one} (rank {rank}) and {other} (rank {other_rank}) cannot be on different ranks: {why}. "
        "Otherwise, place them on one rank."
    )


@dataclass
class Group:
    units: list[str]
    pin: int | None


def make_groups(problem: Problem, keep_ties: bool = False) -> list[Group]:
    """In order of first call. With `keep_ties`, units that share a weight stay together where pins allow."""
    units = problem.units()
    order = {unit: index for index, unit in enumerate(units)}
    group = {unit: Group([unit], problem.pins.get(unit)) for unit in units}

    def merge(one: str, other: str, why: str | None) -> None:
        kept, gone = sorted((group[one], group[other]), key=lambda g: order[g.units[0]])
        if kept is gone:
            return
        if kept.pin is not None and gone.pin is not None and kept.pin != gone.pin:
            if why is None:
                return
            names = [next(unit for unit in g.units if unit in problem.pins) for g in (kept, gone)]
            raise _apart(names[0], kept.pin, names[1], gone.pin, why)
        kept.units += gone.units
        kept.pin = gone.pin if kept.pin is None else kept.pin
        group.update(dict.fromkeys(gone.units, kept))

    for bond in bonds(problem):
        merge(*bond)
    for unit, leader in problem.follows.items():
        if unit not in problem.pins:
            merge(unit, leader, None)
    owners: dict[int, str] = {}
    for unit in units if keep_ties else ():
        for index in problem.uses.get(unit, ()):
            merge(owners.setdefault(index, unit), unit, None)
    return [group[unit] for unit in units if group[unit].units[0] == unit]
