"""What scripts that were not written for swaprt do, under its defaults: nothing is lost, and nothing is wrong."""

import collections
import contextlib
import copy
import io
import json
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from nets import Net, mse, pairs
from ranks import on_cpus, on_ranks
from test_trainers import compare, uneven
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, shared_folder
from zoo import GROUPED, ZOO, hub, text

import swaprt
from swaprt.errors import SwaprtError
from swaprt.support import tree

HALVES_OF_LLAMA = {"model.layers.0": 0, "model.layers.1": 1}


def llama(**more):
    return hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED | {"use_cache": False} | more))


def own_loss(model, batch):
    return model(**batch).loss


def trained(job, model, data, folder, kind=None, options=(), **settings):
    from swaprt.integrations.transformers import pipelined

    settings = {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True, "use_cpu": on_cpus(job)} | settings
    split = pipelined(kind or hub().Trainer, **{"replicas": 1} | dict(options))
    trainer = split(model, hub().TrainingArguments(str(folder), **settings), train_dataset=data)
    trainer.train()
    return trainer


def is_cut(pipe):
    return len(set(pipe.placement.values())) > 1


# Files


@on_ranks(2, rig="cpu")
def test_all_ranks_may_save_to_one_path(job):
    with shared_folder(job) as folder:
        for turn in range(10):
            own = {"rank": torch.full((1000 * (1 + job.rank),), turn)}
            torch.save(own, folder / "path.pt")
            safetensors.torch.save_file(own, folder / "tensors")
            with open(folder / "file.pt", "wb") as file:
                torch.save(own, file)
            job.any(False)
            for read in (torch.load(folder / "path.pt"), torch.load(folder / "file.pt")):
                assert (read["rank"] == turn).all()
            assert (safetensors.torch.load_file(folder / "tensors")["rank"] == turn).all()
            job.any(False)
        assert sorted(path.name for path in folder.iterdir()) == ["file.pt", "path.pt", "tensors"]


def overwrite(path, tensors):
    torch.save(tensors, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue() if path.suffix == ".bin" else safetensors.torch.save(tensors))


@on_ranks(2, rig="cpu")
def test_a_weight_keeps_its_value_when_its_file_is_written(job):
    savers = [("pytorch_model.bin", torch.save), ("model.safetensors", safetensors.torch.save_file)]
    with shared_folder(job) as root:
        for number, (name, save) in enumerate(savers * 3):
            model, path = llama(), root / f"{job.rank}-{number}" / name
            model.config.save_pretrained(path.parent)
            save(first := model.state_dict(), path)
            with swaprt.deferred():
                loaded = hub().AutoModelForCausalLM.from_pretrained(path.parent).half()
            if number < 2:
                save(loaded.state_dict(), path)
                converted = hub().AutoModelForCausalLM.from_pretrained(path.parent, dtype=torch.float16)
                assert_close(converted.state_dict(), {key: value.half() for key, value in first.items()})
            elif number < 4:
                overwrite(path, llama().state_dict())
            else:
                with path.open("r+b") as file:
                    file.truncate(10)
            assert all(torch.equal(value, first[key].half()) for key, value in loaded.state_dict().items())


@on_ranks(2, rig="cpu")
def test_an_optimizer_keeps_nothing_in_the_file_that_it_was_loaded_from(job):
    with shared_folder(job) as folder, Twins(Net, mse, pairs(), adamw) as twins:
        twins.train(pairs())
        torch.save(twins.optimizers[0].state_dict(), path := folder / str(job.rank))
        twins.optimizers[0].load_state_dict(torch.load(path, mmap=True))
        path.write_bytes(b"")
        twins.train(pairs())


# Deferred weights


def with_data(weight):
    other = torch.zeros(weight.shape)
    other.data = weight.data.clone()
    return other + 0


