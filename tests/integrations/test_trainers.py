"""transformers' and TRL's trainers log, evaluate and save what they do in one process."""

import contextlib
import copy
import io
import json
import os
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from links import FAST, linked
from ranks import on_cpus, on_ranks
from safetensors.torch import load_file
from torch.testing import assert_close
from twins import shared_folder
from zoo import GROUPED, VOCABULARY, ZOO, hub, illustrated, stock, text, translation

import swaprt
from swaprt.swap.slots import Proxy

CLOCKS = "runtime", "per_second", "_time"
COMMON = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 4, "logging_steps": 1}
COMMON |= {"learning_rate": 3e-3, "adam_epsilon": 1e-3, "warmup_steps": 1, "disable_tqdm": True, "bf16": False}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hub().PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def sentence():
    return "".join(f" w{number}" for number in torch.randint(4, VOCABULARY, (int(torch.randint(3, 9, ())),)).tolist())


def rows(batch):
    return [{key: value[row] for key, value in batch.items()} for row in range(len(batch["labels"]))]


def texts(*keys, count=14):
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_list([{key: sentence() for key in keys} for _ in range(count)])


def uneven(count):
    batch = text(count, 9)
    return rows(batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)})


@contextlib.contextmanager
def alone():
    """As if this process had been started by plain python."""
    with mock.patch.dict(os.environ):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch("torch.distributed.is_initialized", lambda: False))
            if (device := swaprt.init()._world.device.torch).type == "cuda":  # it would take all GPUs, from the first
                os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
                stack.enter_context(mock.patch("torch.cuda.set_device"))
                stack.enter_context(mock.patch.multiple(hub().TrainingArguments, n_gpu=1, device=property(own_device)))
            yield


def own_device(args):
    return args._setup_devices and swaprt.init().device


def off_the_double():
    """For loading a model, and for a plain trainer, which cannot be told of that device."""
    return sys.modules["late"].suspended() if "late" in sys.modules else contextlib.nullcontext()


def logs(trainer):
    return [{k: v for k, v in entry.items() if not k.endswith(CLOCKS)} for entry in trainer.state.log_history]


def files(folder):
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    return names, {name: load_file(folder / name) for name in names if name.endswith(".safetensors")}


def compare(job, kind, config, build, make, settings=(), options=(), tolerance=1e-3, after=lambda trainer: None):
    """`make` gives the trainer's further arguments. Returns the pipelined trainer."""
    from swaprt.integrations.transformers import pipelined

    def run(kind, model, folder):
        args = config(str(folder / "run"), **COMMON | {"use_cpu": on_cpus(job)} | dict(settings))
        trainer = kind(model=model, args=args, **make())
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            trainer.train()
        trainer.save_model(str(folder / "final"))
        return trainer, (logs(trainer), after(trainer), model.state_dict()), printed.getvalue().count("'loss'")

    with off_the_double():
        model = build()
    with shared_folder(job) as folder:
        with alone(), torch.random.fork_rng([]), off_the_double():
            _, expected, lines = run(kind, copy.deepcopy(model), folder / f"plain {job.rank}")
        trainer, got, printed = run(pipelined(kind, **{"replicas": 1} | dict(options)), model, folder / "split")
        with trainer.pipeline:
            stages = job.world_size // trainer.pipeline.plan.replicas
            assert set(trainer.pipeline.placement.values()) == set(range(stages))
            assert printed == lines * job.is_main
            assert_close(got, expected, rtol=tolerance, atol=tolerance / 10, check_device=False)
            job.any(False)  # replicas do not wait for rank 0 to save
            mine, theirs = files(folder / "split"), files(folder / f"plain {job.rank}")
            assert mine[0] == theirs[0]
            assert_close(mine[1], theirs[1], rtol=tolerance, atol=tolerance / 10)
            return trainer.pipeline.plan


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]).mean())}


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "per_device_eval_batch_size": 3}
WAYS = {
    "the best at the end": EVALUATING
    | {"load_best_model_at_end": True, "save_total_limit": 1, "eval_on_start": True, "max_steps": 9},
    "bf16": {"bf16": True, "gradient_checkpointing": True},
    "compiled": {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2},
    "smoothing": {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1, "max_grad_norm": 0.0},
    "workers": {"dataloader_num_workers": 1, "max_steps": -1, "num_train_epochs": 2},
}


