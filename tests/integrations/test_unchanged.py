"""`swaprt run` gives a script for one process that process's output, weights and files, also across a resume."""

import json
import re
import shlex
import signal
import subprocess
import sys

import pytest
import torch
from jobs import TESTS, Running, environment, swaprt, wait_until
from ranks import GPU, ON_GPUS, SWAPRT
from safetensors.torch import load_file
from test_trainers import sentence, tokenizer
from torch.testing import assert_close
from zoo import GROUPED, hub

SCRIPTS = TESTS / "scripts" / "unchanged"
TRAINING = shlex.split(
    f"--use_cpu {not ON_GPUS} --bf16 false --max_steps 4 --save_steps 2 --logging_steps 1 --learning_rate 3e-3 "
    "--adam_epsilon 1e-3 --per_device_train_batch_size 4 --disable_tqdm true"
)
CLOCKS = re.compile(r"'[\w/]*(runtime|per_second|_time)': [^,}]*")
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
CUT = "--replicas", "1"  # or a model so small would often be copied
SMALL_BUDGET = "--memory-budget", "3MiB"  # so that the other models count as large
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    torch.manual_seed(0)
    for name, width, inner in (("model", 64, 128), ("wide", 128, 2048)):
        config = hub().LlamaConfig(
            **GROUPED | {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 3}
        )
        hub().LlamaForCausalLM(config).save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    for name, keys in {
        "text": ["prompt", "completion"],
        "pairs": ["prompt", "chosen", "rejected"],
        "prompts": ["prompt"],
    }.items():
        (folder / name).mkdir()
        rows = [json.dumps({key: sentence() for key in keys}) for _ in range(30)]
        (folder / name / "train.jsonl").write_text("\n".join(rows))
    (folder / "rewards.py").write_text(
        "def odd(completions, **_):\n    return [float(sum(map(ord, c)) % 7) for c in completions]\n"
    )
    return folder


def ended(done):
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def printed(done, output):
    """Its lines without their numbers, and those. A log's entries may come in another order."""
    text = CLOCKS.sub("", done.stdout.replace(str(output), "OUTPUT"))
    text = re.sub(r"(?<=\{).*(?=\})", lambda log: ", ".join(sorted(log[0].split(", "))), text)
    return [(NUMBER.sub("#", line), [float(n) for n in NUMBER.findall(line)]) for line in text.splitlines()]


def assert_same_lines(found, expected, tolerance):
    assert [line for line, _ in found] == [line for line, _ in expected], (found, expected)
    assert [numbers for _, numbers in found] == [
        pytest.approx(numbers, rel=tolerance, abs=1e-5) for _, numbers in expected
    ]


def contents(folder):
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    weights = {name: load_file(folder / name) for name in names if name.endswith(".safetensors")}
    lines = {name: len((folder / name).read_text().splitlines()) for name in names if name.endswith((".txt", ".csv"))}
    return names, lines, weights


def moved_by(weight, start):
    """An embedding may have been given more rows."""
    return weight.double() if start is None else weight[: len(start)].double() - start


def assert_same_training(found, expected, first, tolerance):
    """Of each file's weights, by how far they have moved from the `first` ones."""
    for name in found:
        start = first if expected[name].keys() <= first.keys() else {}
        own, plain = (
            [moved_by(file[key], start.get(key)) for key in sorted(file)] for file in (found[name], expected[name])
        )
        if not start:  # only what starts at zero shows how far it has moved
            moved = [index for index, key in enumerate(sorted(found[name])) if "lora_B" in key or "lora.up" in key]
            own, plain = ([side[index] for index in moved] or side for side in (own, plain))
        own, plain = (torch.cat([part.flatten() for part in side]) for side in (own, plain))
        assert (error := (own - plain).norm() / plain.norm()) < tolerance, f"{name} has moved {error:.1%} otherwise"


