"""`PipelineStrategy`: Lightning's Trainer on a pipeline. See docs/trainers.md."""

from __future__ import annotations

from lightning.pytorch.strategies import SingleDeviceStrategy

from swaprt.integrations.lightning_steps import Pipelining

__all__ = ["PipelineStrategy"]


class PipelineStrategy(Pipelining, SingleDeviceStrategy):
    """Trains through a `Pipeline(**options)`. Every rank takes itself for the only one, and rank 0 logs and writes."""
