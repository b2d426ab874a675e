"""Restarts, preemption, several hosts, and a chaos run."""

import json
import os
import random
import secrets
import shutil
import signal
import subprocess
import time

import pytest
from jobs import TESTS, Running, environment, swaprt, wait_until
from ranks import ROOT, SWAPRT

from swaprt.checkpoint.format import read_manifest

RESUMABLE, ENDLESS = ROOT / "examples/resumable.py", TESTS / "scripts/endless.py"


def checksums(folder):
    return {key: stored.crc32 for key, stored in read_manifest(folder).tensors.items()}


@pytest.mark.slow
def test_a_killed_worker_and_a_preemption_change_nothing(tmp_path):
    script = RESUMABLE, tmp_path / "run-a", "--save-every", 10, "--steps", 400
    with Running(tmp_path, "--nproc", 3, "--max-restarts", 1, "--min-nproc", 2, *script) as job:
        job.wait_for("saved step")
        job.worker(2).kill()
        job.wait_for("on 2 ranks")
        assert "rank 2 was killed by SIGKILL" in job.output() and "after step 0 on 2" not in job.output()
        job.launcher.send_signal(signal.SIGUSR1)
        assert job.end(30) == 0
    preempted = read_manifest(tmp_path / "run-a").step
    with Running(tmp_path, "--nproc", 2, *script) as job:
        job.wait_for(f"after step {preempted} on")
        job.launcher.send_signal(signal.SIGTERM)
        assert job.end() == 128 + signal.SIGTERM
    assert preempted < (steps := read_manifest(tmp_path / "run-a").step) < 400
    assert swaprt(tmp_path, "launch", RESUMABLE, tmp_path / "run-b", "--steps", steps).returncode == 0
    assert checksums(tmp_path / "run-a") == checksums(tmp_path / "run-b")


@pytest.fixture
def hosts():
    """Command prefixes for two network namespaces, joined by a cable and to nothing else."""
    names = [f"swaprt-{secrets.token_hex(3)}" for _ in range(2)]

    def ip(*args):
        subprocess.run(["ip", *args], check=True, capture_output=True, timeout=30)

    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces, which needs root and iproute2: {error}")
        for number, name in enumerate(names, start=1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                ip("-n", name, "link", "set", interface, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=30)


@pytest.mark.slow
def test_two_hosts_and_a_cut_link(tmp_path, hosts):
    def start(node):
        own = {"SWAPRT_KEY": "a shared secret", "SWAPRT_RUNTIME_DIR": str(tmp_path / f"run{node}")}
        flags = "--nnodes", 2, "--node-rank", node, "--master-addr", "192.0.2.1", "--timeout", 12
        return Running(tmp_path, *flags, ENDLESS, tmp_path, prefix=hosts[node], env=own)

    def on_host_1(*args):
        env = environment(tmp_path) | {"SWAPRT_RUNTIME_DIR": str(tmp_path / "run1")}
        return subprocess.run([*hosts[1], *SWAPRT, *args], env=env, capture_output=True, text=True, timeout=60).stdout

    with start(1) as second, start(0) as first:
        for job in (first, second):
            job.wait_for("training")
        assert not any("secret" in part for process in first.family + second.family for part in process.cmdline())
        assert "Moved blocks.1 from rank 0 to rank 1" in on_host_1("reassign", "blocks.1=1")
        status = json.loads(on_host_1("status", "--json"))
        assert status["placement"]["blocks.1"] == 1 and len(status["ranks"]) == 2
        subprocess.run([*hosts[1], "ip", "link", "set", "cable", "down"], check=True, timeout=30)
        assert first.end(60) == second.end(60) == 1
        assert "rank 1 has sent no heartbeat" in first.output() and "lost contact with host 0" in second.output()


@pytest.mark.slow
def test_a_host_that_never_joins_is_named(tmp_path, hosts):
    flags = "--nnodes", 3, "--rdzv-backend", "c10d", "--rdzv-endpoint", "192.0.2.1:29400", ENDLESS
    with (
        Running(tmp_path, "--join-timeout", 15, *flags, prefix=hosts[0], env={"SWAPRT_KEY": "one"}) as first,
        Running(tmp_path, *flags, prefix=hosts[1], env={"SWAPRT_KEY": "another"}) as stranger,
    ):
        assert stranger.end(60) == 2 and "key differs from host 0's" in stranger.output()
        assert first.end(60) == 1 and "node rank 1, 2 did not join within 15 s" in first.output()
    with Running(tmp_path, *flags, prefix=hosts[0], env={"SWAPRT_KEY": "one"}) as waiting:
        wait_until(lambda: list((tmp_path / "run").glob("*.job")))
        waiting.launcher.send_signal(signal.SIGINT)
        assert waiting.end() == 130 and "Traceback" not in waiting.output()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_twenty_kills_end_with_the_weights_of_an_undisturbed_run(tmp_path, monkeypatch):
    from swaprt import SwaprtError, connect

    monkeypatch.setenv("SWAPRT_RUNTIME_DIR", str(tmp_path / "run"))
    rng, options = random.Random(0), ("--save-every", 1, "--steps", 100_000)  # most of the time goes into saves
    with Running(tmp_path, "--nproc", 2, "--max-restarts", 20, RESUMABLE, tmp_path / "shaken", *options) as job:
        for kill in range(20):
            job.wait_for("starting after", kill + 1)
            with connect() as client:
                time.sleep(rng.random() / 2)
                mover = subprocess.Popen(
                    [*SWAPRT, "reassign", *(f"{i}={rng.randrange(2)}" for i in range(8))], env=environment(tmp_path)
                )
                time.sleep(0.2 + rng.random() / 2)
                assert client.status()["ranks"]
                job.worker(rng.randrange(2)).kill()
                mover.wait(60)
        job.wait_for("starting after", 21)
        job.launcher.send_signal(signal.SIGUSR1)
        assert job.end(30) == 0
    steps = read_manifest(tmp_path / "shaken").step
    assert steps > 20 and swaprt(tmp_path, "launch", RESUMABLE, tmp_path / "calm", "--steps", steps).returncode == 0
    assert checksums(tmp_path / "shaken") == checksums(tmp_path / "calm")
    assert len(os.listdir(tmp_path / "shaken")) == 2 and not [
        *(tmp_path / "run").iterdir(),
        *(tmp_path / "tmp").iterdir(),
    ]
    with pytest.raises(SwaprtError, match="No swaprt job"):
        connect()


@pytest.mark.slow
def test_a_rank_that_never_joins_is_named(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import os, signal, swaprt\n"
        "if os.environ['RANK'] == '1':\n    os.kill(os.getpid(), signal.SIGSTOP)\n"
        "swaprt.init()\n"
    )
    done = swaprt(tmp_path, "launch", "--nproc", 2, "--timeout", 2, script)
    assert done.returncode and "rank 1 has not reached swaprt.init()" in done.stderr
