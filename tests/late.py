"""A double of a GPU, on which a missing wait gives wrong bytes. `install` puts swaprt's own CUDA code on it.

Its tensors are CPU tensors that report the device cpu:1. An operator on them returns at once, with memory
that is full of garbage, and queues its work on the current stream. As with torch's caching allocator, memory
that is freed may be handed out again on the stream that allocated it, unless `record_stream` was called.
"""

import contextlib
import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
from late_streams import GPU, DeviceFault, Stream
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu", 0)
RAW = torch._C.TensorBase
aten = torch.ops.aten
state, this_thread = SimpleNamespace(suspended=False), threading.local()


class Block:
    """One allocation. Queued work refers to it, and so does not keep the program's storage alive."""

    def __init__(self, size):
        self.bytes = np.full(max(size, 1), 255, np.uint8)  # NaN in every floating type
        self.stream, self.shared, self.recorded, self.reused = GPU.current_stream(), False, False, False
        self.stream.add(self.scribble)  # the memory's last owner may still be at work

    def scribble(self):
        self.bytes[:] = 255

    def free(self):
        if self.shared and not self.recorded:
            self.stream.add(lambda: (self.scribble(), setattr(self, "reused", True)))

    def view(self, shape, stride, dtype, offset=0):
        storage = torch.frombuffer(self.bytes, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, offset, shape, stride)


def allocate(shape, stride, dtype):
    elements = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    block = Block(elements * dtype.itemsize)
    tensor = block.view(shape, stride, dtype)
    tensor.untyped_storage().block = block
    weakref.finalize(tensor.untyped_storage(), block.free).atexit = False
    return tensor


def block_of(tensor):
    with torch._C.DisableTorchFunction():
        has_none = tensor.is_sparse or torch._C._functorch.is_batchedtensor(tensor)
        return None if state.suspended or has_none else getattr(tensor.untyped_storage(), "block", None)


def launch(work, *arguments, stream=None):
    """Queue `work`. It gets the device's tensors as they are by then."""
    stream, blocks = stream or GPU.current_stream(), []

    def operand(tensor):
        if (block := block_of(tensor)) is None:
            return tensor.detach() if hasattr(tensor.untyped_storage(), "pinned") else tensor.detach().clone()
        blocks.append(block)
        block.shared |= stream is not block.stream
        return block.view(tensor.shape, tensor.stride(), tensor.dtype, tensor.storage_offset())

    with torch._C.DisableTorchFunction(), _disable_current_modes():
        operands = tree_map_only(Tensor, operand, arguments)

    def run():
        if any(block.reused for block in blocks):
            raise DeviceFault("a stream uses memory that was freed, and given to another tensor")
        work(*operands)

    stream.add(run)


def finish_stream():
    GPU.current_stream().event().synchronize()


def upload(tensor):
    if tensor.is_sparse:
        return tensor
    placed = allocate(tensor.shape, torch.empty_like(tensor, device="meta").stride(), tensor.dtype)
    launch(Tensor.copy_, placed, tensor)
    return placed


_forecasts = {}


def forecast(operator, args, kwargs):
    """For each result, the position of the operand that it is, or else its shape. None if contents decide."""
    leaves = tree_leaves((args, kwargs))
    key = operator, repr([(t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in leaves])
    if key not in _forecasts:
        hollow = tree_map_only(
            Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), (args, kwargs)
        )
        hollow[1].update({"device": "meta"} if "device" in kwargs else {})
        positions = {id(leaf): position for position, leaf in enumerate(tree_leaves(hollow))}
        try:
            result = operator(*hollow[0], **hollow[1])
            plain = any(isinstance(leaf, int | float) for leaf in tree_leaves(result))
            _forecasts[key] = None if plain else [tree_map_only(Tensor, lambda t: positions.get(id(t), t), result)]
        except (RuntimeError, NotImplementedError):
            _forecasts[key] = None
    return _forecasts[key]


