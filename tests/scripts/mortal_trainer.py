"""A Trainer with redundancy. mortal_trainer.py FOLDER [WORKER:STEP ...] kills those workers after those updates."""

import os
import signal
import sys

import torch
import transformers
from zoo import GROUPED, VOCABULARY

import swaprt
from swaprt.integrations.transformers import pipelined

worker = swaprt.init().rank


class Reaper(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, **_):
        if f"{worker}:{state.global_step}" in sys.argv[2:]:
            os.kill(os.getpid(), signal.SIGKILL)


torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**GROUPED, attention_dropout=0.1))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (40, 8))]
sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 6}
args = transformers.TrainingArguments(sys.argv[1], use_cpu=True, logging_steps=1, save_steps=2, **sizes)
kind = pipelined(transformers.Trainer, redundancy=1, replicas=1)
trainer = kind(model=model, args=args, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Reaper()])
trainer.train()
trainer.evaluate()
trainer.save_model()
