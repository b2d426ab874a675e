"""`Pipeline`: the front that a training script talks to. docs/api.md describes each argument and member."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.checkpoint.export import export
from swaprt.checkpoint.loading import load
from swaprt.checkpoint.saving import Saving
from swaprt.control.client import check_trace, write_trace
from swaprt.control.messages import Move
from swaprt.errors import OutOfStepError, UsageError
from swaprt.job import init
from swaprt.plan.groups import check_rank
from swaprt.plan.plan import Plan
from swaprt.plan.revise import Change
from swaprt.runtime.assembly import assemble, call_model
from swaprt.runtime.engine import Engine
from swaprt.runtime.gradients import clip_by_norm
from swaprt.runtime.microbatches import Microbatches
from swaprt.runtime.settings import Settings, resolve
from swaprt.runtime.trace import Trace
from swaprt.sizes import parse_bytes


def _number(name: str, value: Any, remedy: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} must be one number, and is a {type(value).__name__}. {remedy}") from None


class Pipeline:
    """Splits `model` across the job's ranks. Every rank builds it, and makes the same calls on it."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        *,
        example: Any,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        microbatches: int | str = "auto",
        loss_weight: Callable[[Any], Any] | None = None,
        scaler: Any = None,
        schedule: str = "auto",
        placement: Mapping[Any, int] | None = None,
        memory_budget: int | str | None = None,
        swap_dir: str | os.PathLike[str] | Literal[False] | None = None,
        rebalance: bool = True,
        replicas: int = 1,
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        self._world = init()._world
        settings = Settings(
            loss_fn=loss_fn,
            optimizers=list(optimizer)
            if isinstance(optimizer, list | tuple)
            else []
            if optimizer is None
            else [optimizer],  # type: ignore[list-item]
            microbatches=microbatches,
            loss_weight=loss_weight,
            scaler=scaler,
            schedule=schedule,
            placement={} if placement is None else placement,
            memory_budget=None if memory_budget is None else parse_bytes(memory_budget),
            rebalance=bool(rebalance),
            replicas=replicas,
            swap_dir=swap_dir,
            weights=weights,
        )
        with contextlib.ExitStack() as cleanup:
            engine, self._guards = assemble(self._world, model, example, settings, cleanup)
            self._cleanup = cleanup.pop_all()
        self._saving: Saving | None = None
        self._open: Engine | None = engine
        if self._world.rank == 0:
            print(self.plan, file=sys.stdout, flush=True)

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise UsageError("This Pipeline is closed. Build a new one.")
        return self._open

    def _call(self, name: str, note: Callable[[], Any] = lambda: None) -> contextlib.AbstractContextManager[list[Any]]:
        engine = self._engine

        def checked_note() -> Any:
            engine.anatomy.check_unchanged()
            return note()

        return self._world.call(f"pipe.{name}()", engine.placer.number, checked_note)

    @contextlib.contextmanager
    def _call_on(self, name: str, folder: str | os.PathLike[str]) -> Iterator[Path]:
        """Hosts may mount a folder in different places, so only the ranks of one host are compared."""
        hosts = self._world.hosts
        with self._call(name, lambda: os.fsencode(Path(folder).resolve())) as paths:
            for rank, path in enumerate(paths):
                if path != paths[first := hosts.index(hosts[rank])]:
                    raise OutOfStepError(
                        f"Ranks {first} and {rank} gave pipe.{name}() different folders, {os.fsdecode(paths[first])} "
                        f"and {os.fsdecode(path)}. Keep the rank and the clock out of its name."
                    )
            yield Path(folder)

    def step(self, batch: Any, scale: float = 1.0) -> Any:
        """Run forward and backward, and add `scale` times the gradients to `.grad`. Returns the loss."""
        remedy = "Pass the whole batch as one argument, as in pipe.step((x, y))."
        return self._engine.loss("pipe.step()", batch, True, _number("scale", scale, remedy))

    def evaluate(self, batch: Any) -> Any:
        """The loss, without gradients."""
        return self._engine.loss("pipe.evaluate()", batch, False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own output for the whole batch, on every rank."""
        if len(args) == 1 and isinstance(args[0], Microbatches):
            batch: Any = Microbatches(
                ((), {**m, **kwargs}) if isinstance(m, Mapping) else ((m,), kwargs) for m in args[0]
            )
        else:
            batch = args, kwargs
        return self._engine.outputs("pipe()", call_model, batch, None)

    def predict(self, batch: Any, fn: Callable[[Any, Any], Any], dst: int | None = None) -> Any:
        """`fn(model, microbatch)`, joined over the microbatches. With `dst`, other ranks get None."""
        if dst is not None:
            check_rank("dst", dst, self._world.size)
        return self._engine.outputs(f"pipe.predict({'' if dst is None else f'dst={dst}'})", fn, batch, dst)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm."""
        limit = _number("max_norm", max_norm, "The pipeline knows its parameters: call pipe.clip_grad_norm_(1.0).")
        with self._call("clip_grad_norm_"):
            return clip_by_norm(self._engine.residence, limit, float(norm_type))

    @property
    def layers(self) -> list[str]:
        """The layers' names, in the order of their first call."""
        return list(self.plan.placement)

    @property
    def placement(self) -> dict[str, int]:
        return dict(self.plan.placement)

    @property
    def plan(self) -> Plan:
        return self._engine.placer.plan

    def _agreed_pins(self, name: str, placement: Mapping[Any, int], stack: contextlib.ExitStack) -> dict[str, int]:
        placer = self._engine.placer
        notes = stack.enter_context(self._call(name, lambda: resolve(placement, placer.anatomy, placer.stages)))
        if any(note != notes[0] for note in notes):
            raise OutOfStepError(f"The ranks gave pipe.{name}() different placements. They must all give the same.")
        return notes[0]

    def reassign(self, placement: Mapping[Any, int]) -> Move:
        """Move the named layers now, with their gradients and optimizer state. The others stay."""
        with contextlib.ExitStack() as stack:
            return self._engine.placer.change(Change(self._agreed_pins("reassign", placement, stack)))

    def standby(self, placement: Mapping[Any, int]) -> None:
        """Keep the unchanging weights of the named layers on those ranks too, so that moving there copies none.

        Calls add up. An empty placement frees all standby copies.
        """
        with contextlib.ExitStack() as stack:
            self._engine.placer.keep_ready(self._agreed_pins("standby", placement, stack))

    def trace(self, path: str | os.PathLike[str], steps: int = 2) -> None:
        """Write the next `steps` steps of all ranks to `path` on rank 0, for Perfetto. It returns at once."""
        with self._call("trace", lambda: check_trace(path, steps) if self._world.rank == 0 else None):
            self._engine.trace = Trace(self._world, steps, lambda events: write_trace(path, events))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on rank 0's CPU, under its own keys. Other ranks get an empty dict."""
        with self._call("state_dict"), self._guards.lifted():
            gathered, anatomy = self._engine.residence.gather(), self._engine.anatomy
            if self._world.rank != 0:
                return {}
            copies = {id(state.tensor): gathered[state.index] for state in anatomy.states}
            state = anatomy.model.state_dict(keep_vars=True)
            return OrderedDict((key, copies.get(id(value), value)) for key, value in state.items())

    def save(self, folder: str | os.PathLike[str], extra: Any = None, *, background: bool = False) -> None:
        """Write a checkpoint, which replaces the one in `folder` only once it is whole.

        With `background`, this returns when the state is copied, and `wait` says how the writing went.
        """
        self.wait()
        with self._call_on("save", folder) as path:
            self._saving = Saving(self._engine, path, extra, background)
        if not background:
            self.wait()

    def wait(self) -> None:
        """Wait for a save that runs in the background, and raise if it failed."""
        if self._saving is not None:
            saving, self._saving = self._saving, None
            with self._world.call("pipe.save()", self._engine.placer.number):
                saving.finish()

    def load(self, folder: str | os.PathLike[str], *, missing_ok: bool = False) -> Any:
        """Resume from a checkpoint, and return its `extra`. With `missing_ok`, return None if there is none."""
        self.wait()
        with self._call_on("load", folder) as path:
            return load(self._engine, path, missing_ok)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights as safetensors, for `from_pretrained` or `load_state_dict`."""
        with self._call_on("export", folder) as path, self._guards.lifted():
            export(self._engine.residence, path)

    def close(self) -> None:
        """Remove every hook and free all buffers. The weights stay on their ranks."""
        try:
            self.wait()
        finally:
            self._cleanup.close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:
            self._saving = None  # the other ranks may not be coming
        self.close()
