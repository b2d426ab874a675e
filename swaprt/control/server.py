"""The coordinator's socket: authentication, size limits, and one answer for each request id."""

from __future__ import annotations

import contextlib
import logging
import queue
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import zmq
import zmq.utils.z85

from swaprt.control.messages import MAX_BYTES, VERSION, Reply, Request, decode, encode
from swaprt.errors import ControlError, SwaprtError

REMEMBERED = 256  # answers kept for retries
REPEATABLE = ("heartbeat", "status")  # these are simply carried out again
TICK_MS = 1000

log = logging.getLogger("swaprt")


class Server:
    """Calls `handle(op, body)` on its own thread. A handler that needs time returns a `Future`."""

    def __init__(self, key: str, bind: str, handle: Callable[[str, Any], object], tick: Callable[[], None]) -> None:
        self._handle, self._tick = handle, tick
        self._public = zmq.curve_public(key.encode())
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._socket = self._context.socket(zmq.ROUTER)
        for option, value in (
            (zmq.CURVE_SERVER, 1),
            (zmq.CURVE_SECRETKEY, key.encode()),
            (zmq.MAXMSGSIZE, MAX_BYTES + 1024),  # room for the cipher's framing
            (zmq.ROUTER_MANDATORY, 1),
            (zmq.ROUTER_HANDOVER, 1),
            (zmq.SNDTIMEO, 100),
            (zmq.RCVHWM, 16),
        ):
            self._socket.setsockopt(option, value)
        self._socket.bind(f"tcp://{bind}:*")
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._answers: OrderedDict[str, bytes] = OrderedDict()
        self._waiting: dict[str, bytes] = {}  # by request id: who asked last
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="swaprt-coordinator", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call_soon(self, task: Callable[[], object] | None) -> None:
        """Run `task` on the server's thread. Any thread may call this."""
        self._tasks.put(task)
        with contextlib.suppress(OSError):
            self._wake.send(b"!")

    def close(self) -> None:
        if self._thread.is_alive():
            self.call_soon(None)
            self._thread.join()
        self._context.destroy()
        self._wake.close()
        self._woken.close()

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._zap, self._socket, self._woken.fileno()):
            poller.register(source, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(TICK_MS))
            try:
                if self._zap in ready:
                    self._authenticate()
                if self._socket in ready:
                    self._receive()
                if self._woken.fileno() in ready:
                    self._woken.recv(1)
                    if (task := self._tasks.get()) is None:
                        return
                    task()
                self._tick()
            except Exception:
                log.exception("The coordinator hit an error and goes on.")

    def _authenticate(self) -> None:
        version, sequence, _, _, _, mechanism, *credentials = self._zap.recv_multipart()
        known = mechanism == b"CURVE" and zmq.utils.z85.encode(credentials[0]) == self._public
        self._zap.send_multipart([version, sequence, b"200" if known else b"400", b"", b"", b""])

    def _receive(self) -> None:
        sender, *frames = self._socket.recv_multipart()
        identifier = ""
        try:
            if len(frames) != 1 or len(frames[0]) > MAX_BYTES:
                raise ControlError(f"A request must be one frame of at most {MAX_BYTES} bytes.")
            request = decode(frames[0], Request)
            identifier = request.id[:64]
            if request.version != VERSION:
                raise ControlError(
                    f"This job speaks protocol {VERSION}, not {request.version}. Use its swaprt release."
                )
        except ControlError as error:
            self._send(sender, encode(Reply(VERSION, identifier, str(error), "ControlError")))
            return
        if identifier in self._answers:
            self._send(sender, self._answers[identifier])
            return
        known, self._waiting[identifier] = identifier in self._waiting, sender
        if known:
            return
        future: Future[Any] = Future()
        try:
            result = self._handle(request.op, request.body)
        except Exception as error:
            future.set_exception(error)
        else:
            if isinstance(result, Future):
                result.add_done_callback(lambda _: self.call_soon(lambda: self._answer(request.op, identifier, result)))
                return
            future.set_result(result)
        self._answer(request.op, identifier, future)

    def _answer(self, op: str, identifier: str, future: Future[Any]) -> None:
        error = future.exception()
        data = b"" if error else encode(Reply(VERSION, identifier, future.result()))
        if len(data) > MAX_BYTES:
            error = ControlError(f"The answer is over the limit of {MAX_BYTES} bytes. Ask for less.")
        if error is not None:
            text = str(error) if isinstance(error, SwaprtError) else f"The coordinator could not do that: {error!r}"
            data = encode(Reply(VERSION, identifier, text, type(error).__name__))
        if op not in REPEATABLE:
            self._answers[identifier] = data
            while len(self._answers) > REMEMBERED or sum(map(len, self._answers.values())) > 2 * MAX_BYTES:
                self._answers.popitem(last=False)
        self._send(self._waiting.pop(identifier), data)

    def _send(self, receiver: bytes, data: bytes) -> None:
        with contextlib.suppress(zmq.ZMQError):  # it has gone, or does not read
            self._socket.send_multipart([receiver, data])
