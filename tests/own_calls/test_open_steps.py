"""Loops that call the model themselves and accumulate. `backward()` returns at once, and nothing can tell."""

import contextlib
import copy
import io
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from allocations import most_allocated
from links import FAST, linked
from nets import WIDTH, Block, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins, adamw
from zoo import ZOO

import swaprt
from swaprt.devices import host
from swaprt.model.absent import is_away

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}
KNOBS = types.SimpleNamespace(factor=1.0)
SHIFT, OUTSIDE, SETTINGS = 0.0, nn.Module(), types.ModuleType("settings")
SETTINGS.__file__ = __file__


def reset_knobs():
    global SHIFT
    KNOBS.factor = SETTINGS.factor = Scaled.scale = Reversed.strength = 1.0
    SHIFT = OUTSIDE.offset = 0.0


def step_of(twins):
    return twins.pipe._assembly.own_calls.open_step


def on_device(job, batch):
    return {key: value.to(job.device) for key, value in batch.items()}


def loop(twins, loss_fn, batches, between=lambda model, number: None, stays_open=True, expect=False):
    """One update's calls on both models. Its first backward pass may run at once."""

    def script(model):
        seen = []
        if expect and model is twins.model:
            twins.pipe.expect(batches)
        for number, batch in enumerate(batches):
            (loss := loss_fn(model, batch)).backward()
            assert model is twins.plain or not number or step_of(twins).pending == stays_open, number
            seen += [loss.detach(), between(model, number)]
        return seen

    twins.both(script)
    twins.update()


class Noisy(Block):
    def __init__(self, width=WIDTH):
        super().__init__(width, 0.3)
        self.statistics = nn.BatchNorm1d(width)

    def forward(self, x):
        return super().forward(self.statistics(x))


def spread(job, layout):
    last = job.world_size - 1
    return {
        "": 0,
        "blocks.1": min(1, last),
        "blocks.2": min(1, last),
        "blocks.3": last,
        "head": last * (layout != "looped"),
    }


@on_ranks(2, slow=[3], rig="cpu strict late gpu", layout=["line", "looped"], schedule=["zero-bubble", "1f1b"])
def test_uneven_rows_with_dropout_and_tied_weights(job, layout, schedule):
    options = {"placement": spread(job, layout), "schedule": schedule}
    with Twins(
        lambda: Lm(width=256, vocabulary=512, dropout=0.1, tied=True), next_token, tokens(3), adamw, **options
    ) as twins:
        for count in (4, 1, 5):
            loop(twins, next_token, [on_device(job, tokens(1, 4 + number)) for number in range(count)])


@on_ranks(2)
def test_buffers_and_two_calls_for_each_backward(job):
    def preference(model, batches):
        return F.softplus(mse(model, batches[0]) - 2 * mse(model, batches[1]))

    with Twins(lambda: Net(block=Noisy), mse, pairs(), placement=HALVES) as twins:
        for _ in range(2):
            loop(twins, preference, [(pairs(), pairs()) for _ in range(4)])


