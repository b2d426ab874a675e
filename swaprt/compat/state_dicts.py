"""`state_dict` and `load_state_dict` of modules and optimizers. Each gets torch's own method first."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.comm.transactions import Changes, survives, surviving
from swaprt.compat.splits import Share, between_calls, call_on, shares_in, shares_of
from swaprt.errors import RemoteValueError, UsageError
from swaprt.model import absent
from swaprt.state.snapshot import untouched
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.swap.slots import cell_of, on_the_host
from swaprt.weights import masters
from swaprt.weights.optimizers import general_state, parameters_of, wrapped_by
from swaprt.weights.train_state import unmapped

StateDict = dict[str, Any]
T = TypeVar("T")


def of_module(original: Function, module: nn.Module, *args: object, **options: object) -> StateDict:
    """This rank's weights are in it as they are, and the others as copies on the CPU."""
    if options.get("keep_vars") or not (shares := shares_in(module)):
        return original(module, *args, **options)
    return _whole(shares, original, module, args, options)


@survives("model.state_dict()", Changes.NOTHING)
def _whole(shares: list[Share], original: Function, module: nn.Module, args: Args, options: Kwargs) -> StateDict:
    with call_on(shares, "model.state_dict()"), contextlib.ExitStack() as stack:
        for split, states in shares:
            stack.enter_context(split.weights.lent_to(range(split.weights.world.size), states))
        if len(args) > 2 or not any(cell_of(state.tensor) for share in shares for state in share.states):
            return original(module, *args, **options)
        prefix = args[1] if len(args) > 1 else options.get("prefix", "")
        result = original(module, *args, **options | {"keep_vars": True})
        for key, value in result.items():  # a view of a weight that is swapped would keep it in memory
            if isinstance(value, Tensor) and key.startswith(prefix):
                result[key] = value.detach().to("cpu", copy=True) if cell_of(value) else value.detach()
        return result


@survives("a save of the model", Changes.NOTHING)
def with_weights_on_main(
    module: nn.Module, name: str, note: str, needed: Collection[str] | None, work: Callable[[], T]
) -> T | None:
    """Rank 0 borrows the weights, or those whose keys are `needed`, and does the `work`."""
    if not (shares := shares_in(module)):  # this rank is the last one left
        return work()
    results = list[T]()
    weights, states = shares[0].split.weights, shares[0].states
    if needed is not None:
        wanted = {id(tensor) for key, tensor in module.state_dict(keep_vars=True).items() if key in needed}
        states = [state for state in states if id(state.tensor) in wanted]

    def on_main() -> None:
        flags = [(tensor, tensor.requires_grad) for _, tensor in weights.anatomy.weights]
        try:  # a library may change the model to save it, as PEFT does to convert an adapter, and only this rank would
            with untouched(weights.anatomy, weights.world.device.torch), absent.in_state_dicts():
                # What it adds to another rank's layer belongs on the host, with that layer's borrowed weights.
                with absent.reporting((tensor for tensor, _ in flags), torch.device("cpu")):
                    results.append(work())
        finally:
            for tensor, flag in flags:
                tensor.requires_grad_(flag)

    with call_on(shares, name, lambda: note), weights.lent_to([0], states), weights.world.transport.unhurried():
        weights.world.from_main("saving the model", None, on_main)
    return results[0] if results else None


def into_module(
    original: Function, module: nn.Module, state_dict: StateDict, strict: bool = True, assign: bool = False
) -> object:
    if not (shares := shares_in(module)):
        return original(module, state_dict, strict, assign)
    if assign:
        raise UsageError("assign=True would replace the parameters that the Pipeline has placed. Leave it out.")
    results, name = [], "model.load_state_dict()"

    def load() -> None:
        with call_on(shares, name, lambda: f"{len(state_dict)} keys for "), absent.in_state_dicts():
            world = shares[0].split.weights.world
            world.together("loading a state dict", lambda: results.append(original(module, state_dict, strict, assign)))

    surviving(name, Changes.ANYTHING, load)
    return results[-1]


def _shares(optimizer: Optimizer) -> list[Share]:
    return shares_of(lambda: parameters_of(optimizer), optimizer)


