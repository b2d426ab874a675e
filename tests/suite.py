"""Runs the tests in named parts, each with a time limit, and names the slowest.

python tests/suite.py gpu|fake-gpus|all [PART ...]

The results go to build/test-SUITE.json as each part ends, and all its tracebacks to build/test-SUITE/PART.xml.
"""

import re
import sys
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
    "waits-weights": r"test_every_wait.*\[(weights|resilience)",
    "waits-links": r"test_every_wait.*\[(comm|runtime)",
    "waits": "test_every_wait",
    **{f"kills-{n}": rf"two_hundred_kills.*[{digits}]\]" for n, digits in enumerate(["0-2", "3-5", "6-9"])},
    "redundancy": "test_redundancy",
    "launcher": "tests/launcher|tests/control",
    "once-flags": "test_running_once",
    "once": "tests/remote",
    "trl": "test_trls_own_scripts",
    "other-libraries": "test_front_ends|test_unchanged.*(sentence|diffus|lightning)",
    "unchanged": "test_unchanged",
    "late-parts": r"test_parts.*\[late",
    "late-trainers": r"tests/integrations.*\[late",
    "late-habits": r"(tests/checkpoint|tests/compat|tests/driver|tests/loading).*\[late",
    "late": r"\[late",
    "generation": "test_generation.*test_all_architectures",
    "trainers-3": r"tests/integrations.*\[cpu-3",
    "trainers-strict": r"tests/integrations.*\[strict",
    "trainers": "test_trainers",
    "integrations": "tests/integrations",
    "examples": "test_examples|test_recipes|tests/loading",
    "files": "tests/checkpoint",
    "habits": "tests/compat",
    "real-sizes": "test_real_models|test_the_automatic_count",
    "small-cards": "test_large_jobs_fit",
    "planning": "tests/driver|tests/own_calls|tests/plan",
    "splitting": "tests/split",
    "models-strict": r"(tests/autograd|tests/state|test_models).*\[strict",
    "models": "tests/autograd|tests/state|test_models",
    "parts": "test_parts",
    "batching": "tests/batching",
    "runtime": "tests/runtime",
}


ON_FAKE_GPUS = [ROOT / "tests/fake_gpus/run", "python"]
ALL_ON_FAKE_GPUS = ["env", "TEST_ON_GPUS=1", *ON_FAKE_GPUS]
ON_TWO = "(cpu-2 or cpu-1) and not late and not never_calls_compute_loss"  # the newest TRL has no online DPO
OLDEST = "integrations/test_defaults.py integrations/test_commands.py loading driver/test_recomputing.py compat"
# There 8-bit optimizers need a GPU, a converted PiSSA model does not train on, and a static cache is refused.
NOT_ON_THE_OLDEST = "not bnb_8bit and not pissa and not (every_way_between_steps and llama)"
# Nor has bitsandbytes `gemm_4bit` there, or DPO `activation_offloading`, and a padded batch may not run in parts.
NOT_ON_THE_OLDEST += " and not load_state_dict_of_its_own and not uploads_the_scales and not kept_from_spreading"
NOT_ON_THE_OLDEST += " and not one_batch_an_update"
UNCHANGED, OTHER_LIBRARIES = "integrations/test_unchanged.py", "sentence or diffus or lightning"
APART = "not test_cards and not main_job and not readme and not examples"
ELSEWHERE = {  # parts in another environment: its Python, the paths, and pytest's options
    "oldest": ([ROOT / ".venv-oldest/bin/python"], OLDEST.split(), ["-m", "not slow", "-k", NOT_ON_THE_OLDEST]),
    "oldest-trainers": (
        [ROOT / ".venv-oldest/bin/python"],
        ["integrations"],
        ["-m", "not slow", "-k", f"not defaults and not commands and {NOT_ON_THE_OLDEST}"],
    ),
    "newest": (
        ["env", "CUDA_VISIBLE_DEVICES=", "TEST_WHOLE_EXITS=1", *ON_FAKE_GPUS],
        [""],
        ["-m", "not slow", "-k", "not test_imports_go"],
    ),
    "fake-commands": (ON_FAKE_GPUS, [""], ["-m", "gpu", "-k", f"{APART} and not (gpu-1 or gpu-2 or gpu-3 or remote)"]),
    "fake-once": (ON_FAKE_GPUS, ["remote"], ["-m", "gpu"]),
    "fake-parts": (ON_FAKE_GPUS, ["batching"], ["-m", "gpu"]),
    "fake-2": (ON_FAKE_GPUS, [""], ["-m", "gpu", "-k", f"{APART} and (gpu-1 or gpu-2) and not batching"]),
    "fake-3": (ON_FAKE_GPUS, [""], ["-m", "gpu", "-k", f"{APART} and gpu-3 and not batching"]),
    "fake-cards": (ON_FAKE_GPUS, ["device/test_cards.py"], ["-m", "gpu", "-k", "not stand_in"]),
    "fake-stand-ins": (ON_FAKE_GPUS, ["device/test_cards.py"], ["-m", "gpu", "-k", "stand_in"]),
    "fake-main-job": (ON_FAKE_GPUS, [""], ["-m", "gpu", "-k", "main_job or readme"]),
    "fake-examples": (ON_FAKE_GPUS, ["test_examples.py"], ["-m", "gpu"]),
    "fake-trainers": (ALL_ON_FAKE_GPUS, ["integrations/test_trainers.py"], ["-m", "not gpu", "-k", ON_TWO]),
    "fake-integrations": (
        ALL_ON_FAKE_GPUS,
        ["integrations"],
        ["-m", "not gpu", "-k", f"{ON_TWO} and not test_trainers"],
    ),
    "fake-other-libraries": (ALL_ON_FAKE_GPUS, [UNCHANGED], ["-m", "not gpu", "-k", OTHER_LIBRARIES]),
    "fake-unchanged": (ALL_ON_FAKE_GPUS, [UNCHANGED], ["-m", "not gpu", "-k", f"not (trls_own or {OTHER_LIBRARIES})"]),
    "fake-trl": (ALL_ON_FAKE_GPUS, [UNCHANGED], ["-m", "not gpu", "-k", "trls_own"]),
}
SHORT = "names_a_card waits_at_most counting_waits test_sft test_doctor pin_nothing runs_out hubs_kern checkpointed_on"
SHORT += " rows_with_dropout_and_tied foreseen_calls_start"


