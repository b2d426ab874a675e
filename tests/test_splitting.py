"""Awkward models. Each gives the numbers of one process at every cut, or the cut is refused by name."""

import collections
import dataclasses
import random
import types

import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Net, chain, mse, pairs
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Twins

import swaprt
from swaprt.errors import RemoteValueError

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


# Writes


@case()
def writes_to_plain_tensors(net, x):
    out, total, parts = torch.empty(len(x), 4, WIDTH), torch.zeros(x.shape), torch.zeros(len(x), 4, WIDTH)
    for index, block in enumerate(net.blocks):
        x = block(x)
        out[:, index] = x
        total += x
        parts[:, index].copy_(x)
    return out.mean(1) + total / 4 + parts[:, 1]


class Filling(Block):
    def forward(self, x, out):
        out += super().forward(x)
        return x.tanh()


@case(block=Filling, count=2)
def layer_writes_to_an_argument(net, x):
    out = torch.zeros(x.shape)
    return net.blocks[1](net.blocks[0](x, out), out) + out


@case(PARTLY, "writes in place to memory that is shared")
def view_and_base_both_cross(net, x):
    view = x[:, :4]
    y = net.blocks[0](x.clone())
    view.mul_(2)
    return net.blocks[2](net.blocks[1](y)) + x


@case(PARTLY, "older view")
def stale_view_of_a_plain_tensor(net, x):
    out = torch.zeros(x.shape)
    view = out[:, :1]
    out += net.blocks[1](net.blocks[0](x))
    return net.blocks[2](x) + view


@case(PARTLY, "changes a tensor's shape in place")
def shape_changes_in_place(net, x):
    x = net.blocks[1](net.blocks[0](x))
    rows = x.shape[0]
    return net.blocks[2](x.unsqueeze_(0))[0] / rows


# Checkpoints and gradients


@case()
def each_block_checkpointed(net, x):
    for index, block in enumerate(net.blocks):
        x = checkpoint(block, x, use_reentrant=index % 2 == 0)
    return x


@case(PARTLY, "checkpointed region")
def checkpointed_region(net, x):
    return net.blocks[2](checkpoint(lambda h: net.blocks[1](net.blocks[0](h.sin()) * 2), x, use_reentrant=False))


@case(PARTLY, "runs as a whole")
def reentrant_region(net, x):
    return net.blocks[2](checkpoint(lambda h: net.blocks[1](net.blocks[0](h.sin()) * 2), x, use_reentrant=True))


@case(PARTLY, "autograd.grad")
def gradient_penalty(net, x):
    x = net.blocks[0](x)
    y = net.blocks[2](net.blocks[1](x))
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return net.blocks[3](y + 0.1 * slope)


@case()
def hook_on_a_value_that_crosses(net, x):
    x.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
    return chain(net, x) + x


@case(PARTLY, "gradient hook")
def late_hook_on_a_value(net, x):
    y = net.blocks[0](x)
    x.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
    return net.blocks[1](y) + x


# State


@case(calls=lambda: 0)
def counter_after_the_last_layer(net, x):
    x = net.blocks[0](chain(net, x / (1 + net.calls % 3)))
    net.calls += 1
    return x


@case(average=lambda: nn.Buffer(torch.ones(WIDTH)))
def moving_average_in_glue(net, x):
    x = chain(net, x - net.average)
    net.average.lerp_(x.detach().mean(0), 0.3)
    return x


