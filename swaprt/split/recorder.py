"""Watches one run of the whole function, inside the layers as well as between them."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.autograd import logits, weight_grads
from swaprt.model.anatomy import Anatomy
from swaprt.model.randomness import python_random
from swaprt.profiler.meter import Block, Meter
from swaprt.split import effects, ties
from swaprt.split.attributes import Changes
from swaprt.split.interception import report_access
from swaprt.split.probe import Probe
from swaprt.split.record import NEVER, Visit
from swaprt.split.replay import HOST_READS
from swaprt.split.route import Route
from swaprt.split.tape import OPAQUE, Handover, Value
from swaprt.state.accesses import reporting
from swaprt.state.side_state import SideState
from swaprt.state.snapshot import Key
from swaprt.support import patches, private, tree
from swaprt.support.metadata import METADATA
from swaprt.support.objects import reachable
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.support.tracebacks import users_line

UNSEEN_FUNCTION = "a custom Function runs through a name that holds its `apply`. Call it as `TheFunction.apply(...)`"
LATER = "Update it after the model's last layer"


@dataclass(eq=False)
class Life:
    """One value, from the site that makes it to the last that reads it."""

    value: Value
    block: Block
    size: int
    born: int
    readers: list[int] = field(default_factory=list)


@dataclass
class LayerCall:
    """The layer call that is running."""

    name: str
    site: int
    modules: set[int]
    given: set[int]  # ids of the tensors in its arguments
    derived: set[int]  # ids of those of its tensors whose contents come from a value


class Recorder(Probe):
    """Collects facts. `discovery` and `rules` draw the conclusions."""

    off_inside_layers = False

    def __init__(
        self, anatomy: Anatomy, route: Route, meter: Meter, changes: Changes, earlier: Recorder | None
    ) -> None:
        super().__init__(route, Handover())
        self.anatomy, self.meter, self.earlier = anatomy, meter, earlier
        self.accesses = self.changes = changes
        self.on_unit, meter.on_write = self._visit, self._written
        self.visits: list[Visit] = []
        self.lives: dict[Value, Life] = {}
        self.uses: dict[str, set[int]] = {}
        self.regions: list[Any] = []  # by site: the checkpoint that it runs in
        self.weight_regions: dict[tuple[str, int], set[Any]] = {}  # by layer call: those that it uses weights in
        self.to_open: dict[str, tuple[int, str]] = {}  # by layer: the site, and what the layer does
        self.no_cuts: list[tuple[int, float, str]] = []  # no cut at sites first to last, and why
        self.written: set[int] = set()
        self.read_by_glue: set[int] = set()
        self.replayed_by_visit: Counter[int] = Counter()
        self.calls: Counter[str] = Counter()
        self.dependent: set[str] = set()  # layers whose results depend on values, weights or chance
        self.on_independent: Callable[[Recorder, str], None] | None = None
        self.impure: set[str] = set()  # layers that could not simply be run again
        self.stateful: set[str | None] = set()  # those that change state, with None for glue
        self.kept: list[set[str | None]] = []  # by checkpointed region that ran as plain code: the layers, or None
        self.set_by_glue: set[Key] = set()
        self.read: set[int] = set()  # states, except where a BatchNorm only updates them
        self.plain_writes: dict[Block, str] = {}  # older memory that is no state's, and the layer that writes it
        self.outside_state = ""  # what carries over from one microbatch to the next, where swaprt cannot follow it
        self.caches: set[str] = set()
        self.random_names: set[str] = set()
        self.settled = 0
        self.batch: set[Block] = set()
        self.heads: dict[int, int] = {}  # the indices of the weights whose products may be lazy, by their ids
        self.lazy, self.fused = logits.Heads(), False
        self.side = SideState()
        self.writes_batch = self.python_random = self.differentiates = False
        self.makers: Any = WeakIdKeyDictionary()  # tensors made inside layers, and the call that made each
        self.state_blocks = {meter.block(s.tensor): s.index for s in anatomy.states}
        self._state_ids = {id(s.tensor): s.index for s in anatomy.states}
        self._call: LayerCall | None = None
        self._in_site, self._open_regions = False, 0
        self._inputs: dict[Block, set[str]] = defaultdict(set)  # the layers that were given each
        self._next_hook = RemovableHandle.next_id
        self._hooks_seen: set[tuple[nn.Module, int]] = set()
        self._generators: dict[torch.Generator, int] = {}  # the user's own, with the site that first draws from each
        self.hooked: list[str] = []  # modules that glue hooks and then unhooks
        self._glue_writes: set[Block] = set()
        attributes = Counter(id(v) for m in anatomy.modules for v in vars(m).values())
        self._shared_objects = {key for key, count in attributes.items() if count > 1}

    def forbid(self, first: int, last: float, why: str) -> None:
        self.no_cuts.append((first, last, why))

    def tie(self, first: int, why: str) -> None:
        if not self.inside and self._applying is None:
            self.forbid(first, np.inf if why == ties.CALLS_BACKWARD else self.count, why)

    def carries_over(self, why: str) -> None:
        self.forbid(0, np.inf, why)
        self.outside_state = self.outside_state or why

    def open(self, name: str, why: str, site: int | None = None) -> None:
        self.to_open.setdefault(name, (self.count if site is None else site, why))

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        if not self._open_regions:
            self.kept.append({self._call.name if self._call else None})
        self._open_regions += 1
        try:
            yield
        finally:
            self._open_regions -= 1

    def _changes_state(self) -> None:
        """Glue matters only inside a checkpointed region."""
        if self._call is not None:
            self.impure.add(self._call.name)
        if self._call is not None or self._open_regions:
            self.stateful.add(self._call.name if self._call else None)

    def _visit(self, unit: str, operands: list[Tensor]) -> None:
        if RemovableHandle.next_id != self._next_hook:
            self._next_hook = RemovableHandle.next_id
            for module in self.anatomy.modules:
                self._hooks_seen |= {(module, key) for table in private.forward_hook_tables(module) for key in table}
        work = self.meter.next_part() if self.visits else self.meter.parts[0]
        self.visits.append(Visit(unit, self.count, work))
        self.uses.setdefault(unit, set()).update(self._state_ids[id(t)] for t in operands if id(t) in self.route.states)

    # Every operation

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        operands = tree.tensors((args, kwargs))
        call, contents = self._call, func not in METADATA
        self.differentiates |= func is torch.autograd.grad or func in ties.BACKWARD
        for tensor in operands:
            self._seen(tensor, contents)
        if contents and not (func is F.batch_norm and (kwargs or {}).get("training")):
            self.read.update(self._state_ids[id(t)] for t in operands if id(t) in self._state_ids)
        if contents and call is None and not self.inside:
            self._watch_glue(func, args, kwargs or {}, operands)
        if isinstance(generator := (kwargs or {}).get("generator"), torch.Generator):
            self._changes_state()
            first = self._generators.setdefault(generator, self.count)
            self.forbid(first + 1, self.count, "both sides draw from one torch.Generator, whose state does not travel")
        drawn, is_head = self.meter.random_operators, func is F.linear and len(args) > 1 and id(args[1]) in self.heads
        func = self._lazy_linear if is_head and not kwargs else func
        result = super().__torch_function__(func, types, args, kwargs)
        drew = self.meter.random_operators != drawn
        if contents and self.visits and not is_head and any(t.requires_grad for t in tree.tensors(result)):
            self._count_temporary_gradients(func, args, kwargs or {}, operands)
        if call is not None and contents:
            derived = drew or any(id(t) in call.derived for t in operands)
            self._made(call, tree.tensors(result) + operands[:derived], operands, derived)
        elif drew and not self.inside and self._applying is None:
            self.random_names.add(func.__name__)
        return result

    def _lazy_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = self.lazy.linear(x, weight, bias)
        return F.linear(x, weight, bias) if result is NotImplemented else result

    _lazy_linear.__name__ = F.linear.__name__  # the key of its site

    def has_head(self, layer: str) -> bool:
        return self.fused and not self.uses[layer].isdisjoint(self.heads.values())

    def _count_temporary_gradients(self, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        work = self.visits[-1].work
        for weight in operands:
            if id(weight) in self._state_ids and weight.requires_grad and weight_grads.qualifies(weight, False):
                if not weight_grads.adds_in_place(func, args, kwargs):
                    work.gradient_temp = max(work.gradient_temp, weight.numel() * weight.itemsize)

    def _made(self, call: LayerCall, results: list[Tensor], operands: list[Tensor], derived: bool) -> None:
        for tensor in results:
            if not any(tensor is operand for operand in operands):
                self.makers[tensor] = call
            (call.derived.add if derived else call.derived.discard)(id(tensor))

    def _is_own_state(self, tensor: Tensor, maker: LayerCall) -> bool:
        """A layer may keep a tensor for its own next call, as long as no gradient has to flow back through it."""
        again = self._call is not None and self._call.name == maker.name
        with private.no_torch_function():
            return again and not tensor.requires_grad and self.changes.keeps(maker.name, tensor)

    def _seen(self, tensor: Tensor, contents: bool) -> None:
        call = self._call
        if (
            (maker := self.makers.get(tensor)) is not None
            and maker is not call
            and not self._is_own_state(tensor, maker)
        ):
            self.open(maker.name, "leaves a value behind that is read later", maker.site)
            if call is not None:
                self.open(call.name, "reads a value that is not among its arguments")
        if self.earlier is not None:
            maker = self.earlier.makers.get(tensor)
            if maker is not None and (call is None or call.name != maker.name):
                self.open(maker.name, "leaves a value behind for the next microbatch", 0)
            if contents and (value := self.earlier.value_of(tensor)) is not None:
                source = self.earlier.tape[value.numbers[0] >> 20][0]
                self.carries_over(
                    f"the result of {source} is kept outside any layer for the next microbatch. "
                    "Keep it in a registered buffer, updated in place"
                )
        if not contents:
            return
        with private.no_subclass_function():  # or lazy logits would be computed
            block = self.meter.block(tensor)
        if (value := self.value_of(tensor)) is not None:
            if value in self.lives:
                self.lives[value].readers.append(self.count)
            if call is not None and id(tensor) not in call.given:
                self.open(call.name, "reads a value that is not among its arguments")
        elif (index := self._state_ids.get(id(tensor))) is not None:
            if call is not None:
                self.uses[call.name].add(index)
                self.weight_regions.setdefault((call.name, call.site), set()).add(private.checkpoint_region())
            elif self._applying is not None and self.visits and self.visits[-1].site == self.count:
                self.uses[self.visits[-1].unit].add(index)
            if call is None:
                self.read_by_glue.add(index)
        elif block in self._glue_writes and not self._in_site and tensor not in self.makers:
            why = (
                "a tensor is written in place and then read through an older view of it. Take the view after the write"
            )
            self.forbid(block.writers[0] + 1, np.inf, why)

    def _watch_glue(self, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        lives = [self.lives[value] for t in operands if (value := self.value_of(t)) in self.lives]
        if func in HOST_READS or func in (Tensor.numpy, torch.equal, torch.allclose):
            self.settled = self.count + 1 if not lives else NEVER
        if func == Tensor.data.__set__ and id(args[0]) in self._state_ids:  # type: ignore[attr-defined]
            self.written.add(self._state_ids[id(args[0])])

    def plain(self, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        self.replayed_by_visit[max(len(self.visits) - 1, 0)] += 1
        return super().plain(func, args, kwargs, operands)

    def _written(self, tensor: Tensor) -> None:
        block, call = self.meter.block(tensor), self._call
        block.fresh |= self.meter.block(self.meter.standins.original(tensor)).fresh  # a weight that the run has made
        self.impure |= self._inputs.get(block, set())  # a second run would find another input
        if not block.fresh:
            self._changes_state()
        if block in self.state_blocks:
            self.written.add(self.state_blocks[block])
        elif block in self.batch:
            self.writes_batch = True
        elif not block.fresh and block in map(self.meter.block, self.side.tensors()):
            if self._in_site:
                self.forbid(self.count + 1, np.inf, f"a metric is updated before that, at {users_line()}. {LATER}")
        elif not block.fresh and call is None:
            self.carries_over(
                f"the loss function updates a tensor that outlives the microbatch, at {users_line()}. Register it as a "
                "buffer of the model, or return what it adds up and pass Pipeline reduce="
            )
        elif not block.fresh and call is not None:
            self.plain_writes[block] = call.name
            self.changes.storages.add(private.storage_id(tensor))
        if self._in_site:
            block.writers.append(self.count)
            if (
                call is None
                and block not in self.state_blocks
                and not any(block is life.block for life in self.lives.values())
            ):
                self._glue_writes.add(block)

    # Sites

    def begin_site(self, key: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
        self.describe(key, (args, kwargs))
        self.changes.reach(self.count)
        self.regions.append(private.checkpoint_region())
        if self._applying is None and private.in_function_forward():
            self.forbid(self.count, np.inf, UNSEEN_FUNCTION)
        for tensor in operands:
            self._seen(tensor, contents=True)
        self._in_site = True
        self._shapes = [(t, t.shape) for t in operands if self.value_of(t) is not None]

    def _note(self, key: str, result: object, args: Args, kwargs: Kwargs, operands: list[Tensor], before: Any) -> Any:
        site = self.count
        for tensor in tree.tensors(result):
            self.makers.pop(tensor, None)  # a custom Function may return what a layer in it made
        result = super()._note(key, result, args, kwargs, operands, before)
        self._in_site = False
        self.replayed_by_visit[max(len(self.visits) - 1, 0)] += 1
        bases = [base for base in map(private.view_base, operands) if base is not None]
        for tensor in [*tree.tensors(result), *operands, *bases]:
            if (value := self.value_of(tensor)) is not None and value not in self.lives:
                self.lives[value] = Life(value, self.meter.block(tensor), tensor.numel() * tensor.itemsize, site)
        for entry in self.tape[-1][2]:
            if entry[0] == OPAQUE and key in self.calls:
                self.open(key, f"returns a {entry[1]}, which cannot travel", site)
            elif entry[0] == OPAQUE:
                self.forbid(site + 1, np.inf, f"{key} returns a {entry[1]}, which cannot travel")
        if self.tape[-1][3] and key in self.calls:
            self.open(key, "writes to one of its arguments", site)
        if any(tensor.shape != shape for tensor, shape in self._shapes):
            self.forbid(site + 1, np.inf, f"{key} changes a tensor's shape in place. Use the form that returns a view")
        self._shapes = []
        return result

    def kernel(self, name: str, launch: Function, args: Args, kwargs: Kwargs) -> object:
        args, kwargs = self.meter.standins.substitute((args, kwargs))
        operands = tree.tensors((args, kwargs))
        with private.no_torch_function():
            for tensor in operands:
                self._seen(tensor, contents=True)
        if self._call is not None and not self._call.derived.isdisjoint(map(id, operands)):
            self._call.derived.update(map(id, operands))
        return super().kernel(name, launch, args, kwargs)

    def function(self, key: str, apply: Function, args: Args, kwargs: Kwargs, writes: bool = False) -> Any:
        args, kwargs = self.meter.standins.substitute((args, kwargs))
        result = super().function(key, apply, args, kwargs, writes)
        if self._call is not None:
            self._made(self._call, tree.tensors(result), tree.tensors(args), derived=True)
        return result

    def execute(self, key: str, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], module: Any) -> Any:
        if module is None:
            return super().execute(key, func, args, kwargs, operands, module)
        self.calls[key] += 1
        self.uses[key] |= self.anatomy.states_in(module)
        with private.no_torch_function():
            modules, blocks = {id(m) for m in module.modules()}, set(map(self.meter.block, operands))
            call = LayerCall(key, self.count, modules, {id(t) for t in operands}, set())
            for block in blocks:
                self._inputs[block].add(key)
            if self._open_regions:
                self.kept[-1].add(key)
            # The layer gets aliases, and its caller gets aliases of its results. Whatever else crosses
            # its boundary is then recognised by identity.
            aliases: dict[int, tuple[Tensor, Tensor]] = {}
            args, kwargs = (
                self._alias(args, call, aliases),
                {k: self._alias(v, call, aliases) for k, v in kwargs.items()},
            )
            call.derived |= {id(t) for t in operands if self.value_of(t) is not None}
            objects = self._objects(module, args, kwargs)
            before = [self._contents(item) for item in objects], python_random()
        self._call, side = call, self.side.keep()
        try:
            with self.changes.layer(key):
                result = self.run_layer(call, module, func, args, kwargs)
        finally:
            self._call = None
        with private.no_torch_function():
            self._compare(call, objects, before)
            if side.changed():
                self.open(key, "updates a metric")
            for original, alias in aliases.values():
                if private.has_gradient_hooks(alias) and (value := self.value_of(original)) in self.lives:
                    if min(self.lives[value].readers) < self.count:
                        self.forbid(self.lives[value].born + 1, self.count, f"{key} sets a gradient hook on its input")
            outputs = tree.tensors(result)
            if not outputs or any(id(t) in call.derived for t in outputs):
                self.dependent.add(key)
            elif self.on_independent is not None:
                self.on_independent(self, key)
            originals = {id(alias): original for original, alias in aliases.values()}
            for tensor in outputs:
                if id(tensor) not in call.given and (
                    self.value_of(tensor) or self.makers.get(tensor, call) is not call
                ):
                    self._seen(tensor, contents=True)
                    self.open(key, "returns a value that is not among its arguments")
            return tree.map_tensors(lambda t: t if id(t) in call.given else originals.get(id(t), _view(t)), result)

    def run_layer(self, call: LayerCall, module: nn.Module, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return super().execute(call.name, func, args, kwargs, [], module)

    def _alias(self, value: object, call: LayerCall, aliases: dict[int, tuple[Tensor, Tensor]]) -> Any:
        """Lists and dicts are left alone, because the caller must see what the layer does to them."""
        if type(value) is tuple:
            return tuple(self._alias(item, call, aliases) for item in value)
        if not isinstance(value, Tensor) or id(value) in self._state_ids or value.layout is not torch.strided:
            return value
        if id(value) not in aliases:
            alias = _view(value)
            aliases[id(value)] = value, alias
            if self.value_of(value) is not None or self._applying is not None:
                self.makers[alias] = call
                call.derived.add(id(alias))
        return aliases[id(value)][1]

    def _objects(self, module: nn.Module, args: Args, kwargs: Kwargs) -> list[Any]:
        """The mutable objects through which a layer could talk to the rest of the program."""
        for leaf in tree.flatten((args, kwargs))[0]:
            if not isinstance(leaf, Tensor) and not tree.is_plain(leaf):
                self.caches.add(tree.class_name(type(leaf)))
        shared = [v for m in module.modules() for v in vars(m).values() if id(v) in self._shared_objects]
        told = self.effects is not None and self._applying is None
        found = {id(item): item for item in (shared if told else [*args, *kwargs.values(), *shared])}
        if told and effects.changeable(args, kwargs):
            self.impure.add(self.visits[-1].unit)
        return [item for item in found.values() if not isinstance(item, Tensor) and not tree.is_plain(item)]

    @staticmethod
    def _contents(item: object) -> list[tuple[str, Any]]:
        return [(path, id(leaf) if isinstance(leaf, Tensor) else repr(leaf)) for path, leaf in reachable(item)]

    def _compare(self, call: LayerCall, objects: list[Any], before: Any) -> None:
        if python_random() != before[1]:
            self.open(call.name, "draws from Python's or NumPy's random generator")
        for item, contents in zip(objects, before[0], strict=True):
            if self._contents(item) != contents:
                self.impure.add(call.name)
                self.stateful.add(call.name)
                # An object that the layer stores its tensors in is a cache: it matters only if they are read.
                if not any(isinstance(leaf, Tensor) and self.makers.get(leaf) is call for _, leaf in reachable(item)):
                    self.open(call.name, f"changes a {type(item).__name__} that it shares with other code")

    # Attributes

    @contextlib.contextmanager
    def watching_attributes(self) -> Iterator[None]:
        set_attribute = nn.Module.__setattr__

        def noting(module: nn.Module, name: str, value: Any) -> None:
            self._attribute_set(module, name, value)
            set_attribute(module, name, value)

        with (
            patches.attribute("Module.__setattr__", nn.Module, "__setattr__", noting),
            nn.modules.module.register_module_buffer_registration_hook(self._buffer_set),
            reporting(self.anatomy.distinct, self.changes.homes, report_access),
        ):
            yield

    def _attribute_set(self, module: nn.Module, name: str, value: object) -> None:
        path, call = self.anatomy.names.get(id(module)), self._call
        self._changes_state()
        if path is not None and call is None:
            self.set_by_glue.add((path, name))
        elif path is not None and call is not None and id(module) not in call.modules:
            self.open(call.name, f"sets {name} on a module outside itself")

    def _buffer_set(self, module: nn.Module, name: str, value: Tensor | None) -> None:
        old = private.buffer_slots(module).get(name)
        if value is None or value is old or id(module) not in self.anatomy.names:
            return
        if self._call is not None and id(old) in self._state_ids:
            self.written.add(self._state_ids[id(old)])
        elif self._call is None and (self.value_of(value) is not None or id(old) in self.route.states):
            self.carries_over(
                f"the buffer {name} is rebound outside any layer. Update it in place, as with {name}.copy_(...)"
            )

    def finish(self, result: object, left: list[Tensor]) -> None:
        """The run has `left` these tensors in its side state."""
        gone = {m for m, key in self._hooks_seen if not any(key in table for table in private.forward_hook_tables(m))}
        self.hooked = sorted(self.anatomy.names[id(module)] for module in gone)
        with private.no_torch_function():
            self.shapes = [list(tensor.shape) for tensor in tree.tensors(result)]
            for tensor in tree.tensors(result) + left:
                self._seen(tensor, contents=True)


def _view(tensor: Tensor) -> Tensor:
    if type(tensor) is logits.Lazy:
        return logits.alias(tensor)
    if tensor.layout is not torch.strided:
        return tensor.clone()
    with torch.enable_grad():
        return tensor.view_as(tensor)
