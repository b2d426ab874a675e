"""The kernels that a CPU lacks, or has for fewer dtypes than a GPU."""

import functools
import itertools
import math

import torch

aten = torch.ops.aten
_HALVES = torch.float16, torch.bfloat16
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}
_PRODUCTS |= {"_convolution", "convolution_backward"}
_KERNELS = {}


def on_a_cpu(op):
    if op in _KERNELS:
        return _KERNELS[op]
    if op._overloadname in ("dtype", "dtype_out") and op._opname in _PRODUCTS:
        return functools.partial(_to_another_dtype, getattr(aten, op._opname).default)
    return functools.partial(_in_float32, op) if op._opname in _PRODUCTS else op


def kernel_of(*ops):
    return lambda function: _KERNELS.update(dict.fromkeys(ops, function)) or function


# Products


def _widened(value):
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value


def _in_float32(op, *args, **options):
    """A GPU adds up in float32 too, and most CPUs are far faster that way."""
    dtypes = {value.dtype for value in args if isinstance(value, torch.Tensor) and value.is_floating_point()}
    if len(dtypes) > 1 or args[0].dtype not in _HALVES:
        return op(*args, **options)
    result = op(*map(_widened, args), **{key: _widened(value) for key, value in options.items()})
    if "out" in options or op._opname.endswith("_"):
        return options.get("out", args[0]).resize_(result.shape).copy_(result)
    if isinstance(result, torch.Tensor):
        return result.to(args[0].dtype)
    return tuple(None if part is None else part.to(args[0].dtype) for part in result)


def _to_another_dtype(op, *args, out=None, **options):
    *factors, dtype = args
    result = op(*map(_widened, factors), **options).to(dtype)
    return result if out is None else (out if out.numel() else out.resize_(result.shape)).copy_(result)


# Others with more dtypes


@kernel_of(aten._softmax.default)
def _softmax(x, dim, to_float):
    return x.softmax(dim, torch.float32 if to_float else None)


@kernel_of(aten._log_softmax.default)
def _log_softmax(x, dim, to_float):
    return x.log_softmax(dim, torch.float32 if to_float else None)


for _op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
    kernel_of(_op)(lambda gradient, y, dim, dtype, op=_op: op(gradient, y, dim, gradient.dtype).to(dtype))


@kernel_of(aten.histc.default)
def _histc(x, *limits):
    return torch.histc(x.double(), *limits).to(x.dtype)


@kernel_of(aten._fused_rms_norm.default)
def _rms_norm(x, shape, weight, eps):
    square = _widened(x).square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    inverse = (square + (torch.finfo(square.dtype).eps if eps is None else eps)).rsqrt()
    return (x * inverse * (1 if weight is None else weight)).to(x.dtype), inverse


