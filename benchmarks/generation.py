"""The split model as a model: the time of a generated token, each rank's cache, and `pipe.forward` beside `step`.

python benchmarks/generation.py
"""

import statistics
import time

import torch
import torch.distributed as dist
import transformers
from common import WORKLOADS, launch, print_table, quiet_pipeline, ratio, speed, summary, take_turns

from swaprt.split.shadows import Shadow
from swaprt.support import objects

MODEL, PROMPT, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 16


class Clock(transformers.StoppingCriteria):
    def __init__(self):
        self.times = []

    def __call__(self, ids, scores, **_):
        self.times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


def generate(model, ids):
    """The seconds of each token after the first, the tokens, and the bytes of the cache in this process."""
    clock, lengths = Clock(), {"max_new_tokens": NEW, "min_new_tokens": NEW}
    out = model.generate(ids, do_sample=False, stopping_criteria=[clock], return_dict_in_generate=True, **lengths)
    held = [tensor for tensor in objects.all_tensors(out.past_key_values) if type(tensor) is not Shadow]
    return torch.tensor(clock.times, dtype=torch.float64).diff().tolist(), out.sequences, sum(t.nbytes for t in held)


def tokens(job, plain, schedule):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = torch.randint(3, 40_000, (8, PROMPT), device=job.device)
    options = {"optimizer": torch.optim.SGD(model.parameters()), "schedule": schedule}
    with quiet_pipeline(model, example={"input_ids": prompts, "labels": prompts}, **options) as pipe:
        for ids in (prompts[:1], prompts):
            alone, split, whole = [], [], 1
            for _ in range(8):
                seconds, drawn, size = generate(model, ids)
                split.append(statistics.median(seconds))
                if job.is_main:
                    seconds, expected, whole = generate(plain, ids)
                    assert torch.equal(drawn, expected)
                alone.append(statistics.median(seconds))
                dist.barrier()
            sizes = [None] * job.world_size
            dist.all_gather_object(sizes, size)
            shares = " and ".join(f"{size / whole:.0%}" for size in sizes)
            times = summary(alone), summary(split), speed(split, alone)
            yield [len(pipe.plan.stages), len(ids), *times, shares]


def forward_beside_step():
    workload = WORKLOADS["uniform"]
    model, batch = workload.model(), workload.data()
    options = {"microbatches": workload.microbatches, "schedule": "gpipe", "placement": {"[0-4]": 0, "[5-9]": 1}}
    with quiet_pipeline(model, workload.loss, example=batch, **options) as pipe:
        contenders = {
            "step": lambda: pipe.step(batch),
            "forward, the loss in fn": lambda: pipe.forward(batch, workload.loss).backward(),
            "forward, the loss outside": lambda: workload.loss(
                lambda ids: pipe.forward(ids, lambda model, ids: model(ids)), batch
            ).backward(),
        }
        times = take_turns(contenders, 40)
    rows = [[name, summary(own), f"{ratio(own, times['step']):.2f}×"] for name, own in times.items()]
    print_table(["uniform, GPipe", "time", "ratio"], rows)


if __name__ == "__main__":
    job = launch(2)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(job.device)
    rows = [row for schedule in ("auto", "interleaved") for row in tokens(job, plain, schedule)]
    print_table(["stages", "batch", "one process", "swaprt", "ratio", "shares of the cache"], rows)
    forward_beside_step()