def of_optimizer(original: Function, optimizer: Optimizer) -> StateDict:
    """Its entries are the optimizer's own dicts, unless swapping would change those behind the script's back."""
    result = with_whole_state(optimizer, True, lambda: original(optimizer))
    if any(map(cell_of, parameters_of(optimizer))):
        result["state"] = {number: on_the_host(dict(entry)) for number, entry in result["state"].items()}
    return result


class _WholeState(dict[Tensor, object]):
    """An optimizer's, while it has that of all weights."""


def refuse_partial_state(optimizer: Optimizer) -> None:
    """A hook on `state_dict` that stays when its pipeline is closed."""
    if not isinstance(optimizer.state, _WholeState) and any(map(absent.is_away, parameters_of(optimizer))):
        raise RemoteValueError(
            f"This {type(optimizer).__name__} has only this rank's part of its state, and its Pipeline is closed. Call "
            "optimizer.state_dict() before pipe.close(), or give the optimizer to a new Pipeline."
        )


def with_whole_state(optimizer: Optimizer, everywhere: bool, work: Callable[[], T]) -> T:
    """During `work`, the main rank's optimizer, or every rank's, has the state of all weights. All call this."""
    if not (shares := _shares(optimizer)):
        return work()
    parts = [(own, shares_of(functools.partial(parameters_of, own), own)) for own in wrapped_by(optimizer)]
    for own, its_shares in [*parts, (optimizer, shares)]:
        work = functools.partial(_with_whole_state, its_shares, own, everywhere, work) if its_shares else work
    return work()


@survives("optimizer.state_dict()", Changes.NOTHING)
def _with_whole_state(shares: list[Share], optimizer: Optimizer, everywhere: bool, work: Callable[[], T]) -> T:
    with call_on(shares, "optimizer.state_dict()"):
        own = optimizer.state
        collect = shares[0].split.weights.collected
        wanted = everywhere or shares[0].split.weights.world.is_main
        entries = {p: on_the_host(entry, collect) for p, entry in own.items()} if wanted else dict(own)
        for split, states in shares:
            targets = set(range(split.weights.world.size)) if everywhere else {split.weights.world.main}
            routes = {s: (min(ranks := split.weights.keepers(s)), sorted(targets - ranks)) for s in states}
            arrived = split.weights.send(routes, lambda state: on_the_host(own.get(state.tensor)))
            entries |= {state.tensor: entry for state, entry in arrived.items()}
        whole = {p: entries[p] for p in parameters_of(optimizer) if entries.get(p) is not None}
        optimizer.state = cast(Any, _WholeState(whole | general_state(optimizer)))
        try:
            return work()
        finally:
            optimizer.state = own


def into_optimizer(
    original: Function, optimizer: Optimizer, state_dict: StateDict, *args: object, **options: object
) -> None:
    """`original` may be a library's own, which need neither run the optimizer's hooks nor call torch's."""
    if not {"state", "param_groups"} <= state_dict.keys():  # it has a form of its own, for optimizers that it wraps
        return original(optimizer, state_dict, *args, **options)
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    weights = dict(zip(numbers, parameters_of(optimizer), strict=False))

    def load(elsewhere: Collection[int] = ()) -> None:
        own = {
            number: unmapped(entry) if isinstance(entry, dict) else entry
            for number, entry in state_dict["state"].items()
            if id(weights.get(number)) not in elsewhere
        }
        original(optimizer, {**state_dict, "state": own}, *args, **options)
        masters.undo_rounding(optimizer, {weights[number]: entry for number, entry in own.items() if number in weights})

    for split in between_calls():
        split.adopt(optimizer)
    if shares := _shares(optimizer):
        _load_own(shares, optimizer, load)
    else:
        load()


@survives("optimizer.load_state_dict()", Changes.ANYTHING)
def _load_own(shares: list[Share], optimizer: Optimizer, load: Callable[[Collection[int]], None]) -> None:
    elsewhere = {
        id(state.tensor)
        for split, states in shares
        for state in states
        if absent.is_away(state.tensor)
        or (optimizer in split.weights.shares.optimizers and not split.weights.keeps(state))
    }

    def load_and_page() -> None:
        load(elsewhere)
        for split, states in shares:
            for state in states:
                if split.weights.holds(state.index):
                    split.weights.memory.admit(state)

    with call_on(shares, "optimizer.load_state_dict()"):
        shares[0].split.weights.world.together("loading a state dict", load_and_page)