def normed(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = weight
    return nn.utils.parametrizations.weight_norm(layer).weight


def normed_the_old_way(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = weight
    return nn.utils.weight_norm(layer)(torch.eye(weight.shape[1])).t()


def copied_before_a_load(weight):
    kept = copy.deepcopy(weight)
    with torch.no_grad():
        weight.copy_(weight.detach().half().float().clone() * 2)
    return kept


class Mine(nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, False)


READS = {
    "data": with_data,
    "tensor": torch.tensor,
    "as_tensor": lambda weight: torch.as_tensor(weight.data, dtype=torch.float64),
    "asarray": lambda weight: torch.asarray(weight.data, copy=True),
    "new_tensor": lambda weight: torch.ones(1).new_tensor(weight),
    "Tensor": lambda weight: torch.Tensor(weight.data) + 0,
    "subclass": lambda weight: Mine(weight.data) + 0,
    "numpy": lambda weight: torch.from_numpy(weight.detach().numpy()),
    "weight_norm": normed,
    "the old weight_norm": normed_the_old_way,
    "deepcopy": copied_before_a_load,
    "safetensors": lambda weight: safetensors.torch.load(safetensors.torch.save({"w": weight.data}))["w"],
}
if hasattr(torch.jit, "trace"):
    READS["traced"] = lambda weight: torch.jit.trace(lambda x: x + 0, torch.ones(1))(weight.data)


@on_ranks(2, rig="cpu")
def test_every_way_to_read_a_deferred_weight_gives_its_values(job):
    with shared_folder(job) as root:
        (model := llama()).config.save_pretrained(folder := root / str(job.rank))
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
        for way, read in READS.items():
            with swaprt.deferred():
                weight = hub().AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
            assert "still in its file" in repr(weight)
            assert torch.allclose(read(weight).float(), model.lm_head.weight, atol=1e-6), way
        with swaprt.deferred():
            one, other = (hub().AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
        reference, other.lm_head.weight = copy.deepcopy(one), other.model.embed_tokens.weight
        one.load_state_dict(other.state_dict())
        assert torch.equal(reference.lm_head.weight, model.lm_head.weight)
        assert torch.equal(one.lm_head.weight, model.model.embed_tokens.weight)


# What forward writes


@pytest.mark.slow
@on_ranks(2, rig="cpu", rows=[8, 1])
def test_a_configuration_that_forward_fills_in_is_saved(job, rows):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = hub().BertForSequenceClassification(hub().BertConfig(**sizes, num_hidden_layers=4, num_labels=3))
    data = [row | {"labels": torch.tensor([1.0, 1.0, 0.0])} for row in uneven(16)]
    with shared_folder(job) as folder:
        settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows}
        trainer = trained(job, model, data, folder, **settings)
        with trainer.pipeline as pipe:
            trainer.save_model()
            job.any(False)
            saved = json.loads((folder / "config.json").read_text())
            assert saved["problem_type"] == model.config.problem_type == "multi_label_classification" and is_cut(pipe)


@on_ranks(2, rig="cpu")
def test_metrics_in_nested_tables_reach_all_ranks_or_are_named(job):
    class Logging(hub().Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            tables = collections.defaultdict
            self.seen = tables(lambda: tables(lambda: tables(list)))

        def compute_loss(self, model, inputs, *_, **__):
            loss = model(**inputs).loss
            self.seen["train"]["text"]["loss"].append(loss.item())
            self.fresh = collections.defaultdict(float, loss=1.0)
            if self.state.global_step == 2:
                self.seen["lock"] = threading.Lock()
            return loss

    with shared_folder(job) as folder:
        trainer = trained(job, llama(), uneven(16), folder, Logging, gradient_accumulation_steps=2)
        with trainer.pipeline as pipe:
            losses = job._world.exchange("testing", list[float], trainer.seen["train"]["text"]["loss"])
            assert len(losses[0]) == 4 and losses[0] == losses[1] and trainer.fresh["other"] == 0 and is_cut(pipe)
            trainer.args.max_steps = 3
            with pytest.raises(SwaprtError, match=r"Logging.seen\['lock'\], which holds a lock"):
                trainer.train()


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_what_compute_loss_adds_to_the_trainers_state_counts_once(job):
    class Noting(hub().Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs).loss
            self.state.num_input_tokens_seen += inputs["input_ids"].numel()
            self.state.log_history.append({"own loss": loss.item()})
            return loss

    def after(trainer):
        own = [entry["own loss"] for entry in trainer.state.log_history if "own loss" in entry]
        return torch.tensor([trainer.state.num_input_tokens_seen, *own])

    train = uneven(14)
    compare(job, Noting, hub().TrainingArguments, llama, lambda: {"train_dataset": train}, after=after)


# Optimizers and saves


class Both(torch.optim.Optimizer):
    """One optimizer for the matrices, and another for the rest."""

    def __init__(self, model):
        matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False))
        self.parts = [torch.optim.SGD(matrices, 0.01, momentum=0.9), torch.optim.AdamW(others, eps=1e-3)]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure=None):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


