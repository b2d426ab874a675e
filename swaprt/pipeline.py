"""`Pipeline`: the front that a training script talks to. docs/api.md describes each argument and member."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.build import Assembly, as_a_batch, build, call_model
from swaprt.checking import checker
from swaprt.checkpoint.export import export
from swaprt.checkpoint.format import Position
from swaprt.checkpoint.loading import check, exists, find_optimizer, install, install_weights, missing_averages
from swaprt.checkpoint.saving import Run, Saving
from swaprt.comm import transactions
from swaprt.comm.transactions import Changes, survives, surviving
from swaprt.compat.torchmetrics import keep_local
from swaprt.control.client import check_trace, write_trace
from swaprt.control.messages import Move
from swaprt.devices import host
from swaprt.driver.driver import Driver
from swaprt.driver.settings import Settings, resolve
from swaprt.errors import OutOfStepError, UsageError
from swaprt.job import init
from swaprt.loading.files import on_host
from swaprt.loading.libraries import conventions_of
from swaprt.plan.groups import check_rank
from swaprt.plan.plan import Plan
from swaprt.plan.revise import Change
from swaprt.runtime.microbatches import Microbatches
from swaprt.runtime.trace import Trace
from swaprt.support import arguments, progress, tree
from swaprt.support.signatures import BatchFunction
from swaprt.support.sizes import parse_bytes
from swaprt.support.tracebacks import UsersFramesOnly
from swaprt.weights import clipping, sharding
from swaprt.weights.average import Average, MovingAverage
from swaprt.weights.optimizers import unwrapped
from swaprt.weights.store import Weights

LARGEST_SCALE = 1e18
HIGHEST_NORM = 1000


class Pipeline:
    """Splits `model` across the job's ranks. Every rank builds it, and makes the same calls on it."""

    @UsersFramesOnly()
    def __init__(
        self,
        model: nn.Module,
        loss_fn: BatchFunction | None = None,
        *,
        example: Any,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        microbatches: int | str = "auto",
        loss_weight: Callable[[Any], SupportsFloat] | None = None,
        scaler: Any = None,
        schedule: str = "auto",
        placement: Mapping[Any, int] | None = None,
        memory_budget: int | str | None = None,
        swap_dir: str | os.PathLike[str] | Literal[False] | None = None,
        rebalance: bool = True,
        replicas: int | Literal["auto"] = 1,
        weights: str | os.PathLike[str] | None = None,
        reduce: Mapping[Any, str] | None = None,
        master_weights: bool = False,
        redundancy: int = 0,
        recompute: Literal["auto", "script"] = "auto",
        padding: str | None = None,
        compile: bool | Mapping[str, Any] = False,
    ) -> None:
        self._world = init()._world
        listed: Any = optimizer if isinstance(optimizer, list | tuple) else [optimizer] * (optimizer is not None)
        picks_replicas = isinstance(replicas, str) and replicas == "auto"
        settings = self._settings = Settings(
            loss_fn=loss_fn,
            optimizers=list(map(unwrapped, listed)),
            microbatches=microbatches,
            loss_weight=loss_weight,
            scaler=scaler,
            schedule=schedule,
            placement={} if placement is None else placement,
            memory_budget=None if memory_budget is None else parse_bytes(memory_budget),
            rebalance=arguments.flag("rebalance", rebalance),
            replicas=1 if picks_replicas else cast(int, replicas),
            swap_dir=swap_dir,
            weights=weights,
            reduce={} if reduce is None else reduce,
            adopt=keep_local,
            master_weights=arguments.flag("master_weights", master_weights),
            picks_replicas=picks_replicas,
            redundancy=redundancy,
            recompute=recompute,
            padding=padding,
            compile=compile,
        )
        with contextlib.ExitStack() as cleanup, transactions.uncovered("Pipeline()"):
            self._open: Assembly | None = build(self._world, model, example, settings, cleanup)
            self._cleanup = cleanup.pop_all()
        self._saving: Saving | None = None
        self._first_stages = len(self.plan.ranks)
        if redundancy and transactions.current is not None:
            transactions.current.on_loss.append(self._abandon_save)
        if self._world.is_main:
            print(self.plan, file=sys.stdout if self._world.relay is None else sys.stderr, flush=True)

    @property
    def _assembly(self) -> Assembly:
        if self._open is None:
            raise UsageError("This Pipeline is closed. Build a new one.")
        return self._open

    @property
    def _driver(self) -> Driver:
        return self._assembly.driver

    @property
    def _weights(self) -> Weights:
        return self._assembly.weights

    def _call(
        self, name: str, note: Callable[[], bytes | None] = bytes, options: str = ""
    ) -> AbstractContextManager[list[bytes]]:
        """The ranks' notes come back as they are, to be compared."""
        anatomy = self._weights.anatomy

        def checked_note() -> bytes:
            anatomy.check_unchanged()
            return note() or b""

        return self._world.call(f"pipe.{name}({options})", bytes, checked_note, self._driver.number)

    def _call_alike(self, name: str, note: Callable[[], str]) -> AbstractContextManager[None]:
        def checked_note() -> str:
            self._weights.anatomy.check_unchanged()
            return note()

        return self._world.call_alike(f"pipe.{name}()", checked_note, self._driver.number)

    @contextlib.contextmanager
    def _call_on(self, name: str, folder: str | os.PathLike[str], options: str) -> Iterator[Path]:
        """Hosts may mount a folder in different places, so only the ranks of one host are compared."""
        hosts = self._world.hosts
        with self._call(name, lambda: os.fsencode(arguments.path("folder", folder).resolve()), options) as paths:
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
        factor = functools.partial(arguments.number, "scale", scale, -LARGEST_SCALE, LARGEST_SCALE, remedy)
        return self._assembly.calls.loss("pipe.step()", None, batch, True, factor)

    @progress.doing("comparing with the unsplit model")
    def check(self, batch: Any) -> float:
        """Raise unless the loss and every gradient equal the unsplit model's. Returns the largest relative error."""
        return checker.check(self._assembly.calls, batch)

    def evaluate(self, batch: Any, fn: BatchFunction | None = None) -> Any:
        """The loss, or what `fn` returns in its place, without gradients."""
        arguments.functions(fn=fn)
        return self._assembly.calls.loss("pipe.evaluate()", fn, batch, False)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """The model's own output for the whole batch, on every rank."""
        if len(args) == 1 and isinstance(args[0], Microbatches):
            batch: Any = Microbatches(
                ((), {**m, **kwargs}) if isinstance(m, Mapping) else ((m,), kwargs) for m in args[0]
            )
        else:
            batch = as_a_batch((args, kwargs))
        return self._assembly.own_calls.outputs("pipe()", call_model, batch, None, gradients=False)

    def predict(self, batch: Any, fn: BatchFunction, dst: int | None = None) -> Any:
        """`fn(model, microbatch)`, joined over the microbatches. With `dst`, other ranks get None."""
        arguments.functions(fn=False if fn is None else fn)
        if dst is not None:
            check_rank("dst", dst, self._world.size)
        name = f"pipe.predict({'' if dst is None else f'dst={dst}'})"
        return self._assembly.own_calls.outputs(name, fn, batch, dst, gradients=False)

    def forward(self, batch: Any, fn: BatchFunction) -> Any:
        """`predict` with gradients. A backward pass that reaches its result is pipelined too."""
        arguments.functions(fn=False if fn is None else fn)
        return self._assembly.own_calls.outputs("pipe.forward()", fn, batch, None, torch.is_grad_enabled())

    def expect(self, batches: Collection[Any]) -> None:
        """Say that the model is about to be called on the tensors of each batch, so that the ranks can start early."""
        if isinstance(batches, str | Mapping | Tensor) or not isinstance(batches, Collection):
            raise arguments.wrong("batches", batches, "Give a list of the batches of one update.")
        self._assembly.own_calls.open_step.foresight.expect(batches)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The weights that this rank holds now. A tied weight may be on several ranks."""
        return iter([(state.name, cast(nn.Parameter, state.tensor)) for state in self._weights.local_parameters()])

    @survives("pipe.average()", Changes.ANYTHING)
    def average(self, decay: float) -> Average:
        """A moving average that starts from the trainable weights, or from the one in a checkpoint that was loaded."""
        with self._call_alike("average", lambda: f"decay={arguments.number('decay', decay, 0, 1)!r}"):
            loaded = (o for o in self._weights.optimizers if isinstance(o, MovingAverage) and not o.claimed)
            holder = next(loaded, None) or self._driver.add_average()
            holder.claimed = True
            self._world.together("starting an average", lambda: holder.start(self._weights))
        return Average(self._weights, holder, float(decay), self._driver.number)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm."""
        given: list[float] = []

        def note() -> str:
            remedy = "The pipeline knows its parameters: call pipe.clip_grad_norm_(1.0)."
            given.append(arguments.number("max_norm", max_norm, 0, math.inf, remedy))
            infinite = isinstance(norm_type, str | float) and norm_type in ("inf", math.inf)
            given.append(math.inf if infinite else arguments.number("norm_type", norm_type, 0, HIGHEST_NORM, "Or inf."))
            return f"max_norm={given[0]!r} and norm_type={given[1]!r}"

        def measure() -> Tensor:
            with self._call_alike("clip_grad_norm_", note):
                return clipping.whole_norm(self._weights, given[1])

        total = surviving("pipe.clip_grad_norm_()", Changes.NOTHING, measure)
        clipping.scale_down([state.tensor for state in self._weights.anatomy.parameters], given[0], total)
        return total

    @property
    def layers(self) -> list[str]:
        """The layers' names, in the order of their first call."""
        return list(self.plan.placement)

    @property
    def placement(self) -> dict[str, int]:
        return dict(self.plan.placement)

    @property
    def plan(self) -> Plan:
        return self._driver.plan

    @contextlib.contextmanager
    def _call_with(self, name: str, placement: Mapping[Any, int]) -> Iterator[dict[str, int]]:
        pins: dict[str, int] = {}

        def note() -> str:
            stages = len(self.plan.ranks)  # after a loss, the last rank stands for those beyond it
            named = resolve(placement, self._weights.anatomy, max(stages, self._first_stages))
            pins.update({unit: min(rank, stages - 1) for unit, rank in named.items()})
            return f"the placement {dict(sorted(pins.items()))}"

        with self._call_alike(name, note):
            yield pins

    @survives("pipe.reassign()", Changes.LAYERS)
    def reassign(self, placement: Mapping[Any, int]) -> Move:
        """Move the named layers now, with their gradients and optimizer state. The others stay."""
        with self._call_with("reassign", placement) as pins:
            return self._driver.change(Change(pins))

    @survives("pipe.standby()", Changes.LAYERS)
    def standby(self, placement: Mapping[Any, int]) -> None:
        """Keep the unchanging weights of the named layers on those ranks too, so that moving there copies none.

        Calls add up. An empty placement frees all standby copies.
        """
        with self._call_with("standby", placement) as pins:
            self._driver.keep_ready(pins)

    @survives("pipe.trace()", Changes.NOTHING)
    def trace(self, path: str | os.PathLike[str], steps: int = 2) -> None:
        """Write the next `steps` steps of all ranks to `path` on rank 0, for Perfetto. It returns at once."""

        def note() -> str:
            if self._world.rank == 0:
                check_trace(path, steps)
            return f"steps={arguments.count('steps', steps, arguments.MOST_TRACED)}"

        with self._call_alike("trace", note):
            self._driver.trace = Trace(self._world, steps, lambda events: write_trace(path, events))

    @survives("pipe.state_dict()", Changes.NOTHING)
    @progress.doing("collecting the weights")
    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on rank 0's CPU, under its own keys. Other ranks get an empty dict."""
        with self._call("state_dict"):
            self._weights.attributes.copy_to([0], self._weights.attributes.lasting())
            copies, anatomy = self._weights.gather(self._weights.anatomy.states), self._weights.anatomy
            if self._world.rank != 0:
                return {}
            state = anatomy.model.state_dict(keep_vars=True)
            return OrderedDict(
                (key, copies[id(value)] if id(value) in copies else tree.map_tensors(on_host, value))
                for key, value in state.items()
            )

    @survives("pipe.save()", Changes.NOTHING)
    @progress.doing("saving a checkpoint")
    def save(
        self, folder: str | os.PathLike[str], extra: Any = None, *, background: bool = False, frozen: bool = True
    ) -> None:
        """Write a checkpoint, which replaces the one in `folder` only once it is whole.

        With `background`, this returns when the state is copied, and `wait` says how the writing went.
        Without `frozen`, it leaves out the weights that were never trained.
        """
        background, frozen = arguments.flag("background", background), arguments.flag("frozen", frozen)
        self.wait()
        with host.no_collections():
            with self._call_on("save", folder, "" if frozen else "frozen=False") as path:
                run = Run(self._driver.position, self._driver.blueprint.microbatches, extra, frozen)
                self._saving = Saving(self._weights, self._settings.scaler, run, path, background)
            if not background:
                self.wait()

    def wait(self) -> None:
        """Wait for a save that runs in the background, and raise if it failed."""
        if self._saving is not None:
            surviving("pipe.save()", Changes.NOTHING, self._finish_save)

    @progress.doing("saving a checkpoint")
    def _finish_save(self) -> None:
        with self._world.call("pipe.save()", None, lambda: None, self._driver.number):
            saving, self._saving = self._saving, None
            if saving is not None:
                saving.finish()

    def _abandon_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.abandon()

    @survives("pipe.load()", Changes.ANYTHING)
    @progress.doing("loading a checkpoint")
    def load(self, folder: str | os.PathLike[str], *, missing_ok: bool = False, optimizer: bool = True) -> Any:
        """Resume from a checkpoint, and return its `extra`. With `missing_ok`, return None if there is none.

        Without `optimizer`, it reads the weights alone.
        """
        missing_ok, whole = arguments.flag("missing_ok", missing_ok), arguments.flag("optimizer", optimizer)
        self.wait()
        with self._call_on("load", folder, "" if whole else "optimizer=False") as path, host.no_collections():
            if missing_ok and not exists(self._world, path):
                return None
            driver, settings = self._driver, self._settings
            if whole and settings.loss_fn is not None:
                find_optimizer(self._weights, path, driver.adopt)
            checkpoint = check(self._weights, path, settings.loss_fn is not None, whole)
            if not whole:
                install_weights(checkpoint, self._weights)
                return checkpoint.value(checkpoint.manifest.extra)
            manifest = checkpoint.manifest
            if settings.microbatches == "auto" and manifest.microbatches != driver.blueprint.microbatches:
                driver.resize(driver.blueprint.example, manifest.microbatches)
            for _ in range(missing_averages(checkpoint, self._weights) if settings.training else 0):
                driver.add_average()
            install(checkpoint, self._weights, settings.scaler)
            driver.position = Position(manifest.step, manifest.calls, manifest.seed)
            return checkpoint.value(manifest.extra)

    @survives("pipe.export()", Changes.NOTHING)
    @progress.doing("exporting the weights")
    def export(self, folder: str | os.PathLike[str], *, module: nn.Module | None = None, merge: bool = False) -> None:
        """Write the weights as safetensors, for `from_pretrained` or `load_state_dict`.

        `module` is a part of the model to write as a model of its own. With `merge`, its adapters are added in.
        """
        anatomy, merge = self._weights.anatomy, arguments.flag("merge", merge)
        if module is not None and id(module) not in anatomy.names:
            raise arguments.wrong("module", module, "Give a part of the pipeline's model, such as model.student.")
        conventions = conventions_of(anatomy.model if module is None else module)
        options = [f"module={anatomy.names[id(conventions.model)]}"] * (module is not None) + ["merge=True"] * merge
        with self._call_on("export", folder, ", ".join(options)) as path:
            export(self._weights, conventions.merged() if merge else conventions, path)

    def close(self) -> None:
        """Remove every hook and free all buffers. The weights stay on their ranks."""
        try:
            self.wait()
            if self._open is not None and self._open.own_calls.open_step.pending:
                self._world.settle()
            if self._open is not None and (sharded := self._weights.shares.optimizers):
                with (
                    transactions.uncovered("pipe.close()"),
                    self._world.call("pipe.close()", None, lambda: None, self._driver.number),
                ):
                    sharding.make_whole(self._weights, sharded)
        finally:
            self._release()

    def _release(self) -> None:
        self._cleanup.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
        else:  # the other ranks may not be coming
            self._saving = None
            self._release()
