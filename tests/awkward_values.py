"""Models whose values cross cuts in awkward ways, and the tables that collect all awkward models."""

import collections
import ctypes
import dataclasses
import types

import numpy as np
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Net, chain, mse, recurrent
from torch import nn

import swaprt

RIGHT = {}  # at every cut
PARTLY = {}  # at every cut that is not refused for the given reason
REFUSED = {}


def case(table=RIGHT, reason=None, loss=mse, **net):
    def add(glue):
        table[glue.__name__] = (lambda: Net(glue, **net)), loss, reason
        return glue

    return add


def vector():
    return nn.Parameter(torch.randn(WIDTH))


# Values across cuts


@case()
def skips_through_a_list(net, x):
    skips = []
    for block in net.blocks[:2]:
        x = block(x)
        skips.append(x)
    for block in net.blocks[2:]:
        x = block(x * skips.pop())
    return x


RIGHT["recurrent_layers"] = recurrent, mse, None


def at_address(tensor):
    return np.frombuffer((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()), np.float32)


class Kernel(torch.autograd.Function):
    """It reads and writes through raw addresses, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x := x.contiguous(), weight)
        out = torch.empty_like(x)
        at_address(out)[:] = at_address(x) * np.tile(at_address(weight), len(x))
        return out

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), out = ctx.saved_tensors, gradient.clone(memory_format=torch.contiguous_format)
        at_address(out)[:] *= np.tile(at_address(weight), len(x))
        return out, (gradient * x).sum(0)


class WithKernel(Block):
    def __init__(self):
        super().__init__()
        self.scale = vector()

    def forward(self, x):
        return super().forward(Kernel.apply(x, self.scale))


@case(block=WithKernel, count=2)
def hand_written_kernels(net, x):
    return chain(net, x)


@case(act=lambda: nn.ReLU(inplace=True))
def stage_starts_in_place(net, x):
    x = net.act(net.blocks[0](x))
    y = net.blocks[1](x)
    y += x
    return net.blocks[2](y).mul_(2)


@case(scale=vector, shift=vector)
def weights_in_glue(net, x):
    x = net.blocks[0](x * net.scale) + net.shift.to(x.dtype)
    return net.blocks[2](F.linear(net.blocks[1](x), net.first.weight.t()) * net.scale)


@case()
def branches_on_items(net, x):
    start = x
    x = net.blocks[0](x)
    x = net.blocks[1](x) if x.mean().item() > 0 else net.blocks[2](x)
    x = net.blocks[3](x / max(x.abs().max().tolist(), 1.0))
    return x + start if x[0, 0] > 0 else x


@case()
def layer_drop(net, x):
    for index, block in enumerate(net.blocks):
        if x.detach()[0, index] > 0:
            x = block(x)
    return x


@case()
def no_gradient_in_some_microbatches(net, x):
    side = net.blocks[0](x)
    x = net.blocks[2](net.blocks[1](x))
    return x + (side if side[0, 0] > 0 else side.detach())


@case()
def path_depends_on_the_size(net, x):
    start, x = net.blocks[0](x), chain(net, x)
    return x + start if len(x) % 2 else x - x.mean()


@dataclasses.dataclass
class Bundle:
    hidden: torch.Tensor
    extras: dict
    note: str = "note"


Pair = collections.namedtuple("Pair", "ranks flags")


class Bundling(Block):
    def forward(self, given):
        x = given
        if isinstance(given, Bundle):
            (ranks, flags), extras = given.extras["pair"], given.extras
            assert (given.note, extras["count"], extras["none"], extras["dtype"]) == ("note", 3, None, torch.float32)
            assert ranks.dtype == torch.int16 and flags.dtype == torch.bool and extras["empty"].shape == (0, WIDTH)
            x = given.hidden + ranks * flags * 0.1 + extras["turned"].t() + extras["strided"][0].repeat(1, 2)
            x = (x + extras["spread"] + extras["empty"].sum() + torch.view_as_real(extras["complex"])[..., 1]) / 4
        x = super().forward(x)
        extras = {"pair": Pair(x.argsort().short(), x > 0), "count": 3, "none": None, "dtype": x.dtype, "empty": x[:0]}
        extras |= {"turned": x.t(), "strided": [x[:, ::2]], "spread": x[:, :1].expand(-1, WIDTH)}
        return Bundle(x, extras | {"complex": torch.complex(x, x * 2).conj().resolve_conj()})


@case(block=Bundling)
def values_of_every_kind(net, x):
    return chain(net, x).hidden


class Gaussian(Block):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0, validate_args=False)


@case(block=Gaussian, count=2)
def layer_returns_an_object(net, x):
    return net.blocks[1](net.blocks[0](x).mean).mean


@case(spare=lambda: nn.Linear(2, 2), loose=vector)
def unused_parameters(net, x):
    return net.blocks[3](net.blocks[0](x))


def called_twice_loss(model, batch):
    return F.mse_loss(model(batch[0]), model(batch[1]))


@case(loss=called_twice_loss)
def model_called_twice(net, x):
    return chain(net, x)


@case(loss=lambda model, batch: mse(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters()), count=1)
def weight_decay_in_the_loss(net, x):
    return chain(net, x)


def popping_loss(model, batch):
    x, y = batch
    x.mul_(0.5)
    return F.mse_loss(model(x), y)


@case(loss=popping_loss)
def loss_writes_to_the_batch(net, x):
    return net.blocks[0](chain(net, x))


# Side doors


class Auxiliary(Block):
    def forward(self, x):
        self.aux = self.up(x).square().mean()
        return super().forward(x)


@case(block=Auxiliary, count=2, loss=lambda model, batch: mse(model, batch) + sum(b.aux for b in model.blocks))
def auxiliary_loss_on_a_block(net, x):
    return chain(net, x)


@case(count=2)
def hook_on_an_inner_module(net, x):
    seen = []
    hooks = [net.blocks[0].up, net.blocks[1]]
    hooks = [module.register_forward_hook(lambda _, __, out: seen.append(out)) for module in hooks]
    try:
        x = chain(net, x)
    finally:
        for hook in hooks:
            hook.remove()
    return x + seen[0][:, :WIDTH] + seen[1]


@case(count=3)
def hook_set_and_removed_without_finally(net, x):
    hook = net.blocks[0].register_forward_hook(lambda _, __, out: out * 2)
    x = chain(net, x)
    hook.remove()
    return x


def loss_with_a_read_on_one_rank(model, batch):
    if swaprt.init().is_main:
        batch[0].sum().item()
    scale = batch[1].abs().max().item()
    return mse(model, batch) / scale


@case(loss=loss_with_a_read_on_one_rank, count=2)
def host_reads_differ_between_ranks(net, x):
    return chain(net, x)


@case(PARTLY, "torch.Generator")
def own_generator(net, x):
    generator = torch.Generator().manual_seed(1)
    x = net.blocks[0](x) + torch.randn(x.shape, generator=generator)
    return net.blocks[2](net.blocks[1](x) + torch.randn(x.shape, generator=generator))


class Popping(Block):
    def forward(self, x, skips):
        return super().forward(x + skips.pop())


@case(block=Popping, count=2)
def layers_pop_a_shared_list(net, x):
    skips = [x.sin(), x.cos()]
    return net.blocks[1](net.blocks[0](x, skips), skips)


class Counting(Block):
    def forward(self, x, context):
        context.depth += 1
        return super().forward(x) / context.depth


@case(block=Counting, count=3)
def layers_count_on_a_shared_object(net, x):
    context = types.SimpleNamespace(depth=0)
    for block in net.blocks:
        x = block(x, context)
    return x


class Reporting(Block):
    def forward(self, x):
        self.rows = getattr(self, "rows", 0) * 0 + len(x)
        return super().forward(x)


@case(block=Reporting, count=2)
def glue_reads_a_number_that_a_layer_left(net, x):
    x = chain(net, x)
    return x / net.blocks[0].rows


@case(normed=lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)), count=2)
def weight_norm_by_hook(net, x):
    return F.linear(chain(net, net.normed(x)), net.normed.weight)


@case(normed=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), count=2)
def weight_norm_by_parametrization(net, x):
    return F.linear(chain(net, net.normed(x)), net.normed.weight)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return -gradient * scale, (gradient * x).sum(0)


@case(scale=vector, count=2)
def custom_function_in_glue(net, x):
    return net.blocks[1](Reverse.apply(net.blocks[0](Reverse.apply(x, net.scale)), x.mean(0)))


reverse = Reverse.apply  # bound before swaprt can see it


@case(PARTLY if torch.__version__ >= "2.14" else RIGHT, "TheFunction.apply", scale=vector)
def custom_function_bound_to_a_name(net, x):
    return net.blocks[3](net.blocks[2](reverse(net.blocks[1](net.blocks[0](x)), net.scale)))


@case()
def slices_keep_their_gaps(net, x):
    half, repeated = x[:, ::2], x[:, :1].expand(-1, WIDTH)
    y = chain(net, x)
    copies = (half.contiguous().mul_(3) + half).mean(1, keepdim=True) + repeated.contiguous().mul_(2) + repeated
    return y + copies / 8


@case(count=3)
def transforms_in_glue(net, x):
    mask = torch.vmap(lambda row: row > 0)(torch.arange(len(x) * WIDTH).view(-1, WIDTH) % 3)
    y = torch.vmap(lambda row, other: row * other.cos() + x.mean())(net.blocks[0](x), x) * mask
    y = y + torch.func.jacrev(lambda row: row.sin() * y[0])(x[0]).sum(0) + torch.func.jacfwd(torch.tanh)(y[0]).sum(0)
    y = torch.vmap(net.blocks[1])(y)
    weights = dict(net.blocks[2].up.named_parameters())
    slopes = torch.func.grad(lambda own: torch.func.functional_call(net.blocks[2].up, own, y).sin().mean())(weights)
    return y + slopes["weight"].sum(0)


@case(count=2)
def a_plain_tensor_on_the_left_of_a_comparison(net, x):
    x, levels = net.blocks[0](x), torch.linspace(-1, 1, WIDTH)
    return net.blocks[1](x * (levels < x) + (levels == x.round()))