class Counting(torch.optim.Optimizer):
    """It keeps its count of steps under a name, as MADGRAD does."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["k"] = self.state.get("k", 0) + 1
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=0.03 * self.state["k"])


class Bare(torch.optim.Optimizer):
    """It does not call its base's constructor, as the usual Lookahead does not."""

    def __init__(self, model):
        self.inner = inner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        self.param_groups, self.defaults, self.state = inner.param_groups, inner.defaults, {}

    def step(self, closure=None):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


OWN = {"both": Both, "counting": Counting, "bare": Bare}


@on_ranks(2, rig="cpu")
def test_a_checkpoint_has_the_optimizers_state_that_belongs_to_no_weight(job):
    with Twins(Net, mse, pairs(), Counting) as twins, shared_folder(job) as folder:
        twins.train(pairs(), pairs())
        twins.pipe.save(folder / "saved")
        twins.optimizers[0].state["k"] = 0
        twins.pipe.load(folder / "saved")
        twins.train(pairs())


@on_ranks(2, rig="cpu", optim=[*OWN, "adafactor", "adamw_bnb_8bit"], replicas=[2, 1])
def test_a_trainer_saves_and_resumes_any_optimizer(job, optim, replicas):
    class Own(hub().Trainer):
        def create_optimizer(self, *args):
            self.optimizer = self.optimizer or OWN[optim](self.model)
            return self.optimizer

    def resumed(trainer):
        job.any(False)
        saved = f"{trainer.args.output_dir}/checkpoint-2"
        trainer.train(resume_from_checkpoint=saved)
        return [
            value
            for value in swaprt.support.tree.tensors(torch.load(f"{saved}/optimizer.pt"))
            if value.is_floating_point()
        ]

    train, settings = uneven(24), {"save_steps": 2, "max_steps": 3} | ({} if optim in OWN else {"optim": optim})
    kind, make = Own if optim in OWN else hub().Trainer, lambda: {"train_dataset": train}
    tolerance = 0.05 if "8bit" in optim else 2e-3
    compare(job, kind, hub().TrainingArguments, llama, make, settings, {"replicas": replicas}, tolerance, resumed)


@on_ranks(2, rig="cpu", when=["after", "before"])
def test_an_optimizer_that_was_loaded_and_has_not_stepped_moves_with_its_layers(job, when):
    model, batches = Net(), [pairs(6) for _ in range(3)]
    plain, optimizer = copy.deepcopy(model), adamw(model)
    theirs = adamw(plain)
    mse(plain, batches[0]).backward()
    theirs.step()
    theirs.zero_grad()
    model.load_state_dict(plain.state_dict())
    if when == "before":
        optimizer.load_state_dict(copy.deepcopy(theirs.state_dict()))
    with swaprt.Pipeline(model, mse, example=batches[0], placement={"blocks.1": 0, "blocks.2": 1}) as pipe:
        if when == "after":
            optimizer.load_state_dict(copy.deepcopy(theirs.state_dict()))
        pipe.reassign({"blocks.2": 0})
        for batch in batches[1:]:
            pipe.step(batch)
            mse(plain, batch).backward()
            for own in (optimizer, theirs):
                own.step()
                own.zero_grad()
        assert_close(*(tree.map_tensors(torch.Tensor.cpu, own.state_dict()["state"]) for own in (optimizer, theirs)))


