"""torchmetrics takes each process to have seen other samples."""

from __future__ import annotations


def keep_local(metric: object) -> None:
    """Every rank has the whole state, so `compute` must not add the ranks' up."""
    if vars(metric).get("sync_on_compute") or vars(metric).get("dist_sync_on_step"):
        vars(metric).update(sync_on_compute=False, _to_sync=False, dist_sync_on_step=False)
