"""Work that takes long says what it is."""

import threading

import pytest
from nets import Net, mse, pairs
from ranks import on_ranks

import swaprt
from swaprt.support import progress


class Terminal(list):
    def __init__(self):
        self.written = threading.Semaphore(0)

    def write(self, text):
        if text:
            self.append(text)
            self.written.release()

    def flush(self):
        pass


@pytest.mark.parametrize(("patience", "wanted"), [(0.0, True), (600.0, True), (0.0, False)])
def test_only_long_work_speaks_and_each_part_once(monkeypatch, patience, wanted):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(progress, "is_wanted", lambda: wanted)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    speaks = wanted and not patience
    with progress.doing("splitting"):
        assert not speaks or terminal.written.acquire(timeout=60)
        for first in (True, False):
            with progress.doing("planning"):
                assert not (speaks and first) or terminal.written.acquire(timeout=60)
    assert terminal == ["swaprt: splitting ...\n", "swaprt: planning ...\n"] * speaks


@on_ranks(2)
def test_a_slow_start_speaks_on_one_rank(job):
    def slow_at_first(model, batch):
        while job.is_main and "swaprt: making a dry run of the model ...\n" not in terminal:
            assert terminal.written.acquire(timeout=60)
        return mse(model, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "PATIENCE", 0.0)
        patch.setattr("sys.stderr", terminal := Terminal())
        swaprt.Pipeline(Net(), slow_at_first, example=pairs(), microbatches=2).close()
    assert bool(terminal) == job.is_main
