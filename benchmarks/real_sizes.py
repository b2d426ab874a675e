"""How long `swaprt plan` takes for models of real sizes, and what it chooses.

python benchmarks/real_sizes.py [ROW ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
DENSE_32B = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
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
    padded: bool = False
    checkpointed: bool = True
    flags: str = "--flops 600T"
    trained: str = "all"  # or "masters", "lora" or "qlora"
    ideal: float = 0.0  # the seconds of one card with unlimited memory and no checkpointing, divided by the cards


SMALL_CARDS = "--memory 24GiB --flops 150T --memory-bandwidth 1TB --bandwidth 10GB"
ROWS = {
    "8b-512": Row(LLAMA_3 | LLAMA_8B, 4, 64, 512, checkpointed=False),
    "8b-8k": Row(LLAMA_3 | LLAMA_8B, 4, 16, 8192, padded=True),
    "8b-32k": Row(LLAMA_3 | LLAMA_8B, 8, 16, 32768, padded=True),
    "70b": Row(LLAMA_3 | LLAMA_70B, 16, 64, 4096, padded=True),
    "moe": Row(QWEN_MOE, 8, 32, 4096, padded=True),
    "7b": Row({"model_type": "llama"}, 4, 32, 512, checkpointed=False, flags="--flops 700T"),
}
ROWS |= {
    f"24gb-{name}": Row(LLAMA_3 | sizes, *shape, flags=SMALL_CARDS, trained=trained, ideal=ideal)
    for name, (sizes, *shape, trained, ideal) in {
        "8b-lora": (LLAMA_8B, 2, 16, 2048, "lora", 5.82),
        "8b": (LLAMA_8B, 4, 64, 2048, "masters", 13.56),
        "32b": (DENSE_32B | {"vocab_size": 151936}, 8, 256, 2048, "masters", 103.9),
        "70b-lora": (LLAMA_70B, 4, 64, 2048, "lora", 84.9),
        "70b-qlora": (LLAMA_70B, 2, 16, 2048, "qlora", 42.4),
        "8b-64k": (LLAMA_8B, 4, 16, 65536, "lora", 272.4),
        "30b-moe-lora": (QWEN_MOE, 2, 16, 2048, "lora", 6.96),
    }.items()
}


def script(row, microbatches):
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # a plan needs no weights
        transformers.AutoConfig.for_model(**row.config, max_position_embeddings=row.length).save_pretrained(folder)
        build(row, folder, microbatches=microbatches)


def build(row, folder, **options):
    import torch
    import transformers
    from common import with_adapters

    import swaprt

    loading = {}
    if row.trained == "qlora":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
        )
    with swaprt.deferred():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **loading).train()
    ids = torch.randint(model.config.vocab_size, (row.batch, row.length))
    batch = {"input_ids": ids, "labels": ids}
    if row.checkpointed:
        model.gradient_checkpointing_enable()
    if row.padded:
        batch["attention_mask"] = (torch.arange(row.length) < row.length - 5).long().repeat(row.batch, 1)
    if "lora" in row.trained:
        model = with_adapters(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    options |= {"optimizer": optimizer, "master_weights": row.trained == "masters"}
    return swaprt.Pipeline(model, lambda model, batch: model(**batch).loss, example=batch, **options), optimizer, batch


def plan(name, microbatches="auto"):
    """The plan as `--json` gives it, the seconds that it took, and the peak of host memory."""
    row, start = ROWS[name], time.perf_counter()
    flags = "--nproc", str(row.ranks), *row.flags.split(), "--json"
    command = [sys.executable, "-m", "swaprt_launcher", "plan", *flags, __file__, "--script", name, str(microbatches)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return json.loads(output), time.perf_counter() - start, usage.ru_maxrss << 10


def main(names):
    print("| Row | Ranks | Schedule | Microbatches | Step | Tokens/s | Of the ideal | Bubble | Swapped | Planning |")
    print("| --- " * 10 + "|")
    for name in names or ROWS:
        row, (made, seconds, memory) = ROWS[name], plan(name)
        used, step = len(set(made["placement"].values())), made["step_seconds"] + made["update_seconds"]
        print(
            f"| {name} | {used} | {made['schedule']} | {made['microbatches']} | {step:.2f} s "
            f"| {row.batch * row.length / step:,.0f} | {f'{row.ideal / step:.0%}' if row.ideal else ''} "
            f"| {made['bubble']:.1%} | {made['host_bytes'] / 2**30:.0f} GiB "
            f"| {seconds:.0f} s in {memory / 2**30:.1f} GiB |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--script"]:
        script(ROWS[sys.argv[2]], int(sys.argv[3]) if sys.argv[3].isdecimal() else "auto")
    else:
        main(sys.argv[1:])
