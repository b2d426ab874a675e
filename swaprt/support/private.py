"""Every use of a private torch API, so that a new torch release means reading one file."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from swaprt.support import patches
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.support.versions import require, unusable

__all__ = ["TorchDispatchMode"]

require("torch")

Operator = Any  # torch._ops.OpOverload, whose types leave out most of what it has

# Tensors

no_torch_function = torch._C.DisableTorchFunction
no_subclass_function = torch._C.DisableTorchFunctionSubclass
subclass_functions = torch._C._EnableTorchFunction
no_autocast = torch._C._DisableAutocast
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
pop_function_mode = torch._C._pop_torch_function_stack
push_function_mode = torch._C._push_on_torch_function_stack
make_storageless: Any = Tensor._make_wrapper_subclass
make_subclass: Any = Tensor._make_subclass
redispatch: Any = getattr(torch.overrides, "redispatch_function", None)  # not in torch 2.11
VERSION_GETTER: Any = Tensor._version.__get__  # type: ignore[attr-defined]
BASE_GETTER: Any = Tensor._base.__get__  # type: ignore[union-attr]


def function_modes() -> list[Any]:
    return [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]


def pop_function_mode_if(mode: Any) -> bool:
    """Switch `mode` off, unless another is above it."""
    top = pop_function_mode()
    if top is not mode:
        push_function_mode(top)
    return top is mode


def remove_function_mode(mode: Any) -> None:
    """Switch `mode` off, wherever it is in the stack."""
    above = []
    while (top := pop_function_mode()) is not mode:
        above.append(top)
    for other in reversed(above):
        push_function_mode(other)


def version(tensor: Tensor) -> int:
    """A count of in-place writes, which views share."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """None of them was made in inference mode."""
    return list(map(VERSION_GETTER, tensors))


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def set_data(tensor: Tensor, data: Tensor) -> None:
    """Give `tensor` the storage of `data`. Its identity and hooks stay, even if it was on the meta device."""
    if not tensor.is_meta or data.is_meta:
        with no_python_dispatch() if hasattr(data, "with_values") else contextlib.nullcontext():
            Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]  # past a `Parameter.data` that is watched
        return
    wide = gradient_dtype(tensor) if has_wide_gradient(tensor) else None
    renew(tensor, data)
    if wide is not None:
        tensor.grad_dtype = wide


def renew(tensor: Tensor, data: Tensor) -> None:
    """Also forgets its gradient and its `grad_dtype`, which once set would not follow `module.to(dtype)`."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
    _restore_hooks(tensor, hooks)


def _restore_hooks(tensor: Tensor, hooks: tuple[Any, Any]) -> None:
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


no_python_dispatch: Any = torch._C._DisableTorchDispatch


def become(tensor: Tensor, cls: type) -> None:
    """Change its class. torch notes only as it makes a tensor whether that has a `__torch_dispatch__`."""
    with no_torch_function(), no_python_dispatch():
        dispatches = cls.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]
        if dispatches != torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            hooks, wide = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks), has_wide_gradient(tensor)
            with torch.inference_mode(tensor.is_inference()):
                torch._C._swap_tensor_impl(tensor, make_subclass(cls, tensor, tensor.requires_grad))
            _restore_hooks(tensor, hooks)
            if wide:
                tensor.grad_dtype = torch.float32
    tensor.__class__ = cls


may_share_data = torch._has_compatible_shallow_copy_type


def before_setting_data(work: Callable[[Tensor, Tensor], None]) -> Callable[[], None]:
    """Call `work(tensor, data)` in `tensor.data = data`, if one of them has a `__torch_dispatch__`."""
    operator, library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")

    def compare(tensor: Tensor, data: Tensor) -> bool:
        work(tensor, data)
        with no_torch_function():
            return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, data)

    library.impl(operator, compare, "PythonTLSSnapshot")
    return library._destroy


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """Without asking its class, which may fetch it or raise."""
    with no_torch_function():
        return (weight.grad_dtype if weight.is_leaf else None) or weight.dtype


