"""How closely bfloat16 follows float32 in fine-tuning distilgpt2, with and without master weights.

python benchmarks/precision.py
"""

from pydoc_data.topics import topics

import torch
import transformers
from common import WORKLOADS, launch, print_table, quiet_pipeline

STEPS, BATCH, LENGTH, RATE = 30, 4, 32, 1e-5


def train(batches, dtype, **options):
    """The loss on the last batch, which it does not train on, and how far the weights have moved."""
    workload = WORKLOADS["distilgpt2"]
    model = workload.model().bfloat16().to(dtype)  # all start from the same values
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def loss_fn(model, ids):
        return model(ids, labels=ids).loss

    with quiet_pipeline(model, loss_fn, example=batches[0], optimizer=optimizer, microbatches=2, **options) as pipe:
        losses = [float(pipe.evaluate(batches[-1]))]
        for batch in batches[:-1]:
            pipe.step(batch)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(float(pipe.evaluate(batches[-1])))
        state = model.state_dict()
        end = [state[name] for name, _ in model.named_parameters()]
        if options:
            end = [entry["master"] for entry in optimizer.state_dict()["state"].values()]
        return losses, torch.cat([tensor.float().flatten() for tensor in end]) - start


def main():
    launch(2, CUDA_VISIBLE_DEVICES="")
    text = "".join(text for _, text in sorted(topics.items()))[:40_000]  # Python's own manual
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False).input_ids
    )
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    batches = rows[torch.randperm(len(rows))].split(BATCH)[: STEPS + 1]
    runs = {
        "float32": train(batches, torch.float32),
        "bfloat16": train(batches, torch.bfloat16),
        "bfloat16, master_weights=True": train(batches, torch.bfloat16, master_weights=True),
    }
    exact = runs["float32"][1]
    table = [
        [name, f"{before:.3f}", f"{after:.3f}", f"{(moved - exact).norm() / exact.norm():.0%}"]
        for name, ((before, after), moved) in runs.items()
    ]
    print_table(["", "held-out loss before", "after", "error in the weights' change"], table)


if __name__ == "__main__":
    main()
