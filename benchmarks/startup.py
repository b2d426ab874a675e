"""How long `Pipeline()` takes on a pretrained model, beside one of its steps.

python benchmarks/startup.py
"""

import statistics
import time

import torch
import transformers
from common import launch, print_table, quiet_pipeline, time_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    launch(2)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer, ids = torch.optim.AdamW(model.parameters(), 1e-5), torch.randint(3, 40_000, (8, 64))

    def loss_fn(model, ids):
        return model(ids, labels=ids).loss

    start = time.perf_counter()
    with quiet_pipeline(model, loss_fn, example=ids, optimizer=optimizer) as pipe:
        built = time.perf_counter() - start
        step = statistics.median(time_step(lambda: pipe.step(ids)) for _ in range(3))
    print_table(["Pipeline()", "step", "ratio"], [[f"{built:.1f} s", f"{step:.1f} s", f"{built / step:.1f}×"]])
