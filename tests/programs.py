"""Seeded random programs: layers, glue, state, behaviour that starts late, and the ways to split and move them."""

import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS, CLASSES = 4, 2048


class Dense(nn.Linear):
    """`late()` is true from the step at which the layer's habit begins."""

    def __init__(self, width, late):
        super().__init__(width, width)
        self.late = late
        self.prepare(width)

    def prepare(self, width):
        pass

    def habit(self, x):
        return x

    def forward(self, x):
        return super().forward(self.habit(x) if self.late() else x).tanh()


class Residual(Dense):
    def prepare(self, width):
        self.norm, self.inner = nn.LayerNorm(width), nn.Linear(width, width)

    def habit(self, x):
        return x + self.inner(self.norm(x))


class Positioned(Dense):
    def prepare(self, width):
        self.positions = nn.Parameter(torch.zeros(2, width))

    def forward(self, x):
        return self.positions[: len(x)] + F.linear(x, self.weight) if len(x) <= 2 else F.linear(x, self.weight)


class Checkpointed(Residual):
    def habit(self, x):
        return checkpoint(super().habit, x, use_reentrant=False)


class Mapped(Dense):
    def habit(self, x):
        return x + torch.vmap(torch.func.grad(lambda row: (row * self.bias).sin().sum()))(x)


class Recurrent(Dense):
    def prepare(self, width):
        self.gru = nn.GRU(width, width)

    def habit(self, x):
        return self.gru(torch.stack([x, -x]))[0][-1]


class Normed(Dense):
    def prepare(self, width):
        self.norm = nn.BatchNorm1d(width, eps=0.1, momentum=None if self.bias[0] > 0 else 0.2)

    def habit(self, x):
        return self.norm(x)


class Sparse(Dense):
    aux = 0.0

    def habit(self, x):
        self.aux = (x * self.bias).abs().mean()
        return x


class Counting(Dense):
    calls = 0

    def habit(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3 / 4)


class Cached(Dense):
    _table = None

    def habit(self, x):
        if self._table is None:
            self._table = torch.linspace(0, 1, x.shape[1], dtype=x.dtype)
        return x + self._table


class InPlaceBuffer(Dense):
    def prepare(self, width):
        self.scale = nn.Buffer(torch.ones(width))

    def habit(self, x):
        return x * self.scale.lerp_(x.detach().abs().mean(0), 0.2)


class ReboundBuffer(Dense):
    def prepare(self, width):
        self.register_buffer("mean", torch.zeros(width) if self.bias[0] > 0 else None)

    def habit(self, x):
        self.mean = x.detach().mean(0) if self.mean is None else self.mean.lerp(x.detach().mean(0), 0.2)
        return x - self.mean


class PlainTensor(Dense):
    def prepare(self, width):
        self.mean = torch.zeros(width, dtype=torch.float64)

    def habit(self, x):
        return x - self.mean.lerp_(x.detach().mean(0), 0.2)


class Nested(Dense):
    def prepare(self, width):
        self.seen, self.log = (0.0, 0), SimpleNamespace(last=[])

    def habit(self, x):
        total, count = self.seen = self.seen[0] + x.detach().mean(0), self.seen[1] + 1
        self.log.last = [*self.log.last[-1:], float(x.detach().mean())]
        return x - total / count + self.log.last[0]


class Initialising(Dense):
    def prepare(self, width):
        self.mean, self._done = nn.Buffer(torch.zeros(width)), False

    def habit(self, x):
        if not self._done:
            self.mean.copy_(x.detach().mean(0))
            self._done = True
        return x - self.mean


class Decaying(Dense):
    def habit(self, x):
        self.weight.data.mul_(0.95)
        return x


# Replicas can run the first list. They must refuse the second.
LAYERS = [
    Dense,
    Dense,
    Residual,
    Residual,
    Positioned,
    Checkpointed,
    Mapped,
    Recurrent,
    Normed,
    Sparse,
    Counting,
    Cached,
]
EVOLVING = [InPlaceBuffer, ReboundBuffer, PlainTensor, Nested, Initialising, Decaying]

