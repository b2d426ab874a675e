"""`swaprt run`: has each rank take itself for the only process, and splits the models of a script that is unchanged.

Every rank runs all of the script, also what it keeps for the main process, since that may save the model or sample
from it. `compat.files` sees to it that files are written once.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import nn

from swaprt import build
from swaprt.compat.files import Files
from swaprt.compat.splits import shares_in
from swaprt.devices import gpus
from swaprt.errors import UsageError
from swaprt.formats import deferring
from swaprt.integrations import first_use, script
from swaprt.integrations.hosting import Host, check_options
from swaprt.integrations.script import Script
from swaprt.job import init
from swaprt.support import patches, versions
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Args, Function, Kwargs

_OF_A_JOB = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "TORCHELASTIC_"
_FOR_ANY_MODEL = "swap_dir", "rebalance"


@contextlib.contextmanager
def unchanged(options: Mapping[str, Any]) -> Iterator[None]:
    """Around the script. `options` are `Pipeline`'s."""
    check_options(options)
    job = init()
    script.current, deferring.on_load = Script(options), _watch
    for name in [name for name in os.environ if name.startswith(_OF_A_JOB)]:
        del os.environ[name]
    atexit.register(patches.method("torch.distributed.is_initialized", torch.distributed, lambda _: False))
    if job._world.size > 1:
        Files(job._world).install()
    if not job.is_main:
        os.environ["WANDB_MODE"] = "disabled"
        when_imported("huggingface_hub.hf_api", _upload_nothing)
    for library in versions.RANGES:
        when_imported(library, lambda module: versions.require(module.__name__))
    when_imported("accelerate.accelerator", _in_accelerate)
    when_imported("transformers.trainer", _in_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", functools.partial(_in_lightning, package))
    with deferring.deferred(), gpus.explaining_numbers():
        yield


def _script() -> Script:
    assert script.current is not None
    return script.current


# Models beside the trained one


def _watch(model: nn.Module) -> None:
    _script().loaded.add(model)
    if build.preview is None:
        first_use.wait_for(model, _split_if_large, generating=False)


def _split_if_large(model: nn.Module, work: first_use.Work, inputs: tuple[Args, Kwargs]) -> bool:
    """Before anything trains, only a frozen model is sure not to be the one that will."""
    known, frozen = _script(), not any(parameter.requires_grad for parameter in model.parameters())
    if not known.is_large(model) or shares_in(model):
        first_use.forget(model, within=False)
        return False
    if not (frozen or (known.trained and not torch.is_grad_enabled())) or known.trains_a_part_of(model):
        return False
    host = Host({name: known.options[name] for name in _FOR_ANY_MODEL if name in known.options}, "", lambda: None)
    host.on_whole = functools.partial(_watch, model)
    host.split(model, first_use.Probe(work), inputs)
    return True


# The libraries


def _in_accelerate(module: Any) -> None:
    importlib.import_module("swaprt.integrations.preparing").install(module.Accelerator, _script())


def _in_transformers(module: Any) -> None:
    @functools.cache
    def subclass(cls: type) -> type:
        pipelined = importlib.import_module("swaprt.integrations.transformers").pipelined
        return cls if hasattr(cls, "_pipeline_options") else pipelined(cls, **_script().options)

    new: object = staticmethod(lambda cls, *_, **__: object.__new__(subclass(cls)))
    _for_good.enter_context(patches.attribute("Trainer.__new__", module.Trainer, "__new__", new))


_for_good = contextlib.ExitStack()


def _in_lightning(package: str, module: Any) -> None:
    def with_a_pipeline(original: Function, trainer: Any, *args: object, **settings: Any) -> None:
        given = settings.get("strategy", "auto")
        if hasattr(type(given), "pipeline"):
            return original(trainer, *args, **settings)
        name = (given if isinstance(given, str) else type(given).__name__).lower()
        if any(word in name for word in ("fsdp", "deepspeed", "modelparallel")):
            raise UsageError(f"The strategy {name} also splits the model. Run the script with the strategy auto.")
        base = importlib.import_module(f"{package}.strategies").SingleDeviceStrategy
        mixin = importlib.import_module("swaprt.integrations.lightning_steps").Pipelining
        strategy = type("PipelineStrategy", (mixin, base), {})(**_script().options)
        original(trainer, *args, **settings | {"strategy": strategy, "devices": 1, "num_nodes": 1})
        if not init().is_main:
            silent = importlib.import_module(f"{package}.loggers.logger").DummyLogger
            trainer.loggers = [silent() if _reports_elsewhere(own) else own for own in trainer.loggers]

    patches.method("lightning Trainer.__init__", module.Trainer, with_a_pipeline)


def _reports_elsewhere(logger: object) -> bool:
    return type(logger).__module__.rpartition(".")[2] in ("comet", "litlogger", "mlflow", "neptune", "wandb")


def _upload_nothing(module: Any) -> None:
    def nothing(*_: object, run_as_future: bool = False, **__: object) -> object:
        (done := Future[None]()).set_result(None)
        return done if run_as_future else None

    for owner in (module, module.HfApi):
        for name in ("upload_folder", "upload_file"):
            patches.method("uploads to the hub", owner, nothing, name)