def compare(folder, sources, command, flags=(), resumed=True, tolerance=0.01, first=None, logs=3e-3, env=()):
    """`command(output, checkpoint)` has what follows `python`. `first` is the folder of the model that it trains.

    Returns what swaprt said.
    """

    def start(*arguments, **more):
        variables = environment(folder) | dict(env) | more
        options = {"env": variables, "capture_output": True, "text": True, "timeout": 500, "cwd": sources}
        return ended(subprocess.run(list(map(str, arguments)), **options))

    def run(name, resume=()):
        return start(
            *SWAPRT, "run", "--nproc", 2, *flags, *command(folder / name, [str(folder / own) for own in resume])
        )

    card = (environment(folder) | dict(env)).get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    plain, split = start(sys.executable, *command(folder / "plain", []), CUDA_VISIBLE_DEVICES=card), run("split")
    assert "swaprt: splitting" in split.stderr and "no model was split" not in split.stderr
    assert "--replicas" not in flags or not re.search(r"Plan: .* replicas", split.stderr)
    assert_same_lines(printed(split, folder / "split"), printed(plain, folder / "plain"), logs)
    (*found, weights), (*expected, plain_weights) = contents(folder / "split"), contents(folder / "plain")
    assert found == expected and weights
    before = load_file(first / "model.safetensors") if first else {}
    if logs < 0.01:
        assert_close(weights, plain_weights, rtol=1e-3, atol=1e-4)
    assert_same_training(weights, plain_weights, before, tolerance)
    if resumed:
        run("resumed", ["split/checkpoint-2"])
        later = contents(folder / "resumed")[2]
        assert_same_training(later, plain_weights, before, tolerance)
        assert any("/" not in name for name in later)
    return split.stderr


def resuming(checkpoint):
    return [word for own in checkpoint for word in ("--resume_from_checkpoint", own)]


@slow
def test_a_loop_with_accelerate(tmp_path, sources):
    def command(output, checkpoint):
        return [SCRIPTS / "clm_no_trainer.py", sources / "model", sources / "text", output, *checkpoint]

    said = compare(tmp_path, sources, command, SMALL_BUDGET, first=sources / "model")
    assert said.count("splitting LlamaForCausalLM") == 2 and said.count("updates:   0%") == 1


@slow
def test_a_loop_with_accelerate_resumes_with_its_master_weights(tmp_path, sources):
    hub().AutoModelForCausalLM.from_pretrained(sources / "model").bfloat16().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    command = ["run", "--nproc", 2, "--master-weights", SCRIPTS / "clm_no_trainer.py", tmp_path / "model"]
    ended(swaprt(tmp_path, *command, sources / "text", tmp_path / "whole"))
    ended(swaprt(tmp_path, *command, sources / "text", tmp_path / "resumed", tmp_path / "whole" / "checkpoint-2"))
    whole, resumed = (torch.load(tmp_path / name / "checkpoint-4" / "optimizer.bin") for name in ("whole", "resumed"))
    assert all(state["master"].dtype is torch.float32 for state in resumed["state"].values())
    assert_close(resumed["state"], whole["state"], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("lora", [pytest.param("false", marks=slow), "true"])
def test_a_script_with_a_trainer(tmp_path, sources, lora):
    def command(output, checkpoint):
        given = ["--model", sources / "model", "--data", sources / "text", "--lora", lora, "--output_dir", output]
        return [SCRIPTS / "clm.py", *given, *TRAINING, "--gradient_accumulation_steps", "2", *resuming(checkpoint)]

    compare(tmp_path, sources, command, CUT, resumed=lora == "false", first=sources / "model")


WAYS = {
    "full": [],
    "lora": ["--use_peft", "--lora_dropout", "0", "--lora_r", "4", "--lora_target_modules", "q_proj", "v_proj"],
}
WAYS["4 bits"] = [*WAYS["lora"], "--load_in_4bit"]
ROUNDED = {"tolerance": 0.08, "logs": 0.02}  # for what computes in bfloat16
KINDS = {
    "sft": ["--dataset_name", "text"],
    "dpo": ["--dataset_name", "pairs"],
    "grpo": ["--dataset_name", "prompts", "--reward_funcs", "rewards.odd", "--num_generations", "2", "--beta", "0.1"],
}
KINDS["grpo"] += ["--max_completion_length", "4"]


@slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_trls_own_scripts(tmp_path, sources, kind, way):
    def command(output, checkpoint):
        given = [
            "--model_name_or_path",
            sources / ("wide" if beside else "model"),
            "--dtype",
            "float32",
            "--output_dir",
            output,
            *TRAINING,
        ]
        synced = ["--sync_ref_model", "--ref_model_sync_steps", "3"] * beside
        return ["-m", f"trl.scripts.{kind}", *given, *KINDS[kind], *WAYS[way], *synced, *resuming(checkpoint)]

    beside = kind == "dpo" and way == "full"  # its reference is large enough to be split
    flags, limits = [*CUT, *["--memory-budget", "80MiB"] * beside], ROUNDED if "bits" in way else {}
    said = compare(tmp_path, sources, command, flags, first=sources / ("wide" if beside else "model"), **limits)
    assert len(re.findall(r"swaprt: splitting \w+ \(", said)) == 1 + beside


@slow
@pytest.mark.parametrize("way", WAYS)
def test_the_comparison_fails_for_a_learning_rate_that_is_a_fifth_off(tmp_path, sources, way):
    found = []
    for rate in ("3e-3", "2.4e-3"):
        given = ["--model_name_or_path", "model", "--dtype", "float32", "--output_dir", tmp_path / rate, *TRAINING]
        command = [sys.executable, "-m", "trl.scripts.sft", *given, *KINDS["sft"], *WAYS[way], "--learning_rate", rate]
        env = environment(tmp_path) | ({"CUDA_VISIBLE_DEVICES": "0"} if ON_GPUS else {})
        ended(subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, cwd=sources))
        found.append(contents(tmp_path / rate)[2])
    with pytest.raises(AssertionError, match="has moved"):
        assert_same_training(*found, load_file(sources / "model/model.safetensors"), ROUNDED["tolerance"])


