"""A model's modules, parameters and buffers by name, and which modules count as layers."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from swaprt.errors import UsageError
from swaprt.hooks import calls
from swaprt.model.meters import metrics_of
from swaprt.support import private
from swaprt.support.signatures import Function
from swaprt.support.stamps import KEPT, Stamps
from swaprt.support.tracebacks import is_users

T = TypeVar("T")
_TRAINS = operator.attrgetter("requires_grad")
_LISTS = (nn.ModuleList, nn.Sequential)
_CONTAINERS = (*_LISTS, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(eq=False)
class State:
    """A parameter or buffer. It is known by its slots, because a module may rebind a buffer."""

    index: int
    is_parameter: bool
    names: list[str] = field(default_factory=list)  # more than one if it is tied
    slots: list[tuple[dict[str, Tensor], str]] = field(default_factory=list)
    weight: Tensor | None = None  # a parameter keeps its identity

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        table, key = self.slots[0]
        if key in table:
            return table[key]
        return torch.empty(0) if self.weight is None else self.weight  # the script has deleted it

    def rebind(self, tensor: Tensor) -> None:
        for table, key in self.slots:
            table[key] = tensor


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Anatomy:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.metrics = metrics_of(model)  # they are no part of it, and every rank has them whole
        aside = {module for metric in self.metrics for module in metric.modules()}
        self.named = {name: own for name, own in model.named_modules(remove_duplicate=False) if own not in aside}
        self.modules = [module for module in model.modules() if module not in aside]
        self.names = {id(module): name for name, module in reversed(self.named.items())}
        self.distinct = {self.names[id(module)]: module for module in self.modules}
        found: dict[int, State] = {}
        self._own: dict[int, list[int]] = {}
        for prefix, module in self.named.items():
            own = self._own[id(module)] = []
            for is_parameter, table in ((True, private.parameter_slots(module)), (False, private.buffer_slots(module))):
                for key, tensor in table.items():
                    if tensor is not None:
                        state = found.setdefault(
                            id(tensor), State(len(found), is_parameter, weight=tensor if is_parameter else None)
                        )
                        state.names.append(join(prefix, key))
                        state.slots.append((table, key))
                        own.append(state.index)
        self.states = list(found.values())
        self.parameters = [state for state in self.states if state.is_parameter]
        self.weights = [(state, state.tensor) for state in self.parameters]  # a parameter keeps its identity
        self._tensors = [weight for _, weight in self.weights]
        self._members = self._list_members()
        self._stamps, self._facts = Stamps(private.structure_tables(self.modules)), dict[Hashable, Any]()

    def fact(self, name: Hashable, find: Callable[[], T]) -> T:
        """What follows from the modules' attributes, children, parameters and hooks. It is kept until those change."""
        if not self._stamps.unchanged():
            self._stamps, self._facts = Stamps(private.structure_tables(self.modules) if KEPT else ()), {}
        if name not in self._facts:
            self._facts[name] = find()
        return self._facts[name]

    def _list_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(private.member_views(self.modules)))

    def check_unchanged(self) -> None:
        """Nothing would place, sum, clip or save a parameter that came later."""
        self.fact("members", self._check_members)

    def _check_members(self) -> None:
        members = self._list_members()
        if len(members) == len(self._members) and all(map(operator.is_, members, self._members)):
            return
        now = {id(parameter): name for name, parameter in self.model.named_parameters()}
        then = {id(parameter): state.name for state, parameter in self.weights}
        if changed := now.keys() ^ then.keys():
            raise UsageError(
                f"{min((then | now)[key] for key in changed)} was added, replaced or removed after the Pipeline was "
                "built. Close it and build a new one, which picks the weights up where they are."
            )
        self._members = members

    def trainable(self) -> list[bool]:
        """For each of the `weights`."""
        with private.no_torch_function():
            return list(map(_TRAINS, self._tensors))

    def is_hooked(self) -> bool:
        """Whether a hook could tell how, or when, the layers run."""
        return self.fact("hooked", self._has_hooked_modules) or private.any_gradient_hooks(self._tensors)

    def _has_hooked_modules(self) -> bool:
        if any(map(private.backward_hook_tables, self.modules)) or any(map(calls.has_user_hooks, self.modules)):
            return True
        return not all(map(_is_stateless, self.forward_hooks()))

    def forward_hooks(self) -> list[Function]:
        return self.fact("forward hooks", lambda: private.forward_hooks(self.modules))

    def weight_of(self, state: State) -> Tensor:
        return state.tensor if state.weight is None else state.weight

    def own_states(self, module: nn.Module) -> list[int]:
        return self._own.get(id(module), [])

    def states_among(self, identities: Collection[int]) -> list[State]:
        tensors = [
            table[key] if state.weight is None else state.weight
            for state in self.states
            for table, key in state.slots[:1]
        ]
        return list(itertools.compress(self.states, map(identities.__contains__, map(id, tensors))))

    def states_in(self, module: nn.Module) -> set[int]:
        return {index for inner in module.modules() for index in self.own_states(inner)}

    def overlapping(self) -> list[tuple[State, State]]:
        """Pairs of distinct parameters or buffers that share memory."""
        with private.no_torch_function():
            real = [s for s in self.states if not s.tensor.is_meta and s.tensor.layout is torch.strided]
            real = sorted(
                (s for s in real if s.tensor.numel() and s.tensor.is_contiguous()), key=lambda s: s.tensor.data_ptr()
            )
            return [
                (a, b)
                for a, b in itertools.pairwise(real)
                if a.tensor.data_ptr() + a.tensor.nbytes > b.tensor.data_ptr()
            ]

    def compiled_states(self) -> set[int]:
        return set().union(*(self.states_in(module) for module in self.modules if calls.is_compiled(module)))

    def layers(self, opened: Collection[str]) -> dict[str, nn.Module]:
        """The modules that are called as a whole, in order of definition.

        The search goes through containers, through modules that hold a list of blocks, and through
        those in `opened`. It stops at a block.
        """
        found: dict[str, nn.Module] = {}

        def visit(prefix: str, parent: nn.Module) -> None:
            for key, module in parent.named_children():
                if id(module) not in self.names:
                    continue
                name, is_block = join(prefix, key), isinstance(parent, _LISTS)
                is_container = isinstance(module, _CONTAINERS) and not (is_block and isinstance(module, nn.Sequential))
                through = name in opened or is_container or (not is_block and _holds_blocks(module))
                if through and not why_sealed(module):
                    visit(name, module)
                elif id(module) not in seen:
                    seen.add(id(module))
                    found[name] = module

        seen: set[int] = set()
        visit("", self.model)
        return found


def _is_stateless(hook: object) -> bool:
    """Libraries set such hooks, to make an embedding's output need gradients for one."""
    return type(hook) is types.FunctionType and not hook.__closure__ and not is_users(hook.__code__.co_filename)


def _holds_blocks(module: nn.Module) -> bool:
    return any(isinstance(m, _LISTS) and not isinstance(m, ParametrizationList) and len(m) for m in module.modules())


def why_sealed(module: nn.Module) -> str:
    """Why `module` must run whole on one rank, or nothing if it can be opened."""
    if calls.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
        return "is compiled"
    if private.backward_hook_tables(module) or calls.has_user_hooks(module):
        return "has hooks that follow its backward pass"
    return ""
