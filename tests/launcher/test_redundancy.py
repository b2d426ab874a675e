"""Workers die, and the others end with the weights of an undisturbed run."""

import functools
import json
import os
import random
import re
import signal
import subprocess
import sys

import pytest
from jobs import TESTS, Running, alive, environment, swaprt
from test_failures import hosts  # noqa: F401

from swaprt.checkpoint.format import read_manifest
from swaprt.resilience.mirrors import buddies

MORTAL = TESTS / "scripts/mortal.py"


def run(folder, nproc, /, *flags, status=0, **given):
    with Running(folder, "--nproc", nproc, *flags, MORTAL, json.dumps(given), cwd=folder) as job:
        job.wait_for("step 0 of")
        assert job.end(200) == status, job.output()
    assert not [*(folder / "run").iterdir(), *(folder / "tmp").glob("swaprt-*")]
    return job.output()


def outcome(output):
    """The weights' digest, and each step's loss. A worker has made each step once, until it died."""
    steps = re.findall(r"step (\d+) of worker (\d) has loss (\S+)", output)
    for worker in {worker for _, worker, _ in steps}:
        own = [int(step) for step, who, _ in steps if who == worker]
        assert own == list(range(len(own)))
    (digest,) = re.findall(r"the end, .*: (\w+)", output)
    return digest, sorted({(int(step), loss) for step, _, loss in steps})


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    @functools.cache
    def undisturbed(given):
        given = json.loads(given)
        given["options"] = given.get("options", {}) | {"redundancy": 0}
        return outcome(run(tmp_path_factory.mktemp("calm"), 1, **given))

    return lambda **given: undisturbed(json.dumps(given))


def test_buddies():
    assert buddies("aa") == [1, 0] and buddies("aaa") == [1, 2, 0] and buddies("aaaa") == [1, 0, 3, 2]
    for hosts_ in ("aab", "abb", "aabb", "aaabc", "aaaaabbb"):
        assert all(hosts_[buddy] != own for own, buddy in zip(hosts_, buddies(hosts_), strict=True))


DEATHS = {
    "an update of rank 0, then a backward pass": (3, [[0, 2, "update"], [2, 5, "backward"]]),
    "forward, clipping and between steps": (4, [[3, 0, "forward"], [0, 3, "clipping"], [1, 5, "between"]]),
    "a move and both kinds of save": (4, [[1, 1, "move"], [0, 3, "save"], [2, 6, "save"]]),
    "a recovery": (4, [[0, 2, "script"], [2, 2, "recovery"]]),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * bool(i)) for i, n in enumerate(DEATHS)])
def test_at_each_kind_of_moment(tmp_path, calm, name):
    nproc, deaths = DEATHS[name]
    output = run(tmp_path, nproc, deaths=deaths, folder=str(tmp_path))
    assert outcome(output) == calm() and f"on {nproc - len(deaths)} ranks:" in output
    assert "Mirrors take up to" in output and read_manifest(tmp_path / "saved").step == 16


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(70))
def test_two_hundred_kills_at_random_moments(tmp_path, calm, seed):
    """Sixty jobs of four ranks lose three each, and ten jobs of three lose two."""
    rng, nproc = random.Random(seed), 3 if seed % 7 == 0 else 4
    deaths = [[worker, 1 + 4 * turn, rng.random()] for turn, worker in enumerate(rng.sample(range(nproc), nproc - 1))]
    output = run(tmp_path, nproc, deaths=deaths, steps=13, **{"folder": str(tmp_path)} if seed % 2 else {})
    assert outcome(output) == calm(steps=13) and output.count("dying at") == nproc - 1


@pytest.mark.slow
@pytest.mark.parametrize("place", ["between", "accumulated", "backward"])
def test_without_redundancy_a_loss_in_an_open_step_ends_the_job_by_name(tmp_path, place):
    output = run(tmp_path, 2, status=137, deaths=[[1, 2, place]], habit="calling", options={"redundancy": 0})
    assert "rank 1" in output.splitlines()[-1].lower() and "step 2 of" not in output


