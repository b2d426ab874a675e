"""What scripts do with their models, with no word of swaprt. `habits.py FILE [CASE ...]` saves each case's result."""

import collections
import copy
import gc
import os
import sys
import tempfile
import threading
import traceback
import weakref

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrizations, prune

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE, SEEN, CASES = 1.0, [], {}


def case(function):
    CASES[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inner, self.gain = nn.LayerNorm(width), nn.Linear(width, width), 1.0

    def forward(self, x):
        return x + SCALE * self.gain * self.inner(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self, tied=False, block=Block, width=16):
        super().__init__()
        self.table = nn.Embedding(32, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(4))
        self.head = nn.Linear(width, 32, bias=False)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(rows=1):
    return torch.randint(32, (rows, 6)).to(DEVICE)


def loss_of(model, rows=1):
    ids = batch(rows)
    return F.cross_entropy(model(ids).flatten(0, 1), ids.roll(1, 1).flatten())


def train(model, optimizer=None, steps=3, before=lambda step: None, after=lambda step: None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for step in range(steps):
        for _ in range(3):
            (loss := loss_of(model)).backward()
            losses.append(loss.item())
        before(step)
        optimizer.step()
        optimizer.zero_grad()
        after(step)
    return losses, model.state_dict(), optimizer.state_dict()["state"]


def llama(**sizes):
    import transformers

    usual = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**usual | sizes, num_attention_heads=2))


# Weights and gradients


@case
def a_moving_average_and_frozen_rows():
    model = Net(tied=True).to(DEVICE)
    average, rows = copy.deepcopy(model).requires_grad_(False), model.table.weight.detach().clone()

    def after(step):
        model.table.weight.data[:8] = rows[:8]
        with torch.no_grad():
            model.blocks[0].inner.weight.clamp_(-0.1, 0.1)
            model.blocks[0].inner.bias[3] = step
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
        for weight in model.blocks[1].parameters():
            weight.data = weight.data * 0.9
            weight.data += 0.01

    return train(model, after=after), average.state_dict(), loss_of(average)


@case
def gradients_are_read_and_written():
    model, norms = Net(tied=True).to(DEVICE), []

    def before(step):
        norms.append([p.grad.norm().item() for p in model.parameters()])
        model.table.weight.grad[:4] = 0
        model.table.weight.grad.data.mul_(0.5)
        model.blocks[0].inner.weight.grad *= 2
        model.blocks[0].inner.bias.grad = None
        model.blocks[1].norm.weight.grad = torch.ones(16, device=DEVICE)
        norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
        norms.append(clip_grad_norm_(model.parameters(), 0.5))
        clip_grad_value_(model.parameters(), 0.05)
        norms.append(model.blocks[0].norm.weight.grad)  # which outlives zero_grad

    return train(model, before=before), norms


@case
def an_update_by_hand_with_a_penalty():
    model = Net(tied=True).to(DEVICE)
    for _ in range(3):
        (loss_of(model, 4) + 0.01 * sum(p.square().sum() for p in model.parameters())).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        model.zero_grad()
    return dict(model.named_parameters()), [p.grad for p in model.parameters()]


@case
def a_state_dict_is_saved_kept_and_loaded():
    model, folder = Net().to(DEVICE), tempfile.mkdtemp()
    train(model, steps=1)
    live, best, twin = model.state_dict(), copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    torch.save(model.state_dict(), f"{folder}/model.pt")
    safetensors.torch.save_file(model.state_dict(), f"{folder}/model.safetensors")
    train(model, steps=1)
    later = {key: value.cpu().numpy().sum().item() for key, value in live.items()}
    model.load_state_dict(best)
    saved = torch.load(f"{folder}/model.pt", DEVICE), safetensors.torch.load_file(f"{folder}/model.safetensors", DEVICE)
    return later, saved, loss_of(model), twin.state_dict(), repr(model.table.weight.data[0, :2].round(decimals=2))


@case
def a_model_on_the_meta_device_is_filled():
    file = os.path.join(tempfile.mkdtemp(), "model.safetensors")
    safetensors.torch.save_file(Net(width=256).state_dict(), file)
    with torch.device("meta"):
        model = Net(width=256)
    model.load_state_dict(safetensors.torch.load_file(file, DEVICE), assign=True)
    os.unlink(file)
    return train(model.to(DEVICE), torch.optim.SGD(model.parameters(), 0.01))


