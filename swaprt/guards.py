"""Habits from one process that would see only this rank's share. Each works, or says what to call instead."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from swaprt import private
from swaprt.comm.world import World
from swaprt.driver.settings import Settings
from swaprt.errors import UsageError
from swaprt.hooks.calls import intercept
from swaprt.hooks.handle import Handle
from swaprt.profiler.optimizers import Traits
from swaprt.signatures import Args, Function, Kwargs
from swaprt.split import interception
from swaprt.swap.pager import in_shares


@dataclass(eq=False)
class _Refusal:
    """A hook that raises."""

    message: str
    lifted: Callable[[], bool]

    def __call__(self, *_: object, **__: object) -> None:
        if not self.lifted():
            raise UsageError(self.message)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "This model is split across ranks, so it cannot be pickled or copied. On every rank, call "
            "pipe.state_dict(), pipe.export(folder) or pipe.save(folder)."
        )


class Guards(Handle):
    def __init__(self, world: World, model: nn.Module, settings: Settings, traits: list[Traits]) -> None:
        super().__init__()
        self._world, self._lifted = world, False
        if settings.scaler is not None and settings.scaler.is_enabled():
            settings.scaler.scale(torch.zeros((), device=world.device.torch))  # it sets itself up on first use
            self.add(private.share_overflow(settings.scaler, in_shares, self._any_overflow))
        if world.size == settings.replicas:
            return
        self.add(intercept(model, self._call, runtime=True).remove)
        state = "model.state_dict() and save_pretrained() would see only this rank's weights. On every rank, call "
        self.add(
            model.register_state_dict_pre_hook(self._refuse(f"{state}pipe.state_dict() or pipe.export(folder).")).remove
        )
        load = (
            "model.load_state_dict() would reach only this rank's weights. Call it before you "
            "build the Pipeline, or use pipe.load."
        )
        self.add(model.register_load_state_dict_pre_hook(self._refuse(load)).remove)
        for optimizer in settings.optimizers:
            self._guard(optimizer)
        own, weak_model = {id(parameter) for parameter in model.parameters()}, weakref.ref(model)

        def adopt(optimizer: Optimizer, *_: object) -> None:
            """An optimizer that the pipeline was not told of would lose its state when layers move."""
            if optimizer not in settings.optimizers and (model := weak_model()) is not None:
                if any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
                    replace(settings, optimizers=[optimizer]).check(model, world.size)
                    settings.optimizers.append(optimizer)
                    traits.append(Traits())
                    self._guard(optimizer)

        self.add(register_optimizer_step_pre_hook(adopt).remove)

    def _guard(self, optimizer: Optimizer) -> None:
        partial = self._refuse(
            "The optimizer holds only this rank's state. Use pipe.save(folder) and pipe.load(folder)."
        )
        self.add(optimizer.register_state_dict_pre_hook(partial).remove)
        self.add(optimizer.register_load_state_dict_pre_hook(partial).remove)

    def _refuse(self, message: str) -> _Refusal:
        return _Refusal(message, lambda: self._lifted)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._lifted = True
        try:
            yield
        finally:
            self._lifted = False

    def _call(self, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        if interception.current.run is None and not private.in_backward() and not self._lifted:
            raise UsageError(
                "This model is split across ranks, so neither it nor its generate() can be called directly. On "
                "every rank, call pipe(...) for its output, pipe.predict(batch, fn), pipe.evaluate(batch) or "
                "pipe.step(batch)."
            )
        return call(*args, **kwargs)

    def _any_overflow(self, found: Tensor) -> Tensor:
        with self._world.call("the GradScaler's check for overflow", None, lambda: None):
            _, flags = self._world.exchange_numbers("checking for overflow", None, None, found.double().reshape(1))
        return torch.cat(flags).max().to(found)
