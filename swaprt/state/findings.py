"""What recordings and runs have shown of a model. It only grows, and a recording holds for as long as it does not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from swaprt.state.snapshot import Key, Snapshot


@dataclass(frozen=True)
class Findings:
    written: frozenset[int] = frozenset()  # parameters and buffers that calls update
    saved: frozenset[int] = frozenset()  # those of them that backward reads
    watched: frozenset[Key] = frozenset()  # attributes that some call has touched. Each is one of the next two.
    restored: frozenset[Key] = frozenset()  # a call changes it, and changes it back
    changed: frozenset[Key] = frozenset()
    in_glue: frozenset[Key] = frozenset()  # it changes outside any layer
    in_backward: frozenset[Key] = frozenset()  # it changes during backward. This has parameters and buffers too.
    carried: frozenset[Key] = frozenset()  # a call reads what an earlier one left
    local: frozenset[Key] = frozenset()  # it tells that this process has set up hooks or modules, so it never travels
    uneven: frozenset[Key] = frozenset()  # it looked like a counter, and is none
    opened: frozenset[str] = frozenset()  # modules with state, which must be opened in all recordings or in none
    varying: bool = False  # a run left the recorded path after a cut, so every value in reach must cross
    python_random: bool = False
    scripted: bool = False  # the script's checkpointing stays as it is
    exact: bool = False  # a recording that made up a number has misled, so none may

    def __or__(self, other: Findings) -> Findings:
        return Findings(**{name: own | getattr(other, name) for name, own in vars(self).items()})


def findings_of(snapshot: Snapshot, keys: set[Key], states: Mapping[Key, int], in_backward: bool) -> Findings:
    """From the `keys` that have changed since the snapshot. `states` has the parameters' and buffers' indices."""
    attributes = keys - states.keys() | keys & snapshot.rebound() if keys else keys
    return Findings(
        written=frozenset(states[key] for key in keys - attributes),
        watched=frozenset(attributes),
        in_backward=frozenset(keys if in_backward else ()),
    )