@case
def it_is_converted_and_gets_another_head():
    model = Net().to(DEVICE)
    first = copy.deepcopy(train(model, steps=1))
    model.head = nn.Linear(16, 32).to(DEVICE)
    second = copy.deepcopy(train(model, steps=1))
    return first, second, train(model.double(), steps=1), model.cpu().state_dict()


@case
def weights_are_swapped_out_and_back():
    model = Net(tied=True, width=12).to(DEVICE)
    start = [weight.data.clone() for weight in model.parameters()]
    train(model, steps=1)
    backup = [weight.data for weight in model.parameters()]
    for values in (start, backup):
        for weight, own in zip(model.parameters(), values, strict=True):
            weight.data = own
        (loss := loss_of(model)).backward()
    model.table.weight.data[[0, 1]] = model.table.weight.data[[1, 0]]
    bias = model.blocks[0].inner.bias
    kept = bias.grad.data
    bias.grad.data = torch.ones_like(bias)
    return loss, kept, train(model, steps=1)


@case
def it_is_pruned_and_parametrized():
    model = Net().to(DEVICE)
    train(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), steps=1)
    prune.global_unstructured([(block.inner, "weight") for block in model.blocks], prune.L1Unstructured, amount=0.3)
    losses = train(model, optimizer, steps=1)[0]
    for block in model.blocks:
        prune.remove(block.inner, "weight")
    train(model, optimizer, steps=1)
    parametrizations.weight_norm(model.blocks[0].inner)
    return losses, train(model, steps=1)


# Optimizers


@case
def a_schedule_groups_and_a_resume():
    def start():
        model = Net().to(DEVICE)
        groups = [{"params": model.blocks.parameters(), "weight_decay": 0.1}, {"params": model.head.parameters()}]
        optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-3)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    model, optimizer, schedule = start()
    train(model, optimizer, 2, after=lambda _: schedule.step())
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    optimizer.add_param_group({"params": model.table.parameters(), "lr": 0.05})
    model.zero_grad()
    first = copy.deepcopy(train(model, optimizer, 1))
    model, optimizer, _ = start()
    model.load_state_dict(saved[0]), optimizer.load_state_dict(copy.deepcopy(saved[1]))
    second = copy.deepcopy(train(model, optimizer, 1))
    optimizer.load_state_dict(copy.deepcopy(saved[1]))
    return first, second, train(model, optimizer, 1)


@case
def an_optimizers_state_is_read_and_reset():
    model, seen = Net().to(DEVICE), []
    loss_of(model).backward()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5)  # it starts with a state

    def after(step):
        seen.append([optimizer.state[p]["sum"].sum().item() for p in model.parameters()] + [len(optimizer.state)])
        for entry in optimizer.state.values():
            entry["sum"].mul_(0.5)
        optimizer.state[model.table.weight]["sum"] = torch.ones_like(model.table.weight)

    first, momentum = copy.deepcopy(train(model, optimizer, after=after)), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    a, b, c, d = model.blocks[0].parameters()

    def reset(step):
        if step == 0:
            momentum.state.pop(a), momentum.state[b].clear()
            momentum.state[c] = {}
            momentum.state[d].update(momentum_buffer=torch.ones_like(d))
            seen.append(copy.deepcopy(momentum).state_dict()["state"][0])
        if step == 1:
            momentum.state.clear()

    return first, seen, train(model, momentum, after=reset)


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters, together):
        super().__init__(parameters, {"lr": 0.01, "together": together})

    @torch.no_grad()
    def step(self, closure=None, factor=1.0):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            total = sum(p.grad.norm() for p in weights) if group["together"] else 1
            for weight in weights:
                weight.sub_(weight.grad.tanh() / total, alpha=group["lr"] * factor * SCALE)
        return loss


@case
def optimizers_of_its_own_and_closures():
    results = []
    for make in (lambda p: Sign(p, False), lambda p: Sign(p, True), lambda p: torch.optim.LBFGS(p, 0.1, max_iter=2)):
        model, ids = Net().to(DEVICE), batch(2)
        optimizer = make(model.parameters())

        def closure(model=model, optimizer=optimizer, ids=ids):
            optimizer.zero_grad()
            (loss := model(ids).square().mean()).backward()
            return loss

        results.append(([optimizer.step(closure) for _ in range(2)], copy.deepcopy(model.state_dict())))
        if isinstance(optimizer, Sign):
            globals()["SCALE"] = 3.0
            optimizer.step(factor=2.0)
            globals()["SCALE"] = 1.0
            results.append(model.state_dict())
    return results