@on_ranks(3, 2, rig="cpu gpu", way=list(WAYS))
def test_the_trainer(job, way):
    def make():
        stopping = [hub().EarlyStoppingCallback(2, 10.0)] * ("eval_steps" in WAYS[way])
        return {"train_dataset": train, "eval_dataset": held_out, "compute_metrics": accuracy, "callbacks": stopping}

    def after(trainer):
        return trainer.state.global_step, torch.tensor(trainer.predict(held_out).predictions)

    train, held_out, tolerance = uneven(14), uneven(5), 0.1 if way == "bf16" else 1e-3
    plan = compare(job, hub().Trainer, hub().TrainingArguments, ZOO["llama"][0], make, WAYS[way], (), tolerance, after)
    assert plan.microbatches == (1 if way == "smoothing" else 3)


@pytest.mark.slow
@on_ranks(2, slow=[4], rig="cpu", kind=["Trainer", "Seq2SeqTrainer", "SFTTrainer"])
def test_the_number_of_replicas_is_picked(job, kind):
    """TRL's trainers keep metrics in lists of their own, which replicas could not share."""
    import trl

    settings = EVALUATING | {"gradient_accumulation_steps": 4, "eval_steps": 2, "save_steps": 2}
    trainer, config, name, more = hub().Trainer, hub().TrainingArguments, "llama", {}
    train = uneven(14)
    if kind == "Seq2SeqTrainer":
        trainer, config, name, train = (
            hub().Seq2SeqTrainer,
            hub().Seq2SeqTrainingArguments,
            "t5",
            rows(translation()) * 3,
        )
        settings |= {"predict_with_generate": True, "generation_max_length": 5}
        more = {"compute_metrics": lambda p: {"sum": int(p.predictions.sum())}}
    elif kind == "SFTTrainer":
        trainer, config, train, more = trl.SFTTrainer, trl.SFTConfig, texts("text"), {"processing_class": tokenizer()}
    data = {"train_dataset": train, "eval_dataset": train.take(3) if kind == "SFTTrainer" else train[:3], **more}
    with linked(job, FAST):
        plan = compare(job, trainer, config, ZOO[name][0], lambda: data, settings, {"replicas": "auto"})
    assert plan.replicas == (1 if kind == "SFTTrainer" else job.world_size)


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_a_streamed_dataset(job):
    import datasets

    stream = datasets.Dataset.from_list([{k: v.tolist() for k, v in row.items()} for row in uneven(11)])
    stream = stream.to_iterable_dataset().shuffle(seed=1)
    data = {"train_dataset": stream, "eval_dataset": stream.take(5), "compute_metrics": accuracy}
    settings = EVALUATING | {"eval_steps": 2, "save_steps": 9}
    compare(job, hub().Trainer, hub().TrainingArguments, ZOO["llama"][0], lambda: data, settings)


@on_ranks(slow=[2], rig="cpu", trains=[True, False])
def test_a_full_evaluation_in_16_bits(job, trains):
    from swaprt.integrations.transformers import pipelined

    def run(kind, model):
        args = hub().TrainingArguments(
            str(folder), **COMMON, use_cpu=on_cpus(job), bf16_full_eval=True, save_strategy="no"
        )
        trainer = kind(model=model, args=args, train_dataset=data, eval_dataset=data)
        if trains:
            trainer.train()
        return trainer, trainer.evaluate()["eval_loss"]

    data, model = uneven(14), ZOO["llama"][0]()
    with shared_folder(job) as folder:
        with alone():
            _, expected = run(hub().Trainer, copy.deepcopy(model))
        trainer, loss = run(pipelined(hub().Trainer, replicas=1), model)
        with trainer.pipeline:
            assert loss == pytest.approx(expected, rel=0.01) and trainer.args.bf16_full_eval
            assert model.dtype == (torch.float32 if trains else torch.bfloat16)


