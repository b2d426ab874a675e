"""A pipeline beside a plain PyTorch loop over the same microbatches, compared after every step."""

import contextlib
import copy
import shutil
import tempfile
from pathlib import Path

import torch
from torch.testing import assert_close

import swaprt
from swaprt.model.absent import is_away
from swaprt.support import tree


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)  # a small eps turns rounding into whole steps


@contextlib.contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def chunks(batch, count):
    """The microbatches, each with its number of samples."""
    if isinstance(batch, swaprt.Microbatches):
        return [(item, len(tree.tensors(item)[0])) for item in batch]
    size = max(len(t) for t in tree.tensors(batch) if t.dim())
    parts = torch.arange(size).tensor_split(min(count, size))
    return [(tree.map_tensors(lambda t, p=p: t[p] if t.dim() and len(t) == size else t, batch), len(p)) for p in parts]


def cuts(layers, ranks):
    """Contiguous placements. With two ranks, every one; with more, every cut is the first one once."""
    if ranks == 1:
        yield dict.fromkeys(layers, 0)
        return
    for first in range(1, len(layers) - ranks + 2):
        rest = len(layers) - first
        yield {name: 0 if i < first else 1 + (i - first) * (ranks - 1) // rest for i, name in enumerate(layers)}


class Twins:
    def __init__(self, build, loss_fn, example, optimizer=sgd, tolerance=1e-4, **options):
        self.device = swaprt.init().device
        state = torch.get_rng_state()
        self.plain = build().to(self.device)
        torch.set_rng_state(state)
        self.model, self.loss_fn, self.tolerance = build(), loss_fn, tolerance
        self.plain_optimizers, self.optimizers = (_as_list(optimizer(m)) for m in (self.plain, self.model))
        self.weight = options.get("loss_weight")
        options = {"microbatches": 3, "rebalance": False, "schedule": "1f1b", **options}
        self.pipe = swaprt.Pipeline(self.model, loss_fn, example=example, optimizer=self.optimizers, **options)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.pipe.__exit__(*failure)

    def close(self, actual, expected, what):
        if isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel():
            actual, expected = actual.to_dense().cpu(), expected.to_dense().cpu()
            scale = max(*(abs(float(end)) for end in expected.detach().aminmax()), 1e-2)
            alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if alike and torch.dist(actual.detach(), expected.detach(), torch.inf) <= self.tolerance * scale:
                return  # assert_close would agree, and take many times as long
            assert_close(
                actual, expected, rtol=self.tolerance, atol=self.tolerance * scale, msg=lambda m: f"{what}: {m}"
            )
        else:
            assert_close(actual, expected, check_device=False, msg=lambda m: f"{what}: {m}")

    def plain_loss(self, batch, scale=None):
        parts = chunks(batch, self.pipe.plan.microbatches)
        weights = [float(self.weight(part)) if self.weight else size for part, size in parts]
        total = 0.0
        for (part, _), weight in zip(parts, weights, strict=True):
            with torch.set_grad_enabled(scale is not None):
                loss = self.loss_fn(self.plain, tree.map_tensors(lambda t: t.to(self.device), copy.deepcopy(part)))
                loss = loss["loss"] if isinstance(loss, dict) else loss
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (weight / sum(weights))
            if weight and scale is not None and loss.requires_grad:
                with torch.autocast(self.device.type, enabled=False):
                    (loss * scale).backward()
            total += loss.detach() if weight else 0.0
        return total

    def backward(self, batch, scale=1.0):
        loss = self.pipe.step(batch, scale)
        self.close(loss["loss"] if isinstance(loss, dict) else loss, self.plain_loss(batch, scale), "loss")
        self.check_gradients()
        return loss

    def check_gradients(self):
        for name, mine, theirs in self.local(torch.nn.Module.named_parameters):
            assert (mine.grad is None) == (theirs.grad is None), f"{name} differs in having a gradient"
            self.close(mine.grad, theirs.grad, f"gradient of {name}")

    def both(self, script):
        """Run `script(model)` on the split model and on the plain one, from one random state, and compare."""
        results, draws = [], []
        for model in (self.model, self.plain):
            with torch.random.fork_rng([self.device] * (self.device.type == "cuda"), enabled=model is self.model):
                results.append(tree.tensors(script(model)))
                draws.append(torch.rand(()))
        assert draws[0] == draws[1], "the random generator is not where one process leaves it"
        for mine, theirs in zip(*results, strict=True):
            self.close(mine, theirs, "the result")
        self.check_gradients()
        return results[0]

    def update(self):
        for mine, theirs in zip(self.optimizers, self.plain_optimizers, strict=True):
            for optimizer in (mine, theirs):
                optimizer.step()
                optimizer.zero_grad()
            for name, parameter, other in self.local(torch.nn.Module.named_parameters):
                self.close(parameter, other, name)
                for key, value in theirs.state.get(other, {}).items() if self.keeps(mine, parameter) else ():
                    self.close(mine.state[parameter][key], value, f"{key} of {name}")
        for name, mine, theirs in self.local(torch.nn.Module.named_buffers):
            self.close(mine, theirs, name)

    def keeps(self, optimizer, parameter):
        weights = self.pipe._weights
        state = next(state for state in weights.anatomy.states if state.tensor is parameter)
        kept = optimizer not in weights.shares.optimizers or weights.keeps(state)
        assert kept or not optimizer.state.get(parameter)
        return kept

    def train(self, *batches):
        for batch in batches:
            self.backward(batch)
            self.update()

    def local(self, named):
        """A buffer that began as None is up to date only where its layer is."""
        theirs = dict(named(self.plain, remove_duplicate=False))
        known = {state.name for state in self.pipe._weights.anatomy.states}
        return [(name, mine, theirs[name]) for name, mine in named(self.model) if name in known and not is_away(mine)]

    def check_state_dict(self):
        state, expected = self.pipe.state_dict(), self.plain.state_dict()
        assert list(state) == (list(expected) if swaprt.init().is_main else [])
        for key, value in state.items():
            self.close(value, expected[key], key)

    def at_every_cut(self, make_batch, may_refuse=False):
        """Train a step under each placement. Returns the reasons for those that were refused."""
        refusals = []
        for placement in cuts(self.pipe.layers, swaprt.init().world_size):
            try:
                self.pipe.reassign(placement)
            except swaprt.SwaprtError as error:
                if not may_refuse:
                    raise
                refusals.append(str(error))
                continue
            assert self.pipe.placement == placement
            self.train(make_batch())
        self.check_state_dict()
        return refusals


def _as_list(value):
    return value if isinstance(value, list) else [value]


@contextlib.contextmanager
def shared_folder(job):
    folder = Path(job._world.from_main("testing", object, tempfile.mkdtemp))
    yield folder
    job._world.exchange("testing", object, None)
    job._world.from_main("testing", object, lambda: shutil.rmtree(folder))
