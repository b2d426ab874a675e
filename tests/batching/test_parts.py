"""One whole batch goes through the ranks in parts where its rows stay apart, and gives the whole batch's results."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Lm
from ranks import on_ranks
from torch import nn
from twins import Twins, adamw
from zoo import ZOO, text

import swaprt
from swaprt.autograd import head_products
from swaprt.batching.parts import choosing
from swaprt.batching.parts.meeting import Meeting
from swaprt.driver import planner
from swaprt.integrations.first_use import Probe
from swaprt.state.side_state import DeclaresSideState

ENDS = []


@contextlib.contextmanager
def always_in_parts():
    """Small models would gain nothing."""
    with contextlib.ExitStack() as stack:
        for module in (choosing, planner):
            stack.enter_context(mock.patch.object(module, "choose_parts", lambda _, rows, *__: min(rows, 3)))
        yield


def used(twins):
    return twins.pipe._assembly.parts.used


class _Normalising(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def _capped(x):
    """At most four rows get through, and the first batches have no more."""
    return x * ((x[:, :1] > 50).cumsum(0) <= 4)


# What happens to the inputs, between the layers, and after them. Then whether the layers can run in parts.
MIXING = {
    "nothing": ({}, True),
    "a contrastive loss": ({"after": lambda y: F.cross_entropy(y @ y.T, torch.arange(len(y), device=y.device))}, True),
    "a mean over rows": ({"between": lambda x: x - x.mean(0)}, False),
    "a shift by a row": ({"between": lambda x: torch.cat([x[1:], x[:1]])}, False),
    "a capacity": ({"between": _capped}, False),
    "a softmax over rows": ({"between": lambda x: x + 0 * x.softmax(0)}, False),
    "scaled inputs": ({"before": lambda x: x / x.abs().max().clamp(min=10)}, False),
    "a gradient's norm": ({"between": lambda x: _Normalising.apply(x)}, False),
    "dropout": ({"between": lambda x: F.dropout(x, 0.5)}, False),
    "dropout at the end": ({"after": lambda y: F.dropout(y, 0.5).square().mean()}, True),
    "rows on the second axis": ({"after": lambda y: y.T.contiguous().tanh()}, True),
    "a branch on the batch": ({"before": lambda x: x / 100 if (x > 50).any() else x}, False),
}


class Mixer(nn.Module):
    def __init__(self, before=None, between=None, after=None):
        super().__init__()
        self.blocks, self.steps = nn.ModuleList(Block() for _ in range(4)), (before, between, after)

    def forward(self, x):
        before, between, after = (step or (lambda x: x) for step in self.steps)
        x = between(self.blocks[0](before(x)))
        for block in self.blocks[1:]:
            x = block(x)
        return after(x)


def direct(build, example, **options):
    return Twins(build, None, example, adamw, microbatches="auto", schedule="auto", **options)


@on_ranks(3, 2, rig="cpu strict late gpu", way=list(MIXING))
def test_the_result_is_the_whole_batchs_wherever_rows_meet(job, way):
    def script(model):
        (result := model(batch)).square().sum().backward()
        return result

    steps, divisible = MIXING[way]
    with always_in_parts(), direct(lambda: Mixer(**steps), torch.randn(6, WIDTH)) as twins:
        for rows, large in ((6, 0), (5, 0), (7, 1), (7, 6)):
            batch = torch.randn(rows, WIDTH, device=job.device)
            batch[:large] += 100
            twins.both(script)
            twins.update()
            assert used(twins) == (divisible or ("branch" in way and not large)), (rows, large)


@on_ranks(3, 2, rig="cpu strict late gpu", name=["llama", "bert", "t5", "lora", "vit", "unet"])
def test_stock_models(job, name):
    def script(model):
        (loss := loss_fn(model, moved(batch, job.device))).backward()
        with torch.no_grad():
            return loss, loss_fn(model, moved(batch, job.device))

    build, loss_fn, batches = ZOO[name]
    with always_in_parts(), Twins(build, loss_fn, batches(), adamw, 1e-3, schedule="auto") as twins:
        for _ in range(3):
            batch = batches()
            twins.both(script)
            assert used(twins) == (name != "vit")  # whose first call writes to its configuration
            twins.update()
        twins.train(batches())


def moved(batch, device):
    from swaprt.support import tree

    return tree.map_tensors(lambda tensor: tensor.to(device), batch)


@pytest.mark.slow
@on_ranks(3, 2, placement=["straight", "a V", "an opened block"])
def test_a_cache_two_backward_passes_and_a_move(job, placement):
    def script(model):
        output = model(**batch, use_cache=True)
        output.loss.backward(retain_graph=True)
        output.logits.square().mean().backward()
        with torch.no_grad():
            cache = model(batch["input_ids"], use_cache=True).past_key_values
            divided.append(used(twins))
            return output.loss, model(batch["input_ids"][:, :1], past_key_values=cache).logits

    pins = {"a V": {"": 0, "model.layers.1": 1}, "an opened block": {"": 1, "model.layers.0.self_attn": 0}}
    pins["an opened block"] |= {"model.embed_tokens": 0, "model.layers.0.input_layernorm": 0}
    divided = []
    with always_in_parts(), direct(ZOO["llama"][0], text(), placement=pins.get(placement)) as twins:
        for _ in range(2):
            batch = text(5, 7)
            twins.both(script)
            twins.update()
            twins.pipe.reassign({"model.layers.1.mlp": job.world_size - 1})
    assert divided[0]


@on_ranks(2, hook=["forward", "gradient", "on one rank"])
def test_a_hook_sees_the_whole_batch_once(job, hook):
    seen = []
    with always_in_parts(), direct(Mixer, torch.randn(6, WIDTH)) as twins:
        block = twins.model.blocks[0]
        if hook == "gradient":
            next(block.parameters()).register_hook(lambda gradient: seen.append(6))
        elif hook == "forward" or job.is_main:
            block.register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
        twins.model(torch.randn(6, WIDTH)).sum().backward()
        seen.clear()  # of the recording
        twins.model(torch.randn(6, WIDTH)).sum().backward()
        assert not used(twins) and (seen == [6] or not job.is_main)


@on_ranks(2)
def test_an_error_of_the_scripts_is_raised_as_it_is(job):
    def after(y):
        if len(y) == 5:
            raise KeyError("five")
        return y.sum()

    with always_in_parts(), direct(lambda: Mixer(after=after), torch.randn(6, WIDTH)) as twins:
        batch = torch.randn(6, WIDTH)
        twins.both(lambda model: model(batch).backward())
        with pytest.raises(Exception, match="five"):
            twins.model(batch[:5])
        twins.both(lambda model: model(batch).backward())
        assert used(twins)


@on_ranks(2)
def test_arguments_without_a_common_batch_axis_stay_whole(job):
    class Positioned(Mixer):
        def forward(self, x, positions):
            return super().forward(x + positions.sum(0))

    inputs = {"x": torch.randn(6, WIDTH), "positions": torch.randn(11, WIDTH)}
    with always_in_parts(), direct(Positioned, inputs) as twins:
        twins.close(twins.pipe(**inputs), twins.plain(**inputs).detach(), "the output")
        twins.both(lambda model: model(**inputs).square().mean().backward())
        assert used(twins)


@pytest.mark.slow
@on_ranks(2)
def test_flux_whose_position_ids_have_no_rows(job):
    import diffusers

    def build():
        sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4), "in_channels": 4}
        return diffusers.FluxTransformer2DModel(
            **sizes, num_layers=2, num_single_layers=2, joint_attention_dim=12, pooled_projection_dim=10
        )

    def inputs(rows):
        shapes = {
            "hidden_states": (16, 4),
            "encoder_hidden_states": (5, 12),
            "pooled_projections": (10,),
            "timestep": (),
        }
        ids = {"img_ids": torch.rand(16, 3), "txt_ids": torch.zeros(5, 3)}
        return {name: torch.rand(rows, *shape) for name, shape in shapes.items()} | ids

    def script(model):
        model(**batch, return_dict=False)[0].square().mean().backward()

    with always_in_parts(), direct(build, inputs(6)) as twins:
        for rows in (6, 1, 5, 16):  # as many as there are positions, too
            batch = inputs(rows)
            twins.both(script)
            twins.update()
            assert used(twins) or rows != 6


@on_ranks(3, 2, rig="cpu late gpu")
def test_in_an_unchanged_script_each_part_has_dropout_of_its_own(job):
    def run(seed, calls=1):
        torch.manual_seed(seed)
        model.zero_grad()
        outputs = [model(batch) for _ in range(calls)]
        sum(outputs).sum().backward()
        assert pipe._assembly.parts.used
        return torch.cat(outputs).detach(), torch.rand(3, device=job.device), pipe.clip_grad_norm_(1e9)

    model, batch = Mixer(between=lambda x: F.dropout(x, 0.5)), torch.randn(1, WIDTH, device=job.device).repeat(6, 1)
    probe, example = Probe(model, trains=True), swaprt.Microbatches([batch])
    with always_in_parts(), swaprt.Pipeline(model, probe, example=example, rebalance=False) as pipe:
        first = run(0, calls=2)
        assert len(first[0].unique(dim=0)) == 12  # though all rows are alike
        assert len({tuple(own) for own in job._world.exchange("comparing", list[float], first[1].tolist())}) == 1
        assert not torch.equal(run(1)[0], first[0][:6])
        pipe.reassign({"blocks.1": job.world_size - 1 - pipe.plan.placement["blocks.1"]})
        torch.testing.assert_close(run(0, calls=2), first)
        with torch.no_grad():
            model(batch)
        assert not pipe._assembly.parts.used


def meeting_of(twins):
    return list(twins.pipe._assembly.parts._checked.values())[-1]


# Each with whether the parts can run it.
LOSSES = {
    "mean": (F.cross_entropy, True),
    "sum": (lambda x, y: F.cross_entropy(x, y, reduction="sum") / 100, True),
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.1), True),
    "another ignored label": (lambda x, y: F.cross_entropy(x, y.clamp(min=0), ignore_index=0), True),
    "nll": (lambda x, y: F.nll_loss(x.log_softmax(-1), y), True),
    "the logits again": (lambda x, y: F.cross_entropy(x, y) + x.logsumexp(-1).square().mean(), True),
    "class weights": (lambda x, y: F.cross_entropy(x, y, torch.linspace(1, 9, x.shape[1], device=x.device)), False),
    "labels of other rows": (lambda x, y: F.cross_entropy(x, y.flip(0)), False),
    "labels by place": (lambda x, y: F.cross_entropy(x, torch.arange(len(y), device=y.device)), False),
}


class Stateless(DeclaresSideState):
    """As a trainer's function is."""

    def owners(self):
        return []


