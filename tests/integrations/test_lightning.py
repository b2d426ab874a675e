"""Lightning logs, evaluates and saves what it does in one process."""

import copy
import csv
import functools
import logging
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from nets import WIDTH, Block, Lm, next_token, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset
from twins import Twins, shared_folder

import swaprt
from swaprt.weights import spilling


@functools.cache
def classifier():
    import lightning
    import torchmetrics

    from swaprt.compat.torchmetrics import keep_local

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self, bare=False, dropout=0.0):
            super().__init__()
            self.save_hyperparameters()
            self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
            self.body, self.head = nn.Sequential(*(Block(dropout=dropout) for _ in range(3))), nn.Linear(WIDTH, 3)
            self.scale = nn.Parameter(torch.ones(())) if bare else 1.0
            self.accuracy, self.seen = torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.SumMetric()
            self.losses = []
            keep_local(self.accuracy), keep_local(self.seen)  # the plain run is in a process group too

        def forward(self, x):
            return self.head(self.body(self.norm(self.first(x)))) * self.scale

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(logits := self(batch[0]), batch[1])
            self.accuracy(logits, batch[1])
            self.losses.append(loss.detach())
            self.log("loss", loss, on_epoch=True)
            self.log_dict({"index": float(batch_idx), "accuracy": self.accuracy})
            return {"loss": loss, "top": logits.max().detach()}

        def on_train_epoch_end(self):
            self.log("mean", torch.stack(self.losses).mean())
            self.losses.clear()

        def on_before_optimizer_step(self, optimizer):
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), torch.inf))

        def validation_step(self, batch):
            self.seen.update(len(batch[0]))
            self.log_dict({"held out": F.cross_entropy(self(batch[0]), batch[1]), "seen": self.seen})

        test_step = validation_step

        def predict_step(self, batch):
            return self(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}
            ]

    return Classifier


def samples(count):
    return list(zip(torch.randn(count, WIDTH), torch.randint(0, 3, (count,)), strict=True))


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def trainer_for(job, folder, strategy, **settings):
    import lightning
    from lightning.pytorch import callbacks, loggers, utilities

    class Watcher(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.watched.append([outputs["loss"], outputs["top"], trainer.callback_metrics["loss_step"].clone()])

    utilities.rank_zero_only.rank = 0 if strategy == "auto" else job.rank
    saving = callbacks.ModelCheckpoint(monitor="held out", filename="best", save_last=True)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    quiet["devices"] = [job.device.index] if strategy == "auto" and job.device.type == "cuda" else 1
    settings = {"max_epochs": 2, "gradient_clip_val": 0.5, "accumulate_grad_batches": 3, **quiet, **settings}
    trainer = lightning.Trainer(
        strategy=strategy, logger=loggers.CSVLogger(folder), callbacks=[saving, Watcher()], **settings
    )
    trainer.watched = []
    return trainer


WAYS = {
    "plain": {},
    "bare": {"accumulate_grad_batches": 1},
    "stream": {"num_sanity_val_steps": 0},
    "bf16": {"precision": "bf16-mixed"},
}


@on_ranks(3, 2, rig="cpu gpu", way=list(WAYS))
def test_fit_validate_test_and_predict(job, way):
    from swaprt.integrations.lightning import PipelineStrategy

    def run(module, folder, strategy):
        torch.manual_seed(1)
        trainer, held_out = trainer_for(job, folder, strategy, **WAYS[way]), DataLoader(others, 4)
        trainer.fit(module, DataLoader(Stream(train), 4) if way == "stream" else DataLoader(train, 4, True), held_out)
        weights = copy.deepcopy(module.state_dict())
        scores = (
            trainer.validate(module, held_out, verbose=False),
            trainer.test(module, held_out, "best", verbose=False),
        )
        predictions = trainer.predict(module, held_out)
        job.any(False)
        (logs,) = folder.glob("*/*/metrics.csv")
        logged = [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(logs.open())]
        (last,) = folder.rglob("last.ckpt")
        reopened = type(module).load_from_checkpoint(last, "cpu").state_dict()
        moments = torch.load(last, "cpu", weights_only=True)["optimizer_states"][0]["state"]
        return weights, scores, predictions, logged, trainer.watched, reopened, moments

    train, others, module, strategy = samples(28), samples(7), classifier()(way == "bare"), PipelineStrategy()
    with shared_folder(job) as folder:
        expected = run(copy.deepcopy(module), folder / f"plain {job.rank}", "auto")
        got = run(module, folder / "split", strategy)
    with strategy.pipeline as pipe:
        assert set(pipe.placement.values()) == set(range(job.world_size))
        assert pipe.plan.microbatches == (1 if way == "bare" else 3)
    tolerance = 0.05 if way == "bf16" else 1e-4
    assert_close(got, expected, rtol=tolerance, atol=tolerance, check_device=False)


@on_ranks(slow=[2])
def test_resuming_and_refusals(job):
    from swaprt.integrations.lightning import PipelineStrategy

    def run(name, epochs, resume=None, **options):
        torch.manual_seed(1)
        trainer = trainer_for(job, folder / name, PipelineStrategy(**options), max_epochs=epochs)
        trainer.fit(
            classifier()(dropout=0.2), train, train, ckpt_path=resume and next((folder / resume).rglob("last.ckpt"))
        )
        trainer.strategy.pipeline.close()
        return trainer.watched[-4:]

    train = DataLoader(samples(16), 4)
    with shared_folder(job) as folder:
        with (
            mock.patch.object(spilling, "SMALLEST", 64),
            mock.patch.object(torch, "from_file", wraps=torch.from_file) as mapped,
        ):
            run("short", 1)
        assert mapped.called == job.is_main and not list(folder.rglob("*.partial"))
        assert_close(run("resumed", 2, "short", placement={"": 1, "body.1": 0}), run("whole", 2))
        module = classifier()()
        module.automatic_optimization = False
        with pytest.raises(swaprt.SwaprtError, match="automatic optimization"):
            trainer_for(job, folder, PipelineStrategy(), accumulate_grad_batches=1, gradient_clip_val=None).fit(
                module, train
            )
        with swaprt.Pipeline(module := classifier()(), example=torch.randn(4, WIDTH)):
            with pytest.raises(swaprt.SwaprtError, match=r"plain Trainer .*PipelineStrategy"):
                trainer_for(job, folder / f"{job.rank}", "auto").fit(module, train)


@on_ranks(slow=[2], rig="cpu", precision=["32-true", "bf16-mixed"])
def test_a_loop_with_fabric_keeps_its_step_open(job, precision):
    import lightning

    device = {"accelerator": job.device.type, "devices": [job.device.index] if job.device.type == "cuda" else 1}

    def script(model):
        fabric, norms = lightning.Fabric(**device, precision=precision), []
        optimizer = twins.optimizers[0] if model is twins.model else twins.plain_optimizers[0]
        wrapped, optimizer = fabric.setup(model, optimizer)
        for number, batch in enumerate(batches, 1):
            with fabric.no_backward_sync(wrapped, enabled=bool(number % 3)):
                fabric.backward(next_token(wrapped, fabric.to_device(batch)) / 3)
            if not number % 3:
                assert model is twins.plain or twins.pipe._assembly.own_calls.open_step.pending
                norms.append(fabric.clip_gradients(wrapped, optimizer, max_norm=0.5))
                optimizer.step()
                optimizer.zero_grad()
        return norms

    batches = [tokens(1) for _ in range(9)]
    with Twins(Lm, next_token, batches[0], tolerance=2e-2 if "bf16" in precision else 1e-4) as twins:
        twins.both(script)
        twins.check_state_dict()
