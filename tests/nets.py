"""Small models of our own. `Net` takes the glue between its layers as a function."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.drop, self.down = nn.Dropout(dropout), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(F.gelu(self.up(self.norm(x)))))


def chain(net, x):
    for block in net.blocks:
        x = block(x)
    return x


class Net(nn.Module):
    def __init__(self, glue=chain, block=Block, count=4, **extras):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.last = nn.Linear(WIDTH, WIDTH)
        self.glue = glue
        for name, make in extras.items():
            setattr(self, name, make())

    def forward(self, x):
        return self.last(self.glue(self, self.first(x)))


def recurrent():
    def glue(net, x):
        return net.gru(net.lstm(torch.stack([x, -x]))[0])[0][-1]

    return Net(glue, count=0, lstm=lambda: nn.LSTM(WIDTH, WIDTH), gru=lambda: nn.GRU(WIDTH, WIDTH))


def pairs(size=None):
    size = size or int(torch.randint(6, 10, ()))
    return torch.randn(size, WIDTH), torch.randn(size, WIDTH)


def mse(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


class Lm(nn.Module):
    """Wide enough for its weight gradients to be deferred."""

    def __init__(self, count=4, width=128, vocabulary=256, dropout=0.0, tied=False):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width, padding_idx=0)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(count))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.dropout = dropout
        nn.init.normal_(self.embed.weight, std=0.05)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = F.dropout(self.embed(ids), self.dropout, self.training)
        return self.head(chain(self, x))


def tokens(size=8, length=6):
    ids = torch.randint(0, 256, (size, length))
    return {"ids": ids, "labels": ids.roll(1, 1)}


def next_token(model, batch):
    return F.cross_entropy(model(batch["ids"]).flatten(0, 1).float(), batch["labels"].flatten())


def with_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return next_token(model, batch)