class Tracking(Block):
    def __init__(self):
        super().__init__()
        self.scale, self.seen = nn.Buffer(torch.ones(WIDTH)), nn.Buffer(torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.seen = self.seen + len(x)
        self.scale.lerp_(x.detach().abs().mean(0), 0.3)
        return super().forward(x * self.scale) / (1 + self.calls % 2)


@case(block=Tracking)
def layers_update_what_backward_reads(net, x):
    return chain(net, x)


@case(batch_norm=lambda: nn.BatchNorm1d(WIDTH, eps=0.1))
def batch_norm_called_twice(net, x):
    return net.batch_norm(chain(net, net.batch_norm(x)))


def teacher_loss(model, batch):
    model.eval()
    with torch.no_grad():
        target = model(batch[1])
    model.train()
    return F.mse_loss(model(batch[0]), target)


@case(batch_norm=lambda: nn.BatchNorm1d(WIDTH, eps=0.1), loss=teacher_loss, count=2)
def eval_then_train_in_the_loss(net, x):
    return net.blocks[1](net.batch_norm(net.blocks[0](x)))


@case(count=3)
def flags_set_and_set_back(net, x):
    net.blocks[1].requires_grad_(False)
    frozen = chain(net, x)
    net.blocks[1].requires_grad_(True)
    return net.blocks[1](frozen)


@case(REFUSED, "average is rebound", average=lambda: nn.Buffer(torch.ones(WIDTH)))
def buffer_rebound_in_glue(net, x):
    x = chain(net, x - net.average)
    net.average = 0.9 * net.average + 0.1 * x.detach().mean(0)
    return x


@case(REFUSED, "kept outside any layer", memory=lambda: 0.0)
def value_kept_for_the_next_microbatch(net, x):
    x = chain(net, x + net.memory)
    net.memory = x.detach().mean(0)
    return x


@case(REFUSED, "temperature changes with every call", temperature=lambda: 1.0)
def decaying_attribute(net, x):
    x = chain(net, x / net.temperature)
    net.temperature *= 0.9
    return x


@case(REFUSED, "the first call sets warm", warm=lambda: False)
def flag_set_after_the_first_call(net, x):
    x = chain(net, x * (1.0 if net.warm else 2.0))
    net.warm = True
    return x


@case(REFUSED, "does not repeat itself", count=1)
def counter_outside_the_model(net, x, ticks=iter(range(1, 10**6))):  # noqa: B008
    return chain(net, x / next(ticks))


@on_ranks(2, 3, name=list(RIGHT))
def test_right_at_every_cut(job, name):
    build, loss_fn, _ = RIGHT[name]
    with Twins(build, loss_fn, pairs()) as twins:
        twins.train(pairs(), pairs())
        twins.at_every_cut(pairs)
        if name == "counter_after_the_last_layer":
            assert twins.model.calls == twins.plain.calls
        assert all(module.training for module in twins.model.modules())


@on_ranks(2, 3, name=list(PARTLY))
def test_unsafe_cuts_are_refused(job, name):
    build, loss_fn, reason = PARTLY[name]
    with Twins(build, loss_fn, pairs()) as twins:
        twins.train(pairs())
        refusals = twins.at_every_cut(pairs, may_refuse=True)
        assert refusals
        assert all(reason in refusal and "blocks." in refusal for refusal in refusals), refusals


@on_ranks(2, name=list(REFUSED))
def test_refused_by_name(job, name):
    build, loss_fn, reason = REFUSED[name]
    with pytest.raises(swaprt.SwaprtError, match=reason):
        swaprt.Pipeline(build(), loss_fn, example=pairs(), microbatches=2)


@on_ranks(2, 3)
def test_frozen_stages_pass_gradients_on(job):
    def build():
        net = Net()
        net.blocks.requires_grad_(False)
        return net

    with Twins(build, mse, pairs()) as twins:
        twins.at_every_cut(pairs)
        for model in (twins.model, twins.plain):
            model.first.requires_grad_(False)
        twins.at_every_cut(pairs)


@on_ranks(2, 3)
def test_the_users_hooks(job):
    def build():
        net = Net()
        net.blocks[0].register_forward_pre_hook(lambda _, args: (args[0] * 2,))
        net.blocks[1].up.register_forward_hook(lambda _, __, out: out.tanh())
        net.blocks[2].register_full_backward_hook(lambda _, given, __: (given[0].clamp(-0.003, 0.003),))
        net.blocks[3].down.weight.register_hook(lambda gradient: gradient.sign() * 0.01)
        swaprt.hooks.on_gradients(net.blocks[1], outputs=lambda _, gradient: gradient * 3)
        net.register_forward_hook(lambda _, __, out: out + 1)
        return net

    with Twins(build, mse, pairs()) as twins:
        twins.at_every_cut(pairs)
        for model in (twins.model, twins.plain):  # added later, and opening a side door
            model.blocks[0].up.register_forward_hook(lambda _, __, out, model=model: setattr(model, "seen", out))
            model.register_forward_hook(lambda model, _, out: out + model.seen.mean())
        twins.at_every_cut(pairs)


@on_ranks(2)
def test_a_buffer_that_glue_starts_to_write_later_is_refused(job):
    def sometimes(net, x):
        x = chain(net, x - net.centre)
        if late:
            net.centre.lerp_(x.detach().mean(0), 0.1)
        return x

    late = False
    net = Net(sometimes, centre=lambda: nn.Buffer(torch.zeros(WIDTH)))
    with swaprt.Pipeline(net, mse, example=pairs(), placement={"": 1, "first": 0}) as pipe:
        late = True
        with pytest.raises(swaprt.SwaprtError, match="centre was updated in this step but not in the recorded run"):
            pipe.step(pairs())


@on_ranks(2)
def test_hook_on_a_tied_weight_is_refused(job):
    net = Net()
    net.last.weight = net.first.weight
    net.first.weight.register_hook(torch.sign)
    with pytest.raises(swaprt.SwaprtError, match=r"first\.weight has a gradient hook"):
        swaprt.Pipeline(net, mse, example=pairs(), placement={"first": 0, "last": 1})


@on_ranks(2, how=["wrapped", "in_place"])
def test_compiled_blocks(job, how):
    def build():
        net = Net(count=2)
        for index, block in enumerate(net.blocks):
            if how == "wrapped":
                net.blocks[index] = torch.compile(block, backend="aot_eager")
            else:
                block.compile(backend="aot_eager")
        return net

    with Twins(build, mse, pairs(6)) as twins:
        twins.at_every_cut(lambda: pairs(6))


@on_ranks(2)
def test_absent_values_and_weights_raise_by_name(job):
    def keeping(net, x):
        kept.append(x)
        return chain(net, x)

    kept, net = [], Net(keeping)
    with swaprt.Pipeline(net, mse, example=pairs(), placement={"first": 0, "blocks.0": 0, "blocks.[1-3]": 1}) as pipe:
        pipe.step(pairs())
        if job.rank == 1:
            assert kept[-1].shape[1] == WIDTH and net.first.weight.shape == (WIDTH, WIDTH)
            for use in (lambda: kept[-1] + 1, lambda: float(kept[-1][0, 0])):
                with pytest.raises(RemoteValueError, match="The result of first"):
                    use()
            for use in (lambda: net.first(pairs()[0]), net.first.weight.sum, lambda: net.first.weight.data):
                with pytest.raises(RemoteValueError, match=r"first\.weight lives on rank 0"):
                    use()


@on_ranks(2)
def test_recording_leaves_no_trace(job):
    def noisy(net, x):
        return net.batch_norm(chain(net, x + torch.randn_like(x) * random.random())) / x.abs().max().item()

    net = Net(noisy, block=Tracking, batch_norm=lambda: nn.BatchNorm1d(WIDTH))
    net.last.weight.grad = torch.ones(WIDTH, WIDTH)
    before, example = {key: value.clone() for key, value in net.state_dict().items()}, pairs()
    states = torch.get_rng_state(), random.getstate()
    with swaprt.Pipeline(net, mse, example=example, microbatches=2, placement={"last": 1}) as pipe:
        assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
        assert all(torch.equal(value, before[key]) for key, value in pipe.state_dict().items())
        assert [name for name, p in net.named_parameters() if p.grad is not None] == ["last.weight"] * job.rank
        assert [block.calls for block in net.blocks] == [0] * 4
        assert job.rank == 0 or torch.equal(net.last.weight.grad, torch.ones(WIDTH, WIDTH))