def part_of(test_id):
    return next((name for name, pattern in ALL.items() if re.search(pattern, test_id)), "rest")


def all_parts():
    here = {name: ([sys.executable], [""], ["-m", "", f"--part={name}"]) for name in [*ALL, "rest"]}
    return {name: (*part, ALL_SECONDS) for name, part in (here | ELSEWHERE).items()}


def short_parts():
    """What CI runs on the fake GPUs."""
    return {"short": (ON_FAKE_GPUS, [""], ["-m", "gpu", "-k", f"({' or '.join(SHORT.split())}) and not triton"], 600)}


def others(named):
    """All tests but those under these paths."""
    return ["", *(f"--ignore={ROOT / 'tests' / path}" for path in named)]


def gpu_parts():
    rest = others(path for paths, _ in GPU.values() for path in paths)
    parts = GPU | {"rest": (rest, 150)}
    return {name: ([sys.executable], paths, ["-m", "gpu"], limit) for name, (paths, limit) in parts.items()}


def add_tests(row, report):
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    tests = {f"{case.get('classname')}.{case.get('name')}": case for case in cases}
    for outcome in ("failure", "error", "skipped"):
        if names := [name for name, case in tests.items() if case.find(outcome) is not None]:
            row[outcome] = len(names) if outcome == "skipped" else names
    seconds = {name: float(case.get("time")) for name, case in tests.items()}
    row["tests"], row["slowest"] = len(tests), dict(sorted(seconds.items(), key=lambda entry: -entry[1])[:3])


def main(suite, *chosen):
    known = {"gpu": gpu_parts, "fake-gpus": short_parts, "all": all_parts}[suite]()
    if unknown := set(chosen) - known.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from: {' '.join(known)}")
    folder, parts = ROOT / "build" / f"test-{suite}", []
    for name in chosen or known:
        python, paths, options, limit = known[name]
        paths = [path if path.startswith("-") else str(ROOT / "tests" / path) for path in paths]
        (report := folder / f"{name}.xml").unlink(missing_ok=True)
        parts.append(Part(name, [*python, "-m", "pytest", "-q", *paths, *options, f"--junitxml={report}"], limit))
    path, seconds = folder.with_suffix(".json"), GPU_SECONDS if suite == "gpu" else float("inf")
    rows = run_parts(parts, path, seconds, (), lambda row, _: add_tests(row, folder / f"{row['name']}.xml"))
    sys.exit(any(row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
