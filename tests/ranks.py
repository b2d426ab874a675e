"""Runs tests on real processes. All the selected cases share one launch for each number of ranks.

@on_ranks(2, 3, size=[1, 5])
def test_something(job, size): ...
"""

import collections
import concurrent.futures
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
LIMIT = 2400
_results = {}


def on_ranks(*counts, wire="checking", **parameters):
    """`wire` is "checking", "gloo" for the transport as users get it on CPUs, or "nccl"."""

    def decorate(case):
        choices = [dict(zip(parameters, values, strict=True)) for values in itertools.product(*parameters.values())]
        ids = ["-".join(map(str, choice.values())) or "all" for choice in choices]

        @pytest.mark.timeout(2 * LIMIT)
        @pytest.mark.parametrize("choice", choices, ids=ids)
        @pytest.mark.parametrize("nproc", counts)
        def test(request, nproc, choice):
            if (nproc, wire) not in _results:
                _launch_all(request.session, wire)
            outcomes, log = _results[nproc, wire]
            name = json.dumps([case.__module__, case.__name__, choice])
            if failures := outcomes.get(name, [f"The job ended before this case did:\n{log}"]):
                pytest.fail("\n".join(failures), pytrace=False)

        test.case, test.wire = case, wire
        return test

    return decorate


def _launch_all(session, wire):
    """Two jobs at a time on CPUs, since a job's ranks mostly wait for each other."""
    cases = collections.defaultdict(list)
    for item in session.items:
        if getattr(item.function, "wire", None) == wire and not item.get_closest_marker("skip"):
            case, params = item.function.case, item.callspec.params
            cases[params["nproc"]].append([case.__module__, case.__name__, params["choice"]])
    with concurrent.futures.ThreadPoolExecutor(1 if wire == "nccl" else 2) as pool:
        longest_first = sorted(cases, key=lambda nproc: -len(cases[nproc]))
        launches = {nproc: pool.submit(_launch, cases[nproc], nproc, wire) for nproc in longest_first}
    _results.update({(nproc, wire): launch.result() for nproc, launch in launches.items()})


def _launch(cases, nproc, wire):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases.json").write_text(json.dumps(cases))
        command = [*SWAPRT, "launch", "--nproc", str(nproc), "--timeout", "200", __file__, wire, folder]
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


def _work(wire, folder):
    import torch
    from checking import CheckingWire

    import swaprt
    from swaprt.errors import OutOfStepError
    from swaprt.plan.problem import Link
    from swaprt.profiler.hardware import NOMINAL, Hardware
    from swaprt.runtime import products, transport

    products.MIN_ELEMENTS = 1 << 15  # so that small models have weights whose gradients are deferred
    if wire == "checking":
        transport.Wire, transport.INLINE = CheckingWire, -1
    job = swaprt.init()
    if wire == "checking":  # which layers are opened must not depend on how busy the machine is
        job._world.hardware = Hardware(NOMINAL["cpu"], [1.0] * job.world_size, *[Link(1e-4, 1e9)] * 2)
    for module, name, choice in json.loads(Path(folder, "cases.json").read_text()):
        failure = ""
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).case(job, **choice)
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
            print(json.dumps([json.dumps([module, name, choice]), failure]), file=file)


if __name__ == "__main__":
    _work(*sys.argv[1:])
