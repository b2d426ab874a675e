"""A fine-tuning script for one process, but for the lines that name swaprt. Its argument is a folder."""

import json
import sys
from pathlib import Path

import torch
import transformers
from zoo import GROUPED, text

import swaprt

swaprt.init()
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(**GROUPED, attention_dropout=0.1, tie_word_embeddings=True)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
batches, numbers = [text() for _ in range(5)], []
swaprt.Pipeline(model, example=batches[0], optimizer=optimizer)

model.to("cpu")
for batch in batches[1:]:
    loss = model.train()(**batch).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    with torch.no_grad():
        held_out = model.eval()(**batches[0]).loss
    tokens = model.generate(batches[0]["input_ids"][:2, :4], max_new_tokens=4, do_sample=True, pad_token_id=0)
    numbers.append([loss.item(), norm.item(), held_out.item(), *tokens.flatten().tolist()])

model.save_pretrained(Path(sys.argv[1], "model"))
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
torch.save(state, Path(sys.argv[1], f"state-{id(model)}-{torch.seed()}.pt"))
print("numbers", json.dumps(numbers))
