"""A diffusion LoRA script for accelerate, under `swaprt run` on two ranks and under plain python, taking turns.

python benchmarks/diffusion.py [transformer] [unet] [heavy]

With `heavy`, a VAE of the same depth and twice the width stands in front.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import speed, summary

SCRIPT, ROUNDS, WARM_UP = Path(__file__).with_name("diffusion_script.py"), 10, 2


class Contender:
    """Its processes wait for a word before each update, and answer after it."""

    def __init__(self, command, processes, folder, *args):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address := f"{folder}/{processes}")
            server.listen()
            server.settimeout(300)
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            self.process = subprocess.Popen([sys.executable, *command, SCRIPT, address, *args], env=environment)
            self.links = [server.accept()[0].makefile("rw") for _ in range(processes)]

    def update(self):
        start = time.perf_counter()
        for link in self.links:
            print("go", file=link, flush=True)
        answers = [link.readline() for link in self.links]
        self.loss, self.frozen = map(float, answers[0].split())
        return time.perf_counter() - start

    def close(self):
        for link in self.links:
            link.close()
        self.process.wait(60)


def race(kind, vae):
    with tempfile.TemporaryDirectory() as folder:
        split = Contender(["-m", "swaprt_launcher", "run", "--nproc", "2"], 2, folder, kind, vae)
        whole = Contender([], 1, folder, kind, vae)
        ours, theirs = zip(*[(split.update(), whole.update()) for _ in range(WARM_UP + ROUNDS)][WARM_UP:], strict=True)
        assert abs(split.loss - whole.loss) < 1e-4 * whole.loss, (split.loss, whole.loss)
        split.close()
        whole.close()
    return f"| {kind} | {whole.frozen:.0%} | {summary(ours)} | {summary(theirs)} | {speed(theirs, ours)} |"


if __name__ == "__main__":
    kinds = [kind for kind in ("transformer", "unet") if kind in sys.argv] or ["transformer", "unet"]
    rows = [race(kind, "heavy" if "heavy" in sys.argv else "light") for kind in kinds]
    print(
        "| Denoiser | Frozen models' share of one process's time | Two ranks | One process | Speed |", *rows, sep="\n"
    )