def labelled(rows=6, vocabulary=4096):
    """The rows have unequal numbers of labels, and the first part has none."""
    ids = torch.randint(vocabulary, (rows, 8))
    return {"ids": ids, "labels": ids.masked_fill(torch.arange(8) >= torch.arange(rows)[:, None] - 1, -100)}


@on_ranks(3, 2, rig="cpu strict late gpu", loss=list(LOSSES))
def test_a_loss_that_adds_up_runs_in_the_parts(job, loss):
    class Labelled(Lm):
        def forward(self, ids, labels):
            logits = super().forward(ids)
            total = function(logits.flatten(0, 1), labels.flatten())
            ENDS.append(None)
            return total, logits

    def script(model):
        total, logits = model(**moved(batch, job.device))
        (total + logits.square().mean() * (rows % 2)).backward()
        return total, logits

    function, summed = LOSSES[loss]
    with always_in_parts(), direct(Labelled, labelled(vocabulary=256)) as twins:
        for rows in (6, 7, 6):
            batch, ENDS[:] = labelled(rows, 256), []
            twins.both(script)
            twins.update()
            assert used(twins) and meeting_of(twins).summed == summed
        assert len(ENDS) <= 2  # what follows the loss runs once in each twin


@on_ranks(2)
def test_a_batch_without_labels_has_the_loss_and_gradients_of_one_process(job):
    with always_in_parts(), direct(ZOO["llama"][0], text()) as twins:
        batch = text()
        twins.both(lambda model: model(**batch).loss.backward())
        batch["labels"] = torch.full_like(batch["labels"], -100)
        for model in (twins.model, twins.plain):
            (loss := model(**batch).loss).backward()
            assert loss.isnan()
        assert used(twins) and meeting_of(twins).summed
        twins.check_gradients()


