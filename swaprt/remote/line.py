"""The connection between a script's process and one worker. It carries pickles, so each message is signed.

A signature covers the job's key, a number that both ends have drawn, the direction and the message's position. So a
message cannot be forged, nor replayed on this line or on another.
"""

from __future__ import annotations

import hmac
import secrets
import socket
from multiprocessing.connection import Connection

from swaprt.errors import LinkError

_DIGEST, _NONCE = 32, 16
GREETING_SECONDS = 10.0
LONGEST_GREETING = 256


class Line:
    def __init__(self, connected: socket.socket, key: bytes, leads: bool) -> None:
        """It raises an OSError, an EOFError or a `LinkError` unless the other end has the key."""
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(True)
        self._connection, own = Connection(connected.detach()), secrets.token_bytes(_NONCE)
        self._leads, self._sent, self._received = leads, 0, 0
        self._connection.send_bytes(own)
        theirs = self._greeting()
        self._key = hmac.digest(key, own + theirs if leads else theirs + own, "sha256")
        self.send(b"")
        self._opened(self._greeting())

    def _greeting(self) -> bytes:
        if not self._connection.poll(GREETING_SECONDS):
            raise TimeoutError
        return self._connection.recv_bytes(LONGEST_GREETING)

    def _signature(self, from_the_script: bool, position: int, message: bytes | memoryview) -> bytes:
        signer = hmac.new(self._key, b"%d %d " % (from_the_script, position), "sha256")
        signer.update(message)
        return signer.digest()

    def send(self, message: bytes) -> None:
        self._sent += 1
        self._connection.send_bytes(self._signature(self._leads, self._sent, message) + message)

    def receive(self) -> memoryview:
        return self._opened(self._connection.recv_bytes())

    def _opened(self, signed: bytes) -> memoryview:
        self._received += 1
        message = memoryview(signed)[_DIGEST:]
        if not hmac.compare_digest(signed[:_DIGEST], self._signature(not self._leads, self._received, message)):
            raise LinkError("A message has come that is not signed with this job's key. It was not opened.")
        return message

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()