# Glue runs after a layer. `run` has that `layer`, an `other` one, the `earlier` values, and the `extra` losses.


def skip(net, x, run):
    return x + run.earlier[len(run.earlier) // 2]


def in_place(net, x, run):
    return (x + 1).mul_(0.5)


def gapped_slice(net, x, run):
    half = run.halves[0]
    return x + (half.contiguous().mul_(3) + half).mean(1, keepdim=True)


def branch(net, x, run):
    return x * 0.5 if x.mean().item() > 0 else -x


def again(net, x, run):
    return run.other(x) if x.sum() > 0 else x


def twice(net, x, run):
    return run.other(x)


def borrowed_weight(net, x, run):
    return x + F.linear(x, run.other.weight) / 4


def bare_parameter(net, x, run):
    return x * net.gain


def auxiliary_loss(net, x, run):
    run.extra.append(sum(layer.aux for layer in run.called if isinstance(layer, Sparse)))
    return x


def reads_a_count(net, x, run):
    return x / (1 + sum(layer.calls for layer in net.layers if isinstance(layer, Counting)) % 2)


def counts(net, x, run):
    net.ticks += 1
    return x * (1 + net.ticks % 2 / 4)


def grows(net, x, run):
    net.longest = max(net.longest, len(x))
    return x * net.longest / len(x)


def toggles(net, x, run):
    run.other.eval()
    with torch.no_grad():
        target = run.other(x)
    run.other.train()
    return x + target / 2


def fills_a_tensor(net, x, run):
    out = torch.zeros(x.shape, dtype=x.dtype)
    out[:, ::2] = x[:, ::2]
    return out + x


def writes_a_view(net, x, run):
    whole = x + 0
    part = whole[:, :2]
    other = run.other(x)
    part.mul_(3)
    return whole + other


def mapped(net, x, run):
    return torch.vmap(lambda row, more: row * more.cos())(x, run.earlier[0])


def pulled_back(net, x, run):
    y, back = torch.func.vjp(torch.sin, x)
    return x + back(y)[0] + torch.func.jvp(torch.cos, (x,), (y,))[1]


def hooked(net, x, run):
    if x.requires_grad:
        x = x + 0
        x.register_hook(lambda gradient: gradient * 0.5)
    return x


def penalty(net, x, run):
    if run.earlier[-1].requires_grad:
        (slope,) = torch.autograd.grad(x.sum(), run.earlier[-1], create_graph=True)
        run.extra.append(slope.square().mean() / 10)
    return x


def averages(net, x, run):
    return x - net.average.lerp_(x.detach().mean(0), 0.2)


GLUE = [skip, skip, in_place, gapped_slice, branch, again, twice, borrowed_weight, bare_parameter, auxiliary_loss]
GLUE += [reads_a_count, counts, toggles, fills_a_tensor, writes_a_view, mapped, pulled_back, hooked, penalty]
EVOLVING_GLUE = [grows, averages]


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        width = program.width
        self.layers = nn.ModuleList(kind(width, program.begun(start)) for kind, start in program.layers)
        self.gain, self.average = nn.Parameter(torch.ones(width)), nn.Buffer(torch.zeros(width))
        self.ticks = self.longest = 0
        self.head = nn.Linear(width, CLASSES) if program.classifies else None
        self.double()
        if program.tied:
            self.layers[-1].weight = self.layers[0].weight
        self.glue = [(where, glue, other, program.begun(start)) for where, glue, other, start in program.glue]

    def forward(self, x):
        run = SimpleNamespace(earlier=[], halves=[], extra=[], called=[])
        for index, layer in enumerate(self.layers):
            run.earlier.append(x)
            x = layer(x)
            run.called.append(layer)
            run.halves.append(x[:, :2]) if index == 0 else None
            for where, glue, other, late in self.glue:
                if where == index and late():
                    run.other = self.layers[other]
                    x = glue(self, x, run)
        return x, sum(run.extra)


def loss_fn(model, batch):
    output, extra = model(batch["x"])
    if model.head is not None:
        extra = extra + F.cross_entropy(model.head(output), batch["y"].argmax(1))
    if "mask" in batch:
        extra = extra + (output.mean(1) * (batch["tokens"] * batch["mask"]).sum(1)).mean()
    return F.mse_loss(output, batch["y"]) + extra


class Program:
    def __init__(self, seed, ranks):
        draw, self.clock = random.Random(seed), SimpleNamespace(step=0)
        self.replicas = draw.choice([count for count in (1, 1, 1, 1, 2) if ranks % count == 0])
        stages, count, budget = ranks // self.replicas, draw.randint(max(3, ranks + 1), 7), draw.random() < 0.1
        evolving = self.replicas == 1 or draw.random() < 0.1

        def start():
            return draw.choice([0, 0, 0, 1, 2])

        self.width, count = (192, count + 3) if budget else (8, count)
        kinds = LAYERS + EVOLVING * evolving
        self.layers = [
            (draw.choice([Dense, Dense, draw.choice(kinds)] if budget else kinds), start()) for _ in range(count)
        ]
        self.glue = [
            (
                where := draw.randrange(count),
                draw.choice(GLUE + EVOLVING_GLUE * evolving),
                draw.randint(max(where - 2, 0), where),
                start(),
            )
            for _ in range(draw.randint(0, 4))
        ]
        for _, _, other, _ in self.glue:  # plain PyTorch cannot run this one twice before a backward pass
            kind, begins = self.layers[other]
            self.layers[other] = ReboundBuffer if kind is InPlaceBuffer else kind, begins
        self.tied, self.deferring = draw.random() < 0.15, draw.random() < 0.5
        self.frozen = {index: draw.randint(1, STEPS) for index in range(count - 1) if draw.random() < 0.15}
        self.accumulating = draw.random() < 0.3
        self.sizes = [draw.randint(8, 11) for _ in range(STEPS)]
        names = [f"layers.{index}" for index in range(count)]
        ordered = dict(zip(names, sorted(draw.randrange(stages) for _ in names), strict=True))
        scattered = {name: draw.randrange(stages) for name in names}
        some = {name: draw.randrange(stages) for name in draw.sample(names, 2)}
        self.options = {
            "microbatches": draw.choice([2, 3, 4]),
            "schedule": draw.choice(["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"]),
            "placement": None if budget else draw.choice([None, None, ordered, ordered, scattered, some]),
            "replicas": self.replicas,
            "memory_budget": f"{4 + 3 * self.replicas}MiB" if budget else None,
        }
        self.moves = {
            step: {draw.choice(names): draw.randrange(stages)} for step in range(1, STEPS) if draw.random() < 0.3
        }

        self.options["recompute"] = draw.choice(["auto", "auto", "script"])
        self.options["compile"] = {"backend": "aot_eager"} if draw.random() < 0.05 else False
        self.classifies, self.padded = draw.random() < 0.2, draw.random() < 0.2
        if self.padded:
            self.options["padding"] = "mask"

    def begun(self, start):
        clock = self.clock
        return lambda: clock.step >= start

    def build(self):
        return self.freeze(Model(self))

    def freeze(self, model):
        for index, until in self.frozen.items():
            model.layers[index].requires_grad_(self.clock.step >= until)
        return model

    def batch(self):
        size = self.sizes[self.clock.step]
        batch = {key: torch.randn(size, self.width, dtype=torch.float64) for key in "xy"}
        mask = torch.arange(5) < torch.randint(1, 6, (size, 1))
        return batch | ({"mask": mask, "tokens": torch.randint(1, 4, (size, 5)) * mask} if self.padded else {})

    def __repr__(self):
        layers = [(kind.__name__, start) for kind, start in self.layers]
        glue = [(where, glue.__name__, other, start) for where, glue, other, start in self.glue]
        return repr(vars(self) | {"layers": layers, "glue": glue})
