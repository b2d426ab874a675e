"""The second job of `swaprt doctor`: a script for one process, which leads the installed libraries past every patch.

A name that is there but no longer called would pass the check of its signature, and a feature would be off.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import swaprt
from swaprt.errors import SwaprtError
from swaprt.support import patches, versions
from swaprt_launcher.checkup import announce

WIDTH = 16
_PUBLIC = "functions that change files", "torch.distributed collectives", "uploads to the hub"  # one of each will do


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return 2 * x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return 2 * gradient


class Awkward(nn.Linear):
    calls = 0
    kernel: Any = None

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        self.to(self.weight.data.dtype)
        if Awkward.kernel is not None:
            Awkward.kernel[(1,)]  # which prepares a launch
        return checkpoint(super().forward, Double.apply(x), use_reentrant=False)


def _nothing() -> None:
    pass


def with_torch(folder: Path) -> None:
    if importlib.util.find_spec("triton"):
        Awkward.kernel = importlib.import_module("triton").jit(_nothing)
    model, x = nn.Sequential(*(Awkward(WIDTH, WIDTH) for _ in range(4))).bfloat16(), torch.ones(2, WIDTH).bfloat16()
    weights, device = list(model.parameters()), swaprt.init().device
    optimizer, scaler = torch.optim.AdamW(weights), torch.amp.GradScaler(device.type)
    with swaprt.Pipeline(model, example=x, optimizer=optimizer, scaler=scaler, master_weights=True):
        scaler.scale(model(x.to(device)).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        nn.utils.clip_grads_with_norm_(weights, 1.0, nn.utils.get_total_norm([p.grad for p in weights]))  # type: ignore[misc]
        nn.utils.clip_grad_value_(weights, 1.0)
        if "lightning" in sys.modules:
            sys.modules["lightning"].pytorch.utilities.grad_norm(model, 2)
        optimizer.step()
        for own in (model, optimizer):
            own.zero_grad()
            own.load_state_dict(own.state_dict())
        torch.save(model.to(device).state_dict(), folder / "weights.pt")
        safetensors.torch.save_file({"x": x}, folder / "x")
        safetensors.torch.save({"x": x})
        safetensors.torch.save_model(nn.Linear(1, 1), str(folder / "x"))
        torch.func.vmap(torch.sin)(x)
        nn.utils.parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Identity())
        torch.distributed.all_reduce(torch.zeros(1))


def with_transformers(folder: Path) -> None:
    import accelerate
    import huggingface_hub
    import transformers

    from swaprt.integrations import transformers as ours

    for name in ours.OVERRIDDEN:
        owner = ours._Pipelined if name in vars(ours._Pipelined) else ours._Beneath
        patches.method("Trainer's methods", owner, lambda own, *args, **kwargs: own(*args, **kwargs), name)
    sizes: dict[str, Any] = {"vocab_size": WIDTH, "n_embd": WIDTH, "n_head": 1, "n_layer": 2, "n_positions": WIDTH}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).save_pretrained(folder / "model")

    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", device_map=swaprt.init().device)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self) -> Any:
            return iter([dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 2)

    for steps in (1, 2):
        each: dict[str, Any] = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        arguments = transformers.TrainingArguments(
            str(folder / "run"), max_steps=steps, disable_tqdm=True, report_to=[], **each
        )
        trainer = transformers.Trainer(load(), arguments, train_dataset=Stream(), eval_dataset=Stream())
        trainer.train(resume_from_checkpoint=steps > 1)
        trainer.pipeline.close()  # type: ignore[attr-defined]
    accelerator, model = accelerate.Accelerator(), load()
    torch.zeros(1, device=model.device).data = nn.Parameter(load().transformer.ln_f.bias).data
    accelerator.init_trackers("doctor")
    accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.load_state(accelerator.save_state(str(folder / "state")))
    if not swaprt.init().is_main:  # where it must do nothing
        huggingface_hub.upload_file(path_or_fileobj=b"", path_in_repo="", repo_id="")


def with_diffusers(folder: Path) -> None:
    import diffusers

    model: Any = diffusers.VQModel(block_out_channels=(WIDTH,), norm_num_groups=1)
    model.save_pretrained(folder / "coder")
    type(model).from_pretrained(folder / "coder", device_map={"": swaprt.init().device})


def with_lightning(folder: Path) -> None:
    import lightning

    lightning.Trainer(default_root_dir=folder, logger=False)


def check_patches(folder: Path) -> str:
    checks = {"lightning": with_lightning, "diffusers": with_diffusers, "transformers accelerate": with_transformers}
    with contextlib.redirect_stdout(io.StringIO()):
        for libraries, check in (checks | {"torch": with_torch}).items():
            if all(map(importlib.util.find_spec, libraries.split())):
                check(folder)
    own = [(name, "" if name in _PUBLIC else part, seen) for (name, part), seen in (patches.reached or {}).items()]
    everywhere = swaprt.init()._world.exchange("listing the patches", list[tuple[str, str, bool]], own)
    made = {(name, part) for entries in everywhere for name, part, _ in entries}
    idle = made - {(name, part) for entries in everywhere for name, part, seen in entries if seen}
    used = [name for name in versions.RANGES if name in sys.modules]
    if idle:
        names = ", ".join(f"{name} ({part})" if part else name for name, part in sorted(idle))
        tested = ", ".join(f"{name} {' to '.join(versions.RANGES[name])}" for name in used)
        raise SwaprtError(f"these are no longer called, so they have no effect: {names}. swaprt works with {tested}")
    return f"all {len(made)} take effect in {', '.join(f'{name} {sys.modules[name].__version__}' for name in used)}"


if __name__ == "__main__":
    announce({"patches": lambda: check_patches(Path(sys.argv[1]))})
