"""The late device proves its worth: with any one wait for a stream taken out of the source, a test fails."""

import ast
import json
import shutil
import subprocess

import pytest
import ranks
import test_streams

SOURCE = ranks.ROOT / "swaprt"
WAITS = {"synchronize", "wait", "wait_event", "wait_for", "compute_after", "result"}
WAITS |= {"record_stream", "hand_to_compute", "leave_to_copies"}  # these make the allocator wait
# These wait for sockets, threads, files and a model's first use, or for an abort that only NCCL could show.
NO_STREAMS = (
    "control/",
    "integrations/",
    "checkpoint/saving.py",
    "pipeline.py",
    "support/progress.py",
    "comm/groups.py",
    "resilience/survival.py",
)


def calls_that_wait(tree):
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            for node in ast.walk(function):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in WAITS:
                    yield node


def every_wait():
    names = sorted(str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.py"))
    trees = {name: ast.parse((SOURCE / name).read_text()) for name in names if not name.startswith(NO_STREAMS)}
    return sorted({(name, call.lineno, call.col_offset) for name in trees for call in calls_that_wait(trees[name])})


def first_failure(folder):
    """Runs the late device's cases on the copy of swaprt in `folder`."""
    tests = [test for test in vars(test_streams).values() if "late" in getattr(test, "rigs", ())]
    for nproc in (2, 1, 3):
        cases = [["test_streams", t.case.__name__, choice] for t in tests if nproc in t.counts for choice in t.choices]
        (folder / "cases.json").write_text(json.dumps(cases))
        command = [*ranks.SWAPRT, "launch", "--nproc", str(nproc), "--timeout", "30", ranks.__file__, "late", folder]
        done = subprocess.run([*command, "--exitfirst"], cwd=folder, env=ranks.CPU, capture_output=True, timeout=280)
        if done.returncode:
            return done.stderr.decode()
    return None


@pytest.mark.slow
def test_the_untouched_copy_passes(tmp_path):
    shutil.copytree(SOURCE, tmp_path / "swaprt")
    assert len(every_wait()) > 20 and first_failure(tmp_path) is None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "line", "column"), every_wait())
def test_without_this_wait_a_test_fails(tmp_path, name, line, column):
    shutil.copytree(SOURCE, tmp_path / "swaprt", ignore=shutil.ignore_patterns("__pycache__"))
    tree = ast.parse((SOURCE / name).read_text())
    call = next(call for call in calls_that_wait(tree) if (call.lineno, call.col_offset) == (line, column))
    call.func = ast.parse("lambda *_, **__: None", mode="eval").body
    (tmp_path / "swaprt" / name).write_text(ast.unparse(tree))
    failure = first_failure(tmp_path)
    print(failure)
    assert failure is not None