@pytest.mark.slow
@on_ranks(2, rig="cpu")
def test_versions_in_which_only_the_writer_goes_on_to_save(job):
    def save_model(trainer, output_dir=None, _internal_call=False):
        if trainer.args.should_save:
            trainer._save(output_dir)

    train = uneven(14)
    with mock.patch.object(hub().Trainer, "save_model", save_model):
        make = lambda: {"train_dataset": train}  # noqa: E731
        compare(job, hub().Trainer, hub().TrainingArguments, ZOO["llama"][0], make, {"save_steps": 2})


@pytest.mark.slow
@on_ranks(2, way=["evaluating first", "a step of its own"])
def test_master_weights_are_resumed(job, way):
    from swaprt.integrations.transformers import pipelined

    class Stepping(hub().Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    def run(name, resume=None):
        args = hub().TrainingArguments(
            str(folder / name), **COMMON | {"max_steps": 3}, use_cpu=on_cpus(job), save_steps=2
        )
        kind = Stepping if way == "a step of its own" else hub().Trainer
        kind = pipelined(kind, master_weights=True, replicas=1, placement={"": 0, "model.layers.1": 1})
        trainer = kind(model=ZOO["llama"][0]().bfloat16(), args=args, train_dataset=train, eval_dataset=train[:2])
        if resume:
            trainer.evaluate()
        trainer.train(resume and str(folder / resume / "checkpoint-2"))
        with trainer.pipeline:
            return [entry["master"] for entry in trainer.optimizer.state_dict()["state"].values()]

    train = uneven(14)
    with shared_folder(job) as folder:
        assert_close(run("first"), run("second", "first"), rtol=0, atol=0)


@on_ranks(slow=[2])
def test_images_that_are_not_one_a_row(job):
    def collate(examples):
        batch = {key: torch.stack([own[key] for own in examples]) for key in ("input_ids", "labels")}
        pictures = [own["pixel_values"] for own in examples if "pixel_values" in own]
        return batch | ({"pixel_values": torch.stack(pictures)} if pictures else {})

    train = [
        {key: value[:6] if value.dim() == 1 else value for key, value in rows(illustrated(n % 3 > 0))[0].items()}
        for n in range(14)
    ]
    make = lambda: {"train_dataset": train, "data_collator": collate}  # noqa: E731
    compare(job, hub().Trainer, hub().TrainingArguments, ZOO["llava"][0], make)


@on_ranks(slow=[2])
def test_seq2seq_with_generation(job):
    def make():
        return {
            "train_dataset": train,
            "eval_dataset": train[:3],
            "compute_metrics": lambda p: {"sum": int(p.predictions.sum())},
        }

    train = rows(translation()) * 3
    settings = EVALUATING | {
        "eval_steps": 2,
        "predict_with_generate": True,
        "generation_max_length": 5,
        "eval_on_start": True,
    }
    compare(job, hub().Seq2SeqTrainer, hub().Seq2SeqTrainingArguments, ZOO["t5"][0], make, settings | {"save_steps": 9})


@on_ranks(2, own=["compute_loss", "training_step"])
def test_a_subclass_of_the_users(job, own):
    class Weighted(hub().Trainer):
        seen = 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, logits = inputs.pop("labels"), model(**inputs).logits
            self.seen += len(labels)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) + logits.std()
            self.log({"own": loss.item(), "seen": self.seen})
            return loss

    class Watching(Weighted):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            self.log({"squared": float(loss) ** 2})
            return loss

    def seen(trainer):
        return trainer.seen

    train, kind = uneven(12), Weighted if own == "compute_loss" else Watching
    compare(job, kind, hub().TrainingArguments, ZOO["llama"][0], lambda: {"train_dataset": train}, after=seen)


