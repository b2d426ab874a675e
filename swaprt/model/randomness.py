"""Random numbers that do not depend on the placement.

Each microbatch has one stream, seeded from (seed, step, microbatch). It runs through the whole model as
it would in one process: a stage that drew from it sends the generator's state on with its values.
Nothing is reseeded inside the model, so opening a layer changes nothing, and torch's checkpointing
restores the stream in its own way. The user's generators are put back after each call.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

from swaprt.devices.device import Device

_TWISTER_BYTES = 4 * 625  # its words, and its position among them
_PYTHONS: Any = cast(Any, random.getstate).__self__
_HEADER = object.__basicsize__
_PYTHONS_BYTES = cast(type, random.Random.__base__).__basicsize__ - _HEADER


def to_bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class RandomState(NamedTuple):
    """Of the global generators."""

    torch: list[bytes]
    python: Any = None
    numpy: Any = None


class _NumpyState:
    """NumPy copies its global state word by word. While the generator's memory stands, an earlier copy will do."""

    def __init__(self) -> None:
        self._memory, self._state = b"", cast(Any, None)

    def __call__(self) -> Any:
        source = mtrand.get_bit_generator()
        if type(source) is not np.random.MT19937:
            return np.random.get_state()
        memory = ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES)
        if memory != self._memory or self._state[3]:  # a normal draw in reserve is kept elsewhere
            self._memory, self._state = memory, np.random.get_state()
        return self._state


_numpy_state = _NumpyState()


def capture(device: Device, python: bool = True) -> RandomState:
    states = [to_bytes(generator.get_state()) for generator in device.generators]
    return RandomState(states, random.getstate(), _numpy_state()) if python else RandomState(states)


def restore(device: Device, state: RandomState) -> None:
    for generator, data in zip(device.generators, state.torch, strict=False):
        generator.set_state(from_bytes(data))
    if state.python is not None:
        random.setstate(state.python)
        np.random.set_state(state.numpy)


def draw_seed() -> int:
    """A seed that follows from torch's random state and does not advance it."""
    return seed_from(to_bytes(torch.get_rng_state()))


def seed_from(*states: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(states), digest_size=7).digest())


@contextlib.contextmanager
def preserved(device: Device, python: bool) -> Iterator[None]:
    states = [generator.get_state() for generator in device.generators]
    others = (random.getstate(), np.random.get_state()) if python else None
    try:
        yield
    finally:
        for generator, state in zip(device.generators, states, strict=True):
            generator.set_state(state)
        if others is not None:
            random.setstate(others[0])
            np.random.set_state(others[1])


def stream_seed(key: Sequence[int]) -> int:
    return seed_from(repr(tuple(key)).encode())


def start_stream(device: Device, key: Sequence[int], python: bool) -> None:
    seed = stream_seed(key)
    for generator in device.generators:
        generator.manual_seed(seed)
    if python:
        random.seed(seed)
        np.random.seed(seed % 2**32)


def one_draw_later(device: Device, state: RandomState) -> list[Tensor]:
    """Only the generator that the model draws from moves on."""
    restore(device, state)
    torch.empty(1, device=device.torch).random_()
    return [generator.get_state() for generator in device.generators]


def python_random() -> object:
    """Changes with each draw from Python's or NumPy's global generator."""
    numpy = _numpy_state()
    python = ctypes.string_at(id(_PYTHONS) + _HEADER, _PYTHONS_BYTES), _PYTHONS.gauss_next  # `getstate` is far slower
    return python, numpy[1].tobytes(), numpy[2:]


class PythonRandom:
    """Python's and NumPy's global generators as they are now, for a check that each microbatch repeats."""

    def __init__(self) -> None:
        self._python, self._numpy, self._seen = random.getstate(), _numpy_state(), python_random()

    def moved(self) -> bool:
        return python_random() != self._seen

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