class Reversed(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -Reversed.strength * gradient


class Scaled(Block):
    scale = 1.0

    def forward(self, x):
        return Reversed.apply(torch.tanh(super().forward(x) * self.scale * KNOBS.factor * SETTINGS.factor + self.shift))

    @property
    def shift(self):
        return SHIFT + OUTSIDE.offset


def recomputed(net, x):
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def here(tensor):
    return [] if is_away(tensor) else [tensor]


class Meddler:
    """Each public method is something that a script does after a backward pass, and returns what it sees."""

    def __init__(self, job, twins):
        self._job, self._twins, self._kept, self._out = job, twins, {}, None

    def _loss(self, model, batch):
        x, y = (own.clone() for own in batch)
        self._x, self._out = x, model(x)
        return F.mse_loss(self._out, y)

    def _from_its_rank(self, model, values):
        found = [float(own.sum()) for own in values]
        if model is self._twins.model:
            found = [own for all_ in self._job._world.exchange("testing", list[float], found) for own in all_]
        return torch.tensor(found)

    def read_one_gradient(self, model):
        """Only one rank has it, so the other joins from its next exchange."""
        return self._from_its_rank(model, [weight.grad for weight in here(model.first.weight)])

    def read_a_gradient_before_a_collective(self, model):
        total = sum((weight.grad.sum() for weight in here(model.last[0].weight)), torch.zeros(()))
        if model is self._twins.model:
            dist.all_reduce(total) if self._out.sum() > 0 else dist.all_reduce(total, async_op=True).wait()
        return total

    def read_a_kept_gradient(self, model):
        seen = self._from_its_rank(model, self._kept.get(model, []))
        self._kept.setdefault(model, [weight.grad[0] for weight in here(model.first.weight)])
        return seen

    def clear_a_gradient(self, model):
        for weight in here(model.blocks[1].up.weight):
            weight.grad = None

    def zero_grad(self, model):
        model.blocks[2].zero_grad(set_to_none=False)

    def clip(self, model):
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def write_to_a_weight(self, model):
        for weight in here(model.blocks[1].down.weight):
            weight.data.mul_(1.5)

    def write_through_a_kept_alias(self, model):
        for alias in self._kept.setdefault(model, [weight.data for weight in here(model.blocks[3].down.weight)]):
            alias.mul_(1.5)

    def load_state_dict(self, model):
        model.load_state_dict({key: value * 1.1 for key, value in model.state_dict().items()})

    def copy_a_weight(self, model):
        copies = [copy.deepcopy(weight) for weight in here(model.first.weight)]
        assert all(type(own) is nn.Parameter for own in copies)
        torch.save(here(model.last[0].weight), io.BytesIO())

    def write_to_the_input(self, model):
        self._x.fill_(7)

    def write_to_the_output(self, model):
        self._out.detach().fill_(7)

    def change_the_mode(self, model):
        model.train(not model.training)

    def change_an_attribute(self, model):
        model.blocks[0].scale = model.blocks[3].scale = model.blocks[0].scale * 0.9

    def change_variables(self, model):
        global SHIFT
        KNOBS.factor, SHIFT = (torch.rand(2) + 0.5).tolist()

    def change_a_class(self, model):
        Reversed.strength *= 0.5

    def change_a_settings_module(self, model):
        SETTINGS.factor *= 0.5

    def change_another_module(self, model):
        OUTSIDE.offset += 0.5

    def wait_where_the_others_do_not_ask(self, model):
        seen = [weight.grad.clone() for weight in here(model.first.weight)]
        if model is self._twins.model and dist.get_backend() == "gloo":
            dist.monitored_barrier()
        return self._from_its_rank(model, seen)

    def use_a_thread(self, model):
        with ThreadPoolExecutor() as pool:
            for weight in here(model.first.weight):
                pool.submit(weight.sum).result()
                if model is self._twins.model:
                    assert "Another thread" in str(pool.submit(lambda own: own.grad, weight).exception())

    def freeze(self, model):
        model.blocks[1].requires_grad_(not model.blocks[1].up.bias.requires_grad)

    def call_without_gradients(self, model):
        with torch.inference_mode():
            return model(torch.ones(2, WIDTH)).clone()

    def add_a_penalty(self, model):
        for weight in here(model.last[0].weight):
            weight.square().sum().backward()

    def hook_a_weight_for_a_while(self, model):
        if (handle := self._kept.pop(model, None)) is None:
            self._kept[model] = model.first.weight.register_hook(lambda gradient: 3 * gradient)
        else:
            handle.remove()

    def move(self, model):
        if model is self._twins.model:
            self._twins.pipe.reassign({"blocks.2": 1 - self._twins.pipe.placement["blocks.2"]})

    def make_a_mistake(self, model):
        with pytest.raises((RuntimeError, swaprt.SwaprtError)):
            model(torch.ones(2, WIDTH + 1))


MEDDLINGS = [name for name in vars(Meddler) if not name.startswith("_")]
PATIENT = "write_to_the_input", "write_to_the_output", "call_without_gradients", "change_variables"


@on_ranks(2, rig="cpu strict")
def test_whatever_a_script_does_after_a_backward_pass(job):
    def build():
        reset_knobs()
        model = Net(recomputed, lambda: Scaled(dropout=0.2))
        model.last = nn.Sequential(model.last, nn.Tanh())  # whose graph saves the output
        return model

    with Twins(build, mse, pairs(), placement=HALVES, recompute="script") as twins:
        for name in MEDDLINGS:
            meddler, batches, was_open = Meddler(job, twins), [pairs() for _ in range(6)], []

            def script(model, name=name, meddler=meddler, batches=batches, was_open=was_open):
                reset_knobs()
                seen = []
                for number, batch in enumerate(batches):
                    (loss := meddler._loss(model, batch)).backward()
                    was_open.append(step_of(twins).pending)
                    seen += [loss.detach(), getattr(meddler, name)(model) if number in (2, 4) else None]
                    assert number != 4 or name not in PATIENT or model is twins.plain or step_of(twins).pending
                return seen

            try:
                twins.both(script)
                assert was_open[2], "the step was not open"
            except BaseException as error:
                error.add_note(name)
                raise
            twins.update()


@on_ranks(2)
def test_a_late_backward_pass_reads_what_its_own_call_has_set(job):
    class Conditioned(Block):
        def forward(self, x):
            return super().forward(x) * self.condition.tanh() * self.warmth

    def glue(net, x):
        net.calls += 1
        for block in net.blocks:
            block.condition, block.warmth = x.detach() + 1, 1 + net.calls / 4
        return recomputed(net, x)

    with Twins(lambda: Net(glue, Conditioned, calls=int), mse, pairs(), recompute="script", microbatches=1) as twins:
        for _ in range(2):
            loop(twins, mse, [pairs(6) for _ in range(4)])


@on_ranks(2)
def test_a_kept_loss_and_a_global_that_is_named_like_an_attribute_keep_the_step_open(job):
    def between(model, number):
        globals()["blocks"] = number

    def loss_fn(model, batch):
        kept.append(mse(model, batch))
        return kept[-1]

    kept = []
    with Twins(lambda: Net(recomputed), mse, pairs(), placement=HALVES) as twins:
        with mock.patch.object(step_of(twins), "_note_change") as noted:
            loop(twins, loss_fn, [pairs() for _ in range(4)], between)
        assert not noted.called


@on_ranks(2)
def test_a_seed_that_the_script_goes_on_using(job):
    def script(model):
        seed = torch.zeros(3, WIDTH)
        for number in range(4):
            model(torch.ones(3, WIDTH) * number).backward(seed.add_(1))

    with Twins(Net, mse, pairs(), placement=HALVES) as twins:
        twins.both(script)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        TRACES.extend([1] * ("variables" in WAY))
        return gradient


TRACES, WAY = [], []


class Telling(Block):
    def forward(self, x):
        x = Counted.apply(super().forward(x))
        if "hook in forward" in WAY and x.requires_grad:
            x.register_hook(print_nothing)
        if "retained" in WAY and x.requires_grad:
            x.retain_grad()
            self.kept = x
        return x


def print_nothing(gradient):
    """A hook."""


@on_ranks(2)
def test_a_backward_pass_that_could_be_seen_runs_at_once_and_says_why(job):
    reasons = {"variables": "variables", "hook in forward": "hooks", "retained": "retains", "module": "hooks"}
    for way, reason in (reasons | {"input": "needs its gradient"}).items():
        WAY[:] = [way]
        with Twins(lambda: Net(block=Telling), mse, pairs(), placement=HALVES) as twins:
            if way == "module":
                twins.model.blocks[0].register_full_backward_hook(lambda *_: None)
            batches = [(x.requires_grad_(way == "input"), y) for x, y in (pairs() for _ in range(3))]
            with contextlib.redirect_stderr(io.StringIO()) as said:
                loop(twins, mse, batches, stays_open=False)
        assert said.getvalue().count(reason) == job.is_main, (way, said.getvalue())
    WAY.clear()


@on_ranks(2, slow=[3], culprit=[0, 1])
def test_a_late_error_names_its_call_and_training_goes_on(job, culprit):
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.fails = len(x) == 5 and job.rank == culprit
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.fails:
                raise KeyError("on purpose")
            return gradient

    class Brittle(Block):
        def forward(self, x):
            return Failing.apply(super().forward(x))

    with Twins(lambda: Net(block=Brittle), mse, pairs(), placement=HALVES | {"last": job.world_size - 1}) as twins:
        loop(twins, mse, [pairs(), pairs()])
        loss, line = twins.model(torch.ones(5, WIDTH)).sum(), sys._getframe().f_lineno
        loss.backward()
        with pytest.raises(KeyError if job.rank == culprit else swaprt.SwaprtError, match="on purpose") as raised:
            for _ in range(4):
                mse(twins.model, pairs()).backward()
        assert f"test_open_steps.py, line {line}" in "".join(
            [str(raised.value), *getattr(raised.value, "__notes__", [])]
        )
        twins.model.zero_grad()
        loop(twins, mse, [pairs(), pairs(), pairs()])


@on_ranks(2)
def test_a_call_that_runs_out_of_memory_beside_the_step_runs_again_alone(job):
    class Hungry(Block):
        def forward(self, x):
            if len(x) == 5 and job._world.open_steps and step_of(twins).pending:
                raise torch.OutOfMemoryError("on purpose")
            return super().forward(x)

    def script(model):
        for size in (6, 6, 6, 5, 6):
            mse(model, pairs(size)).backward()

    with Twins(lambda: Net(block=Hungry), mse, pairs(), placement=HALVES) as twins:
        twins.both(script)
        assert not step_of(twins).possible


@on_ranks(2, rig="cpu gpu")
def test_a_scaler_and_autocast(job):
    def script(model):
        scaler, optimizer = scalers[model], optimizers[model]
        for factor in factors:
            with torch.autocast(job.device.type, torch.bfloat16):
                loss = next_token(model, on_device(job, tokens(1)))
            scaler.scale(loss * factor).backward()
        assert model is twins.plain or step_of(twins).pending
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return torch.tensor(scaler.get_scale())

    with Twins(Lm, next_token, tokens(), tolerance=2e-2) as twins:
        optimizers = {twins.model: twins.optimizers[0], twins.plain: twins.plain_optimizers[0]}
        scalers = {model: torch.amp.GradScaler(job.device.type, 4.0) for model in optimizers}
        for factors in ([1.0] * 3, [1.0, torch.inf, 1.0], [1.0] * 3):  # noqa: B007
            twins.both(script)
        twins.check_state_dict()


@on_ranks(2, rig="cpu late gpu", budget=["2MiB", "3MiB"])
def test_while_weights_and_activations_are_swapped(job, budget):
    with Twins(lambda: Lm(8), next_token, tokens(3, 64), adamw, 1e-3, memory_budget=budget) as twins:
        assert twins.pipe.plan.swaps
        for _ in range(2):
            loop(twins, next_token, [on_device(job, tokens(1, 64)) for _ in range(4)])


@on_ranks(slow=[4], rig="cpu strict")
def test_replicas(job):
    with Twins(Net, mse, pairs(), adamw, replicas=2, microbatches=2) as twins:
        for _ in range(2):
            loop(twins, mse, [pairs() for _ in range(3)])
            twins.train(pairs())


@on_ranks(2, rig="cpu strict")
def test_batches_of_several_rows_also_run_in_parts(job):
    with Twins(
        lambda: Lm(width=256, vocabulary=512), next_token, tokens(8), adamw, placement=spread(job, "line")
    ) as twins:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("swaprt.batching.parts.choosing.choose_parts", lambda record, rows, *_: min(rows, 4))
            for sizes in ([8, 8, 4, 8], [8, 2, 1, 8]):
                loop(twins, next_token, [tokens(size) for size in sizes])
                assert twins.pipe._assembly.parts.used


@on_ranks(2)
def test_a_reference_pass_without_the_adapters_keeps_the_step_open(job):
    import peft

    def build():
        (model := ZOO["llama"][0]()).gradient_checkpointing_enable({"use_reentrant": False})
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    def own_loss(model, ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    def preference(model, ids):
        with torch.no_grad(), model.disable_adapter():
            reference = own_loss(model, ids)
        owed.append(step_of(twins).pending)
        return F.softplus(own_loss(model, ids) - reference)

    batches, owed = list(torch.randint(3, 90, (4, 1, 8))), []
    with Twins(build, own_loss, batches[0], recompute="script") as twins:
        with host.no_collections():  # the embeddings' result is a leaf, which must not pass for one of the script's
            loop(twins, preference, batches)
        assert owed[2:4] == [True, True]


@on_ranks(2)
def test_the_plan_is_for_calls_that_accumulate_and_holds_its_peak(job):
    def update():
        for ids in torch.randint(256, (6, 1, 256)):
            model(ids).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    model = Lm(6)
    optimizer = torch.optim.SGD(model.parameters())
    options = {"example": tokens(1, 256)["ids"], "optimizer": optimizer, "rebalance": False}
    with linked(job, FAST), swaprt.Pipeline(model, **options) as pipe:
        assert "overlap across calls" in repr(pipe.plan) and pipe.plan.bubble < 0.35
        update()
        own = pipe.plan.ranks[job.rank]
        assert most_allocated(update) < 1.15 * (own.peak_bytes - own.resident_bytes) + 4 * 256 * 256 * 4
    assert {type(weight) for weight in model.parameters() if not is_away(weight)} == {nn.Parameter}


# Looking ahead


@on_ranks(2, slow=[3], rig="cpu strict late gpu", layout=["line", "looped"])
def test_foreseen_calls_start_early(job, layout):
    with Twins(lambda: Lm(tied=True), next_token, tokens(), adamw, placement=spread(job, layout)) as twins:
        for _ in range(3):
            loop(twins, next_token, [on_device(job, tokens(1, 4 + number)) for number in range(5)], expect=True)
        assert step_of(twins).foresight.hits == 3 + 4 + 4


@on_ranks(2, slow=[3])
def test_a_wrong_guess_changes_no_number(job):
    class Choosy(Scaled):
        def forward(self, x):
            if len(x) == 5:
                raise KeyError("a batch that the script would have skipped")
            return super().forward(x)

    def change_a_coming_batch(model, batches):
        batches[3][0].numpy()[0] += 1

    def change_a_weight(model, batches):
        for weight in here(model.first.weight):
            weight.data.mul_(1.5)

    def change_an_attribute(model, batches):
        model.blocks[0].scale *= 0.5

    def change_a_variable(model, batches):
        KNOBS.factor = 0.5

    def change_a_class(model, batches):
        Scaled.scale = 0.5

    def skip_a_batch(model, batches):
        del batches[3]

    def script(model):
        reset_knobs()
        batches, seen = copy.deepcopy(given), []
        if model is twins.model:
            twins.pipe.expect(batches)
        for number, batch in enumerate(batches):
            seen.append(loss := mse(model, batch))
            loss.backward()
            if number == 2:
                change(model, batches)
        return seen

    reset_knobs()
    placement = HALVES | {"last": job.world_size - 1}
    with Twins(lambda: Net(chain, Choosy), mse, pairs(6), placement=placement, microbatches=2) as twins:
        loop(twins, mse, [pairs(6), pairs(6)])
        for change in (
            change_a_class,
            change_a_coming_batch,
            change_a_weight,
            change_an_attribute,
            change_a_variable,
            skip_a_batch,
        ):
            given = [pairs(5 if number == 3 and change is skip_a_batch else 6) for number in range(6)]
            hits = step_of(twins).foresight.hits
            twins.both(script)
            assert step_of(twins).foresight.hits > hits
            twins.update()


@on_ranks(2)
def test_foreseen_calls_have_dropout_of_their_own(job):
    model, batch = Net(block=lambda: Block(dropout=0.5)), torch.ones(1, WIDTH)
    with swaprt.Pipeline(model, example=batch, optimizer=torch.optim.SGD(model.parameters())) as pipe:
        losses = []
        for _ in range(3):
            pipe.expect(batches := [batch.clone() for _ in range(4)])
            for x in batches:
                (loss := model(x).sum()).backward()
                losses.append(loss.item())
            model.zero_grad()
        assert len(set(losses)) == 12 and pipe._assembly.own_calls.open_step.foresight.hits == 8
        with pytest.raises(swaprt.SwaprtError, match="list of the batches"):
            pipe.expect(iter(batches))
    assert_close(*job._world.exchange("testing", list[float], losses))


@on_ranks(2)
def test_a_script_that_sets_seeds_gets_one_processs_dropout(job):
    def seeded(model, batch):
        torch.manual_seed(len(batch[0]))
        return mse(model, batch)

    with Twins(lambda: Net(block=lambda: Block(dropout=0.5)), mse, pairs(), placement=HALVES) as twins:
        for _ in range(2):
            loop(twins, seeded, [pairs(size) for size in (3, 4, 4, 5)], expect=True)
