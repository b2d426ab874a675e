"""Messages between ranks: a header of plain data, and tensors.

Headers go over gloo, so that reading one never stalls a GPU. Tensors go over the `Wire`, except that
a few small ones on the host ride in the header, which halves the number of messages.

A link between GPUs takes memory for good, so only those that a plan needs are opened. Between other ranks, tensors ride
in the header too, through the host's memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.comm import layouts
from swaprt.comm.failures import is_out_of_memory
from swaprt.comm.groups import Groups, Work
from swaprt.comm.headers import FRAME, Headers
from swaprt.comm.layouts import Layout
from swaprt.comm.wire import Wire
from swaprt.control.messages import Heartbeat
from swaprt.devices.device import Device
from swaprt.errors import LinkError, PeerLeftError
from swaprt.support import tree

INLINE = 512 << 10  # on CPUs. A second message would wait for the busy sender's background thread to get a core.
SCALAR = 16  # bytes. A host tensor this small rides in the header even between GPUs, which it would stall.
MAX_PENDING = 8  # sends to one peer
_MESSAGES, _EXCHANGES = 0, 2  # gloo tags
_FROM_THE_DEVICE = re.compile(r"NCCL (communicator|error)|CUDA error|nccl\w+Error")
_FROM_THE_PEER = re.compile(r"ncclRemoteError|remote process exited|Connection (closed|reset|refused)")


class Header(NamedTuple):
    label: str  # what the message is, which the receiver checks
    data: Any
    layouts: Sequence[Layout | None]  # of its tensors
    inline: Sequence[bytes | None]  # the contents of those that do not go over the wire


class Message(NamedTuple):
    data: Any
    tensors: list[Any]  # None where the sender had none


class Incoming:
    """A message that is expected."""

    def __init__(self, peer: int, label: str, sent_before: int) -> None:
        self.peer, self.label, self.sent_before = peer, label, sent_before
        self.header: Header | None = None  # once it has been read
        self.buffers: list[Tensor] = []
        self.works: list[Work] = []


class Transport:
    def __init__(self, rank: int, size: int, device: Device, state: Heartbeat, groups: Groups) -> None:
        self.rank, self.size, self.device, self._state, self.groups = rank, size, device, state, groups
        self.inline = -1 if device.asynchronous else INLINE
        self._failed, self._timed, host = False, True, None
        if size > 1:
            with self.blaming(None), device.starting_polite_threads():
                host, self.wire = groups.make("headers", rank, range(size)), Wire(rank, size, device.torch, groups)
        peers, wait = range(size), self.wait_on_host
        self._messages = [Headers(host, wait, peer, _MESSAGES, FRAME + max(self.inline, 0)) for peer in peers]
        self._exchanges = [Headers(host, wait, peer, _EXCHANGES, FRAME) for peer in peers]
        self._unread: dict[int, deque[Incoming]] = defaultdict(deque)
        self._sending: dict[int, deque[tuple[int, list[tuple[Work, Tensor]]]]] = defaultdict(deque)
        self._tails: list[tuple[Work, Tensor, int]] = []  # of long headers: only a peer that reads one takes it
        self._sent = 0
        self._warm: set[tuple[int, int]] = set()
        self._teams: set[tuple[int, ...]] = set()

    @contextlib.contextmanager
    def blaming(self, peer: int | None) -> Iterator[None]:
        """For calls that may block on `peer`, as the first use of a link does."""
        self._state.waiting = self._timed
        try:
            yield
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        finally:
            self._state.waiting = False

    @contextlib.contextmanager
    def unhurried(self) -> Iterator[None]:
        """However long a wait in this context takes, the coordinator sees no stall in it."""
        outer, self._timed = self._timed, False
        try:
            yield
        finally:
            self._timed = outer

    def _lost(self, peer: int | None, error: Exception) -> BaseException:
        """The exception for a transfer that failed."""
        doing, text = self._state.activity or "swaprt.init()", str(error)
        own = _FROM_THE_DEVICE.search(text) and not _FROM_THE_PEER.search(text)
        if not own and is_out_of_memory(error):
            return error
        self._failed = True
        if own:
            link = "the other ranks" if peer is None else f"rank {peer}"
            remedy = "Run swaprt doctor with NCCL_DEBUG=WARN to see more."
            if "out of memory" in text:
                remedy = "NCCL needs memory outside torch's allocator: lower memory_budget."
            return LinkError(f"Rank {self.rank} could not use its link to {link} in {doing}. {remedy}\n{text}")
        return PeerLeftError(
            f"{'Another rank' if peer is None else f'Rank {peer}'} left the job while rank {self.rank} was in "
            f"{doing}. Every rank must make the same pipeline calls."
        )

    def close(self, failed: bool) -> None:
        self.groups.close(failed or self._failed)

    def wait(self, work: Work, peer: int | None) -> None:
        """For a work of the wire's. On a GPU it is the current stream that waits."""
        if not self.device.asynchronous:
            return self.wait_on_host(work, peer)
        with self.blaming(peer):
            work.wait()

    def wait_on_host(self, work: Work, peer: int | None) -> None:
        self._state.waiting = self._timed
        try:
            self.groups.blocking(work.wait)
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        finally:
            self._state.waiting = False

    # Messages. Every rank sends and receives in one global order.

    def announce(self, peer: int, count: int) -> None:
        """Say that `count` messages will come, so that their headers can arrive while this rank computes."""
        self._messages[peer].announced += count  # they are posted while this rank waits for the first

    def send(
        self,
        peer: int,
        label: str,
        data: object = None,
        tensors: Sequence[Tensor | None] = (),
        sizes: Sequence[int] | None = None,
    ) -> None:
        """If the receiver relies on `sizes`, a tensor that is None travels as that many zeros.

        If this runs out of memory, nothing has been sent.
        """
        packed: list[tuple[Any, Layout | None]] = [
            (None, None) if tensor is None else layouts.dense(tensor) for tensor in tensors
        ]
        scalar = SCALAR if sizes is None else -1
        if sizes is None:
            sizes = [0 if tensor is None else tensor.nbytes for tensor, _ in packed]
        small = sum(sizes) <= self.inline
        if not self.is_linked(peer):
            packed, small = [(None if t is None else t.cpu(), layout) for t, layout in packed], True
        inline = [
            ctypes.string_at(t.data_ptr(), t.nbytes)
            if t is not None and t.is_cpu and (small or t.nbytes <= scalar)
            else None
            for t, _ in packed
        ]
        header = tree.pack_quickly(Header(label, data, [layout for _, layout in packed], inline))
        payloads = [
            self._zeros(size) if tensor is None else layouts.as_bytes(tensor).to(self.device.torch)
            for (tensor, _), size, carried in zip(packed, sizes, inline, strict=True)
            if size and carried is None and not small
        ]
        try:
            works = self._messages[peer].send(header)
            if len(works) > 1:
                self._tails.append((*works.pop(), peer))
            works += [(self.wire.send(flat, peer), flat) for flat in payloads]
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        self._sent += 1
        self._sending[peer].append((self._sent, works))
        if len(self._sending[peer]) > MAX_PENDING:
            self._retire(peer, self._sending[peer][0][0])

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.device.torch)

    def expect(self, peer: int, label: str) -> Incoming:
        """The next message from `peer`. `post` follows, before any other transfer."""
        incoming = Incoming(peer, label, self._sent)
        self._unread[peer].append(incoming)
        try:  # the sender may wait for this message to be taken long before this rank reads it
            self._messages[peer].expect(len(self._unread[peer]))
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        return incoming

    def post(self, incoming: Incoming, sizes: Sequence[int] | None = None) -> None:
        """Post its receives. Without `sizes` this waits for its header. If it runs out of memory, call it again."""
        peer = incoming.peer
        if sizes is None:
            header = self._read_header(incoming)
            pairs = zip(header.layouts, header.inline, strict=True)
            sizes = [layouts.size_of(Layout(*layout)) if layout and carried is None else 0 for layout, carried in pairs]
            on_wire = any(layout and carried is None for layout, carried in zip(*header[2:], strict=True))
        else:
            on_wire = sum(sizes) > self.inline
        if on_wire:
            with self.blaming(peer), self.device.beside_compute():
                incoming.buffers = [torch.empty(size, dtype=torch.uint8, device=self.device.torch) for size in sizes]
                incoming.works = [self.wire.receive(buffer, peer) for buffer in incoming.buffers if len(buffer)]

    def _read_header(self, incoming: Incoming) -> Header:
        peer = incoming.peer
        try:
            while incoming.header is None:
                self._unread[peer].popleft().header = Header(*tree.unpack(self._messages[peer].read()))
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        if incoming.header.label != incoming.label:
            raise LinkError(
                f"Rank {self.rank} expected {incoming.label}, but rank {peer} sent {incoming.header.label}."
            )
        return incoming.header

    def finish(self, incoming: Incoming) -> Message:
        """On a GPU it is the compute stream that waits for the tensors."""
        header = self._read_header(incoming)
        for work in incoming.works:
            self.wait(work, incoming.peer)
        for buffer in incoming.buffers:
            self.device.hand_to_compute(buffer)
        self._retire(incoming.peer, incoming.sent_before)  # the peer took those before it sent this
        tensors: list[Tensor | None] = []
        for position, (layout, carried) in enumerate(zip(header.layouts, header.inline, strict=True)):
            if layout is None:
                tensors.append(None)
                continue
            layout = Layout(*layout)
            if carried is None:
                tensor = layouts.from_bytes(incoming.buffers[position], layout)
            else:
                tensor = layouts.empty(layout, torch.device("cpu"))
                ctypes.memmove(tensor.data_ptr(), carried, tensor.nbytes)
                tensor = tensor if layout.on_host else self.device.upload(tensor)
            tensors.append(layouts.finish(tensor, layout, self.device))
        return Message(header.data, tensors)

    def take(self, peer: int, label: str) -> Message:
        incoming = self.expect(peer, label)
        self.post(incoming)
        return self.finish(incoming)

    def tell_all(self, source: int, label: str, data: object = None, tensors: Sequence[Tensor] = ()) -> Message:
        """A message from `source` to every other rank, with no further link. All call this, and then `flush`."""
        peers, everyone = [rank for rank in range(self.size) if rank != source], tuple(range(self.size))
        if self.size <= 2 or not self.device.link_bytes:
            self.warm((source, peer) for peer in peers)
            for peer in peers if self.rank == source else ():
                self.send(peer, label, data, tensors)
            return Message(data, list(tensors)) if self.rank == source else self.take(source, label)
        self.form_team(everyone)
        packed = list(map(layouts.dense, tensors))
        described, on_host = [layout for _, layout in packed], [t if t.is_cpu else None for t, _ in packed]
        for peer in peers if self.rank == source else ():
            self.send(peer, label, (data, described), on_host)
        if self.rank != source:
            (data, described), on_host = self.take(source, label)
        self.flush()
        arrived = []
        for position, (given, tensor) in enumerate(zip(described, on_host, strict=True)):
            layout = Layout(*given)
            if tensor is None:
                tensor = packed[position][0] if self.rank == source else layouts.empty(layout, self.device.torch)
                if tensor.numel():
                    with self.blaming(None):
                        self.wait(self.wire.broadcast(layouts.as_bytes(tensor), source, everyone), None)
            arrived.append(layouts.finish(tensor, layout, self.device))
        return Message(data, list(tensors) if self.rank == source else arrived)

    def _retire(self, peer: int, through: int) -> None:
        sending = self._sending[peer]
        while sending and sending[0][0] <= through:
            header, *payloads = sending.popleft()[1]
            self.wait_on_host(header[0], peer)
            for work, _ in payloads:
                self.wait(work, peer)

    def flush(self) -> None:
        """Wait for every send."""
        for peer in self._sending:
            self._retire(peer, self._sent)
        while self._tails:
            work, _, peer = self._tails.pop()
            self.wait_on_host(work, peer)

    def warm(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Open links before a step needs them: the first use of one blocks the host. Every rank gives all pairs."""
        activity = self._state.activity
        for pair in sorted({(min(pair), max(pair)) for pair in pairs} - self._warm):
            self._warm.add(pair)
            if self.rank in pair:
                peer = sum(pair) - self.rank
                self._state.activity = f"{activity}, opening the link to rank {peer}"
                self.device.release_cache()
                with self.blaming(peer), self.device.starting_polite_threads():
                    self.wire.open(peer)
                byte = self._zeros(1)
                for sender in pair:  # NCCL connects each direction by itself
                    with self.blaming(peer):
                        post = self.wire.send if self.rank == sender else self.wire.receive
                        self.wait(self.groups.blocking(functools.partial(post, byte, peer)), peer)
                with self.blaming(peer):
                    self.device.wait_for(self.device.mark())
        self._state.activity = activity

    def warm_if_free(self, pairs: Iterable[tuple[int, int]]) -> None:
        """For traffic that is no part of a plan. Every rank gives all pairs."""
        if not self.device.link_bytes:
            self.warm(pairs)

    def is_linked(self, peer: int) -> bool:
        return (min(self.rank, peer), max(self.rank, peer)) in self._warm

    def form_team(self, ranks: tuple[int, ...]) -> None:
        """Prepare sums among `ranks`, while no transfer is under way. Every rank calls this, in the same order."""
        if ranks not in self._teams:
            self._teams.add(ranks)
            if self.rank in ranks:
                self.device.release_cache()
                with self.blaming(None), self.device.starting_polite_threads():
                    self.wire.form_team(ranks)
                    number = torch.zeros(1, device=self.device.torch)
                    self.wait(self.groups.blocking(lambda: self.wire.sum(number, ranks)), None)

    def open_usual_links(self) -> None:
        """Those that nearly every plan needs, so that they have their memory before the weights come."""
        self.warm(itertools.pairwise(range(self.size)))
        if self.size > 1 and self.inline < 0:
            self.form_team(tuple(range(self.size)))

    # Exchanges. Every rank takes part, with no message under way.

    def exchange(self, mine: bytes) -> Sequence[tuple[bytes, int]]:
        """What every rank says, in order, each with the number of ranks in a row that say it.

        Two ranks just swap. More go through rank 0, and as they mostly agree, its answer does not grow with them.
        """
        peers = range(1, self.size) if self.rank == 0 else range(1)
        speaks_first = self.rank != 0 or self.size == 2
        sends: list[tuple[Work, Tensor, int]] = []

        def send(peer: int, data: bytes) -> None:
            with self.blaming(peer):
                sends.extend((work, part, peer) for work, part in self._exchanges[peer].send(data))

        for peer in peers:
            with self.blaming(peer):
                self._exchanges[peer].expect(1)
            if speaks_first:
                send(peer, mine)
        heard = []
        for peer in peers:
            with self.blaming(peer):
                heard.append(self._exchanges[peer].read())
        if self.rank and self.size > 2:
            runs = tree.unpack(heard[0])
        else:
            heard.insert(self.rank, mine)
            runs = [(said, len(list(same))) for said, same in itertools.groupby(heard)]
        if not speaks_first:
            answer = tree.pack_quickly(runs)
            for peer in peers:
                send(peer, answer)
        for work, _, peer in sends:
            self.wait_on_host(work, peer)
        self._state.progress += 1
        return runs

    def gather(self, numbers: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Every rank's vector, without a visit to the host."""
        self.form_team(tuple(range(self.size)))
        padded = numbers.new_zeros(max(1, *lengths))
        padded[: len(numbers)] = numbers
        gathered = [torch.empty_like(padded) for _ in lengths]
        with self.blaming(None):
            self.wait(self.wire.gather(gathered, padded), None)
        return [vector[:length] for vector, length in zip(gathered, lengths, strict=True)]
