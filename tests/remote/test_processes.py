"""Under `swaprt run` the command is an ordinary process, and however it or a worker ends, nothing is left."""

import contextlib
import json
import os
import pickle
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

import psutil
import pytest
from jobs import TESTS, Running, alive, environment, messages, wait_until
from ranks import SWAPRT

from swaprt.errors import LinkError
from swaprt.remote.line import Line

SCRIPTS = TESTS / "scripts/unchanged"
LOOP = SCRIPTS / "small_loop.py"
EXAMPLE = TESTS.parent / "examples/notebook.ipynb"
slow = pytest.mark.slow


def variables(folder):
    own = environment(folder)
    return own | {"PYTHONPATH": f"{SCRIPTS}:{own['PYTHONPATH']}", "PATH": f"{folder}:{own['PATH']}"}


def run(folder, text, *flags, plain=False, command=("script.py",), **options):
    (folder / "script.py").write_text(text)
    start = [sys.executable] if plain else [*SWAPRT, "run", *(flags or ["--nproc", "2"])]
    options |= {"env": variables(folder), "cwd": folder, "capture_output": True, "text": True, "timeout": 200}
    return subprocess.run([*start, *command], **options)


def losses(text):
    return [float(loss) for loss in re.findall(r"step \d+ in \d+: (\S+)", text)]


EFFECTS = """
import os, sqlite3, subprocess, sys, threading, uuid, small_loop, torch
assert input("Go on? ") == "y" and not torch.distributed.is_initialized() and "RANK" not in os.environ
os.mkdir(folder := f"run-{uuid.uuid4()}")

def note(step):
    with sqlite3.connect("runs.db") as runs:
        runs.execute("create table if not exists steps (step)"), runs.execute("insert into steps values (1)")
    (thread := threading.Thread(target=os.system, args=["echo step >> shell.log"])).start(), thread.join()

model = small_loop.train(3, between=note)
torch.save(model.state_dict(), f"{folder}/model.pt")
print(sqlite3.connect("runs.db").execute("select count(*) from steps").fetchone(), open("shell.log").read().split())
breakpoint()
model(torch.ones(4, 7))
"""


def test_side_effects_input_the_debugger_and_a_traceback_are_those_of_python(tmp_path):
    done = run(tmp_path, EFFECTS, input="y\np round(model[0].weight.sum().item(), 3) != 0\nc\n")
    assert done.returncode == 1 and len(list(tmp_path.glob("run-*/model.pt"))) == 1, done.stderr
    assert "(3,) ['step', 'step', 'step']" in done.stdout and "(Pdb) True" in done.stdout
    frames = done.stderr.partition("Traceback (most recent call last):\n")[2]
    assert frames.startswith(f'  File "{tmp_path}/script.py", line 15') and "\nRuntimeError: " in frames
    assert "Plan:" in done.stderr and done.stderr.count("Traceback") == 1


FRONT_END = f"""#!{sys.executable}
import multiprocessing, subprocess, sys
def train():
    import small_loop
    small_loop.train(2)
if __name__ == "__main__":
    subprocess.run([sys.executable, "{LOOP}", "2"], check=True)
    (child := multiprocessing.get_context("spawn").Process(target=train)).start(), child.join()
    sys.exit(int(sys.argv[1]) + child.exitcode)
"""


@slow
def test_a_command_is_followed_into_its_children_which_train_in_turn(tmp_path):
    (tmp_path / "front-end").write_text(FRONT_END)
    (tmp_path / "front-end").chmod(0o755)
    done = run(tmp_path, "", command=["front-end", "7"])
    notices = [line for line in messages(done.stderr) if line.startswith("swaprt:")]
    assert done.returncode == 7 and done.stderr.count("Plan:") == len(notices) == 2, done.stderr
    assert len(found := losses(done.stdout)) == 4 and found[:2] == pytest.approx(found[2:])
    assert not [*(tmp_path / "run").iterdir(), *(tmp_path / "tmp").glob("swaprt-*")]


@slow
def test_a_child_that_trains_while_its_parent_has_the_workers_stays_whole(tmp_path):
    text = f"import subprocess, sys, small_loop; small_loop.train(2); subprocess.run([sys.executable, '{LOOP}', '2'])"
    done = run(tmp_path, text)
    assert "another process of this command has the workers" in done.stderr
    assert len(found := losses(done.stdout)) == 4 and found[:2] == pytest.approx(found[2:], rel=1e-4)


@slow
@pytest.mark.parametrize(
    ("text", "status", "last"),
    [
        ("print('nothing')", 0, "no model was split"),
        ("import swaprt; swaprt.init()", 1, "Start it with swaprt launch"),
        ("import torch, swaprt; swaprt.Pipeline(None, example=None)", 1, "Start it with swaprt launch"),
    ],
)
def test_a_script_that_is_not_for_it(tmp_path, text, status, last):
    done = run(tmp_path, text)
    assert done.returncode == status and last in done.stderr.splitlines()[-1]


