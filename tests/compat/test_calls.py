"""The script calls the split model itself, and runs its own backward pass."""

import copy
import gc
import types
import weakref

import psutil
import pytest
import torch
import torch.nn.functional as F
from allocations import most_allocated
from nets import WIDTH, Block, Lm, Net, chain, mse, next_token, pairs, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, cuts
from zoo import ZOO

import swaprt

HALVES = {"": 0, "blocks.[23]": 1, "last": 1}
LOOPED = {"": 0, "blocks.[12]": 1}


def refused(text):
    return pytest.raises(swaprt.SwaprtError, match=text)


def trained(loss_fn, batch):
    def script(model):
        loss = loss_fn(model, batch)
        loss.backward()
        return loss

    return script


class Noisy(Block):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.norm = nn.BatchNorm1d(WIDTH)


def skipping(net, x):
    return chain(net, F.dropout(x, 0.2, net.training)) + x


@on_ranks(1, 2, 3)
def test_whole_batch_norms_and_dropout_at_every_cut(job):
    with Twins(lambda: Net(skipping, Noisy), mse, pairs()) as twins:
        for placement in cuts(twins.pipe.layers, job.world_size):
            twins.pipe.reassign(placement)
            twins.both(trained(mse, pairs()))
            twins.update()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                twins.both(lambda model, x=pairs()[0]: model.eval()(x))  # noqa: B008


@on_ranks(2, rig="cpu strict late gpu", placement=["halves", "looped"], schedule=["1f1b", "zero-bubble"])
def test_several_open_calls_with_tied_weights(job, placement, schedule):
    def preference(model, batches):
        chosen, rejected = (next_token(model, {k: v.to(job.device) for k, v in batch.items()}) for batch in batches)
        return F.softplus(chosen - 2 * rejected)

    pins = {"": 0, "blocks.[23]": 1, "head": int(placement == "halves")}
    with Twins(lambda: Lm(tied=True), next_token, tokens(), adamw, placement=pins, schedule=schedule) as twins:
        for _ in range(2):
            twins.both(trained(preference, (tokens(), tokens(5, 9))))
            twins.both(trained(preference, (tokens(), tokens())))  # it adds to the gradients
            twins.update()
            twins.train(tokens())


@pytest.mark.slow
@on_ranks(
    2, name=["llama", "t5", "mixtral_router", "resnet", "clip", "llava_mixed", "lora_dpo", "unet", "gpt2", "mamba"]
)
def test_models_of_other_libraries(job, name):
    build, loss_fn, batches = ZOO[name]
    with Twins(build, loss_fn, batches(), tolerance=1e-3) as twins:
        for _ in range(2):
            twins.both(trained(loss_fn, batches()))
            twins.update()


@on_ranks(2, reentrant=[False, True])
def test_checkpointed_blocks(job, reentrant):
    build, loss_fn, batches = ZOO["llama"]

    def checkpointed():
        model = build()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    with Twins(checkpointed, loss_fn, batches()) as twins:
        twins.both(trained(loss_fn, batches()))


@pytest.mark.slow
@on_ranks(3)
def test_parts_of_the_model(job):
    build, loss_fn, batches = ZOO["t5"]
    batch = batches()

    def in_parts(model):
        embedded = model.get_input_embeddings()(batch["input_ids"])
        encoded = model.get_encoder()(inputs_embeds=embedded, output_hidden_states=True)
        decoded = model.decoder(input_ids=batch["labels"], encoder_hidden_states=encoded.last_hidden_state)
        loss = model.lm_head(decoded[0]).square().mean() + encoded.hidden_states[1].mean()
        loss.backward()
        return loss, encoded

    # The function uses the weight of the input embedding, but never calls that module.
    placement = {"": 0, "decoder.block.1": 1, "decoder.final_layer_norm": 1, "lm_head": job.world_size - 1}
    with Twins(build, loss_fn, batch, placement=placement) as twins:
        twins.both(in_parts)
        twins.both(trained(lambda model, batch: model.forward(**batch).loss, batch))


@on_ranks(2, compiled=[False, True])
def test_embeddings_inside_a_layer(job, compiled):
    build, loss_fn, batches = ZOO["bert"]
    batch = batches()

    def built():
        model = build()
        if compiled:
            model.bert.embeddings.compile(backend="eager")
        return model

    def perturbed(model):
        embedded = model.get_input_embeddings()(batch["input_ids"])
        (slope,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=batch["labels"]).loss, embedded)
        loss = model(inputs_embeds=embedded + 0.01 * slope, labels=batch["labels"]).loss
        (loss + model.get_output_embeddings()(embedded).square().mean()).backward()
        return loss, slope

    placement = {"": 0, "bert.encoder.layer.1": 1, "cls": 1}
    with Twins(built, loss_fn, batch, placement=placement) as twins:
        assert "bert.embeddings" in twins.pipe.layers
        for _ in range(2):
            twins.both(perturbed)
            twins.update()
            twins.train(batches())


