"""Under `swaprt run`, no card holds a large model whole, and no host one that comes from files. Budgets hold."""

import subprocess
import sys

import pytest
import torch
from jobs import environment
from ranks import GPU, SWAPRT
from safetensors.torch import save_file

LAYERS, WIDTH = 40, 2048
BYTES = 4 * LAYERS * WIDTH**2
SCRIPT = f"""
import sys, threading, time, safetensors.torch, torch
device, peak = "cuda" if torch.cuda.is_available() else "cpu", [0]
def used():
    return 1024 * int(next(line for line in open("/proc/self/status") if "RssAnon" in line).split()[1])
def watch():
    while True:
        peak[0] = max(peak[0], used())
        time.sleep(0.002)
def make(width):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range({LAYERS})))
make(8).to(device)(torch.ones(1, 8, device=device)).sum().backward()
before = used()
threading.Thread(target=watch, daemon=True).start()
with torch.device("meta" if sys.argv[1] == "files" else "cpu"):
    model = make({WIDTH})
if sys.argv[1] == "files":
    model.load_state_dict(safetensors.torch.load_file("model.safetensors", device), assign=True)
model.to(device).requires_grad_(False)[-1].requires_grad_(True)
optimizer = torch.optim.SGD(model[-1].parameters(), 0.1)
model(torch.ones(1, {WIDTH}, device=device)).sum().backward(), optimizer.step()
assert all(weight.norm() > 0 for weight in model.parameters())
print(peak[0] - before if device == "cpu" else torch.cuda.max_memory_allocated())
"""


def peak_of_the_scripts_process(folder, source, variables):
    (folder / "script.py").write_text(SCRIPT)
    save_file({f"{n}.weight": torch.randn(WIDTH, WIDTH) / 50 for n in range(LAYERS)}, folder / "model.safetensors")
    command = [*SWAPRT, "run", "--nproc", "4", "--share-gpus", "--memory-budget", "210MiB", "script.py", source]
    done = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and done.stderr.count("Plan:") == 2, done.stderr[-5000:]
    return int(done.stdout)


@pytest.mark.slow
def test_the_host_never_holds_a_model_that_comes_from_files(tmp_path):
    assert peak_of_the_scripts_process(tmp_path, "files", environment(tmp_path)) < 0.75 * BYTES


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("source", ["files", "host"])
def test_the_scripts_card_never_holds_it_whole(tmp_path, source):
    variables = environment(tmp_path) | {"CUDA_VISIBLE_DEVICES": GPU.get("CUDA_VISIBLE_DEVICES", "0,1")}
    assert peak_of_the_scripts_process(tmp_path, source, variables) < 0.4 * BYTES


ACTIVATIONS = """
import gc, torch
torch.manual_seed(0)
blocks = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(48)]
model, device = torch.nn.Sequential(*blocks), "cuda" if torch.cuda.is_available() else "cpu"
optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)
def used():
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return 1024 * int(next(line for line in open("/proc/self/status") if "RssAnon" in line).split()[1])
for _ in range(2):
    before, loss = used(), model(torch.randn(16384, 64).to(device)).square().mean()
    growth = used() - before
    loss.backward(), optimizer.step(), optimizer.zero_grad()
print(loss.item(), growth)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--nproc 1", "--nproc 2 --replicas 2"])
@pytest.mark.parametrize("cards", ["", pytest.param("0,1", marks=pytest.mark.gpu)])
def test_a_rank_that_has_the_whole_model_keeps_to_its_budget(tmp_path, flags, cards):
    variables = environment(tmp_path) | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    variables["CUDA_VISIBLE_DEVICES"] = cards and GPU.get("CUDA_VISIBLE_DEVICES", cards)
    (script := tmp_path / "script.py").write_text(ACTIVATIONS)

    def run(*start):
        done = subprocess.run([*start, script], env=variables, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr[-5000:]
        return map(float, done.stdout.split())

    expected, unlimited = run(sys.executable)
    loss, growth = run(*SWAPRT, "run", *flags.split(), "--share-gpus", "--memory-budget", "80MiB")
    assert loss == pytest.approx(expected, rel=1e-5) and growth < 80 << 20 < unlimited / 2
