"""What the benchmarks share: their models, their launch, and how they time contenders."""

import collections
import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import swaprt
from swaprt.profiler import flops

NARROW = 0.03  # of a ratio, to each side


def launch(ranks, *args, **environment):
    """Unless this is a worker already, run this script again on `ranks` processes with one thread each."""
    if "RANK" not in os.environ:
        command = [sys.executable, "-m", "swaprt_launcher", "launch", "--nproc", str(ranks), sys.argv[0], *args]
        sys.exit(subprocess.call(command, env={**os.environ, "OMP_NUM_THREADS": "1", **environment}))
    sys.stdout = sys.__stdout__  # only rank 0 prints, so it needs no label
    torch.manual_seed(0)
    return swaprt.init()


def quiet_pipeline(*args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()):
        return swaprt.Pipeline(*args, **kwargs)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@dataclass
class Workload:
    """An embedding, eight transformer blocks and a head."""

    width: int
    length: int
    vocabulary: int
    batch: int
    microbatches: int

    def layers(self):
        torch.manual_seed(0)
        blocks = [nn.TransformerEncoderLayer(self.width, 4, 4 * self.width, 0.0, batch_first=True) for _ in range(8)]
        return [nn.Embedding(self.vocabulary, self.width), *blocks, nn.Linear(self.width, self.vocabulary)]

    def model(self):
        return nn.Sequential(*self.layers())

    def data(self):
        ids = torch.randint(self.vocabulary, (self.batch, self.length), generator=torch.Generator().manual_seed(0))
        return ids, ids.roll(-1, 1)

    @staticmethod
    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1])


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class DistilGpt2(Workload):
    """swaprt gets the model as it is. The peers get it rewritten as a list of layers."""

    def model(self):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        still = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **still).train()

    def layers(self):
        model = self.model()
        body = model.transformer
        embed = Apply(lambda ids, words, places: words(ids) + places(torch.arange(ids.shape[1])), body.wte, body.wpe)
        return [embed, *body.h, Apply(lambda x, norm, head: head(norm(x)), body.ln_f, model.lm_head)]

    @staticmethod
    def loss(model, batch):
        return cross_entropy(model(batch[0]).logits, batch[1])


def llama(width=384, layers=8, **more):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 8 // 3,
        "num_hidden_layers": layers,
        "num_attention_heads": 6,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, use_cache=False, **sizes | more))


WORKLOADS = {
    "uniform": Workload(256, 128, 256, 8, 4),
    "big head": Workload(256, 128, 16384, 8, 8),
    "tiny": Workload(32, 8, 64, 16, 16),
    "distilgpt2": DistilGpt2(768, 64, 50257, 8, 8),
}


def with_adapters(model):
    """LoRA of rank 16 on every Linear layer, in the model's dtype."""
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)


def with_update(step, parameters):
    """`step`, then plain SGD. Every contender updates, since DeepSpeed cannot do otherwise."""
    optimizer = parameters if isinstance(parameters, torch.optim.Optimizer) else torch.optim.SGD(parameters, lr=1e-4)

    def run():
        step()
        optimizer.step()
        optimizer.zero_grad()

    return run


def swaprt_contender(workload, **options):
    model, batch = workload.model(), workload.data()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    options = {"microbatches": workload.microbatches, **options}
    pipe = quiet_pipeline(model, workload.loss, example=batch, optimizer=optimizer, **options)
    return pipe, with_update(lambda: pipe.step(batch), optimizer)


def plain_contender(workload, share=0, shares=1):
    """A plain loop over every `shares`-th microbatch, which updates as large a share of the weights."""
    model, (ids, labels) = workload.model(), workload.data()
    parts = list(zip(ids.chunk(workload.microbatches), labels.chunk(workload.microbatches), strict=True))

    def run():
        for part in parts[share::shares]:
            (workload.loss(model, part) / len(parts)).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.chunk(shares)[share].add_(parameter.grad.chunk(shares)[share], alpha=-1e-4)
        model.zero_grad()

    return run


def time_step(step, start=None):
    """Seconds until the slowest rank is done."""
    if start is None:
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def take_turns(contenders, rounds, warm_up=2, settled=None, seconds=float("inf")):
    """One step of each in turn, so that the machine's moods hit all alike. Returns each one's times.

    After `rounds` it goes on until the times are `settled`, or have taken so many `seconds`.
    """
    times, names = {name: [] for name in contenders}, list(contenders)
    for index in itertools.count():
        timed = {name: values[warm_up:] for name, values in times.items()}
        if index >= warm_up + rounds and (not settled or settled(timed) or sum(map(sum, times.values())) > seconds):
            return timed
        for name in names[index % len(names) :] + names[: index % len(names)]:
            times[name].append(time_step(contenders[name]))


def summary(values):
    """The median, and half the distance between the quartiles as a share of it."""
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median * 1e3:.1f} ms ± {(high - low) / 2 / median:.0%}"


def ratio(times, others):
    """The median of the ratios, turn by turn."""
    return statistics.median(own / other for own, other in zip(times, others, strict=True))


def interval(times, others):
    """Where that median lies with 95% confidence, by the order of the ratios alone."""
    ratios = sorted(own / other for own, other in zip(times, others, strict=True))
    skipped = max(0, round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)
    return ratios[skipped], ratios[-1 - skipped]


def is_narrow(times, others):
    low, high = interval(times, others)
    return high - low <= 2 * NARROW * ratio(times, others)


def speed(times, others):
    """How much faster the `others` are, with the interval."""
    return "{:.2f}× ({:.2f} to {:.2f})".format(ratio(times, others), *interval(times, others))


class Flops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.count += formula(args, result) if (formula := flops.formula(operator)) else 0
        return result


def counts(step):
    """What noise cannot move, over all ranks: a step's FLOPs, its bytes on the loopback, and its Python calls."""

    def sent():
        dist.all_reduce(torch.zeros(1))
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    before, events = sent(), collections.Counter()
    sys.setprofile(lambda _, event, __: events.update([event]))
    step()
    sys.setprofile(None)
    traffic = sent() - before
    with Flops() as counter:
        step()
    dist.all_reduce(totals := torch.tensor([counter.count, events["call"]]))
    return f"{totals[0] / 1e9:.0f} G", f"{traffic / 2**20:.0f} MiB", f"{totals[1] / 1e3:.0f} k"


def print_table(header, rows):
    if dist.get_rank() == 0:
        lines = [header, ["---"] * len(header), *rows]
        print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)
