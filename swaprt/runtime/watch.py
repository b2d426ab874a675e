"""Holds every run to what its recording assumed. A stage that breaks an assumption raises a `GuardFailure`.

It does so before its values leave the rank, so that no backward pass has seen that microbatch.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from swaprt.autograd import labels
from swaprt.comm.failures import is_out_of_memory
from swaprt.errors import SplitError
from swaprt.model.absent import is_away
from swaprt.model.anatomy import Anatomy
from swaprt.model.randomness import PythonRandom
from swaprt.model.statistics import mergeable
from swaprt.runtime.program import Program
from swaprt.runtime.replicas import Growth, unreplicable
from swaprt.split.effects import changeable
from swaprt.split.interception import report_access
from swaprt.split.replay import Run
from swaprt.split.tape import Handover
from swaprt.state.accesses import DataWrites, reporting
from swaprt.state.contents import Contents, items_of
from swaprt.state.findings import Findings, findings_of
from swaprt.state.snapshot import SMALL, Key, Snapshot, Tripwire, spell, state_keys, value_of
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

UNDONE_BYTES = 64 * SMALL  # a larger tensor that calls update is not copied, so its update cannot be undone
_QUIET_THREADS = "MainThread", "swaprt", "QueueFeederThread", "tqdm"  # these draw no random numbers


class GuardFailure(SplitError):
    def __init__(self, what: str, findings: Findings) -> None:
        super().__init__(f"{what}, unlike in the dry run that the plan rests on.")
        self.findings = findings


class WatchedRun(Run):
    def __init__(
        self, program: Program, given: Handover, modules: dict[str, nn.Module], microbatch: int, named: list[Any]
    ) -> None:
        """`named` has the containers that the function reaches without being given them."""
        super().__init__(program.route, given, program.record.needed)
        self.program, self.microbatch, self._modules = program, microbatch, modules
        self.at_cut: Snapshot | None = None  # of the state in glue that the stage before has read
        self.leaky: str | None = None
        self.leaving: set[str] = set()  # layers that have put a part of the graph into one of those
        self._named, self._regions, self._open_regions = named, 0, 0
        self.undoubled: str | None = None  # it has state, and the script's checkpoint would have run it twice

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        record = self.program.record
        self._regions += not self._open_regions
        if self.running is not None:
            self._check_kept(self.running)
        elif self._regions > record.regions and record.findings.in_glue:
            self.undoubled = "code between layers"
        self._open_regions += 1
        try:
            yield
        finally:
            self._open_regions -= 1

    def _check_kept(self, layer: str) -> None:
        if layer not in self.program.pure and layer not in self.program.record.kept:
            self.undoubled = layer

    def plain(self, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        result = func(*args, **kwargs)
        if self.program.heads:
            labels.follow(func, args, kwargs, result)
        return result

    def begin_site(self, key: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        if self.accesses.first_read and 0 < self.replayed == self.count:
            self.at_cut = Snapshot(self._modules, only=self.program.followed.intersection(self.accesses.first_read))

    def execute(
        self, key: str, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], module: object
    ) -> Any:
        given = None
        if self._open_regions and module is not None:
            self._check_kept(key)
        for _, value in changeable(args, kwargs) if module is not None and key in self.program.pure else ():
            given = given or Contents(tensors=False)
            given.keep(value, depth=1)
        held = list(map(items_of, self._named)) if module is not None else []
        result = super().execute(key, func, args, kwargs, operands, module)
        for container, old in zip(self._named, held, strict=False):
            known = set(map(id, old))
            if any(t.grad_fn for item in items_of(container) if id(item) not in known for t in tree.tensors(item)):
                self.leaving.add(key)
        if given is not None and given.changed():
            self.leaky = key
        return result


class Watch:
    """It serves many calls, one at a time."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy, self._modules, self.states = anatomy, anatomy.distinct, state_keys(anatomy)
        self._tripwire: Tripwire | None = None
        self._after_backward = False
        self._known: tuple[Findings, Findings] | None = None

    def _arm(self) -> Tripwire:
        if self._known != (self._findings, self.noted) or self._tripwire is None or not self._tripwire.same_objects():
            self._known = self._findings, self.noted
            self._tripwire = Tripwire(self._modules, self.expected(self._findings | self.noted))
        self._tripwire.arm()
        return self._tripwire

    def attributes(self) -> Tripwire:
        """As they are now, between two calls."""
        return self._wire if self._wire.same_objects() else self._arm()

    def expected(self, findings: Findings) -> set[Key]:
        written = {key for key, index in self.states.items() if index in findings.written} if findings.written else ()
        return {*written, *(findings.watched - findings.restored | findings.changed)}

    @contextlib.contextmanager
    def during_call(
        self, programs: Sequence[Program], noted: Findings, strict: bool, replicated: bool, at_leisure: bool
    ) -> Iterator[None]:
        """Unless it is `strict`, microbatches run whole and one after the other, and no change can do harm.

        If it is `at_leisure`, no backward pass and no other microbatch follows, so the slowest check can wait until
        this rank has sent all. The caller then calls `check_state`.
        """
        self._at_leisure = at_leisure
        self._findings, self.noted, self.strict = programs[0].record.findings, noted, strict
        self._wire, self._replicated, self._undoable = self._arm(), replicated, True
        expected, self._noted_before = set(self._wire.expected), noted
        read = {key for key in expected if key in self._findings.carried or key in self.states}
        self._forward_only = read - self._findings.in_backward - self._findings.in_glue if strict else set()
        self._start = [Snapshot(self._modules, UNDONE_BYTES, read), Snapshot(self._modules, only=expected - read)]
        self._random = None if self._findings.python_random or not strict else PythonRandom()
        self._writes = DataWrites(programs[0].constant)
        norms = self._modules.items() if replicated and self._findings.written else ()
        self._modes = {(name, "training") for name, module in norms if mergeable(module)} - self._findings.changed
        self.built: set[Key] = set()  # by this replica, in its first microbatch
        unsaved = self._findings.written - self._findings.saved if strict and programs[0].training else ()
        self._unsaved = [state for index in unsaved if not is_away((state := self._anatomy.states[index]).tensor)]
        # A graph that only adds to a weight's gradient refers to it through this node.
        self._edges = [get_gradient_edge(state.tensor) for state in self._unsaved if state.tensor.requires_grad]
        with contextlib.ExitStack() as stack:
            if strict:
                stack.enter_context(reporting(self._modules, self._findings.changed | self._modes, report_access))
                stack.enter_context(self._writes.watching())
            yield
        self._edges.clear()
        self._note_backward()
        if not at_leisure:
            self._note(in_backward=False)

    def _note(self, in_backward: bool) -> None:
        keys, written = self._wire.violations(thorough=not in_backward), self._writes.written()
        keys.update(key for key, index in (self.states.items() if written else ()) if index in written)
        if keys:
            self.noted |= findings_of(self._wire, keys, self.states, in_backward)
            if any(name in private.STRUCTURE for _, name in keys):
                flags = {key for key in keys if isinstance(value_of(self._modules, key), bool | str | dict)}
                self.noted |= Findings(local=frozenset(flags))
            self._wire = self._arm()
            self._writes.forget()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """What backward has changed cannot be taken back."""
        before = Snapshot(self._modules, only=self._forward_only) if self._forward_only else None
        yield
        if before is not None and (keys := before.changes()):
            self.noted |= Findings(in_backward=frozenset(keys))
        self._after_backward = self.strict

    def _note_backward(self) -> None:
        """Once for several backward passes in a row."""
        if self._after_backward:
            self._after_backward = False
            self._note(in_backward=True)

    @contextlib.contextmanager
    def stage(self, run: WatchedRun, batch: object, first: bool, units: Sequence[str] | None) -> Iterator[None]:
        """It is the replica's `first` microbatch. `units` are those that the timetable has put in order here."""
        if not self.strict:
            run.unwatched = True
            yield
            return
        self._note_backward()
        carrying, tensors = run.program.record.carrying, tree.tensors(batch)
        versions = list(map(private.version, tensors))
        growth = Growth(self._modules, carrying.common) if self._replicated and carrying.common else None
        references = [(state, state.tensor, private.holders_of(state.tensor)) for state in self._unsaved]

        def check_state(now: bool) -> None:
            self._undoable &= versions == list(map(private.version, tensors))
            if now:
                self.check_state()
            self._check_random()
            self._check_accesses(run)

        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                check_state(True)  # a guard failure may well be its cause
            raise
        check_state(not self._at_leisure)
        if growth is not None:
            self.built |= (keys := growth.other_changes())
            if keys := keys.difference(carrying.lazy if first else ()):
                raise SplitError(unreplicable(f"the model updates {spell(min(keys))} as it runs"))
        if run.at_cut is not None and (keys := run.at_cut.changes()):
            raise GuardFailure(f"{spell(min(keys))} was read before a cut and changed after it", Findings())
        if saved := [
            state for state, own, counts in references if private.holders_of(own) != counts and state.tensor is own
        ]:
            raise GuardFailure(
                f"{saved[0].name} was saved for backward", Findings(saved=frozenset(s.index for s in saved))
            )
        if run.leaving:
            raise GuardFailure(
                f"{min(run.leaving)} left a result in a container", Findings(opened=frozenset(run.leaving))
            )
        if run.undoubled is not None:
            raise GuardFailure(f"{run.undoubled}, which has state, was checkpointed", Findings(scripted=True))
        if run.leaky is not None:
            raise GuardFailure(f"{run.leaky} changed an object that it was given", Findings())
        if units is not None:
            if strays := run.program.stateful.intersection(e[0] for e in run.tape[run.replayed :]).difference(units):
                raise GuardFailure(f"{min(strays)}, which has state, was used in a further stage", Findings())

    def check_state(self) -> None:
        keys, written = self._wire.violations(thorough=self._at_leisure), self._writes.written()
        if keys or written:
            names = [*map(spell, keys), *(self._anatomy.states[index].name for index in written)]
            found = findings_of(self._wire, keys, self.states, False) | Findings(written=frozenset(written))
            self._undoable &= self._wire.restorable() and self._writes.restorable()
            self._wire.restore()  # at once, since earlier microbatches go on
            self._writes.restore()
            self._wire.arm()
            raise GuardFailure(f"{min(names)} was updated", found)

    def _check_random(self) -> None:
        if self._random is not None and self._random.moved():
            if any(not thread.name.startswith(_QUIET_THREADS) for thread in threading.enumerate()):
                self._random = None  # a loader's thread may have drawn, and its numbers must not be repeated
                return
            self._random.restore()
            raise GuardFailure("Python's or NumPy's random generator was used", Findings(python_random=True))

    def _check_accesses(self, run: WatchedRun) -> None:
        carrying, accesses = run.program.record.carrying, run.accesses
        if not accesses.users and not accesses.setters and not accesses.first_read:
            return
        if keys := self._modes.intersection(accesses.setters).difference(carrying.resets):
            raise GuardFailure(f"{spell(min(keys))} was set, so a replica may read its own statistics", Findings())
        for key, users in accesses.users.items():
            home = carrying.homes.get(key)
            if home is not None and users != {home}:
                raise GuardFailure(f"{spell(key)} was used outside its layer", Findings(opened=frozenset([home])))
            if layers := frozenset(filter(None, accesses.setters.get(key, ()))) - {home}:
                raise GuardFailure(f"{spell(key)} was set by {min(layers)}", Findings(opened=layers))
        if keys := accesses.first_read.keys() - self._modes - self._findings.carried - set(carrying.scratch):
            raise GuardFailure(f"{spell(min(keys))} was read before it was set", Findings(carried=frozenset(keys)))

    def changed(self) -> set[Key]:
        """Of the expected keys, since the call began."""
        return self._start[0].changes() | self._start[1].changes()

    def undoable(self) -> bool:
        return self._undoable and (self.strict or self.noted is self._noted_before) and self._start[0].restorable()

    def undo(self) -> None:
        for snapshot in self._start:
            snapshot.restore()

    def end_call(self) -> None:
        """Let go of the copies."""
        self._start, self._writes, self._after_backward = [], DataWrites({}), False
