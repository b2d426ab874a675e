"""What the ranks say to each other, who is blamed when a link fails, and what NCCL is told beforehand."""

import os
import threading
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import torch
from jobs import wait_until
from nets import Net, mse, pairs
from ranks import on_ranks

import swaprt
from swaprt.comm import groups
from swaprt.comm.groups import Groups
from swaprt.comm.transport import Transport
from swaprt.comm.wire import Wire
from swaprt.control.messages import Heartbeat
from swaprt.devices import gpus
from swaprt.devices.device import Device
from swaprt.errors import LinkError, OutOfStepError, PeerLeftError, UsageError
from swaprt.resilience import survival
from swaprt_launcher import worker


def lone_transport():
    return Transport(0, 1, Device(torch.device("cpu")), Heartbeat(0, activity="pipe.step()"), Groups())


def test_the_exchange_that_opens_a_call_is_linear_in_the_ranks():
    def bytes_from_rank_0(size):
        sent, transport = [], lone_transport()
        peer = SimpleNamespace(expect=id, read=lambda: bytes(60), send=lambda data: sent.append(data) or [])
        transport.size, transport._exchanges = size, [peer] * size
        assert transport.exchange(b"an order") == [(b"an order", 1), (bytes(60), size - 1)]
        return sum(map(len, sent))

    assert bytes_from_rank_0(256) < 17.5 * bytes_from_rank_0(16) < 30_000


@on_ranks(3)
def test_ranks_that_agree_open_a_call_with_the_same_bytes(job):
    transport, answers = job._world.transport, []
    with swaprt.Pipeline(Net(), mse, example=pairs()) as pipe, pytest.MonkeyPatch.context() as patch:
        exchange = transport.exchange
        patch.setattr(transport, "exchange", lambda said: answers.append(exchange(said)) or answers[-1])
        pipe.step(pairs())
    assert [count for _, count in answers[0]] == [3]


@on_ranks(2, 3)
def test_exchanges_that_do_not_belong_together_raise_on_all_ranks(job):
    world, last = job._world, job.world_size - 1
    with pytest.raises(OutOfStepError, match=f"Rank 0 was counting while rank {last} was weighing"):
        world.exchange("weighing" if job.rank == last else "counting", int, 1)
    with pytest.raises(msgspec.ValidationError, match="Expected `int`, got `str`"):
        world.exchange("counting", int, "one" if job.rank == last else 1)
    assert world.exchange("counting", int, job.rank) == list(range(job.world_size))


@on_ranks(2)
def test_a_message_that_is_not_the_expected_one_is_named(job):
    transport = job._world.transport
    if job.rank == 0:
        transport.send(1, "an apple")
        transport.flush()
    else:
        with pytest.raises(LinkError, match="Rank 1 expected a pear, but rank 0 sent an apple"):
            transport.take(0, "a pear")


@pytest.mark.parametrize(
    ("message", "kind", "advice"),
    [
        ("NCCL error in: x.cpp:1, unhandled cuda error\nCuda failure 2 'out of memory'", LinkError, "memory_budget"),
        ("NCCL error in: x.cpp:1, invalid usage\nncclInvalidUsage", LinkError, "swaprt doctor"),
        ("CUDA error: an illegal memory access was encountered", LinkError, "illegal memory access"),
        (
            "NCCL error: remote process exited or there was a network error\nncclRemoteError",
            PeerLeftError,
            "left the job",
        ),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer", PeerLeftError, "Rank 1 left the job"),
    ],
)
def test_an_error_of_this_ranks_own_is_not_blamed_on_a_peer(message, kind, advice):
    def wait():
        raise torch.distributed.DistBackendError(message)

    with pytest.raises(LinkError, match=advice) as caught:
        lone_transport().wait(SimpleNamespace(wait=wait), 1)
    assert type(caught.value) is kind and caught.value.secondhand == (kind is PeerLeftError)


@pytest.fixture
def one_gpu(monkeypatch):
    """What a process sees under srun --gpus-per-task=1. Returns the calls that change CUDA's state."""
    calls = []
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NODELIST": "gpu01"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr("swaprt.support.private.allocator_settings", lambda: os.environ.get("PYTORCH_ALLOC_CONF", ""))
    monkeypatch.setattr("swaprt.support.private.set_allocator", calls.append)
    return calls


