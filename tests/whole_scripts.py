"""Seeded whole scripts: random options, then a random sequence of all that scripts do. Each has a plain twin."""

import contextlib
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import chunks

import swaprt
from swaprt.comm.transactions import Changes, surviving
from swaprt.errors import PlacementError
from swaprt.model.absent import is_away

WIDTH, MICROBATCHES = 64, 2
WITHIN_A_STEP = "read_a_gradient", "write_to_a_weight", "write_to_the_batches", "hook", "make_a_mistake", "move", "save"
WITHIN_A_STEP += "load", "read_state", "clip", "evaluate", "freeze", "accumulate", "update"


class Model(nn.Module):
    def __init__(self, count, tied, checkpointed):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count))
        self.checkpointed = checkpointed
        self.double()
        if tied:
            self.layers[-1][0].weight = self.layers[0][0].weight

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def pairs():
    return tuple(torch.randn(4, WIDTH, dtype=torch.float64) for _ in "xy")


class Unsplit:
    """What a Pipeline does, in plain PyTorch."""

    def __init__(self, model, optimizer, files):
        self.model, self.optimizer, self.files = model, optimizer, files

    def step(self, batch, scale=1.0):
        losses = [loss_fn(self.model, part) / MICROBATCHES for part, _ in chunks(batch, MICROBATCHES)]
        for loss in losses:
            (loss * scale).backward()
        return sum(losses).detach()

    def evaluate(self, batch):
        return loss_fn(self.model, batch).detach()

    def clip_grad_norm_(self, limit):
        return nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def save(self, folder, **_):
        gradients = [weight.grad for weight in self.model.parameters()]
        self.files[folder] = copy.deepcopy((self.model.state_dict(), gradients, self.optimizer.state_dict()))

    @torch.inference_mode(False)
    def load(self, folder):
        weights, gradients, state = copy.deepcopy(self.files[folder])
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        for weight, gradient in zip(self.model.parameters(), gradients, strict=True):
            weight.grad = gradient

    def expect(self, batches):
        pass

    def reassign(self, placement):
        pass

    def close(self):
        pass


