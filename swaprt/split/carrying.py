"""The rules for state that one microbatch leaves for the next, from two recorded runs in a row.

in a layer    It lives on the layer's rank and moves with it. Microbatches pass the layer in order.
              If anything else uses it, the layer is opened, and the state is then in glue.
in glue       Every stage has a copy, which it keeps up to date by running the same code. So a stage that
              reads it must also get as far as the last write. A counter is simply set from the record.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from swaprt.model.anatomy import Anatomy
from swaprt.model.statistics import mergeable
from swaprt.plan.problem import ancestors
from swaprt.profiler.recipes import checksum
from swaprt.split.probe import first_difference
from swaprt.split.record import Carrying
from swaprt.split.recorder import Recorder
from swaprt.state.contents import GENERATORS
from swaprt.state.findings import Findings
from swaprt.state.layer_state import Freezer
from swaprt.state.snapshot import Key, spell, value_of
from swaprt.support import private


def open_leaky_layers(recorder: Recorder, known: Findings) -> None:
    changes = recorder.changes
    for key, home in changes.homes.items():
        for layer in changes.by_layers[key] - {home} if key in changes.users else ():  # or it is only a log
            recorder.open(layer, f"changes {spell(key)}, which is not its own", 0)
        if home is not None and (home in changes.by_layers[key] or key in known.changed - known.in_glue):
            if changes.users.get(key, set()) - {home} or key in known.in_glue:
                recorder.open(home, f"changes {spell(key)}, which other code uses too", 0)


@dataclass
class Stand:
    """The watched attributes at one moment."""

    values: dict[Key, object]
    prints: dict[Key, int]


def take_stand(anatomy: Anatomy, recorder: Recorder) -> Stand:
    def describe(tensor: Tensor) -> object:
        return None if private.is_fake(tensor) or private.storage_id(tensor) in computed else checksum(tensor)

    keys = recorder.changes.homes
    if not keys:
        return Stand({}, {})
    with private.no_torch_function():
        tensors = [value.reference() for value in recorder.values.values()] + list(recorder.makers.keys())
        computed = {private.storage_id(tensor) for tensor in tensors if tensor is not None}
    prints = Freezer(anatomy, recorder.route.device).fingerprints(keys, describe)
    return Stand({key: value_of(anatomy.distinct, key) for key in keys}, prints)


class Rules:
    def __init__(self, first: Recorder, second: Recorder, stands: list[Stand], states: dict[Key, int]) -> None:
        """`stands` are from before, between and after the runs. If `first` changed nothing, it is the `second` too."""
        self._first, self._second, self._stands, self._states = first, second, stands, states
        self._runs = first.changes, second.changes
        self._homes = first.changes.homes

    def conclude(self, known: Findings, opened: Iterable[str]) -> tuple[Findings, Carrying]:
        first, homes = self._first, self._homes
        seen = {key for run in self._runs for key in run.changed}
        hooks = {(name, table) for name in first.hooked for table in private.FORWARD_HOOKS}
        resets = (first.set_by_glue | first.changes.last_write.keys() | hooks | known.restored) - seen - known.changed
        changed = known.watched - resets
        unexplained = changed - seen - known.changed - known.in_backward
        by_layers = {key for run in self._runs for key, layers in run.by_layers.items() if layers}
        in_glue = known.in_glue | {k for k in changed if homes[k] is None or (k in seen and k not in by_layers)}
        read = {key for run in self._runs for key in run.first_read} | {k for k in changed - in_glue if "." in k[1]}
        scratch = {key for key in read & in_glue - known.carried if self._is_scratch(key)}
        rebound = {self._states[key] for key in changed - in_glue if key in self._states}
        steps = {key: self._step(key) for key in changed & in_glue & (read - scratch | known.carried)}
        around = {name for module, _ in changed for name in (module, *ancestors(module))}
        written = known.written.union(first.written, self._second.written, rebound)
        found = known | Findings(
            written=written,
            saved=written.intersection(index for block, index in first.state_blocks.items() if block.saved),
            restored=known.watched & resets,
            changed=changed,
            in_glue=in_glue,
            carried=frozenset(changed & read - scratch | unexplained),
            uneven=frozenset(key for key, step in steps.items() if step is None and key in seen),
            local=self._local(),
            opened=frozenset(around.intersection(opened)),
            python_random=first.python_random,
        )
        carrying = Carrying(
            homes={key: home for key in changed - in_glue if (home := homes[key]) is not None},
            counters={key: step for key, step in steps.items() if step is not None and key not in found.uneven},
            resets=sorted(resets - hooks),
            scratch=sorted(scratch),
        )
        self._order(found, carrying, read)
        return found, replace(carrying, unreplicable=self._why_unreplicable(found, carrying))

    def _local(self) -> frozenset[Key]:
        once = self._runs[0].changed - self._runs[1].changed
        structure = {key for key in self._runs[0].changed if key[1] in private.STRUCTURE}
        scopes = {frozenset(self._runs[0].by_layers[key]) for key in structure}
        flags = {key for key in once if isinstance(self._stands[1].values[key], bool | str)}
        return frozenset(structure | {key for key in flags if frozenset(self._runs[0].by_layers[key]) in scopes})

    def _is_scratch(self, key: Key) -> bool:
        """A container that each run fills anew, and whose old contents do not matter."""
        in_place = key in self._runs[0].changed | self._runs[1].changed and key not in self._runs[0].rebound
        steady = self._stands[1].prints[key] == self._stands[2].prints[key]
        return in_place and steady and first_difference(self._first.prints, self._second.prints) is None

    def _step(self, key: Key) -> float | None:
        values = [stand.values[key] for stand in self._stands]
        numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
        if len(numbers) < 3 or not math.isclose(numbers[1] - numbers[0], numbers[2] - numbers[1]):
            return None
        return numbers[1] - numbers[0]

    def _order(self, found: Findings, carrying: Carrying, read: set[Key]) -> None:
        first, anatomy = self._first, self._first.anatomy
        for key in found.carried & found.in_glue:
            reads = [run.first_read[key] for run in self._runs if key in run.first_read]
            writes = [run.last_write[key] for run in self._runs if key in run.last_write]
            if reads and key in found.in_backward:
                first.carries_over(f"{spell(key)} changes during backward, outside any layer. Keep it in a layer")
            elif reads and writes and key not in carrying.counters:
                first.forbid(
                    min(reads),
                    max(writes) - 1,
                    f"{spell(key)} is read before that point and changed after it, outside any layer. Keep it in a "
                    "registered buffer that is updated in place, or change it in the training loop",
                )
        stateful = {home for key, home in carrying.homes.items() if key in found.carried}
        # What backward reads or changes must not meet the next microbatch's forward first. Saved buffers are copied.
        saved = {index for index in found.saved if anatomy.states[index].is_parameter}
        late = {self._states[key] for key in found.in_backward if key in self._states}
        exclusive = saved | late & (first.read | first.written)
        alone = {unit for unit, indices in first.uses.items() if not exclusive.isdisjoint(indices)}
        alone |= {layer for block, layer in first.plain_writes.items() if block.saved}
        alone |= {home for key, home in carrying.homes.items() if key in found.in_backward and key in read}
        stateful |= {unit for unit, indices in first.uses.items() if not found.written.isdisjoint(indices)}
        carrying.stateful, carrying.alone = sorted(stateful | alone), sorted(alone)
        # Each replica draws from its own copy of a generator.
        shared = {key for key in found.carried - found.local if not isinstance(self._stands[0].values[key], GENERATORS)}
        carrying.common = sorted(shared.difference(carrying.counters))
        carrying.lazy = sorted(shared & self._runs[0].changed - self._runs[1].changed)

    def evolving(self, carrying: Carrying) -> list[Key]:
        """What changes with every call, and is not set from the record."""
        return [key for key in carrying.common if self._second is not self._first and key in self._runs[1].changed]

    def _why_unreplicable(self, found: Findings, carrying: Carrying) -> str:
        first, anatomy = self._first, self._first.anatomy
        merged = {i for module in anatomy.modules if mergeable(module) for i in self._statistics(module)}
        names = [anatomy.states[index].name for index in sorted(found.written - merged)]
        if names := names + [spell(key) for key in self.evolving(carrying)]:
            return f"the model updates {names[0]} as it runs"
        return first.outside_state or self._second.outside_state

    def _statistics(self, module: nn.Module) -> set[int]:
        """A BatchNorm's buffers, unless a run both updates them and uses them."""
        first = self._first
        own = {index for index in first.anatomy.states_in(module) if not first.anatomy.states[index].is_parameter}
        used = {index for index in own & first.read if first.anatomy.states[index].tensor.is_floating_point()}
        return set() if used & first.written else own


def checkpoints_matter(recorder: Recorder) -> bool:
    """Whether a checkpointed region changes state in this run. One process would run it twice, and so must swaprt."""
    changes = recorder.changes
    users = recorder.stateful.union(*(changes.by_layers[key] or [None] for key in changes.changed))
    return any(recorder.python_random or not users.isdisjoint(region) for region in recorder.kept)
