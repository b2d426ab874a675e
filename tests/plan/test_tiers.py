"""A swapped byte is priced by its whole way."""

from dataclasses import replace

import pytest
from problems import even

from swaprt.plan import tiers
from swaprt.plan.problem import Host, Rank
from swaprt.plan.schedule import Policy
from swaprt.plan.swapping import Swapping, price_with_swapping


def on(host):
    """Two ranks of one host, with a cut that carries 1,000 bytes of each microbatch."""
    problem = even(layers=32)
    calls, ranks = [replace(call, incoming=1000) for call in problem.calls], problem.ranks[:1] * 2
    placement = {call.unit: 2 * place // len(calls) for place, call in enumerate(calls)}
    return replace(problem, calls=calls, ranks=ranks, swap_bandwidth=12e9, host=host), placement


def test_ranks_that_swap_share_their_hosts_bandwidth():
    problem, placement = on(Host(bandwidth=16e9))
    assert tiers.rate_to_memory(problem, placement, [0], 1.0) == 12e9
    assert tiers.rate_to_memory(problem, placement, [0, 1], 1.0) == 8e9


def test_a_link_takes_its_share_of_the_way_to_the_host():
    problem, placement = on(Host(carries_links=True))
    step = 4 * (2 * 1000 * problem.microbatches) / 12e9  # in a quarter of which the values and gradients cross
    assert tiers.rate_to_memory(problem, placement, [0], step) == pytest.approx(9e9)


@pytest.mark.parametrize("crossing", [0.3, 0.9, 3.0])  # as a share of a step without swapping
def test_a_link_delays_copies_by_no_more_than_its_own_time(crossing):
    alone, placement = on(Host())
    policy, sent = Policy("1f1b"), 2 * 1000 * alone.microbatches
    rate = sent / (crossing * price_with_swapping(alone, placement, policy)[0].step)
    weights = [replace(weight, size=10**5, pageable=True) for weight in alone.weights]
    alone = replace(alone, weights=weights, ranks=[Rank(10**6)] * 2, swap_bandwidth=rate)
    fast, swapping = price_with_swapping(alone, placement, policy)
    assert not fast.lacking and fast.step > 10 * sent / rate and swapping[0].paged
    slow, _ = price_with_swapping(alone.but(host=Host(carries_links=True)), placement, policy)
    assert slow.step - fast.step == pytest.approx(sent / rate, rel=0.25)


def test_what_cannot_be_pinned_goes_at_the_disks_rate():
    problem, _ = on(Host(pinnable=1000, disk_bandwidth=1e9))
    assert tiers.rate_with_the_disk(problem, {0: Swapping(swapped_bytes=1000)}, 12e9) == 12e9
    half = tiers.rate_with_the_disk(problem, {0: Swapping(swapped_bytes=2000)}, 12e9)
    assert 1 / half == pytest.approx(1 / 12e9 + 0.5 / 1e9)
    shared = tiers.rate_with_the_disk(problem, dict.fromkeys([0, 1], Swapping(swapped_bytes=1000)), 12e9)
    assert 1 / shared == pytest.approx(1 / 12e9 + 2 * 0.5 / 1e9)
