"""Records each kind of block once, since a model's blocks repeat and each costs about 65 ms to run on fake tensors.

    block    0       1          2          3          4
             runs    runs, as   imitated   imitated   runs, as the last
                     the model

An imitation makes fake results like those of its model, and gets that one's costs. A layer is a model only if its call
has left no trace but its results, and its code has no place outside the model to leave one in. It is imitated only by
one with equal arguments and equal `likeness` traits, apart from attributes that the model never read, such as its
number. If the run shows anything that an imitation could have hidden, `discovery` records again without any.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from swaprt.plan.problem import Work
from swaprt.profiler.meter import Meter
from swaprt.split import likeness
from swaprt.split.likeness import Likeness, Traits
from swaprt.split.record import Visit
from swaprt.split.recorder import LayerCall, Recorder
from swaprt.state.accesses import reporting
from swaprt.state.snapshot import Key
from swaprt.state.variables import UsersCode, Variables
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

FEWEST = 4  # layers of one class. With fewer, none could be imitated.
MOST_MODELS = 8  # for one class

Counts = tuple[int, ...]


class Made(NamedTuple):
    """A tensor among a layer's results."""

    like: Tensor  # on the meta device
    needs_gradient: bool
    saved: bool
    derived: bool


class Given(NamedTuple):
    """One of a layer's own arguments among its results."""

    position: int


@dataclass
class Model:
    """A call that others may imitate."""

    call: LayerCall
    module: nn.Module
    visit: Visit
    arguments: Hashable
    traits: Traits
    unread: set[Key]
    variables: Variables  # as they were before it
    results: tuple[list[Any], tree.Structure]
    saves: list[bool]  # by operand
    regions: int  # that the script has checkpointed in it
    end: Counts  # of its visit's counts, before the glue that follows it


@dataclass
class Imitation:
    name: str
    model: Model
    visit: Visit
    end: Counts = ()
    backward: list[bool] = field(default_factory=list)  # has an entry once backward has passed


