"""`swaprt plan` and `swaprt run` on scripts that know nothing of them, and on libraries that have changed."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from jobs import environment, swaprt
from ranks import ROOT, SWAPRT
from safetensors.torch import load_file
from zoo import GROUPED, hub

from swaprt.comm.failures import is_out_of_memory
from swaprt.errors import VersionError
from swaprt.support import patches, versions
from swaprt.support.tracebacks import is_users

slow = pytest.mark.slow
AT_RISK = "out/kept notes.txt old.txt log.txt config.txt copy.txt array.npy result.pt shell.txt shell2.txt"
DESTRUCTIVE = """
import logging, os, pathlib, shutil, sqlite3, subprocess, numpy, safetensors.torch, tokenizers, torch, transformers
shutil.rmtree("out"), os.makedirs("out/deep"), os.remove("notes.txt"), os.rename("old.txt", "older.txt")
logging.basicConfig(filename="log.txt"), logging.error("started")
pathlib.Path("config.txt").write_text("new")
assert pathlib.Path("config.txt").read_text() == "new" and open("older.txt").read() == "a week of training"
shutil.copy("config.txt", "copy.txt"), numpy.save("array.npy", numpy.ones(1)), os.truncate("copy.txt", 0)
with sqlite3.connect("runs.db") as runs:
    runs.execute("create table runs (name)")
os.system("rm shell.txt; echo > shell2.txt"), subprocess.run(["touch", "-c", "none"])
model, ids = transformers.AutoModelForCausalLM.from_pretrained("base"), torch.arange(12)[None]
for name in ("result.pt", "new.pt"):
    torch.save(model.state_dict(), name)
numpy.save("cache.npy", model.lm_head.weight.detach().numpy()), model.save_pretrained("resized/deep")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
os.remove("latest"), os.symlink("base", "latest"), os.remove("lock"), open("lock", "x").close()
shutil.move("results", "results-old"), open("results-old/table", "w").close()
model.save_pretrained("base"), model.save_pretrained("out/deep")
print("before the loop")
optimizer = torch.optim.AdamW(model.parameters())
model(ids, labels=ids).loss.backward(), optimizer.step()
print("trained")
"""


def base(folder):
    hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED | {"use_cache": False})).save_pretrained(folder / "base")


def test_a_plan_changes_no_file_and_trains_nothing(tmp_path):
    (work := tmp_path / "work").mkdir()
    base(work)
    (work / "out").mkdir()
    (work / "runs.db").touch()
    (work / "results").mkdir()
    for name in f"{AT_RISK} tokenizer.json latest lock results/table".split():
        (work / name).write_text("a week of training")
    (work / "train.py").write_text(DESTRUCTIVE)
    before = {path: path.read_bytes() for path in work.rglob("*") if path.is_file()}
    done = swaprt(tmp_path, "plan", "--nproc", 2, "train.py", cwd=work)
    assert done.stdout.startswith("before the loop\nPlan:") and "trained" not in done.stdout, done.stderr
    assert {path: path.read_bytes() for path in before} == before
    assert {path for path in work.rglob("*") if not path.is_dir()} == before.keys()
    assert not (work / "resized").exists() and not (work / "results-old").is_symlink()


SAVING = """
import accelerate, safetensors.torch, torch, transformers
model, ids = transformers.AutoModelForCausalLM.from_pretrained("base"), torch.arange(12)[None]
safetensors.torch.save_model(transformers.AutoModelForCausalLM.from_pretrained("base"), "copy.safetensors")
model, optimizer = (accelerator := accelerate.Accelerator()).prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(3):
    accelerator.backward(model(ids, labels=ids).loss)
    with open("norms.pt", "ab") as file:
        norms = [model.lm_head.weight.grad.norm(), model.model.embed_tokens.weight.grad.norm()]
        torch.save(norms, file, _use_new_zipfile_serialization=False)
    optimizer.step(), optimizer.zero_grad()
"""


@slow
def test_a_script_appends_single_gradients_to_a_file(tmp_path):
    base(tmp_path)
    (tmp_path / "train.py").write_text(SAVING)
    found = []
    for start in ([sys.executable], [*SWAPRT, "run", "--nproc", "2", "--replicas", "1"]):
        subprocess.run([*start, "train.py"], cwd=tmp_path, env=environment(tmp_path), check=True, timeout=200)
        with (tmp_path / "norms.pt").open("rb") as file:
            found.append([[torch.load(file) for _ in range(3)], load_file(tmp_path / "copy.safetensors")])
        (tmp_path / "norms.pt").unlink()
    torch.testing.assert_close(*found)


ON_A_GPU = """
import torch, transformers
assert torch.cuda.is_available() and torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability()[0] >= 8
torch.cuda.set_device(0)
with torch.device("cuda"):
    ids = torch.arange(64).view(4, 16).to("cuda:0").cuda()