def contrastive(left, right):
    return F.cross_entropy(F.normalize(left) @ F.normalize(right).T * 5, torch.arange(len(left), device=left.device))


@on_ranks(2, 3, rig="cpu strict late gpu", schedule=["1f1b", "gpipe", "zero-bubble", "interleaved"])
def test_a_contrastive_loss_over_all_microbatches(job, schedule):
    def embed(model, batch):
        return {"left": model(batch["ids"]).mean(1), "right": model(batch["labels"])[:, 0], "rows": batch["ids"]}

    with Twins(Lm, next_token, tokens(), adamw, schedule=schedule) as twins:
        for size in (8, 7):
            batch = {key: value.to(job.device) for key, value in tokens(size).items()}

            def script(model, batch=batch):
                out = twins.pipe.forward(batch, embed) if model is twins.model else embed(model, batch)
                contrastive(out["left"], out["right"]).backward()
                return out

            twins.both(script)
            twins.update()
        with torch.no_grad():
            assert not twins.pipe.forward(batch, embed)["left"].requires_grad


@on_ranks(slow=[4])
def test_replicas(job):
    with Twins(Net, mse, pairs(), replicas=2) as twins:
        twins.both(trained(mse, pairs()))
        x, y = pairs()
        F.mse_loss(twins.pipe.forward(x, lambda model, x: model(x)), y).backward()
        mse(twins.plain, (x, y)).backward()
        twins.check_gradients()


@on_ranks(2)
def test_forward_draws_what_a_step_would(job):
    gradients = []
    for differentiate in (
        lambda pipe, batch: pipe.step(batch),
        lambda pipe, batch: pipe.forward(batch, mse).backward(),
    ):
        torch.manual_seed(0)
        with swaprt.Pipeline(Net(skipping, Noisy), mse, example=pairs(), microbatches=2, placement=HALVES) as pipe:
            for _ in range(2):
                differentiate(pipe, pairs(8))
            gradients.append({name: parameter.grad for name, parameter in pipe.named_parameters()})
    assert_close(*gradients)


@on_ranks(1, 2)
def test_activations_beyond_the_budget_are_swapped(job):
    def loss(pipe, batch):
        pipe.forward(batch, lambda model, batch: model(batch["ids"]).mean(1)).square().mean().backward()

    peaks, gradients = [], []
    for budget in (None, (12 if job.world_size == 1 else 8) << 20):
        torch.manual_seed(0)
        options = {"microbatches": 16, "memory_budget": budget, "schedule": "1f1b", "rebalance": False}
        placement = {"": 0, "blocks.[23]": job.world_size - 1, "head": job.world_size - 1}
        with swaprt.Pipeline(Lm(), next_token, example=tokens(64, 32), placement=placement, **options) as pipe:
            assert not pipe.plan.swaps
            batch = tokens(64, 32)
            loss(pipe, batch)
            peaks.append(most_allocated(lambda pipe=pipe, batch=batch: loss(pipe, batch)))
            gradients.append({name: parameter.grad for name, parameter in pipe.named_parameters()})
    assert peaks[1] < min(budget, 0.7 * peaks[0]), peaks
    assert_close(*gradients, rtol=0, atol=0)


@on_ranks(2)
def test_calls_while_weights_are_swapped(job):
    with Twins(lambda: Lm(8), next_token, tokens(), adamw, memory_budget=3 << 20) as twins:
        assert any(rank.swapping.paged for rank in twins.pipe.plan.ranks)
        for _ in range(2):
            twins.both(trained(next_token, tokens()))
            twins.update()


