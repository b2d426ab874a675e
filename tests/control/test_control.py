"""A running job, steered from outside: status, reassignments, traces, and clients that misbehave."""

import concurrent.futures
import json
import random
import stat
import subprocess
import time
from contextlib import closing
from dataclasses import replace

import msgpack
import pytest
import zmq
from jobs import TESTS, Running, environment, swaprt, wait_until
from problems import even
from ranks import SWAPRT

from swaprt import SwaprtError, connect
from swaprt.control import messages, registry
from swaprt.control.channel import Channel
from swaprt.control.client import Client
from swaprt.control.coordinator import Coordinator
from swaprt.control.health import Health
from swaprt.control.messages import MAX_BYTES, Heartbeat, Reassign, Request
from swaprt.errors import ControlError
from swaprt.plan.revise import Change, Decision

START = {"first": 0, "blocks.0": 0, "blocks.1": 0, "blocks.2": 1, "blocks.3": 1, "last": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    with (
        pytest.MonkeyPatch.context() as patch,
        Running(folder, "--nproc", 2, "--name", "demo", TESTS / "scripts/endless.py", folder) as job,
    ):
        patch.setenv("SWAPRT_RUNTIME_DIR", str(folder / "run"))
        job.wait_for("training", 2)
        yield folder


@pytest.fixture
def client(folder):
    """After each test, training must still be going on."""
    with connect() as client:
        wait_until(lambda: client.status()["step"])
        client.reassign(START)
        yield client
        step = client.status()["step"]
        wait_until(lambda: client.status()["step"] > step + 2, 30)


def raw_socket(own_keys=None):
    address, socket = registry.find(None), zmq.Context.instance().socket(zmq.DEALER)
    socket.curve_serverkey, socket.linger = address.keys[0], 0
    socket.curve_publickey, socket.curve_secretkey = own_keys or address.keys
    socket.connect(address.endpoint)
    return socket


def answer(socket, *frames, seconds=20):
    socket.send_multipart(frames)
    return msgpack.unpackb(socket.recv()) if socket.poll(1000 * seconds) else None


def test_status(folder, client):
    status = json.loads(swaprt(folder, "status", "--json").stdout)
    assert status["step"] > 0 and status["placement"] == START and status["samples_per_second"] > 0
    for rank in status["ranks"]:
        assert len(rank["layers"]) == 3 and 0 <= rank["busy"] <= 1 and rank["memory_bytes"] > 0
        assert rank["heartbeat_age_seconds"] < 10
    text = swaprt(folder, "status", "--job", "demo", "--layers").stdout
    assert "first … blocks.1" in text and "backward" in text
    assert "No job is named 'other'. Choose with --job: demo." in swaprt(folder, "status", "--job", "other").stderr
    with subprocess.Popen(
        [*SWAPRT, "status", "--watch", "--json"], env=environment(folder), stdout=subprocess.PIPE
    ) as watch:
        steps = [json.loads(watch.stdout.readline())["step"] for _ in range(4)]
        watch.terminate()
    assert steps[-1] > steps[0]


def test_reassign_dry_run_drain_and_auto(folder, client):
    assert "Would move blocks.1 from rank 0 to rank 1" in swaprt(folder, "reassign", "--dry-run", "blocks.1=1").stdout
    assert client.status()["placement"] == START
    text = swaprt(folder, "reassign", "blocks.1=1").stdout
    assert all(part in text for part in ("Moved blocks.1 from rank 0 to rank 1", "KiB in a pause of", "Predicted step"))
    assert client.status()["placement"] == START | {"blocks.1": 1}
    assert swaprt(folder, "reassign", "--drain", 0).returncode == 0
    assert set(client.status()["placement"].values()) == {1}
    assert "is the last with any layers" in swaprt(folder, "reassign", "--drain", 1).stderr
    assert client.reassign({"blocks.[02]": 0}).moved == {"blocks.0": (1, 0), "blocks.2": (1, 0)}
    assert set(client.reassign(auto=True).placement.values()) == {0, 1}


def test_trace_from_outside(folder, client):
    assert swaprt(folder, "trace", folder / "out.json").returncode == 0
    assert {event["pid"] for event in json.loads((folder / "out.json").read_text())["traceEvents"]} == {0, 1}
    assert "Cannot write a trace" in swaprt(folder, "trace", folder / "missing" / "out.json").stderr


def test_bad_moves(client):
    for placement, reason in (
        ({"block.1": 1}, "Did you mean 'blocks.1'"),
        ({"last": 2}, "ranks 0 to 1"),
        ({"last": "x"}, "Give a rank"),
    ):
        with pytest.raises(SwaprtError, match=reason):
            client.reassign(placement)
    assert client.status()["placement"] == START


def test_two_requests_at_once(client):
    def move(placement):
        with connect("demo") as own:
            return own.reassign(placement).moved

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(move, [{"blocks.1": 1}, {"last": 0}])) == [{"blocks.1": (0, 1)}, {"last": (1, 0)}]
    assert client.status()["placement"] == START | {"blocks.1": 1, "last": 0}