WAYS = {
    "a scaler": ({"habit": "scaling"}, "clipping", "update"),
    "masters": ({"dtype": "bfloat16", "options": {"master_weights": True}}, "clipping", "update"),
    "meddling": ({"habit": "meddling"}, "clipping", "backward"),
    "resetting": ({"habit": "resetting"}, "forward", "backward"),
    "calls of the model": ({"habit": "calling"}, "between", "accumulated"),
    "calls of the model, and clipping": ({"habit": "calling"}, "clipping", "update"),
    "an average": ({"habit": "averaging"}, "script", "averaged"),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_train(tmp_path, calm, way):
    given, first, second = WAYS[way]
    assert outcome(run(tmp_path, 3, deaths=[[2, 2, first], [1, 5, second]], **given)) == calm(**given)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [2, 4])
def test_replicas_and_the_scripts_own_calls(tmp_path, calm, replicas):
    deaths, options = [[0, 2, "update"], [2, 5, "forward"]], {"replicas": replicas}
    output = run(tmp_path, 4, deaths=deaths, habit="plain", options=options)
    losses = [[float.fromhex(loss) for _, loss in steps] for _, steps in (outcome(output), calm(habit="plain"))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and "each other's mirrors" in output


@pytest.mark.slow
@pytest.mark.parametrize(("nproc", "budget"), [(4, None), (6, "4.3MiB")])
def test_replicas_are_kept_while_they_pay(tmp_path, calm, nproc, budget):
    """They pay on long rows. Where a replica needs two ranks, five survivors leave one spare."""
    options = {"replicas": nproc // 2, "memory_budget": budget, "swap_dir": False, "microbatches": 6}
    given = {"habit": "large", "steps": 4, "length": 6 if budget else 512}
    output = run(tmp_path, nproc, deaths=[[1, 1, "backward"]], options=options, **given)
    calmly = calm(options={"microbatches": 6}, **given)
    losses = [[float.fromhex(loss) for _, loss in steps] for _, steps in (outcome(output), calmly)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert f"over {2 if budget else 3} replicas" in output.partition("recovered on")[2]


@pytest.mark.slow
def test_lightning(tmp_path):
    def train(nproc, *deaths):
        done = swaprt(tmp_path, "launch", "--nproc", nproc, TESTS / "scripts/mortal_lightning.py", tmp_path, *deaths)
        assert done.returncode == 0 and done.stderr.count("recovered on") == len(deaths), done.stdout + done.stderr
        return re.findall(r"the end: (\S+)", done.stdout)

    assert train(3, "0:2", "2:4") == train(1) != []


@pytest.mark.slow
def test_survivors_swap_what_no_longer_fits(tmp_path, calm):
    even = {"": 0, "blocks.[23]": 1, "blocks.[45]": 2, "head": 2}  # at some timings, one that swaps a little is faster
    options = {"memory_budget": "3.6MiB", "placement": even}
    output = run(tmp_path, 3, deaths=[[1, 2, "update"], [0, 5, "update"]], habit="large", options=options)
    assert "swapped out" not in output.partition("dying")[0] and "1 ranks, swapping" in output
    assert outcome(output) == calm(habit="large")


@pytest.mark.slow
def test_what_cannot_fit_is_saved(tmp_path):
    options = {"memory_budget": "3.6MiB", "swap_dir": False}
    output = run(tmp_path, 3, "--name", "tight", status=137, deaths=[[1, 1, "script"]], habit="large", options=options)
    assert f"after step 4, in {tmp_path / 'tight-rescue'}" in output
    run(tmp_path, 1, habit="large", deaths=[[0, 2, "forward"]], folder=str(tmp_path), status=137)
    rescued, expected = (read_manifest(tmp_path / name).tensors for name in ("tight-rescue", "saved"))
    assert all(rescued[key].crc32 == stored.crc32 for key, stored in expected.items() if "random" not in key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "status", "said"),
    [
        ({"deaths": [[0, 2, "script"], [1, 2, "recovery"]]}, 137, "is lost together with its mirror"),
        ({"deaths": [[2, 2, "script"]], "habit": "meddling"}, 137, "the script changes head.weight"),
        ({"deaths": [[1, 2, "forward"]], "habit": "raising"}, 1, "a fault of the script's"),
    ],
    ids=["a buddy too", "meddling", "an exception"],
)
def test_what_ends_the_job(tmp_path, given, status, said):
    output = run(tmp_path, 3, "--max-restarts", 1, status=status, **given)
    assert said in output and "starting again" in output and "recovered" not in output


@pytest.mark.slow
def test_a_stopped_worker_is_put_down_and_status_says_so(tmp_path, calm):
    given = json.dumps({"deaths": [[1, 1, "backward"]], "habit": "stopping", "pause": 1})
    with Running(tmp_path, "--nproc", 3, "--timeout", 10, MORTAL, given) as job:
        job.wait_for("step 0 of", 3)
        stopped = job.worker(1)
        job.wait_for("step 2 of")
        assert not alive(stopped)
        text = swaprt(tmp_path, "status").stdout
        assert job.end(60) == 0 and outcome(job.output()) == calm()
    assert all(part in text for part in ("started as rank 1", "sent no heartbeat", "recovered on 2", "whole again"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "cut off"])
def test_a_whole_host(tmp_path, calm, hosts, how):  # noqa: F811
    def start(node):
        own = {"SWAPRT_KEY": "a shared secret", "SWAPRT_RUNTIME_DIR": str(tmp_path / f"run{node}")}
        flags = "--nproc", 2, "--nnodes", 2, "--node-rank", node, "--master-addr", "192.0.2.1"
        flags += "--timeout", 20 if how == "cut off" else 600
        return Running(tmp_path, *flags, MORTAL, json.dumps({"pause": 0.3}), prefix=hosts[node], env=own)

    with start(1) as second, start(0) as first:
        for job in (first, second):
            job.wait_for("step 1 of")
        if how == "killed":
            for process in second.family:
                process.kill()
            second.launcher.send_signal(signal.SIGKILL)
        else:
            subprocess.run([*hosts[1], "ip", "link", "set", "cable", "down"], check=True, timeout=30)
        assert first.end(120) == 0 and second.end(60) != 0
        assert outcome(first.output()) == calm() and "the end, on 2 ranks" in first.output()


@pytest.mark.parametrize(
    "device", [pytest.param("late", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_on_a_device(tmp_path, device):
    """The double cannot abort a transfer, so there the worker dies between two calls."""

    def train(nproc, *deaths):
        script = [TESTS / "scripts/on_late_device.py"] * (device == "late") + [MORTAL]
        given = json.dumps({"steps": 3, "deaths": deaths, "habit": "plain"})
        visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device == "gpu" else ""}
        with Running(tmp_path, "--nproc", nproc, "--share-gpus", *script, given, env=visible) as job:
            assert job.end(200) == 0
        return [float.fromhex(loss) for _, loss in outcome(job.output())[1]]

    assert train(3, [0, 1, "backward" if device == "gpu" else "update"]) == pytest.approx(train(1), rel=1e-4)


@pytest.mark.slow
def test_torchrun_is_refused(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"
    done = subprocess.run(
        [*torchrun, MORTAL, "{}"], env=environment(tmp_path), capture_output=True, text=True, timeout=200
    )
    assert done.returncode and "redundancy needs swaprt launch or swaprt run. torchrun's agent" in done.stderr


@pytest.mark.slow
def test_the_trainer(tmp_path):
    """Rank 0 dies just before it would print a step."""
    from safetensors.torch import load_file

    def train(name, nproc, *deaths):
        done = swaprt(
            tmp_path, "launch", "--nproc", nproc, TESTS / "scripts/mortal_trainer.py", tmp_path / name, *deaths
        )
        assert done.returncode == 0 and done.stdout.count("'loss'") == 6 - bool(deaths), done.stdout + done.stderr
        assert len(json.loads((tmp_path / name / "checkpoint-6/trainer_state.json").read_text())["log_history"]) == 6
        assert (tmp_path / name / "checkpoint-4/optimizer.pt").exists()
        return load_file(tmp_path / name / "model.safetensors")

    calm, shaken = train("calm", 1), train("shaken", 3, "0:2", "2:5")
    assert calm.keys() == shaken.keys() and all(calm[key].equal(shaken[key]) for key in calm)
