"""What the ranks say to each other, who is blamed when a link fails, and what NCCL is told beforehand."""

import os
from types import SimpleNamespace

import msgspec
import pytest
import torch
from nets import Net, mse, pairs
from ranks import on_ranks

import swaprt
from swaprt import gpus
from swaprt.comm.groups import Groups
from swaprt.comm.transport import Transport
from swaprt.control.messages import Heartbeat
from swaprt.device import Device
from swaprt.errors import LinkError, OutOfStepError, PeerLeftError, UsageError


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
    monkeypatch.setattr("swaprt.private.allocator_settings", lambda: os.environ.get("PYTORCH_ALLOC_CONF", ""))
    monkeypatch.setattr("swaprt.private.set_allocator", calls.append)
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
