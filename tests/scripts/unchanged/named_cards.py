"""A script for one GPU that names it in all the usual ways, resumes, and at last asks for a second one."""

import torch
import transformers
from accelerate import Accelerator

torch.cuda.set_device(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64, use_cache=False)).save_pretrained("base")
ids = torch.arange(24, device="cuda:0").view(2, 12)
assert transformers.TrainingArguments("out", bf16=True).n_gpu == 1

for number in (0, 1):
    accelerator = Accelerator()
    model = transformers.AutoModelForCausalLM.from_pretrained("base", device_map={"": number}).to("cuda:0")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        noise = torch.randint(2, ids.shape, device=torch.device(0))
        accelerator.backward(model(ids + noise, labels=ids.cuda(0)).loss)
        optimizer.step()
        accelerator.save_state("state")
        torch.rand(1, device="cuda")
        accelerator.load_state("state")
print("trained", flush=True)
torch.ones(1, device="cuda:1")
