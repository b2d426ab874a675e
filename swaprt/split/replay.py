"""Runs the user's function as one stage of a pipeline.

Every stage calls the function from its start. A *site* is a layer call, or an operation between
layers that touches a weight, a value derived from one, or the random generator:

    sites    0     1     2     3     4     5
           |-- on the tape --|-- this stage --|-- another rank's
             return a received   run for real,   collect the values that are
             tensor or a ghost   extend the tape  still needed, and unwind

Everything else, such as masks and position ids, is computed by every stage and never travels. The
tape holds only shapes and plain results, and is made afresh for each microbatch. So shapes, and even
the sequence of sites, may differ from one microbatch to the next.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from swaprt.autograd import logits
from swaprt.errors import SplitError
from swaprt.hooks import kernels
from swaprt.model.absent import Ghost, make_ghost, missing_value
from swaprt.split import ties
from swaprt.split.aliases import Aliases
from swaprt.split.attributes import Accesses
from swaprt.split.effects import Effects
from swaprt.split.interception import current
from swaprt.split.route import Route
from swaprt.split.tape import (
    ARGUMENT,
    END,
    HANDLE,
    KEYS,
    NEW,
    OPAQUE,
    OPERAND,
    PLAIN,
    REPEAT,
    Handover,
    Value,
    value_number,
)
from swaprt.state.snapshot import Key
from swaprt.support import private, tree
from swaprt.support.metadata import FLAG_SETTERS, METADATA
from swaprt.support.signatures import Args, Function, Kwargs

HOST_READS = frozenset(
    [Tensor.__bool__, Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__]
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
Versions = dict[int, int]
Needed = Callable[["Run", str], Callable[[int], bool] | None]

_CPU, _NOTHING = torch.device("cpu"), contextlib.nullcontext()


def _call_path() -> int:
    """Stands for the chain of calls that led here from the stage's start. Ranks need not make the same reads."""
    frame: Any = sys._getframe(1)
    positions = []
    while frame is not None and frame.f_code is not Run.__call__.__code__:
        positions.append(frame.f_lasti)
        frame = frame.f_back
    return hash(tuple(positions))


def _notes(tensor: Tensor) -> bytes | None:
    """The plain attributes that a layer has set on its result."""
    if type(tensor) is not Tensor:
        return None
    return tree.pack({name: value for name, value in vars(tensor).items() if tree.is_plain(value)})


class Unwind(BaseException):
    """Ends a stage. It is no `Exception`, so the user's handlers let it pass."""


