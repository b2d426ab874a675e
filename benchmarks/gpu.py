"""All that a GPU can show in ten minutes, most important first. It needs no network.

python benchmarks/gpu.py [--toy | --rehearse] [--out build/bench-gpu.json] [--only WORDS]

Each row is a job of its own with a time limit, and goes into the file as soon as it ends. `--toy` runs the same
code at toy sizes, as for the fake GPUs, and `--rehearse` does that on CPUs.
The exit status is 0 only if every row was measured.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from parts import Part, run_parts

ROWS = str(Path(__file__).with_name("gpu_rows.py"))
PLAIN_TRAINER = "1B SFTTrainer, plain"
TOLERANCE = 0.03  # of a loss in bfloat16


def launched(ranks, *args):
    return [sys.executable, "-m", "swaprt_launcher", "launch", "--nproc", str(ranks), "--share-gpus", ROWS, *args]


def parts(gpus, rehearsal=False):
    """With each one's peer: the row that it is compared with."""
    alone, first = [sys.executable, ROWS], os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    on_one = [] if rehearsal else ["env", f"CUDA_VISIBLE_DEVICES={first}"]  # or a trainer would use DataParallel
    yield Part(PLAIN_TRAINER, [*on_one, *alone, "sft", "plain"], 70), None
    yield Part("1B SFTTrainer, swaprt on one rank", launched(1, "sft", "swaprt"), 90), PLAIN_TRAINER
    yield Part("1B SFTTrainer, swaprt on two ranks", launched(2, "sft", "swaprt"), 110), PLAIN_TRAINER
    yield Part("A communicator's memory", launched(2, "link"), 50), None
    for trained in ("lora", "full"):
        free = f"8B {trained}, swaprt with no budget"
        yield Part(free, launched(1, "large", trained, "free"), 90), None
        yield Part(f"8B {trained}, swaprt in 24 GiB", launched(1, "large", trained, "budget"), 150), free
        yield Part(f"8B {trained}, FSDP2 with CPU offload", launched(1, "large", trained, "offload"), 150), free
    yield Part("8B QLoRA, deferred", launched(1, "deferred", "4 bits"), 120), None
    yield (Part("8B lora, from its files", launched(1, "deferred", "files"), 150), "8B lora, swaprt with no budget")
    yield Part("8B lora, one long row in 24 GiB", launched(1, "long"), 150), None
    if gpus > 1:
        ddp = f"1B on {gpus} devices, DDP"
        yield Part(ddp, launched(gpus, "race", "ddp"), 90), None
        yield Part(f"1B on {gpus} devices, swaprt", launched(gpus, "race", "swaprt"), 120), ddp
        yield Part(f"1B on {gpus} devices, FSDP2", launched(gpus, "race", "fsdp"), 90), ddp
        yield Part(f'1B on {gpus} devices, device_map="auto"', [*alone, "race", "device_map"], 90), ddp


def compare(row, peer):
    if "step_seconds" in row and "step_seconds" in peer:
        row |= {"against": peer["name"], "time_ratio": round(row["step_seconds"] / peer["step_seconds"], 3)}
    if "losses" in row and "losses" in peer:
        row["loss_error"] = max(abs(own / other - 1) for own, other in zip(row["losses"], peer["losses"], strict=True))
        if not row["loss_error"] < TOLERANCE and row["status"] == "ok":
            row["status"] = "other losses"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", default="build/bench-gpu.json")
    parser.add_argument("--only", default="", help="the rows with these words in their names")
    parser.add_argument("--seconds", type=float, help="for all rows: 570, and 390 more with several GPUs")
    args = parser.parse_args()
    if args.rehearse:
        gpus, environment = 2, {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "SWAPRT_REHEARSAL": "1"}
    else:
        import torch

        gpus, environment = torch.cuda.device_count(), {"SWAPRT_REHEARSAL": "1"} if args.toy else {}
    if not gpus:
        sys.exit("torch sees no GPU. Add --rehearse to run at toy sizes on CPUs.")
    chosen = {part.name: (part, peer) for part, peer in parts(gpus, args.rehearse) if args.only in part.name}
    if not chosen:
        sys.exit(
            f"No row has {args.only!r} in its name. They are: {json.dumps([part.name for part, _ in parts(gpus)])}"
        )
    rows = run_parts(
        [part for part, _ in chosen.values()],
        args.out,
        args.seconds or 570 + 390 * (gpus > 1),
        environment | {"HF_HUB_OFFLINE": "1"},
        lambda row, earlier: compare(row, earlier.get(chosen[row["name"]][1], {})),
    )
    measured = sum(row["status"] == "ok" for row in rows)
    print(f"{measured} of {len(rows)} rows were measured, and are in {args.out}.")
    sys.exit(measured < len(rows))


if __name__ == "__main__":
    main()
