"""QLoRA on a pretrained model that no rank ever holds whole. Each reads and quantises only its own layers.

swaprt launch --nproc 2 examples/qlora.py adapter
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import transformers

import swaprt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", help="where the adapter goes")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--length", type=int, default=64)
options = parser.parse_args()

job = swaprt.init()
dtype = torch.bfloat16 if job.device.type == "cuda" else torch.float32
four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
with swaprt.deferred():
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, quantization_config=four_bits, dtype=dtype)
base = peft.prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": False})
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)

text = "\n".join(topics[name] for name in sorted(topics))  # Python's own documentation
ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
rows = ids.unfold(0, options.length, options.length)
held_out, *batches = rows[torch.randperm(len(rows))].split(4)


def loss_fn(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


with swaprt.Pipeline(model, loss_fn, example=held_out, optimizer=optimizer) as pipe:
    before = pipe.evaluate(held_out)
    for batch in batches[: options.steps]:
        job.print(f"loss {pipe.step(batch):.3f}")
        optimizer.step()
        optimizer.zero_grad()
    job.print(f"held-out loss {before:.3f} -> {pipe.evaluate(held_out):.3f}")
    pipe.export(options.folder)
