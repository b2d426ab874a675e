"""How long `Pipeline()` takes, counted in the model's own steps. Each model gets fresh processes, five times.

python benchmarks/startup.py
"""

import json
import statistics
import subprocess
import sys
import time

RUNS = 5
MODELS = {"thin": "A thin Llama of 80 blocks, 8 × 32 tokens", "pretrained": "SmolLM2-135M-Instruct, 8 × 64 tokens"}


def start(name):
    """What the first step takes beyond the later ones counts as starting."""
    import torch
    import transformers
    from common import quiet_pipeline, time_step

    import swaprt

    job = swaprt.init()
    if name == "thin":
        sizes = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=80, use_cache=False))
        model.gradient_checkpointing_enable()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"
        )
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)
    ids = torch.randint(3, 4096, (8, 32 if name == "thin" else 64))

    def loss_fn(model, ids):
        return model(ids, labels=ids).loss

    def update():
        pipe.step(ids), optimizer.step(), optimizer.zero_grad()

    began = time.perf_counter()
    with quiet_pipeline(model, loss_fn, example=ids, optimizer=optimizer, microbatches=8) as pipe:
        update()
        first = time.perf_counter() - began
        step = statistics.fmean(time_step(update) for _ in range(3))
    job.print(json.dumps([first - step, step]))


def main():
    print("| Model | Starting | A step | Starting, in steps |\n| --- | --- | --- | --- |")
    for name, label in MODELS.items():
        command = [sys.executable, "-m", "swaprt_launcher", "launch", "--nproc", "2", __file__, name]
        outputs = (subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(RUNS))
        starts, steps = zip(*(json.loads(text[text.rindex("[") :]) for text in outputs), strict=True)
        low, *_, high = ratios = sorted(own / step for own, step in zip(starts, steps, strict=True))
        print(
            f"| {label} | {statistics.median(starts):.1f} s | {statistics.median(steps):.1f} s "
            f"| {statistics.median(ratios):.1f} ({low:.1f} to {high:.1f}) |",
            flush=True,
        )


if __name__ == "__main__":
    start(sys.argv[1]) if sys.argv[1:] else main()
