"""Fine-tunes a pretrained language model on a text file, or on Python's own documentation.

swaprt launch --nproc 2 examples/finetune_gpt2.py [--model NAME] [--text FILE]
"""

import argparse
import itertools
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch.utils.data import DataLoader

import swaprt


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def read_text(path):
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None


def make_loader(text, tokenizer, length, batch_size):
    """Pieces of `length` tokens. The last is shorter, so one batch has padding."""
    tokens = tokenizer(text, verbose=False)["input_ids"]
    pieces = [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]
    if not pieces or length < 2:
        raise SystemExit("There is nothing to predict: the text and --length need at least two tokens.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(rows):
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt", padding_side="right")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return DataLoader(pieces, batch_size, shuffle=True, collate_fn=collate)


def loss_fn(model, batch):
    return model(**batch).loss


def predicted_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub id or a folder")
    parser.add_argument("--text", help="a UTF-8 text file")
    parser.add_argument("--steps", type=positive, default=16)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sample")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    text = read_text(args.text) if args.text else "\n".join(topics.values())

    torch.manual_seed(0)
    job = swaprt.init()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader = make_loader(text, transformers.AutoTokenizer.from_pretrained(args.model), args.length, args.batch_size)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    probe = next(iter(loader))
    pipe = swaprt.Pipeline(model, loss_fn, example=probe, optimizer=optimizer, loss_weight=predicted_tokens)

    def evaluate():
        model.eval()
        loss = pipe.evaluate(probe)
        model.train()
        return loss

    before = evaluate()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, disable=not job.is_main) as progress:
        bar = progress.add_task("", total=args.steps)
        for step, batch in enumerate(itertools.islice(batches, args.steps), start=1):
            start = time.perf_counter()
            loss = pipe.step(batch)
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            line = f"loss {loss:.3f}  {batch['attention_mask'].sum() / (time.perf_counter() - start):,.0f} tokens/s"
            progress.update(bar, advance=1, description=line)
            if step % 4 == 0 or not progress.console.is_terminal:
                job.print(f"step {step:3}  {line}")
    job.print(f"Loss on one fixed batch: {before:.3f} before, {evaluate():.3f} after.")


if __name__ == "__main__":
    main()
