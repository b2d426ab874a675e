"""What a rank swaps when its share of the model does not fit, and what it recomputes beside that.

Activations are relieved from the first layer onwards, since those lie idle longest: they are swapped, recomputed, or
recomputed from inputs that are swapped. Whatever is still over budget comes out of the optimizer's state, which moves
once a step, and only then out of the weights and gradients. Those move for each group of microbatches, behind the
compute of the stage before. Of the ways to divide the shortfall, the cheapest is taken.
"""

from __future__ import annotations

import bisect
import enum
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from swaprt.plan import tiers
from swaprt.plan.pricing import Placement, Price, holders, make_stages, price, runs
from swaprt.plan.problem import NO_CUT, Problem, VisitCost
from swaprt.plan.recomputing import recomputed
from swaprt.plan.schedule import Policy
from swaprt.plan.simulate import peak_bytes

RATE_ROUNDS = 3
WORTH_A_ROUND = 1.05  # a rate that rises by less is left as it was: each round chooses all the swapping again


@dataclass
class Swapping:
    swap: list[str] = field(default_factory=list)  # units whose activations are swapped
    paged: bool = False  # whether weights, gradients and optimizer state are swapped
    capacity: int = 0  # the bytes of them that may be resident
    window: int = 0  # bytes that may be on their way out, and as many on their way in
    activation_bytes: int = 0  # what saved activations may take before more are swapped on demand
    swapped_bytes: int = 0  # at the peak
    seconds: float = 0.0  # that all this adds to the rank's step
    paging_seconds: float = 0.0  # the part of that which is for weights, and so in no stage's time
    idle_capacity: int = 0  # between calls, when there are no activations
    paged_bytes: int = 0  # of the swapped bytes: weights, gradients and optimizer state
    in_files: int = 0  # of those: frozen weights that their own files can serve
    bandwidth: float = 0.0  # at which its copies are priced
    share: float = 0.0  # of what its host can pin, by what the ranks there swap


class Relief(enum.Flag):
    SWAP = enum.auto()
    RECOMPUTE = enum.auto()


def _lightened(problem: Problem, placement: Placement, modes: Mapping[str, Relief], window: int) -> Problem:
    """The problem as it looks with this relief for these units of one rank."""
    shrunk = recomputed(problem, [unit for unit, mode in modes.items() if Relief.RECOMPUTE in mode])
    return _with_swapped(shrunk, placement, {unit for unit, mode in modes.items() if Relief.SWAP in mode}, window)


def _with_swapped(problem: Problem, placement: Placement, swapped: Collection[str], window: int) -> Problem:
    def change(before: VisitCost, call: VisitCost) -> VisitCost:
        if before.unit in swapped and call.incoming_saved:  # a stage's results stay, whatever else of it is swapped
            call = call.but(incoming_saved=0)
        if call.unit not in swapped:  # the others' activations come in meanwhile
            return call.but(backward_temp=call.backward_temp + window) if placement[call.unit] in ranks else call
        extra = call.saved + window
        return call.but(
            backward=call.backward + _swap_seconds(problem, call),
            saved=0,
            forward_temp=call.forward_temp + extra,
            backward_temp=call.backward_temp + extra,
        )

    calls, ranks = problem.calls, {placement[unit] for unit in swapped}
    return problem.but(calls=list(map(change, [NO_CUT, *calls], calls)))


def _exposed(problem: Problem, size: float, compute: float) -> float:
    """What copies add: the share that even overlapped ones cost, and all that compute cannot cover."""
    copying = size / problem.swap_bandwidth
    return copying - problem.swap_overlap * min(copying, compute)


def _swap_seconds(problem: Problem, call: VisitCost) -> float:
    return _exposed(problem, 2 * call.saved, call.forward + call.backward)


@dataclass
class _Option:
    lacking: int
    modes: dict[str, Relief]
    swapping: Swapping
    peak: int
    seconds: float  # that it adds to the rank's step


