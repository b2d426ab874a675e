"""The error for a plan that does not fit: who lacks what, and what would help."""

from __future__ import annotations

from swaprt.errors import OverBudgetError
from swaprt.plan.plan import Plan, span
from swaprt.plan.pricing import runs
from swaprt.plan.problem import Problem, VisitCost
from swaprt.support.sizes import format_bytes


def _at_work(call: VisitCost) -> int:
    """The activations and temporaries of one microbatch in one unit."""
    return max(call.forward_temp, call.backward_temp) + call.saved + call.incoming


def check_fits(problem: Problem, plan: Plan) -> None:
    worst = max(plan.ranks, key=lambda rank: rank.peak_bytes - rank.budget)
    if worst.peak_bytes <= worst.budget:
        return
    names = ", ".join(
        span([c.unit for c in calls]) for rank, calls in runs(problem, plan.placement) if rank == worst.rank
    )
    least = "all that can be swapped out" if problem.swap_bandwidth else "one microbatch in flight"
    remedies = ["use more ranks"] if not problem.pins else ["place fewer layers on it"]
    own = [call for call in problem.calls if plan.placement[call.unit] == worst.rank]
    if (largest := max(own, key=_at_work, default=None)) and _at_work(largest) + problem.everywhere > worst.budget:
        remedies = [f"shorten the rows, since {largest.unit} alone takes {format_bytes(_at_work(largest))} on any rank"]
    if problem.divisible and (worst.resident_bytes < worst.budget or plan.swaps):
        remedies.append(f"raise microbatches from {problem.microbatches * problem.replicas}")
    raise OverBudgetError(
        f"Rank {worst.rank} needs {format_bytes(worst.peak_bytes, round_up=True)} for {names or 'the batch'}, but "
        f"its budget is {format_bytes(worst.budget)}: it lacks "
        f"{format_bytes(worst.peak_bytes - worst.budget, round_up=True)}, even with {least}. Raise memory_budget to "
        f"{worst.peak_bytes} bytes, or {', or '.join(remedies)}."
    )