@on_ranks(2, rig="cpu strict late gpu", how=["call", "forward"])
def test_a_trainable_module_in_front(job, how):
    def late_use(net, x):
        return net.blocks[1](net.blocks[0](x))

    class Reusing(Net):
        def forward(self, x):
            return super().forward(x) * x  # both stages use the input

    front, model = nn.Linear(WIDTH, WIDTH).to(job.device), Reusing(late_use, count=2)
    plain_front, plain = copy.deepcopy(front), copy.deepcopy(model).to(job.device)
    optimizers = [
        torch.optim.Adam([*a.parameters(), *b.parameters()], 0.01) for a, b in [(front, model), (plain_front, plain)]
    ]
    with swaprt.Pipeline(model, example=pairs()[0], optimizer=optimizers[0]) as pipe:
        split = model if how == "call" else lambda x: pipe.forward(x, lambda model, x: model(x))
        for _ in range(3):
            (x, y), norms = (t.to(job.device) for t in pairs()), []
            for first, second, optimizer in zip((front, plain_front), (split, plain), optimizers, strict=True):
                optimizer.zero_grad()
                F.mse_loss(second(first(x)), y).backward()
                norms.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1))
                optimizer.step()
            assert_close(*norms)
            assert_close(front.state_dict(), plain_front.state_dict())
        assert_close(model.state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.slow
@on_ranks(2)
def test_a_gan_of_two_pipelines(job):
    def train(generator, critic):
        torch.manual_seed(1)
        optimizers = [torch.optim.SGD(model.parameters(), 0.05, 0.5) for model in (generator, critic)]
        for _ in range(3):
            real, noise = pairs(8)
            fake = generator(noise)
            optimizers[1].zero_grad()
            (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            critic.requires_grad_(False)
            F.softplus(-critic(fake)).mean().backward()
            critic.requires_grad_(True)
            optimizers[0].step()
        return generator.state_dict(), critic.state_dict()

    models = Net(block=Noisy), nn.Sequential(nn.LeakyReLU(0.2, inplace=False), Noisy(), Noisy())
    expected = train(*copy.deepcopy(models))
    with swaprt.Pipeline(models[0], example=pairs()[0]), swaprt.Pipeline(models[1], example=pairs()[0]):
        assert_close(train(*models), expected)


@on_ranks(2)
def test_other_ways_to_run_backward(job):
    x, y = pairs()

    def saliency(model):
        return torch.autograd.grad(mse(model, (leaf := x.clone().requires_grad_(), y)), leaf)

    def twice(model):
        out = model(leaf := x.clone().requires_grad_())
        out.sum().backward(retain_graph=True)
        out.square().mean().backward()
        return leaf.grad

    def recomputed(model):
        torch.utils.checkpoint.checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False).sum().backward()

    with Twins(Net, mse, pairs(), placement=LOOPED) as twins:
        twins.both(saliency)
        assert all(parameter.grad is None for parameter in twins.model.parameters())
        twins.both(twice)
        twins.both(recomputed)


class Routing(Block):
    def forward(self, x):
        self.penalty = self.up(x).square().mean()
        return super().forward(x)


@on_ranks(2)
def test_terms_that_layers_leave_for_the_loss(job):
    def loss_fn(model, batch):
        return mse(model, batch) + sum(block.penalty for block in model.blocks)

    with Twins(lambda: Net(block=Routing), mse, pairs(), placement=HALVES) as twins:
        with torch.no_grad():
            twins.both(lambda model, batch=pairs(): loss_fn(model, batch))  # noqa: B008
        for _ in range(2):
            twins.both(trained(loss_fn, pairs()))
            twins.update()


@on_ranks(2, placement=["halves", "looped"])
def test_objects_go_in_and_come_out(job, placement):
    class Filling(Net):
        def forward(self, x, features, counts):
            x = self.first(x.mul_(2))
            for block in self.blocks:
                features.append(x := block(x))
                counts["blocks"] += 1
            return torch.distributions.Normal(self.last(x), features[0].exp()), features

    def script(model):
        x, features, counts = torch.ones(4, WIDTH), [], {"blocks": 3}
        normal, same = model(x, features, counts)
        assert same is features and counts == {"blocks": 7}
        (normal.rsample().mean() + features[1].sum()).backward()
        return x, features, normal.mean

    def loss_fn(model, batch):
        return model(batch[0], [], {"blocks": 0})[0].mean.sum()

    with Twins(Filling, loss_fn, pairs(), placement=HALVES if placement == "halves" else LOOPED) as twins:
        twins.both(script)


@on_ranks(2, placement=["halves", "looped"])
def test_what_hooks_capture_is_on_all_ranks(job, placement):
    class Tap:
        def __init__(self, module):
            self.handle = module.register_forward_hook(self.keep)

        def keep(self, module, args, out):
            self.seen = out

    def script(model):
        features, sizes, tap = [], {}, Tap(model.blocks[2].up)
        handles = [block.register_forward_hook(lambda _, __, out: features.append(out)) for block in model.blocks[:2]]
        handles.append(model.first.register_forward_pre_hook(lambda _, args: sizes.update(rows=len(args[0]))))
        for _ in range(2):
            (model(torch.randn(5, WIDTH)).sum() + features[-2].square().sum() + tap.seen.sum()).backward()
        for handle in [*handles, tap.handle]:
            handle.remove()
        assert sizes == {"rows": 5} and len(features) == 4
        return features, tap.seen

    with Twins(Net, mse, pairs(), placement=HALVES if placement == "halves" else LOOPED) as twins:
        twins.both(script)


@on_ranks(2)
def test_what_cannot_work_is_named(job):
    with Twins(Net, mse, pairs(), placement=HALVES) as twins:
        model, (x, y) = twins.model, pairs()
        with refused("second derivative"):
            torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        loss = model(x).sum()
        loss.backward()
        with refused("retain_graph=True"):
            loss.backward()
        with refused("same loss"):
            (model(x).sum() * (1 + job.rank)).backward()
        with refused("different batches"):
            model(y + job.rank)
        loss = mse(model, pairs())
        twins.pipe.reassign({"blocks.1": 1})
        with refused("layers have moved"):
            loss.backward()
        taken = types.SimpleNamespace(total=0)

        def take(module, args, out):
            taken.total = 0 if out.untyped_storage().device.type == "meta" else out.sum()

        with model.blocks[3].register_forward_hook(take), refused("a hook or an attribute has taken"):
            (model(x).sum() + taken.total).backward()
        model.zero_grad()
        for loss in (twins.pipe.step((y, y)), twins.pipe.step((y, y)) / 2):
            with refused("pipe.step has already run backward"):
                loss.backward()
        model.zero_grad()
        twins.both(trained(mse, pairs()))
        loss = mse(model, pairs())
    with refused("closed"):
        loss.backward()


@on_ranks(2, 3, where=["layer", "layer's backward", "script's backward"], culprit=[0, 1])
def test_an_exception_on_one_rank_reaches_all(job, where, culprit):
    armed = []

    def fail(*_):
        if armed and job.rank == culprit:
            raise KeyError("on purpose")

    class Failing(Block):
        def forward(self, x):
            if where == "layer":
                fail()
            elif where == "layer's backward":
                (x := x + 0).register_hook(fail)
            return super().forward(x)

    def script(model):
        out = model(pairs()[0])
        if where == "script's backward":
            out.register_hook(fail)
        out.sum().backward()

    with Twins(lambda: Net(block=Failing), mse, pairs(), placement=HALVES | {"last": job.world_size - 1}) as twins:
        script(twins.model)
        armed.append(True)
        with pytest.raises(KeyError if job.rank == culprit else swaprt.SwaprtError, match="on purpose"):
            script(twins.model)
        armed.clear()
        twins.model.zero_grad()
        twins.both(trained(mse, pairs()))


@on_ranks(slow=[2])
def test_dropped_outputs_free_their_graphs(job):
    model, made = Lm(), []
    for block in model.blocks:
        block.up.register_forward_hook(lambda _, __, out: made.append(weakref.ref(out.untyped_storage())))
    halves = {"": 0, "blocks.[23]": 1, "head": 1}  # so that each rank has hooks that run
    with swaprt.Pipeline(model, example=tokens()["ids"], placement=halves, rebalance=False) as pipe:
        ids, sizes = tokens(8, 32)["ids"], []
        calls = model, lambda ids: pipe.forward(ids, lambda model, ids: model(ids))
        gc.disable()
        try:
            for count in range(1000):
                made.clear()
                calls[count % 20 == 0](ids)
                own = [reference for reference in made if isinstance(reference, weakref.ref)]
                assert count < 2 or (own and not any(reference() for reference in own))
                if count in (99, 999):
                    sizes.append(psutil.Process().memory_info().rss)
        finally:
            gc.enable()
    assert sizes[1] - sizes[0] < 16 << 20  # a call saves about 4 MiB on each rank


@on_ranks(2)
def test_ranks_may_order_a_dict_differently(job):
    class Masked(Net):
        def forward(self, x, masks):
            return super().forward(x * masks["in"]) * masks["out"], masks["in"]

    def loss_fn(model, batch):
        return model(batch["x"], batch["masks"])[0].mean()

    masks = {"in": torch.rand(6, WIDTH), "out": torch.rand(6, 1)}
    batch = {"x": pairs(6)[0], "masks": dict(sorted(masks.items(), reverse=job.is_main))}
    with Twins(Masked, loss_fn, batch) as twins:
        twins.both(lambda model: model(**batch))
        twins.train(batch)
