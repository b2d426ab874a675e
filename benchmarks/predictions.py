"""The plan's step time and peak memory beside the measured ones, on two CPU ranks.

python benchmarks/predictions.py

Memory is the bytes of tensors: those alive between steps, plus the highest total that torch's own
profiler sees allocated during one.
"""

import gc
import json
import statistics
import tempfile

import torch
import transformers
from common import launch, print_table, quiet_pipeline, time_step, with_update

from swaprt.model.absent import is_away
from swaprt.support import tree

RUNS, STEPS = 9, 4


def text():
    ids = torch.randint(1000, 20000, (8, 64))
    return {"input_ids": ids, "labels": ids}


def pictures():
    return {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(1000, (8,))}


MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, text),
    "google-bert/bert-base-uncased": (transformers.AutoModelForMaskedLM, text),
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, pictures),
}


def peak_bytes(step, resting):
    gc.collect()  # or what an earlier pipeline has left could be freed meanwhile, and come off the total
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        with open(file.name) as written:
            events = sorted(
                (e for e in json.load(written)["traceEvents"] if e.get("name") == "[memory]"), key=lambda e: e["ts"]
            )
    live = peak = 0
    for event in events:
        live += event["args"]["Bytes"]
        peak = max(peak, live)
    return peak + sum(tensor.nbytes for tensor in resting)


def run(job, name, with_memory):
    """One new pipeline: its steps' times, its first plan's error in time, and each rank's peaks with their errors."""
    kind, make_batch = MODELS[name]
    model, batch = kind.from_pretrained(name).train(), make_batch()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with quiet_pipeline(
        model, lambda m, b: m(**b).loss, example=batch, optimizer=optimizer, microbatches=4, rebalance=False
    ) as pipe:
        plan, times, peaks = pipe.plan, [], []
        for _ in range(STEPS):
            times.append(time_step(lambda: pipe.step(batch)))
            optimizer.step()
            optimizer.zero_grad()
        resting = [t for t in (*model.parameters(), *model.buffers()) if not is_away(t)]
        resting += tree.tensors([batch, list(optimizer.state.values())])
        for steps, field in ((1, "cleared_peak_bytes"), (2, "peak_bytes")) if with_memory else ():
            own = peak_bytes(with_update(lambda n=steps: [pipe.step(batch) for _ in range(n)], optimizer), resting)
            pairs = zip(job._world.exchange("sharing peaks", int, own), plan.ranks, strict=True)
            peaks.append([(peak, getattr(rank, field) / peak - 1) for peak, rank in pairs])
    return times[1:], plan.step_seconds / statistics.median(times[1:]) - 1, peaks


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(job, name):
    times, errors, peaks = zip(*(run(job, name, index % 3 == 0) for index in range(RUNS)), strict=True)
    row = [name, spread([step for own in times for step in own], ".2f"), spread(errors, "+.0%")]
    for runs in zip(*filter(None, peaks), strict=True):
        peak, error = max((pair for ranks in runs for pair in ranks), key=lambda pair: abs(pair[1]))
        row.append(f"{peak / 2**20:.0f} MiB, {error:+.1%}")
    return row


def main():
    job = launch(2, CUDA_VISIBLE_DEVICES="", KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = ["model", "step, seconds", "error in time", "peak after zero_grad, worst error", "peak, worst error"]
    print_table(header, [compare(job, name) for name in MODELS])


if __name__ == "__main__":
    main()
