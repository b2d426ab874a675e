"""Replaces each CUDA kernel by one that runs the CPU's on the same memory.

Results come from torch's CUDA allocator, so its peaks are a real card's, but for the workspaces of kernels.
"""

import contextlib
import ctypes
import itertools
import threading
import warnings

import torch

from fake_gpus import missing, waits

_C, _KEY, CPU = torch._C, torch._C.DispatchKey, torch.device("cpu")
ABOVE_KERNELS = _C.DispatchKeySet(_KEY.Python).add(_KEY.PythonTLSSnapshot).add(_KEY.AutocastCPU).add(_KEY.AutocastCUDA)

# These launch nothing, so CUDA's own stay.
_KEPT = {"empty", "empty_strided", "set_", "resize_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"}
_KEPT |= {"_fused_sdp_choice", "_efficientzerotensor", "_reshape_alias"}
# These are the same for all devices, and reach a kernel past the dispatcher.
_UNLISTED = {"aten::copy_", "aten::_convolution", "aten::convolution_backward"}
_ON_ANY_DEVICES = {"copy_", "_foreach_copy_", "index", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}

_libraries = []
_drawing = threading.RLock()


def on_host(value):
    """A CPU tensor on a CUDA tensor's memory."""
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    view = torch.empty(0, dtype=value.dtype, device=CPU)
    if not value.numel():
        return view.new_empty(value.shape)
    storage = value.untyped_storage()
    memory = _C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view.set_(memory, value.storage_offset(), value.shape, value.stride())
    return view.conj() if value.is_conj() else view


def _on_device(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    placed = torch.empty_like(value, device=device)
    on_host(placed).copy_(value)
    return placed


def each(function, value):
    if isinstance(value, list):
        return [each(function, item) for item in value]
    return tuple(each(function, item) for item in value) if isinstance(value, tuple) else function(value)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _device_of(tensors, options):
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    index = options["device"].index
    return torch.device("cuda", _C._cuda_getDevice() if index is None else index)


def _check_devices(op, tensors, device):
    for tensor in tensors:
        if tensor.device != device and (tensor.is_cuda or tensor.dim()) and not hasattr(tensor, "is_paged"):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {device} and "
                f"{tensor.device}! (in {op})"
            )


def _note_waits(name, args, options):
    if name in _WAITING or (name == "repeat_interleave" and options.get("output_size") is None):
        waits.in_a_kernel(name)
    elif name == "copy_" and args[0].is_cuda != args[1].is_cuda and args[0].numel():
        if not (len(args) > 2 and args[2]):
            waits.in_a_kernel("a copy to the device" if args[0].is_cuda else "a copy to the host")
        elif not args[args[0].is_cuda].is_pinned():
            waits.note("a copy with memory that is not pinned")
    elif name in ("index", "_index_put_impl_"):
        if any(index.dtype is torch.bool or (index.is_cpu and index.dim()) for index in _tensors(args[1])):
            waits.in_a_kernel("an index that is a mask, or on the host")


@contextlib.contextmanager
def _drawing_from(generator):
    """What the CPU's generator draws meanwhile follows from the state of the card's, which moves on."""
    with _drawing, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
        generator.set_offset(generator.get_offset() + 4)
        yield


def _kernel(op, compute):
    schema = op._schema
    name = schema.name.partition("::")[2]
    outs = [own.name for own in schema.arguments if own.kwarg_only and own.alias_info and own.alias_info.is_write]
    in_place = bool(schema.returns) and schema.returns[0].alias_info is not None
    names = [own.name for own in schema.arguments]
    declared_tensors = [isinstance(own.type, torch.TensorType) for own in schema.arguments]
    rate = names.index("dropout_p") if "dropout_p" in names else None
    random = torch.Tag.nondeterministic_seeded in op.tags and "backward" not in name

    def launch(device, args, options):
        if error := waits.STUB.fake_launch(ctypes.c_void_p(_C._cuda_getCurrentRawStream(device.index))):
            raise torch.cuda.CudaError(error)
        given = {key: CPU if key == "device" else each(on_host, value) for key, value in options.items()}
        # A number may arrive where a tensor is declared, and the operator has another overload for that.
        numbers = any(type(value) in (bool, int, float) for value in itertools.compress(args, declared_tensors))
        chosen = op.overloadpacket if numbers and compute is op else compute
        if random and (rate is None or (len(args) > rate and args[rate])):
            with _drawing_from(given.pop("generator", None) or torch.cuda.default_generators[device.index]):
                result = chosen(*each(on_host, args), **given)
        else:
            result = chosen(*each(on_host, args), **given)
        if outs:
            return _filled([options[out] for out in outs], [given[out] for out in outs], len(schema.returns))
        if in_place or not schema.returns:
            return args[0] if in_place else None
        return each(lambda value: _on_device(value, device), result)

    def run(*args, **options):
        with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(ABOVE_KERNELS):
            tensors = list(_tensors((*args, *options.values())))
            device = _device_of(tensors, options)
            if name not in _ON_ANY_DEVICES:
                _check_devices(op, tensors, device)
            _note_waits(name, args, options)
            before = _C._cuda_exchangeDevice(device.index)
            try:
                return launch(device, args, options)
            finally:
                _C._cuda_maybeExchangeDevice(before)

    return run


def _filled(outs, written, returned):
    """An `out=` tensor that was empty has grown on the host alone."""
    for out, own in zip(_tensors(outs), _tensors(written), strict=True):
        if out.shape != own.shape:
            on_host(out.resize_(own.shape)).copy_(own)
    return None if not returned else outs[0] if returned == 1 else tuple(outs)


def operators(namespace):
    """Each with its full name."""
    for full_name in _C._dispatch_get_all_op_names():
        owner, _, name = full_name.partition("::")
        if owner == namespace:
            base, _, overload = name.partition(".")
            with contextlib.suppress(AttributeError):  # an operator that only C++ can call
                yield full_name, getattr(getattr(getattr(torch.ops, owner), base), overload or "default")


def register(namespace, kernels):
    """`kernels` is by operator, and gets tensors on the card."""
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for op, kernel in kernels.items():
            library.impl(op, kernel, "CUDA", allow_override=True)


def replace(namespace, computations):
    """`computations` is by operator, and gets tensors on the host."""
    register(namespace, {op: _kernel(op, compute) for op, compute in computations.items()})


def install(_):
    found = {
        op: missing.on_a_cpu(op)
        for name, op in operators("aten")
        if name in _UNLISTED or _C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
        if op._opname not in _KEPT and not op.is_view
    }
    replace("aten", found)
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = lambda cycles: None