@slow
@pytest.mark.gpu
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("bits", [16, 4])
def test_the_readmes_first_command_gives_one_gpus_losses_on_two(tmp_path, sources, bits):
    """A pretrained model learns Python's manual, in bfloat16 and with checkpointing, which are TRL's defaults."""
    from pydoc_data.topics import topics

    (data := tmp_path / "manual").mkdir()
    (data / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in topics.values()))

    def command(output, checkpoint):
        given = ["--model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dataset_name", data, "--use_peft"]
        given += ["--dtype", "bfloat16", "--lora_dropout", 0, "--max_length", 64, *["--load_in_4bit"] * (bits == 4)]
        settings = [*TRAINING, "--use_cpu", False, "--bf16", True, "--learning_rate", 1e-3]
        settings += ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 3]
        return ["-m", "trl.scripts.sft", *given, "--output_dir", output, *settings, *resuming(checkpoint)]

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cards = {"CUDA_VISIBLE_DEVICES": GPU.get("CUDA_VISIBLE_DEVICES", "0,1")}
    compare(tmp_path, sources, command, CUT, env=cards, **ROUNDED)


@slow
def test_lora_on_a_diffusion_model(tmp_path, sources):
    import diffusers

    torch.manual_seed(0)
    small = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    coders = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    words = hub().CLIPTextConfig(
        vocab_size=9000, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(
            **small, **blocks, sample_size=4, cross_attention_dim=16, attention_head_dim=2
        ),
        vae=diffusers.AutoencoderKL(**small, **coders),
        text_encoder=hub().CLIPTextModel(words),
        scheduler=diffusers.DDPMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(["tokenizer", "safety_checker", "feature_extractor"]),
        requires_safety_checker=False,
    ).save_pretrained(tmp_path / "source")

    def command(output, checkpoint):
        return [SCRIPTS / "diffusion_lora.py", tmp_path / "source", output, *checkpoint]

    said = compare(tmp_path, sources, command, SMALL_BUDGET)
    assert "splitting CLIPTextModel" in said and "splitting UNet2DConditionModel" in said
    assert "take turns" not in said


