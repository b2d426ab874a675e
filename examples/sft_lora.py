"""Chat fine-tuning with TRL's SFTTrainer and LoRA. One line differs from the script for one process.

swaprt launch --nproc 2 examples/sft_lora.py adapter
python examples/sft_lora.py adapter --ask "What does assert do in Python?"
"""

import argparse
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chats():
    """Questions on Python, answered from its own documentation."""
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What does {topic} do in Python?"}],
                "completion": [{"role": "assistant", "content": paragraph}],
            }
            for topic, text in sorted(topics.items())
            for paragraph in text.split("\n\n")[1:3]
        ]
    )


def train(folder, steps):
    from swaprt.integrations.transformers import pipelined

    on_gpu = torch.cuda.is_available()
    args = trl.SFTConfig(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,  # these eight overlap in the pipeline
        max_steps=steps,
        max_length=96,
        learning_rate=3e-4,
        logging_steps=1,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trainer = pipelined(trl.SFTTrainer)(model=model, args=args, train_dataset=chats(), peft_config=lora)
    trainer.train()
    trainer.save_model()


def ask(folder, question):
    """In a plain process, which knows nothing of swaprt."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    print("Answer:", tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the adapter goes")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--ask", help="load the adapter, and answer this question")
    options = parser.parse_args()
    if options.ask:
        ask(options.folder, options.ask)
    else:
        train(options.folder, options.steps)