class Late(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind is not Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self.run(operator, args, dict(kwargs or {}))

    def run(self, operator, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        target, on_device = kwargs.get("device"), any(map(block_of, tensors))
        if kwargs.pop("pin_memory", None):
            pinned = operator(*args, **kwargs)
            pinned.untyped_storage().pinned = True
            return pinned
        if target in (DEVICE, HOST):
            kwargs["device"] = torch.device("cpu")
        in_backward = not tensors and torch._C._current_autograd_node() is not None  # C++ knows only of the CPU
        reshapes = operator.is_view or torch.Tag.inplace_view in operator.tags or operator is aten._unsafe_view.default
        computes = operator.namespace in ("aten", "bitsandbytes")
        if reshapes or not (on_device or target == DEVICE or in_backward) or not computes:
            return operator(*args, **kwargs)
        if target == torch.device("meta"):
            return operator(*args, **kwargs)
        if operator is aten.copy_.default and hasattr(args[0].untyped_storage(), "pinned") and any(args[2:]):
            launch(Tensor.copy_, *args[:2])
            return args[0]
        to_host = target == HOST or (operator._schema.is_mutable and not on_device_first(args, kwargs))
        draws_by_input = operator in (aten.multinomial.default, aten.bernoulli.default, aten.poisson.default)
        at_once = to_host or draws_by_input or operator.namespace != "aten" or any(t.is_sparse for t in tensors)
        results = None if at_once else forecast(operator, args, kwargs)
        if results is None:
            finish_stream()
            result = operator(*args, **kwargs)
            return result if to_host or operator._schema.is_mutable else tree_map_only(Tensor, upload, result)
        leaves = tree_leaves((args, kwargs))
        result = tree_map(lambda r: self.realise(r, leaves), results[0])
        if torch.Tag.nondeterministic_seeded in operator.tags and len(tensors) <= 1:
            self.draw_now(operator, args, kwargs, result)
        elif "empty" not in operator.__name__:
            launch(functools.partial(self.compute, operator), args, kwargs, tree_leaves(result))
        uploads = operator in (aten.copy_.default, aten._to_copy.default) and not block_of(tensors[-1])
        if uploads and not (kwargs.get("non_blocking") or any(args[2:])):
            finish_stream()
        return result

    @staticmethod
    def realise(forecast, leaves):
        if isinstance(forecast, Tensor):
            return allocate(forecast.shape, forecast.stride(), forecast.dtype)
        return None if forecast is None else leaves[forecast]

    @staticmethod
    def compute(operator, args, kwargs, outputs):
        for output, result in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
            given = output is not None and result is not None and result.numel()  # batch norm's differ on meta
            if given and output.data_ptr() != result.data_ptr():
                output.copy_(result)

    @staticmethod
    def draw_now(operator, args, kwargs, result):
        """A generator advances when the kernel is launched."""
        blank = tree_map_only(Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), args)
        launch(Tensor.copy_, result, operator(*blank, **kwargs))


def on_device_first(args, kwargs):
    return any(block_of(leaf) for leaf in tree_leaves((args[0], kwargs.get("out"))) if isinstance(leaf, Tensor))


def _to(tensor, *args, copy=False, **kwargs):
    if state.suspended or isinstance(tensor, torch._subclasses.FakeTensor):
        return RAW.to(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "cpu" and block_of(tensor):
        device = None if device == DEVICE else HOST
    return RAW.to(tensor, device=device, dtype=dtype, non_blocking=non_blocking, copy=copy, memory_format=layout)


def _tensor(data, *, make=torch.tensor, device=None, requires_grad=False, **options):
    """torch's own goes past the dispatcher."""
    if device != DEVICE or state.suspended:
        return make(data, device=device, requires_grad=requires_grad, **options)
    return make(data, **options).to(DEVICE).requires_grad_(requires_grad)


def _numpy(tensor, **options):
    if block_of(tensor):
        raise DeviceFault("a device's tensor cannot become an array")
    return RAW.numpy(tensor, **options)


@contextlib.contextmanager
def suspended():
    """Recording works on fake tensors, which have no streams."""
    GPU.synchronize()
    state.suspended = True
    try:
        with _disable_current_modes():
            yield
    finally:
        state.suspended = False


def enter_thread():
    if not vars(this_thread):
        this_thread.mode = Late().__enter__()


def install():
    """Call this before anything of swaprt's is imported. It cannot be undone."""
    Tensor.device = property(lambda t: DEVICE if block_of(t) else RAW.device.__get__(t))
    Tensor.is_cpu = property(lambda t: not block_of(t) and RAW.is_cpu.__get__(t))
    Tensor.to, Tensor.cpu, Tensor.numpy = _to, lambda t: t.to("cpu"), _numpy
    _device_constructors()  # it is cached, and `with torch.device(...)` must know the real `torch.tensor`
    torch.tensor = _tensor
    Tensor.tolist = lambda t: RAW.tolist(t.cpu())
    Tensor.record_stream = lambda t, _: setattr(block_of(t), "recorded", True)

    from swaprt import job
    from swaprt.batching import tiles
    from swaprt.batching.padding import proofs
    from swaprt.batching.parts import choosing
    from swaprt.comm import transport, wire, world
    from swaprt.devices import device
    from swaprt.profiler import optimizers
    from swaprt.split.discovery import Discovery
    from swaprt.split.dry_run import DryRun
    from swaprt.support import private

    class LateWire(wire.Wire):
        """Like NCCL, it has a stream for each link and team, and `wait` holds up only the current stream."""

        def __init__(self, *args):
            super().__init__(*args)
            self._lanes = {}

        def _issue(self, lane, operation, *arguments):
            if lane not in self._lanes:
                self._lanes[lane] = Stream(), ThreadPoolExecutor(1)
            (stream, thread), started = self._lanes[lane], []
            stream.wait_event(GPU.current_stream().event())
            launch(
                lambda *raw: started.append(thread.submit(lambda: operation(*raw).wait())), *arguments, stream=stream
            )
            stream.add(lambda: started[0].result(), ready=lambda: not started or started[0].done())
            launch(lambda *_: None, *arguments, stream=stream)  # the tensors must last until now
            done = stream.event()
            return SimpleNamespace(wait=lambda: GPU.current_stream().wait_event(done))

        def send(self, tensor, peer):
            return self._issue(peer, super().send, tensor, peer)

        def receive(self, tensor, peer):
            return self._issue(peer, super().receive, tensor, peer)

        def sum(self, tensor, ranks):
            return self._issue(ranks, super().sum, tensor, ranks)

        def broadcast(self, tensor, source, ranks):
            return self._issue(ranks, super().broadcast, tensor, source, ranks)

        def gather(self, gathered, tensor):
            return self._issue(self._everyone, super().gather, gathered, tensor)

    def start_group(start=job._start_group):
        start()
        GPU.patience = 0.003 if torch.distributed.get_world_size() > 1 else GPU.patience  # a peer may need this rank
        return DEVICE

    def on_fakes(method):
        def run(discovery, *args):
            discovery.device = torch.device("cpu")
            with suspended():
                return method(discovery, *args)

        return run

    def study(optimizer, _, for_gpu, study=optimizers.study):
        with suspended():
            return study(optimizer, device.Device(torch.device("cpu")), for_gpu)

    def queue_kernel(run, kernel, *args, **options):
        """Triton's interpreter runs a kernel when the stream gets to it."""
        if state.suspended:
            return run(kernel, *args, **options)
        return launch(lambda args, options: run(kernel, *args, **options), args, options)

    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import InterpretedFunction

        InterpretedFunction.run = lambda *a, run=InterpretedFunction.run, **k: queue_kernel(run, *a, **k)
    private.no_dispatch_modes = lambda real=private.no_dispatch_modes: (
        real() if state.suspended else contextlib.nullcontext()
    )
    device.torch = SimpleNamespace(**vars(torch) | {"cuda": GPU})
    device.CudaDevice.registered_buffer = device.CudaDevice.large_host_buffer  # only its own test has a runtime
    device.CudaDevice.large_host_buffer = device.CudaDevice.host_buffer
    world.open_device, transport.Wire, job._start_group = device.CudaDevice, LateWire, start_group
    dry_runs = [(Discovery, "record"), (DryRun, "fails"), (tiles, "_token_wise"), (choosing, "follow")]
    for owner, name in [*dry_runs, (proofs, "_sketch_of"), (proofs, "_steps_of")]:
        setattr(owner, name, on_fakes(getattr(owner, name)))
    optimizers.study = study
    GPU.on_thread = enter_thread
    enter_thread()