@case
def a_scaler_skips_an_overflow():
    model, scaler = Net().to(DEVICE), torch.amp.GradScaler(DEVICE, init_scale=4.0)
    optimizer, scales = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True), []
    for step in range(4):
        scaler.scale(loss_of(model)).backward()
        if step == 1:
            model.table.weight.grad[0, 0] = torch.inf
        if step == 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad(set_to_none=step != 2)
        scales.append(scaler.get_scale())
    return scales, model.state_dict()


# Changes to the model


@case
def attributes_variables_and_code_change():
    model, forward = Net().to(DEVICE), Block.forward

    def after(step):
        global SCALE
        if step == 0:
            SCALE, model.blocks[0].gain = 0.5, torch.full((16,), 2.0, device=DEVICE)
        if step == 1:
            model.blocks[0].gain.mul_(0.25)
            model.blocks[1].requires_grad_(False)
        if step == 2:
            Block.forward = lambda self, x: forward(self, x) * 0.9
        if step == 3:
            model.blocks[0].forward = lambda x: 2 * x

    try:
        return train(model, steps=5, after=after)
    finally:
        globals()["SCALE"], Block.forward = 1.0, forward


@case
def a_librarys_code_is_patched():
    from transformers.models.llama import modeling_llama as library

    norm, rotate, model, losses = library.LlamaRMSNorm.forward, library.rotate_half, llama().to(DEVICE), []
    library.LlamaRMSNorm.forward = lambda self, x: 1.5 * norm(self, x)
    try:
        for step in range(3):
            (loss := model(ids := batch(), labels=ids).loss).backward()
            losses.append(loss)
            if step == 1:
                library.rotate_half = lambda x: 50 * rotate(x)
    finally:
        library.LlamaRMSNorm.forward, library.rotate_half = norm, rotate
    return losses, model(ids, labels=ids).loss, {name: p.grad for name, p in model.named_parameters()}


@case
def hooks_see_and_change():
    model, outputs, norms, handles = Net().to(DEVICE), [], [], []

    def after(step):
        if step == 0:
            first = model.blocks[0]
            handles.append(first.register_forward_hook(lambda _, __, out: outputs.append(out.detach().mean())))
            handles.append(first.inner.weight.register_hook(lambda gradient: 3 * gradient))
            handles.append(
                model.blocks[1].register_full_backward_hook(lambda _, __, g: norms.append(g[0].norm().item()))
            )
        if step == 1:
            outputs.append(len(outputs))
        if step == 2:
            for handle in handles:
                handle.remove()

    return train(model, steps=4, after=after), outputs, norms


@case
def gradient_hooks_add_up():
    model, total, norms = Net().to(DEVICE), {"all": 0.0}, collections.defaultdict(list)
    squares = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():

        def hook(gradient, name=name):
            total["all"] += gradient.norm().item()
            norms[name].append(gradient.norm().item())
            squares[name].add_(gradient * gradient)

        weight.register_hook(hook)
    return train(model, steps=2)[0], total, dict(norms), squares


class Slotted:
    __slots__ = ("factor",)


class Dependent(Block):
    def forward(self, x):
        return super().forward(x) * float(os.environ.get("FACTOR", 1)) * self.settings.factor


@case
def the_surroundings_change():
    model, settings, handles = Net(block=Dependent).to(DEVICE), Slotted(), []
    for block in model.blocks:
        block.settings, settings.factor = settings, 1.0

    def after(step):
        os.environ["FACTOR"], settings.factor = ("0.9", 1.0) if step == 0 else ("0.9", 0.8)
        if step == 2:
            halve = lambda module, _, output: output * 0.5 if isinstance(module, Block) else None  # noqa: E731
            handles.append(nn.modules.module.register_module_forward_hook(halve))

    try:
        return train(model, steps=4, after=after)
    finally:
        handles[0].remove()


