"""How a pipeline cuts its batches: without their padding, and no finer than the function can take."""

from __future__ import annotations

from collections.abc import Callable

from swaprt.comm.world import World
from swaprt.driver.settings import Settings
from swaprt.runtime.microbatches import Microbatch, Microbatches, batch_size, split
from swaprt.runtime.padding import BEST, UNTRIMMED, Padding


class Cutter:
    """Every rank calls each method."""

    def __init__(self, world: World, settings: Settings, fails: Callable[[Microbatch], bool]) -> None:
        self._world, self._fails = world, fails
        self._automatic = settings.microbatches == "auto"
        self.padding = None if settings.padding is None else Padding(settings.padding)
        # The way that has been proved for the latest batch
        self.trim = UNTRIMMED if self.padding is not None and self.padding.tentative else BEST
        self._works: dict[int, bool] = {}  # by a microbatch's rows

    def split(self, batch: object, count: int) -> list[Microbatch]:
        return split(batch, count) if self.padding is None else self.padding.split(batch, count, self.trim)

    def largest(self, batch: object, count: int) -> Microbatch:
        """The one that plans are made for."""
        return max(self.split(batch, count), key=Microbatch.elements)

    def may_choose(self, batch: object) -> bool:
        return self._automatic and not isinstance(batch, Microbatches)

    def note_working(self, part: Microbatch) -> None:
        self._works[part.size] = True

    def is_doubtful(self, rows: int) -> bool:
        """Whether microbatches of so few rows have yet to be tried, or have failed."""
        return not self._works.get(rows, any(works and size < rows for size, works in self._works.items()))

    def is_untried(self, rows: int) -> bool:
        return rows not in self._works and self.is_doubtful(rows)

    def finest(self, batch: object, count: int, failed: bool = False) -> int:
        """The most microbatches, up to `count`, on which the function does not raise, as BatchNorm does on one row.

        Unless it has `failed` already, it is trusted with more rows than it has taken before.
        """
        if not self.may_choose(batch):
            return count
        for fewer in range(min(count, batch_size(batch)), 1, -1):
            parts = {part.size: part for part in split(batch, fewer)}
            if all(self._takes(part, batch) for part in parts.values() if failed or self.is_doubtful(part.size)):
                return fewer
        return 1

    def _takes(self, part: Microbatch, batch: object) -> bool:
        def the_cut_is_harmless() -> bool:
            return not self._fails(part) or self._fails(split(batch, 1)[0])

        if part.size not in self._works:
            self._works[part.size] = self._world.from_main("trying a microbatch", bool, the_cut_is_harmless)
        return self._works[part.size]
