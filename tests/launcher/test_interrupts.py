"""Ctrl-C, and what a person at a terminal sees."""

import json
import re
import signal

import pytest
from jobs import TESTS, Running, swaprt

from swaprt.checkpoint.format import read_manifest

SCRIPT = TESTS / "scripts/interrupted.py"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["slow", "asleep", *["busy"] * 7])
def test_one_ctrl_c_lets_the_script_save(tmp_path, mode):
    with Running(tmp_path, "--nproc", 2, "--grace", 1, SCRIPT, tmp_path / "saved", mode) as job:
        job.wait_for("training", 2)
        if mode == "slow":
            assert json.loads(swaprt(tmp_path, "status", "--json").stdout)["loss"] > 0
            assert re.search(r"step \d+, loss \d", swaprt(tmp_path, "status").stdout)
        job.launcher.send_signal(signal.SIGINT)
        assert job.end(60) == 130
    manifest = read_manifest(tmp_path / "saved")
    assert job.output().count(f"saved {manifest.step} loss") == 2 and manifest.extra == manifest.step
    assert ("AssertionError: a fault in the handler" in job.output()) == (mode == "slow")


@pytest.mark.slow
def test_a_second_one_ends_the_job(tmp_path):
    with Running(tmp_path, "--nproc", 2, "--grace", 1, SCRIPT, tmp_path / "saved", "stuck") as job:
        job.wait_for("training", 2)
        job.launcher.send_signal(signal.SIGINT)
        job.wait_for("Press Ctrl-C again")
        job.launcher.send_signal(signal.SIGINT)
        assert job.end(5) == 130
