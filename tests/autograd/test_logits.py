"""A large head's logits are computed in chunks wherever the loss allows it, and in full wherever it does not."""

import pytest
import torch
import torch.nn.functional as F
from allocations import most_allocated
from nets import Lm
from ranks import on_ranks
from twins import Twins
from zoo import DECODER, hub

from swaprt.autograd import head_products

CLASSES = 4096
WEIGHTS = torch.linspace(0.5, 1.5, CLASSES)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), **options)


def preference(logits, labels):
    chosen, rejected = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1).sum(1).chunk(2)
    return -F.logsigmoid((chosen - rejected) / 10).mean()


def overwritten(logits, labels):
    view = logits[:, 1:]
    logits[..., 0] = -5.0
    return F.cross_entropy(view.flatten(0, 1), labels[:, 1:].flatten())


def read_by_an_extension(logits, labels):
    with torch._C.DisableTorchFunctionSubclass():
        largest = logits.amax()
    return flat(logits, labels) + largest.square()


LAZY = {
    "shifted": lambda logits, y: flat(logits[:, :-1].contiguous().float(), y[:, 1:].contiguous()),
    "classes second": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y),
    "capped": lambda logits, y: flat((logits / 3).tanh() * 3, y),
    "smoothed": lambda logits, y: flat(logits, y, label_smoothing=0.1),
    "weighted": lambda logits, y: flat(logits, y, weight=WEIGHTS.to(y.device)),
    "summed": lambda logits, y: flat(logits, y, reduction="sum") / 100,
    "by token": lambda logits, y: flat(logits, y, reduction="none").square().mean(),
    "masked": lambda logits, y: F.nll_loss(logits[y >= 0].log_softmax(-1), y[y >= 0]),
    "z-loss": lambda logits, y: flat(logits, y) + logits.logsumexp(-1).square().mean() / 100,
    "preference": preference,
}
REAL = {
    "squared": lambda logits, y: logits.square().mean(),
    "with an accuracy": lambda logits, y: flat(logits, y) + (logits.argmax(-1) == y).float().mean(),
    "overwritten": overwritten,
    "read by an extension": read_by_an_extension,
}


def batch(rows=4, length=48):
    ids = torch.randint(1, CLASSES, (rows, length))
    return ids, ids.roll(1, 1).masked_fill(torch.rand(rows, length) < 0.3, -100)


def small_chunks():
    patch = pytest.MonkeyPatch()
    patch.setattr(head_products, "CHUNK", 8 * CLASSES)
    return patch


def trains_like_one_process(build, loss_fn, make=batch, **options):
    patch = small_chunks()
    try:
        with Twins(build, loss_fn, make(), microbatches=2, schedule="auto", **options) as twins:
            twins.train(make(), make())
            twins.close(twins.pipe.evaluate(last := make()), twins.plain_loss(last), "the loss without gradients")
            assert twins.pipe.check(last) < twins.tolerance
            record = twins.pipe._driver.blueprint.record
            assert not record.overwrites  # or no weight's gradient could be deferred
            return bool(record.heads)
    finally:
        patch.undo()


@on_ranks(2, slow=[1], name=[*LAZY, *REAL], head=["own", "tied", "frozen"])
def test_losses(job, name, head):
    def build():
        model = Lm(2, 32, CLASSES, tied=head == "tied")
        model.head.requires_grad_(head != "frozen")
        return model

    assert trains_like_one_process(build, lambda model, b: (LAZY | REAL)[name](model(b[0]), b[1])) == (name in LAZY)


@on_ranks(2, rig="cpu", family=["Llama", "Gemma2", "GPT2"], autocast=[False, True])
def test_the_losses_of_transformers(job, family, autocast):
    def loss_fn(model, batch):
        with torch.autocast("cpu", enabled=autocast):
            return model(batch[0], labels=batch[1]).loss

    extra = {"GPT2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, "Gemma2": {"head_dim": 8}}.get(family, {})
    config = getattr(hub(), f"{family}Config")(**DECODER | {"vocab_size": CLASSES, "use_cache": False} | extra)
    build = hub().AutoModelForCausalLM.from_config
    assert trains_like_one_process(lambda: build(config), loss_fn, tolerance=3e-2 if autocast else 1e-4)


@on_ranks(1, rig="cpu")
def test_the_logits_of_all_rows_never_exist_and_the_plan_knows(job):
    patch, rows = small_chunks(), batch(2, 1024)
    try:
        with Twins(lambda: Lm(1, 32, CLASSES), lambda model, b: flat(model(b[0]), b[1]), rows, microbatches=1) as twins:
            logits = 4 * CLASSES * rows[0].numel()
            assert most_allocated(lambda: twins.pipe.step(rows)) < logits / 4
            assert twins.pipe.plan.ranks[0].peak_bytes < logits / 3
    finally:
        patch.undo()
