"""swaprt beside torch.distributed.pipelining and DeepSpeed, on two CPU ranks with one thread each.

python benchmarks/peers.py [--only tiny] [--chart docs/peers.svg]
"""

import argparse
import functools
import importlib.util
import statistics
import sys

import rivals
from common import WORKLOADS, launch, plain_contender, print_table, speed, summary, swaprt_contender, take_turns

ROUNDS = {"uniform": 30, "big head": 15, "tiny": 100, "distilgpt2": 7}


def peers(workload, rounds, sweep):
    """The peers' contenders, and what the sweep chose for them."""
    seconds = rivals.layer_seconds(workload)
    even = (len(seconds) // 2,)
    contenders, chosen = {"torch 1F1B, even cut": rivals.torch_contender(workload, "1F1B", even)}, {}
    makers = {"torch, best": {}}
    for name, (_, layout) in rivals.TORCH_SCHEDULES.items() if sweep else ():
        for cuts in rivals.balanced_cuts(seconds, layout(2), 2):
            makers["torch, best"][f"{name} at {cuts}"] = functools.partial(rivals.torch_contender, workload, name, cuts)
    if sweep and importlib.util.find_spec("deepspeed"):
        contenders["DeepSpeed, default"] = rivals.deepspeed_contender(workload)
        makers["DeepSpeed, best"] = {
            f"at {cuts}": functools.partial(rivals.deepspeed_contender, workload, cuts)
            for cuts in rivals.balanced_cuts(seconds, [0, 1], 2)
        }
    for peer, options in makers.items() if sweep else ():
        chosen[peer] = rivals.fastest(options, max(2, rounds // 5))
        contenders[peer] = options[chosen[peer]]()
    return contenders, chosen


def even_placement(name):
    if name == "distilgpt2":
        return {"": 1, "transformer.w?e": 0, "transformer.drop": 0, "transformer.h.[0-2]": 0}
    return {str(index): index // 5 for index in range(10)}


def compare(job, name, sweep):
    workload = WORKLOADS[name]
    contenders, chosen = peers(workload, ROUNDS[name], sweep)
    even, contenders["swaprt 1F1B, even cut"] = swaprt_contender(
        workload, schedule="1f1b", placement=even_placement(name)
    )
    auto, contenders["swaprt, auto"] = swaprt_contender(workload)
    contenders["ideal"] = plain_contender(workload, job.rank, 2)
    times = take_turns(contenders, ROUNDS[name])
    ours = times["swaprt, auto"]
    ranks = " ".join(str(stage.rank) for stage in auto.plan.stages)
    chosen["swaprt, auto"] = f"{auto.plan.schedule} on ranks {ranks}"
    medians = {label: statistics.median(values) for label, values in times.items()}
    rows = [
        [
            label,
            summary(times[label]),
            f"{medians['ideal'] / median:.0%}",
            speed(times[label], ours),
            chosen.get(label, ""),
        ]
        for label, median in medians.items()
    ]
    print_table([name, "step", "of ideal", "swaprt auto is", "setting"], rows)
    even.close()
    auto.close()
    return {label: medians["ideal"] / median for label, median in medians.items()}


def draw(shares, path):
    import matplotlib.pyplot as plt

    colours = {
        "torch 1F1B, even cut": "#c9c9c9",
        "DeepSpeed, best": "#969696",
        "torch, best": "#5c5c5c",
        "swaprt, auto": "#0b69c7",
    }
    colours = {label: colour for label, colour in colours.items() if all(label in row for row in shares.values())}
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for offset, (label, colour) in enumerate(colours.items()):
        heights = [100 * row[label] for row in shares.values()]
        places = [i + 0.2 * offset - 0.1 * (len(colours) - 1) for i in range(len(shares))]
        bars = axes.bar(places, heights, 0.19, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(shares)), list(shares))
    axes.set_ylabel("speed, % of the ideal")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=4, loc="outside upper center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=list(WORKLOADS), action="append")
    parser.add_argument("--no-sweep", action="store_true", help="compare with torch's even cut alone")
    parser.add_argument("--chart")
    args = parser.parse_args()
    job = launch(2, *sys.argv[1:], DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    shares = {name: compare(job, name, not args.no_sweep) for name in args.only or WORKLOADS}
    if args.chart and job.is_main:
        draw(shares, args.chart)


if __name__ == "__main__":
    main()
