"""Routes to gradients, steps and state that go past the Pipeline, and what layers do late."""

import copy
import inspect
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from nets import WIDTH, Block, Net, chain, mse, pairs
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import GROUPED, hub, own_loss, text

import swaprt
from swaprt.errors import PlacementError, RemoteValueError, SwaprtError, UsageError
from swaprt.support import patches

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def in_halves(model):
    norm = nn.utils.get_total_norm(gradients(model))
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)
    return norm


def deprecated(model):
    with pytest.warns(FutureWarning):
        return nn.utils.clip_grad_norm(model.parameters(), 0.01)


def by_accelerate(model):
    from accelerate import Accelerator

    return Accelerator._clip_grad_norm_dtensor_aware(None, list(model.parameters()), 0.01, norm_type=2)


def by_lightning(model):
    from lightning.pytorch.utilities import grad_norm

    return dict(sorted(grad_norm(model, 2).items()))


RIGHT = {
    "clip_grad_norm_": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "clip_grad_norm": deprecated,
    "clip_grad_value_": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-3),
    "clip_grads_with_norm_": in_halves,
    "get_total_norm": lambda model: [
        nn.utils.get_total_norm(own, 1) for own in (model.parameters(), gradients(model.last))
    ],
}
REFUSED = {
    "parameters_to_vector": lambda model: nn.utils.parameters_to_vector(model.parameters()),
    "vector_to_parameters": lambda model: nn.utils.vector_to_parameters(torch.zeros(9999), model.parameters()),
}
BEFORE_THE_SPLIT = "fuse_", "convert_", "skip_init"  # these make modules or tensors of their own
CHANGING = "weight_norm", "spectral_norm", "remove_weight_norm", "remove_spectral_norm"


def test_every_function_of_torch_nn_utils_is_accounted_for():
    public = {name for name, own in vars(nn.utils).items() if inspect.isfunction(own) and name[0] != "_"}
    assert {name for name in public if not name.startswith(BEFORE_THE_SPLIT)} == {*RIGHT, *REFUSED, *CHANGING}


@on_ranks(2, rig="cpu", options=[{"placement": HALVES}, {"replicas": 2}])
def test_torchs_functions_on_gradients(job, options):
    with Twins(Net, mse, pairs(), **options) as twins:
        for function in RIGHT.values():
            twins.backward(pairs())
            twins.both(function)
            twins.update()
        for function in REFUSED.values() if "placement" in options else ():
            with pytest.raises(RemoteValueError, match="lives on rank"):
                function(twins.model)
        if "placement" in options:
            with pytest.raises(SwaprtError, match=r"lives on rank|added, replaced or removed"):
                [nn.utils.spectral_norm(layer) for layer in (twins.model.first, twins.model.last)]
    assert patches.in_force() <= {
        "torch.distributed collectives",
        "TrainingArguments.world_size",
        "DataLoaderDispatcher.state",
        "TrainingArguments.parallel_mode",
        "torch.save and save_file",
        "torch.load",
        "Tensor.data and _make_subclass",
    }


@on_ranks(slow=[2], rig="cpu")
def test_other_libraries_norms(job):
    by_lightning(Net())
    with Twins(Net, mse, pairs(), placement=HALVES) as twins:
        twins.backward(pairs())
        twins.both(by_lightning)
        twins.both(by_accelerate)


OPTIMIZERS = [
    name for name in torch.optim.__all__ if isinstance(getattr(torch.optim, name), type) and name != "Optimizer"
]


@on_ranks(slow=[2], rig="cpu", name=OPTIMIZERS, replicas=[1, 2])
def test_every_optimizer_of_torch(job, name, replicas):
    def optimizer(model):
        weights = [weight for weight in model.parameters() if weight.dim() == 2 or name != "Muon"]
        return getattr(torch.optim, name)(weights, lr=1e-3)

    def loss_fn(model, ids):
        return sum(table(ids).square().mean() for table in model)

    def tables():
        return nn.Sequential(*(nn.Embedding(9, 4, sparse=name == "SparseAdam") for _ in range(3))).double()

    ids = torch.randint(9, (6, 2))
    if name == "LBFGS":
        with pytest.raises(UsageError, match="looks at all parameters together"):
            Twins(tables, loss_fn, ids, optimizer, replicas=replicas)
        return
    with Twins(tables, loss_fn, ids, optimizer, replicas=replicas) as twins:
        twins.train(ids, ids)
        twins.pipe.reassign({"1": 1 - twins.pipe.placement["1"] if replicas == 1 else 0})
        twins.train(ids)
        twins.check_state_dict()


