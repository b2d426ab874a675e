"""The asking end of the control protocol. One thread may use a channel at a time."""

from __future__ import annotations

import os
import secrets
import time
import weakref
from typing import Any

import zmq

from swaprt import errors
from swaprt.control.messages import MAX_BYTES, VERSION, Reply, Request, decode, encode
from swaprt.control.registry import Address
from swaprt.errors import ControlError

RETRY_SECONDS = 2.0
_GONE = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED  # the second is a connection that could not be made
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


class Channel:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        try:
            public, secret = address.keys
        except (ValueError, zmq.ZMQError):
            raise ControlError(f"The key of job {address.name} is damaged.") from None
        for option, value in (
            (zmq.CURVE_SERVERKEY, public),
            (zmq.CURVE_PUBLICKEY, public),
            (zmq.CURVE_SECRETKEY, secret),
            (zmq.LINGER, 0),
            (zmq.SNDTIMEO, 0),
            (zmq.MAXMSGSIZE, MAX_BYTES + 1024),
        ):
            self._socket.setsockopt(option, value)
        self._events: zmq.Socket[bytes] = self._socket.get_monitor_socket(_GONE | _REFUSED)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._events, zmq.POLLIN)
        self._socket.connect(address.endpoint)
        self._closing = weakref.finalize(self, _close, self._socket, self._events, os.getpid())
        self._closing.atexit = False

    def close(self) -> None:
        self._closing()

    def ask(self, op: str, body: object, timeout: float) -> Any:
        request = Request(VERSION, secrets.token_hex(12), op, body)
        data = encode(request)
        if len(data) > MAX_BYTES:
            raise ControlError(f"This {op} request takes {len(data)} bytes, and the limit is {MAX_BYTES}.")
        deadline, resend, failures = time.monotonic() + timeout, 0.0, 0
        while (now := time.monotonic()) < deadline:
            if now >= resend:
                resend = now + RETRY_SECONDS
                try:
                    self._socket.send(data)
                except zmq.Again:
                    failures += 1
            ready = dict(self._poller.poll(1 + int(1000 * (min(deadline, resend) - now))))
            if self._socket in ready:
                reply = decode(self._socket.recv(), Reply)
                if reply.id == request.id and reply.error:
                    raise errors.by_name(reply.error)(str(reply.body))
                if reply.id == request.id:
                    return reply.body
            elif self._events in ready:
                self._events.recv_multipart()
                failures += 1
            if failures >= 5:
                raise ControlError(f"Job {self.address.name} has ended, or does not accept this key.")
        raise ControlError(f"Job {self.address.name} did not answer the {op} request within {timeout:g} s.")


def _close(socket: zmq.Socket[bytes], events: zmq.Socket[bytes], pid: int) -> None:
    """In this order, also for a channel that is only dropped. An event that nobody takes would block all sockets."""
    if os.getpid() == pid:
        socket.disable_monitor()
        events.close(linger=0)
        socket.close()
