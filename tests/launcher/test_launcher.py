"""`swaprt launch` and `swaprt plan`: how jobs start, and that they end cleanly however they end."""

import json
import signal
import subprocess
import sys
import sysconfig

import psutil
import pytest
from jobs import TESTS, Running, environment, messages, swaprt
from ranks import ROOT

from swaprt.errors import UsageError
from swaprt.job import slurm_variables
from swaprt_launcher.options import Options

ENDLESS, MINIMAL = TESTS / "scripts" / "endless.py", ROOT / "examples" / "minimal.py"
IDLE = """
import json, os, subprocess, sys, time
print(json.dumps([sys.argv[1:], dict(os.environ)]))
subprocess.Popen(["sleep", "600"])
print("training", flush=True)
time.sleep(600)
"""


def losses(output):
    return [float(line.split()[-1]) for line in output.splitlines() if " loss " in line]


@pytest.mark.slow
def test_the_culprits_traceback_comes_last_and_two_jobs_do_not_collide(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        Running(tmp_path, "--nproc", 2, ENDLESS, tmp_path / "a") as a,
        Running(tmp_path, "--nproc", 2, ENDLESS, tmp_path / "b") as b,
    ):
        for job in (a, b):
            job.wait_for("training", 2)
        assert "[rank 0] training" in a.output() and "[rank 1] training" in a.output()
        assert "2 jobs are running" in swaprt(tmp_path, "status").stderr
        processes = [psutil.Process(a.launcher.pid), *a.family]
        listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}

        (tmp_path / "a" / "raise").touch()
        assert a.end() == 1
        cause, place = a.output().splitlines()[-2:]
        assert cause == "ZeroDivisionError: [bold]the real cause" and "on rank 1, in pipe.step()" in place
        assert a.output().count("Traceback") == 1
        assert "rank 1 failed" in a.output() and b.launcher.poll() is None

        (tmp_path / "b" / "leave").touch()
        assert b.end() == 1
        assert "Rank 1 left the job while rank 0 was in pipe.step()" in b.output().splitlines()[-1]
    assert not [*(tmp_path / "run").iterdir(), *(tmp_path / "tmp").iterdir()]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_signals_to_the_launcher_leave_no_process(tmp_path, number):
    (tmp_path / "idle.py").write_text(IDLE)
    with Running(tmp_path, "--standalone", "--nproc_per_node=2", tmp_path / "idle.py", "--nproc", "a b") as job:
        job.wait_for("training", 2)
        args, variables = json.loads(next(x for x in job.output().splitlines() if x.startswith("[rank 1] ["))[9:])
        expected = {
            "RANK": "1",
            "LOCAL_RANK": "1",
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
        }
        assert args == ["--nproc", "a b"] and expected.items() <= variables.items() and len(job.family) == 4
        job.worker(0).suspend()
        job.launcher.send_signal(number)
        assert job.end() in (128 + number, -number)
        assert "Traceback" not in job.output()
    assert "No swaprt job is running" in swaprt(tmp_path, "status").stderr
    assert not [*(tmp_path / "run").iterdir(), *(tmp_path / "tmp").iterdir()]


def test_a_killed_worker_is_named(tmp_path):
    with Running(tmp_path, "--nproc", 2, ENDLESS, tmp_path) as job:
        job.wait_for("training", 2)
        job.worker(1).kill()
        assert job.end() == 137
        assert "rank 1 was killed by SIGKILL" in job.output().splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stopped", "stuck"])
def test_a_rank_that_holds_the_job_up_is_named(tmp_path, how):
    with Running(tmp_path, "--nproc", 2, "--timeout", 12, ENDLESS, tmp_path) as job:
        job.wait_for("training", 2)
        job.worker(1).suspend() if how == "stopped" else (tmp_path / "hang").touch()
        assert json.loads(swaprt(tmp_path, "status", "--json").stdout)["placement"]["last"] == 1
        assert job.end(60) == 1
        expected = (
            "rank 1 has sent no heartbeat"
            if how == "stopped"
            else "rank 1 is stuck in pipe.step(), forward of microbatch"
        )
        assert expected in job.output().splitlines()[-1]


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["launch", "nowhere.py"], "There is no script 'nowhere.py'"),
        (["launch", "--nproc", "0", MINIMAL], "--nproc is 0"),
        (["launch", "--nnodes", "2", MINIMAL], "need --master-addr"),
        (["launch", "--name", "../x", MINIMAL], "cannot be a job's name"),
        (["launch", "--frobnicate", MINIMAL], "No such option"),
        (["plan", "--nproc", "2", "--flops", "fast", MINIMAL], "--flops is 'fast'"),
        (["plan", "--nproc", "40", MINIMAL], "at most 14 stages, too few for 40 ranks"),
        (["reassign", "blocks.1"], "Write LAYER=RANK"),
    ],
)
def test_bad_commands_get_one_line(tmp_path, args, reason):
    done = swaprt(tmp_path, *args)
    assert done.returncode and len(messages(done.stderr)) == 1 and reason in done.stderr