@on_ranks(slow=[2])
def test_a_training_step_of_the_users_starts_on_the_coming_batches(job):
    class Own(hub().Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    def after(trainer):
        if hasattr(trainer, "pipeline"):
            assert trainer.pipeline._assembly.own_calls.open_step.foresight.hits >= 4

    train, settings = uneven(24), {"per_device_train_batch_size": 1, "max_steps": 5}
    compare(job, Own, hub().TrainingArguments, ZOO["llama"][0], lambda: {"train_dataset": train}, settings, after=after)


def lora():
    import peft

    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def seeded(make):
    """TRL draws the adapters before it sets its seed."""

    def made():
        torch.manual_seed(5)
        return make()

    return made


@on_ranks(2, way=["lora", "packing", "completions"])
def test_sft(job, way):
    import trl

    train = texts("prompt", "completion") if way == "completions" else texts("text", count=40)
    settings = (
        {"packing": way == "packing", "max_length": 16, "packing_strategy": "wrapped"}
        | EVALUATING
        | {"eval_steps": 2, "save_steps": 2}
    )
    more = {"peft_config": lora()} if way == "lora" else {}
    settings |= {"load_best_model_at_end": way == "lora"}
    make = seeded(
        lambda: {"train_dataset": train, "eval_dataset": train.take(4), "processing_class": tokenizer(), **more}
    )
    compare(job, trl.SFTTrainer, trl.SFTConfig, ZOO["llama"][0], make, settings)


@pytest.mark.slow
@on_ranks(2, reference=["a model", "the base", "precomputed"])
def test_dpo(job, reference):
    import trl

    train, teacher = texts("prompt", "chosen", "rejected"), ZOO["llama"][0]()

    def make():
        more = {"ref_model": copy.deepcopy(teacher)} if reference == "a model" else {"peft_config": lora()}
        return {"train_dataset": train, "processing_class": tokenizer(), **more}

    settings = {"precompute_ref_log_probs": reference == "precomputed"}
    compare(job, trl.DPOTrainer, trl.DPOConfig, ZOO["llama"][0], seeded(make), settings)


@on_ranks(slow=[2])
def test_grpo(job):
    import trl

    def reward(completions, **_):
        return [float(sum(map(ord, completion)) % 7) for completion in completions]

    train, settings = texts("prompt"), {"num_generations": 3, "max_completion_length": 5, "max_steps": 3, "beta": 0.1}
    make = seeded(
        lambda: {"train_dataset": train, "processing_class": tokenizer(), "reward_funcs": reward, "peft_config": lora()}
    )
    compare(job, trl.GRPOTrainer, trl.GRPOConfig, ZOO["llama"][0], make, settings)


@on_ranks(slow=[3, 2], start=["cpu", "meta"])
def test_resuming_under_another_split_and_in_one_process(job, start):
    from swaprt.integrations.transformers import pipelined

    def run(kind, model, name, resume=None):
        args = hub().TrainingArguments(str(folder / name), **COMMON, use_cpu=on_cpus(job), save_steps=2)
        trainer = kind(model=model, args=args, train_dataset=train)
        trainer.train(resume and str(folder / resume / "checkpoint-2"))
        if hasattr(trainer, "pipeline"):
            trainer.pipeline.close()
        return [entry["loss"] for entry in logs(trainer)[2:4]]

    def build(dropout):
        with torch.device(start if dropout else "cpu"):
            return hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED, attention_dropout=dropout))

    train = uneven(14)
    with shared_folder(job) as folder:
        expected = run(pipelined(hub().Trainer), build(0.3), "first")
        elsewhere = pipelined(hub().Trainer, placement={"": job.world_size - 1, "model.layers.1": 0})
        assert run(elsewhere, build(0.3), "second", "first") == pytest.approx(expected, rel=1e-5)
        expected = run(pipelined(hub().Trainer), build(0.0), "still")
        assert json.loads((folder / "still/checkpoint-2/trainer_state.json").read_text())["global_step"] == 2
        with alone():
            assert run(hub().Trainer, build(0.0), f"plain {job.rank}", "still") == pytest.approx(expected, rel=1e-4)


