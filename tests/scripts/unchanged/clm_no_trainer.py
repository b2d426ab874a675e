"""A language model in a loop of its own, with accelerate and a teacher: clm_no_trainer.py MODEL DATA OUTPUT [RESUME]"""

import logging
import os
import shutil
import sys

import datasets
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed
from tqdm import tqdm

source, data, output, *resume = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
if accelerator.is_main_process:
    os.makedirs(output)
    logging.getLogger("train").addHandler(logging.FileHandler(os.path.join(output, "train.txt")))
accelerator.wait_for_everyone()
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
model, teacher = (transformers.AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
rows = [tokenizer(row["prompt"]) for row in datasets.load_dataset(data)["train"]]
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
loader, held_out = (torch.utils.data.DataLoader(own, 3, collate_fn=collator) for own in (rows, rows[:5]))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-3)
schedule = transformers.get_scheduler("linear", optimizer, 1, 6)
model, optimizer, loader, held_out, schedule = accelerator.prepare(model, optimizer, loader, held_out, schedule)
teacher.to(accelerator.device)
step = 2 * len(resume)
if resume:
    accelerator.load_state(resume[0])
bar = tqdm(total=4, initial=step, desc="updates", disable=not accelerator.is_local_main_process, mininterval=600)
model.train()
for batch in accelerator.skip_first_batches(loader, 2 * step):
    with accelerator.accumulate(model):
        result = model(**batch)
        with torch.no_grad():
            target = teacher(**batch).logits
        accelerator.backward(loss := result.loss + (result.logits - target).square().mean())
        if accelerator.sync_gradients:
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        bar.update()
        accelerator.print({"loss": loss.item(), "norm": norm.item(), "step": step})
        logging.getLogger("train").warning("an update")
        accelerator.save_state(os.path.join(output, f"checkpoint-{step}"))
        if accelerator.is_main_process and step == 2:
            shutil.rmtree(os.path.join(output, "checkpoint-1"))
        if step == 4:
            break
bar.close()
model.eval()
with torch.no_grad():
    tops = [accelerator.gather_for_metrics(model(**batch).logits[:, 0].amax(-1)) for batch in held_out]
accelerator.print("held out", torch.cat(tops).tolist())
if accelerator.is_main_process:
    plain = accelerator.unwrap_model(model)
    print("sample", plain.generate(torch.tensor([[5, 6, 7]], device=accelerator.device), max_new_tokens=4).tolist())
    plain.save_pretrained(
        output, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
    )
    tokenizer.save_pretrained(output)
accelerator.end_training()