@pytest.mark.slow
def test_more_ranks_than_the_model_can_be_cut_into(tmp_path):
    code = "import swaprt, torch; swaprt.Pipeline(torch.nn.Sequential(torch.nn.Linear(2, 2)), example=torch.ones(2, 2))"
    (tmp_path / "small.py").write_text(code)
    done = swaprt(tmp_path, "launch", "--nproc", 2, tmp_path / "small.py")
    assert done.returncode == 1 and len(messages(done.stderr)) == 1 and "at most 1 stage, too few for 2" in done.stderr


def test_more_processes_than_gpus():
    options = Options(*[None] * 3, "3", *[None] * 12)
    with pytest.raises(UsageError, match="--nproc 3 needs 3 GPUs, and this host has 2"):
        options.processes(gpus=2)
    options.nproc = "auto"
    assert (options.processes(gpus=4), options.processes(gpus=0)) == (4, 1)


def test_plan_ends_quietly_after_the_scripts_exit_handlers(tmp_path):
    (tmp_path / "script.py").write_text(f"import atexit; atexit.register(print, 'the end')\n{MINIMAL.read_text()}")
    done = swaprt(tmp_path, "plan", "--nproc", 2, tmp_path / "script.py")
    assert done.returncode == 0 and "Plan:" in done.stdout and done.stdout.endswith("the end\n")
    assert all(line.startswith("swaprt:") for line in done.stderr.splitlines())


@pytest.mark.slow
def test_a_plan_that_cannot_be_printed_fails_the_command(tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; sys.stdout.close()\n{MINIMAL.read_text()}")
    done = swaprt(tmp_path, "plan", "--nproc", 2, tmp_path / "script.py")
    assert done.returncode and "closed file" in done.stderr


@pytest.mark.slow
def test_plan_for_devices_described_by_flags(tmp_path):
    text = swaprt(tmp_path, "plan", "--nproc", 4, MINIMAL).stdout
    assert all(part in text for part in ("bubble", "peak", "rank 3   |", "(chosen)")) and " loss " not in text
    plan = json.loads(
        swaprt(tmp_path, "plan", "--nproc", 4, "--json", "--flops", "1G", "--memory", "1GiB", MINIMAL).stdout
    )
    assert set(plan["placement"].values()) == {0, 1, 2, 3} and plan["ranks"][0]["budget"] < 1 << 30
    assert plan["step_seconds"] > 3 * 2 * 64 * 6 * 256 * 256 / 1e9 / 4


@pytest.mark.slow
def test_torchrun_srun_and_plain_python(tmp_path):
    def start(*command, **variables):
        return subprocess.Popen(
            [sys.executable, *command], env=environment(tmp_path) | variables, stdout=subprocess.PIPE, text=True
        )

    slurm = {
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "1",
        "SLURM_JOB_ID": str(psutil.Process().pid),
    }
    runs = [
        start(MINIMAL),
        start("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", MINIMAL),
    ]
    runs += [start(MINIMAL, **slurm, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    try:
        curves = [losses(run.communicate(timeout=200)[0]) for run in runs]
    finally:
        for run in runs:
            run.terminate()
    assert [run.returncode for run in runs] == [0] * 4
    assert all(curve[-1] < curve[0] / 2 for curve in curves[:3]) and not curves[3]


def test_slurm_host_lists():
    given = {"SLURM_STEP_NODELIST": "gpu[03-05,09],big1", "SLURM_NTASKS": "8", "SLURM_PROCID": "5", "SLURM_JOB_ID": "7"}
    assert {"MASTER_ADDR": "gpu03", "RANK": "5", "WORLD_SIZE": "8"}.items() <= slurm_variables(given).items()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copies_run_the_example(tmp_path, source):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=environment(tmp_path), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("git", "clone", "--quiet", ROOT, "clone")
    target = f"git+file://{tmp_path}/clone"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "clone")
        (target,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", target)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # torch, but not the checkout's own hook
    assert run("env/bin/python", "-c", "import swaprt; print(swaprt.__file__)").startswith(str(site))
    curve = losses(run("env/bin/swaprt", "launch", "--nproc", "2", MINIMAL))
    assert curve[-1] < curve[0] / 2