@on_ranks(2, rig="cpu")
def test_torchs_averaged_model_is_refused(job):
    with (
        Twins(Net, mse, pairs()) as twins,
        pytest.raises(SwaprtError, match=r"cannot be pickled or copied|lives on rank"),
    ):
        torch.optim.swa_utils.AveragedModel(twins.model)


@on_ranks(2, rig="cpu")
def test_an_optimizer_that_is_half_known(job):
    def train(pipe):
        for own, (step, weights) in zip(optimizers, ((pipe.step, model), (plain_step, plain)), strict=True):
            step(batch), own.step(), weights.zero_grad()

    def plain_step(batch):
        mse(plain, batch).backward()

    batch, model = pairs(6), Net()
    plain = copy.deepcopy(model)
    optimizers = adamw(model), adamw(plain)
    with shared_folder(job) as folder:
        with swaprt.Pipeline(model, mse, example=batch, placement=HALVES) as pipe:
            train(pipe)
        with pytest.raises(RemoteValueError, match="only this rank's part of its state"):
            optimizers[0].state_dict()
        swaprt.Pipeline(model, example=batch[0], placement={"": 1, "first": 0}).close()
        with swaprt.Pipeline(model, mse, example=batch, replicas=2) as pipe:
            train(pipe)
            pipe.save(folder)
        optimizers = adamw(model := Net()), optimizers[1]
        with swaprt.Pipeline(model, mse, example=batch) as pipe:
            pipe.load(folder)
            train(pipe)
            assert_close(optimizers[0].state_dict()["state"], optimizers[1].state_dict()["state"])


@on_ranks(2, rig="cpu", replicas=[1, 2])
def test_two_pipelines_share_an_optimizer(job, replicas):
    batch, models = pairs(6), nn.ModuleList([Net(), Net()])
    plain = copy.deepcopy(models)
    mine, theirs = adamw(models), adamw(plain)
    one, other = (swaprt.Pipeline(own, mse, example=batch, optimizer=mine, replicas=replicas) for own in models)
    with one, other, shared_folder(job) as folder:
        for _ in range(2):
            one.step(batch), other.step(batch), sum(mse(own, batch) for own in plain).backward()
            for optimizer in (mine, theirs):
                optimizer.step(), optimizer.zero_grad()
            one.save(folder), one.load(folder)
        assert_close(
            (models.state_dict(), mine.state_dict()["state"]), (plain.state_dict(), theirs.state_dict()["state"])
        )


@on_ranks(2, rig="cpu")
def test_a_rank_that_raises_in_a_call_outside_the_executor_tells_the_others(job):
    def fail(*_):
        raise ValueError("only here")

    with Twins(Net, mse, pairs()) as twins:
        for target in ("swaprt.swap.memory.Memory.during_call", "swaprt.runtime.losses.Losses.summary"):
            with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="only here"):
                if job.rank == 1:
                    patch.setattr(target, fail)
                twins.pipe.step(pairs())
        twins.model.zero_grad()
        twins.train(pairs())


@on_ranks(2, rig="cpu")
def test_an_asynchronous_collective_stays_asynchronous(job):
    with Twins(Net, mse, pairs()):
        total, store = torch.ones(()), dist.distributed_c10d._get_default_store()
        if job.rank == 1:
            store.wait(["rank 0 has gone on"])
        work = dist.all_reduce(total, async_op=True)
        store.set("rank 0 has gone on", "")
        work.wait()
        assert total == 2


@on_ranks(2, rig="cpu")
def test_with_redundancy_an_exchange_needs_a_transaction(job):
    for _ in range(3):
        with Twins(Net, mse, pairs(), redundancy=1) as twins:
            twins.train(pairs())
            with pytest.raises(SwaprtError, match="outside a transaction"):
                job._world.exchange("straying", None, None)


class Late(nn.Linear):
    """Wide enough for its gradient to be deferred."""

    act = None

    def __init__(self):
        super().__init__(WIDTH, 1 << 14)

    def forward(self, x):
        if Late.act is not None:
            Late.act(self.weight)
        return x + super().forward(x).view(len(x), -1, WIDTH).mean(1)