def test_a_client_that_dies_and_a_retry(client):
    request = messages.encode(Request(1, "once", "reassign", Reassign(Change({"blocks.1": 1}))))
    with raw_socket() as socket:
        assert answer(socket, messages.encode(Request(1, "hello", "status")))
        socket.linger = 5000
        socket.send(request)
    wait_until(lambda: client.status()["placement"]["blocks.1"] == 1)
    client.reassign(START)
    with raw_socket() as socket:
        assert answer(socket, request)["body"]["moved"] == {"blocks.1": [0, 1]}
    assert client.status()["placement"] == START


def test_an_order_that_no_step_takes_is_withdrawn(folder, client):
    (folder / "hang").touch()
    try:
        time.sleep(1.5)  # for the step under way to reach the layer that hangs
        step = client.status()["step"]
        with pytest.raises(ControlError, match="Nothing was changed"):
            client.reassign({"last": 0}, timeout=1)
    finally:
        (folder / "hang").unlink()
    wait_until(lambda: client.status()["step"] > step + 2)
    assert client.status()["placement"] == START


def test_the_key(folder, client):
    assert stat.S_IMODE((folder / "run" / "demo.job").stat().st_mode) == 0o600
    with raw_socket(zmq.curve_keypair()) as socket:  # it knows the public key, and nothing more
        assert answer(socket, messages.encode(Request(1, "x", "status")), seconds=1) is None
    with (
        Client(replace(registry.find(None), key=registry.new_key())) as wrong,
        pytest.raises(ControlError, match="key"),
    ):
        wrong.status()


def test_malformed_and_oversized_messages(client):
    rng, good = random.Random(0), messages.encode(Request(1, "id", "reassign", Reassign(Change({"last": 1}), True)))
    with raw_socket() as socket:
        cases = {
            "not msgpack": [b"\xc1"],
            "Malformed Request": [msgpack.packb([1, 2])],
            "one frame": [b"a", b"b"],
            "protocol 1, not 2": [messages.encode(Request(2, "a", "status"))],
            "no request 'dance'": [messages.encode(Request(1, "b", "dance"))],
            "Malformed Reassign": [messages.encode(Request(1, "c", "reassign", {"change": 5}))],
        }
        for reason, frames in cases.items():
            assert reason in answer(socket, *frames)["body"]
        for _ in range(200):
            assert answer(socket, good[: rng.randrange(len(good))] + rng.randbytes(rng.randrange(3)))["version"] == 1
        assert answer(socket, bytes(MAX_BYTES + 4096), seconds=1) is None


def test_a_name_inside_a_layer_opens_it(client):
    assert client.reassign({"blocks.0.up": 1}).moved == {"blocks.0.up": (0, 1)}
    assert client.status()["placement"]["blocks.0.down"] == 0


def test_a_request_that_overtakes_the_news_of_a_recovery(tmp_path, monkeypatch):
    def planned(ranks):
        problem = even(ranks=ranks, measured=True)
        return problem, messages.check(channel.ask("plan", messages.PlanRequest(0, problem), timeout=20), Decision)

    monkeypatch.setenv("SWAPRT_RUNTIME_DIR", str(tmp_path))
    with closing(Coordinator("test", print)) as coordinator, closing(Channel(coordinator.address)) as channel:
        channel.ask("adopted", messages.Adoption(0, *planned(3), [], {}, True), timeout=20)
        problem, made = planned(2)
        request = messages.PlanRequest(0, problem, made.plan.placement, Change({"l7": 0}), basis=made.plan.number)
        moved = messages.check(channel.ask("plan", request, timeout=20), Decision)
    assert moved.plan.placement == made.plan.placement | {"l7": 0} and len(moved.times.speeds) == 2


def test_a_job_that_stands_still_for_a_minute_says_once_where_each_rank_is():
    health, said = Health(timeout=1800), {}
    for now in range(300):
        health.hear(Heartbeat(0, activity="pipe.step()", waiting=True, progress=now // 200, place="train.py:7"), now)
        health.hear(Heartbeat(1, 1, place="data.py:31"), now)
        said[now] = health.notice(now)
        assert not health.diagnose(now)
    assert [now for now in said if said[now]] == [60, 260]
    _, first, second = said[60].splitlines()
    assert "rank 0 waits" in first and "pipe.step()" in first and first.endswith("train.py:7")
    assert "rank 1 is" in second and second.endswith("data.py:31")


def test_slow_work_is_not_taken_for_a_stall():
    health = Health(timeout=10)
    for now in range(100):  # rank 0 waits all the time, while rank 1 gets on with a long save
        health.hear(Heartbeat(0, activity="pipe.save()", waiting=True), now)
        health.hear(Heartbeat(1, 1, activity="pipe.save()", progress=now // 8), now)
        assert not health.diagnose(now)
    for now in range(100, 200):  # both are in the script's own code
        health.hear(Heartbeat(0), now)
        health.hear(Heartbeat(1, 1), now)
        assert not health.diagnose(now)