class Imitator(Recorder):
    def __init__(self, *args: Any, in_full: Collection[str] | None) -> None:
        """The layers `in_full` are not imitated. With None, none is."""
        super().__init__(*args)
        layers = {name: self.anatomy.named[name] for name in self.route.layers.values()}
        counts = Counter(map(type, layers.values()))
        last = {(type(module), name.rpartition(".")[0]): name for name, module in layers.items()}
        self._candidates = {name for name, own in layers.items() if counts[type(own)] >= FEWEST} - {*last.values()}
        if in_full is None or self.meter.standins.real or any(private.global_hook_tables()):
            self._candidates.clear()
        self._candidates.difference_update(in_full or (), self.changes.homes.values())
        self._likeness = Likeness(self.anatomy.names, self._state_ids)
        self._models: dict[type, list[Model]] = defaultdict(list)
        self._latest: dict[type, Traits] = {}
        self._varying: dict[type, set[Key]] = defaultdict(set)
        self._accesses = 0
        self.imitations: list[Imitation] = []

    def access(self, key: Key, use: int) -> None:
        self._accesses += 1
        super().access(key, use)

    def run_layer(self, call: LayerCall, module: nn.Module, func: Function, args: Args, kwargs: Kwargs) -> Any:
        arguments = None
        if call.name in self._candidates and self._applying is None and private.checkpoint_region() is None:
            with private.no_torch_function(), private.no_dispatch_modes():
                arguments, traits = self._describe_arguments(call, args, kwargs), self._likeness.traits(module)
        if arguments is None:
            return super().run_layer(call, module, func, args, kwargs)
        for model in self._models[type(module)]:
            if model.arguments == arguments and likeness.differences(model.traits, traits) <= model.unread:
                if model.call.name not in {*self.impure, *self.to_open} and not model.variables.changed():
                    return self._imitate(model, call, module, args, kwargs)
        return self._try_as_a_model(call, module, func, args, kwargs, arguments, traits)

    def _describe_arguments(self, call: LayerCall, args: Args, kwargs: Kwargs) -> Hashable:
        """None if there is one that cannot be compared."""
        standins, (leaves, structure) = self.meter.standins, tree.flatten((args, kwargs))
        blocks, described = [], list[Hashable]()
        for leaf in leaves:
            if tree.is_plain(leaf):
                described.append(repr(leaf))
                continue
            if not (type(leaf) is Tensor or (isinstance(leaf, Tensor) and private.is_fake(leaf))):
                return None
            if leaf.layout is not torch.strided:
                return None
            blocks.append(block := self.meter.block(leaf))
            outline = leaf.shape, leaf.stride(), leaf.storage_offset(), leaf.dtype, leaf.device, leaf.requires_grad
            is_value = private.is_fake(leaf) and not standins.knows(leaf) and not standins.is_weight(leaf)
            contents = (block.size, block.fresh, blocks.index(block)) if is_value else (block, private.version(leaf))
            described.append((outline, contents, block.saved, id(leaf) in call.derived))
        autocast = [private.autocast_state(kind) for kind in ("cpu", self.route.device.type)]
        return structure, *described, *autocast, torch.is_grad_enabled(), bool(self._open_regions)

    def _traces(self) -> Hashable:
        """What a harmless call leaves as it is."""
        found = self.no_cuts, self.to_open, self.written, self.plain_writes, self.lazy.products, self._generators
        return *map(len, found), RemovableHandle.next_id, self._accesses, self.meter.real_draws, self.outside_state

    def _try_as_a_model(
        self,
        call: LayerCall,
        module: nn.Module,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        arguments: Hashable,
        traits: Traits,
    ) -> Any:
        kind, earlier = type(module), self._latest.get(type(module))
        self._latest[kind] = traits
        if earlier is None or len(self._models[kind]) == MOST_MODELS:
            return super().run_layer(call, module, func, args, kwargs)
        if not likeness.keeps_to_itself(code := UsersCode(list(module.modules()))):
            return super().run_layer(call, module, func, args, kwargs)
        self._varying[kind] |= likeness.differences(earlier, traits)
        unread = {key for key in self._varying[kind] if likeness.shows_its_reads(module, key)}
        traces, regions, variables = self._traces(), len(self.kept), Variables(code)
        with reporting(dict(module.named_modules()), list(unread), lambda key, _: unread.discard(key)):
            result = super().run_layer(call, module, func, args, kwargs)
        with private.no_torch_function(), private.no_dispatch_modes():
            operands, (leaves, structure) = tree.tensors((args, kwargs)), tree.flatten(result)
            results = self._describe_results(call, leaves, operands)
            changes = likeness.differences(traits, self._likeness.traits(module)) - unread
            if results is not None and self._traces() == traces and not changes:
                saves = [self.meter.block(tensor).saved for tensor in operands]
                facts = (
                    unread,
                    variables,
                    (results, structure),
                    saves,
                    len(self.kept) - regions,
                    _counts(self.visits[-1].work),
                )
                self._models[kind].append(Model(call, module, self.visits[-1], arguments, traits, *facts))
        return result

    def _describe_results(self, call: LayerCall, leaves: Sequence[Any], operands: Sequence[Tensor]) -> list[Any] | None:
        """None unless each tensor is an argument, or has new memory to itself."""
        standins, positions = self.meter.standins, {id(tensor): place for place, tensor in enumerate(operands)}
        taken, described = set(map(self.meter.block, operands)), list[Any]()
        for leaf in leaves:
            if tree.is_plain(leaf) and type(leaf).__module__ in ("builtins", "torch"):
                described.append(leaf)
            elif id(leaf) in positions:
                described.append(Given(positions[id(leaf)]))
            elif isinstance(leaf, Tensor) and private.is_fake(leaf) and leaf.layout is torch.strided:
                block, is_own = self.meter.block(leaf), self.makers.get(leaf) is call
                if block in taken or not (is_own and block.counted) or block.size != leaf.numel() * leaf.itemsize:
                    return None
                like = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
                has_notes = vars(leaf).keys() - vars(standins.fake(like)).keys()
                if standins.knows(leaf) or leaf.device != standins.device or has_notes:
                    return None
                taken.add(block)
                described.append(Made(like, leaf.requires_grad, block.saved, id(leaf) in call.derived))
            else:
                return None
        return described

    def _imitate(self, model: Model, call: LayerCall, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        imitation, meter = Imitation(call.name, model, self.visits[-1]), self.meter
        with private.no_torch_function(), private.no_dispatch_modes():
            operands, (described, structure) = tree.tensors((args, kwargs)), model.results
            wanted = [own for own in described if isinstance(own, Made)]
            anchor = meter.standins.fake(torch.empty(0, device="meta")).requires_grad_()
            made = private.apply_unseen(_Imitated, meter, wanted, imitation.backward, anchor, *operands)
            saves = [*model.saves, *(own.saved for own in wanted)]
            for tensor, saved in zip([*operands, *made], saves, strict=True):
                meter.note_saved(tensor) if saved else None
            for tensor, own in zip(made, wanted, strict=True):
                self._made(call, [tensor], operands, own.derived)
        self._take_over_facts(model, call, module)
        imitation.end = _counts(self.visits[-1].work)
        self.imitations.append(imitation)
        new = iter(made)
        leaves = [next(new) if type(o) is Made else operands[o.position] if type(o) is Given else o for o in described]
        return tree.unflatten(leaves, structure)

    def _take_over_facts(self, model: Model, call: LayerCall, module: nn.Module) -> None:
        theirs, own = (
            [index for inner in layer.modules() for index in self.anatomy.own_states(inner)]
            for layer in (model.module, module)
        )
        self.uses[call.name] |= self.uses[model.call.name].difference(theirs)
        self.read.update(index for index, other in zip(own, theirs, strict=True) if other in self.read)
        self.kept += [{call.name} for _ in range(model.regions)]
        if (regions := self.weight_regions.get((model.call.name, model.call.site))) is not None:
            self.weight_regions[call.name, call.site] = regions

    def hides_something(self) -> bool:
        """Whether a layer of an imitated class has turned out not to keep to itself."""
        imitated = {type(own.model.module) for own in self.imitations}
        return any(type(self.anatomy.named[name]) in imitated for name in self.to_open)

    def share_costs(self) -> set[str]:
        """After backward. Returns the layers whose costs are not their models', as other glue follows them."""
        unlike = set()
        for own in self.imitations:
            work, theirs = own.visit.work, own.model.visit.work
            glue = _after(own.end, work), bool(own.backward or work.backward.operators)
            if glue != (_after(own.model.end, theirs), bool(theirs.backward.operators)):
                unlike.add(own.name)
            own.visit.work = theirs
        return unlike


def _counts(work: Work) -> Counts:
    return work.forward.operators, work.forward.flops, work.forward.traffic, work.saved


def _after(end: Counts, work: Work) -> Counts:
    return tuple(total - earlier for total, earlier in zip(_counts(work), end, strict=True))


class _Imitated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meter: Meter, wanted: Sequence[Made], passed: list[bool], *given: Tensor) -> Any:
        ctx.meter, ctx.passed = meter, passed
        ctx.given = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in given]
        made = [meter.allocate(own.like) for own in wanted]
        ctx.mark_non_differentiable(*(t for t, own in zip(made, wanted, strict=True) if not own.needs_gradient))
        ctx.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        ctx.passed.append(True)
        needed = zip(ctx.given[1:], ctx.needs_input_grad[4:], strict=True)
        return None, None, None, None, *(ctx.meter.allocate(like) if wanted else None for like, wanted in needed)
