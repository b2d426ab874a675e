"""Ordered streams of byte strings over gloo, whose receives must be posted before a length is known."""

from __future__ import annotations

import ctypes
import struct
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from swaprt.comm.groups import Group, Work

FRAME = 48 << 10  # a longer string comes in two parts
AHEAD = 16  # strings whose receives are posted at once
_LENGTH = struct.Struct("<Q")


class Headers:
    """One ordered stream of byte strings from and to one peer."""

    def __init__(self, group: Group, wait: Callable[[Work, int], None], peer: int, tag: int, frame: int) -> None:
        """The tag after `tag` carries the rest of a long string."""
        self._group, self._wait, self._peer, self._tag, self._frame = group, wait, peer, tag, frame
        self._posted: deque[tuple[Work, Tensor]] = deque()
        self._spare: list[Tensor] = []
        self.announced = 0  # strings that will come and have no receive yet

    def send(self, data: bytes) -> list[tuple[Work, Tensor]]:
        whole = torch.frombuffer(bytearray(_LENGTH.pack(len(data)) + data), dtype=torch.uint8)
        send = self._group.send
        if _LENGTH.size + len(data) <= self._frame:
            return [(send([whole], self._peer, self._tag), whole)]
        return [
            (send([part], self._peer, self._tag + i), part)
            for i, part in enumerate((whole[: self._frame], whole[self._frame :]))
        ]

    def post(self, ahead: int) -> None:
        """gloo moves nothing until the receive is posted."""
        while self.announced and len(self._posted) < ahead:
            frame = self._spare.pop() if self._spare else torch.empty(self._frame, dtype=torch.uint8, device="cpu")
            self._posted.append((self._group.recv([frame], self._peer, self._tag), frame))
            self.announced -= 1

    def expect(self, count: int) -> None:
        """Have receives posted for at least the next `count` strings."""
        if len(self._posted) < count:
            self.announced = max(self.announced, count - len(self._posted))
            self.post(max(AHEAD, count))

    def read(self) -> bytes:
        self.expect(1)
        work, frame = self._posted.popleft()
        self._wait(work, self._peer)
        (length,) = _LENGTH.unpack(ctypes.string_at(frame.data_ptr(), _LENGTH.size))
        data = ctypes.string_at(frame.data_ptr() + _LENGTH.size, min(length, self._frame - _LENGTH.size))
        self._spare.append(frame)
        if length > len(data):
            rest = torch.empty(length - len(data), dtype=torch.uint8, device="cpu")
            self._wait(self._group.recv([rest], self._peer, self._tag + 1), self._peer)
            data += ctypes.string_at(rest.data_ptr(), len(rest))
        if len(self._posted) < AHEAD // 4:
            self.post(AHEAD)
        return data
