"""What only the fake GPUs can see: the contexts that a process opens, its waits, and cards that run short."""

import json
import subprocess
import sys
import threading
import warnings
from collections import defaultdict
from unittest import mock

import fake_gpus
import pytest
import torch
from jobs import TESTS, environment
from nets import Lm, next_token, tokens
from ranks import ROOT, SWAPRT, on_ranks
from test_trainers import compare, lora, seeded, texts, tokenizer, uneven
from twins import Twins, adamw, shared_folder
from zoo import GROUPED, ZOO, hub

import swaprt

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not fake_gpus.ACTIVE, reason="needs tests/fake_gpus/run")]


def test_a_script_that_names_a_card_opens_no_context_on_another_ranks(tmp_path):
    log = tmp_path / "contexts"
    env = environment(tmp_path) | {"FAKE_GPUS_CONTEXTS": str(log), "CUDA_VISIBLE_DEVICES": "5,2"}
    command = [*SWAPRT, "run", "--nproc", "2", TESTS / "scripts/unchanged/named_cards.py"]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.endswith("trained\n") and 'Name that one "cuda"' in done.stderr, done.stderr[-5000:]
    cards = defaultdict(list)
    for process, card in map(str.split, log.read_text().splitlines()):
        cards[process].append(card)
    assert sorted(cards.values()) == [["2"], ["5"]]


@on_ranks(2, rig="gpu", kind=["SFTTrainer", "Trainer"])
def test_a_trainers_step_waits_at_most_twice_however_many_batches_it_has(job, kind):
    import trl
    from fake_gpus import waits

    from swaprt.integrations.transformers import pipelined

    class Counting(hub().TrainerCallback):
        def on_step_end(self, *_, **__):
            steps.append([wait for wait in heard if wait.package == "swaprt"])
            heard.clear()

    steps, sft = [], kind == "SFTTrainer"
    model = hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED | {"vocab_size": 4096}))
    data = {"train_dataset": texts("text", count=48), "processing_class": tokenizer()} if sft else {}
    with shared_folder(job) as folder, waits.listening() as heard, mock.patch("swaprt.autograd.logits.WORTH_A_WAIT", 0):
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6, "max_steps": 4, "bf16": True}
        args = (trl.SFTConfig if sft else hub().TrainingArguments)(folder, **settings, save_strategy="no")
        trainer = pipelined(trl.SFTTrainer if sft else hub().Trainer, replicas=1)(
            model, args, **data or {"train_dataset": uneven(48)}, callbacks=[Counting()]
        )
        trainer.train()
        trainer.pipeline.close()
    assert 0 < len(steps[-1]) <= 2, "\n".join(map(str, steps[-1]))


@on_ranks(1, rig="gpu")
def test_counting_waits_does_not_deadlock_with_the_thread_that_reports_memory(job):
    from fake_gpus import waits

    def churn():
        for _ in range(500):
            torch.empty(1 << 20, device="cuda").record_stream(stream)
            torch.cuda.empty_cache()

    def report():
        while not done.wait(1e-4):
            torch.cuda.memory_allocated()

    stream, done = torch.cuda.Stream(), threading.Event()
    threading.Thread(target=report, daemon=True).start()
    with waits.listening() as heard:
        churn()
    churn()
    done.set()
    assert [wait.what for wait in heard] == ["emptying the cache"] * 500


def experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    return hub().Qwen3MoeForCausalLM(hub().Qwen3MoeConfig(**GROUPED | sizes))


def wide():
    """bitsandbytes pages the state of a weight from 100,000 elements up."""
    return hub().LlamaForCausalLM(hub().LlamaConfig(**GROUPED | {"intermediate_size": 4096}))


WAYS = {
    "experts": (experts, {}),
    "packed rows": (ZOO["llama"][0], {"packing": True, "max_length": 16}),
    "paged": (wide, {"optim": "paged_adamw_32bit", "save_steps": 1}),
    "paged in 8 bits": (wide, {"optim": "paged_adamw_8bit", "save_steps": 1}),
    "adapters in bfloat16": (ZOO["llama"][0], {"bf16": True, "gradient_checkpointing": True}),
}


@on_ranks(2, rig="gpu", way=list(WAYS))
def test_sft(job, way):
    import trl

    (build, settings), train = WAYS[way], texts("text", count=40)
    more = {"peft_config": lora()} if "adapters" in way else {}
    make = seeded(lambda: {"train_dataset": train, "processing_class": tokenizer(), **more})
    tolerance = 0.1 if "bfloat16" in way or "8 bits" in way else 1e-3
    compare(job, trl.SFTTrainer, trl.SFTConfig, build, make, settings | {"max_steps": 2}, (), tolerance)


