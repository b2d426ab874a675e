"""A trainer that knows nothing of swaprt would shard the batches, or have every rank write the same files."""

from __future__ import annotations

import sys
import traceback

from swaprt.errors import UsageError

_TRANSFORMERS = "pipelined(Trainer)(...), from swaprt.integrations.transformers"
_LIGHTNING = "lightning.Trainer(strategy=PipelineStrategy()), from swaprt.integrations.lightning"
_REMEDIES = {
    "transformers.trainer": _TRANSFORMERS,
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
}


def refuse_plain_trainers() -> None:
    """Raises if one of them is what now calls or moves a split model."""
    for frame, _ in () if sys.modules.keys().isdisjoint(_REMEDIES) else traceback.walk_stack(None):
        if (remedy := _REMEDIES.get(frame.f_globals.get("__name__", ""))) and "self" in frame.f_locals:
            trainer = frame.f_locals["self"]
            if not hasattr(type(getattr(trainer, "strategy", trainer)), "pipeline"):
                raise UsageError(
                    f"A plain {type(trainer).__name__} cannot run a model that a Pipeline has split. Build no Pipeline "
                    f"yourself, and use {remedy}."
                )
            return
