"""Has Lightning's trainer write a checkpoint before it ends on a signal."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from swaprt.compat.methods import wrap
from swaprt.integrations.stopping import Stopping


@contextlib.contextmanager
def saving_when_stopped(module: Any, stopping: Stopping) -> Iterator[None]:
    """Lightning's own handler of SIGTERM would end each rank at another batch, and without a checkpoint."""
    trainer = module.trainer

    def save() -> str:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        trainer.save_checkpoint(path := os.path.join(folder, "interrupted.ckpt"))
        return path

    def after_a_batch(hook: Any, *args: object, **kwargs: object) -> None:
        hook(*args, **kwargs)
        if not trainer.fit_loop._should_accumulate():
            batches = trainer.num_training_batches / trainer.accumulate_grad_batches * max(trainer.max_epochs or 0, 0)
            total = min(filter((0.0).__lt__, (batches, trainer.max_steps)), default=0)
            stopping.after_an_update(trainer.global_step, total, save)

    with stopping.listening(lambda handler: len(getattr(handler, "signal_handlers", ())) in (1, 2)):
        with wrap(trainer.fit_loop.epoch_loop.batch_progress, "increment_completed", after_a_batch):
            yield