@on_ranks(2, rig="cpu late gpu", loss=["mean", "sum", "gathered", "class weights"], chunked=[False, True])
def test_lazy_logits_that_are_large_are_never_joined(job, loss, chunked):
    class Trainers(Stateless):
        def __call__(self, model, batch):
            logits = model(batch["ids"]).float()
            bool((batch["labels"] < 0).all())  # a part gets another answer, as from a mask without padding
            if loss == "gathered":
                return F.logsigmoid(logits.log_softmax(-1).gather(-1, batch["ids"][..., None]).mean(1)).mean()
            return 2 * LOSSES[loss][0](logits.view(-1, 4096), batch["labels"].view(-1))

    def batch():
        return swaprt.Microbatches([labelled()])

    def join(self, parts, *args):
        assert all(tensor.shape[-1:] != (4096,) for part in parts for tensor in part.tensors)
        joined.append(self.keys)
        return plain_join(self, parts, *args)

    plain_join, joined = Meeting.join, []
    with always_in_parts(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(choosing, "REAL_LOGITS", 0)
        patch.setattr(Meeting, "join", join)
        patch.setattr(head_products, "CHUNK", 1 if chunked else 1 << 22)
        patch.setattr(head_products, "WIDTH_SHARE", 64)
        with Twins(lambda: Lm(vocabulary=4096), Trainers(), batch(), microbatches=1) as twins:
            twins.train(batch(), batch())
            assert used(twins) and ("head" in meeting_of(twins).keys) == (loss != "class weights")
            assert joined or job.is_main


@on_ranks(2)
def test_a_head_runs_whole_if_there_is_no_room_for_what_each_part_would_keep(job):
    class Trainers(Stateless):
        def __call__(self, model, batch):
            return 2 * F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())

    batch = swaprt.Microbatches([labelled()])
    with always_in_parts(), Twins(lambda: Lm(vocabulary=4096), Trainers(), batch, microbatches=1) as twins:
        for rank in twins.pipe.plan.ranks:
            rank.budget = rank.peak_bytes + 1000
        twins.train(batch)
        assert used(twins) and "head" not in meeting_of(twins).keys
