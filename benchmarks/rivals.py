"""The peers as contenders, with a sweep that finds each one's best cut and schedule."""

import contextlib
import io
import itertools
import logging
import statistics
import time

import torch
import torch.distributed as dist
from common import cross_entropy, take_turns, with_update
from torch import nn
from torch.distributed import pipelining

# By schedule: its class, and the rank of each stage given the number of ranks.
TORCH_SCHEDULES = {
    "1F1B": (pipelining.Schedule1F1B, lambda ranks: list(range(ranks))),
    "GPipe": (pipelining.ScheduleGPipe, lambda ranks: list(range(ranks))),
    "Interleaved1F1B": (pipelining.ScheduleInterleaved1F1B, lambda ranks: 2 * list(range(ranks))),
    "InterleavedZeroBubble": (pipelining.ScheduleInterleavedZeroBubble, lambda ranks: 2 * list(range(ranks))),
    "ZBVZeroBubble": (pipelining.ScheduleZBVZeroBubble, lambda ranks: [*range(ranks), *reversed(range(ranks))]),
    "DualPipeV": (pipelining.ScheduleDualPipeV, lambda ranks: [*range(ranks), *reversed(range(ranks))]),
}


def torch_contender(workload, name, cuts, layers=None):
    kind, layout = TORCH_SCHEDULES[name]
    layers, (ids, labels), owners = layers or workload.layers(), workload.data(), layout(dist.get_world_size())
    parts = [nn.Sequential(*layers[a:b]) for a, b in itertools.pairwise([0, *cuts, len(layers)])]
    own = [index for index, rank in enumerate(owners) if rank == dist.get_rank()]
    stages = [pipelining.PipelineStage(parts[index], index, len(parts), torch.device("cpu")) for index in own]
    schedule = kind(stages if len(own) > 1 else stages[0], workload.microbatches, loss_fn=cross_entropy)
    args, options = [ids] * (0 in own), {"target": labels} if len(parts) - 1 in own else {}
    parameters = nn.ModuleList(parts[index] for index in own).parameters()
    return with_update(lambda: schedule.step(*args, **options, return_outputs=False), parameters)


def deepspeed_contender(workload, cuts=None):
    """Without `cuts`, DeepSpeed balances parameter counts, which is its default."""
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)

        class Module(deepspeed.PipelineModule):
            def _partition_layers(self, method):
                if cuts is None:
                    return super()._partition_layers(method)
                self.parts = [0, *cuts, len(self._layer_specs)]
                return self._set_bounds(self.parts[self.stage_id], self.parts[self.stage_id + 1])

        deepspeed.init_distributed("gloo")
        module = Module(workload.layers(), num_stages=dist.get_world_size(), loss_fn=cross_entropy)
        config = {
            "train_batch_size": workload.batch,
            "train_micro_batch_size_per_gpu": workload.batch // workload.microbatches,
            "gradient_clipping": 0,
            "steps_per_print": 10**9,
        }
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-4)
        engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    parts = list(zip(*(tensor.chunk(workload.microbatches) for tensor in workload.data()), strict=True))
    return lambda: engine.train_batch(iter(parts))


def layer_seconds(workload):
    x, labels = (tensor[: workload.batch // workload.microbatches] for tensor in workload.data())
    layers, seconds = workload.layers(), []
    for layer in layers:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            y = layer(x)
            (cross_entropy(y, labels) if layer is layers[-1] else y.sum()).backward()
            times.append(time.perf_counter() - start)
        x = y.detach().requires_grad_()
        seconds.append(min(times))
    shared = torch.tensor(seconds)
    dist.broadcast(shared, 0)
    return shared.tolist()


def balanced_cuts(seconds, owners, count):
    """The `count` cuts that load the ranks most evenly, and among equals the stages."""

    def imbalance(cuts):
        stages = [sum(seconds[a:b]) for a, b in itertools.pairwise([0, *cuts, len(seconds)])]
        loads = [sum(s for s, owner in zip(stages, owners, strict=True) if owner == rank) for rank in set(owners)]
        return max(loads) + 0.1 * max(stages)

    return sorted(itertools.combinations(range(1, len(seconds)), len(owners) - 1), key=imbalance)[:count]


def fastest(makers, rounds):
    """The label of the fastest contender. The best three of a first look meet again, step by step."""

    def median(contenders, rounds):
        return {label: statistics.median(t) for label, t in take_turns(contenders, rounds, warm_up=1).items()}

    first = {label: median({label: make()}, rounds // 2)[label] for label, make in makers.items()}
    final = median({label: makers[label]() for label in sorted(first, key=first.get)[:3]}, rounds)
    return min(final, key=final.get)
