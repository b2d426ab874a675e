"""How `swaprt run` speaks to the processes of its command: by their environment, and by keys in the job's store."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

RUN_VARIABLE = "SWAPRT_RUN"  # has a `Ticket`
QUIET_VARIABLE = "SWAPRT_STARTED"  # the launcher serves `swaprt.start()`, where it is fine to split nothing
SCRIPTS = "swaprt/scripts"  # how many processes have taken the workers so far
COMMAND_ENDED = "swaprt/the command has ended"


@dataclass
class Ticket:
    name: str  # of the job
    size: int
    host: str  # of the store
    port: int
    bind: str  # the address to listen on
    folder: str
    options: dict[str, Any]  # `Pipeline`'s

    def text(self) -> str:
        return json.dumps(asdict(self))
