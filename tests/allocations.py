"""What torch's allocator really hands out."""

import json
import tempfile
from pathlib import Path

import torch


def most_allocated(work):
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = [
            e for e in json.loads(Path(folder, "trace.json").read_text())["traceEvents"] if e["name"] == "[memory]"
        ]
    return int(torch.tensor([e["args"]["Bytes"] for e in sorted(events, key=lambda e: e["ts"])]).cumsum(0).max())
