"""Every change that swaprt makes to another library's classes and functions, with its reason.

A patch is in force for as long as anybody holds it. One that does not find what it is to change, with the expected
parameters, is an error. `swaprt doctor` also shows that the library still calls what was changed.
docs/design.md has the same table for users.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from swaprt.support import versions
from swaprt.support.signatures import Function

Undo = Callable[[], object]

UNDER_RUN = {
    "Module.__call__": "a model is split at the call that shows what it is for",
    "Module.to and the like": "a large model waits on the host, and a split one becomes whole to be converted",
    "torch.load and load_file": "a large file's tensors stay in it until their ranks are known",
    "Parameter.data and grad": "a write to a weight that other ranks hold too must reach them",
    "Parameter.__new__": "one that is made of a weight on another rank needs its values",
    "the script's backward": "it may reach weights on other ranks, as a penalty on them does",
    "the script's clipping": "each rank clips and unscales its own gradients",
    "the script's zero_grad": "each rank clears its own gradients",
    "the script's optimizers": "each gets twins on the workers, which have their part of its state",
    "Trainer.__new__": "a trainer of transformers becomes a subclass that runs each update as one step",
    "Trainer's methods": "its subclasses override them, and `swaprt doctor` sees whether they are called",
    "accelerate's loading and clipping": "a model that is in its files stays there, and each rank clips its own",
    "lightning Trainer.__init__": "it gets one device",
    "lightning's loop of epochs": "it saves a checkpoint when it is stopped",
}
TABLE = {
    # While a pipeline is open
    "Module.state_dict": "it must have the weights that other ranks hold",
    "Module.load_state_dict": "each rank copies into its own weights",
    "Module._apply": "`to` and the like must not move or convert placed weights",
    "Module.zero_grad": "a buddy may have to repeat it",
    "Optimizer.zero_grad": "a buddy may have to repeat it",
    "Optimizer.step": "masters, streaming, sharding and the journal must see each step, by whatever name it is called",
    "Optimizer.state_dict": "it must have other ranks' state, and copies of what is swapped out",
    "Optimizer.load_state_dict": "a rank keeps only its own state, and master copies are not rounded",
    "Parameter.grad_dtype": "with master weights, gradients add up in float32",
    "GradScaler._unscale_grads_": "an overflow on one rank must skip the step on all",
    "torch.nn.utils clipping": "norms are the whole model's, and swapped gradients are taken one at a time",
    "torch.autograd.backward": "an error in the script's backward pass must reach all ranks",
    "torch.autograd.Function.apply": "a custom Function is one site",
    "torch.func transforms": "a transform is one site",
    "torch.utils.checkpoint": "the plan decides what is recomputed",
    "torch.nn.utils.parametrize": "setting a weight to itself is no update",
    "triton.KernelInterface.__getitem__": "a launch is a site, and is skipped on fake tensors",
    "lightning grad_norm": "norms are the whole model's",
    "accelerate's clipping": "a rank that has no gradient must join in the norm too",
    # During one call or recording
    "Parameter.data": "a write through it does not show in the parameter's version",
    "the model's classes": "a descriptor reports who uses an attribute that calls change",
    "Module.__setattr__": "a recording notes who sets what",
    "torch.utils.swap_tensors": "`Module.to` would swap a recording's fake parameters",
    # Under `swaprt.deferred()`, and while a pipelined trainer is built
    "from_pretrained's helpers": "they get tensors that are still in their files, and spread no model over the GPUs",
    # For the rest of the process
    "torch.save and save_file": "a file that several ranks write, or that weights are read from, is replaced whole",
    "torch.load": "a file that it maps, so that each rank reads only its share, must not be written into",
    "Tensor.data and _make_subclass": "they would take the stand-in of a weight that is still in its file",
    "torch.distributed collectives": "ranks may close their pipelines on either side of a barrier",
    "TrainingArguments.world_size": "arguments work out batch sizes as they are made, before any trainer exists",
    "TrainingArguments.parallel_mode": "some arguments would drop the last batch of a job that looks distributed",
    "DataLoaderDispatcher.state": "a trainer's loaders outlive its calls, and each rank must read a stream itself",
    **UNDER_RUN,
    # Under `swaprt plan`
    "torch.cuda": "the script must take the branches that it would take on a GPU",
    "functions that would change files": "no file that exists is changed or removed",
    "the end of a child process": "the child may have made the plan",
}

for_good = contextlib.ExitStack()  # holds those that stay for the rest of the process
atexit.register(for_good.close)
_holders = Counter[tuple[str, Hashable]]()
_undo: dict[tuple[str, Hashable], Undo] = {}
WITNESS_VARIABLE = "SWAPRT_WITNESS_PATCHES"  # with it, each patch notes below whether it has been called
reached: dict[tuple[str, str], bool] | None = {} if WITNESS_VARIABLE in os.environ else None


def _begins_with(parameters: list[inspect.Parameter], wanted: list[str]) -> bool:
    """A script or another library may have wrapped the function, with `*args` or another name for `self`."""
    for parameter, name in zip(parameters, wanted, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return True
        if name not in (parameter.name, "self"):
            return False
    return len(parameters) >= len(wanted)


def found(owner: object, name: str, takes: str = "") -> Any:
    """What a class or a module has under this name: a function whose first parameters are those that it `takes`."""
    home = owner.__name__ if isinstance(owner, types.ModuleType) else f"{owner.__module__}.{owner.__qualname__}"  # type: ignore[attr-defined]
    library = home.partition(".")[0]
    if (own := inspect.getattr_static(owner, name, None)) is None:
        raise versions.unusable(library, f"{home} has no {name}")
    if wanted := takes.split():
        parameters = inspect.signature(getattr(own, "__func__", own)).parameters
        if not _begins_with(list(parameters.values()), wanted):
            raise versions.unusable(
                library, f"{home}.{name} takes ({', '.join(parameters)}), not ({', '.join(wanted)})"
            )
    return own


def witnessed(name: str, function: Function, part: str = "") -> Function:
    """The function that a patch puts in. A patch of several parts names each."""
    if (seen := reached) is None:
        return function
    seen.setdefault((name, part), False)

    def noting(*args: object, **kwargs: object) -> object:
        seen[name, part] = True
        return function(*args, **kwargs)

    return noting


def hold(name: str, install: Callable[[], Undo], target: Hashable = None) -> Undo:
    """Have the patch with this `name` in force until the result is called. A name may serve several `target`s."""
    key = name, target
    assert name in TABLE, f"{name} is missing from the table of patches"
    if not _holders[key]:
        _undo[key] = install()
    _holders[key] += 1

    def release() -> None:
        _holders[key] -= 1
        if not _holders[key]:
            del _holders[key]
            _undo.pop(key)()

    return release


def detour(name: str, intercept: Callable[[Function], Undo], around: Function, part: str = "") -> Undo:
    """Hold the patch that `intercept(around)` makes."""
    return hold(name, lambda: intercept(witnessed(name, around, part)), part)


def in_force() -> set[str]:
    return {name for name, _ in _undo}


def method(name: str, owner: object, around: Function, attribute: str = "", takes: str = "") -> Undo:
    """Hold the patch that sends a function of `owner` to `around(original, *args, **kwargs)`.

    Unless its `attribute` is given, that is the end of `name`.
    """
    attribute = attribute or name.rpartition(".")[2]

    def install() -> Undo:
        own, target = found(owner, attribute, takes), witnessed(name, around, attribute)
        had = attribute in vars(owner)
        original = own.__func__ if isinstance(own, classmethod | staticmethod) else own
        patched: Function = functools.wraps(original)(lambda *args, **kwargs: target(original, *args, **kwargs))
        setattr(owner, attribute, patched if original is own else type(own)(patched))
        return lambda: setattr(owner, attribute, own) if had else delattr(owner, attribute)

    return hold(name, install, (owner, attribute))


def _witnessed_value(name: str, value: Any) -> object:
    if isinstance(value, property):
        return value.getter(witnessed(name, value.__get__))
    if isinstance(value, staticmethod):
        return staticmethod(witnessed(name, value.__func__))
    return witnessed(name, value) if callable(value) else value


@contextlib.contextmanager
def attribute(name: str, owner: object, key: str, value: object) -> Iterator[None]:
    """Meanwhile a class or a module of Python has this attribute. Such patches may nest."""

    def install() -> Undo:
        had, previous = key in vars(owner), vars(owner).get(key)
        setattr(owner, key, value if reached is None else _witnessed_value(name, value))
        return lambda: setattr(owner, key, previous) if had else delattr(owner, key)

    release = hold(name, install, object())
    try:
        yield
    finally:
        release()