class Script:
    """Each public method is one thing that a script does, and returns what it sees."""

    def __init__(self, seed, ranks, folder, split):
        self._draw, self._ranks, self._folder, self._split = random.Random(seed), ranks, folder, split
        self._files, self._saved, self._kept, self.done, self.pipe = {}, [], None, [], None
        self._touched = ()
        torch.manual_seed(seed)
        draw = self._draw
        self._count = draw.randint(ranks + 2, 8)
        self.model = Model(self._count, tied=draw.random() < 0.25, checkpointed=draw.random() < 0.3)
        adam = draw.random() < 0.7
        kind, options = (torch.optim.AdamW, {"eps": 1e-3}) if adam else (torch.optim.SGD, {"momentum": 0.9})
        self.optimizer = kind(self.model.parameters(), 0.01, **options)
        self._scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

    def _open(self):
        draw = self._draw
        replicas = draw.choice([1, 1, 1, self._ranks, "auto"])
        tight = draw.random() < 0.35
        options = {
            "optimizer": self.optimizer if tight or draw.random() < 0.7 else None,
            "replicas": replicas,
            "redundancy": int(draw.random() < 0.2),
            "memory_budget": (450_000 if replicas == 1 else 450_000 + 34_000 * self._count) if tight else None,
            "schedule": draw.choice(["auto", "gpipe", "1f1b", "interleaved", "zero-bubble"]),
            "recompute": draw.choice(["auto", "auto", "script"]),
        }
        self.done.append(options | {"optimizer": bool(options["optimizer"])})
        example = pairs()
        with torch.random.fork_rng([]):
            if self._split:
                self.pipe = swaprt.Pipeline(self.model, loss_fn, example=example, microbatches=MICROBATCHES, **options)
            else:
                self.pipe = Unsplit(self.model, self.optimizer, self._files)

    def run(self):
        names = [name for name in vars(Script) if not name.startswith("_") and name != "run"]
        self._open()
        try:
            seen = []
            for name in [*self._draw.choices([*names, *["train", "call_in_a_loop"] * 4], k=14), "train", "read_state"]:
                self.done.append(name)
                torch.manual_seed(self._draw.randrange(1 << 30))
                seen.append(getattr(self, name)())
            return seen
        finally:
            self.pipe.close()

    def _any_mode(self):
        return self._draw.choice([contextlib.nullcontext, torch.no_grad, torch.inference_mode])()

    def train(self):
        loss = self.accumulate()
        self.update()
        return loss

    def accumulate(self):
        return self.pipe.step(pairs(), self._draw.choice([1.0, 0.5]))

    def update(self):
        self.optimizer.step()
        self._draw.choice([self.optimizer, self.model]).zero_grad(set_to_none=self._draw.random() < 0.8)

    def call(self):
        (loss := loss_fn(self.model, pairs())).backward()
        return loss.detach()

    def call_in_a_loop(self):
        """The step stays open, and anything may come between two of its calls, or after the last."""
        seen, foreseen = [], self._draw.random() < 0.4
        batches = [pairs() for _ in range(self._draw.randint(2, 5))]
        if foreseen:
            self.pipe.expect(batches)
        for batch in batches:
            (loss := F.mse_loss(output := self.model(batch[0]), batch[1])).backward()
            self._touched = batch[0], output.detach(), batches[-1][0]
            seen.append(loss.detach())
            if self._draw.random() < 0.4:
                self.done.append(f"({(name := self._draw.choice(WITHIN_A_STEP))})")
                seen.append(getattr(self, name)())
        return seen

    def _some_weight(self):
        return self._draw.choice(list(self.model.parameters()))

    def read_a_gradient(self):
        """Only the ranks that have it ask for it."""
        weight = self._some_weight()
        own = [float(weight.grad.sum())] if not is_away(weight) and weight.grad is not None else []
        world = swaprt.init()._world
        return max(surviving("testing", Changes.NOTHING, lambda: world.exchange("testing", list[float], own)))

    def write_to_a_weight(self):
        if not is_away(weight := self._some_weight()):
            weight.data.mul_(0.9)

    def write_to_the_batches(self):
        for tensor in self._touched:
            tensor.mul_(0.5)

    def hook(self):
        """The hook must see only the passes that come after it."""
        layer = self.model.layers[self._draw.randrange(self._count)]
        with layer.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],)):
            return self.call()

    def make_a_mistake(self):
        with pytest.raises((RuntimeError, swaprt.SwaprtError)):
            self.model(torch.ones(4, WIDTH + 1, dtype=torch.float64))

    def scaled(self):
        self.optimizer.zero_grad()
        self._scaler.scale(loss_fn(self.model, pairs()) * self._draw.choice([1.0, torch.inf])).backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return self._scaler.get_scale()

    def evaluate(self):
        batch = pairs()
        with self._any_mode():
            return self.pipe.evaluate(batch).clone(), self.model(batch[0]).detach().clone()

    def clip(self):
        weights, way = list(self.model.parameters()), self._draw.randrange(4)
        if way == 0:
            return float(self.pipe.clip_grad_norm_(0.05))
        if way == 1:
            return float(nn.utils.clip_grad_norm_(weights[self._draw.randrange(3) :], 0.05))
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if way == 2:
            nn.utils.clip_grads_with_norm_(weights, 0.05, norm)
        elif norm > 0:
            nn.utils.clip_grad_value_(weights, 1e-3)
        return float(norm)

    def move(self):
        layer, place = self._draw.randrange(self._count), self._draw.randrange(self._ranks)
        with self._any_mode(), contextlib.suppress(PlacementError):  # a move that is refused must change nothing
            self.pipe.reassign({f"layers.{layer}": place % (len(self.pipe.plan.ranks) if self._split else 1)})

    def save(self):
        self._saved.append(self._folder / str(len(self._saved)))
        background = self._draw.random() < 0.3
        with self._any_mode():
            self.pipe.save(self._saved[-1], background=background)

    def load(self):
        if self._saved:
            with self._any_mode(), torch.random.fork_rng([]):  # a checkpoint has the generators' states too
                self.pipe.load(self._draw.choice(self._saved))

    def read_state(self):
        self._kept = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        return self._kept[0], self._kept[1]["state"]

    def write_state(self):
        if self._kept is not None:
            weights, state = copy.deepcopy(self._kept)
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(state)

    def forget_momentum(self):
        if self._draw.random() < 0.5:
            self.optimizer.state.clear()
        for entry in self.optimizer.state.values():
            entry.update({key: torch.zeros(value.shape, dtype=value.dtype) for key, value in entry.items()})

    def freeze(self):
        self.model.layers[self._draw.randrange(1, self._count - 1)].requires_grad_(self._draw.random() < 0.4)

    def reopen(self):
        self.pipe.close()
        if self._draw.random() < 0.4 and self._split:
            swaprt.Pipeline(
                self.model, example=torch.zeros(2, WIDTH).double(), placement={"": 1, "layers.0": 0}
            ).close()
        self._open()
