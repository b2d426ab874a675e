"""Gives the BatchNorms of all replicas the statistics of the whole batch, microbatch by microbatch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import nn

from swaprt.model import statistics
from swaprt.weights.store import Holders, Weights


def form_norm_teams(
    weights: Weights, holders: Holders, written: Collection[int]
) -> dict[tuple[int, ...], list[nn.Module]]:
    """The BatchNorms that calls update, by their holders. Every rank calls this."""
    teams, anatomy = defaultdict(list), weights.anatomy
    for module in filter(statistics.mergeable, anatomy.modules) if written else ():
        own = [index for index in anatomy.states_in(module) if index in written]
        if own and len(holders[own[0]]) > 1:
            teams[tuple(sorted(holders[own[0]]))].append(module)
    for team in teams:
        weights.world.transport.form_team(team)
    return teams


class Merging:
    """Make one before a call, and `finish` it after."""

    def __init__(self, weights: Weights, written: Collection[int]) -> None:
        self._world, teams = weights.world, form_norm_teams(weights, weights.holders, written)
        self._teams = {team: modules for team, modules in teams.items() if self._world.rank in team}
        self._starts = {module: statistics.read(module) for modules in self._teams.values() for module in modules}

    def finish(self) -> None:
        transport = self._world.transport
        for team, modules in self._teams.items():
            own = torch.cat([statistics.read(module) for module in modules])
            ends = own.new_zeros(len(team), len(own))
            ends[team.index(self._world.rank)] = own
            with transport.blaming(None):
                transport.wait(transport.wire.sum(ends, team), None)
            for module, part in zip(modules, ends.split([len(self._starts[m]) for m in modules], 1), strict=True):
                statistics.write(module, statistics.in_sequence(self._starts[module], part, vars(module)["momentum"]))
