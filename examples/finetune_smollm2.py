"""Fine-tunes a chat model the way that one too large for a host's memory would be.

swaprt launch --nproc 2 examples/finetune_smollm2.py [--model NAME] [--compare]

No rank ever holds the whole model: it is built on the meta device, and each rank reads its own layers.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
import transformers

import swaprt

MICROBATCHES = 4


def make_batches(tokenizer, args):
    """Questions on Python, answered from its own documentation. They differ in length, so they are padded."""
    chats = [
        [{"role": "user", "content": f"Explain {topic} in Python."}, {"role": "assistant", "content": paragraph}]
        for topic, text in sorted(topics.items())
        for paragraph in text.split("\n\n")[1:4]
    ]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    batches = []
    for step in range(args.steps):
        rows = [texts[(step * args.batch_size + row) % len(texts)] for row in range(args.batch_size)]
        batch = tokenizer(rows, padding=True, truncation=True, max_length=args.length, return_tensors="pt")
        batches.append(dict(batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)))
    return batches


def loss_fn(model, batch):
    with torch.autocast(batch["input_ids"].device.type, torch.bfloat16):
        return model(**batch, use_cache=False).loss


def predicted_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def prepare(model, args):
    model.train().gradient_checkpointing_enable()
    return torch.optim.AdamW(model.parameters(), lr=args.lr)


def train_pipelined(job, batches, args):
    config = transformers.AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer, losses = prepare(model, args), []
    with swaprt.Pipeline(
        model,
        loss_fn,
        example=max(batches, key=lambda batch: batch["input_ids"].numel()),
        optimizer=optimizer,
        microbatches=MICROBATCHES,
        loss_weight=predicted_tokens,
        weights=args.model,
    ) as pipe:
        for step, batch in enumerate(batches, start=1):
            start = time.perf_counter()
            loss = pipe.step(batch)
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            job.print(f"step {step:3}  loss {losses[-1]:.4f}  {time.perf_counter() - start:.2f} s")
    return losses


def train_in_one_process(device, batches, args):
    """Plain PyTorch, with gradient accumulation."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer, losses = prepare(model, args), []
    for batch in batches:
        total = 0.0
        for rows in torch.arange(args.batch_size).tensor_split(min(MICROBATCHES, args.batch_size)):
            part = {key: value[rows].to(device) for key, value in batch.items()}
            loss = loss_fn(model, part) * (predicted_tokens(part).item() / predicted_tokens(batch).item())
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a sample")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--compare", action="store_true", help="train again in one process, and compare the losses")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.length - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")

    job = swaprt.init()
    transformers.logging.disable_progress_bar()
    batches = make_batches(transformers.AutoTokenizer.from_pretrained(args.model), args)
    losses = train_pipelined(job, batches, args)
    if args.compare and job.is_main:
        expected = train_in_one_process(job.device, batches, args)
        print("one process:", *(f"{loss:.4f}" for loss in expected))
        gap = (torch.tensor(losses) / torch.tensor(expected) - 1).abs().max()
        print(f"On {job.device.type}, the losses differ by at most {gap:.3%}.")
        if not gap < 0.005:
            raise SystemExit("That is more than rounding to bfloat16 explains.")


if __name__ == "__main__":
    main()
