"""The job that `swaprt doctor` runs. Each check returns what it saw, or raises."""

from __future__ import annotations

import copy
import functools
import itertools
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

import swaprt
from swaprt.comm.world import World
from swaprt.driver import hardware
from swaprt.errors import LinkError, SwaprtError
from swaprt.support.sizes import format_bytes, format_count, format_seconds
from swaprt_launcher.doctor import MARKER, Finding

WIDTH, VOCABULARY, MICROBATCHES = 256, 128, 4
TOLERANCE = 1e-4


class Model(nn.Module):
    """Its first and last layers share a weight, so training it also sums gradients across ranks."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embed.weight = self.head.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(depth)
        )

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def _loss(model: nn.Module, ids: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())


def _batch() -> Tensor:
    return torch.randint(VOCABULARY, (8, 16))


class Pair:
    """A pipeline, and the same model in plain PyTorch."""

    def __init__(self, world: World, budget: int | None = None) -> None:
        self.world, self.depth = world, 8 * world.size
        model = Model(self.depth)
        self.plain = copy.deepcopy(model).to(world.device.torch)
        self.optimizers = [torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9) for m in (model, self.plain)]
        blocks = {f"blocks.{index}": index // 8 for index in range(self.depth)}
        self.pipe = swaprt.Pipeline(
            model,
            _loss,
            example=_batch(),
            optimizer=self.optimizers[0],
            microbatches=MICROBATCHES,
            placement={"embed": 0, **blocks, "head": world.size - 1},
            memory_budget=budget,
            rebalance=False,
        )

    def train(self) -> str:
        for _ in range(3):
            batch = _batch()
            self.pipe.step(batch)
            _loss(self.plain, batch.to(self.world.device.torch)).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        state = self.pipe.state_dict()
        return self.world.from_main("comparing weights", str, lambda: self._compare(state))

    def _compare(self, state: dict[str, Tensor]) -> str:
        expected = self.plain.state_dict()
        worst = float(torch.stack([(state[key] - value.cpu()).abs().max() for key, value in expected.items()]).max())
        if not worst <= TOLERANCE:
            raise SwaprtError(f"after 3 steps, a weight differs from plain PyTorch's by {worst:.1e}")
        return f"after 3 steps, every weight is within {worst:.1e} of plain PyTorch's"


def check_device(world: World, rank: int) -> str:
    def look() -> str:
        device = world.device
        if world.rank != rank:
            return ""
        name = f"{device.torch} ({torch.cuda.get_device_name(device.torch)})" if device.asynchronous else "CPU"
        sharing = world.seats.count(world.seats[rank])
        shared = f", shared by {sharing} ranks" if sharing > 1 else ""
        speed = format_count(hardware.measure_rates(device).flops)
        return f"{name}{shared}, {format_bytes(device.free_bytes())} usable, {speed}FLOP/s in float32"

    return world.gather("looking at a device", str, look)[rank]


def check_link(world: World, one: int, other: int) -> str:
    link, transport = hardware.measure_link(world, one, other), world.transport

    def carry() -> None:
        intact = True
        for sender, receiver in ((one, other), (other, one)):
            pattern = torch.arange(1 << 20, device=world.device.torch) * (sender + 1)
            if world.rank == sender:
                transport.send(receiver, "a pattern", tensors=[pattern])
            elif world.rank == receiver:
                intact = torch.equal(transport.take(sender, "a pattern").tensors[0], pattern)
        transport.flush()
        if not intact:
            raise SwaprtError(f"the bytes that reached rank {world.rank} are not those that were sent")

    world.together("checking a link", carry)
    backend = "NCCL" if world.device.asynchronous else "gloo"
    return f"{backend}, {format_bytes(link.bandwidth)}/s, latency {format_seconds(link.latency)}"


def check_training(world: World) -> str:
    pair = Pair(world)
    with pair.pipe:
        return pair.train()


def check_moving(world: World) -> str:
    pair = Pair(world)
    with pair.pipe as pipe:
        pair.train()
        move = pipe.reassign({"blocks.7": 1})
        return f"{format_bytes(move.bytes)} moved in {format_seconds(move.pause_seconds)}; {pair.train()}"


def check_swapping(world: World) -> str:
    budget = 4 << 20  # a rank's weights, gradients and momentum alone take 6 MiB
    pair = Pair(world, budget)
    with pair.pipe:
        verdict = pair.train()
        if not (swapped := min(world.exchange("adding up swapped bytes", int, world.state.swapped))):
            raise SwaprtError("a rank swapped nothing, although its layers do not fit")
        return f"at least {format_bytes(swapped)} swapped out on each rank; {verdict}"


def check_saving(world: World, folder: Path) -> str:
    pair = Pair(world)
    with pair.pipe as pipe:
        pair.train()
        pipe.save(folder, background=True)
        pipe.step(_batch())  # a step that the load must undo
        pair.optimizers[0].step()
        pipe.load(folder)
        return f"saved and loaded; {pair.train()}"


def main(folder: str) -> None:
    job = swaprt.init()
    world, ranks = job._world, range(job.world_size)
    checks: dict[str, Callable[[], str]] = {f"device {r}": functools.partial(check_device, world, r) for r in ranks}
    for one, other in itertools.combinations(ranks, 2):
        checks[f"link {one}-{other}"] = functools.partial(check_link, world, one, other)
    checks["training"] = functools.partial(check_training, world)
    if job.world_size > 1:
        checks["moving"] = functools.partial(check_moving, world)
    checks["swapping"] = functools.partial(check_swapping, world)
    checks["save and load"] = functools.partial(check_saving, world, Path(folder))
    announce(checks, swaprt.init().print)


def announce(checks: dict[str, Callable[[], str]], tell: Callable[[str], object]) -> None:
    """Run them, and tell `swaprt doctor`."""
    for name, check in checks.items():
        tell(MARKER + json.dumps(asdict(Finding(name, None))))
        try:
            finding = Finding(name, True, check())
        except LinkError:
            raise
        except SwaprtError as error:  # every rank has it, so the other checks can still run
            finding = Finding(name, False, str(error))
        tell(MARKER + json.dumps(asdict(finding)))


if __name__ == "__main__":
    main(sys.argv[1])
