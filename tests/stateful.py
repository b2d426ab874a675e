"""Models whose layers carry state from call to call."""

import collections
import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Net, chain
from torch import nn


@dataclasses.dataclass(slots=True)
class Tally:
    total: float = 0.0


class Hoarder(Block):
    """Keeps something of every kind."""

    def __init__(self):
        super().__init__()
        self.pair, self.plain, self.tally = (torch.zeros(WIDTH), 0), torch.zeros(WIDTH), Tally()
        self.recent, self.counts, self.array = collections.deque(maxlen=2), collections.Counter(), np.zeros(2)
        self._warm, self.generator = False, torch.Generator().manual_seed(1)
        self.register_buffer("late", None)
        self.register_buffer("rebound", torch.zeros(WIDTH))

    def forward(self, x):
        mean = x.detach().mean(0)
        self.pair = self.pair[0] + mean, self.pair[1] + 1
        self.plain.lerp_(mean, 0.3)
        self.tally.total += 0.01
        self.recent.append(mean)
        self.counts[len(x)] += 1
        self.array[0] += 0.02
        self.late = mean if self.late is None else self.late.lerp(mean, 0.3)
        self.rebound = 0.5 * self.rebound + mean
        shift = self.pair[0] / self.pair[1] + self.plain + sum(self.recent) + self.late + self.rebound
        numbers = self.tally.total + self.counts[len(x)] / 50 + float(self.array[0]) + self._warm
        self._warm = True
        return super().forward(x - shift / 8 + numbers + torch.rand(WIDTH, generator=self.generator))


def hoarding():
    return Net(block=Hoarder)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / (1 + self.calls % 3)


class Following(Block):
    def forward(self, x):
        return super().forward(x) / (1 + self.leader[0].calls % 2)


def followed():
    net = Net(block=Counting, count=3)
    net.blocks.append(Following())
    net.blocks[3].leader = [net.blocks[0]]
    return net


class Decaying(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        return super().forward(x)


def renormalised():
    def glue(net, x):
        return F.linear(chain(net, x + net.table(x.argmax(1))), net.table.weight)

    return Net(glue, table=lambda: nn.Embedding(WIDTH, WIDTH, max_norm=1.0))


def observed():
    from torch.ao import quantization

    net = Net(count=2)
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(net)


def eight_bit():
    from bitsandbytes.nn import Linear8bitLt

    def block():
        return nn.Sequential(Block(), Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False).to("cpu"))

    return Net(block=block)


class Viewing(Block):
    """Its state is in views of a buffer and of a plain tensor, and in a tensor that only some calls read."""

    def __init__(self):
        super().__init__()
        self.whole, self.plain = nn.Buffer(torch.zeros(2 * WIDTH)), torch.zeros(2 * WIDTH)
        self.parts, self.last, self.recalls = [self.whole[WIDTH:], self.plain[::2]], torch.zeros(WIDTH), False

    def forward(self, x):
        for part in self.parts:
            part.lerp_(x.detach().mean(0), 0.3)
        shift = self.whole[WIDTH:] + self.plain[:WIDTH] + (self.last if self.recalls else 0)
        self.last = x.detach().std(0)
        return super().forward(x - shift / 4)


class Tabled(Block):
    """Has a table that grows with the microbatch, and a log that nothing reads."""

    def __init__(self):
        super().__init__()
        self.length, self.table, self.log, self.notes = 0, None, [], {}

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x) * WIDTH).view(-1, WIDTH).sin()
        self.log.append(x.mean().item())
        norm = x.detach().norm()
        self.notes["norm"] = norm
        return super().forward(x + self.table[: len(x)])
