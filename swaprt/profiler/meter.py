"""Counts FLOPs and bytes operator by operator, through forward and backward.

Memory is counted by storage, so views, in-place results and shared tensors count once. The caller
divides the forward pass into parts. Backward work goes to the part that made its autograd node.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from swaprt.hooks import kernels
from swaprt.plan.problem import Load, Work
from swaprt.profiler import flops
from swaprt.profiler.backups import Backups
from swaprt.profiler.standins import StandIns, written_by
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

_DEVICE = torch.ops.prim.device.default


@dataclass(eq=False)
class Block:
    """One storage."""

    size: int
    fresh: bool  # allocated while metering
    counted: bool = False  # towards the live bytes
    saved_by: float = math.inf  # the first part that saves it for backward
    factor: bool = False  # of a product in backward that makes a weight's gradient
    writers: list[int] = field(default_factory=list)  # for the caller's use

    @property
    def saved(self) -> bool:
        return self.saved_by < math.inf


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


class Meter(private.TorchDispatchMode):
    def __init__(self, standins: StandIns, weights: list[Tensor]) -> None:
        super().__init__()
        self.standins = standins
        self.parts: list[Work] = []
        self.uncounted: Counter[str] = Counter()
        self.random_operators = self.real_draws = 0
        self.overwrites = False  # backward writes to what forward has saved, or to memory that outlives it
        self.real_bytes = 0  # the most that weights and activations have really taken at once
        self.on_operator: Callable[[], None] = lambda: None
        self.on_write: Callable[[Tensor], None] = lambda _: None
        self._weights = {private.storage_id(t) for t in weights}
        self._blocks: dict[int, Block] = {}
        self._first_nodes: list[int] = []
        self._matrices: list[set[tuple[int, ...]]] = []  # by part: the shapes of its trainable weights
        self._backups = Backups()
        self._leaves: dict[int, Tensor] = {}
        self._forward = True
        self._part = self._live = self._peak = self._live_at_start = 0
        self.next_part()

    def next_part(self) -> Work:
        """What runs from now on is counted in a new part."""
        if self.parts:
            self._close_part()
        self._part = len(self.parts)
        self.parts.append(Work())
        self._matrices.append(set())
        self._first_nodes.append(private.next_node_number())
        self.standins.release()
        return self.parts[-1]

    def _close_part(self) -> None:
        work = self.parts[self._part]
        if self._forward:
            work.forward_temp = max(0, self._peak - max(self._live, self._live_at_start))
        else:
            work.backward_temp = max(work.backward_temp, self._peak - self._live_at_start)
        self._peak = self._live_at_start = self._live

    def block(self, tensor: Tensor, fresh: bool = False) -> Block:
        key = private.storage_id(tensor)
        if key not in self._blocks:
            tensor = private.unwrapped(tensor)
            strided = tensor.layout is torch.strided
            owner: Any = tensor.untyped_storage() if strided else tensor
            self._blocks[key] = Block(owner.nbytes() if strided else 0, fresh)
            weakref.finalize(owner, Meter._freed, weakref.ref(self), key).atexit = False
        return self._blocks[key]

    @staticmethod
    def _freed(reference: weakref.ref[Meter], key: int) -> None:
        if (meter := reference()) is not None:
            block = meter._blocks.pop(key)
            meter._live -= block.size * block.counted

    def _is_weight(self, tensor: Tensor) -> bool:
        return private.storage_id(tensor) in self._weights or self.standins.is_weight(tensor)

    def __torch_dispatch__(
        self, operator: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is _DEVICE and private.is_fake(args[0]):  # C++ asks this several times for each operator
            return private.fake_device(args[0])
        if operator.namespace == "prim":
            return operator(*args, **kwargs)
        with private.no_torch_function():
            if torch.is_inference_mode_enabled():  # otherwise autograd has taken such operators apart already
                with self:
                    if (result := private.decompose(operator, args, kwargs)) is not NotImplemented:
                        return result
            return self._count(operator, args, kwargs)

    def _count(self, operator: private.Operator, args: Args, kwargs: Kwargs) -> Any:
        self.on_operator()
        if not self._forward:
            self._follow_backward()
        operands = tree.tensors((args, kwargs))
        for tensor in operands:
            self.block(tensor)
            if tensor.requires_grad and tensor.is_leaf and not private.is_fake(tensor):
                self._leaves[id(tensor)] = tensor
            if self._forward and tensor.requires_grad and self._is_weight(tensor):
                self._matrices[self._part] |= {tuple(tensor.shape), tuple(tensor.shape)[::-1]}
        for tensor in written_by(operator, args, kwargs):
            if not self.block(tensor).fresh:
                self._backups.keep(tensor)
            if self._forward:
                self.on_write(tensor)
            elif not self._is_weight(tensor):
                block = self.block(tensor)  # a head makes its weight's gradient in forward, and scales it in backward
                is_gradient = tuple(tensor.shape) in self._matrices[self._part] and not block.factor
                self.overwrites |= not block.fresh or (block.saved_by < len(self.parts) and not is_gradient)
        result = self.standins.run(operator, args, kwargs, self._forward)
        outputs = tree.tensors(result)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.random_operators += 1
            self.real_draws += not all(map(private.is_fake, outputs))
        # A product or lookup that has a weight's shape, and does not read that weight, is its gradient.
        for_weight = (
            not self._forward
            and len(outputs) == 1
            and tuple(outputs[0].shape) in self._matrices[self._part]
            and not any(map(self._is_weight, operands))
            and self._feeds_a_weight(private.current_node())
        )
        # A backward with several results, such as a convolution's, gives the weights' gradients after the input's.
        gradients = outputs if for_weight else [] if self._forward else self._weight_gradients(result)
        for tensor in outputs:
            block = self.block(tensor, fresh=True)
            if block.fresh and not block.counted and not operator.is_view and not any(tensor is g for g in gradients):
                block.counted = True
                self._live += block.size
        workspace = flops.workspace(operator, args)
        self._peak = max(self._peak, self._live + workspace)
        if self.standins.real and self._forward:
            self.real_bytes = max(self.real_bytes, self._live + self.standins.fetched_bytes())
        formula = flops.formula(operator)
        if formula is None and operands:
            self.uncounted[str(operator.overloadpacket)] += 1
        count = formula(args, result) if formula else 0
        moved = 0 if operator.is_view else sum(map(_size, outputs))
        fixed = moved * for_weight
        if moved and "embedding" not in private.operator_name(operator):  # a lookup reads only its rows
            moved += sum(min(_size(t), self.block(t).size) for t in operands)
            fixed += sum(min(_size(t), self.block(t).size) for t in operands if self._is_weight(t))
        moved, fixed, work = moved + 2 * workspace, fixed + 2 * workspace, self.parts[self._part]
        dtype = tree.dtype_name(operands[0].dtype) if count else ""  # autocast has cast it by now
        (work.forward if self._forward else work.backward).add(count, dtype, moved, fixed)
        if self._forward:
            work.tail.add(count, dtype, moved, fixed)
        else:
            if for_weight and operator is torch.ops.aten._to_copy.default:
                work.gradient_temp = max(work.gradient_temp, _size(operands[0]) + _size(outputs[0]))
            if for_weight and count and outputs[0].dim() == 2:
                work.products.append((outputs[0].numel(), count, sum(map(_size, operands))))
                for tensor in operands:
                    self.block(tensor).factor = True
        return result

    def _launch(self, name: str, launch: Function, args: Args, kwargs: Kwargs) -> object:
        """A Triton kernel counts as one pass over its tensors. It may write to any, and no version would show that."""
        self.on_operator()
        with private.no_torch_function(), private.no_dispatch_modes():
            if not self._forward:
                self._follow_backward()
            operands, work = tree.tensors((args, kwargs)), self.parts[self._part]
            self.overwrites |= any(self.block(tensor).factor for tensor in operands)
            moved = sum(min(_size(tensor), self.block(tensor).size) for tensor in operands)
            fixed = sum(_size(tensor) for tensor in operands if self._is_weight(tensor))
        (work.forward if self._forward else work.backward).add(0, "", moved, fixed)
        self.uncounted[f"the FLOPs of {name}"] += 1
        return self.standins.launch(name, launch, args, kwargs)

    def _feeds_a_weight(self, node: Any) -> bool:
        """Through nodes of one input at most. Shapes mislead if a microbatch has as many tokens as a layer's width."""
        for step in [node, *(earlier for earlier, _ in getattr(node, "next_functions", ()))]:
            while step is not None and len(step.next_functions) == 1:
                step = step.next_functions[0][0]
            if isinstance(leaf := getattr(step, "variable", None), Tensor) and self._is_weight(leaf):
                return True
        return False

    def _weight_gradients(self, result: object) -> list[Tensor]:
        later = tree.tensors(result[1:]) if isinstance(result, tuple) else []
        return [tensor for tensor in later if tuple(tensor.shape) in self._matrices[self._part]]

    def _follow_backward(self) -> None:
        node = private.current_node()
        if node is not None and (number := private.node_number(node)) < self._first_nodes[-1]:
            part = max(0, bisect.bisect_right(self._first_nodes, number) - 1)
            if part != self._part:
                self._close_part()
                self._part = part

    def allocate(self, like: Tensor) -> Tensor:
        """A fake that takes memory as an operator's result does, and costs no time."""
        with private.no_torch_function(), private.no_dispatch_modes():
            block = self.block(made := self.standins.fake(like), fresh=True)
        block.counted = True
        self._live += block.size
        return made

    def note_saved(self, tensor: Tensor) -> None:
        if not (block := self.block(tensor)).saved:
            block.saved_by = self._part if self._forward else len(self.parts)
            if self._forward and not self._is_weight(tensor):
                self.parts[self._part].saved += block.size

    def _pack(self, tensor: Tensor) -> Tensor:
        with private.no_torch_function(), private.no_dispatch_modes():
            if self._forward:
                self.parts[self._part].tail = Load()
            self.note_saved(tensor)
            if not self.standins.real or private.is_fake(tensor) or self.block(tensor).size < 1 << 16:
                return tensor.detach()
            return self.standins.fake(tensor)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Meter what runs inside. Writes to tensors that existed before are undone at the end."""
        try:
            with private.eager(), torch.autograd.graph.saved_tensors_hooks(self._pack, lambda t: t):
                with kernels.watching(), kernels.intercepted(self._launch), self:
                    yield
        finally:
            self.on_write = lambda _: None  # the graph holds the meter, where Python's collector cannot see it
            self._backups.restore()
            torch.clear_autocast_cache()

    def backward(self, outputs: list[Tensor]) -> None:
        """End the forward pass, and meter backward from `outputs`. No real tensor's gradient changes."""
        self._close_part()
        self._first_nodes.append(private.next_node_number())
        self._forward = False
        roots = [t for t in outputs if t.requires_grad]
        leaves = list(self._leaves.values())
        kept = [leaf.grad for leaf in leaves]
        hooks = [table for leaf in leaves for table in private.gradient_hook_tables(leaf)]
        try:
            for leaf in leaves:
                leaf.grad = None
            with private.emptied(hooks), torch.autocast(self.standins.device.type, enabled=False):
                private.run_backward(tuple(roots), tuple(map(self.standins.fake, roots)))
            self._close_part()
        except Exception:
            self.uncounted["backward (it needs real values, so it is taken as twice forward)"] += 1
            for work in self.parts:
                work.assume_backward()
        finally:
            for leaf, gradient in zip(leaves, kept, strict=True):
                leaf.grad = gradient