def test_a_task_that_sees_one_gpu_takes_it_and_goes_through_the_host(one_gpu, capsys):
    assert gpus.take(3) == torch.device("cuda", 0) and one_gpu == [0, "expandable_segments:True"]
    gpus.prepare_nccl(0, [gpus.Seat("a", "one"), gpus.Seat("b", "two")])
    assert "NCCL_P2P_DISABLE" not in os.environ
    gpus.prepare_nccl(0, [gpus.Seat("a", "one"), gpus.Seat("a", "two")])
    assert os.environ["NCCL_P2P_DISABLE"] == "1" and "--gpus-per-node" in capsys.readouterr().err


def test_the_users_allocator_settings_stay(one_gpu):
    os.environ["PYTORCH_ALLOC_CONF"] = "max_split_size_mb:64"
    gpus.take(0)
    assert one_gpu == [0]


def test_ranks_share_a_gpu_only_when_told_to(one_gpu):
    seats = [gpus.Seat("a", "one"), gpus.Seat("a", "two"), gpus.Seat("a", "two")]
    with pytest.raises(UsageError, match=r"Ranks 1 and 2 are on the same GPU.*--share-gpus"):
        gpus.prepare_nccl(0, seats)
    os.environ[gpus.SHARE_VARIABLE], names = "1", set()
    for rank in range(3):
        gpus.prepare_nccl(rank, seats)
        names.add(os.environ["NCCL_HOSTID"])
    assert len(names) == 3


@on_ranks(2, rig="cpu")
def test_a_model_with_a_device_map_is_refused_by_name(job):
    import accelerate

    net = Net()
    accelerate.cpu_offload(net.blocks[1], torch.device("cpu"))
    with pytest.raises(UsageError, match=r"blocks.1 has accelerate's device_map hooks.*Remove device_map="):
        swaprt.Pipeline(net, mse, example=pairs())


def test_a_worker_has_its_gpu_before_the_script_first_uses_cuda(one_gpu, monkeypatch):
    queued = []
    monkeypatch.setattr(torch.cuda, "_lazy_call", queued.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(worker, "_die_with", lambda *_: None)
    monkeypatch.setattr(worker, "run_script", lambda *_: [work() for work in queued])
    monkeypatch.setattr(worker.signal, "signal", lambda *_: None)
    monkeypatch.setattr(worker, "sys", mock.Mock(argv=["worker", "1", "folder", "cuda", "script", "train.py"]))
    os.environ.update(RANK="6", LOCAL_RANK="2")
    worker.main()
    assert one_gpu == [2]


class Stuck:
    """Stands for NCCL's groups: no abort returns until all have begun."""

    def __init__(self, monkeypatch, count):
        self.begun, self.aborted, self.dump_waits = threading.Barrier(count), [], []
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", mock.Mock(side_effect=self.make), raising=False)
        monkeypatch.setattr(Groups, "store", lambda _: torch.distributed.HashStore())

    def make(self, *_):
        self.dump_waits.append(int(os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]))
        return SimpleNamespace(abort=lambda: self.aborted.append(self.begun.wait(30)))


def test_each_communicator_is_aborted_by_a_thread_of_its_own(monkeypatch):
    nccl, own = Stuck(monkeypatch, 3), Groups()
    wire = Wire(1, 3, torch.device("cuda"), own)
    for peer in (0, 2):
        wire.open(peer)
    wire.form_team((0, 1, 2))
    own.close(failed=True)
    assert sorted(nccl.aborted) == [0, 1, 2] and max(nccl.dump_waits) < 1000


def test_an_abort_that_hangs_or_raises_holds_nothing_up(monkeypatch, capsys):
    nccl, store = Stuck(monkeypatch, 2), SimpleNamespace(clone=torch.distributed.HashStore)
    monkeypatch.setattr(groups, "ABORT_SECONDS", 0.2)
    own = groups.AbortableGroups("0", store, lambda: None)
    own.make("being opened", 0, [0, 1], nccl=True)
    own.make("broken", 0, [0, 1], nccl=True).abort = mock.Mock(side_effect=RuntimeError("no such luck"))
    own.abort()
    assert not nccl.aborted and int(os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"]) < 600
    wait_until(lambda: "could not be aborted: no such luck" in capsys.readouterr().err)
    nccl.begun.wait(30)


@pytest.mark.parametrize("error", [torch.distributed.DistBackendError, torch.distributed.DistStoreError, KeyError])
def test_the_thread_that_watches_for_losses_never_ends_in_silence(monkeypatch, capfd, error):
    keeper, ended = mock.Mock(_stop=threading.Event(), _lost=[]), []
    monkeypatch.setattr(survival.departures, "read", mock.Mock(side_effect=error("it broke")))
    monkeypatch.setattr(os, "_exit", ended.append)
    survival.Survival._watch(keeper, None)
    assert ended == [1] and "it broke" in capfd.readouterr().err
