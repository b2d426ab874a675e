"""Messages between ranks: a header of plain data, and tensors.

Headers go over gloo, so that reading one never stalls a GPU. Tensors go over the `Wire`, except that
a few small ones on the host ride in the header, which halves the number of messages.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import re
import struct
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from swaprt import tree
from swaprt.control.messages import Heartbeat
from swaprt.device import Device
from swaprt.errors import LinkError, PeerError
from swaprt.runtime import layouts
from swaprt.runtime.failures import is_out_of_memory
from swaprt.runtime.wire import Wire, Work, make_group

FRAME = 48 << 10  # a header's receive is posted before its length is known. A longer one comes in two parts.
INLINE = 512 << 10  # on CPUs. A second message would wait for the busy sender's background thread to get a core.
AHEAD = 16  # headers whose receives are posted at once
SCALAR = 16  # bytes. A host tensor this small rides in the header even between GPUs, which it would stall.
MAX_PENDING = 8  # sends to one peer
_MESSAGES, _AGREEMENTS = 0, 2  # gloo tags. The next one up carries the rest of a long header.
_LENGTH = struct.Struct("<Q")
_FROM_THE_DEVICE = re.compile(r"NCCL (communicator|error)|CUDA error|nccl\w+Error")
_FROM_THE_PEER = re.compile(r"ncclRemoteError|remote process exited|Connection (closed|reset|refused)")


class _Headers:
    """One ordered stream of byte strings from and to one peer."""

    def __init__(self, transport: Transport, peer: int, tag: int, frame: int) -> None:
        self._transport, self._peer, self._tag, self._frame = transport, peer, tag, frame
        self._posted: deque[tuple[Work, Tensor]] = deque()
        self._spare: list[Tensor] = []
        self.announced = 0  # strings that will come and have no receive yet

    def send(self, data: bytes) -> list[tuple[Work, Tensor]]:
        whole = torch.frombuffer(bytearray(_LENGTH.pack(len(data)) + data), dtype=torch.uint8)
        send = self._transport.host.send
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
            self._posted.append((self._transport.host.recv([frame], self._peer, self._tag), frame))
            self.announced -= 1

    def expect(self, count: int) -> None:
        """Have receives posted for at least the next `count` strings."""
        if len(self._posted) < count:
            self.announced = max(self.announced, count - len(self._posted))
            self.post(max(AHEAD, count))

    def read(self) -> bytes:
        self.expect(1)
        work, frame = self._posted.popleft()
        self._transport.wait(work, self._peer)
        (length,) = _LENGTH.unpack(ctypes.string_at(frame.data_ptr(), _LENGTH.size))
        data = ctypes.string_at(frame.data_ptr() + _LENGTH.size, min(length, self._frame - _LENGTH.size))
        self._spare.append(frame)
        if length > len(data):
            rest = torch.empty(length - len(data), dtype=torch.uint8, device="cpu")
            self._transport.wait(self._transport.host.recv([rest], self._peer, self._tag + 1), self._peer)
            data += ctypes.string_at(rest.data_ptr(), len(rest))
        if len(self._posted) < AHEAD // 4:
            self.post(AHEAD)
        return data


class Incoming:
    """A message whose receives have been posted."""

    def __init__(self, peer: int, sent_before: int) -> None:
        self.peer, self.sent_before = peer, sent_before
        self.header: Any = None  # (plain data, layouts, inline bytes), once it has been read
        self.buffers: list[Tensor] = []
        self.works: list[Work] = []


class Transport:
    def __init__(self, rank: int, size: int, device: Device, state: Heartbeat) -> None:
        self.rank, self.size, self.device, self._state = rank, size, device, state
        self.inline = -1 if device.asynchronous else INLINE
        if size > 1:
            with device.starting_polite_threads():
                self.host: Any = make_group("headers", rank, range(size))
                self.wire = Wire(rank, size, device.torch)
        self._messages = [_Headers(self, peer, _MESSAGES, FRAME + max(self.inline, 0)) for peer in range(size)]
        self._agreements = [_Headers(self, peer, _AGREEMENTS, FRAME) for peer in range(size)]
        self._unread: dict[int, deque[Incoming]] = defaultdict(deque)
        self._sending: dict[int, deque[tuple[int, list[tuple[Work, Tensor]]]]] = defaultdict(deque)
        self._tails: list[tuple[Work, Tensor, int]] = []  # of long headers: only a peer that reads one takes it
        self._sent = 0
        self._warm: set[tuple[int, int]] = set()
        self._teams: set[tuple[int, ...]] = set()

    @contextlib.contextmanager
    def blaming(self, peer: int | None) -> Iterator[None]:
        """For calls that may block on `peer`, as the first use of a link does."""
        self._state.waiting = True
        try:
            yield
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        finally:
            self._state.waiting = False

    def _lost(self, peer: int | None, error: Exception) -> BaseException:
        """The exception for a transfer that failed."""
        doing, text = self._state.activity or "swaprt.init()", str(error)
        if _FROM_THE_DEVICE.search(text) and not _FROM_THE_PEER.search(text):
            link = "the other ranks" if peer is None else f"rank {peer}"
            remedy = "Run swaprt doctor with NCCL_DEBUG=WARN to see more."
            if "out of memory" in text:
                remedy = "NCCL needs memory outside torch's allocator: lower memory_budget."
            return LinkError(f"Rank {self.rank} could not use its link to {link} in {doing}. {remedy}\n{text}")
        if is_out_of_memory(error):
            return error
        return PeerError(
            f"{'Another rank' if peer is None else f'Rank {peer}'} left the job while rank {self.rank} was in "
            f"{doing}. Every rank must make the same pipeline calls."
        )

    def close(self, failed: bool) -> None:
        if self.size > 1:
            self.wire.close(failed)

    def wait(self, work: Work, peer: int | None) -> None:
        self._state.waiting = True
        try:
            work.wait()
        except RuntimeError as error:
            raise self._lost(peer, error) from error
        finally:
            self._state.waiting = False

    # Messages. Every rank sends and receives in one global order.

    def announce(self, peer: int, count: int) -> None:
        """Say that `count` messages will come, so that their headers can arrive while this rank computes."""
        self._messages[peer].announced += count  # they are posted while this rank waits for the first

    def send(
        self, peer: int, data: Any, tensors: Sequence[Tensor | None] = (), sizes: Sequence[int] | None = None
    ) -> None:
        """If the receiver relies on `sizes`, a tensor that is None travels as that many zeros.

        If this runs out of memory, nothing has been sent.
        """
        packed = [(None, None) if tensor is None else layouts.dense(tensor) for tensor in tensors]
        scalar = SCALAR if sizes is None else -1
        if sizes is None:
            sizes = [0 if tensor is None else tensor.nbytes for tensor, _ in packed]
        small = sum(sizes) <= self.inline
        inline = [
            ctypes.string_at(t.data_ptr(), t.nbytes)
            if t is not None and t.is_cpu and (small or t.nbytes <= scalar)
            else None
            for t, _ in packed
        ]
        header = tree.pack_quickly([data, [layout for _, layout in packed], inline])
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

    def expect(self, peer: int) -> Incoming:
        """The next message from `peer`. `post` follows, before any other transfer."""
        incoming = Incoming(peer, self._sent)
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
            self._read_header(incoming)
            pairs = zip(*incoming.header[1:], strict=True)
            sizes = [layouts.size_of(layout) if layout and carried is None else 0 for layout, carried in pairs]
            on_wire = any(sizes) or None in incoming.header[2]
        else:
            on_wire = sum(sizes) > self.inline
        if on_wire:
            with self.blaming(peer), self.device.beside_compute():
                incoming.buffers = [torch.empty(size, dtype=torch.uint8, device=self.device.torch) for size in sizes]
                incoming.works = [self.wire.receive(buffer, peer) for buffer in incoming.buffers if len(buffer)]

    def _read_header(self, incoming: Incoming) -> None:
        try:
            while incoming.header is None:
                self._unread[incoming.peer].popleft().header = tree.unpack(self._messages[incoming.peer].read())
        except RuntimeError as error:
            raise self._lost(incoming.peer, error) from error

    def finish(self, incoming: Incoming) -> tuple[Any, list[Any]]:
        """The data and tensors of a message. On a GPU it is the compute stream that waits for them."""
        self._read_header(incoming)
        for work in incoming.works:
            self.wait(work, incoming.peer)
        for buffer in incoming.buffers:
            self.device.hand_to_compute(buffer)
        self._retire(incoming.peer, incoming.sent_before)  # the peer took those before it sent this
        data, described, inline = incoming.header
        tensors: list[Tensor | None] = []
        for position, layout in enumerate(described):
            if layout is None:
                tensors.append(None)
                continue
            if inline[position] is None:
                tensor = layouts.from_bytes(incoming.buffers[position], layout)
            else:
                tensor = layouts.empty(layout, "cpu")
                ctypes.memmove(tensor.data_ptr(), inline[position], tensor.nbytes)
            tensors.append(layouts.finish(tensor, layout, self.device))
        return data, tensors

    def take(self, peer: int) -> tuple[Any, list[Any]]:
        incoming = self.expect(peer)
        self.post(incoming)
        return self.finish(incoming)

    def _retire(self, peer: int, through: int) -> None:
        sending = self._sending[peer]
        while sending and sending[0][0] <= through:
            for work, _ in sending.popleft()[1]:
                self.wait(work, peer)

    def flush(self) -> None:
        """Wait for every send."""
        for peer in self._sending:
            self._retire(peer, self._sent)
        while self._tails:
            work, _, peer = self._tails.pop()
            self.wait(work, peer)

    def warm(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Open links before a step needs them: the first use of one blocks the host. Every rank gives all pairs."""
        activity = self._state.activity
        for pair in sorted({(min(pair), max(pair)) for pair in pairs} - self._warm):
            self._warm.add(pair)
            if self.rank in pair:
                peer = sum(pair) - self.rank
                self._state.activity = f"{activity}, opening the link to rank {peer}"
                self.device.release_cache()
                byte = self._zeros(1)
                for sender in pair:  # NCCL connects each direction by itself
                    with self.blaming(peer):
                        self.wait((self.wire.send if self.rank == sender else self.wire.receive)(byte, peer), peer)
                with self.blaming(peer):
                    self.device.wait_for(self.device.mark())
        self._state.activity = activity

    def form_team(self, ranks: tuple[int, ...]) -> None:
        """Prepare sums among `ranks`, while no transfer is under way. Every rank calls this, in the same order."""
        if ranks not in self._teams:
            self._teams.add(ranks)
            if self.rank in ranks:
                self.device.release_cache()
                with self.blaming(None), self.device.starting_polite_threads():
                    self.wire.form_team(ranks)
                    number = torch.zeros(1, device=self.device.torch)
                    self.wait(self.wire.sum(number, ranks), None)

    def open_usual_links(self) -> None:
        """Those that nearly every plan needs, so that they have their memory before the weights come."""
        self.warm(itertools.pairwise(range(self.size)))
        if self.size > 1 and self.inline < 0:
            self.form_team(tuple(range(self.size)))

    # Agreements. Every rank takes part, with no message under way.

    def exchange(self, note: Any) -> list[Any]:
        """Every rank's note, on every rank."""
        if self.size == 1:
            return [tree.unpack(tree.pack(note))]
        peers = range(1, self.size) if self.rank == 0 else range(1)
        # Two ranks just swap notes. More go through rank 0, so that the others' cost does not grow.
        speaks_first = self.rank != 0 or self.size == 2
        mine, sends, notes = tree.pack(note), [], []
        for peer in peers:
            with self.blaming(peer):
                self._agreements[peer].expect(1)
                sends += (
                    [(work, part, peer) for work, part in self._agreements[peer].send(mine)] if speaks_first else []
                )
        for peer in peers:
            with self.blaming(peer):
                notes.append(self._agreements[peer].read())
        if self.rank and self.size > 2:
            runs = tree.unpack(notes[0])
        else:
            notes.insert(self.rank, mine)
            # Ranks mostly say the same, so the answer to each does not grow with their number.
            runs = [(packed, len(list(same))) for packed, same in itertools.groupby(notes)]
        answer = b"" if speaks_first else tree.pack(runs)
        for peer in () if speaks_first else peers:
            with self.blaming(peer):
                sends += [(work, part, peer) for work, part in self._agreements[peer].send(answer)]
        for work, _, peer in sends:
            self.wait(work, peer)
        self._state.progress += 1
        return [note for packed, count in runs for note in [tree.unpack(packed)] * count]

    def exchange_numbers(self, note: Any, numbers: Tensor | None) -> tuple[list[Any], list[Tensor]]:
        """The same with a vector of float64 from each rank, which on a GPU never visits the host."""
        if numbers is None:
            numbers = torch.empty(0, dtype=torch.float64, device=self.device.torch)
        if self.size == 1:
            return self.exchange(note), [numbers]
        if self.inline >= 0:
            notes = self.exchange([note, numbers.tolist()])
            return [n for n, _ in notes], [torch.tensor(v, dtype=torch.float64, device="cpu") for _, v in notes]
        self.form_team(tuple(range(self.size)))
        notes = self.exchange([note, len(numbers)])
        padded = numbers.new_zeros(max(1, *(length for _, length in notes)))
        padded[: len(numbers)] = numbers
        gathered = [torch.empty_like(padded) for _ in notes]
        with self.blaming(None):
            self.wait(self.wire.gather(gathered, padded), None)
        return [n for n, _ in notes], [vector[:length] for vector, (_, length) in zip(gathered, notes, strict=True)]