def gradient_dtypes(weights: Iterable[Tensor]) -> set[torch.dtype]:
    with no_torch_function():
        return {(weight.grad_dtype if weight.is_leaf else None) or weight.dtype for weight in weights}


def has_wide_gradient(weight: Tensor) -> bool:
    return weight.itemsize == 2 and gradient_dtype(weight) is torch.float32


def outside_inference(tensor: Tensor) -> Tensor:
    """The same memory in a tensor that may be written to outside inference mode, and that counts such writes."""
    if not tensor.is_inference() or type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return tensor
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Gradients stay off, and what is made meanwhile can be used anywhere."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def unwrapped(tensor: Tensor) -> Tensor:
    """Inside `torch.func.vmap` and the like, the tensor that has the memory."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fake ones too. Ids are reused once a storage dies."""
    tensor = unwrapped(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


_storage_of, _address = Tensor.untyped_storage, operator.attrgetter("_cdata")
may_have_storage: Callable[[Tensor], bool] = torch._C._has_storage


def storage_ids(tensors: Iterable[Tensor]) -> list[int]:
    """Of strided ones, outside any transform."""
    return list(map(_address, map(_storage_of, tensors)))


def users_by_storage(tensors: Iterable[Tensor]) -> dict[int, int]:
    """How many tensors share the memory of each of these."""
    addresses = list(map(_address, storages := list(map(_storage_of, tensors))))
    counts = list(map(torch._C._storage_Use_Count, addresses))
    del storages
    return {address: count - 1 for address, count in zip(addresses, counts, strict=True)}


def has_own_memory(tensor: Tensor) -> bool:
    """Not so a subclass that wraps other tensors."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or hasattr(type(tensor), "with_values")


def reads_no_values(name: str, is_attribute: bool) -> bool:
    """Of a private function on tensors. Many do compute, such as `_weight_norm` and `_grouped_mm`."""
    asks = name.startswith(("_is_", "_has_")) or name in ("_typed_storage", "_use_count", "_make_subclass")
    return asks or (is_attribute and name.startswith("_") and not name.startswith("__"))


def clear_storage(tensor: Tensor) -> None:
    tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]


def storage_users(tensor: Tensor) -> int:
    """How many tensors share this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def holders_of(tensor: Tensor) -> tuple[int, int, int]:
    """Counts of references to the tensor, to its base, and to its memory from any others."""
    base: Any = tensor._base
    own: Any = tensor
    return own._use_count(), 0 if base is None else base._use_count(), storage_users(tensor) - 1 - (base is not None)


def is_shared(tensor: Tensor) -> bool:
    """Whether anything but Python's variables refers to a tensor or its memory, as a graph that has saved it does."""
    return tensor.layout is not torch.strided or any(map(operator.gt, holders_of(tensor), (1, 1, 0)))


def no_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def _references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor)


def _reference_overheads() -> tuple[int, int]:
    probe = torch.zeros(1, device="cpu")
    alone = _references(probe)
    holder = probe.view(1)
    shared = _references(probe)
    del holder
    return alone, shared


_ALONE, _SHARED = _reference_overheads()


def python_references(tensor: Tensor) -> int:
    """How many references Python code holds, besides one variable of the caller's.

    A weak reference cannot tell: it stays alive while autograd keeps the tensor for backward.
    """
    return sys.getrefcount(tensor) - (_SHARED if tensor._use_count() > 1 else _ALONE)  # type: ignore[attr-defined]


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype)) if tensors else []


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


GradientFlags = list[list[bool]]
_FLAGS = [operator.attrgetter(name) for name in ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")]


def gradient_flags(tensors: Sequence[Tensor]) -> GradientFlags:
    """Which of them train, and which have each kind of hook."""
    with no_torch_function():
        return [list(map(bool, map(flag, tensors))) for flag in _FLAGS]


def any_gradient_hooks(tensors: Sequence[Tensor]) -> bool:
    with no_torch_function():
        return any(map(_FLAGS[1], tensors)) or any(map(_FLAGS[2], tensors))


def without_gradient_hooks(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)]


def hooks_on_the_gradient(tensor: Tensor) -> list[Function]:
    return list((tensor._backward_hooks or {}).values())


