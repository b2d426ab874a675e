"""`swaprt.profile` against closed forms and against real runs."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from nets import Lm, Net, chain, mse, next_token, pairs, recurrent, tokens, with_autocast
from torch import nn
from zoo import ZOO

import swaprt


def test_linear():
    found = swaprt.profile(nn.Linear(32, 48), torch.randn(5, 7, 32, requires_grad=True))
    assert (found.forward_flops, found.backward_flops) == (2 * 35 * 32 * 48, 4 * 35 * 32 * 48)
    assert (found.param_bytes, found.saved_bytes, found.output_bytes) == (33 * 48 * 4, 35 * 32 * 4, 35 * 48 * 4)
    assert swaprt.profile(nn.Linear(32, 48), torch.randn(35, 32)).backward_flops == found.forward_flops


@pytest.mark.parametrize("groups", [1, 4])
def test_convolutions(groups):
    x = torch.randn(2, 8, 9, 9, requires_grad=True)
    found = swaprt.profile(nn.Conv2d(8, 12, 3, stride=2, groups=groups), x)
    assert found.forward_flops == 2 * (2 * 12 * 4 * 4) * (8 // groups * 9) == found.backward_flops / 2
    found = swaprt.profile(nn.ConvTranspose2d(8, 12, 3, groups=groups), x)
    assert found.forward_flops == 2 * x.numel() * (12 // groups * 9) == found.backward_flops / 2


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_fused_or_not(dropout):
    query, key = torch.randn(2, 4, 16, 8, requires_grad=True), torch.randn(2, 4, 24, 8, requires_grad=True)
    found = swaprt.profile(F.scaled_dot_product_attention, query, key, key, dropout_p=dropout)
    assert found.forward_flops == 4 * 2 * 4 * 16 * 24 * 8 == found.backward_flops / 2


def test_methods_functions_and_chaining():
    first = swaprt.profile(nn.Linear(8, 16).forward, torch.randn(4, 8))
    assert first.output.is_meta and first.output.shape == (4, 16) and first.param_bytes == 9 * 16 * 4
    second = swaprt.profile(nn.Linear(16, 2), first.output)
    assert second.backward_flops == 2 * second.forward_flops
    assert swaprt.profile(torch.Tensor.sum, second.output, dim=1).output_bytes == 16
    layer = nn.Linear(8, 8)
    assert swaprt.profile(lambda x: layer(layer(x)), torch.randn(4, 8)).param_bytes == 9 * 8 * 4
    assert layer.weight.grad is None


def test_views_in_place_operations_and_temporaries():
    def sharing(x):
        y = x.exp()
        return y[:50].view(5, 10) * y.t()[50:].view(5, 10)

    x = torch.randn(100, requires_grad=True)
    assert swaprt.profile(sharing, x).saved_bytes == 400
    assert swaprt.profile(lambda x: (x + 1).relu_().add(1).add_(1), x).saved_bytes == 400
    found = swaprt.profile(lambda x: (x.repeat(100) + 1).sum(), x)
    assert found.saved_bytes == 0 and found.forward_temp_bytes == pytest.approx(80_000, rel=0.01)
    assert swaprt.profile(lambda x: (x.repeat(100) * 2).sum(), x).backward_temp_bytes >= 40_000


def test_nothing_is_allocated_or_changed():
    huge = swaprt.profile(lambda x: torch.zeros(1 << 20, 1 << 20) @ x, torch.empty(1 << 20, 4, device="meta"))
    assert huge.forward_flops == 8 << 40
    net = Net(lambda net, x: net.norm(F.dropout(chain(net, x))) / x.max().item(), norm=lambda: nn.BatchNorm1d(8))
    batch = pairs()
    state = torch.get_rng_state()
    assert swaprt.profile(mse, net, batch).backward_flops > 0
    assert torch.equal(state, torch.get_rng_state()) and net.norm.num_batches_tracked == 0
    assert all(type(p) is nn.Parameter and p.grad is None for p in net.parameters())


def test_layers_table_and_uncounted_operators():
    found = swaprt.profile(Lm(2), tokens()["ids"])
    assert list(found.layers) == ["embed", "blocks.0", "blocks.1", "head"] and not found.uncounted
    for field in ("forward_flops", "backward_flops", "param_bytes", "saved_bytes"):
        assert sum(getattr(layer, field) for layer in found.layers.values()) == getattr(found, field)
    assert "blocks.1" in str(found)
    assert "aten.linalg_cholesky_ex" in str(swaprt.profile(torch.linalg.cholesky, torch.eye(3)))


def really_saved(model, run):
    weights, saved = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}, {}

    def pack(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        run()
    return sum(storage.nbytes() for storage in saved.values())


MODELS = ZOO | {"own": (Lm, next_token, tokens), "autocast": (Lm, with_autocast, tokens)}
MODELS["recurrent"] = recurrent, mse, pairs


@pytest.mark.parametrize("name", MODELS)
def test_saved_bytes_match_a_real_run(name):
    torch.manual_seed(0)
    build, loss_fn, make_batch = MODELS[name]
    model, batch = build(), make_batch()
    found = swaprt.profile(loss_fn, model, batch)
    assert found.saved_bytes == pytest.approx(really_saved(model, lambda: loss_fn(model, batch)), rel=0.02)
    assert not found.uncounted


LLAMA = """
import torch, transformers, swaprt
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
found = swaprt.profile(model, input_ids=torch.zeros(1, 2048, dtype=torch.long))
peak = int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
print(found.param_bytes, found.forward_flops, peak)
"""


@pytest.mark.slow
def test_a_7b_llama_on_the_meta_device():
    done = subprocess.run([sys.executable, "-c", LLAMA], capture_output=True, text=True, timeout=200)
    parameters, flops, kilobytes = map(int, done.stdout.split() or pytest.fail(done.stderr))
    products = 32 * (4 * 4096 + 3 * 11008) * 4096 + 32000 * 4096
    assert parameters == 6_738_415_616 * 4
    assert flops == pytest.approx(2 * 2048 * products + 32 * 4 * 2048 * 2048 * 4096, rel=1e-6)
    assert kilobytes < 1 << 20


@pytest.mark.parametrize("tokens", [63, 64])
def test_logits_of_the_heads_own_shape_are_no_weight_gradient(tokens):
    head, labels = nn.Linear(64, 1000), torch.zeros(tokens, dtype=torch.long)
    found = swaprt.profile(lambda x: F.cross_entropy(head(x), labels), torch.randn(tokens, 64))
    assert found.backward_temp_bytes == pytest.approx(2 * tokens * 1000 * 4, rel=0.01)


def test_inference_mode_counts_alike():
    layer, x = nn.TransformerEncoderLayer(32, 4), torch.randn(8, 2, 32)
    with torch.inference_mode():
        found = swaprt.profile(layer, x)
    assert found.forward_flops == swaprt.profile(layer, x).forward_flops > 0 and not found.uncounted


def test_no_fake_tensor_is_left_behind():
    def train(x):
        other.seen = other(x)
        notes["last"] = other.seen.sum()
        notes["last"].backward()
        optimizers["adam"].step()

    def append(x, cache):
        cache.layers[0].keys = torch.cat([cache.layers[0].keys, x])

    other, notes, keys, x = nn.Linear(4, 4), {}, torch.ones(1, 4), torch.ones(2, 4)
    optimizers, cache = {"adam": torch.optim.Adam(other.parameters())}, Cache([Cache(keys=keys)])
    optimizers["a cycle"] = optimizers
    swaprt.profile(train, x), swaprt.profile(append, x, cache)
    assert not (optimizers["adam"].state or notes or hasattr(other, "seen")) and cache.layers[0].keys is keys
    with pytest.raises(swaprt.SwaprtError, match="lazy modules"):
        swaprt.profile(nn.LazyLinear(4), x)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_no_fake_tensor_is_left_in_torchscript():
    script, x = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.ones(2, 4)
    assert swaprt.profile(script, x).forward_flops == 2 * 2 * 4 * 4
    assert {type(tensor) for tensor in (script(x), *script.state_dict().values())} == {torch.Tensor}


class Cache:
    def __init__(self, layers=(), keys=None):
        self.layers, self.keys = layers, keys


def test_a_convolutions_weight_gradient_is_no_temporary():
    x = torch.randn(1, 256, 3, 3, requires_grad=True)
    assert swaprt.profile(nn.Conv2d(256, 256, 3), x).backward_temp_bytes == pytest.approx(x.nbytes, abs=1024)