class _Weights:
    """What one rank can page."""

    def __init__(self, problem: Problem, placement: Placement, rank: int, group: int) -> None:
        owners, self._problem, self._rank, self._group = holders(problem, placement), problem, rank, max(group, 1)
        self.own = own = {
            i: problem.weights[i] for i, ranks in owners.items() if rank in ranks and problem.weights[i].pageable
        }
        stay = {index for index in own if len(owners[index]) * problem.replicas > 1}  # gradients that are summed
        self._working = {index: w.size + w.gradient * (index not in stay) for index, w in own.items()}
        self.working, self.states = sum(self._working.values()), sum(weight.state for weight in own.values())
        self.largest = max((weight.size for weight in own.values()), default=0)
        extra = (w.state + w.sharded - w.sharded // problem.replicas for w in own.values())
        self.stepping = max(map(sum, zip(self._working.values(), extra, strict=True)), default=0)  # the largest, whole
        stages = [calls for place, calls in runs(problem, placement) if place == rank]
        if group:  # one stage computes while the next one arrives
            sizes = list(map(self._needed, stages))
            self.least = max(map(sum, zip(sizes, [*sizes[1:], 0], strict=True)), default=0)
        else:
            self.least = max([*self._working.values(), *(self._needed([c], False) for own in stages for c in own), 0])

    def _needed(self, calls: Sequence[VisitCost], gradients: bool = True) -> int:
        used = self.own.keys() & {index for call in calls for index in self._problem.uses.get(call.unit, ())}
        return sum(self._working[index] if gradients else self.own[index].size for index in used)

    @property
    def movable(self) -> int:
        return self.working + self.states

    def between_steps(self) -> int:
        """Stepped one at a time, a parameter needs temporaries for itself alone."""
        return max(3 * self.largest * self._problem.training, self._problem.recording if self._rank == 0 else 0)

    def paging(self, capacity: int, idle: int, calls: Sequence[VisitCost]) -> Swapping:
        """With so much resident during calls and between them. `calls` are this rank's."""
        problem, out = self._problem, self.movable - capacity
        share = max(0, out - self.states) / (self.working or 1)  # of the weights and gradients
        sizes, group = sum(weight.size for weight in self.own.values()), min(self._group, problem.microbatches)
        passes = [(sizes, sum(call.forward for call in calls))]
        passes += [(2 * self.working - sizes, sum(call.backward for call in calls))] * problem.training
        each = sum(_exposed(problem, share * size, share * group * compute) for size, compute in passes)
        trained = sum(self._working[index] for index, weight in self.own.items() if weight.gradient)
        seconds = -(-problem.microbatches // group) * each
        one_way = (min(out, self.states) + share * trained) / problem.swap_bandwidth * problem.training
        seconds += one_way * (2 - problem.swap_overlap * problem.swap_duplex)  # in the optimizer's step
        in_files = int(share * sum(w.size for w in self.own.values() if w.in_file and not w.gradient))
        return Swapping([], True, capacity, self.largest, 0, out, seconds, seconds, idle, out, in_files)


def _best_option(problem: Problem, placement: Placement, base: Price, rank: int) -> _Option:
    budget, calls = problem.ranks[rank].budget, [call for call in problem.calls if placement[call.unit] == rank]
    weights = _Weights(problem, placement, rank, base.policy.group)
    units = list(dict.fromkeys(call.unit for call in calls if call.saved and problem.training))
    recomputable = {call.unit for call in calls if call.recomputable}
    cheaper = {call.unit for call in calls if call.recomputable and call.again < _swap_seconds(problem, call)}
    compute = [action for _, _, action in base.timeline.spans.get(rank, ())]
    fixed = base.resident[rank] + problem.everywhere
    flying = max(1, min(problem.most_in_flight, base.policy.group or len(base.stages), base.policy.window))

    @functools.cache
    def option(reliefs: tuple[Relief, ...]) -> _Option:
        modes = dict(zip(units, reliefs, strict=False))
        swapped = {unit for unit, mode in modes.items() if Relief.SWAP in mode}
        shrunk = recomputed(problem, [unit for unit, mode in modes.items() if Relief.RECOMPUTE in mode])
        leaving = [call.saved for call in shrunk.calls if call.unit in swapped]
        window = max(leaving, default=0) // 2
        changed = _with_swapped(shrunk, placement, swapped, window)
        own = [call for call in changed.calls if placement[call.unit] == rank]
        activations = peak_bytes(make_stages(changed, placement, rank), compute, False)
        swapping, peak = Swapping(), fixed + max(activations, base.update_temp[rank])
        if peak > budget and weights.own:
            rest = fixed - weights.movable + max(weights.largest, window)  # one may be on its way out
            capacity = min(max(weights.least, budget - rest - activations), weights.movable)
            idle = min(max(weights.stepping, budget - rest - weights.between_steps()), weights.movable)
            if (lower := rest + max(capacity + activations, idle + weights.between_steps())) < peak:
                swapping, peak = weights.paging(capacity, idle, own), lower
        swapping.swap = [unit for unit, mode in modes.items() if Relief.SWAP in mode]
        swapping.window, swapping.activation_bytes = max(swapping.window, window), activations + max(0, budget - peak)
        swapping.swapped_bytes += flying * sum(leaving)
        added = problem.microbatches * (sum(call.backward for call in own) - sum(call.backward for call in calls))
        again = problem.microbatches * sum(c.again for c in calls if Relief.RECOMPUTE in modes.get(c.unit, Relief(0)))
        swapping.seconds += added - again
        return _Option(max(0, peak - budget), modes, swapping, peak, added + swapping.paging_seconds)

    ways: list[Callable[[str], Relief]] = [
        lambda unit: Relief.RECOMPUTE if unit in cheaper else Relief.SWAP,
        lambda unit: Relief.SWAP,
        lambda unit: Relief.RECOMPUTE if unit in recomputable else Relief(0),
        lambda unit: Relief.SWAP | (Relief.RECOMPUTE if unit in recomputable else Relief(0)),
    ]
    options = []
    for reliefs in (tuple(map(choose, units)) for choose in ways):

        def enough(count: int, reliefs: tuple[Relief, ...] = reliefs) -> bool:
            tried = option(reliefs[:count])
            return not tried.lacking and not tried.swapping.paged

        fewest = len(units) if fixed > budget else bisect.bisect_left(range(len(units)), True, key=enough)
        options += [option(reliefs[:count]) for count in sorted({fewest, *(len(units) * n // 4 for n in range(5))})]
    return min(options, key=lambda o: (o.lacking, o.seconds))


def price_with_swapping(problem: Problem, placement: Placement, policy: Policy) -> tuple[Price, dict[int, Swapping]]:
    """Price `policy` with each rank swapping what it must. Postponed weight gradients would hold activations."""
    policy = replace(policy, whole=True)
    base = _price_by_groups(unlimited(problem), placement, policy)
    over = [rank for rank, limits in enumerate(problem.ranks) if base.peak[rank] > limits.budget]
    options: dict[int, _Option] = {}

    def choose(problem: Problem) -> dict[int, Swapping]:
        options.update({rank: _best_option(problem, placement, base, rank) for rank in over})
        return {rank: own.swapping for rank, own in options.items() if own.swapping.swap or own.swapping.paged}

    problem, swapping = _at_true_rates(problem, placement, over, base.step, choose)
    changed = problem
    for option in options.values():
        changed = _lightened(changed, placement, option.modes, option.swapping.window)
    priced = _price_by_groups(_without_spare_room(changed), placement, policy)
    modes = {unit: mode for option in options.values() for unit, mode in option.modes.items()}
    priced.policy = replace(priced.policy, recompute=tuple(u for u in modes if Relief.RECOMPUTE in modes[u]), rooms=())
    for rank, option in options.items():
        priced.peak[rank] = option.peak
    return _with_paging(problem, priced, swapping), swapping


def _at_true_rates(
    problem: Problem,
    placement: Placement,
    swappers: Sequence[int],
    step: float,
    choose: Callable[[Problem], dict[int, Swapping]],
) -> tuple[Problem, dict[int, Swapping]]:
    """`choose` says what is swapped at a problem's rate. That rate in turn depends on what is swapped.

    It falls as more goes to the disk. It rises as the step grows longer, since the links then take a smaller share.
    """
    to_memory = rate = tiers.rate_to_memory(problem, placement, swappers, step)
    for _ in range(RATE_ROUNDS):
        swapping = choose(rated := problem.but(swap_bandwidth=rate))
        awaited = rate * max((own.seconds for own in swapping.values()), default=0.0)
        better = tiers.rate_to_memory(problem, placement, swappers, step, awaited)
        if rises := better > WORTH_A_ROUND * to_memory:
            to_memory = better
        rate = tiers.rate_with_the_disk(problem, swapping, to_memory)
        if not rises and rate >= 0.99 * rated.swap_bandwidth:
            break
    for rank, own in swapping.items():
        own.bandwidth = rated.swap_bandwidth
        own.share = own.swapped_bytes / (tiers.on_its_host(problem, swapping, rank) or 1)
    return rated, swapping


def _price_by_groups(problem: Problem, placement: Placement, policy: Policy) -> Price:
    """Groups of microbatches follow one another, so one of them is enough to simulate."""
    if not 0 < policy.group < problem.microbatches or problem.scales or not problem.training:
        return price(problem, placement, policy)
    one = price(problem.but(microbatches=policy.group), placement, policy)
    return one.repeated(problem.microbatches / policy.group)


def _with_paging(problem: Problem, priced: Price, swapping: Mapping[int, Swapping]) -> Price:
    priced.step += max((own.paging_seconds for own in swapping.values()), default=0.0)
    priced.lacking = max(0, *(peak - limits.budget for peak, limits in zip(priced.peak, problem.ranks, strict=True)))
    return priced


def without_state(problem: Problem) -> Problem:
    """As it looks during a call, if the optimizer's state is swapped out then, and nothing else."""
    weights = [replace(w, state=0, sharded=0) if w.pageable else w for w in problem.weights]
    return replace(problem, weights=weights, update_temp=(0.0, 0.0))


def with_state_swapped(problem: Problem, placement: Placement, priced: Price) -> tuple[Price, dict[int, Swapping]]:
    """`priced` is for the problem `without_state`. Its schedule stays, with any postponed weight gradients."""
    whole = price(unlimited(problem), placement, priced.policy)
    priced, ranks = replace(priced, peak=list(priced.peak), resident=whole.resident), range(len(problem.ranks))

    def choose(problem: Problem) -> dict[int, Swapping]:
        swapping = {}
        for rank, limits in enumerate(problem.ranks):
            weights = _Weights(problem, placement, rank, 0)
            activations = priced.timeline.peak.get(rank, 0)
            fixed = whole.resident[rank] + problem.everywhere
            if (peak := fixed + max(activations, whole.update_temp[rank])) > limits.budget and weights.states:
                rest, spare = fixed - weights.movable, weights.between_steps() + weights.largest
                capacity = min(max(weights.working, limits.budget - rest - activations), weights.movable)
                idle = min(max(weights.stepping, limits.budget - rest - spare), weights.movable)
                swapping[rank] = replace(weights.paging(capacity, idle, []), activation_bytes=limits.budget)
                peak = rest + max(capacity + activations, idle + spare)
            priced.peak[rank] = peak
        return swapping

    _, swapping = _at_true_rates(problem, placement, ranks, math.inf, choose)  # no link is in use while it steps
    return _with_paging(problem, priced, swapping), swapping


def _without_spare_room(problem: Problem) -> Problem:
    """Everything fits, but nothing is recomputed early."""
    return unlimited(problem).but(calls=[call.but(revived=0) for call in problem.calls])


def unlimited(problem: Problem) -> Problem:
    return problem.but(ranks=[replace(rank, budget=1 << 62) for rank in problem.ranks])
