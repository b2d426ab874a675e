"""How the launchers of one job find each other, number their workers, and pass on a failure.

They meet in a key-value store on host 0. With one host it listens on loopback, and no step waits.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import hmac
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
import zmq.utils.z85

from swaprt.errors import SwaprtError, UsageError
from swaprt_launcher.options import Options
from swaprt_launcher.workers import Failure, Seats

POLL_SECONDS = 0.1


def open_store(host: str, port: int) -> tuple[Any, int]:
    """A TCPStore listens on every interface, whatever it is told, unless it is handed a bound socket."""
    listener = socket.socket()
    with contextlib.closing(listener):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(1024)
        port = listener.getsockname()[1]
        descriptor = listener.detach()
    reach = "127.0.0.1" if host == "0.0.0.0" else host
    return dist.TCPStore(reach, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor), port


def shared_secret(key_file: str | None) -> bytes:
    if key_file is None and (secret := os.environ.pop("SWAPRT_KEY", "")):
        return secret.strip().encode()
    path = Path(key_file or Path.home() / ".swaprt" / "key")
    try:
        if key_file is None and not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            draft = path.with_name(secrets.token_hex(8))
            draft.touch(mode=0o600)
            draft.write_text(secrets.token_hex(32))
            with contextlib.suppress(FileExistsError):  # another host with the same home was first
                os.link(draft, path)
            draft.unlink()
        if path.stat().st_mode & 0o077:
            raise UsageError(f"Other users can read the key file {path}. Run chmod 600 on it.")
        if not (contents := path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()):
            raise UsageError(f"The key file {path} is empty. Put a long random secret in it.")
        return contents
    except OSError as error:
        raise UsageError(f"Cannot read the key file {path}: {error.strerror}.") from None


class Hosts:
    def __init__(self, options: Options, check_signals: Callable[[], None]) -> None:
        self._options, self._check_signals = options, check_signals
        self._several = options.nnodes > 1
        self._store: Any = None
        self._worker_store: Any = None
        self._news: dict[str, Any] = {}
        self._listener: threading.Thread | None = None
        self.node, self.bind, self.key = options.node_rank or 0, "127.0.0.1", ""
        self.environment = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _interface("127.0.0.1"))
        if self._several:
            self._meet()
        self.reach = options.master_addr if self._several else self.bind  # where the stores are
        self.environment = {key: os.environ.get(key, value) for key, value in self.environment.items()}

    def _wait(self, ready: Callable[[], Any], complaint: Callable[[], str]) -> Any:
        deadline = time.monotonic() + self._options.join_timeout
        while not (result := ready()):
            self._check_signals()
            if time.monotonic() > deadline:
                raise SwaprtError(
                    f"{complaint()} within {self._options.join_timeout:g} s. Start it, or raise --join-timeout."
                )
            time.sleep(POLL_SECONDS)
        return result

    def _meet(self) -> None:
        options, secret = self._options, shared_secret(self._options.key_file)
        try:
            address = socket.gethostbyname(options.master_addr)
        except OSError:
            raise UsageError(f"Cannot resolve the master's address {options.master_addr!r}.") from None
        # Some systems map the host's own name to loopback, where other hosts would not find it.
        named_self = address.startswith("127.") and options.master_addr in (socket.gethostname(), socket.getfqdn())
        self.bind = "0.0.0.0" if named_self else address
        if options.node_rank in (0, None):
            try:
                self._store, _ = open_store(self.bind, options.master_port)
            except OSError as error:
                if options.node_rank == 0:
                    raise UsageError(
                        f"Host 0 cannot listen on {address}:{options.master_port}: {error.strerror}."
                    ) from None
        if self._store is not None:
            self.publish("job", {"name": options.name, "salt": secrets.token_hex(16), "nnodes": options.nnodes})
        else:
            self._wait(
                lambda: _answers(address, options.master_port),
                lambda: f"Host 0 ({options.master_addr}:{options.master_port}) did not answer",
            )
            self._store = dist.TCPStore(address, options.master_port, timeout=datetime.timedelta(seconds=30))
            self.node = self._store.add("joined", 1) if options.node_rank is None else options.node_rank
        job = self.fetch("job")
        options.name = job["name"]
        key = hmac.digest(secret, job["salt"].encode(), "sha256")
        self.key, proof = zmq.utils.z85.encode(key).decode(), hashlib.sha256(key).hexdigest()
        if self.node == 0:
            self.publish("proof", proof)
        elif self.fetch("proof") != proof:
            raise UsageError(
                "This host's key differs from host 0's. Copy ~/.swaprt/key over, or set SWAPRT_KEY on both."
            )
        if (
            job["nnodes"] != options.nnodes
            or self.node >= options.nnodes
            or self._store.add(f"claim/{self.node}", 1) > 1
        ):
            raise UsageError(
                f"Job {job['name']} has {job['nnodes']} hosts and no place for this one as host "
                f"{self.node}. Check --nnodes and --node-rank."
            )
        self.environment = {} if named_self else dict.fromkeys(self.environment, _interface(address))

    def publish(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def fetch(self, key: str) -> Any:
        self._wait(lambda: self._store.check([key]), lambda: "Host 0 did not get ready")
        return json.loads(self._store.get(key))

    def seats(self, generation: int, count: int) -> Seats:
        """Wait for every host. Each generation gets a store of its own, so that no stale key survives."""
        options, port = self._options, 0
        self._news, self._worker_store = {}, None
        if self.node == 0:
            try:
                self._worker_store, port = open_store(self.bind, 0 if self._several else options.master_port)
            except OSError as error:
                raise UsageError(
                    f"Cannot listen on port {options.master_port}: {error.strerror}. Leave out --master-port."
                ) from None
        if not self._several:
            return Seats(0, 0, count, count, port, [range(count)])
        keys = [f"{generation}/seats/{node}" for node in range(options.nnodes)]
        self.publish(keys[self.node], [count, port])

        def absent() -> str:
            missing = [str(node) for node, key in enumerate(keys) if not self._store.check([key])]
            return f"The host with node rank {', '.join(missing)} did not join"

        self._wait(lambda: self._store.check(keys), absent)
        counts, ports = zip(*(json.loads(self._store.get(key)) for key in keys), strict=True)
        self._news = {"generation": generation, "heard": time.monotonic()}
        self._listener = threading.Thread(target=self._listen, args=[self._news], daemon=True)
        self._listener.start()
        # A script that runs once is the last rank, and runs on host 0.
        firsts = [sum(counts[:node] if options.pipeline is None else counts[node + 1 :]) for node in range(len(counts))]
        ranks = [range(first, first + own) for first, own in zip(firsts, counts, strict=True)]
        return Seats(self.node, firsts[self.node], count, sum(counts), ports[0], ranks)

    def close(self) -> None:
        """A thread that returned from the store while Python ends would abort the process."""
        self._news = {}
        if self._listener is not None:
            self._listener.join(1)

    def _listen(self, news: dict[str, Any]) -> None:
        """On a thread, since a call to the store blocks while the link is down."""
        prefix, nodes = news["generation"], range(self._options.nnodes)
        try:
            while news is self._news:
                if "own" in news and not news.get("told"):
                    self.publish(f"{prefix}/end/{self.node}", news["own"] and asdict(news["own"]))
                    news["told"] = True
                keys = {node: key for node in nodes if self._store.check([key := f"{prefix}/end/{node}"])}
                news["ends"] = {node: json.loads(self._store.get(key)) for node, key in keys.items()}
                news["heard"] = time.monotonic()
                time.sleep(POLL_SECONDS)
        except dist.DistError:
            news["lost"] = True

    def tell(self, failure: Failure | None) -> None:
        """Say how this host's workers ended."""
        self._news.setdefault("own", failure)

    def verdict(self, lost: Collection[int]) -> tuple[bool, Failure | None]:
        """Whether every host has ended, and the failure that came first, if any. The job does without `lost` ones."""
        news = self._news
        ends = news.get("ends", {}) | dict.fromkeys(lost)
        failures = [Failure(**end) for end in ends.values() if end]
        failures += [news["own"]] if news.get("own") else []
        complete = len(ends) == self._options.nnodes if self._several else "own" in news
        if (
            self._several
            and not complete
            and (news.get("lost") or time.monotonic() - news["heard"] > self._options.timeout)
        ):
            complete = "own" in news
            if not failures and not (complete and news.get("lost")):
                failures = [Failure(f"lost contact with host 0 ({self._options.master_addr}).")]
        return complete, min(failures, key=lambda f: (not f.killed, f.secondhand, f.time), default=None)


def _answers(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=1):
        return True
    return False


def _interface(peer: str) -> str:
    """The network interface that leads to `peer`. gloo would otherwise bind whatever the host's name resolves to."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # this only looks up the route
        own = probe.getsockname()[0]
    return next(name for name, addresses in psutil.net_if_addrs().items() if any(a.address == own for a in addresses))