def hooks_after_accumulation(tensor: Tensor) -> dict[Any, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def gradient_hooks(tensor: Tensor) -> tuple[list[Function], list[Function]]:
    """Those on the gradient, and those after its accumulation."""
    with no_torch_function():
        return hooks_on_the_gradient(tensor), list(hooks_after_accumulation(tensor).values())


def gradient_hook_tables(tensor: Tensor) -> list[dict[Any, Any]]:
    return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]


Autocast = tuple[torch.dtype, bool] | None  # its dtype, and whether it caches casts


def autocast_state(device_type: str) -> Autocast:
    if not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type), torch.is_autocast_cache_enabled()


def autocast_as(device_type: str, state: Autocast) -> contextlib.AbstractContextManager[object]:
    if state == autocast_state(device_type):
        return contextlib.nullcontext()
    if state is None:
        return torch.autocast(device_type, enabled=False)
    return torch.autocast(device_type, state[0], cache_enabled=state[1])


# Autograd

next_node_number = torch._C._autograd._get_sequence_nr
current_node: Callable[[], object] = torch._C._current_autograd_node


def node_number(node: Any) -> int:
    """Each thread numbers nodes as it makes them. Backward runs the highest ready number first."""
    return node._sequence_nr()


def run_backward(
    outputs: tuple[Tensor, ...], gradients: tuple[Tensor, ...], retain: bool = False, only: tuple[Tensor, ...] = ()
) -> None:
    """`torch.autograd.backward` without its checks of the arguments, and in this thread even for a GPU."""
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.graph._engine_run_backward(
            outputs, gradients, retain, False, only, allow_unreachable=True, accumulate_grad=True
        )


def gradient_of(result: Tensor, leaf: Tensor, seed: Tensor) -> Tensor:
    """`torch.autograd.grad`, past all that watches backward passes, and in this thread even for a GPU."""
    with torch.autograd.set_multithreading_enabled(False):
        engine: Any = torch.autograd.Variable._execution_engine
        return engine.run_backward((result,), (seed,), False, False, (leaf,), False, accumulate_grad=False)[0]


def intercept_backward(around: Function) -> Callable[[], None]:
    """Send each backward pass to `around(run, roots, wanted)`, where it is `wanted` only for these tensors, if any."""
    engine = patches.found(torch.autograd, "_engine_run_backward", "t_outputs")

    @functools.wraps(engine)
    def run_engine(
        roots: Any, gradients: Any, retain: bool, create: bool, wanted: Any, *more: Any, **options: Any
    ) -> Any:
        return around(lambda: engine(roots, gradients, retain, create, wanted, *more, **options), roots, wanted)

    torch.autograd._engine_run_backward = run_engine  # type: ignore[assignment]
    return lambda: setattr(torch.autograd, "_engine_run_backward", engine)


retaining_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
will_run_node: Function = torch._C._will_engine_execute_node


def accumulating() -> bool:
    """Whether the innermost backward pass adds to `.grad`, as `autograd.grad` does not."""
    return torch.autograd._is_checkpoint_valid()


def transforming() -> bool:
    """Inside `torch.func.vmap` or the like."""
    return torch._C._are_functorch_transforms_active()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[list[Function]]:
    """Yields the suspended functions that pack, innermost first."""
    autograd: Any = torch._C._autograd
    pairs = []
    while (pair := autograd._top_saved_tensors_default_hooks(True)) is not None:
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield [pack for pack, _ in pairs]
    finally:
        for pair in reversed(pairs):
            autograd._push_saved_tensors_default_hooks(*pair)


def checkpoint_region() -> object:
    """An object that identifies the outermost non-reentrant checkpoint now running, or None."""
    with no_saved_tensor_hooks() as packs:
        return next((p for p in reversed(packs) if getattr(p, "__module__", "") == "torch.utils.checkpoint"), None)


