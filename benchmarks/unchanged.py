"""Unchanged scripts under `swaprt run` on two ranks and under plain python, taking turns.

python benchmarks/unchanged.py [Trainer] [SFTTrainer] [loop] [transformer] [unet] [heavy]

With `heavy`, the denoisers have a VAE of the same depth and twice the width in front.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import speed, summary

ROUNDS, WARM_UP = 10, 2
SCRIPTS = {
    **dict.fromkeys(["Trainer", "SFTTrainer", "loop"], Path(__file__).with_name("language_script.py")),
    **dict.fromkeys(["transformer", "unet"], Path(__file__).with_name("diffusion_script.py")),
}


class Contender:
    """Its script waits for a word before each update, and answers after it."""

    def __init__(self, command, address, kind, vae):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address)
            server.listen()
            server.settimeout(300)
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, *command, SCRIPTS[kind], address, kind, vae]
            self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            self.link = server.accept()[0].makefile("rw")

    def update(self):
        start = time.perf_counter()
        print("go", file=self.link, flush=True)
        self.loss = float(self.link.readline())
        return time.perf_counter() - start

    def close(self):
        self.link.close()
        self.process.wait(60)


def race(kind, vae):
    with tempfile.TemporaryDirectory() as folder:
        split = Contender(["-m", "swaprt_launcher", "run", "--nproc", "2"], f"{folder}/split", kind, vae)
        whole = Contender([], f"{folder}/whole", kind, vae)
        ours, theirs = zip(*[(split.update(), whole.update()) for _ in range(WARM_UP + ROUNDS)][WARM_UP:], strict=True)
        assert abs(split.loss - whole.loss) < 1e-3 * whole.loss, (split.loss, whole.loss)
        split.close()
        whole.close()
    return f"| {kind} | {summary(ours)} | {summary(theirs)} | {speed(theirs, ours)} |"


if __name__ == "__main__":
    print("| Script | Two ranks | One process | Speed |")
    for kind in [kind for kind in SCRIPTS if kind in sys.argv] or SCRIPTS:
        print(race(kind, "heavy" if "heavy" in sys.argv else "light"), flush=True)
