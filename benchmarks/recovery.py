"""How soon training goes on after a worker is killed, and what the mirrors add to a step.

python benchmarks/recovery.py
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
from alternatives import adapted, loss_fn, trainable
from common import WORKLOADS, launch, llama, print_table, quiet_pipeline, ratio, summary, take_turns, with_update

import swaprt
from swaprt.comm import transactions


def mortal(how, folder):
    """Rank 1 dies in its fourth step. Each rank says when it next runs a layer."""
    job, workload, restarted = swaprt.init(), WORKLOADS["distilgpt2"], os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    model, batch, step = workload.model(), workload.data(), -1
    optimizer, options = torch.optim.AdamW(model.parameters()), {"redundancy": int(how == "redundancy")}
    pipe = quiet_pipeline(model, workload.loss, example=batch, optimizer=optimizer, microbatches=4, **options)
    pipe.load(folder, missing_ok=True)

    def on_layer(*_):
        if (restarted and step >= 0) or job.world_size < 3:
            print(f"going on at {time.time()}", flush=True)
        elif step == 3 and job.rank == 1:
            print(f"dying at {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    for name in pipe.layers:
        swaprt.hooks.on_phases(model.get_submodule(name), forward_begin=on_layer)
    for step in range(1 if restarted else 4):
        with_update(lambda: pipe.step(batch), optimizer)()
        if how == "restart" and step == 2:
            pipe.save(folder)
    print(f"step done at {time.time()}", flush=True)


def after_a_kill(how):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--nproc", "3", "--max-restarts", "1", __file__, how, folder
        env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "swaprt_launcher", "launch", *flags]
        output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    death, *later = (float(re.search(rf"{what} at (\S+)", output)[1]) for what in ("dying", "going on", "step done"))
    return f"| {how} | {' | '.join(f'{moment - death:.1f} s' for moment in later)} |"


def overhead(name, build, rows, rounds):
    ids = torch.randint(8192, (rows, 128))

    def contender(redundancy):
        optimizer = torch.optim.AdamW(trainable(model := build()))
        options = {"microbatches": 8, "redundancy": redundancy, "placement": {"": 0, "*layers.[5-7]": 1, "*lm_head": 1}}
        options["placement"]["*model.norm"] = 1
        pipe = stack.enter_context(quiet_pipeline(model, loss_fn, example=ids, optimizer=optimizer, **options))
        return with_update(lambda: pipe.step(ids), optimizer)

    def without():
        """As in a job that has never asked for redundancy."""
        with (
            mock.patch.object(transactions.current, "guardian", None),
            mock.patch.object(transactions, "current", None),
            mock.patch.object(swaprt.init()._world.transport.groups, "blocking", lambda call: call()),
        ):
            plain()

    with contextlib.ExitStack() as stack:
        plain = contender(0)
        times = take_turns({"with": contender(1), "without": without}, rounds, warm_up=3)
    added = ratio(times["with"], times["without"]) - 1
    return [name, summary(times["without"]), summary(times["with"]), f"{added:+.1%}"]


if __name__ == "__main__":
    if len(sys.argv) == 3:
        mortal(*sys.argv[1:])
        sys.exit()
    if "RANK" not in os.environ:
        print("| distilgpt2 on 3 ranks | from the kill to the next layer's call | to the end of that step |")
        print("| --- | --- | --- |", after_a_kill("redundancy"), after_a_kill("restart"), "", sep="\n", flush=True)
    launch(2, CUDA_VISIBLE_DEVICES="")
    table = [overhead("LoRA", lambda: adapted(llama()), 8, 25), overhead("Full, 2,048 tokens", llama, 16, 11)]
    print_table(["", "step", "with redundancy", "more"], table)
