"""How a pipeline divides its batches into microbatches: no finer than the function can take."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from swaprt.comm.failures import is_out_of_memory
from swaprt.comm.world import World
from swaprt.driver.settings import Settings
from swaprt.errors import SwaprtError
from swaprt.runtime.call import Rider
from swaprt.runtime.microbatches import Microbatch, Microbatches, batch_size, split
from swaprt.support import tracebacks

Fails = Callable[[Microbatch], bool]  # whether the function raises on it, in a dry run


class Divider:
    """Into equal runs of rows. Every rank calls each method."""

    is_even = True  # an even batch gives microbatches of one size

    def __init__(self, world: World, settings: Settings, fails: Fails) -> None:
        self._world, self._settings, self._fails = world, settings, fails
        self._automatic = settings.microbatches == "auto"
        self._works: dict[int, bool] = {}  # by a microbatch's rows

    def split(self, batch: object, count: int) -> list[Microbatch]:
        return split(batch, count)

    def check(self, example: object) -> None:
        """Raise if it will not do."""

    def hints(self, example: object, count: int) -> list[str]:
        """For the plan to pass on."""
        return []

    def narrowed(self, whole: Microbatch, parts: list[Microbatch]) -> tuple[list[Microbatch], Rider] | None:
        """Smaller forms of a microbatch's `parts`, if there are any, with what a call on those must take along."""
        return None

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
        def dividing_is_harmless() -> bool:
            return not self._fails(part) or self._fails(split(batch, 1)[0])

        if part.size not in self._works:
            self._works[part.size] = self._world.from_main("trying a microbatch", bool, dividing_is_harmless)
        return self._works[part.size]

    @contextlib.contextmanager
    def explaining_errors(self, fails: Fails, batch: object, parts: Sequence[Microbatch]) -> Iterator[None]:
        """The rank on which the function has raised tries it again by itself."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SwaprtError) and not is_out_of_memory(error):
                self._explain(error, fails, batch, parts)
            raise

    def _explain(self, error: Exception, fails: Fails, batch: object, parts: Sequence[Microbatch]) -> None:
        if len(parts) > 1 and not isinstance(batch, Microbatches):
            failing = next(filter(fails, {part.size: part for part in parts}.values()), None)
            if failing is not None and not fails(whole := split(batch, 1)[0]):
                tracebacks.annotate(
                    error,
                    f"the whole batch of {whole.size} rows does not raise this, but it was divided into {len(parts)} "
                    f"microbatches, and one of {failing.size} row{'s' * (failing.size > 1)} does. Pass Pipeline fewer "
                    "microbatches, drop a short last batch, or divide it yourself and pass swaprt.Microbatches([...]).",
                )
