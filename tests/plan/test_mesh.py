"""How ranks divide into replicas, also after a loss."""

import random
from dataclasses import replace

from problems import even

from swaprt.plan.mesh import Mesh
from swaprt.plan.problem import Rank, Weight
from swaprt.plan.search import make_plan


def test_every_rank_and_every_microbatch_has_one_place():
    draw = random.Random(0)
    for _ in range(200):
        mesh, count = Mesh(draw.randint(1, 5), draw.randint(1, 5), draw.randint(0, 3)), draw.randint(1, 20)
        working = [rank for rank in range(mesh.size) if not mesh.is_spare(rank)]
        assert (
            sorted(mesh.at(range(mesh.stages))) == working == [r for n in range(mesh.replicas) for r in mesh.members(n)]
        )
        assert [k for replica in range(mesh.replicas + 1) for k in mesh.share(count, replica)] == list(range(count))


def test_eight_by_eight_goes_on_with_seven_replicas():
    """32 layers cannot fill 63 stages, and need at least eight ranks' memory."""
    base = even(budget=1000)
    calls = [replace(base.calls[0], unit=str(number), saved=0, incoming=0) for number in range(32)]
    weights, uses = [Weight(str(number), 220) for number in range(32)], {str(number): [number] for number in range(32)}
    plans = {}
    for mesh in Mesh(8, 8).successors(63)[:-1]:
        ranks, count = [Rank(1000)] * mesh.stages, -(-128 // mesh.replicas)
        sized = replace(base, calls=calls, weights=weights, uses=uses, ranks=ranks, replicas=mesh.replicas)
        plans[mesh] = make_plan(replace(sized, microbatches=count, schedule="1f1b"))
    fitting = [mesh for mesh, plan in plans.items() if plan.fits]
    assert set(fitting) == {Mesh(8, 7, 7), Mesh(9, 7)} and Mesh(4).successors(3) == [Mesh(3)]