@on_ranks(2)
def test_what_conflicts_is_refused(job):
    from swaprt.integrations.transformers import pipelined

    build, loss_fn, batches = stock("LlamaForCausalLM", **GROUPED)
    with shared_folder(job) as folder:
        for name in ("fsdp", "deepspeed"):
            setattr(args := hub().TrainingArguments(str(folder), use_cpu=on_cpus(job)), name, True)
            with pytest.raises(swaprt.SwaprtError, match=f"{name}= also splits"):
                pipelined(hub().Trainer)(model=build(), args=args)
        trainers = [
            kind(
                model=build(), args=hub().TrainingArguments(str(folder), use_cpu=on_cpus(job)), train_dataset=uneven(2)
            )
            for kind in (pipelined(hub().Trainer), hub().Trainer)
        ]
        with pytest.raises(swaprt.SwaprtError, match="plain trainer was built after"):
            trainers[0].train()
        with swaprt.Pipeline(model := build(), loss_fn, example=batches()):
            with pytest.raises(swaprt.SwaprtError, match=r"plain Trainer .* pipelined\(Trainer\)"):
                hub().Trainer(model=model, args=hub().TrainingArguments(str(folder), use_cpu=on_cpus(job)))
    for arguments, options in (((object,), {}), ((hub().Trainer,), {"loss_fn": loss_fn})):
        with pytest.raises(swaprt.SwaprtError, match=r"Trainer class|no option"):
            pipelined(*arguments, **options)


def recorded_on_fakes(trainer):
    pipe = getattr(trainer, "pipeline", None)
    return pipe is None or not any(own.record.real_bytes for own in pipe._driver.blueprint.recordings)


@on_ranks(slow=[2], rig="cpu late gpu")
def test_the_main_job(job):
    """A pretrained model learns Python's manual, in bfloat16, with checkpointing and TRL's Triton head."""
    from pydoc_data.topics import topics

    import datasets
    import trl
    from triton_kernels import trl_as_on_a_gpu

    name, on_a_gpu = "HuggingFaceTB/SmolLM2-135M-Instruct", job.device.type == "cuda"
    if os.environ.get("HF_HUB_OFFLINE"):  # the same text and code, on random weights

        def build():
            return hub().LlamaForCausalLM(
                hub().LlamaConfig(**GROUPED | {"vocab_size": 256, "max_position_embeddings": 512})
            )

        data = {"input_ids": [list(text.encode()[:512]) for text in topics.values()]}
        words = tokenizer()
    else:

        def build():
            return hub().AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

        data, words = {"text": list(topics.values())}, hub().AutoTokenizer.from_pretrained(name)
    make = seeded(lambda: {"train_dataset": datasets.Dataset.from_dict(data), "processing_class": words})
    settings = {"bf16": True, "gradient_checkpointing": True, "learning_rate": 1e-4, "warmup_steps": 0}
    settings |= {"per_device_train_batch_size": 1, "save_strategy": "no"}
    settings |= (
        {"max_length": 512} if on_a_gpu else {"max_length": 12, "max_steps": 2, "gradient_accumulation_steps": 2}
    )
    with trl_as_on_a_gpu():
        compare(job, trl.SFTTrainer, trl.SFTConfig, build, make, settings, (), 0.02, recorded_on_fakes)


@pytest.mark.slow
@on_ranks(2, rig="cpu late gpu", way=["bf16", "lora"])
def test_sft_with_trls_triton_head(job, way):
    import trl
    from triton_kernels import trl_as_on_a_gpu

    train, more = texts("prompt", "completion"), {"peft_config": lora()} if way == "lora" else {}
    make = seeded(lambda: {"train_dataset": train, "processing_class": tokenizer(), **more})
    settings = {"bf16": way == "bf16", "gradient_checkpointing": True, "max_steps": 2}
    with trl_as_on_a_gpu() as launches, np.errstate(over="raise"):  # as a launch on a recording's garbage would
        tolerance = 0.1 if way == "bf16" else 1e-3
        compare(job, trl.SFTTrainer, trl.SFTConfig, ZOO["llama"][0], make, settings, (), tolerance, recorded_on_fakes)
        assert launches is None or launches.called


SCALED = {"sharded": {"replicas": 2}, "streamed": {"memory_budget": 240_000}, "masters": {"master_weights": True}}


