"""Streams and events that behave like CUDA's at their worst. `late.py` puts tensors on them.

Nothing that is queued runs until the host waits for it, or has been idle for a while. Then the streams
take turns in a seeded order of priority, which changes each time, and stop as soon as the host can go on.
"""

import atexit
import collections
import contextlib
import math
import random
import threading
import time
from types import SimpleNamespace

import torch


class DeviceFault(BaseException):
    """Not an Exception, so that nothing in the runtime can absorb it."""


class Stream:
    def __init__(self, _=None):
        self.tasks = collections.deque()
        GPU.streams.append(self)

    def add(self, run=lambda: None, ready=lambda: True):
        self.tasks.append((ready, run))
        GPU.last_launch = time.monotonic()

    def wait_event(self, event):
        self.add(ready=event.query)

    def event(self):
        event = Event()
        event.record(self)
        return event


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream):
        stream.add(lambda: setattr(self, "time", time.perf_counter()))

    def query(self):
        return self.time is not None

    def synchronize(self):
        GPU.run_until(self.query)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise DeviceFault("both events must be completed before the time between them is taken")
        return (end.time - self.time) * 1e3


class Gpu:
    """What swaprt uses of `torch.cuda`."""

    Stream, Event = Stream, Event

    limit = 60  # seconds, after which a wait is taken for a hang

    def __init__(self):
        self.streams, self.default_generators = [], {1: torch.Generator()}
        self.random, self.patience, self.last_launch = random.Random(0), math.inf, 0.0
        self.on_thread = lambda: None
        self._local, self._wake = threading.local(), threading.Event()
        self._awaited, self._fault = {}, None

    def init(self):
        self.compute = Stream()
        self._stopped, thread = False, threading.Thread(target=self._work, daemon=True)
        thread.start()
        atexit.register(self._stop, thread)

    def _stop(self, thread):
        """Python would end the thread inside torch, which aborts the process."""
        self._stopped = True
        self._wake.set()
        thread.join(self.limit)

    def set_device(self, _):
        self.on_thread()

    def current_stream(self, _=None):
        return getattr(self._local, "stream", self.compute)

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = outer

    def synchronize(self, _=None):
        events = [stream.event() for stream in self.streams]
        self.run_until(lambda: all(event.query() for event in events))

    def is_idle(self):
        return not any(stream.tasks for stream in self.streams)

    def empty_cache(self):
        pass

    def mem_get_info(self, _):
        return 8 << 30, 8 << 30

    def memory_allocated(self, _):
        return 0

    max_memory_allocated = memory_allocated

    def get_device_properties(self, _):
        return SimpleNamespace(uuid="late")

    def run_until(self, condition):
        if not condition():
            done = threading.Event()
            self._awaited[done] = condition
            self._wake.set()
            if not done.wait(self.limit):
                raise DeviceFault("the device never got there")
        self.last_launch = time.monotonic()
        if self._fault is not None:
            fault, self._fault = self._fault, None
            raise DeviceFault(f"an operation failed on the device: {fault!r}") from fault

    def _wanted(self):
        for done, condition in list(self._awaited.items()):
            if condition():
                del self._awaited[done]
                done.set()
        return bool(self._awaited) or (time.monotonic() > self.last_launch + self.patience and not self.is_idle())

    def _work(self):
        while not self._stopped:
            self._wake.wait(min(self.patience, 1.0))
            self._wake.clear()
            if not self._wanted():
                continue
            order = self.random.sample(self.streams, len(self.streams))
            while self._wanted() and not self._stopped:
                order += self.streams[len(order) :]
                stream = next((stream for stream in order if stream.tasks and stream.tasks[0][0]()), None)
                if stream is None:
                    time.sleep(2e-4)  # a peer is behind
                    continue
                try:
                    stream.tasks.popleft()[1]()
                except BaseException as fault:
                    self._fault = self._fault or fault


GPU = Gpu()