@kernel_of(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(gradient, x, shape, inverse, weight, wanted):
    normed, scaled = x * inverse, _widened(gradient) * (1 if weight is None else weight)
    for_x = (scaled - normed * (scaled * normed).mean(tuple(range(-len(shape), 0)), keepdim=True)) * inverse
    for_weight = (gradient * normed).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None
    return for_x.to(x.dtype) if wanted[0] else None, for_weight


# Attention. Tensors are rows × heads × tokens × width, and backward makes its dropout again from a seed.


class _Attention:
    def __init__(self, query, key, value, bias, rate, causal, scale, seed=None):
        self.dtype, self.group, self.query = query.dtype, query.shape[1] // key.shape[1], query.float()
        self.key, self.value = (own.float().repeat_interleave(self.group, 1) for own in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        self.shares, self.log_sums = scores.softmax(-1).nan_to_num(), scores.logsumexp(-1)
        self.seed, self.kept = torch.zeros(2, dtype=torch.int64) if seed is None else seed, 1.0
        if rate:
            self.seed = self.seed.random_() if seed is None else seed
            generator = torch.Generator().manual_seed(int(self.seed.flatten()[0]))
            self.kept = (torch.rand(scores.shape, generator=generator) >= rate) / (1 - rate)

    def result(self):
        """With the heads of a token next to each other, as CUDA's kernels leave them."""
        return (self.shares * self.kept @ self.value).to(self.dtype).transpose(1, 2).contiguous().transpose(1, 2)

    def gradients(self, gradient):
        """Of the query, the key, the value and the bias."""
        for_shares = gradient.float() @ self.value.mT * self.kept
        for_scores = self.shares * (for_shares - (for_shares * self.shares).sum(-1, keepdim=True))
        for_key, for_value = for_scores.mT @ self.query * self.scale, (self.shares * self.kept).mT @ gradient.float()
        shared = [own.unflatten(1, (-1, self.group)).sum(2) for own in (for_key, for_value)]
        return tuple(own.to(self.dtype) for own in (for_scores @ self.key * self.scale, *shared, for_scores))


@kernel_of(aten._scaled_dot_product_flash_attention.default)
def _flash(query, key, value, rate=0.0, causal=False, debug=False, *, scale=None):
    made = _Attention(query, key, value, None, rate, causal, scale)
    lengths = query.shape[2], key.shape[2]
    return made.result(), made.log_sums, None, None, *lengths, made.seed, made.seed[0], query.new_empty(0)


@kernel_of(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_backward(gradient, query, key, value, *more, scale=None):
    rate, causal, seed, _ = more[-4:]
    return _Attention(query, key, value, None, rate, causal, scale, seed).gradients(gradient)[:3]


@kernel_of(aten._scaled_dot_product_efficient_attention.default)
def _efficient(query, key, value, bias, log_sums, rate=0.0, causal=False, *, scale=None):
    made = _Attention(query, key, value, bias, rate, causal, scale)
    return made.result(), made.log_sums, made.seed[0], made.seed[1]


@kernel_of(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_backward(gradient, query, key, value, bias, y, sums, seed, _, rate, wanted, causal=False, *, scale=None):
    found = _Attention(query, key, value, bias, rate, causal, scale, seed).gradients(gradient)
    return *found[:3], found[3] if wanted[3] else None


def _documents(ends, *packed):
    """Packed rows are tokens × heads × width."""
    for start, end in itertools.pairwise(ends.tolist()):
        yield [own[None, start:end].transpose(1, 2) for own in packed]


def _packed(parts):
    return torch.cat(parts, 2)[0].transpose(0, 1).contiguous()


@kernel_of(aten._flash_attention_forward.default)
def _flash_packed(query, key, value, ends, key_ends, most, most_keys, rate, causal, debug, *, scale=None, **window):
    assert torch.equal(ends, key_ends) and not rate and window.get("window_size_left") in (None, -1)
    made = [_Attention(*own, None, 0.0, causal, scale) for own in _documents(ends, query, key, value)]
    log_sums, seed = torch.cat([own.log_sums[0] for own in made], 1), made[0].seed
    return _packed([own.result() for own in made]), log_sums, seed, seed[0], query.new_empty(0)


@kernel_of(aten._flash_attention_backward.default)
def _flash_packed_backward(gradient, query, key, value, y, log_sums, ends, *more, scale=None, **_):
    causal, documents = more[4], _documents(ends, gradient, query, key, value)
    found = [_Attention(*rest, None, 0.0, causal, scale).gradients(own)[:3] for own, *rest in documents]
    return tuple(map(_packed, zip(*found, strict=True)))


# Recurrent cells, which torch uses where it has no cuDNN


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


@kernel_of(aten._thnn_fused_lstm_cell.default)
def _lstm(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = (_with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)).chunk(4, 1)
    into, forget, new, out = gates[0].sigmoid(), gates[1].sigmoid(), gates[2].tanh(), gates[3].sigmoid()
    cell = forget * cell + into * new
    return out * cell.tanh(), cell, torch.cat([into, forget, new, out], 1)


@kernel_of(aten._thnn_fused_lstm_cell_backward_impl.default)
def _lstm_backward(for_hidden, for_cell, old_cell, cell, gates, has_bias):
    for_hidden, for_cell = (torch.zeros_like(cell) if own is None else own for own in (for_hidden, for_cell))
    (into, forget, new, out), squashed = gates.chunk(4, 1), cell.tanh()
    for_cell = for_cell + for_hidden * out * (1 - squashed.square())
    for_gates = [
        aten.sigmoid_backward(for_cell * new, into),
        aten.sigmoid_backward(for_cell * old_cell, forget),
        aten.tanh_backward(for_cell * into, new),
        aten.sigmoid_backward(for_hidden * squashed, out),
    ]
    return (joined := torch.cat(for_gates, 1)), for_cell * forget, joined.sum(0) if has_bias else None


@kernel_of(aten._thnn_fused_gru_cell.default)
def _gru(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    given, own = _with_bias(from_input, input_bias).chunk(3, 1), _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    new = (given[2] + reset * own[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, own[2]], 1)


@kernel_of(aten._thnn_fused_gru_cell_backward.default)
def _gru_backward(gradient, kept, has_bias):
    reset, keep, new, hidden, own = kept.chunk(5, 1)
    for_new = aten.tanh_backward(gradient * (1 - keep), new)
    shared = aten.sigmoid_backward(for_new * own, reset), aten.sigmoid_backward(gradient * (hidden - new), keep)
    for_gates = torch.cat([*shared, for_new], 1), torch.cat([*shared, for_new * reset], 1)
    return *for_gates, gradient * keep, *(gates.sum(0) if has_bias else None for gates in for_gates)