def intercept_checkpoints(region: Callable[[], contextlib.AbstractContextManager[object] | None]) -> Callable[[], None]:
    """Where `region` gives a context, an ordinary non-reentrant checkpoint only runs its function in that."""
    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    by_keyword = hasattr(module, f"{name}_impl")  # from torch 2.14 on. The old name stays, but nothing calls it.
    name += "_impl" * by_keyword
    original = patches.found(module, name, f"fn {'args kwargs ' * by_keyword}preserve_rng_state context_fn")

    def plainly(context: contextlib.AbstractContextManager[object]) -> Iterator[None]:
        with context:
            yield

    def steps(*args: Any, **kwargs: Any) -> Any:
        same_draws, contexts = (kwargs["preserve_rng_state"], kwargs["context_fn"]) if by_keyword else args[1:3]
        if same_draws and contexts is module.noop_context_fn and (context := region()) is not None:
            return plainly(context)
        return original(*args, **kwargs)

    setattr(module, name, steps)
    return lambda: setattr(module, name, original)


def intercept_checkpoint_calls(around: Function) -> Callable[[], None]:
    return intercept_plain(inspect.unwrap(torch.utils.checkpoint.checkpoint), around)


def is_checkpoint_internal(function: type) -> bool:
    """Older releases keep a non-reentrant checkpoint's inputs through a Function that computes nothing."""
    return function.__name__ == "_NoopSaveInputs"


_NATIVE_APPLY: Any = vars(torch._C._FunctionBase)["apply"]
_APPLY_OWNER: Any = (
    torch.autograd.Function
    if vars(torch.autograd.Function)["apply"] is _NATIVE_APPLY
    else torch.autograd.function._SingleLevelFunction  # what Function's own method calls next
)


def bare_apply(cls: type) -> Function:
    """A custom Function's `apply` without its Python, which only transforms and interception need."""
    return _NATIVE_APPLY.__get__(None, cls)


def intercept_function_apply(around: Function) -> Callable[[], None]:
    """Send every custom Function's `apply` to `around(cls, apply, args, kwargs)`.

    From torch 2.14 on, an `apply` that was bound to a name before this call goes straight to C++.
    """

    def apply(cls: type, *args: object, **kwargs: object) -> Any:
        return around(cls, bare_apply(cls), args, kwargs)

    _APPLY_OWNER.apply = classmethod(apply)
    return _release_function_apply


def _release_function_apply() -> None:
    if _APPLY_OWNER is torch.autograd.Function:
        _APPLY_OWNER.apply = _NATIVE_APPLY  # type: ignore[method-assign]
    else:
        del _APPLY_OWNER.apply


SET_PARAMETRIZED = "_maybe_set"  # in torch.nn.utils.parametrize


def intercept_transforms(around: Function) -> Callable[[], None]:
    """Send the transforms of `torch.func` to `around(name, run, args, kwargs)`. Returns what undoes this."""
    from torch._functorch import apis, eager_transforms

    places = {
        "vmap": (apis, "vmap_impl"),
        "grad": (eager_transforms, "grad_and_value_impl"),
        "jvp": (eager_transforms, "_jvp_with_argnums"),
        "vjp": (eager_transforms, "_vjp_with_argnums"),
    }
    originals = {name: patches.found(*place) for name, place in places.items()}

    def intercepted(name: str) -> Function:
        return lambda *args, **kwargs: around(name, originals[name], args, kwargs)

    def put(functions: dict[str, Function]) -> None:
        for name, function in functions.items():
            setattr(*places[name], function)

    put({name: intercepted(name) for name in places})
    return lambda: put(originals)


def in_function_forward() -> bool:
    """Whether a custom Function's forward is running. Besides inference mode, only that turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# Operators and fake tensors


def fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False  # or a hand-written kernel would be launched on a null pointer
    return mode


def fake_like(
    mode: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Many times faster than a factory function under `mode`."""
    with _meta_kernels(mode):
        return torch._subclasses.FakeTensor(
            mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device
        )


def mark_as_parameter(fake: Any) -> None:
    """As `nn.Parameter` does with a subclass, which then passes for one."""
    fake._is_param = True


def fake_view(operator: Operator, args: Args, kwargs: Kwargs) -> Tensor:
    """The same for an operator that returns one view of its first argument."""
    base = args[0]
    with _meta_kernels(base.fake_mode):
        return torch._subclasses.FakeTensor(base.fake_mode, operator(*args, **kwargs), base.fake_device)


