"""Fine-tunes a language model with Lightning. Only the strategy differs from the script for one process.

swaprt launch --nproc 2 examples/lightning_module.py runs
"""

import argparse
from pydoc_data.topics import topics

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

from swaprt.integrations.lightning import PipelineStrategy

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 64


class LanguageModel(lightning.LightningModule):
    def __init__(self, lr=3e-5):
        super().__init__()
        self.save_hyperparameters()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()

    def forward(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss

    def training_step(self, ids):
        self.log("loss", loss := self(ids), prog_bar=True)
        return loss

    def validation_step(self, ids):
        self.log("held_out", self(ids))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def passages():
    """Python's own documentation, in pieces of one length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor([token for _, text in sorted(topics.items()) for token in tokenizer(text[:4000]).input_ids])
    pieces = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    return pieces[torch.randperm(len(pieces))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where logs and checkpoints go")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        strategy=PipelineStrategy(),
        accumulate_grad_batches=8,  # these eight overlap in the pipeline
        gradient_clip_val=1.0,
        max_steps=options.steps,
        default_root_dir=options.folder,
    )
    module, data = LanguageModel(), passages()
    held_out = DataLoader(data[:8], 4)
    (before,) = trainer.validate(module, held_out, verbose=False)
    trainer.fit(module, DataLoader(data[8:], 1))
    (after,) = trainer.validate(module, held_out, verbose=False)
    if trainer.is_global_zero:
        print(f"Held-out loss: {before['held_out']:.3f} -> {after['held_out']:.3f}")
