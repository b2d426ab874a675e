"""What a worker of `swaprt run` does: it answers the requests of one script's process, and then waits for the next."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Mapping

import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from swaprt.control.channel import Channel
from swaprt.errors import ControlError, LinkError, PeerError
from swaprt.model import randomness
from swaprt.remote import crew, echoes, handles, joining
from swaprt.remote.crew import Crew, Request
from swaprt.remote.line import Line
from swaprt.remote.models import SplitModel
from swaprt.remote.packing import Unpacker

TURN_VARIABLE = "SWAPRT_SCRIPTS_SERVED"
STUCK_SECONDS = 3.0  # after the script's process has gone. A wait on a GPU does not end by itself.


def _answer(own: Crew, request: Request) -> None:
    world = own.world
    world.forget_error()
    try:
        for note in request.notes:
            function, args = Unpacker(note).take()
            function(*args)
        _release(own, request.released)
        if own.is_leaving:
            return
        with request.switches.applied():
            function, args = Unpacker(request.call).take()
            randomness.restore(world.device, request.random)
            function(*args)
    except LinkError:
        raise
    except Exception as error:  # the script's process raises it too
        world.leave("a request", error)


def _release(own: Crew, numbers: list[int]) -> None:
    models = [thing for number in numbers if isinstance(thing := handles.kept.pop(number, None), SplitModel)]
    if models:
        while models:
            models.pop().drop()
        thing = None
        gc.collect()
        own.world.device.release_cache()


def _serve(own: Crew, line: Line) -> None:
    RemovableHandle.next_id = 1 << 40  # the script's hooks come with their numbers
    crew.current, crew.thread.in_request, echoes.to_the_script = own, True, line
    while True:
        if (message := line.receive()) != crew.LEAVING:
            _answer(own, pickle.loads(message))
            continue
        if not own.is_leaving:
            own.world.forget_error()
            own.world.leave("a request", PeerError("The script's process has raised."))
        own.is_leaving = False


def _start_afresh(own: Crew | None, environment: Mapping[str, str], folder: str) -> None:
    if own is not None and own.world.agent.address is not None:
        own.world.agent.close()
        with contextlib.suppress(ControlError), contextlib.closing(Channel(own.world.agent.address)) as channel:
            channel.ask("script ended", None, timeout=1)
    os.chdir(folder)
    os.execve(sys.executable, sys.orig_argv, environment)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler sends these to all, and the script may want to save
    turn, folder, own = int(os.environ.get(TURN_VARIABLE, 0)) + 1, os.getcwd(), None
    environment = os.environ | {TURN_VARIABLE: str(turn)}

    def watch(line: Line) -> None:
        (poll := select.poll()).register(line, select.POLLRDHUP)
        poll.poll()
        time.sleep(STUCK_SECONDS)
        _start_afresh(own, environment, folder)

    try:
        if (joined := joining.follow(turn)) is None:
            return
        own, line = joined
        threading.Thread(target=watch, args=[line], name="swaprt-script", daemon=True).start()
        _serve(own, line)
    except dist.DistError:  # the launcher of the first host has gone
        return
    except (EOFError, ConnectionError):
        pass
    except LinkError as error:
        if not error.secondhand:
            raise
        time.sleep(2 * STUCK_SECONDS)  # if it is another worker that has left, the launcher ends the job
    _start_afresh(own, environment, folder)


if __name__ == "__main__":
    main()