def hook_once(weight):
    if not weight._backward_hooks:
        weight.register_hook(lambda gradient: gradient * 3)


ACTS = {"hooks": hook_once, "unfreezes": lambda w: w.requires_grad_(), "freezes": lambda w: w.requires_grad_(False)}


@on_ranks(2, rig="cpu", act=list(ACTS), options=[{"placement": HALVES}, {"replicas": 2}])
def test_a_layer_that_changes_its_own_weight_late(job, act, options):
    def build():
        net = Net(block=Late)
        net.blocks.requires_grad_(act != "unfreezes")
        return net

    with Twins(build, mse, pairs(), **options) as twins, pytest.MonkeyPatch.context() as patch:
        twins.train(pairs())
        patch.setattr(Late, "act", ACTS[act])
        twins.train(pairs(), pairs())
        if act == "hooks" and "placement" in options:
            with pytest.raises(PlacementError, match="a hook cannot move"):
                twins.pipe.reassign({"blocks.1": 1})
        twins.check_state_dict()


@on_ranks(2, rig="cpu")
def test_an_iterator_in_the_model_is_refused_and_left_alone(job):
    net = Net(lambda net, x: chain(net, x * next(net.scales)), scales=lambda: itertools.count(1))
    with pytest.raises(UsageError, match="draws from the iterator scales"):
        swaprt.Pipeline(net, mse, example=pairs())
    assert next(net.scales) == 1


def with_stored_zeros(layout):
    listed = torch.sparse_coo_tensor([[0, 1, 1], [0, 0, 3]], [0.0, 2.0, 0.0], (2, 4), check_invariants=True).coalesce()
    return listed if layout is torch.sparse_coo else listed.to_sparse(layout=layout)


@on_ranks(2, rig="cpu strict")
def test_a_sparse_value_keeps_its_stored_zeros_at_a_cut_and_in_a_checkpoint(job):
    class Sparsifying(Block):
        def forward(self, x):
            places = torch.arange(len(x)).expand(2, -1) % torch.tensor([[99], [WIDTH]])
            return torch.sparse_coo_tensor(places, super().forward(x)[:, 0].relu(), x.shape).coalesce()

    class Counting(Block):
        def forward(self, x):
            return super().forward(x.to_dense() + len(x.values()) + x.indices().sum())

    def build():
        net = Net(count=2)
        net.blocks = nn.ModuleList([Sparsifying(), Counting()])
        return net

    extra = [with_stored_zeros(layout) for layout in (torch.sparse_coo, torch.sparse_csr)]
    with Twins(build, mse, pairs(), placement={"blocks.0": 0, "blocks.1": 1}) as twins, shared_folder(job) as folder:
        twins.train(pairs(), pairs())
        twins.pipe.save(folder, extra)
        for loaded, given in zip(twins.pipe.load(folder), extra, strict=True):
            assert loaded.layout is given.layout and loaded.values().tolist() == [0, 2, 0]


@on_ranks(2, rig="cpu")
def test_replicas_that_were_picked_are_given_up_when_the_model_starts_to_keep_state(job):
    from links import FAST, linked

    class Remembering(Block):
        seen = None

        def forward(self, x):
            if late:
                self.seen = x.detach().mean() + (0 if self.seen is None else self.seen / 2)
                x = x + self.seen
            time.sleep(0.002)
            return super().forward(x)

    late = False
    with (
        linked(job, FAST),
        Twins(lambda: Net(block=Remembering), mse, pairs(8), adamw, replicas="auto", microbatches=2) as twins,
    ):
        twins.train(pairs(8))
        assert twins.pipe.plan.replicas == 2
        late = True
        twins.train(pairs(8), pairs(8))
        assert twins.pipe.plan.replicas == 1


@on_ranks(slow=[2], rig="cpu")
def test_one_rank_saves_a_state_dict_that_all_have_gathered(job):
    import peft
    from safetensors.torch import load_file

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = peft.get_peft_model(hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED)), config)
    expected = peft.get_peft_model_state_dict(copy.deepcopy(model))
    with shared_folder(job) as folder, swaprt.Pipeline(model, own_loss, example=text()):
        state = model.state_dict()
        if job.is_main:
            model.save_pretrained(folder, state_dict=state)
            assert_close(load_file(folder / "adapter_model.safetensors"), expected)
