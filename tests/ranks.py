"""Runs tests on real processes. All the selected cases share one launch for each number of ranks.

@on_ranks(2, 3, size=[1, 5])
def test_something(job, size): ...

A case runs on the cpu rig, and in `make test-all` on the strict one too, unless it names its rigs:

- cpu: CPU processes, with every setting as users get it
- strict: the same over a wire that enforces NCCL's rules, where even small weights' gradients are deferred
- late: a double of a GPU whose streams run late
- gpu: a real one, which the ranks share if they must

`make test` runs every eighth choice of a case, on its first rig and with its last number of ranks.
"""

import collections
import concurrent.futures
import contextlib
import gc
import importlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

SWAPRT = [sys.executable, "-m", "swaprt_launcher"]
ROOT = Path(__file__).parents[1]
GPU = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]),
}
CPU = {**GPU, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
CPU["THP_MEM_ALLOC_ENABLE"] = "1"  # large tensors get huge pages, which are faster to fault in
ON_GPUS = "TEST_ON_GPUS" in os.environ  # then what is written for the cpu rig, or for a command, runs on the GPUs too
if ON_GPUS:
    CPU = {**GPU, "OMP_NUM_THREADS": "1"}
LIMIT = 3600  # seconds in which some case of a launch must end
RIGS = ["cpu", "strict", "late", "gpu"]


def on_ranks(*counts, rig=None, slow=(), **parameters):
    """`rig` is one name, or several with spaces between them. The counts in `slow` are for `make test-all`."""
    rigs = [pytest.param(name, marks=[pytest.mark.gpu] * (name == "gpu")) for name in (rig or "cpu").split()]
    rigs += [pytest.param("strict", marks=pytest.mark.slow)] * (rig is None)
    sizes = [*counts, *(pytest.param(count, marks=pytest.mark.slow) for count in slow)]

    def decorate(case):
        choices = [dict(zip(parameters, values, strict=True)) for values in itertools.product(*parameters.values())]
        ids = ["-".join(map(str, choice.values())) or "all" for choice in choices]

        @pytest.mark.timeout(0)  # it waits for whole launches, which have their own limit
        @pytest.mark.parametrize("choice", choices, ids=ids)
        @pytest.mark.parametrize("nproc", sizes)
        @pytest.mark.parametrize("rig", rigs)
        def test(launches, record_property, rig, nproc, choice):
            outcomes, seconds, log = launches[rig].result(nproc)
            name = json.dumps([case.__module__, case.__name__, choice])
            record_property("seconds", seconds.get(name, 0.0))
            if failures := outcomes.get(name, [f"The job ended before this case did:\n{log}"]):
                pytest.fail("\n".join(failures), pytrace=False)

        test.case, test.counts, test.rigs, test.choices = case, counts, (rig or "").split(), choices
        return test

    return decorate


def on_cpus(job):
    return job.device.type == "cpu"


def worst_of(job, work):
    """For a sweep: what `work` returned, and all ranks' tracebacks. A rank that fails takes the others with it."""
    from swaprt.errors import OutOfStepError

    result, fault = None, ""
    try:
        result = work()
    except (Exception, pytest.fail.Exception):
        fault = traceback.format_exc()
    gc.collect()
    gc.freeze()
    while True:
        with contextlib.suppress(OutOfStepError):
            return result, "".join(job._world.exchange("ending one of a sweep", str, fault))


def rig_of(item):
    return item.callspec.params["rig"] if hasattr(item.function, "case") else None


def is_sampled(item):
    test, params = item.function, item.callspec.params
    first = params["rig"] == (test.rigs or ["cpu"])[0] and params["nproc"] in test.counts[-1:]
    launched = params["rig"] == "cpu" or (params["rig"], params["nproc"]) == ("late", 2)  # each launch imports anew
    return first and launched and test.choices.index(params["choice"]) % 8 == 0


class Launches:
    """The jobs of one rig, longest first. Each thread that works on them takes the next one."""

    def __init__(self, items, rig):
        cases = collections.defaultdict(list)
        for item in items:
            if rig_of(item) == rig and not item.get_closest_marker("skip"):
                case, params = item.function.case, item.callspec.params
                cases[params["nproc"]].append([case.__module__, case.__name__, params["choice"]])
        self._rig, self._results, self._launchers = rig, {}, []
        self._waiting = collections.deque(sorted(cases.items(), key=lambda entry: -len(entry[1])))
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self._background = self._pool.submit(self._work if rig == "cpu" else lambda: None)

    def result(self, nproc):
        self._work()
        self._background.result()
        return self._results[nproc]

    def stop(self):
        self._waiting.clear()
        for launcher in self._launchers:
            launcher.terminate()
        self._pool.shutdown()

    def _work(self):
        while True:
            try:
                nproc, cases = self._waiting.popleft()
            except IndexError:
                return
            self._results[nproc] = self._launch(cases, nproc)

    def _launch(self, cases, nproc):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "cases.json").write_text(json.dumps(cases))
            flags = (
                "--nproc",
                str(nproc),
                "--share-gpus",
                "--timeout",
                "60" if self._rig == "gpu" else os.environ.get("TEST_STALL_SECONDS", "200"),
            )
            command = [*SWAPRT, "launch", *flags, __file__, self._rig, folder]
            with Path(folder, "log").open("w") as log:
                env = GPU if self._rig == "gpu" else CPU
                launcher = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=log)
            self._launchers.append(launcher)
            before, written = -1, 0
            while written > before:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(LIMIT)
                before, written = written, sum(path.stat().st_size for path in Path(folder).glob("*.out"))
            launcher.kill()  # its workers die with it
            launcher.wait()
            outcomes, seconds = {}, {}
            for path in sorted(Path(folder).glob("*.out")):
                for line in path.read_text().splitlines():
                    name, failure, took = json.loads(line)
                    seconds[name] = took
                    outcomes.setdefault(name, []).append(failure)
            ended = {name: [f for f in failures if f] for name, failures in outcomes.items() if len(failures) == nproc}
            return ended, seconds, Path(folder, "log").read_text()[-6000:]


