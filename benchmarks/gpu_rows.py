"""The jobs behind the rows of gpu.py. Models are built from their configurations, in bfloat16."""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from alternatives import accumulate, allocated, loss_fn, peak_of, trainable
from common import with_adapters
from parts import report
from torch.profiler import DeviceType, ProfilerActivity, profile

import swaprt
from swaprt.comm.groups import Groups
from swaprt.comm.wire import Wire
from swaprt.devices.device import LINK_BYTES

TOY, ON_CPUS = "SWAPRT_REHEARSAL" in os.environ, not torch.cuda.is_available()
NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SMALL = (512, 64, 128, 4, 2, 2) if TOY else (128256, 2048, 8192, 16, 32, 8)  # Llama 3.2 1B
LARGE = (512, 128, 384, 4, 2, 2) if TOY else (128256, 4096, 14336, 32, 32, 8)  # Llama 3 8B
LENGTH, ROWS = (32, 3) if TOY else (2048, 8)
BUDGETS = {"lora": "2.6MiB", "full": "4MiB"} if TOY else dict.fromkeys(["lora", "full"], "24GiB")
STREAMED, LONG_ROW, LONG_BUDGET = ("1.5MiB", 2048, "17MiB") if TOY else ("8GiB", 32768, "24GiB")
WARM, TIMED = 2, 2


def own_device():
    return torch.device("cpu") if ON_CPUS else torch.device("cuda", torch.cuda.current_device())


