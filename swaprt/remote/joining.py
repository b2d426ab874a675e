"""How a script's process and the workers that wait for it find each other.

Any process of the command may be the first to split a model. It takes the workers for as long as it lives, and then
they start afresh for the next. The job's store has where it listens.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import socket
import time
from typing import IO

import torch

from swaprt import job
from swaprt.comm import groups
from swaprt.comm.groups import Rendezvous
from swaprt.comm.world import World
from swaprt.control import departures, registry
from swaprt.devices import gpus
from swaprt.errors import LinkError, LostWorkerError
from swaprt.remote import surroundings
from swaprt.remote.crew import Crew
from swaprt.remote.line import Line
from swaprt.support.environment import COMMAND_ENDED, SCRIPTS, Ticket

POLL_SECONDS = 0.02


def _key(name: str) -> bytes:
    return registry.find(name).key.encode()


def _world(name: str, rank: int, size: int, store: Rendezvous, node: str) -> World:
    groups.rendezvous = store
    device = gpus.take(0) if torch.cuda.is_available() else torch.device("cpu")
    with groups.variables(**{registry.JOB_VARIABLE: name, "GROUP_RANK": node}):
        world = World(rank, size, device)
        os.environ[registry.JOB_VARIABLE] = name
    job.adopt(world)
    return world


_claim: IO[str] | None = None


def lead(ticket: Ticket) -> Crew | None:
    """None while another process of the command has the workers."""
    global _claim
    _claim = open(os.path.join(ticket.folder, "workers.lock"), "w")  # noqa: SIM115 - the lock ends with the process
    try:
        fcntl.lockf(_claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return None
    store = Rendezvous(ticket.host, ticket.port).connect()
    if lost := [loss.why for loss in departures.read(store, 0) if loss.died]:
        raise LostWorkerError(f"{lost[0]} Another process cannot take over the others. Start the command again.")
    turn, lines = store.add(SCRIPTS, 1), dict[int, Line]()
    with socket.create_server((ticket.bind, 0), backlog=ticket.size + 16) as listener:
        store.set(f"swaprt/script {turn}", str(listener.getsockname()[1]))
        while len(lines) < ticket.size - 1:
            with contextlib.suppress(OSError, EOFError, LinkError):  # whoever that was, it does not have the key
                line = Line(listener.accept()[0], _key(ticket.name), leads=True)
                lines[int(bytes(line.receive()))] = line
    variables = surroundings.shared_variables()
    for line in lines.values():
        line.send(pickle.dumps(variables))
        os.register_at_fork(after_in_child=line.close)
    world = _world(
        ticket.name, ticket.size - 1, ticket.size, Rendezvous(ticket.host, ticket.port, f"swaprt/{turn}"), "0"
    )
    return Crew(world, [line for _, line in sorted(lines.items())])


def follow(turn: int) -> tuple[Crew, Line] | None:
    """Waits for the script with this number. None if the command ends first."""
    name, rank, size = os.environ[registry.JOB_VARIABLE], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = groups.find_store()._replace(prefix=f"swaprt/{turn}")
    store = address.connect()
    while not store.check([f"swaprt/script {turn}"]):
        if store.check([COMMAND_ENDED]):
            return None
        time.sleep(POLL_SECONDS)
    port = int(store.get(f"swaprt/script {turn}"))
    line = Line(socket.create_connection((address.host, port)), _key(name), leads=False)
    line.send(b"%d" % rank)
    variables, node = pickle.loads(line.receive()), os.environ["GROUP_RANK"]
    os.environ.update(variables if node == "0" else variables | dict(os.environ))
    world = _world(name, rank, size, address, node)
    for variable in [
        own for own in os.environ if own.startswith(("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "TORCHELASTIC"))
    ]:
        del os.environ[variable]  # or a library would take this process for one of several that run a script
    return Crew(world, []), line
