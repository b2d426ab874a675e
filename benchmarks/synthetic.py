"""Eight ranks whose layers sleep instead of computing, so that two cores can stand in for eight devices.

python benchmarks/synthetic.py
"""

import statistics
import time

import rivals
import torch
from common import Workload, launch, print_table, summary, swaprt_contender, take_turns
from torch import nn

RANKS, LAYERS, SECONDS = 8, 16, 0.02


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        time.sleep(SECONDS)
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(2 * SECONDS)
        return gradient


class Sleeper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return Sleep.apply(self.inner(x))


class Synthetic(Workload):
    def layers(self):
        return [Sleeper(nn.Linear(8, 8) if index else nn.Embedding(8, 8)) for index in range(LAYERS)]


def main():
    launch(RANKS, CUDA_VISIBLE_DEVICES="")
    workload, contenders = Synthetic(8, 4, 8, 16, 16), {}
    for name, (_, layout) in rivals.TORCH_SCHEDULES.items():
        size = LAYERS // len(layout(RANKS))
        contenders[f"torch {name}"] = rivals.torch_contender(workload, name, range(size, LAYERS, size))
    pipe, contenders["swaprt, auto"] = swaprt_contender(workload, rebalance=False)
    predicted, times = pipe.plan.seconds, take_turns(contenders, 5, warm_up=1)
    rows = [[label, summary(values)] for label, values in times.items()]
    error = predicted / statistics.median(times["swaprt, auto"]) - 1
    print_table(
        ["synthetic", "step"], [*rows, [f"simulated, {pipe.plan.schedule}", f"{predicted * 1e3:.1f} ms ({error:+.1%})"]]
    )


if __name__ == "__main__":
    main()