UNSENDABLE = """
import socket, torch
class Layer(torch.nn.Linear):
    def forward(self, x):
        {line}
        return super().forward(x)
calls = Layer.count = 0
model = torch.nn.Sequential(Layer(2, 2), Layer(2, 2))
model[0].line = model[1].line = socket.socket()
model(torch.ones(1, 2))
print("the first step")
"""


@slow
@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("self.line.fileno()", "uses Layer.line, a socket, which cannot be sent"),
        ("global calls; calls += 1", "changes the number calls"),
        ("Layer.count += 1", "changes the number count"),
    ],
)
def test_what_cannot_be_sent_is_refused_by_name(tmp_path, line, complaint):
    done = run(tmp_path, UNSENDABLE.format(line=line))
    assert done.returncode == 1 and not done.stdout and complaint in done.stderr


@pytest.mark.parametrize(
    ("victim", "number", "status", "last"),
    [
        ("script", signal.SIGKILL, 137, "swaprt: the script's process was killed by SIGKILL"),
        pytest.param("worker", signal.SIGKILL, 137, "swaprt: rank 0 was killed by SIGKILL", marks=slow),
        pytest.param("launcher", signal.SIGKILL, -9, "", marks=slow),
        pytest.param("launcher", signal.SIGINT, 130, "KeyboardInterrupt", marks=slow),
        pytest.param("launcher", signal.SIGTERM, 143, "swaprt: stopped by SIGTERM", marks=slow),
    ],
)
def test_a_killed_process_ends_all_and_is_named_last(tmp_path, victim, number, status, last):
    with Running(tmp_path, "--nproc", 2, LOOP, verb="run") as job:
        job.wait_for("step 3 ")
        script = int(re.search(r"step 3 in (\d+)", job.output())[1])
        os.kill({"script": script, "launcher": job.launcher.pid}.get(victim) or job.worker(0).pid, number)
        assert job.end(20) == status and job.output().splitlines()[-1].startswith(last)


@slow
def test_on_a_terminal_the_script_reads_from_it_and_gets_one_interrupt(tmp_path):
    (tmp_path / "script.py").write_text(
        "import small_loop, sys, time\nassert sys.stdout.isatty() and input('Go on? ') == 'y'\n"
        "try: small_loop.train(None)\nexcept KeyboardInterrupt: time.sleep(2), small_loop.train(1), print('the end')"
    )
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(tmp_path)
        os.execve(sys.executable, [*SWAPRT, "run", "--nproc", "2", "script.py"], variables(tmp_path))
    seen, answers = b"", [(b"Go on?", b"y\n"), (b"step 3 ", b"\x03")]
    with contextlib.suppress(OSError):
        while more := os.read(terminal, 4096):
            seen += more
            if answers and answers[0][0] in seen:
                os.write(terminal, answers.pop(0)[1])
    assert os.waitpid(pid, 0)[1] == 0 and seen.rstrip().endswith(b"the end"), seen[-2000:].decode()


MORTAL = """
import os, sys, psutil, small_loop
def kill(step):
    others = [own for own in psutil.Process().parent().children() if own.environ().get("RANK") == str(step // 2)]
    for own in others if step in (1, 3) and sys.argv[1:] else ():
        own.kill()
print([round(own.sum().item(), 3) for own in small_loop.train(6, between=kill).state_dict().values()])
"""


@slow
def test_with_redundancy_a_plain_loop_outlives_its_workers(tmp_path):
    done = run(tmp_path, MORTAL, "--nproc", "3", "--redundancy", "1", command=["script.py", "kill"])
    plain = run(tmp_path, MORTAL, plain=True)
    assert done.returncode == 0 and done.stderr.count("recovered on") == 2, done.stderr
    assert losses(done.stdout) == pytest.approx(losses(plain.stdout), rel=1e-3)
    found, expected = (eval(own.stdout.splitlines()[-1]) for own in (done, plain))
    assert found == pytest.approx(expected, abs=5e-3)


MORTAL_TRAINER = """
import sys, psutil, torch, transformers
from habits import llama
class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        for own in psutil.Process().parent().children() if state.global_step == 2 and sys.argv[1:] else ():
            if own.environ().get("RANK") == "0":
                own.kill()
torch.manual_seed(0)
args = transformers.TrainingArguments("out", max_steps=4, gradient_accumulation_steps=3, save_steps=3)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (24, 8))]
print(transformers.Trainer(llama(), args, train_dataset=rows, callbacks=[Kill()]).train().training_loss)
"""


