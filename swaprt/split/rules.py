"""From a recorder's facts to a `Record`: what each cut would carry, and which cuts are unsafe."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from swaprt.plan.problem import Work
from swaprt.split.record import NEVER, Carrying, Record, Visit, digest
from swaprt.split.recorder import Life, Recorder
from swaprt.split.tape import END
from swaprt.state.findings import Findings


def _last(life: Life) -> int:
    return max(life.readers, default=life.born)


def _unsafe_cuts(recorder: Recorder) -> Iterator[tuple[int, float, str]]:
    """Ranges of sites, first to last, before which there may be no cut."""
    yield from recorder.no_cuts
    for site in range(1, len(recorder.regions)):
        if recorder.regions[site] is not None and recorder.regions[site] is recorder.regions[site - 1]:
            yield site, site, "it is inside a checkpointed region, which backward runs again as a whole"
    sharing = defaultdict(list)
    for life in recorder.lives.values():
        if life.block.writers:
            sharing[life.block].append(life)
    for block, lives in sharing.items():
        why = f"{recorder.tape[block.writers[-1]][0]} writes in place to memory that is shared across the cut"
        if block in recorder.state_blocks:  # a view of a weight would arrive as a copy
            yield from ((life.born + 1, _last(life), why) for life in lives)
        latest = 0  # the last use of any older value in the same memory
        for life in lives:
            yield life.born + 1, min(_last(life), latest, block.writers[-1]), why
            latest = max(latest, _last(life))


def _price_cuts(recorder: Recorder) -> None:
    visits = recorder.visits
    sites = [visit.site for visit in visits]
    change, saved = [0] * (len(visits) + 1), [0] * (len(visits) + 1)
    for life in recorder.lives.values():
        first, end = bisect.bisect_right(sites, life.born), bisect.bisect_right(sites, _last(life))
        for totals, start in ((change, first), (saved, int(min(max(first, life.block.saved_by + 1), end)))):
            totals[start] += life.size
            totals[end] -= life.size
    sums = zip(visits, itertools.accumulate(change), itertools.accumulate(saved), strict=False)
    for index, (visit, crossing, kept) in enumerate(sums):
        visit.incoming, visit.incoming_saved, visit.replayed = crossing, kept, recorder.replayed_by_visit[index]
    for first, last, why in _unsafe_cuts(recorder):
        for visit in visits[bisect.bisect_left(sites, first) : bisect.bisect_right(sites, last)]:
            visit.no_cut = visit.no_cut or why
    for before, visit in itertools.pairwise(visits):
        if visit.site == before.site:
            visit.no_cut = f"it is inside {recorder.tape[visit.site][0]}, which runs as a whole"


def _add_uncalled(recorder: Recorder, layers: list[str]) -> dict[str, str]:
    """Give the layers and parameters that the run never reached a place, beside their neighbours."""
    anatomy, visits, uses = recorder.anatomy, recorder.visits, recorder.uses
    users = {index: unit for unit, indices in reversed(uses.items()) for index in indices}
    order = {name: (position, 0) for position, name in enumerate(anatomy.named)}
    for state in anatomy.states:
        order.setdefault(state.name, (order[state.name.rpartition(".")[0]][0], 1 + state.index))
    idle = {name: anatomy.states_in(anatomy.named[name]) for name in layers if name not in uses}
    covered = set(users).union(*idle.values())
    idle |= {state.name: {state.index} for state in anatomy.parameters if state.index not in covered}
    follows: dict[str, str] = {}
    placed = sorted(uses, key=order.__getitem__)
    # Each uncalled unit goes right after the first visit of the one that it follows, or before it if it comes first.
    before: dict[str, list[str]] = defaultdict(list)
    after: dict[str, list[str]] = defaultdict(list)
    for name in sorted(idle, key=order.__getitem__):
        if idle[name] and idle[name] <= users.keys():  # only its weights are used, and they have a place
            if name in layers:
                layers.remove(name)
            continue
        position = bisect.bisect_left(placed, order[name], key=order.__getitem__)
        if not visits:
            visits.append(Visit(name, recorder.count))
        else:
            neighbour = placed[position - 1] if position else visits[0].unit
            leader = follows[name] = next((users[index] for index in idle[name] if index in users), neighbour)
            (after if position else before)[leader].append(name)
        placed.insert(position, name)
        uses[name] = idle[name]

    def idlers(names: list[str], following: Visit) -> Iterator[Visit]:
        pending = list(names)
        while pending:
            yield replace(following, unit=(name := pending.pop()), work=Work(), replayed=0)
            pending += after.pop(name, [])

    merged: list[Visit] = []
    for visit, following in itertools.pairwise([*visits, Visit("", recorder.count)]):
        merged += [*idlers(before.pop(visit.unit, []), visit), visit, *idlers(after.pop(visit.unit, []), following)]
    visits[:] = merged
    return follows


def conclude(
    recorder: Recorder, again: Recorder, layers: list[str], opened: set[str], findings: Findings, carrying: Carrying
) -> Record:
    """`again` has watched a second run, if the first changed anything."""
    written = findings.written
    _price_cuts(recorder)
    follows = _add_uncalled(recorder, layers)
    states = recorder.anatomy.states
    placed = set().union(*recorder.uses.values())
    constant = [s.index for s in states if not s.is_parameter and s.index not in written]
    checkpointed = [name for (name, _), seen in recorder.weight_regions.items() if len(seen) == 1 and None not in seen]
    kept = {layer for region in recorder.kept for layer in region if layer is not None}
    # What only a first run changes is no obstacle if the script itself would have run the layer twice.
    impure = recorder.impure.union(carrying.stateful, carrying.homes.values()) - (kept - again.impure)
    return Record(
        findings=findings,
        carrying=carrying,
        layers=layers,
        opened=sorted(opened),
        visits=recorder.visits,
        uses={unit: sorted(indices) for unit, indices in recorder.uses.items()},
        follows=follows,
        recomputable=[name for name in recorder.calls if name not in impure and not recorder.has_head(name)],
        checkpointed=checkpointed,
        kept=sorted(kept),
        regions=len(recorder.kept),
        heads=sorted(recorder.heads.values()) if recorder.fused else [],
        everywhere=[index for index in constant if index in recorder.read_by_glue or index not in placed],
        keys=[entry[0] for entry in recorder.tape] + [END],
        last_use={number: _last(life) for life in recorder.lives.values() for number in life.value.numbers},
        reads=digest(recorder.reads),
        settled=NEVER if findings.python_random or findings.varying or carrying.counters else recorder.settled,
        random=sorted(recorder.route.random),
        overwrites=recorder.meter.overwrites,
        writes_batch=recorder.writes_batch,
        differentiates=recorder.differentiates,
        caches=sorted(recorder.caches),
        hooked=recorder.hooked,
        trainable=sum(state.tensor.numel() for state in recorder.anatomy.parameters if state.tensor.requires_grad),
        shapes=recorder.shapes,
        real_bytes=recorder.meter.real_bytes,
        outside_bytes=recorder.meter.standins.outside_bytes(),
    )
