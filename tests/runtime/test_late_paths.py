"""What starts after the example was recorded: it gives one process's numbers, or is refused before any gradient."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Net, chain, mse, pairs
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Twins
from zoo import hub, own_loss

import swaprt

HALVES = {"first": 0, "blocks.[01]": 0, "blocks.[23]": 1, "last": 1}
WOVEN = {"first": 0, "blocks.[02]": 0, "blocks.[13]": 1, "last": 1}
now = SimpleNamespace(late=False)


def marked(size=8, rows=()):
    """A batch in which the first element of some rows is large, so that a path can start in the middle of a step."""
    x, y = pairs(size)
    x[:, 0] = -x[:, 0].abs()
    x[list(rows), 0] = 3.0
    return x, y


class Sparse(Block):
    def forward(self, x):
        y = super().forward(x)
        if now.late:
            self.aux = y.abs().mean()
        return y


class Collecting(Block):
    def forward(self, x, found):
        if now.late:
            found.append(x.square().mean())
        return super().forward(x)


class Clamped(Block):
    def forward(self, x):
        if now.late:
            self.up.weight.data.clamp_(-0.2, 0.2).mul_(0.9)
        return super().forward(x)


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def forward(self, x):
        return super().forward(self.batch_norm(x) if now.late else x)


def auxiliary(net, x):
    x = chain(net, x)
    return x + sum(block.aux for block in net.blocks) if now.late else x


def collected(net, x):
    found = []
    for block in net.blocks:
        x = block(x, found)
    return x + sum(found)


def skip(net, x):
    y = chain(net, x)
    return y + x if now.late else y


def once_more(net, x):
    return chain(net, chain(net, x)) if now.late else chain(net, x)


def centred(net, x):
    x = chain(net, x - net.centre)
    if now.late:
        net.centre.lerp_(x.detach().mean(0), 0.1)
    return x


def toggled(net, x):
    if now.late:
        net.eval()
        x = x + chain(net, x).detach()
        net.train()
    return chain(net, x)


def counted(net, x):
    x = chain(net, x / (1 + net.calls % 3))
    net.calls += now.late
    return x


def penalty(net, x):
    x = net.blocks[0](x)
    y = net.blocks[2](net.blocks[1](x)) + x
    if now.late:
        y = y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] / 10
    return net.blocks[3](y)


def view_written(net, x):
    whole = net.blocks[0](x)
    part, other = whole[:, :4], net.blocks[2](net.blocks[1](x))
    if now.late:
        part.mul_(3)
    return net.blocks[3](whole + other + part.mean())


def hooked(net, x):
    x = net.blocks[0](x)
    y = net.blocks[2](net.blocks[1](x))
    if now.late and x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
    return net.blocks[3](y + x)


class Banked(Block):
    def __init__(self):
        super().__init__()
        self.bank = torch.zeros(4096, WIDTH)

    def forward(self, x):
        if now.late:
            self.bank.data.lerp_(x.detach().mean(0), 0.3)
        return super().forward(x - self.bank[7])


RUNS = {
    "banked": lambda: Net(block=Banked),
    "auxiliary": lambda: Net(auxiliary, Sparse),
    "collected": lambda: Net(collected, Collecting),
    "skip": lambda: Net(skip),
    "once_more": lambda: Net(once_more, Normed),
    "clamped": lambda: Net(block=Clamped),
    "normed": lambda: Net(block=Normed),
    "centred": lambda: Net(centred, centre=lambda: nn.Buffer(torch.zeros(WIDTH))),
    "toggled": lambda: Net(toggled, Normed),
    "counted": lambda: Net(counted, calls=lambda: 0),
}
TIED = {"autograd.grad": penalty, "writes in place": view_written, "gradient hook": hooked}


def by_the_batch(model, batch):
    now.late = bool(batch[0][:, 0].max() > 0)
    return mse(model, batch)


@on_ranks(2, name=list(RUNS))
def test_it_starts_in_the_middle_of_an_accumulation(job, name):
    with Twins(RUNS[name], by_the_batch, marked(), microbatches=4, placement=WOVEN, schedule="gpipe") as twins:
        twins.backward(marked())
        twins.train(marked(rows=[5]), marked(rows=range(8)))
        twins.pipe.reassign(HALVES)
        twins.train(marked(rows=[0, 7]), marked())
        batch = marked(rows=[3])
        twins.close(twins.pipe.evaluate(batch), twins.plain_loss(batch), "the loss without gradients")
        twins.check_state_dict()


@on_ranks(2, reason=list(TIED))
def test_layers_move_together_if_they_must_and_pins_against_it_are_named(job, reason):
    with Twins(lambda: Net(TIED[reason]), by_the_batch, marked(), microbatches=4) as twins:
        twins.train(marked(), marked(rows=[5]), marked(), marked(rows=[0]))
    with Twins(lambda: Net(TIED[reason]), by_the_batch, marked(), microbatches=4, placement=HALVES) as twins:
        with pytest.raises(swaprt.SwaprtError, match=reason):
            twins.pipe.step(marked(rows=[5]))
        assert all(parameter.grad is None for parameter in twins.model.parameters())
        twins.train(marked())


@on_ranks(2, slow=[4], name=["normed", "counted", "auxiliary"])
def test_under_replicas(job, name):
    with Twins(RUNS[name], by_the_batch, marked(), microbatches=4, replicas=2) as twins:
        twins.train(
            marked(), marked(rows=[3, 7]), marked(rows=range(8)), marked(5, rows=[0]) if name != "normed" else marked()
        )
        twins.check_state_dict()


@on_ranks(2)
def test_layers_that_are_unfrozen_later(job):
    def build():
        net = Net(block=Normed).requires_grad_(False)
        net.last.requires_grad_()
        return net

    now.late = True
    with Twins(build, mse, pairs(), placement=HALVES) as twins:
        resident = twins.pipe.plan.ranks[0].resident_bytes
        for name in ("blocks.2", "blocks.0", "first"):
            twins.train(pairs())
            for model in (twins.model, twins.plain):
                model.get_submodule(name).requires_grad_()
        twins.train(pairs(), pairs())
        assert twins.pipe.plan.ranks[0].resident_bytes > resident


@on_ranks(2)
def test_python_random_numbers_are_the_same_in_all_stages(job):
    def noisy(net, x):
        scale = random.random() if now.late else 1.0
        return chain(net, x * scale) * 0 + (x * scale).detach() / scale - x.detach() + x

    now.late, state = False, random.getstate()
    with Twins(lambda: Net(noisy), mse, pairs(), placement=HALVES) as twins:
        now.late = True
        random.seed(job.rank)
        before = random.getstate()
        twins.pipe.evaluate(pairs())
        assert random.getstate() == before
        twins.train(pairs())
    random.setstate(state)


@on_ranks(2)
def test_an_update_that_cannot_be_undone_is_refused_by_name(job):
    class Shrinking(Block):
        def forward(self, x):
            if now.late:
                with torch.no_grad():
                    self.up.weight.mul_(0.9)
            return super().forward(x)

    now.late = False
    with swaprt.Pipeline(Net(block=Shrinking), mse, example=pairs(), placement=HALVES) as pipe:
        now.late = True
        with pytest.raises(swaprt.SwaprtError, match=r"blocks\.0\.up\.weight was updated.*cannot be undone"):
            pipe.step(pairs())


@on_ranks(2, read=[False, True])
def test_state_that_a_backward_hook_changes(job, read):
    class Logging(Block):
        seen = 0

        def forward(self, x):
            return super().forward(x) / (1 + self.seen % 2) if read else super().forward(x)

    def build():
        net = Net(block=Logging)
        net.blocks[1].register_full_backward_hook(lambda module, *_: setattr(module, "seen", module.seen + 1))
        return net

    with Twins(build, mse, pairs(), placement=HALVES, schedule="gpipe") as twins:
        if read:
            with pytest.raises(swaprt.SwaprtError, match=r"Backward has changed blocks\.1\.seen"):
                twins.pipe.step(pairs())
            twins.model.blocks[1].seen = 0
        twins.train(pairs())
        twins.pipe.reassign({"blocks.1": 1})
        twins.train(pairs())
        assert job.rank == 0 or twins.model.blocks[1].seen == 6


@on_ranks(slow=[2])
def test_dynamic_rope(job):
    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
        rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 50.0}
        config = hub().LlamaConfig(
            **sizes, vocab_size=50, max_position_embeddings=6, rope_parameters=rope, initializer_range=0.4
        )
        return hub().LlamaForCausalLM(config)

    def texts(*lengths):
        return swaprt.Microbatches({"input_ids": (ids := torch.randint(50, (1, n))), "labels": ids} for n in lengths)

    placement = {"model.layers.[02]": 0, "model.layers.[13]": 1}
    with Twins(build, own_loss, texts(4, 4, 4), placement=placement, schedule="gpipe") as twins:
        twins.train(texts(5, 12, 9), texts(10, 20, 4), texts(7, 5, 30))


@on_ranks(2)
def test_a_write_to_a_weight_that_is_swapped_out(job):
    class Wide(nn.Linear):
        def __init__(self, clamped):
            super().__init__(256, 256)
            self.clamped = clamped

        def forward(self, x):
            if now.late and self.clamped:
                self.weight.data.clamp_(-0.02, 0.02)
            return F.relu(super().forward(x))

    def build():
        return nn.Sequential(*(Wide(index in (3, 12)).requires_grad_(index in (0, 15)) for index in range(16)))

    def batch():
        return torch.randn(4, 256), torch.randn(4, 256)

    now.late = False
    with Twins(build, mse, batch(), memory_budget="2.5MiB") as twins:
        assert twins.pipe.plan.swaps
        for now.late in (False, True, False):
            twins.train(batch())
        twins.check_state_dict()


@on_ranks(2)
def test_a_hook_begins_to_collect_losses_in_a_closure(job):
    def build():
        net = Net()
        net.blocks[1].up.register_forward_hook(lambda _, __, out: found.append(out.abs().mean()) if now.late else None)
        return net

    def loss_fn(model, batch):
        found.clear()
        return by_the_batch(model, batch) + sum(found)

    found = []
    with Twins(build, loss_fn, marked(), microbatches=4, placement=HALVES) as twins:
        twins.train(marked(), marked(rows=[3]), marked(rows=range(8)))


@on_ranks(2)
def test_a_path_that_a_count_opens_in_the_middle_of_a_step(job):
    class Warming(Block):
        calls, aux = 0, None

        def forward(self, x):
            self.calls += 1
            self.aux = x.abs().mean() if self.calls > 13 else None
            return super().forward(x)

    def glue(net, x):
        return chain(net, x) + sum(block.aux for block in net.blocks if block.aux is not None)

    with Twins(lambda: Net(glue, Warming), mse, pairs(), placement=HALVES) as twins:
        twins.train(*(pairs() for _ in range(6)))


@on_ranks(2)
def test_a_write_to_the_batch(job):
    def loss_fn(model, batch):
        return mse(model, (batch[0].mul_(2) if now.late else batch[0], batch[1]))

    now.late = False
    with Twins(Net, loss_fn, pairs(), placement=HALVES, schedule="gpipe") as twins:
        now.late, batch = True, pairs()
        expected = twins.plain_loss(batch, 1.0)
        twins.close(twins.pipe.step(batch), expected, "the loss")
        twins.update()


@on_ranks(2)
def test_what_replicas_or_the_schedule_could_no_longer_keep_in_order_is_named(job):
    now.late = False
    with Twins(RUNS["toggled"], mse, pairs(), replicas=2) as twins:
        now.late = True
        with pytest.raises(swaprt.SwaprtError, match=r"updates blocks\.0\.batch_norm\.running_mean"):
            twins.pipe.step(pairs())

    def glue(net, x):
        return chain(net, checkpoint(net.norm, x, use_reentrant=True) if now.late else net.norm(x))

    now.late = False
    with Twins(lambda: Net(glue, norm=lambda: nn.BatchNorm1d(WIDTH)), mse, pairs(), placement=HALVES) as twins:
        now.late = True
        with pytest.raises(swaprt.SwaprtError, match=r"Backward has changed norm\.num_batches_tracked"):
            twins.pipe.step(pairs())
