"""The last jobs of `swaprt doctor`, which lead the installed libraries past every patch: one under each command.

A name that is there but no longer called would pass the check of its signature, and a feature would be off.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import swaprt
from swaprt.errors import SwaprtError
from swaprt.support import patches, versions
from swaprt.support.environment import RUN_VARIABLE
from swaprt_launcher.checkup import announce

WIDTH = 16
_PUBLIC = ("torch.distributed collectives",)  # one of its parts will do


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


def _gpt(folder: Path) -> Any:
    import transformers

    if not (folder / "model").exists():
        sizes: dict[str, Any] = {"vocab_size": WIDTH, "n_embd": WIDTH, "n_head": 1, "n_layer": 2, "n_positions": WIDTH}
        config = transformers.GPT2Config(**sizes, use_cache=False)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", device_map=_device())


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _witness_overrides(owners: Sequence[type], names: Iterable[str]) -> None:
    for name in names:
        owner = next(cls for cls in owners if name in vars(cls))
        patches.method("Trainer's methods", owner, lambda own, *args, **kwargs: own(*args, **kwargs), name)


def _train(cls: type, folder: Path, steps: int) -> Any:
    import transformers

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self) -> Any:
            return iter([dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 2)

    each: dict[str, Any] = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    arguments = transformers.TrainingArguments(
        str(folder / "run"), max_steps=steps, disable_tqdm=True, report_to=[], **each
    )
    with swaprt.deferred():
        model = _gpt(folder)
    (trainer := cls(model, arguments, train_dataset=Stream(), eval_dataset=Stream())).train(steps > 1)
    return trainer


def with_a_pipelined_trainer(folder: Path) -> None:
    import transformers

    from swaprt.integrations import transformers as ours
    from swaprt.integrations import updates

    if swaprt.init().is_main:
        _gpt(folder)
    torch.distributed.barrier()
    _witness_overrides([ours._Pipelined, ours._Beneath, updates.WholeUpdates, updates.Counting], ours.OVERRIDDEN)
    for steps in (1, 2):
        _train(ours.pipelined(transformers.Trainer), folder, steps).pipeline.close()
    with swaprt.deferred():
        torch.zeros(1, device=_device()).data = nn.Parameter(_gpt(folder).transformer.ln_f.bias).data


def with_a_loop(folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).to(_device())
    weights, scaler = list(model.parameters()), torch.amp.GradScaler(_device().type)
    optimizer = torch.optim.AdamW(weights)
    scaler.scale(model(torch.ones(1, WIDTH, device=_device())).sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grads_with_norm_(weights, 1.0, nn.utils.clip_grad_norm_(weights, 1.0))
    nn.utils.clip_grad_value_(weights, 1.0)
    optimizer.step()
    for own in (model, optimizer):
        own.zero_grad()
        own.load_state_dict(own.state_dict())
    torch.save([nn.Parameter(weights[0]), weights[-1].data, weights[-1].grad], folder / "weights.pt")
    torch.load(folder / "weights.pt", weights_only=True)
    safetensors.torch.save_file(model.state_dict(), folder / "x")
    safetensors.torch.load_file(folder / "x")


def with_a_trainer(folder: Path) -> None:
    import accelerate
    import transformers

    from swaprt.integrations import updates

    _witness_overrides([updates.WholeUpdates, updates.Counting], updates.OVERRIDDEN)
    _train(transformers.Trainer, folder, 1)
    accelerator, model = accelerate.Accelerator(), _gpt(folder)
    accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.load_state(accelerator.save_state(str(folder / "state")))


def with_diffusers(folder: Path) -> None:
    import diffusers

    model: Any = diffusers.VQModel(block_out_channels=(WIDTH,), norm_num_groups=1)
    model.save_pretrained(folder := folder / f"coder-{os.getpid()}")
    with swaprt.deferred():
        type(model).from_pretrained(folder, device_map={"": _device()})


def with_lightning(folder: Path) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, *_: object) -> None:
            pass

        def configure_optimizers(self) -> None:
            pass

    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(default_root_dir=folder, max_steps=0, **quiet).fit(Module(), [0])


def _import_lightning(_: Path) -> None:
    importlib.import_module("lightning")


_UNDER_LAUNCH = {
    "lightning": _import_lightning,
    "diffusers": with_diffusers,
    "transformers accelerate": with_a_pipelined_trainer,
    "torch": with_torch,
}
_UNDER_RUN = {"lightning": with_lightning, "transformers accelerate": with_a_trainer, "torch": with_a_loop}


def check_patches(folder: Path, runs_once: bool) -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        for libraries, check in (_UNDER_RUN if runs_once else _UNDER_LAUNCH).items():
            if all(map(importlib.util.find_spec, libraries.split())):
                check(folder)
    own = [(name, "" if name in _PUBLIC else part, seen) for (name, part), seen in (patches.reached or {}).items()]
    if runs_once:
        everywhere = [[entry for entry in own if entry[0] in patches.UNDER_RUN]]
    else:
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
    if RUN_VARIABLE in os.environ:
        announce({"swaprt run": lambda: check_patches(Path(sys.argv[1]), True)}, functools.partial(print, flush=True))
    else:
        announce({"patches": lambda: check_patches(Path(sys.argv[1]), False)}, swaprt.init().print)
