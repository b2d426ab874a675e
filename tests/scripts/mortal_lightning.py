"""Lightning with redundancy. mortal_lightning.py FOLDER [WORKER:STEP ...] kills those workers after those updates."""

import os
import signal
import sys

import lightning
import torch
from nets import Net, mse, pairs

import swaprt
from swaprt.integrations.lightning import PipelineStrategy

job = swaprt.init()
worker = job.rank


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return mse(self.net, batch)

    def on_train_batch_end(self, *_):
        if f"{worker}:{self.global_step}" in sys.argv[2:]:
            os.kill(os.getpid(), signal.SIGKILL)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


torch.manual_seed(0)
module, batches = Module(), torch.utils.data.DataLoader([pairs(4) for _ in range(6)], batch_size=None)
options = {"max_epochs": 2, "accumulate_grad_batches": 2, "logger": False, "enable_progress_bar": False}
trainer = lightning.Trainer(
    strategy=PipelineStrategy(redundancy=1, replicas=1), default_root_dir=sys.argv[1], **options
)
trainer.fit(module, batches)
job.print(f"the end: {sum(weight.double().sum() for weight in module.state_dict().values()).item().hex()}")