loading = {{"device_map": {{"": 0}}, "attn_implementation": "flash_attention_2"}}
model = transformers.AutoModelForCausalLM.from_pretrained("base", **loading).to("cuda")
args = transformers.TrainingArguments("out", {half}=True, gradient_accumulation_steps=2, per_device_train_batch_size=2)
transformers.Trainer(model, args, train_dataset=[{{"input_ids": row, "labels": row}} for row in ids]).train()
"""


@pytest.mark.parametrize("half", ["bf16", pytest.param("fp16", marks=slow)])
def test_a_plan_takes_the_branches_of_a_gpu_and_says_whether_it_fits(tmp_path, half):
    base(tmp_path)
    (tmp_path / "train.py").write_text(ON_A_GPU.format(half=half))
    done = swaprt(tmp_path, "plan", "--nproc", 2, "train.py", cwd=tmp_path)
    line = done.stdout.partition("\n")[0]
    assert line.startswith("Plan:") and "It fits, at" in line and line.endswith("tokens a second."), done.stderr
    if half == "fp16":
        done = swaprt(tmp_path, "plan", "--nproc", 2, "--memory", "50KiB", "train.py", cwd=tmp_path)
        assert done.returncode and done.stdout == "Plan: It does not fit.\n" and "budget" in done.stderr


RESUMING = """
import accelerate, torch, transformers
rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).view(8, 12) % 90]
for optim in ("adafactor", "adamw_bnb_8bit"):
    for steps in (1, 2):
        sizes = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "max_steps": steps}
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        args = transformers.TrainingArguments(optim, optim=optim, **sizes)
        trainer = transformers.Trainer(model, args, train_dataset=rows)
        trainer.train(resume_from_checkpoint=steps > 1)
        assert torch.load(f"{optim}/checkpoint-{steps}/optimizer.pt")["state"]
accelerator, model = accelerate.Accelerator(), transformers.AutoModelForCausalLM.from_pretrained("base")
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(3):
    accelerator.backward(model(**transformers.default_data_collator(rows)).loss), optimizer.step()
    accelerator.load_state(accelerator.save_state("state"))
assert torch.load("state/optimizer.bin")["state"][0]["step"] == 3
"""


@slow
def test_replicas_save_any_optimizer_and_a_script_saves_over_what_it_loaded(tmp_path):
    base(tmp_path)
    (tmp_path / "train.py").write_text(RESUMING)
    done = swaprt(tmp_path, "run", "--nproc", 2, "--replicas", 2, "train.py", cwd=tmp_path)
    assert done.returncode == 0 and done.stderr.count("2 replicas") >= 5, done.stderr[-5000:]


# Libraries


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_a_library_that_is_too_old_is_refused_with_the_range_that_works(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, types.SimpleNamespace(__version__="0.9.1"))
    with pytest.raises(VersionError, match=rf"{library} 0.9.1 cannot be used.*works with {library} \d\.\d+ to \d"):
        versions.require(library)


def test_a_patch_that_finds_nothing_or_other_parameters_is_an_error(monkeypatch):
    import swaprt as library
    from swaprt.integrations.transformers import pipelined

    with monkeypatch.context() as patch:
        patch.delattr("transformers.modeling_utils.caching_allocator_warmup")
        with pytest.raises(VersionError, match="modeling_utils has no caching_allocator_warmup"), library.deferred():
            pass
    with monkeypatch.context() as patch:
        patch.setattr(hub().PreTrainedModel, "_load_pretrained_model", classmethod(lambda cls, model, state_dict: None))
        with pytest.raises(VersionError, match=r"takes \(cls, model, state_dict\)"), library.deferred():
            pass
    assert "from_pretrained's helpers" not in patches.in_force()
    monkeypatch.delattr(hub().Trainer, "_move_model_to_device")
    with pytest.raises(VersionError, match="Trainer has no _move_model_to_device"):
        pipelined(hub().Trainer)


def test_the_oldest_releases_that_are_tested_are_those_that_are_accepted():
    pins = dict(line.split("==") for line in (ROOT / "tests/oldest.txt").read_text().splitlines() if "==" in line)
    accepted = {name: first for name, (first, _) in versions.RANGES.items() if name != "pytorch_lightning"}
    assert {name: pins[name].rpartition(".")[0] for name in accepted} == accepted


IDLE = """
from swaprt.support.imports import when_imported
def bypass(module):
    own = module.PreTrainedModel._load_pretrained_model
    copy = type(own)(own.__code__, dict(vars(module)), None, own.__defaults__)  # it sees no later change of the module
    module.PreTrainedModel._load_pretrained_model = staticmethod(copy)
when_imported("transformers.modeling_utils", bypass)
"""


@slow
def test_doctor_names_a_patch_that_is_no_longer_called(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IDLE)
    env = environment(tmp_path) | {"SWAPRT_WITNESS_PATCHES": "1", "HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = f"{tmp_path}:{env['PYTHONPATH']}"
    command = [*SWAPRT, "launch", "--nproc", "2", "-m", "swaprt_launcher.patch_checks", tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert "no effect: from_pretrained's helpers (caching_allocator_warmup). swaprt" in done.stdout, (
        done.stdout + done.stderr
    )


def test_a_library_is_known_wherever_pip_has_put_it(tmp_path):
    (tmp_path / "theirs-1.0.dist-info").mkdir()
    (tmp_path / "theirs-1.0.dist-info" / "RECORD").write_text("theirs/__init__.py,,\nsingle.py,,\n")
    files = "theirs/deep/hooks.py", "single.py", "train.py", "mine/theirs.py"
    assert [is_users(str(Path(tmp_path, name))) for name in files] == [False, False, True, True]


def test_running_out_of_memory_is_known_by_all_its_names():
    texts = [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ]
    assert all(is_out_of_memory(RuntimeError(text)) for text in texts) and is_out_of_memory(torch.OutOfMemoryError())
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
