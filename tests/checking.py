"""A wire that holds gloo to NCCL's rules, so that tests on a CPU fail where a GPU would hang or scramble data.

All operations of a rank go through one queue, and each blocks it until the peer's matching operation is
at the head of its own. A received tensor holds garbage until its work is waited for.
"""

import queue
import threading

import torch

from swaprt.comm.wire import Wire

SEND, RECEIVE = 1, 2
DTYPES = [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64]


class BrokenRule(BaseException):
    """Not an Exception, so that nothing in the runtime can absorb it."""


def require(condition, rule):
    if not condition:
        raise BrokenRule(rule)


class CheckedWork:
    def __init__(self, wire, run, complete):
        self.wire, self.run, self.complete = wire, run, complete
        self.done, self.error = threading.Event(), None

    def wait(self):
        require(self in self.wire.unwaited, "a work was waited for twice")
        self.wire.unwaited.remove(self)
        require(self.done.wait(self.wire.patience), "no peer matched this operation: NCCL would hang")
        if self.error is not None:
            raise self.error
        self.complete()


class CheckingWire(Wire):
    patience = 120

    def __init__(self, *args):
        super().__init__(*args)
        self.unwaited, self.transfers = set(), 0
        self._queue, self._thread = queue.SimpleQueue(), threading.current_thread()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            work = self._queue.get()
            try:
                work.run()
            except BaseException as error:
                work.error = error
            work.done.set()
            del work

    def _issue(self, tensor, run, complete):
        require(threading.current_thread() is self._thread, "operations must come from one thread")
        require(tensor.is_contiguous(), "tensors must be contiguous")
        require(tensor.dtype in DTYPES, f"{tensor.dtype} may not be mapped")
        work = CheckedWork(self, run, complete)
        self.unwaited.add(work)
        self._queue.put(work)
        return work

    def _match(self, kind, tensor, peer):
        mine = torch.tensor([kind, tensor.numel(), DTYPES.index(tensor.dtype)])
        theirs = torch.empty_like(mine)
        link, end = self._links[peer], int(peer > self._rank)
        for work in (link.send([mine], end, 1), link.recv([theirs], end, 1)):
            work.wait()
        require(theirs[0] != kind, "both peers send first, or both receive first")
        require(torch.equal(mine[1:], theirs[1:]), "the two sides differ in size or dtype")

    def send(self, tensor, peer):
        self.transfers += 1
        copy = tensor.clone()

        def run():
            self._match(SEND, copy, peer)
            Wire.send(self, copy, peer).wait()

        return self._issue(tensor, run, lambda: require(torch.equal(tensor, copy), "a tensor changed before its wait"))

    def receive(self, tensor, peer):
        staged = torch.empty(tensor.shape, dtype=tensor.dtype)

        def run():
            self._match(RECEIVE, staged, peer)
            Wire.receive(self, staged, peer).wait()

        return self._issue(tensor.fill_(255), run, lambda: tensor.copy_(staged))

    def sum(self, tensor, ranks):
        staged = tensor.clone()
        return self._issue(tensor, lambda: Wire.sum(self, staged, ranks).wait(), lambda: tensor.copy_(staged))

    def broadcast(self, tensor, source, ranks):
        staged = tensor.clone()
        return self._issue(
            tensor, lambda: Wire.broadcast(self, staged, source, ranks).wait(), lambda: tensor.copy_(staged)
        )

    def gather(self, gathered, tensor):
        staged = [torch.empty_like(tensor) for _ in gathered]

        def complete():
            for target, source in zip(gathered, staged, strict=True):
                target.copy_(source)

        return self._issue(tensor, lambda: Wire.gather(self, staged, tensor).wait(), complete)
