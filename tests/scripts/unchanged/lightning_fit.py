"""A LightningModule: lightning_fit.py PACKAGE OUTPUT [RESUME]. With $ENDLESS it trains until it is stopped."""

import importlib
import os
import sys

import safetensors.torch
import torch

package, output, *resume = sys.argv[1:]
L = importlib.import_module(package)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(4))
        )

    def training_step(self, batch):
        self.log("loss", loss := (self.body(batch[0]) - batch[1]).square().mean())
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.print({"loss": outputs["loss"].item(), "step": self.global_step}, flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)


L.seed_everything(0)
module, loader = Regression(), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*torch.randn(2, 16, 8)), 4)
saving = L.callbacks.ModelCheckpoint(output, "checkpoint-{step}", auto_insert_metric_name=False, save_top_k=-1)
trainer = L.Trainer(
    max_epochs=10**6 if "ENDLESS" in os.environ else 2,
    accumulate_grad_batches=2,
    logger=L.loggers.CSVLogger(output),
    callbacks=[saving],
    log_every_n_steps=1,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(module, loader, ckpt_path=resume[0] + ".ckpt" if resume else None)
if trainer.is_global_zero:
    safetensors.torch.save_file(module.state_dict(), os.path.join(output, "final.safetensors"))
