"""Runs the tests in named parts, each with a time limit, and names the slowest.

python tests/suite.py gpu|all [PART ...]

The results go to build/test-gpu.json or build/test-all.json as each part ends.
"""

import sys
import tempfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))

from parts import Part, run_parts  # noqa: E402

GPU_SECONDS = 540
GPU = {  # most important first, with a limit in seconds
    "trainers": (["integrations/test_trainers.py", "profiler"], 200),
    "streams": (["device/test_streams.py"], 150),
    "device": (["device/test_gpu.py"], 200),
    "examples": (["test_examples.py"], 150),
}


def others(named):
    """All tests but those under these paths."""
    return ["", *(f"--ignore={ROOT / 'tests' / path}" for path in named)]


def gpu_parts():
    rest = others(path for paths, _ in GPU.values() for path in paths)
    return {name: (paths, ["-m", "gpu"], limit) for name, (paths, limit) in (GPU | {"rest": (rest, 150)}).items()}


def add_tests(row, report):
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    tests = {f"{case.get('classname')}.{case.get('name')}": case for case in cases}
    for outcome in ("failure", "error", "skipped"):
        if names := [name for name, case in tests.items() if case.find(outcome) is not None]:
            row[outcome] = len(names) if outcome == "skipped" else names
    seconds = {name: float(case.get("time")) for name, case in tests.items()}
    row["tests"], row["slowest"] = len(tests), dict(sorted(seconds.items(), key=lambda entry: -entry[1])[:3])


def main(suite, *chosen):
    known = gpu_parts()
    if unknown := set(chosen) - known.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from: {' '.join(known)}")
    with tempfile.TemporaryDirectory() as folder:
        parts = []
        for name in chosen or known:
            paths, options, limit = known[name]
            paths = [path if path.startswith("-") else str(ROOT / "tests" / path) for path in paths]
            command = [sys.executable, "-m", "pytest", "-q", *paths, *options, f"--junitxml={folder}/{name}.xml"]
            parts.append(Part(name, command, limit))
        path, seconds = ROOT / "build" / f"test-{suite}.json", GPU_SECONDS if suite == "gpu" else float("inf")
        rows = run_parts(parts, path, seconds, (), lambda row, _: add_tests(row, Path(folder, f"{row['name']}.xml")))
    sys.exit(any(row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