class Run(TorchFunctionMode):
    off_inside_layers = True  # so that they run at full speed

    def __init__(self, route: Route, given: Handover, needed: Needed | None = None) -> None:
        """At a cut, `needed(run, key)` gives a test of value numbers, or None to send all that are in reach."""
        self.route, self.needed = route, needed
        self.tape, self.reads, self.told = given.tape, given.reads, given.told
        self.effects: Effects | None = None  # in a call that the script makes on the model itself
        self.replayed, self.count, self.reads_done = len(given.tape), 0, 0
        self.values: dict[int, Value] = {}
        self.newest: Value | None = None
        self.inside = False  # a layer or a single operation
        self.running: str | None = None  # that layer
        self.accesses = Accesses()
        self.unwatched = False  # it is the only stage, and nobody will look at its tape
        self.on_unit: Callable[[str, list[Tensor]], None] | None = None
        self.on_function: Callable[[object], None] | None = None  # gets the result of each custom Function
        self.call_layer: Callable[[str, Any, Any, Any], object] | None = None
        self.handover: Handover | None = None
        self.last = False  # of the stages
        self._random, self._on, self._any_missing = given.random, True, bool(given.shared)
        self._aliases = Aliases(given.tensors, given.shared)
        self._received = {n[0]: (n, t) for n, t in zip(given.numbers, given.tensors, strict=True)}
        given.tensors = []  # whether a value is still in reach is judged by its references
        self._applying: tuple[str, list[Tensor], list[Tensor] | None] | None = None
        self._flags: dict[int, tuple[Tensor, bool]] = {}

    def __call__(self, function: Callable[[], object], last: bool) -> Any:
        """Run the stage. Unless it is the `last`, it leaves a `handover` and returns nothing."""
        outer = current.run, current.keeping
        current.run, current.keeping = self, self.route.keeping
        self.last = last
        self._resume_random()
        gradients = torch.is_grad_enabled()
        try:
            private.push_function_mode(self)
            try:
                with kernels.intercepted(self.kernel) if kernels.in_use() else _NOTHING:
                    result = function()
            finally:
                if self._on:
                    private.remove_function_mode(self)
            if self.count < self.replayed:
                raise self._diverged(END)
            if last:
                self._check(tree.tensors(result))
                return result
            self._cut(END, tree.tensors(result))
        except Unwind:
            for tensor, flag in self._flags.values():
                tensor.requires_grad_(flag)
        finally:
            current.run, current.keeping = outer
            if torch.is_grad_enabled() != gradients:
                torch.set_grad_enabled(gradients)
        return None

    # The three kinds of site

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.inside or func in METADATA:
            return func(*args, **kwargs)
        operands = tree.tensors((*args, *kwargs.values()) if kwargs else args)
        derived, unit = self._classify(operands)
        if unit is not None and func in FLAG_SETTERS:
            self._flags.setdefault(id(args[0]), (args[0], args[0].requires_grad))
            return func(*args, **kwargs)
        if self._applying is not None:
            if unit is not None:
                self._enter_nested(unit, operands)
            return func(*args, **kwargs)
        key = KEYS.get(name := getattr(func, "__name__", "operation"), name)
        if func in ties.TYING and (tie := ties.tied_from(func, args, kwargs, self._born)) is not None:
            self.tie(*tie)
        if derived or unit is not None or key in self.route.random:
            return self._site(unit or key, unit, func, args, kwargs, operands, None)
        if func not in HOST_READS:
            return self.plain(func, args, kwargs, operands)
        place, index = _call_path(), self.reads_done
        if index == len(self.reads) or self.reads[index][0] != place:  # only the first stage to get here stalls
            self.reads[index:] = [(place, tree.pack(tree.flatten(func(*args))))]
        self.reads_done += 1
        return tree.unflatten(*tree.unpack(self.reads[index][1]))

    def layer(self, name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.count < self.replayed:
            result = self._replay(name, args, kwargs)
            if self.effects is not None:
                self.effects.replay(self.count - 1, args, kwargs)
            return result
        popped = self.off_inside_layers and private.pop_function_mode_if(self)
        if popped and self.unwatched and self.on_unit is None and self._applying is None:
            self.inside, self._on = True, False  # nothing follows that needs a tape, so the rest is plain PyTorch
            return call(*args, **kwargs)
        try:
            operands = tree.tensors((*args, *kwargs.values()) if kwargs else args)
            if self._applying is None and self.effects is not None:
                site = functools.partial(self._site, name, name, call, args, kwargs, operands, module)
                return self.effects.around(self.count, args, kwargs, site)
            if self._applying is None:
                return self._site(name, name, call, args, kwargs, operands, module)
            self._enter_nested(name, operands)
            return self.execute(name, call, args, kwargs, operands, module)
        finally:
            if popped:
                private.push_function_mode(self)

    def kernel(self, name: str, launch: Function, args: Args, kwargs: Kwargs) -> object:
        """A Triton launch on a value or a weight is a site, which may write to any of its tensors."""
        if self.inside or self._applying is not None:
            return launch(*args, **kwargs)

        def without_result(*args: object, **kwargs: object) -> None:
            with private.no_torch_function():  # or each address that it takes would be a site
                launch(*args, **kwargs)

        if not any(self._classify(tree.tensors((args, kwargs)))):
            without_result(*args, **kwargs)
            return None
        return self.function(name, without_result, args, kwargs, writes=True)

    def function(self, key: str, apply: Function, args: Args, kwargs: Kwargs, writes: bool = False) -> Any:
        """A custom Function is one site, and belongs to the first layer or weight that it uses."""
        if self.inside or self._applying is not None:
            return apply(*args, **kwargs)
        if self.count < self.replayed:
            return self._replay(key, args, kwargs)
        operands = tree.tensors(kwargs, tree.tensors(args))
        with private.no_torch_function():
            self._applying = key, operands, [generator.get_state() for generator in self.route.generators]
            self.begin_site(key, args, kwargs, operands)
            before = {position: -1 if writes else version for position, version in self._versions(operands).items()}
            if (unit := self._classify(operands)[1]) is not None:
                self._enter_nested(unit, operands)
            self._check(operands)
        result = apply(*args, **kwargs)
        self._applying = None
        with private.no_torch_function():
            return self._note(key, result, args, kwargs, operands, before)

    def plain(self, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        """An operation that is no site."""
        return func(*args, **kwargs)

    def tie(self, first: int, why: str) -> None:
        """There may be no cut from before site `first` up to here."""
        if max(first, 1) <= self.replayed <= self.count and not self.inside:
            raise SplitError(f"The model is cut after {self.tape[self.replayed - 1][0]}, but {why}.")

    def region(self) -> contextlib.AbstractContextManager[object]:
        """Around a region that the script has checkpointed, and that runs as plain code."""
        return _NOTHING

    def access(self, key: Key, use: int) -> None:
        self.accesses.note(key, use, self.running, self.count)

    # Running a site

    def number_of(self, tensor: Tensor) -> int | None:
        """If it is a value, or the ghost of one."""
        if type(tensor) is Ghost:
            return tensor.number
        return None if id(tensor) not in self.values or (value := self.value_of(tensor)) is None else value.numbers[0]

    def _born(self, tensor: Tensor) -> int:
        return -1 if (number := self.number_of(tensor)) is None else number >> 20

    def nodes(self) -> list[object]:
        """The autograd nodes of the values that are still alive."""
        alive = (value.reference() for value in self.values.values())
        return [tensor.grad_fn for tensor in alive if tensor is not None and tensor.grad_fn is not None]

    def value_of(self, tensor: Tensor) -> Value | None:
        value = self.values.get(id(tensor))
        return value if value is not None and value.reference() is tensor else None

    def _classify(self, operands: list[Tensor]) -> tuple[bool, str | None]:
        derived, unit = False, None
        values, states = self.values, self.route.states
        for tensor, identity in zip(operands, map(id, operands), strict=True):
            if unit is None and identity in states:
                unit = states[identity]
            derived = (
                derived or type(tensor) is Ghost or (identity in values and values[identity].reference() is tensor)
            )
        return derived, unit

    def _check(self, operands: list[Tensor]) -> None:
        for tensor in operands:
            if (value := self.value_of(tensor)) is not None and (value.missing or self._aliases.outdated(tensor)):
                raise missing_value(self.tape[value.numbers[0] >> 20][0])

    def _versions(self, operands: list[Tensor]) -> Versions:
        """The positions and versions of the operands that a write would turn into values."""
        values, states = self.values, self.route.states
        return {
            position: 0 if inference else private.VERSION_GETTER(tensor)
            for position, tensor, identity, inference in zip(
                itertools.count(), operands, map(id, operands), map(Tensor.is_inference, operands)
            )
            if identity not in states and (identity not in values or values[identity].reference() is not tensor)
        }

    def _site(
        self,
        key: str,
        unit: str | None,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        operands: list[Tensor],
        module: object,
    ) -> Any:
        if self.count < self.replayed:
            return self._replay(key, args, kwargs)
        with private.no_torch_function():
            if unit is not None and unit not in self.route.local:
                self._cut(key, operands)
            if self._any_missing:
                self._check(operands)
            kinds = list(map(type, operands))
            ghost: Any = operands[kinds.index(Ghost)] if Ghost in kinds else None
            if ghost is not None and module is None:  # a layer may never look at it
                raise missing_value(ghost.site)
            self.begin_site(key, args, kwargs, operands)
            if unit is not None and self.on_unit is not None:
                self.on_unit(unit, operands)
            before = self._versions(operands)
            if module is None and func == _SET_DATA and 0 in before:
                before[0] = -1  # a write that the version does not count
        try:
            result = self.execute(key, func, args, kwargs, operands, module)
        except RuntimeError as error:
            if ghost is None:
                raise
            raise missing_value(ghost.site) from error
        with private.no_torch_function():
            return self._note(key, result, args, kwargs, operands, before)

    def begin_site(self, key: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        """For subclasses that observe."""

    def execute(
        self, key: str, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], module: object
    ) -> Any:
        self.inside, self.running = True, None if module is None else key
        try:
            if module is not None and self.call_layer is not None:
                return self.call_layer(key, func, args, kwargs)
            return func(*args, **kwargs)
        finally:
            self.inside, self.running = False, None

    def _enter_nested(self, unit: str, operands: list[Tensor]) -> None:
        assert self._applying is not None
        key, outer_operands, random = self._applying
        with private.no_torch_function():
            if unit not in self.route.local:
                if random is None:
                    raise SplitError(
                        f"{key} runs as a whole, but {unit} in it is on another rank. Place them together."
                    )
                self._cut(key, outer_operands, random)  # nothing of it counts yet: the next stage starts it again
            self._applying = key, outer_operands, None
            if self.on_unit is not None:
                self.on_unit(unit, operands)

    def _note(self, key: str, result: Any, args: Args, kwargs: Kwargs, operands: list[Tensor], before: Versions) -> Any:
        """Put a site's result on the tape."""
        written = before and self._versions(operands) != before
        if type(result) is Tensor and not written and (identity := id(result)) not in self.values:
            if identity not in self.route.states and identity not in map(
                id, operands
            ):  # the usual case: one new tensor
                self.tape.append((key, None, (self._new(result, self.count << 20),), ()))
                self.count += 1
                return result
        leaves, structure = tree.flatten(result)
        described: list[Any] = []
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                described.append(self._describe_other(key, leaf, args, kwargs))
                continue
            number, value = value_number(self.count, position), self.value_of(leaf)
            operand = next((i for i, tensor in enumerate(operands) if tensor is leaf), None)
            if operand is not None:
                described.append((OPERAND, operand))
            elif value is not None and value.numbers[0] >> 20 == self.count:
                described.append((REPEAT, value.numbers[0] - value_number(self.count, 0)))
            else:
                if value is not None or id(leaf) in self.route.states:  # it needs an identity of its own
                    leaf = leaves[position] = leaf.view_as(leaf)
                    result = tree.unflatten(leaves, structure)
                described.append(self._new(leaf, number))
                continue
            if value is not None:
                value.numbers.append(number)
        writes: list[tuple[int, bool, bool]] = []
        for position, version in before.items():
            if private.version(operands[position]) != version:
                for is_base, tensor in ((True, private.view_base(operands[position])), (False, operands[position])):
                    if tensor is not None and self.value_of(tensor) is None:
                        self._new(tensor, value_number(self.count, len(leaves) + len(writes)))
                        writes.append((position, is_base, tensor.requires_grad))
        self.tape.append((key, structure, described, writes))
        self.count += 1
        return result

    def _new(self, tensor: Tensor, number: int) -> Any:
        self.values[id(tensor)] = self.newest = Value(tensor, [number])
        return (
            NEW,
            tuple(tensor.shape),
            tree.DTYPE_NAMES[tensor.dtype],
            tensor.requires_grad,
            tensor.is_cpu,
            _notes(tensor) if tensor.__dict__ else None,
        )

    def _describe_other(self, key: str, leaf: object, args: Args, kwargs: Kwargs) -> Any:
        if tree.is_plain(leaf):
            return PLAIN, tree.pack(leaf)
        if isinstance(leaf, RemovableHandle):
            return (HANDLE,)
        position = next((i for i, given in enumerate(tree.flatten((args, kwargs))[0]) if given is leaf), None)
        return (OPAQUE, type(leaf).__name__) if position is None else (ARGUMENT, position)

    # Replaying a site

    def _replay(self, key: str, args: Args, kwargs: Kwargs) -> Any:
        taped, structure, described, writes = self.tape[self.count]
        if taped != key:
            raise self._diverged(key)
        number = value_number(self.count, 0)
        leaves: list[Any] = []
        with private.no_torch_function():
            for entry in described:
                kind = entry[0]
                if kind == NEW:
                    if number in self._received:
                        numbers, leaf = self._received.pop(number)
                        self.values[id(leaf)] = Value(leaf, numbers)
                    else:
                        device = _CPU if entry[4] else self.route.device
                        leaf = make_ghost(key, number, entry[1], tree.DTYPES[entry[2]], device, entry[3])
                    if entry[5] is not None:
                        vars(leaf).update(tree.unpack(entry[5]))
                else:
                    leaf = self._replay_other(key, entry, leaves, args, kwargs)
                leaves.append(leaf)
                number += 1
            for position, is_base, needs_gradient in writes:
                tensor: Any = tree.tensors((args, kwargs))[position]
                self._replay_write(private.view_base(tensor) if is_base else tensor, number, needs_gradient)  # type: ignore[arg-type]
                number += 1
            self.count += 1
            if self.count == self.replayed:
                self._resume_random()  # again, in case the replayed code set a seed
        return leaves[0] if structure is None else tree.unflatten(leaves, structure)

    def _replay_other(self, key: str, entry: Any, leaves: list[Any], args: Args, kwargs: Kwargs) -> Any:
        kind = entry[0]
        if kind == PLAIN:
            return tree.unpack(entry[1])
        if kind == REPEAT:
            return leaves[entry[1]]
        if kind == OPERAND:
            operand = tree.tensors((args, kwargs))[entry[1]]
            if key == "requires_grad_" and type(operand) is Ghost:  # a reentrant checkpoint will ask
                operand.requires_grad_(*args[1:], **kwargs)
            return operand
        if kind == ARGUMENT:
            return tree.flatten((args, kwargs))[0][entry[1]]
        if kind == HANDLE:
            return RemovableHandle(OrderedDict())
        raise SplitError(f"{key} returned a {entry[1]}, which cannot travel to the next rank. Return tensors.")

    def _replay_write(self, tensor: Tensor, number: int, needs_gradient: bool) -> None:
        if number in self._received:
            numbers, contents = self._received.pop(number)
            with torch.set_grad_enabled(contents.requires_grad):
                tensor.copy_(contents)
            self.values[id(tensor)] = Value(tensor, numbers)
        else:
            self.values[id(tensor)] = Value(tensor, [number], missing=True)
            self._any_missing = True
            if needs_gradient and not tensor.requires_grad:  # glue may ask
                tensor.requires_grad_()

    def _resume_random(self) -> None:
        for generator, state in zip(self.route.generators, self._random, strict=False):
            generator.set_state(state)

    def _diverged(self, key: str) -> SplitError:
        return SplitError(
            f"This stage reached {key} where an earlier one ran {self.tape[self.count][0]}. Every stage calls the "
            "loss function, so it must take the same path for the same microbatch: keep the rank, the clock and "
            "counters outside the model out of its branches."
        )

    # Ending the stage

    def _cut(self, key: str, operands: list[Tensor], random: list[Tensor] | None = None) -> None:
        if self.last:
            raise SplitError(
                f"The model called {key} after the last stage had begun, later than in the dry run, and it is on "
                "another rank. Use `placement` to put the layers that repeat or change order on one rank."
            )
        needed = self.needed(self, key) if self.needed is not None else None
        pending = {id(tensor) for tensor in operands}
        numbers, tensors = [], []
        for identity, value in self.values.items():
            tensor = value.reference()
            if tensor is None or value.missing or self._aliases.outdated(tensor):
                continue
            if identity in pending or (
                any(map(needed, value.numbers)) if needed is not None else private.python_references(tensor) > 0
            ):
                numbers.append(value.numbers)
                tensors.append(tensor)
            if self.effects is not None and private.python_references(tensor) > 0:
                self.effects.keep(value.numbers[0], tensor)
        random = random or [generator.get_state() for generator in self.route.generators]
        if logits.Lazy in map(type, tensors):
            tensors = self._spell_out(tensors)
        shared = self._aliases.groups(tensors)
        self.handover = Handover(self.tape, self.reads, numbers, tensors, random, shared, self.told)
        raise Unwind

    def _spell_out(self, tensors: list[Tensor]) -> list[Tensor]:
        """Logits that cross a cut. A routed weight has to see their product, and this stage must not."""
        self.inside = True
        with private.subclass_functions():
            return list(map(logits.real, tensors))