def llama(sizes):
    """On the device, where random weights take no time."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **dict(zip(NAMES, sizes, strict=True)), use_cache=False, max_position_embeddings=LENGTH
    )
    config.tie_word_embeddings = sizes is SMALL
    with own_device():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def tokens(rows):
    """Few kinds, so that a few steps learn something."""
    return torch.randint(4, 64, (rows, LENGTH), generator=torch.Generator().manual_seed(0))


def on_main(**figures):
    if not dist.is_initialized() or dist.get_rank() == 0:
        report(**figures)


def now():
    for index in (
        () if ON_CPUS else [torch.cuda.current_device()] if dist.is_initialized() else range(torch.cuda.device_count())
    ):
        torch.cuda.synchronize(index)
    return time.perf_counter()


def largest(number):
    if not dist.is_initialized():
        return number
    dist.all_reduce(value := torch.tensor(float(number), dtype=torch.float64), dist.ReduceOp.MAX)
    return value.item()


def waiting_share(events, seconds):
    """Of `seconds`, in which no kernel ran. At toy size, operators stand for kernels."""
    kernels = (
        (e for e in events if e.name.startswith("aten::"))
        if TOY
        else (e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation)
    )
    busy, covered = 0.0, 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in kernels):
        busy, covered = busy + max(0.0, end - max(start, covered)), max(covered, end)
    return round(max(0.0, 1 - busy / 1e6 / seconds), 3)


def profiler():
    return profile(activities=[ProfilerActivity.CPU if TOY else ProfilerActivity.CUDA])


def predictions(pipe):
    plan = pipe.plan
    peak = max(rank.cleared_peak_bytes for rank in plan.ranks)
    on_main(predicted_step_seconds=round(plan.seconds, 4), predicted_peak_bytes=peak, plan=str(plan))


def measure(step, baseline):
    """Each figure is reported as soon as it is known."""
    times = [now()]
    for _ in range(WARM + TIMED):
        step()
        times.append(now())
    seconds = statistics.median(end - start for start, end in zip(times[WARM:], times[WARM + 1 :], strict=False))
    on_main(step_seconds=round(seconds := largest(seconds), 4))
    on_main(peak_bytes=int(largest(peak_of(step, own_device()) - baseline)))
    with profiler() as seen:
        step()
        now()
    on_main(share_waiting_for_the_host=waiting_share(seen.events(), seconds))


def updating(work, optimizer):
    return lambda: (work(), optimizer.step(), optimizer.zero_grad())


def pipelined(model, ids, baseline, **options):
    optimizer, started = torch.optim.AdamW(trainable(model), 1e-5, fused=True), now()
    pipe = swaprt.Pipeline(model, loss_fn, example=ids, optimizer=optimizer, **options)
    on_main(startup_seconds=round(now() - started, 1))
    predictions(pipe)
    measure(updating(lambda: pipe.step(ids), optimizer), baseline)
    on_main(swaps=pipe.plan.swaps)


def sharded(model, ids, baseline, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(own_device().type, (dist.get_world_size(),))
    for module in [*(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")), model]:
        fully_shard(module, mesh=mesh, **options)
    optimizer = torch.optim.AdamW(trainable(model), 1e-5, fused=True)
    parts = ids.to(own_device()).split(1 if options else 2)[dist.get_rank() :: dist.get_world_size()]
    measure(updating(lambda: accumulate(model, parts), optimizer), baseline)


def sft(way):
    import datasets
    import transformers
    import trl
    from tokenizers import Tokenizer, models

    class Watch(transformers.TrainerCallback):
        """The last step is profiled, and the one before it gives the peak."""

        def __init__(self):
            self.times, self.profiling = [], contextlib.ExitStack()

        def on_step_end(self, args, state, control, **_):
            self.times.append(now())
            if state.global_step == 1 and way == "swaprt":
                predictions(trainer.pipeline)
            if state.global_step == WARM and not ON_CPUS:
                torch.cuda.reset_peak_memory_stats()
            if state.global_step == WARM + TIMED:
                self.seconds = (self.times[-1] - self.times[WARM - 1]) / TIMED
                peak = allocated(own_device()) if ON_CPUS else torch.cuda.max_memory_allocated()
                on_main(step_seconds=round(self.seconds, 4), peak_bytes=int(largest(peak - baseline)))
                self.seen = self.profiling.enter_context(profiler())

    kind = trl.SFTTrainer
    if way == "swaprt":
        from swaprt.integrations.transformers import pipelined

        kind = pipelined(kind, replicas=1)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, "w3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    data = datasets.Dataset.from_dict({"input_ids": tokens(ROWS * (WARM + TIMED + 1)).tolist()})
    baseline = allocated(own_device())
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS, "max_length": LENGTH}
        settings |= {"num_train_epochs": 1, "learning_rate": 1e-4, "logging_steps": 1, "save_strategy": "no"}
        args = trl.SFTConfig(folder, **settings, bf16=True, use_cpu=ON_CPUS, gradient_checkpointing=True, report_to=[])
        trainer = kind(llama(SMALL), args, train_dataset=data, processing_class=tokenizer, callbacks=[watch := Watch()])
        with watch.profiling:
            trainer.train()
    on_main(losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    on_main(share_waiting_for_the_host=waiting_share(watch.seen.events(), watch.seconds))


def deferred(way):
    """The base is read from its files: once to be quantised, or again in each step."""
    import transformers

    swaprt.init()
    baseline, quantised = allocated(own_device()), way == "4 bits"
    config = (
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16) if quantised else None
    )
    with tempfile.TemporaryDirectory() as folder:
        llama(LARGE).save_pretrained(folder)
        with swaprt.deferred():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        budget = None if quantised else STREAMED
        pipelined(with_adapters(model), tokens(ROWS), baseline, microbatches=ROWS, memory_budget=budget)


def long():
    swaprt.init()
    baseline, model, ids = allocated(own_device()), with_adapters(llama(LARGE)), tokens(LONG_ROW // LENGTH)
    pipelined(model, ids.view(1, -1), baseline, memory_budget=LONG_BUDGET)


def large(trained, way):
    from torch.distributed.fsdp import CPUOffloadPolicy

    swaprt.init()
    baseline, model, ids = allocated(own_device()), llama(LARGE), tokens(ROWS)
    if trained == "lora":
        model = with_adapters(model)
    if way == "offload":
        sharded(model, ids, baseline, offload_policy=CPUOffloadPolicy(pin_memory=not ON_CPUS))
    else:
        pipelined(model, ids, baseline, microbatches=ROWS, memory_budget=BUDGETS[trained] if way == "budget" else None)


def race(way):
    if way != "device_map":
        job = swaprt.init()
    devices = 2 if ON_CPUS else torch.cuda.device_count()
    baseline, model, ids = allocated(own_device()), llama(SMALL), tokens(4 * devices)
    if way == "swaprt":
        pipelined(model, ids, baseline, replicas="auto")
    elif way == "fsdp":
        sharded(model, ids, baseline)
    elif way == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        parts, optimizer = (
            ids.to(job.device).split(1)[job.rank :: devices],
            torch.optim.AdamW(trainable(model), fused=True),
        )

        def syncing(last):
            return contextlib.nullcontext() if last else wrapped.no_sync()

        measure(updating(lambda: accumulate(wrapped, parts, syncing), optimizer), baseline)
    else:
        with tempfile.TemporaryDirectory() as folder:
            model.cpu().save_pretrained(folder)
            model = type(model).from_pretrained(folder, device_map="auto", dtype=torch.bfloat16).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        parts, optimizer = ids.to(model.device).split(1), torch.optim.AdamW(trainable(model), fused=True)
        measure(updating(lambda: accumulate(model, parts), optimizer), baseline)


def link():
    """By the driver's count, which sees what torch's allocator does not. On a CPU it is the process's."""
    job = swaprt.init()
    world, data = job._world, torch.empty(1 << 24, dtype=torch.uint8, device=job.device).zero_()
    world.transport.open_usual_links()  # the first also pays for NCCL itself
    wire = Wire(job.rank, job.world_size, job.device, groups := Groups("measured"))
    sharing = 1 if ON_CPUS else world.seats.count(world.seats[job.rank])

    def used():
        now()
        world.exchange("measuring", None, None)
        own = psutil.Process().memory_info().rss if ON_CPUS else -torch.cuda.mem_get_info()[0] // sharing
        return world.exchange("measuring", int, own)[0]

    before = used()
    wire.open(1 - job.rank)
    for sender in (0, 1):
        (wire.send if job.rank == sender else wire.receive)(data, 1 - job.rank).wait()
    on_main(link_bytes=(between := used()) - before, allowance_bytes=LINK_BYTES)
    wire.form_team((0, 1))
    wire.sum(data, (0, 1)).wait()
    on_main(team_bytes=used() - between)
    groups.close(failed=False)


if __name__ == "__main__":
    {job.__name__: job for job in (sft, large, deferred, long, race, link)}[sys.argv[1]](*sys.argv[2:])