def _meta_kernels(mode: Any) -> contextlib.AbstractContextManager[object]:
    return torch._subclasses.fake_tensor.in_kernel_invocation_manager(mode)


def fake_device(tensor: Any) -> torch.device:
    return tensor.fake_device


def is_fake_attribute(name: str) -> bool:
    """Whether fake tensors have it for their own purposes."""
    return name in ("fake_mode", "constant", "real_tensor") or "_memo" in name


def apply_unseen(function: type[torch.autograd.Function], *args: object) -> Any:
    """Past any patch of `Function.apply`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)(*args)


def swap_unless_fake(swap: Function, old: Tensor, new: Tensor) -> None:
    """`Module.to` swaps a fake parameter for a new one, even if nothing changes. That fails once it has been used."""
    if not is_fake(old):
        swap(old, new)
    elif old.dtype != new.dtype:
        set_data(old, new.detach())


FAKE_LOGGER = "torch._subclasses.fake_tensor"


def is_data_dependent(error: Exception) -> bool:
    """Whether a fake operator failed because its result depends on its inputs' contents."""
    fake = torch._subclasses.fake_tensor
    return isinstance(error, fake.DataDependentOutputException | fake.DynamicOutputShapeException)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def operator_arguments(operator: Operator) -> list[tuple[str, bool]]:
    """Each argument's name, and whether the operator declares that it writes to it."""
    return [(a.name, a.alias_info is not None and a.alias_info.is_write) for a in operator._schema.arguments]


