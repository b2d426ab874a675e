"""How the ranks of a job divide into replicas of the pipeline.

stages=3, replicas=2, on 7 ranks:      0 1 2 | 3 4 5 | 6
                             place     0 1 2 | 0 1 2 | spare
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    stages: int  # ranks in a replica. A placement names them by their places.
    replicas: int = 1
    spare: int = 0  # ranks that hold nothing, since too few are left for another replica

    @classmethod
    def of(cls, size: int, replicas: int) -> Mesh:
        return cls(size // replicas, replicas, size % replicas)

    @property
    def size(self) -> int:
        return self.stages * self.replicas + self.spare

    def replica(self, rank: int) -> int:
        """A spare rank is in one more, which gets no microbatches."""
        return min(rank // self.stages, self.replicas)

    def is_spare(self, rank: int) -> bool:
        return self.replica(rank) == self.replicas

    def place(self, rank: int) -> int:
        return rank % self.stages

    def members(self, replica: int) -> range:
        return range(replica * self.stages, (replica + 1) * self.stages)

    def at(self, places: Iterable[int]) -> frozenset[int]:
        """The ranks at these places in all replicas."""
        return frozenset(replica * self.stages + place for place in places for replica in range(self.replicas))

    def share(self, count: int, replica: int) -> range:
        """A replica's part of `count` microbatches."""
        first, end = (min(count, -(-count * number // self.replicas)) for number in (replica, replica + 1))
        return range(first, end)

    def successors(self, size: int) -> list[Mesh]:
        """What is worth pricing when only `size` ranks are left. Without replicas, no recording has allowed for any."""
        depths = [self.stages, self.stages + 1, self.stages - 1, size] if self.replicas > 1 else [size]
        return [Mesh(stages, size // stages, size % stages) for stages in dict.fromkeys(depths) if 0 < stages <= size]
