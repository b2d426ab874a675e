"""Runs the tests in named parts, each with a time limit, and names the slowest.

python tests/suite.py gpu|all [PART ...]

The results go to build/test-gpu.json or build/test-all.json as each part ends.
"""

import re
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

ALL_SECONDS = 900
ALL = {  # a test is in the first part whose pattern is found in its id, and otherwise in "rest"
    **{f"scripts-{n}": rf"whole_scripts.*-({'|'.join(map(str, range(n, n + 150, 50)))})\]" for n in (0, 150, 300)},
    "scripts": "test_whole_scripts",
    **{f"programs-{n}": rf"test_programs.*many.*-{n}\]" for n in (0, 350)},
    "programs": "test_programs",
    **{f"architectures-{n}": rf"test_architectures.*test_all.*-{n}\]" for n in range(4)},
    "waits-swap": r"test_every_wait.*\[swap",
    "waits-weights": r"test_every_wait.*\[weights",
    "waits": "test_every_wait",
    **{f"kills-{n}": rf"two_hundred_kills.*[{digits}]\]" for n, digits in enumerate(["0-2", "3-5", "6-9"])},
    "redundancy": "test_redundancy",
    "launcher": "tests/launcher|tests/control",
    "trl": "test_trls_own_scripts",
    "unchanged": "test_unchanged",
    "late-overlap": r"overlap.*\[late",
    "late": r"\[late",
    "generation": "test_generation.*test_all_architectures",
    "trainers-3": r"tests/integrations.*\[cpu-3",
    "trainers": "tests/integrations",
    "examples": "test_examples|test_recipes|tests/formats",
    "files": "tests/checkpoint",
    "habits": "tests/compat",
    "real-sizes": "test_real_models|test_the_automatic_count",
    "small-cards": "test_large_jobs_fit",
    "planning": "tests/driver|tests/plan",
    "splitting": "tests/split",
    "models-strict": r"(tests/model|test_models).*\[strict",
    "models": "tests/model|test_models",
    "overlap": "test_overlap",
    "runtime": "tests/runtime",
}


def part_of(test_id):
    return next((name for name, pattern in ALL.items() if re.search(pattern, test_id)), "rest")


def all_parts():
    return {name: ([""], ["-m", "", f"--part={name}"], ALL_SECONDS) for name in [*ALL, "rest"]}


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
    known = gpu_parts() if suite == "gpu" else all_parts()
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