class Noting(Block):
    def __init__(self, width):
        super().__init__(width)
        self.calls, self.sizes, self.lock = 0, [], threading.Lock()

    def forward(self, x):
        with self.lock:
            self.calls += 1
        self.sizes.append(x.detach().norm().item())
        self.last = x.detach()
        return super().forward(x)


@case
def layers_leave_notes():
    model, seen = Net(block=Noting).to(DEVICE), []
    model.log = tempfile.TemporaryFile("w")  # noqa: SIM115 - it cannot be sent, and no layer uses it

    def after(step):
        seen.append([(block.calls, list(block.sizes), block.last.clone()) for block in model.blocks])
        for block in model.blocks:
            block.sizes.clear()

    return train(model, after=after), seen


class Logging(Block):
    def forward(self, x):
        SEEN.append(x.detach().mean())
        return super().forward(x)


@case
def layers_write_to_a_variable():
    return train(Net(block=Logging).to(DEVICE), steps=2), SEEN


@case
def statistics_dropout_and_parametrizations():
    layers = [layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))]
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 8)), *layers).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model.train()(torch.randn(4, 8).to(DEVICE)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        with torch.inference_mode():
            result = model.eval()(torch.ones(2, 8, device=DEVICE))
    return result, model.state_dict(), torch.rand(1)


# Calls


@case
def generation_and_a_cache_by_hand():
    model, ids = llama().to(DEVICE), batch(2)
    model(ids, labels=ids).loss.backward()
    usual = {"max_new_tokens": 4, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    made = [model.generate(ids, **usual, **more) for more in ({}, {"num_beams": 2}, {"do_sample": True})]
    with torch.no_grad():
        cache = model(ids).past_key_values
        made += [model(ids[:, :1], None, None, own).logits for own in (copy.deepcopy(cache), cache, cache)]
    return made


@case
def hidden_states_are_asked_for():
    first, later, results = llama().to(DEVICE), llama().to(DEVICE), []
    later(batch()).logits.sum().backward()
    for model in (first, later, first, later):
        states = model(batch(), output_hidden_states=True).hidden_states
        sum(state.square().mean() for state in states).backward()
        results.append((states, model.model.embed_tokens.weight.grad.clone()))
    return results


@case
def two_models_train_each_other():
    def mlp(last):
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.Tanh(), nn.Linear(8, last)).to(DEVICE)

    maker, judge = mlp(8), mlp(1)
    optimizers = [torch.optim.SGD(own.parameters(), 0.1) for own in (maker, judge)]
    for _ in range(3):
        made = maker(torch.randn(4, 8).to(DEVICE))
        (judge(made.detach()).mean() - judge(torch.ones(4, 8, device=DEVICE)).mean()).backward()
        optimizers[1].step(), optimizers[1].zero_grad()
        (-judge(made).mean()).backward()
        optimizers[0].step(), optimizers[0].zero_grad(), judge.zero_grad()
    return maker.state_dict(), judge.state_dict()


@case
def forward_is_called_directly_under_autocast():
    model, scale = Net().to(DEVICE), nn.Parameter(torch.ones((), device=DEVICE))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
    for _ in range(2):
        (scale * model.forward(batch())).square().mean().backward()
        clip_grad_norm_([*model.parameters(), scale], 0.1)
        optimizer.step(), optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16):
        return model.state_dict(), scale, str(model(batch()).dtype)


@case
def a_compiled_model():
    return train(torch.compile(Net().to(DEVICE), backend="eager"), steps=2)


class Failing(Block):
    def forward(self, x):
        if len(x) == 3:
            raise KeyError("three rows")
        return super().forward(x)


@case
def an_error_is_caught_and_training_goes_on():
    model = Net(block=Failing).to(DEVICE)
    train(model, steps=1)
    try:
        model(batch(3))
    except KeyError as error:
        return "three rows" in str(error), train(model, steps=1)


@case
def models_in_turn_are_freed():
    earlier, results = [], []
    for _ in range(3):
        model = Net().to(DEVICE)
        results.append(train(model, steps=1)[0])
        gc.collect()
        results.append([reference() is None for reference in earlier])
        earlier.append(weakref.ref(model.head.weight))
    return results


def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


if __name__ == "__main__":
    results = {}
    for name in sys.argv[2:] or CASES:
        print(f"case {name}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        try:
            results[name] = {"result": plain(CASES[name]())}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        torch.save(results, sys.argv[1])