@slow
def test_with_redundancy_a_trainer_outlives_a_worker(tmp_path):
    done = run(tmp_path, MORTAL_TRAINER, "--nproc", "3", "--redundancy", "1", command=["script.py", "kill"])
    assert done.returncode == 0 and "recovered on 2 ranks" in done.stderr, done.stderr
    plain = run(tmp_path, MORTAL_TRAINER, plain=True)
    assert float(done.stdout.splitlines()[-1]) == pytest.approx(float(plain.stdout.splitlines()[-1]), rel=1e-5)


@slow
def test_a_failed_command_starts_again(tmp_path):
    text = "import os, small_loop; small_loop.train(1); os.path.exists('once') or (open('once', 'x'), os._exit(3))"
    done = run(tmp_path, text, "--nproc", "2", "--max-restarts", "1")
    assert done.returncode == 0 and done.stderr.count("Plan:") == 2 and "starting again" in done.stderr


@slow
def test_on_two_hosts_the_first_runs_the_script(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    with contextlib.ExitStack() as stack:
        jobs = []
        for node, count in enumerate((1, 2)):
            (folder := tmp_path / str(node)).mkdir()
            own = [*flags, "--node-rank", node, "--nproc", count, LOOP, 3]
            jobs.append(stack.enter_context(Running(folder, *own, env={"SWAPRT_KEY": "secret"}, verb="run")))
        assert [job.end(120) for job in jobs] == [0, 0] and "over 3 ranks" in jobs[0].output()
        plain = run(tmp_path, "import small_loop; small_loop.train(3)", plain=True)
        assert losses(jobs[0].output()) == pytest.approx(losses(plain.stdout), rel=1e-4) and not jobs[1].output()


# Signatures


class Trap:
    def __reduce__(self):
        return pytest.fail, ("an unsigned pickle was opened",)


def connected(key, other_key):
    """Two ends of a line, or the error that each has raised, and a copy of the second one's socket."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sockets = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
    ends, raw = [None, None], Connection(os.dup(sockets[1].fileno()))

    def open_end(place, own_key):
        try:
            ends[place] = Line(sockets[place], own_key, leads=bool(place))
        except LinkError as error:
            ends[place] = error

    (thread := threading.Thread(target=open_end, args=[1, other_key])).start()
    open_end(0, key)
    thread.join()
    return *ends, raw


def test_a_message_without_the_jobs_signature_is_never_opened():
    assert all(isinstance(end, LinkError) for end in connected(b"the job's", b"another")[:2])
    worker, script, raw = connected(b"key", b"key")
    script.send(b"first")
    assert worker.receive() == b"first"
    raw.send_bytes(bytes(32) + pickle.dumps(Trap()))
    with pytest.raises(LinkError, match="not signed"):
        pickle.loads(worker.receive())


def test_a_signed_message_cannot_be_repeated():
    worker, script, raw = connected(b"key", b"key")
    script.send(b"once")
    recorded = Connection(os.dup(worker.fileno())).recv_bytes()
    raw.send_bytes(recorded), raw.send_bytes(recorded)
    assert worker.receive() == b"once"
    with pytest.raises(LinkError, match="not signed"):
        worker.receive()


# Notebooks


@slow
def test_a_notebooks_cells_can_be_repeated_and_interrupted(tmp_path):
    from jupyter_client.manager import KernelManager

    def cell(code, interrupt_at=None):
        number, texts = client.execute(code), []
        while (message := client.get_iopub_msg(timeout=120))["content"].get("execution_state") != "idle" or (
            message["parent_header"].get("msg_id") != number
        ):
            texts.append(message["content"].get("text") or message["content"].get("ename") or "")
            if interrupt_at and interrupt_at in "".join(texts):
                interrupt_at = manager.interrupt_kernel()
        return "".join(texts)

    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env=variables(tmp_path) | {"IPYTHONDIR": str(tmp_path)}, cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        cells = [
            "".join(own["source"]) for own in json.loads(EXAMPLE.read_text())["cells"] if own["cell_type"] == "code"
        ]
        first = "".join(map(cell, cells))
        assert "Error" not in first and first.count("Plan:") == 1, first
        assert "KeyboardInterrupt" in cell("train(10**6)", interrupt_at="loss") and "loss" in cell("train(2)")
        again = "".join(map(cell, cells))
        assert again.count("Plan:") == 1 and len(numbers := re.findall(r"loss (\S+)", first)) > 1
        assert list(map(float, re.findall(r"loss (\S+)", again))) == pytest.approx(list(map(float, numbers)), abs=2e-3)
        family = psutil.Process(manager.provisioner.pid).children(recursive=True)
        assert len(family) >= 2
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    wait_until(lambda: not any(map(alive, family)), 20)
