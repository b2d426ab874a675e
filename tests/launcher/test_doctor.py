"""`swaprt doctor` on a sound machine, and on ones with a planted fault."""

import json
import subprocess

import pytest
from jobs import environment, swaprt
from ranks import SWAPRT

FAULTY_WIRE = """
import os
if os.environ.get("RANK") == "1":
    from swaprt.comm.wire import Wire
    send = Wire.send
    Wire.send = lambda wire, tensor, peer: {fault} if len(tensor) == 8 << 20 else send(wire, tensor, peer)
"""


@pytest.mark.slow
def test_a_sound_machine(tmp_path):
    done = swaprt(tmp_path, "doctor", "--nproc", 3, "--json")
    report = json.loads(done.stdout)
    links, rest = ["link 0-1", "link 0-2", "link 1-2"], ["training", "moving", "swapping", "save and load"]
    rest += ["patches", "swaprt run"]
    assert [check["check"] for check in report["checks"]] == ["device 0", "device 1", "device 2", *links, *rest]
    assert done.returncode == 0 and report["ok"] and "B/s" in report["checks"][3]["detail"]
    assert not [*(tmp_path / "tmp").iterdir()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "complaint", "lines"),
    [
        ("send(wire, tensor + 1, peer)", "not those that were sent", 7),
        ("os._exit(3)", "rank 1 exited with status 3", 3),
    ],
)
def test_a_faulty_link_is_named(tmp_path, fault, complaint, lines):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_WIRE.format(fault=fault))
    env = environment(tmp_path) | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*SWAPRT, "doctor"], env=env, capture_output=True, text=True, timeout=200)
    (failed,) = [line for line in done.stdout.splitlines() if not line.startswith("ok ")]
    assert failed.startswith("FAIL  link 0-1") and complaint in failed
    assert done.returncode == 1 and len(done.stdout.splitlines()) == lines