@on_ranks(2, rig="cpu gpu", way=list(SCALED))
def test_a_trainer_with_a_scaler(job, way):
    """Under fp16=True, accelerate puts back the `optimizer.step` that it saw first. The first steps overflow."""

    class Scaling(hub().Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.state._mixed_precision, self.accelerator.native_amp = "fp16", True
            self.accelerator.scaler = torch.amp.GradScaler(job.device.type, init_scale=2.0**24, backoff_factor=2**-6)

    def after(trainer):
        states = [entry for entry in trainer.optimizer.optimizer.state.values() if entry]
        if (pipe := getattr(trainer, "pipeline", None)) is not None:
            assert way != "sharded" or len(states) < len(list(pipe.named_parameters()))
            assert way != "streamed" or job.any(any(type(entry["exp_avg"]) is Proxy for entry in states))
            assert way != "streamed" or any(rank.swapping and rank.swapping.paged for rank in pipe.plan.ranks)
            assert way != "masters" or all(entry["master"].dtype is torch.float32 for entry in states)
        return trainer.accelerator.scaler.get_scale()

    train, settings = uneven(14), {"max_steps": 5, "logging_steps": 5}
    if way != "masters":
        compare(
            job,
            Scaling,
            hub().TrainingArguments,
            ZOO["llama"][0],
            lambda: {"train_dataset": train},
            settings,
            SCALED[way],
            0.05,
            after,
        )
        return
    from swaprt.integrations.transformers import pipelined

    with shared_folder(job) as folder:  # in one process, a scaler refuses weights in 16 bits
        args = hub().TrainingArguments(str(folder), **COMMON | settings, use_cpu=on_cpus(job))
        trainer = pipelined(Scaling, replicas=1, **SCALED[way])(
            model=ZOO["llama"][0]().half(), args=args, train_dataset=train
        )
        trainer.train()
        with trainer.pipeline:
            assert 1 < after(trainer) < 2**24 and trainer.optimizer.optimizer.state


@on_ranks(2, rig="cpu")
def test_trl_is_kept_from_spreading_a_model_over_all_gpus(job):
    import trl

    from swaprt.integrations.transformers import pipelined

    asked, load = [], hub().PreTrainedModel.from_pretrained.__func__
    noting = classmethod(lambda *args, **options: asked.append(options["device_map"]) or load(*args, **options))
    on_a_gpu = mock.patch("trl.trainer.utils.PartialState", lambda: mock.MagicMock(device=torch.device("cuda")))
    with shared_folder(job) as folder, on_a_gpu, mock.patch.object(hub().PreTrainedModel, "from_pretrained", noting):
        with alone():
            ZOO["llama"][0]().save_pretrained(name := str(folder / str(job.rank)))
        args = trl.DPOConfig(str(folder), **COMMON, use_cpu=on_cpus(job), activation_offloading=True)
        data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
        offloading = mock.patch("trl.trainer.dpo_trainer.get_act_offloading_ctx_manager")  # it needs a GPU
        with warnings.catch_warnings(record=True) as said, offloading:
            warnings.simplefilter("always")
            pipelined(trl.DPOTrainer)(model=name, args=args, **data)
    assert len(asked) == 2 and all(own in (None, {"": job.device.index}) for own in asked)  # with the reference
    assert any("activation_offloading=True has no effect" in str(own.message) for own in said) == job.is_main


@on_ranks(slow=[2], rig="cpu")
def test_a_trainer_plans_for_its_longest_batch_and_saves_through_files(job):
    import trl

    from swaprt.weights import spilling

    train = texts("text", count=40).add_item({"text": " w5" * 50})
    make, settings = (
        seeded(lambda: {"train_dataset": train, "processing_class": tokenizer()}),
        {"max_steps": 2, "save_steps": 2},
    )
    with (
        mock.patch.object(spilling, "SMALLEST", 64),
        mock.patch.object(torch, "from_file", wraps=torch.from_file) as mapped,
    ):
        assert "(2, 51)" in compare(job, trl.SFTTrainer, trl.SFTConfig, ZOO["llama"][0], make, settings).shapes
    assert mapped.called == job.is_main


@on_ranks(3, 2, rig="cpu late gpu", kind=["SFTTrainer", "Trainer", "DPOTrainer", "a step of its own", "Triton"])
def test_one_batch_an_update_overlaps_the_ranks(job, kind):
    """DPO's rows meet in pairs before its reference pass begins."""
    import trl
    from test_parts import always_in_parts
    from triton_kernels import trl_as_on_a_gpu

    class Stepping(hub().Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    def after(trainer):
        if (pipe := getattr(trainer, "pipeline", None)) is not None:
            overlap = pipe._assembly.parts
            assert overlap.used == (kind != "DPOTrainer") and not overlap._setbacks
            assert kind not in ("SFTTrainer", "Trainer") or any(own.ragged for own in overlap._checked.values())

    trainer, config, data = Stepping if "own" in kind else hub().Trainer, hub().TrainingArguments, {}
    if kind == "DPOTrainer":
        trainer, config, data = trl.DPOTrainer, trl.DPOConfig, {"train_dataset": texts("prompt", "chosen", "rejected")}
        data["peft_config"] = lora()
    elif kind in ("SFTTrainer", "Triton"):
        trainer, config, data = (
            trl.SFTTrainer,
            trl.SFTConfig,
            {"train_dataset": texts("prompt", "completion", count=24)},
        )
    data = data | {"processing_class": tokenizer()} if data else {"train_dataset": right_padded(24)}
    settings = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 6, "gradient_checkpointing": True}
    with always_in_parts(), trl_as_on_a_gpu() if kind == "Triton" else contextlib.nullcontext():
        compare(job, trainer, config, ZOO["llama"][0], seeded(lambda: data), settings | {"max_steps": 2}, after=after)


def right_padded(count, length=16):
    mask = torch.arange(length) < torch.randint(3, length - 4, (count, 1))
    ids = torch.randint(4, VOCABULARY, (count, length))
    return rows({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})


@on_ranks(2, counted=["nowhere", "in the loss", "in a log"])
def test_padding_is_dropped_only_where_that_changes_nothing(job, counted):
    from swaprt.batching.padding.masks import UNTRIMMED

    class Counting(hub().Trainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.means = []

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            if counted == "in a log":
                self.means.append(output.logits.detach().square().mean())
            return output.loss + output.logits.square().mean() if counted == "in the loss" else output.loss

    def after(trainer):
        if (pipe := getattr(trainer, "pipeline", None)) is not None:
            assert (pipe._driver.planner.divider.trim == UNTRIMMED) == (counted != "nowhere")
        return trainer.means

    train = right_padded(14)
    compare(job, Counting, hub().TrainingArguments, ZOO["llama"][0], lambda: {"train_dataset": train}, after=after)


@on_ranks(slow=[2], rig="cpu")
def test_a_reference_that_follows_the_model(job):
    import trl

    train, teacher = texts("prompt", "chosen", "rejected"), ZOO["llama"][0]()
    make = seeded(
        lambda: {"train_dataset": train, "processing_class": tokenizer(), "ref_model": copy.deepcopy(teacher)}
    )
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 1}
    compare(
        job, trl.DPOTrainer, trl.DPOConfig, ZOO["llama"][0], make, settings, after=lambda t: t.ref_model.state_dict()
    )


@on_ranks(slow=[2], rig="cpu")
def test_a_trainer_that_never_calls_compute_loss(job):
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    def reward(completions, **_):
        return [float(sum(map(ord, completion)) % 7) for completion in completions]

    train, teacher = texts("prompt"), ZOO["llama"][0]()
    make = seeded(
        lambda: {
            "train_dataset": train,
            "processing_class": tokenizer(),
            "reward_funcs": reward,
            "ref_model": copy.deepcopy(teacher),
        }
    )
    settings = {"max_new_tokens": 4, "max_length": 32, "max_steps": 2}
    compare(job, OnlineDPOTrainer, OnlineDPOConfig, ZOO["llama"][0], make, settings)


@on_ranks(2, rig="cpu")
def test_arguments_that_look_at_the_parallel_mode_keep_the_last_batch(job):
    """sentence-transformers' do."""
    import dataclasses

    from transformers.training_args import ParallelMode

    from swaprt.integrations.transformers import pipelined

    @dataclasses.dataclass
    class Arguments(hub().TrainingArguments):
        def __post_init__(self):
            super().__post_init__()
            self.dataloader_drop_last |= self.parallel_mode == ParallelMode.DISTRIBUTED

    pipelined(hub().Trainer)
    assert not Arguments("unused", use_cpu=on_cpus(job)).dataloader_drop_last