@on_ranks(2, rig="cpu")
def test_pissa_is_converted_to_lora_as_it_is_saved(job):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa")
        model = peft.get_peft_model(llama(), config)
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(folder / f"first {job.rank}")
        return model

    with shared_folder(job) as folder, Twins(build, own_loss, text(), adamw) as twins:
        twins.train(text(), text())
        for name, model, rank in (("split", twins.model, 0), (f"plain {job.rank}", twins.plain, job.rank)):
            first = str(folder / f"first {rank}")  # PEFT writes there too, so the plain models cannot share one
            model.save_pretrained(folder / name, path_initial_model_for_weight_conversion=first)
        job.any(False)
        saved = (folder / name / "adapter_model.safetensors" for name in ("split", f"plain {job.rank}"))
        assert_close(*map(safetensors.torch.load_file, saved), rtol=1e-3, atol=1e-5)
        twins.train(text())
        assert is_cut(twins.pipe)


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_adapters_in_16_bits_resume_and_go_back_to_the_best(job):
    import peft

    from swaprt.integrations.transformers import pipelined

    def train(name, resume=None):
        torch.manual_seed(0)
        with swaprt.deferred():
            base = hub().AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]), autocast_adapter_dtype=False)
        settings = {"max_steps": 2, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "optim": "sgd"}
        settings |= {"learning_rate": 1.0, "load_best_model_at_end": True, "use_cpu": on_cpus(job)}
        args = hub().TrainingArguments(folder / name, **settings, disable_tqdm=True)
        (trainer := kind(model, args, train_dataset=data, eval_dataset=data)).train(resume)
        found = [value.float().flatten().cpu() for key, value in model.state_dict().items() if "lora_B" in key]
        trainer.pipeline.close()
        job.any(False)
        return torch.cat(found), {weight.dtype for weight in model.parameters() if weight.requires_grad}

    data, kind = uneven(8), pipelined(hub().Trainer, replicas=1)
    with shared_folder(job) as folder:
        llama().save_pretrained(folder / "base")
        job.any(False)
        whole, _ = train("whole")
        resumed, dtypes = train("resumed", str(folder / "whole/checkpoint-1"))
    assert dtypes == {torch.float32}, "as in one process"
    assert (resumed - whole).norm() < 0.05 * whole.norm()


# Stand-ins


@on_ranks(2, rig="cpu")
def test_peft_counts_the_weights_of_a_quantised_model_that_is_split(job):
    import peft

    with shared_folder(job) as root:
        (model := llama()).config.save_pretrained(folder := root / str(job.rank))
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
        with swaprt.deferred():
            four_bits = hub().BitsAndBytesConfig(load_in_4bit=True)
            model = hub().AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).train()
        counts = model.get_nb_trainable_parameters(), model.num_parameters()
        with swaprt.Pipeline(model, own_loss, example=text()) as pipe:
            assert (model.get_nb_trainable_parameters(), model.num_parameters()) == counts and is_cut(pipe)


@on_ranks(2, rig="cpu", way=["grad", "a late grad", "retain_grad", "hook"])
def test_the_gradient_of_logits_that_could_have_been_lazy(job, way):
    def loss_fn(model, batch):
        logits = model(batch["input_ids"]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), batch["input_ids"].flatten())
        if way == "hook":
            logits.register_hook(lambda gradient: 3 * gradient)
        elif way == "retain_grad":
            logits.retain_grad()
        elif begun:
            return loss / torch.autograd.grad(loss, logits, retain_graph=True)[0].norm()
        return loss

    begun = way == "grad"
    with Twins(lambda: llama(vocab_size=2048), loss_fn, text(), tolerance=1e-3) as twins:
        twins.train(text())
        begun = True
        twins.train(text(), text())


@on_ranks(2, rig="cpu", call=["model", "step", "both"])
def test_hooks_that_fill_the_scripts_list_and_one_that_comes_later(job, call):
    def run(model, pipe=None):
        seen, later = [], []
        model.blocks[0].up.register_forward_hook(lambda module, args, output: seen.append(output.detach().mean()))
        model.blocks[3].up.register_forward_hook(lambda module, args, output: seen.append(output.detach().std()))
        pipe = pipe and swaprt.Pipeline(
            model, mse, example=batch, microbatches=1, placement={"blocks.1": 0, "blocks.2": 1}
        )
        for step in range(4):
            if step == 2:
                model.blocks[2].down.register_forward_hook(
                    lambda module, args, output: later.append(output.sum().item())
                )
            pipe.step(batch) if pipe and (call == "step" or (call == "both" and step == 1)) else mse(
                model, batch
            ).backward()
        if pipe:
            pipe.close()
        return seen, later

    model, batch = Net(), pairs(6)
    expected = run(copy.deepcopy(model))
    found = run(model, True)
    if call == "model":
        assert_close(found, expected)
    elif call == "both":
        del expected[0][3 - job.rank]
        assert_close(found, expected)
    else:  # in a step, each rank has what its own layers have seen
        assert_close(found, (expected[0][job.rank :: 2], expected[1] * job.rank))


