"""From a recorded run, the optimizer and the hardware to the planner's `Problem`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from swaprt.autograd import weight_grads
from swaprt.driver.hardware import Hardware
from swaprt.driver.settings import Settings
from swaprt.model import companions
from swaprt.model.anatomy import Anatomy
from swaprt.plan.mesh import Mesh
from swaprt.plan.problem import Host, Load, Problem, Rank, Rates, VisitCost, Weight
from swaprt.split.record import Record, Visit
from swaprt.support import private
from swaprt.support.sizes import format_bytes
from swaprt.swap.activations import SMALLEST
from swaprt.weights.optimizers import Optimizers, parameters_of
from swaprt.weights.shares import Shares, share_out

# The runtime's own costs, in the time that the host takes to dispatch one operator.
STAGE_OPERATORS = 25
REPLAY_OPERATORS = 2
SMALLEST_BLOCK = 512  # bytes, in torch's allocator for a GPU
PARTS_GAIN, PARTS_SECONDS = 0.15, 0.01


@dataclass(frozen=True)
class Costs:
    anatomy: Anatomy
    settings: Settings
    hardware: Hardware
    ranks: list[Rank]  # of the job
    optimizers: Optimizers
    batch_bytes: int
    swap_bandwidth: float
    swap_overlap: float
    host: Host
    planning_only: bool
    in_files: frozenset[int] = frozenset()  # the states whose first values can be read again
    allocation_seconds: float = 0.0
    hints: tuple[str, ...] = ()

    def places(self, mesh: Mesh) -> list[Rank]:
        """A replica is as slow and as small as the worst at each place."""
        places = [[self.ranks[rank] for rank in sorted(mesh.at([place]))] for place in range(mesh.stages)]
        return [Rank(min(r.budget for r in own), min(r.speed for r in own), own[0].host) for own in places]

    def shares(self, mesh: Mesh) -> Shares:
        """Another library's optimizer may use its state outside its step, so only torch's own are sharded.

        With redundancy, the replicas keep all of it, and are each other's mirrors.
        """
        sharded = [
            entry.optimizer
            for entry in self.optimizers.entries
            if entry.traits.streamable
            and not self.settings.redundancy
            and entry.optimizer in self.settings.optimizers
            and (self.settings.master_weights or any(size for group in entry.traits.state for size in group.values()))
        ]
        return share_out(self.anatomy, sharded, mesh)

    def problem(
        self, record: Record, microbatches: int, training: bool, written: Collection[int], mesh: Mesh
    ) -> Problem:
        settings, states, operator = self.settings, self.anatomy.states, self.hardware.rates.operator
        replicas, entries = mesh.replicas, self.optimizers.entries
        shares, state_bytes, sharded_bytes = self.shares(mesh), Counter[int](), Counter[int]()
        for entry in entries:
            for number, group in enumerate(entry.optimizer.param_groups):
                sizes = {id(p): entry.traits.state_bytes(number, p) for p in group["params"]}
                (sharded_bytes if entry.optimizer in shares.optimizers else state_bytes).update(sizes)
        whole = [entry.optimizer for entry in entries if entry.in_use and not entry.traits.streamable]
        fixed = {id(parameter) for optimizer in whole for parameter in parameters_of(optimizer)}
        stepping = [entry.traits for entry in entries if entry.in_use]
        compiled, weights = self.anatomy.compiled_states(), []
        for state in states:
            tensor = state.tensor
            size = tensor.numel() * tensor.itemsize
            gradient = gradient_bytes(tensor) if training and tensor.requires_grad else 0
            sharded = sharded_bytes[id(tensor)] if gradient else 0
            optimizer_state = state_bytes[id(tensor)] + sharded // replicas if gradient else 0
            pageable = (
                state.is_parameter and size >= SMALLEST and id(tensor) not in fixed and private.has_own_memory(tensor)
            )
            pageable = pageable and state.index not in written and state.index not in compiled
            weights.append(
                Weight(
                    state.name,
                    size,
                    gradient,
                    optimizer_state,
                    state.index in written,
                    pageable,
                    weight_grads.qualifies(tensor, self.hardware.rates.overlapped) and gradient <= size,
                    sharded,
                    shares.keepers.get(state.index, 0),
                    sum(scale.numel() * scale.itemsize for scale in companions.scales(tensor)),
                    state.index in self.in_files,
                )
            )
        recomputable, stateful, alone = map(set, (record.recomputable, record.carrying.stateful, record.carrying.alone))
        calls = [self._call(visit, operator) for visit in record.visits]
        for call in calls:
            call.recomputable, call.stateful, call.alone = (call.unit in own for own in (recomputable, stateful, alone))
            call.postponable *= not record.overwrites
        taken = 0 if settings.memory_budget or self.planning_only else record.outside_bytes  # from what was free
        return Problem(
            calls=calls,
            ranks=[replace(rank, budget=rank.budget + taken) for rank in self.places(mesh)],
            microbatches=-(-microbatches // replicas),
            short=-microbatches % replicas,
            weights=weights,
            uses=record.uses,
            follows=record.follows,
            schedule=settings.planned_schedule,
            training=training,
            replicas=replicas,
            deterministic=settings.deterministic,
            postpones=not record.overwrites,
            mirrored=bool(settings.redundancy) and len(self.ranks) > 1,
            near=self.hardware.near,
            far=self.hardware.far,
            overhead=STAGE_OPERATORS * operator,
            hints=_outside_hint(record.outside_bytes, sum(weight.size for weight in weights)) + list(self.hints),
            everywhere=self.batch_bytes
            + self._smallest_blocks
            + record.outside_bytes
            + sum(weights[index].size for index in record.everywhere),
            recording=record.real_bytes,
            swap_bandwidth=self.swap_bandwidth,
            swap_overlap=self.swap_overlap,
            host=self.host,
            swap_duplex=self.hardware.rates.overlapped,
            notes=[
                f"{type(o).__name__} is not known to treat each parameter alone, so its "
                "weights and state stay resident."
                for o in whole
            ],
            allocation_seconds=self.allocation_seconds,
            update_seconds=max((traits.seconds for traits in stepping), default=0.0),
            update_temp=(
                max((traits.temp_of_largest for traits in stepping), default=0.0),
                max((traits.temp_of_all for traits in stepping), default=0.0),
            ),
        )

    @functools.cached_property
    def _smallest_blocks(self) -> int:
        """A weight that is elsewhere or swapped out still has one element, and so has each of its companions."""
        pieces = {id(tensor) for module in self.anatomy.modules for tensor in companions.of_module(module)}
        return SMALLEST_BLOCK * (len(self.anatomy.states) + len(pieces)) * self.hardware.rates.overlapped

    def _call(self, visit: Visit, operator: float) -> VisitCost:
        work, rates = visit.work, self.hardware.rates
        least = weight_grads.least_elements(rates.overlapped)
        postponed = [(flops, size) for elements, flops, size in work.products if elements >= least]
        held = sum(size for _, size in postponed)
        forward, backward = rates.seconds(work.forward), rates.seconds(work.backward)
        skipped = 0.0 if self.settings.compile else rates.seconds(work.tail)  # compiled code saves all at its end
        share = work.backward.resized(sum(flops for flops, _ in postponed) / (work.backward.flops or 1))
        return VisitCost(
            visit.unit,
            forward=forward,
            backward=backward,
            postponable=min(backward, rates.seconds(Load(share.flops, held, len(postponed), share.by_dtype))),
            replay=visit.replayed * REPLAY_OPERATORS * operator,
            saved=work.saved,
            held=held,
            forward_temp=work.forward_temp,
            backward_temp=work.backward_temp,
            gradient_temp=work.gradient_temp,
            incoming=visit.incoming,
            incoming_saved=visit.incoming_saved,
            no_cut=visit.no_cut,
            repeated=1 - skipped / forward if skipped < forward else 1.0,
            counts=(work.forward.flops, work.backward.flops, work.forward.operators // 8),
        )


def gradient_bytes(weight: Tensor) -> int:
    return weight.numel() * private.gradient_dtype(weight).itemsize


def _outside_hint(outside: int, own: int) -> list[str]:
    hint = (
        f"The loss uses {format_bytes(outside)} of weights that are not the model's, such as a teacher. Every rank "
        "holds them whole. To have them split too, give Pipeline one module that holds both, such as an nn.ModuleDict."
    )
    return [hint] if outside >= max(own / 10, 1 << 16) else []


def choose_microbatches(
    record: Record, sizes: Callable[[int], Sequence[float]], mesh: Mesh, settings: Settings, rates: Rates
) -> int:
    """The count that balances the bubble, and the sizes, against what every microbatch costs, however small it is.

    `sizes(count)` has the microbatches' sizes, as multiples of the recorded one's. Two stages a rank, or postponed
    weight gradients, about halve the bubble.
    """
    loads = [load for visit in record.visits for load in (visit.work.forward, visit.work.backward)]
    stages, replicas = mesh.stages, mesh.replicas
    idle = (stages - 1) / (1 if settings.planned_schedule in ("gpipe", "1f1b") else 2)
    overhead = 2 * STAGE_OPERATORS * stages * rates.operator

    def seconds(count: int) -> float:
        own = sizes(count * replicas)
        usual = sum(own) / len(own)
        return (-(-len(own) // replicas) + idle) * (
            sum(rates.seconds(load.resized(usual)) for load in loads) + overhead
        )

    return replicas * min(range(stages, 8 * max(stages, 2) + 1), key=seconds)


def choose_parts(record: Record, rows: int, growth: float, ranks: int, rates: Rates) -> int:
    """For one batch, which is `growth` times the recorded one. It is 1 unless parts gain enough to be worth a check."""
    loads = [load for visit in record.visits for load in (visit.work.forward, visit.work.backward)]
    overhead = 2 * STAGE_OPERATORS * ranks * rates.operator

    def seconds(count: int) -> float:
        size = growth * -(-rows // count) / rows
        return (count + ranks - 1) / ranks * (sum(rates.seconds(load.resized(size)) for load in loads) + overhead)

    best = min(range(1, min(rows, 8 * ranks) + 1), key=seconds)
    return best if seconds(1) - seconds(best) > max(PARTS_GAIN * seconds(1), PARTS_SECONDS) else 1
