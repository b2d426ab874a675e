"""State dicts, saving, clipping and averages, as scripts for one process do them."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from nets import WIDTH, Lm, Net, mse, next_token, pairs, tokens
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import ZOO

import swaprt

SWAPPING = 3 << 20


def refused(text):
    return pytest.raises(swaprt.SwaprtError, match=text)


def alike(mine, theirs):
    assert_close(mine, theirs, rtol=1e-3, atol=1e-5, check_device=False)


@on_ranks(3, 2, rig="cpu strict late gpu", budget=[None, SWAPPING])
def test_state_dicts_go_out_and_come_back(job, budget):
    with Twins(lambda: Lm(8, tied=True), next_token, tokens(), adamw, memory_budget=budget) as twins:
        pairs_ = (twins.model, twins.plain), (twins.optimizers[0], twins.plain_optimizers[0])
        twins.train(tokens())
        saved = [[copy.deepcopy(owner.state_dict()) for owner in pair] for pair in pairs_]
        alike(*saved[0])
        assert list(saved[0][0]) == list(saved[0][1])
        alike(saved[1][0]["state"], saved[1][1]["state"])
        assert saved[1][0]["param_groups"] == saved[1][1]["param_groups"]
        alike(twins.model.blocks[7].state_dict(prefix="x."), twins.plain.blocks[7].state_dict(prefix="x."))
        twins.train(tokens())
        for pair, states in zip(pairs_, saved, strict=True):
            for owner, state in zip(pair, states, strict=True):
                owner.load_state_dict(state)
        twins.train(tokens())
        with pytest.raises(RuntimeError, match="Missing key"):
            twins.model.load_state_dict({})
        assert len(twins.model.load_state_dict({}, strict=False).missing_keys) == len(saved[0][0])
        with refused("assign=True"):
            twins.model.load_state_dict(saved[0][0], assign=True)


@on_ranks(2, 3, order=[2.0, 1, "inf"])
def test_torchs_clipping(job, order):
    with Twins(lambda: Lm(tied=True), next_token, tokens()) as twins:
        for part in (lambda model: model, lambda model: model.blocks[3]):
            twins.backward(tokens())
            twins.both(lambda model, part=part: clip_grad_norm_(part(model).parameters(), 0.01, order))
            twins.both(lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-4))
            twins.update()


@on_ranks(2, name=["lora", "llama", "mixtral", "t5", "unet"])
def test_save_pretrained_writes_one_processs_files(job, name):
    def files(folder):
        read = {".safetensors": load_file}
        return {path.name: read.get(path.suffix, type(path).read_text)(path) for path in folder.iterdir()}

    build, loss_fn, batches = ZOO[name]
    with Twins(build, loss_fn, batches(), tolerance=1e-3) as twins, shared_folder(job) as folder:
        twins.train(batches())
        twins.model.save_pretrained(folder / "split")
        if job.is_main:
            twins.plain.save_pretrained(folder / "plain")
            mine, theirs = files(folder / "split"), files(folder / "plain")
            assert mine.keys() == theirs.keys()
            for file, contents in theirs.items():
                if isinstance(contents, dict):
                    alike(mine[file], contents)
                else:
                    assert sorted(mine[file].replace(",", "").split()) == sorted(contents.replace(",", "").split())
        twins.train(batches())


@pytest.mark.slow
@on_ranks(3, caller=[0, 1])
def test_a_habit_on_one_rank_raises_while_the_others_wait(job, caller):
    build, loss_fn, batches = ZOO["llama"]
    with Twins(build, loss_fn, batch := batches()) as twins, shared_folder(job) as folder:
        model, optimizer = twins.model, twins.optimizers[0]
        habits = {
            "model.state_dict": model.state_dict,
            "optimizer.state_dict": optimizer.state_dict,
            "model.save_pretrained": lambda: model.save_pretrained(folder),
            "clip_grad_norm_": lambda: clip_grad_norm_(model.parameters(), 1.0),
            "model.load_state_dict": lambda: model.load_state_dict(twins.plain.state_dict()),
            "model.generate": lambda: model.generate(batch["input_ids"], max_new_tokens=1),
            r"model\(": lambda: model(**batch),
        }
        for name, habit in habits.items():
            if job.rank == caller:
                with refused(f"(?s)(?=.*{name})(?=.*barrier)"):
                    habit()
            dist.barrier()
        state = model.state_dict()
        if job.is_main:  # it needs nothing of the others
            model.save_pretrained(folder, state_dict=state)
            alike(type(model).from_pretrained(folder).state_dict(), twins.plain.state_dict())
        twins.train(batches())


@on_ranks(2, rig="cpu gpu")
def test_conversions_and_own_weights(job):
    with Twins(Net, mse, pairs()) as twins:
        assert twins.model.to(job.device).float() is twins.model
        with refused("Convert it before"):
            twins.model.half()
        own = dict(twins.pipe.named_parameters())
        names = job._world.exchange("testing", list[str], list(own))
        assert sorted(names[0] + names[1]) == sorted(dict(twins.plain.named_parameters())) and all(names)
        with torch.no_grad():
            for parameter in [*own.values(), *twins.plain.parameters()]:
                parameter.clamp_(-0.1, 0.1)
        twins.train(pairs())
        x = pairs()[0]
        assert str(swaprt.profile(twins.model, x)).split()[:40] == str(swaprt.profile(twins.plain, x)).split()[:40]


@pytest.mark.slow
@on_ranks(2, rig="cpu strict late gpu", budget=[SWAPPING + (1 << 20), None])
def test_a_moving_average_moves_swaps_and_resumes(job, budget):
    def train():
        twins.train(tokens())
        average.update()
        for name, value in twins.plain.state_dict().items():
            expected[name].lerp_(value, 0.25)

    def check():
        with average.applied():
            alike(twins.model.state_dict(), expected)
            averaged = copy.deepcopy(twins.plain)
            averaged.load_state_dict(expected)
            batch = tokens(6)
            alike(twins.pipe(batch["ids"]), averaged(batch["ids"].to(job.device)).detach())
            with refused("average is applied"):
                average.update()
        alike(twins.model.state_dict(), twins.plain.state_dict())

    with shared_folder(job) as folder:
        with Twins(lambda: Lm(8), next_token, tokens(), adamw, memory_budget=budget) as twins:
            average, expected = twins.pipe.average(0.75), copy.deepcopy(twins.plain.state_dict())
            assert twins.pipe.plan.swaps == (budget is not None)
            train()
            twins.pipe.reassign({"blocks.4": 1 - twins.pipe.placement["blocks.4"]})
            train()
            check()
            twins.pipe.save(folder)
        twins.model = Lm(8)
        twins.optimizers = [adamw(twins.model)]
        options = {"example": tokens(), "optimizer": twins.optimizers, "microbatches": 3}
        with swaprt.Pipeline(twins.model, next_token, **options) as twins.pipe:
            twins.pipe.load(folder)
            average = twins.pipe.average(0.75)
            train()
            check()


@on_ranks(2)
def test_a_checkpoint_has_the_optimizers_state_for_outside_parameters(job):
    front, model, (x, y) = nn.Linear(WIDTH, WIDTH), Net(), pairs()
    optimizer = torch.optim.Adam([*front.parameters(), *model.parameters()])
    with swaprt.Pipeline(model, example=x, optimizer=optimizer) as pipe, shared_folder(job) as folder:
        for step in range(2):
            F.mse_loss(model(front(x)), y).backward()
            optimizer.step()
            if step == 0:
                pipe.save(folder)
                expected = copy.deepcopy(optimizer.state_dict()["state"])
        pipe.load(folder)
        assert_close(optimizer.state_dict()["state"], expected)


@on_ranks(2, rig="cpu")
def test_merging_adapters_in_place_is_refused_before_it_begins(job):
    build, loss_fn, batches = ZOO["lora"]
    with Twins(build, loss_fn, batches()) as twins:
        for merge in (twins.model.merge_and_unload, twins.model.merge_adapter):
            with pytest.raises(swaprt.SwaprtError, match=r"export\(folder, merge=True\)"):
                merge()
        twins.train(batches())