@on_ranks(2, rig="cpu")
def test_a_result_that_would_miss_its_gradient_is_refused(job):
    model, batch = llama(), {key: value.to(job.device) for key, value in text().items()}
    with swaprt.Pipeline(model, example=batch, placement=HALVES_OF_LLAMA):
        (output := model(**batch)).logits.retain_grad()
        with pytest.raises(SwaprtError, match="Compute the loss from that result"):
            output.loss.backward()
        (logits := model(**batch).logits).retain_grad()
        logits.sum().backward()
        assert logits.grad.eq(1).all()


# What the model reaches


@on_ranks(2, rig="cpu")
def test_no_cut_hides_the_memory_that_as_strided_reads(job):
    def glue(net, x):
        part = net.blocks[0](x)[:, :2]
        return net.blocks[2](net.blocks[1](x) + part.as_strided(x.shape, x.stride()))

    with Twins(lambda: Net(glue, count=3), mse, pairs()) as twins:
        refusals = twins.at_every_cut(pairs, may_refuse=True)
    assert refusals and all("as_strided" in refusal for refusal in refusals)


@on_ranks(2, rig="cpu")
def test_the_scripts_generator_is_not_advanced_by_recordings_and_trials(job):
    def loss(model, batch):
        return mse(model, (batch[0] + torch.randn(batch[0].shape, generator=generator).to(batch[0].device), batch[1]))

    generator = torch.Generator().manual_seed(3)
    before = generator.get_state()
    with swaprt.Pipeline(Net(), loss, example=pairs()):
        assert torch.equal(generator.get_state(), before)


@on_ranks(2, rig="cpu")
def test_a_weight_outside_the_model_that_only_a_later_batch_uses_is_refused(job):
    def loss(model, batch):
        return mse(model, batch) * (scale if late else 1)

    model, scale, late = Net(), nn.Parameter(torch.ones((), device=job.device)), []
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
    with swaprt.Pipeline(model, loss, example=pairs(8), optimizer=optimizer) as pipe:
        pipe.step(pairs(8))
        optimizer.step()
        late.append(True)
        pipe.step(pairs(8))
        used = scale.grad is not None
        with pytest.raises(SwaprtError, match="not part of the model") if used else contextlib.nullcontext():
            optimizer.step()
        assert job.any(used)
    assert scale == 1


@on_ranks(2, rig="cpu")
def test_shared_optimizer_state_that_finds_no_room_on_the_device_is_kept(job):
    def no_room(*_):
        raise torch.OutOfMemoryError("no room")

    with Twins(Net, mse, pairs(), adamw, 1e-3, replicas=2) as twins:
        twins.train(pairs())
        with mock.patch("swaprt.weights.train_state._on", no_room):
            twins.pipe.close()
    assert all("exp_avg" in twins.optimizers[0].state[weight] for weight in twins.model.parameters())


# Features


@on_ranks(2, rig="cpu")
def test_checkpointed_blocks_are_compiled(job):
    def noting(graph, _):
        graphs.append(graph.code)
        return graph

    def build():
        (model := llama()).gradient_checkpointing_enable()
        return model.train()

    graphs = []
    torch.compiler.reset()
    with Twins(build, own_loss, text(), placement=HALVES_OF_LLAMA, compile={"backend": noting}) as twins:
        twins.train(text())
    assert any("silu" in code for code in graphs)


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_a_trainer_finds_the_batch_size_that_fits(job):
    def build():
        model = llama()
        model.model.layers[1].mlp.register_forward_pre_hook(short_of_room)
        return model

    def short_of_room(_, args):
        if len(args[0]) > 2 and not isinstance(args[0], torch._subclasses.FakeTensor):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with shared_folder(job) as folder:
        trainer = trained(job, build(), uneven(16), folder, per_device_train_batch_size=4, auto_find_batch_size=True)
        with trainer.pipeline as pipe:
            assert trainer.state.train_batch_size == 2 and trainer.state.global_step == 2 and is_cut(pipe)


@on_ranks(2, rig="cpu")
def test_a_callback_reads_and_changes_all_gradients(job):
    class Watching(hub().TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.clamp_(-0.01, 0.01)
            nn.utils.clip_grad_value_(model.parameters(), 0.005)
            norm = torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()
            state.log_history.append({"own norm": norm.item()})

    train = uneven(14)
    compare(
        job,
        hub().Trainer,
        hub().TrainingArguments,
        ZOO["llama"][0],
        lambda: {"train_dataset": train, "callbacks": [Watching()]},
    )
