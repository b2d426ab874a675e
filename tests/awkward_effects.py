"""Models with awkward effects: writes in place, checkpoints, gradients in the loss, and state."""

import torch
import torch.nn.functional as F
from awkward_values import PARTLY, REFUSED, case
from nets import WIDTH, Block, chain
from torch import nn
from torch.utils.checkpoint import checkpoint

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


@case(PARTLY, "temperature is read before that point and changed after it", temperature=lambda: 1.0)
def decaying_attribute(net, x):
    x = net.blocks[1](net.blocks[0](x) / net.temperature)
    net.temperature *= 0.9
    return net.blocks[2](x)


@case(PARTLY, "warm is read before that point", warm=lambda: False)
def flag_set_after_the_first_call(net, x):
    x = net.blocks[1](net.blocks[0](x) * (1.0 if net.warm else 2.0))
    net.warm = True
    return net.blocks[2](x)


@case(REFUSED, "does not repeat itself", count=1)
def counter_outside_the_model(net, x, ticks=iter(range(1, 10**6))):  # noqa: B008
    return chain(net, x / next(ticks))