def _cards_in_use(rig):
    import torch

    from swaprt.support import private

    return {index for index in range(torch.cuda.device_count() if rig == "gpu" else 0) if private.has_context(index)}


def _work(rig, folder, *flags):
    sys.path += [str(own) for own in (ROOT / "tests").glob("*/") if not (own / "__init__.py").exists()]
    if rig == "late":
        importlib.import_module("late").install()

    import torch
    from checking import CheckingWire

    import swaprt
    from swaprt.autograd import weight_grads
    from swaprt.comm import transport
    from swaprt.driver import calibration, hardware
    from swaprt.driver.hardware import NOMINAL_CPU, Hardware
    from swaprt.errors import OutOfStepError
    from swaprt.plan.problem import Link

    if rig != "cpu":
        # So that small models have weights whose gradients are deferred
        weight_grads.MIN_ELEMENTS = weight_grads.MIN_ELEMENTS_ON_A_GPU = 1 << 15
    if rig == "strict":
        transport.Wire, transport.INLINE = CheckingWire, -1
    if rig in ("strict", "late"):
        calibration.ROUNDS = 1
    job = swaprt.init()
    if rig in ("strict", "late"):  # which layers are opened must not depend on how busy the machine is
        hardware.known[job._world] = Hardware(NOMINAL_CPU, NOMINAL_CPU, [1.0] * job.world_size, *[Link(1e-4, 1e9)] * 2)
    for module, name, choice in json.loads(Path(folder, "cases.json").read_text()):
        failure, started, cards = "", time.monotonic(), _cards_in_use(rig) | {job.device.index}
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).case(job, **choice)
            assert _cards_in_use(rig) <= cards, "it has opened a context on another rank's card"
            assert rig != "strict" or job.world_size == 1 or not job._world.transport.wire.unwaited
        except (Exception, pytest.fail.Exception):
            if "--exitfirst" in flags:
                raise
            failure = f"rank {job.rank}: {traceback.format_exc()}"
        gc.collect()
        gc.freeze()  # or each full collection would walk all of transformers again
        gc.set_threshold(10_000)
        for _ in range(1000):  # a rank that failed alone takes the others out of the case with it
            with contextlib.suppress(OutOfStepError), job._world.call("the end of the case", None, lambda: None):
                break
        else:
            sys.exit(f"The others wait in a collective of {name}. {failure}")
        with Path(folder, f"{job.rank}.out").open("a") as file:
            print(json.dumps([json.dumps([module, name, choice]), failure, time.monotonic() - started]), file=file)


if __name__ == "__main__":
    _work(*sys.argv[1:])