@slow
@pytest.mark.parametrize("kind", ["plain", "fabric"])
def test_a_gpt_from_scratch_in_a_loop_of_its_own(tmp_path, sources, kind):
    compare(tmp_path, sources, lambda output, checkpoint: [SCRIPTS / "small_gpt.py", kind, output, *checkpoint])


@slow
def test_a_diffusion_model_with_a_moving_average(tmp_path, sources):
    compare(tmp_path, sources, lambda output, checkpoint: [SCRIPTS / "diffusion_average.py", output, *checkpoint])


@slow
@pytest.mark.parametrize("loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"])
def test_sentence_transformers(tmp_path, sources, loss):
    def command(output, checkpoint):
        return [SCRIPTS / "embeddings.py", sources / "text", output, loss, *checkpoint]

    compare(tmp_path, sources, command)


@slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning(tmp_path, sources, package):
    compare(tmp_path, sources, lambda output, checkpoint: [SCRIPTS / "lightning_fit.py", package, output, *checkpoint])


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("kind", ["transformers", "lightning"])
def test_a_trainer_shows_its_progress_and_saves_when_it_is_stopped(tmp_path, sources, kind, number):
    def status():
        found = json.loads(swaprt(tmp_path, "status", "--json").stdout)
        return found if found["seconds_left"] and all(rank["peak_bytes"] for rank in found["ranks"]) else None

    output = tmp_path / "output"
    command = [SCRIPTS / "lightning_fit.py", "lightning.pytorch", output]
    if kind == "transformers":
        command = [
            "-m",
            "trl.scripts.sft",
            "--model_name_or_path",
            sources / "model",
            "--dataset_name",
            sources / "text",
        ]
        command += ["--output_dir", output, *TRAINING, "--max_steps", 10**6, "--save_steps", 10**6]
    with Running(
        tmp_path, "--nproc", 2, "--grace", 0.1, *command, env={"ENDLESS": "", "PYTHONUNBUFFERED": "1"}, verb="run"
    ) as job:
        job.wait_for("'loss'", 3)
        found = wait_until(status)
        assert 0 < found["steps_left"] < 2 * 10**6 and (found["tokens_per_second"] > 0) == (kind == "transformers")
        assert all(0 < rank["planned_peak_bytes"] < rank["budget_bytes"] for rank in found["ranks"])
        assert "steps left" in swaprt(tmp_path, "status").stdout
        job.launcher.send_signal(number)
        assert job.end(60) == (1 if (kind, number) == ("lightning", signal.SIGINT) else 128 + number)  # as in python
        saved = re.search(r"with a checkpoint in (.*)\.\n", job.output())[1]
    if kind == "lightning":
        assert torch.load(saved, weights_only=True)["optimizer_states"][0]["state"]
    else:
        assert len(load_file(f"{saved}/model.safetensors")) == len(load_file(sources / "model" / "model.safetensors"))
        assert torch.load(f"{saved}/optimizer.pt", weights_only=True)["state"]


@slow
def test_a_plan_for_trls_command_needs_only_the_configuration(tmp_path, sources):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    hub().LlamaConfig(**sizes, vocab_size=128256, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "8b")
    tokenizer().save_pretrained(tmp_path / "8b")
    command = ["trl", "sft", "--model_name_or_path", tmp_path / "8b", "--dataset_name", sources / "text"]
    command += ["--output_dir", tmp_path / "output", *TRAINING, "--dtype", "bfloat16", *WAYS["lora"]]
    plan = json.loads(ended(swaprt(tmp_path, "plan", "--nproc", 2, "--memory", "24GiB", "--json", *command)).stdout)
    assert 15e9 < sum(rank["resident_bytes"] for rank in plan["ranks"]) < 18e9


@slow
def test_it_is_said_that_nothing_was_split(tmp_path):
    (tmp_path / "script.py").write_text("import torch")
    assert ended(swaprt(tmp_path, "launch", "--nproc", 2, "script.py", cwd=tmp_path)).stderr.count("no model was") == 1
