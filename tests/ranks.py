"""Runs tests on real processes. All the selected cases of a file share one launch for each number of ranks.

@on_ranks(2, 3, size=[1, 5])
def test_something(job, size): ...
"""

import importlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

SWAPRT = [sys.executable, "-m", "swaprt_launcher"]
ROOT = Path(__file__).parents[1]
CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
LIMIT = 540
_results = {}


def on_ranks(*counts, wire="checking", **parameters):
    """`wire` is "checking", "gloo" for the transport as users get it on CPUs, or "nccl"."""

    def decorate(case):
        choices = [dict(zip(parameters, values, strict=True)) for values in itertools.product(*parameters.values())]
        ids = ["-".join(map(str, choice.values())) or "all" for choice in choices]

        @pytest.mark.parametrize("choice", choices, ids=ids)
        @pytest.mark.parametrize("nproc", counts)
        def test(request, nproc, choice):
            key = case.__module__, nproc, wire
            if key not in _results:
                _results[key] = _launch(request, *key)
            outcomes, log = _results[key]
            failures = outcomes.get(json.dumps([case.__name__, choice]), [f"The job ended before this case:\n{log}"])
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)

        test.case, test.wire = case, wire
        return test

    return decorate


def _launch(request, module, nproc, wire):
    cases = [
        [item.function.case.__name__, item.callspec.params["choice"]]
        for item in request.session.items
        if item.module.__name__ == module and getattr(item.function, "wire", None) == wire
        if item.callspec.params["nproc"] == nproc
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases.json").write_text(json.dumps(cases))
        command = [*SWAPRT, "launch", "--nproc", str(nproc), "--timeout", "150", __file__, module, wire, folder]
        done = subprocess.run(
            command, env=None if wire == "nccl" else CPU, capture_output=True, text=True, timeout=LIMIT
        )
        outcomes = {}
        for path in sorted(Path(folder).glob("*.out")):
            for line in path.read_text().splitlines():
                name, failure = json.loads(line)
                outcomes.setdefault(name, []).append(failure)
    ended = {name: [f for f in failures if f] for name, failures in outcomes.items() if len(failures) == nproc}
    return ended, done.stderr[-6000:]


def _work(module, wire, folder):
    import torch
    from checking import CheckingWire

    import swaprt
    from swaprt.errors import OutOfStepError
    from swaprt.runtime import transport

    if wire == "checking":
        transport.Wire, transport.INLINE = CheckingWire, -1
    job = swaprt.init()
    tests = importlib.import_module(module)
    for name, choice in json.loads(Path(folder, "cases.json").read_text()):
        failure = ""
        torch.manual_seed(0)
        try:
            getattr(tests, name).case(job, **choice)
            assert wire != "checking" or job.world_size == 1 or not job._world.transport.wire.unwaited
        except (Exception, pytest.fail.Exception):
            failure = f"rank {job.rank}: {traceback.format_exc()}"
        while True:  # a rank that failed alone takes the others out of the case with it
            try:
                with job._world.call("the end of the case"):
                    break
            except OutOfStepError:
                pass
        with Path(folder, f"{job.rank}.out").open("a") as file:
            print(json.dumps([json.dumps([name, choice]), failure]), file=file)


if __name__ == "__main__":
    _work(*sys.argv[1:])
