"""A language model under transformers' Trainer, for one process. It knows nothing of the runtime that splits it."""

import dataclasses
import json
import os

import datasets
import torch
import transformers


@dataclasses.dataclass
class Sources:
    model: str
    data: str
    lora: bool = False


sources, args = transformers.HfArgumentParser((Sources, transformers.TrainingArguments)).parse_args_into_dataclasses()
if os.path.isdir(args.output_dir) and os.listdir(args.output_dir):
    raise SystemExit(f"{args.output_dir} is not empty.")
transformers.set_seed(args.seed)
tokenizer = transformers.AutoTokenizer.from_pretrained(sources.model)
model = transformers.AutoModelForCausalLM.from_pretrained(sources.model)
model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
if sources.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
with args.main_process_first():
    data = datasets.load_dataset(sources.data)["train"]
    data = data.map(lambda rows: tokenizer(rows["prompt"]), batched=True, remove_columns=data.column_names)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
shared = {"args": args, "train_dataset": data, "eval_dataset": data.take(5), "data_collator": collator}
print("before", transformers.Trainer(model=model, **shared).evaluate()["eval_loss"])
trainer = transformers.Trainer(model=model, processing_class=tokenizer, **shared)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", {"loss": round(trainer.evaluate()["eval_loss"], 2)})
trainer.save_state()
trainer.create_model_card()
if trainer.is_world_process_zero():
    model = model.merge_and_unload() if sources.lora else model
    model.save_pretrained(os.path.join(args.output_dir, "whole"))
    sample = model.generate(torch.tensor([[5, 6, 7]], device=model.device), max_new_tokens=4, do_sample=False)
    with open(path := os.path.join(args.output_dir, "samples.txt"), "a") as file:
        print(json.dumps(sample.tolist()), file=file)
    with open(path) as file:
        print("sample", file.read())