def named_arguments(operator: Operator, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """In their order, with the defaults of those that were left out."""
    declared = operator._schema.arguments
    defaults = {own.name: own.default_value for own in declared if own.has_default_value()}
    named = defaults | dict(zip((own.name for own in declared), args, strict=False)) | kwargs
    return {own.name: named[own.name] for own in declared if own.name in named}


def decompose(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run an operator that is made of others as those, or return NotImplemented."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite):
        return NotImplemented
    return operator._op_dk(composite, *args, **kwargs)


def operator_name(operator: Operator) -> str:
    return operator._schema.name.removeprefix("aten::")


def operator_path(thing: object) -> str | None:
    """Its name under `torch.ops`, if it is an operator or a packet of them."""
    return str(thing) if isinstance(thing, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


@contextlib.contextmanager
def eager(with_cudnn: bool = False) -> Iterator[None]:
    """Run compiled code as the Python that it was written in. cuDNN's RNNs need real weights."""
    cudnn = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(cudnn and with_cudnn)
    try:
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext():
            yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)


# Modules

CALL_SLOT = "_compiled_call_impl"  # `Module.__call__` defers to this instance attribute if it is set
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {CALL_SLOT}
MODULE_TABLES = frozenset(["_parameters", "_buffers"])
FORWARD_HOOKS = frozenset(["_forward_hooks", "_forward_pre_hooks"])
STRUCTURE = frozenset(name for name in MODULE_BOOKKEEPING if "hooks" in name) | {"_modules"}
UNWATCHED = MODULE_BOOKKEEPING - FORWARD_HOOKS - {"_non_persistent_buffers_set"}
_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
BatchNorm = nn.modules.batchnorm._BatchNorm


CONVERT = "_apply"  # the method behind `to`, `cuda`, `half` and the like


plain_call: Callable[[nn.Module], Function] = operator.attrgetter("_call_impl")
never_compiled: Any = torch._disable_dynamo  # unlike torch.compiler.disable, it imports nothing until it is called


def mark_as_hooked(module: nn.Module, hooked: bool) -> None:
    """The compiler goes straight to `forward` unless a table of hooks has an entry. This one calls nothing."""
    if hooked:
        module._forward_hooks_with_kwargs[-1] = True
    else:
        module._forward_hooks_with_kwargs.pop(-1, None)


COMPILED_FROM = "_torchdynamo_orig_callable"  # an attribute of a compiled function


@contextlib.contextmanager
def uncompiled(module: nn.Module) -> Iterator[Function | None]:
    """Meanwhile a module that was compiled as a whole runs eagerly. Yields the backend that it had, if it was."""
    slots = vars(module)
    compiled = {name: slots[name] for name in ("forward", CALL_SLOT) if hasattr(slots.get(name), COMPILED_FROM)}
    backend = None
    for name, function in compiled.items():
        slots[name] = (
            module._modules.get("_orig_mod", function._torchdynamo_orig_callable) if name == "forward" else None
        )
        backend = inspect.getclosurevars(function).nonlocals.get("callback", "inductor")
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
    try:
        yield backend
    finally:
        slots.update(compiled)


def backend_name(backend: Any) -> str:
    """Of one that `uncompiled` has found."""
    return backend if isinstance(backend, str) else getattr(backend, "compiler_name", "inductor")


def compiled_module(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` has wrapped in this one, if it has."""
    return module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None


def is_kept_eager(function: object) -> bool:
    return getattr(function, "_torchdynamo_disable", False)


def compiler_backend(backend: str | Function, mode: str | None, options: object, dynamic: bool | None) -> Function:
    """What `torch.compile` makes of these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(backend, mode, options, dynamic)


@contextlib.contextmanager
def compiling_like_eager() -> Iterator[None]:
    """The code draws the same random numbers, and its backward leaves the saved tensors as they are."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    with inductor_config.patch(fallback_random=True), autograd_config.patch(donated_buffer=False):
        yield


def checkpoint_nodes(graph: Any) -> list[Any]:
    """Of a compiled graph. One that recomputes by a policy of the script's is left out."""
    nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint)
    return [node for node in nodes if "_checkpoint_context_fn" not in getattr(graph, node.args[0].target).meta]


def example_value(node: Any) -> Any:
    return node.meta["example_value"]


def without_wrappers(name: str) -> str:
    return name.replace("_orig_mod.", "")


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def buffer_names(module: nn.Module) -> set[str]:
    """Of those that are not saved."""
    return module._non_persistent_buffers_set


_structure = operator.attrgetter("__dict__", "_modules", "_parameters", "_forward_hooks_with_kwargs", *_HOOK_TABLES)


def structure_tables(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """The dicts that have their attributes, children, parameters and hooks. TorchScript's own are fixed."""
    return [table for table in itertools.chain.from_iterable(map(_structure, modules)) if isinstance(table, dict)]


def sharing_members(module: nn.Module) -> nn.Module:
    """A module with the same children, parameters and buffers, and no other attribute."""
    shell = nn.Module()
    vars(shell).update(
        {name: vars(module)[name] for name in ("_modules", *MODULE_TABLES, "_non_persistent_buffers_set")}
    )
    return shell


def member_tables(modules: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """Of each one's children, parameters and buffers."""
    return [table for module in modules for table in (module._modules, module._parameters, module._buffers)]


def member_views(modules: Iterable[nn.Module]) -> list[Iterable[object]]:
    """Live views of their children and parameters."""
    tables = [table for module in modules for table in (module._modules, module._parameters)]
    return [table.values() for table in tables if isinstance(table, dict)]  # TorchScript's are fixed


def backward_hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [table for table in (module._backward_hooks, module._backward_pre_hooks) if table]


def initializers(module: nn.Module, ancestors: list[nn.Module]) -> list[Callable[[], object]]:
    """What gives a module its first values: its own method, then the one of the nearest model around it."""
    own = [getattr(module, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(module, name)]
    model: Any = next((m for m in (module, *ancestors) if hasattr(type(m), "_init_weights")), None)
    return own if model is None else [*own, lambda: model._init_weights(module)]


def global_hook_tables() -> list[dict[int, Any]]:
    """Of the hooks on the forward and backward passes of all modules."""
    tables = vars(torch.nn.modules.module).items()
    return [
        own
        for name, own in tables
        if name.startswith(("_global_forward", "_global_backward")) and isinstance(own, dict)
    ]


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


def forward_hooks(modules: Iterable[nn.Module]) -> list[Function]:
    hooked = [module for module in modules if module._forward_hooks or module._forward_pre_hooks]
    return [hook for module in hooked for table in forward_hook_tables(module) for hook in table.values()]


_hook_tables = operator.attrgetter(*_HOOK_TABLES)


def hook_counts(modules: list[nn.Module]) -> int:
    return sum(map(len, itertools.chain.from_iterable(map(_hook_tables, modules))))


@contextlib.contextmanager
def emptied(tables: list[dict[Any, Any]]) -> Iterator[None]:
    """Suspend the hooks in `tables`."""
    kept = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


# Functions that a script may have imported by name


def intercept_decorated(function: Any, around: Function) -> Callable[[], None]:
    """Send a function that torch has decorated to `around(bare, *args, **kwargs)`. Returns what undoes this."""
    if "func" not in function.__code__.co_freevars:
        raise unusable("torch", f"{function.__name__} is decorated in another way")
    cell = function.__closure__[function.__code__.co_freevars.index("func")]
    bare = cell.cell_contents
    cell.cell_contents = functools.update_wrapper(functools.partial(around, bare), bare)
    return lambda: setattr(cell, "cell_contents", bare)


def intercept_plain(function: Any, around: Function) -> Callable[[], None]:
    """The same for a function with no decorator and no closure."""

    def detour(*args: object, _swaprt_target: Function, **kwargs: object) -> object:
        return _swaprt_target(*args, **kwargs)

    bare = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    bare.__kwdefaults__ = function.__kwdefaults__

    def become(other: Any, keywords: dict[str, Any] | None) -> None:
        function.__code__, function.__defaults__, function.__kwdefaults__ = other.__code__, other.__defaults__, keywords

    become(detour, {"_swaprt_target": functools.partial(around, bare)})
    return lambda: become(bare, bare.__kwdefaults__)


# Optimizers


_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


UNSCALE = "_unscale_grads_"  # the method of a GradScaler that looks for overflows


def has_state_dict_hook(optimizer: Any, hook: Function) -> bool:
    """A wrapper that has skipped `Optimizer.__init__` gets the tables for hooks here, as one that is unpickled does."""
    if not hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
        for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            setattr(optimizer, name, collections.OrderedDict())
            setattr(type(optimizer), name, {})  # its step now reads these, also for its other instances
        torch.optim.Optimizer.__setstate__(optimizer, {"defaults": getattr(optimizer, "defaults", {})})
    return hook in optimizer._optimizer_state_dict_pre_hooks.values()


def optimizer_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Without its groups, state and hooks, and the methods that others have wrapped."""
    own = {name: value for name, value in vars(optimizer).items() if not name.startswith(("_optimizer_", "_swaprt"))}
    wrapped = {name for name in own if callable(getattr(type(optimizer), name, None))}
    return {name: own[name] for name in own.keys() - wrapped - {"state", "param_groups"}}


def hooked_step(optimizer: Any) -> Any:
    """The function of its class that runs an optimizer's hooks around its step.

    Schedulers and accelerate keep a step that they have seen and call it later, but all such routes end there.
    """
    step = type(optimizer).step
    while step.__code__ is not _HOOKED_STEP:
        step = step.__wrapped__
    return step


# CUDA and process groups


def when_cuda_starts(work: Callable[[], object]) -> None:
    torch.cuda._lazy_call(work)


def has_context(index: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]


def default_device_mode() -> type:
    """The class behind `set_default_device`, and `with torch.device(...)`."""
    from torch.utils._device import DeviceContext

    return DeviceContext


PARSE_TO: Any = torch._C._nn._parse_to  # `Module.to` has it read its arguments


def allocator_settings() -> str:
    """What the user has set, in the environment or by a call."""
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def set_allocator(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def abandon_process_groups() -> None:
    """Forget the default group and all that were made from it, without a word to the peers."""
    c10d = torch.distributed.distributed_c10d
    c10d._abort_process_group() if "nccl" in c10d.get_backend_config() else c10d.destroy_process_group()


@contextlib.contextmanager
def keeping_excepthook() -> Iterator[None]:
    """`init_process_group` wraps it in one that prints."""
    hook = sys.excepthook
    yield
    sys.excepthook = hook


def set_timeout(options: Any, timeout: datetime.timedelta) -> None:
    options._timeout = timeout
