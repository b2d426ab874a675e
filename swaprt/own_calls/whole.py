"""A call that the script makes on the split model itself, or on a part of it: one microbatch, on its own objects.

To the executor it is a function like any other. It returns a report, from which each rank builds the call's result
and repeats what the call has done to its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from swaprt.devices.device import Device
from swaprt.model import randomness
from swaprt.model.anatomy import Anatomy
from swaprt.model.randomness import RandomState
from swaprt.runtime.microbatches import Microbatch, flatten_batch
from swaprt.runtime.results import Outputs, Roots
from swaprt.split import effects, interception
from swaprt.split.arguments import Arguments, Tag
from swaprt.split.effects import Effects, Listener, Reporter, Teller
from swaprt.split.replay import Run
from swaprt.state.freezing import Frozen
from swaprt.state.snapshot import Key, value_of
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs


@dataclass
class WholeBatch(Microbatch):
    arguments: Arguments

    @classmethod
    def of(cls, args: Args, kwargs: Kwargs) -> WholeBatch:
        leaves, structure = flatten_batch((args, kwargs))
        size = next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), 1)
        return cls(leaves, structure, size, Arguments(args, kwargs))

    def follow(self, captures: Sequence[object]) -> None:
        args, kwargs, _ = self.arguments.root
        self.arguments = Arguments(args, kwargs, captures)

    def build(self, change: Callable[[Tensor], Tensor] | None = None) -> Arguments:
        self.arguments.begin_stage(change)
        return self.arguments

    def with_rows(self, rows: slice | list[int]) -> Microbatch:
        return WholeBatch.of(*super().with_rows(rows).build())

    def made_of(self, parts: list[Microbatch]) -> None:
        self.arguments.parts = [cast(WholeBatch, part).arguments for part in parts]

    def holds_cache(self) -> bool:
        return self.arguments.holds_cache()

    def undoable(self) -> bool:
        return self.arguments.undoable()


class Report(NamedTuple):
    result: Frozen
    changes: bytes  # to the arguments, each as it is `Told`
    writes: Sequence[tuple[Tag, Frozen]]  # to the input tensors
    terms: Sequence[tuple[Key, Frozen]]  # that layers leave for the loss, such as a router's


def call_module(anatomy: Anatomy, name: str, model: nn.Module, arguments: Arguments) -> tuple[bytes, list[Tensor]]:
    """Returns a `Report`, and the tensors that it delivers."""
    run = cast(Run, interception.current.run)
    teller = Teller(anatomy, run.route.device, arguments, run.tape)
    run.effects = Effects(teller, run.told, run.last)
    args, kwargs, _ = arguments.root
    result = anatomy.named[name](*args, **kwargs)
    with private.no_torch_function(), private.no_dispatch_modes():
        given = [value for value in tree.flatten((args, kwargs))[0] if not isinstance(value, Tensor)]
        reporter = Reporter(teller, {*run.effects.handed, *map(id, given)}, run.number_of, run.count)
        report = Report(
            reporter.freeze(result),
            tree.pack_quickly([reporter.tell(change) for change in arguments.changes()]),
            [(tag, reporter.deliver(tensor)) for tag, tensor in _written(arguments, run).items()],
            [(key, reporter.deliver(tensor)) for key, tensor in _terms(anatomy.distinct, run).items()],
        )
    return effects.to_bytes(tuple(report)), reporter.delivered


def _written(arguments: Arguments, run: Run) -> dict[Tag, Tensor]:
    return {
        tag: tensor
        for tag, (tensor, version) in arguments.stand_ins.items()
        if private.version(tensor) != version or run.value_of(tensor) is not None
    }


def _terms(modules: Mapping[str, nn.Module], run: Run) -> dict[Key, Tensor]:
    values = {key: value_of(modules, key) for key in sorted(run.accesses.last_set)}
    tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
    return {key: tensor for key, tensor in tensors.items() if tensor.numel() == 1 and tensor.requires_grad}


class WholeOutput(Outputs):
    """With the state in which the call has left the random generators."""

    def __init__(self, device: Device, apart: bool = False) -> None:
        """Outputs that are `apart` share no memory with the graph, so the script may write to them."""
        super().__init__(set(), [1])
        self._device, self._python, self._apart = device, randomness.python_random(), apart

    def finish(self, microbatch: int, result: Any) -> Roots:
        if self._apart:
            told, delivered = result
            made = {id(t): t.clone() if private.is_shared(t) else t for t in delivered}
            result = told, [made[id(tensor)] for tensor in delivered]
        state = randomness.capture(self._device, python=randomness.python_random() != self._python)
        return super().finish(microbatch, (result, tree.pack(state)))


def conclude(
    anatomy: Anatomy, device: Device, arguments: Arguments, output: Any, own_stream: Sequence[int], serves: bool
) -> tuple[object, list[Tensor]]:
    """The result of the call, from what a `WholeOutput` has delivered, and the tensors that it has cached.

    It may have drawn from its `own_stream`. A rank that only `serves` a script has no further use for the inputs.
    """
    (told, delivered), random = output
    report = Report(*effects.from_bytes(told))
    listener = Listener(anatomy, device.torch, arguments, delivered)
    for change in tree.unpack(report.changes):
        listener.apply(arguments.root, change)
    for tag, frozen in () if serves else report.writes:
        target = arguments.find(tag)
        with torch.inference_mode() if target.is_inference() else torch.set_grad_enabled(torch.is_grad_enabled()):
            target.copy_(listener.thaw(frozen))
    for (module, name), frozen in report.terms:
        setattr(anatomy.distinct[module], name, listener.thaw(frozen))
    if not own_stream:
        randomness.restore(device, RandomState(*tree.unpack(random)))
    return listener.thaw(report.result), listener.cached
