"""swaprt beside what else a user would pick for two devices: DDP, FSDP2, and one rank at a time.

python benchmarks/alternatives.py [--only lora] [--device cuda]
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import os
import shlex
import statistics
import subprocess
import sys
import threading

import torch
import torch.distributed as dist
from common import is_narrow, launch, llama, print_table, quiet_pipeline, speed, summary, take_turns, with_update
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import swaprt

ROWS = {"full": "Full fine-tuning", "lora": "LoRA", "slow": "Full, on a 1 Gbit/s link"}
ROUNDS = {"full": 3, "lora": 3, "slow": 2}  # of all contenders. The best peer and swaprt then go on.
BATCH, LENGTH, MICROBATCHES = 8, 128, 8
THROTTLE = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 100ms"
SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket"}


def adapted(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


def loss_fn(model, ids):
    return model(input_ids=ids, labels=ids).loss


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def accumulate(model, parts, syncing=lambda last: contextlib.nullcontext()):
    for part in parts:
        with syncing(part is parts[-1]):
            (loss_fn(model, part) / len(parts)).backward()


def own_parts(ids):
    return ids.chunk(MICROBATCHES)[dist.get_rank() :: 2]


def ideal(model, ids):
    """Half of the microbatches and half of the update, with nothing sent."""
    step = with_update(
        lambda: accumulate(model, own_parts(ids)), torch.optim.AdamW(trainable(model)[dist.get_rank() :: 2])
    )
    return lambda: (step(), model.zero_grad())


def in_turns(model, ids):
    """What device_map="auto" does at best: all of the work on one device at a time, and no cost for the hand-over."""
    if dist.get_rank():
        return lambda: None
    return with_update(lambda: accumulate(model, ids.chunk(MICROBATCHES)), torch.optim.AdamW(trainable(model)))


def ddp(model, ids, sharded=False):
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False, bucket_cap_mb=8)
    weights = trainable(model)
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW) if sharded else torch.optim.AdamW(weights)

    def syncing(last):
        return contextlib.nullcontext() if last else wrapped.no_sync()

    return with_update(lambda: accumulate(wrapped, own_parts(ids), syncing), optimizer)


def fsdp(model, ids, resharding=True):
    mesh = whole_job(ids.device.type)
    for module in [*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=resharding)

    def syncing(last):
        model.set_requires_gradient_sync(last or resharding)
        model.set_reshard_after_backward(last or resharding)
        return contextlib.nullcontext()

    return with_update(lambda: accumulate(model, own_parts(ids), syncing), torch.optim.AdamW(trainable(model)))


@functools.cache
def whole_job(kind):
    return dist.init_device_mesh(kind, (2,))


def pipelined(model, ids, **options):
    optimizer = torch.optim.AdamW(trainable(model))
    pipe = quiet_pipeline(model, loss_fn, example=ids, optimizer=optimizer, microbatches=MICROBATCHES, **options)
    step = with_update(lambda: pipe.step(ids), optimizer)
    step.pipe = pipe
    return step


PEERS = {
    "One rank at a time": in_turns,
    "DDP": ddp,
    "DDP, optimizer sharded": functools.partial(ddp, sharded=True),
    "FSDP2": fsdp,
    "FSDP2, not resharding": functools.partial(fsdp, resharding=False),
}
OURS = {"swaprt": pipelined, 'swaprt, replicas="auto"': functools.partial(pipelined, replicas="auto")}
CONTENDERS = {"No traffic, no bubble": ideal, **PEERS, **OURS}


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["arena", "a", "b", "c", "mapped", "d", "e", "used", "f", "g"]]


def allocated(device):
    """On a CPU it is glibc's count, which includes buffers that only C++ knows of."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    (read := ctypes.CDLL(None).mallinfo2).restype = Mallinfo
    return (info := read()).used + info.mapped


def peak_of(step, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    seen, done = [], threading.Event()

    def sample():
        while not done.wait(5e-4):
            seen.append(allocated(device))

    (thread := threading.Thread(target=sample)).start()
    step()
    done.set()
    thread.join()
    return max([*seen, allocated(device)])


def measured(make, build, ids):
    """The contender, and the most that it takes on any rank."""
    gc.collect()
    before = allocated(ids.device)
    step = make(build().to(ids.device), ids)
    step()
    gc.collect()
    peak = torch.tensor(peak_of(step, ids.device) - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return step, int(peak)


def compare(row, seconds):
    device, adapt = swaprt.init().device, adapted if row == "lora" else lambda model: model
    ids = torch.randint(8192, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0)).to(device)
    for make in CONTENDERS.values():  # so that nobody's memory includes what gets imported
        step = make(adapt(llama(width=12, layers=2)).to(device), ids[:, :4])
        step()
        getattr(step, "pipe", contextlib.ExitStack()).close()
    del step
    built = {name: measured(make, lambda: adapt(llama()), ids) for name, make in CONTENDERS.items()}
    steps = {name: step for name, (step, _) in built.items()}
    times = take_turns(steps, ROUNDS[row], warm_up=1)
    best = min(PEERS, key=lambda name: statistics.median(times[name]))
    rows = []
    for name, (step, peak) in built.items():
        plan = step.pipe.plan if name in OURS else None
        chosen = f"{plan.replicas} × {plan.schedule} on {[stage.rank for stage in plan.stages]}" if plan else ""
        rows.append([name, summary(times[name]), f"{peak / 2**20:.0f} MiB", chosen])
    print_table([ROWS[row], "step", "peak", "plan"], rows)
    finalists = {name: steps[name] for name in (best, *OURS)}
    times = take_turns(finalists, 9, 0, lambda times: all(is_narrow(times[best], times[n]) for n in OURS), seconds)
    print_table([f"Against {best}", "speed"], [[name, speed(times[best], times[name])] for name in OURS])
    for name in OURS:
        built[name][0].pipe.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=list(ROWS), action="append")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--here", action="store_true", help="use the network as it is")
    parser.add_argument("--seconds", type=float, default=600, help="for a ratio to settle")
    args = parser.parse_args()
    if args.here:
        launch(2, *sys.argv[1:], **{"CUDA_VISIBLE_DEVICES": ""} if args.device == "cpu" else {})
        return compare(*args.only, args.seconds)
    for row in args.only or ROWS:
        command = [
            sys.executable,
            __file__,
            "--here",
            "--only",
            row,
            "--device",
            args.device,
            f"--seconds={args.seconds}",
        ]
        if row == "slow":
            command = ["unshare", "--map-root-user", "--net", "sh", "-c", f"{THROTTLE} && exec {shlex.join(command)}"]
        subprocess.run(command, env=os.environ | (SOCKETS if row == "slow" else {}), check=True)


if __name__ == "__main__":
    main()