@on_ranks(2, rig="gpu")
def test_blocks_that_are_checkpointed_on_this_torch_run_once_where_there_is_room(job):
    (model := ZOO["llama"][0]()).gradient_checkpointing_enable()
    calls, ids = [], torch.ones(2, 4, dtype=torch.int64)
    with swaprt.Pipeline(
        model.train(), lambda model, ids: model(ids, labels=ids).loss, example=ids, microbatches=1
    ) as pipe:
        with mock.patch("torch.nn.functional.silu", lambda x, **_: calls.append(1) or x * x.sigmoid()):
            pipe.step(ids)
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()], dtype=torch.float64)
        assert norm.dtype is torch.float64 and norm.item() == pytest.approx(pipe.clip_grad_norm_(1e9).item())
    assert sum(job._world.exchange("testing", int, len(calls))) == model.config.num_hidden_layers


@on_ranks(2, rig="gpu")
def test_a_method_that_this_torchs_fake_tensors_override(job):
    with Twins(lambda: Lm(4), lambda model, batch: next_token(model, batch).to_dense(), tokens(4, 8)) as twins:
        twins.train(tokens(4, 8))


@on_ranks(1, rig="gpu")
def test_attention_over_packed_rows_is_that_of_each_row(job):
    from torch.nn.attention.varlen import varlen_attn

    packed = torch.randn(3, 12, 2, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    ends = torch.tensor([0, 5, 12], device="cuda", dtype=torch.int32)
    found = varlen_attn(*packed, ends, ends, 7, 7, window_size=(-1, 0))
    rows = (part.transpose(1, 2)[:, None] for part in packed.split([5, 7], 1))
    each = [torch.nn.functional.scaled_dot_product_attention(*row, is_causal=True)[0] for row in rows]
    expected = torch.cat(each, 1).transpose(0, 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), packed) for own in (found, expected)))


@on_ranks(2, rig="gpu")
def test_a_step_that_runs_out_of_memory_is_repeated_with_less(job):
    batch = tokens(16, 512)
    with Twins(lambda: Lm(8), next_token, batch, microbatches=8, tolerance=1e-3, schedule="gpipe") as twins:
        expected, plan = twins.plain_loss(batch), twins.pipe.plan
        own = plan.ranks[job.rank]
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0] - int(0.7 * (own.peak_bytes - own.resident_bytes))
        taken = torch.empty(room * job.is_main, dtype=torch.uint8, device="cuda")
        loss = twins.pipe.step(batch)
        del taken
        twins.close(loss, expected, "loss")
        assert twins.pipe.plan.ranks[0].peak_bytes < plan.ranks[0].peak_bytes


@on_ranks(2, rig="gpu")
def test_swapping_on_a_host_that_can_pin_nothing(job):
    with mock.patch.dict("os.environ", FAKE_GPUS_PINNED_MIB="0"), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with Twins(lambda: Lm(6), next_token, tokens(8, 2), adamw, 1e-3, memory_budget="1.6MiB") as twins:
            twins.train(tokens(8, 2), tokens(8, 2))
            assert not job._world.device.host_buffer(77 << 20).is_pinned()
    assert job.any(any("cannot pin" in str(warning.message) for warning in said))


@on_ranks(2, rig="gpu")
def test_the_hubs_kernels_are_chosen_for_the_gpu_before_the_model_is_recorded(job):
    from transformers.integrations import hub_kernels

    devices = []
    with (
        shared_folder(job) as folder,
        mock.patch.object(hub_kernels, "_kernels_kernelize", lambda _, device, **__: devices.append(device)),
        mock.patch.dict("os.environ", USE_HUB_KERNELS="YES"),
    ):
        ZOO["llama"][0]().save_pretrained(folder)
        job.any(False)  # rank 0 has written it
        with swaprt.deferred():
            model = hub().AutoModelForCausalLM.from_pretrained(folder).train()
        before = len(devices)
        with swaprt.Pipeline(model, example=torch.ones(2, 4, dtype=torch.int64)):
            assert len(devices) == before + 1
            model.eval()
    assert [getattr(device, "type", device) for device in devices] == ["cpu"] * before + ["cuda"] * 2 and before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["8b-lora", "8b", "32b", "70b-lora", "70b-qlora", "8b-64k", "30b-moe-lora"])
def test_a_stand_in_for_a_large_job_peaks_where_its_plan_says(name):
    import stand_ins

    found = stand_ins.measure(name)
    assert max(found["measured"]) == pytest.approx(max(found["planned"]), rel=0.05)
    assert all(own <= 1.05 * planned for own, planned in zip(found["measured"], found["planned"], strict=True))
    assert found[{"8b-lora": "recomputes", "8b-64k": "swaps activations"}.get(name, "pages")]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_benchmark_at_toy_size(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--toy", "--out", tmp_path / "rows.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=880)
    assert done.returncode == 0 and "rows were measured" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    assert len(json.loads((tmp_path / "rows.json").read_text())["rows"]) > 10
