"""How long `swaprt plan` takes for models of real sizes, and what it chooses.

python benchmarks/real_sizes.py [ROW ...]
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
QWEN_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "head_dim": 128,
}
QWEN_MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768}


@dataclass
class Row:
    config: dict
    ranks: int
    batch: int
    length: int
    bubble: float  # at most
    padded: bool = True  # and checkpointed
    flops: str = "600T"


ROWS = {
    "8b-512": Row(LLAMA_3 | LLAMA_8B, 4, 64, 512, 0.12, padded=False),
    "8b-8k": Row(LLAMA_3 | LLAMA_8B, 4, 16, 8192, 0.15),
    "8b-32k": Row(LLAMA_3 | LLAMA_8B, 8, 16, 32768, 0.35),
    "70b": Row(LLAMA_3 | LLAMA_70B, 16, 64, 4096, 0.20),
    "moe": Row(QWEN_MOE, 8, 32, 4096, 0.20),
    "7b": Row({"model_type": "llama"}, 4, 32, 512, 0.20, padded=False, flops="700T"),
}


def script(row, microbatches):
    import torch
    import transformers

    import swaprt

    config = transformers.AutoConfig.for_model(**row.config, max_position_embeddings=row.length)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.randint(config.vocab_size, (row.batch, row.length))
    batch = {"input_ids": ids, "labels": ids}
    if row.padded:
        model.gradient_checkpointing_enable()
        batch["attention_mask"] = (torch.arange(row.length) < row.length - 5).long().repeat(row.batch, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"example": batch, "optimizer": optimizer, "microbatches": microbatches}
    swaprt.Pipeline(model, lambda model, batch: model(**batch).loss, **options)


def plan(name, microbatches="auto"):
    """The plan as `--json` gives it, the seconds that it took, and the peak of host memory."""
    row, start = ROWS[name], time.perf_counter()
    flags = "--nproc", str(row.ranks), "--flops", row.flops, "--json"
    command = [sys.executable, "-m", "swaprt_launcher", "plan", *flags, __file__, "--script", name, str(microbatches)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return json.loads(output), time.perf_counter() - start, usage.ru_maxrss << 10


def main(names):
    print("| Row | Ranks used | Schedule | Microbatches | Step | Bubble | Planning | Host memory |")
    print("| --- " * 8 + "|")
    for name in names or ROWS:
        made, seconds, memory = plan(name)
        used = len(set(made["placement"].values()))
        print(
            f"| {name} | {used} | {made['schedule']} | {made['microbatches']} | {made['step_seconds']:.2f} s "
            f"| {made['bubble']:.1%} | {seconds:.0f} s | {memory / 2**30:.1f} GiB |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--script"]:
        script(ROWS[sys.argv[2]], int(sys.argv[3]) if sys.argv[3].isdecimal() else "auto")
    else:
        main(sys.argv[1:])
