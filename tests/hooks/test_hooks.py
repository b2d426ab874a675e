"""`swaprt.hooks`, with no distributed job."""

import concurrent.futures
import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from nets import Net, mse, pairs
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from swaprt.hooks import ParamOpHook, on_gradients, on_optimizer_step, on_phases, use_param_hooks

PHASES = "forward_begin", "forward_end", "backward_begin", "backward_end"


def logging(log, label=""):
    return {phase: lambda _, index, phase=phase: log.append(f"{label}{phase} {index}") for phase in PHASES}


def test_interleaved_passes_keep_their_own_indices():
    net, other, log = Net(), Net(), []
    with on_phases(net, **logging(log)) as handle, on_phases(other, **logging(log, "other ")):
        losses = [mse(net, pairs()), mse(other, pairs()), mse(net, pairs())]
        assert log[:2] + log[4:] == ["forward_begin 0", "forward_end 0", "forward_begin 1", "forward_end 1"]
        handle.reset()
        losses.append(mse(net, pairs()))
        log.clear()
        losses[0].backward()
        sum(losses[1:]).backward()
    order = [("", 0), ("", 0), ("", 1), ("other ", 0)]
    assert log == [f"{label}backward_{edge} {index}" for label, index in order for edge in ("begin", "end")]


def test_backward_of_a_layer_ends_with_its_gradients_ready_and_before_the_layer_below():
    net, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(inplace=True)), []

    def note(module, _):
        seen.append([layer.weight.grad is not None for layer in net[::2]])

    for layer in net[::2]:
        on_phases(layer, backward_begin=note, backward_end=note)
    net(torch.randn(2, 3, 4)).sum().backward()
    assert seen == [[False, False], [False, True], [False, True], [True, True]]


def test_a_recomputation_in_another_thread_ends_no_outer_pass():
    """Autograd runs a GPU's backward in a thread of its own, which numbers its nodes from zero."""
    net, log = Net(lambda net, x: checkpoint(net.blocks[0], x, use_reentrant=True)), []
    with on_phases(net, **logging(log)), on_phases(net.blocks[0], **logging(log, "inner ")):
        with on_phases(net.first, **logging(log, "first ")), concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(mse(net, pairs()).backward).result(60)
    assert [entry for entry in log if "backward_end" in entry] == [
        "inner backward_end 1",
        "first backward_end 0",
        "backward_end 0",
    ]


def test_optimizer_hooks():
    weights = [nn.Parameter(torch.ones(())) for _ in range(2)]
    optimizers, seen = [torch.optim.SGD([weight], lr=1.0) for weight in weights], []
    sum(weights).backward()
    with on_optimizer_step(optimizers, lambda o: seen.append((o, o.param_groups[0]["params"][0].item())) or 5):
        for optimizer in optimizers:
            optimizer.step()
    optimizers[0].step()
    assert seen == [(optimizer, 1.0) for optimizer in optimizers]


class Noting(ParamOpHook):
    def __init__(self, model):
        self.names, self.log = {id(p): name for name, p in model.named_parameters()}, []
        for phase in ("pre_forward", "post_forward", "pre_backward", "post_backward"):
            setattr(self, phase, lambda params, phase=phase: self.note(phase, params))

    def note(self, phase, params):
        assert all(p.abs().sum() > 0 for p in params)  # a hook's own operations are not observed
        self.log.append((phase, *(self.names[id(p)] for p in params)))


def test_parameter_hooks_follow_each_operation_also_outside_its_module():
    layer = nn.Linear(4, 4)
    hook = Noting(layer)
    with use_param_hooks(hook):
        loss = F.linear(layer(torch.randn(2, 4)).relu_(), layer.weight).sum() * layer.weight.shape[0]
    loss.backward()
    operations = [("weight", "bias"), ("weight",)]
    forward = [(f"{edge}_forward", *names) for names in operations for edge in ("pre", "post")]
    assert hook.log == forward + [
        (f"{edge}_backward", *names) for names in operations[::-1] for edge in ("pre", "post")
    ]


def test_parameter_hooks_inside_a_reentrant_checkpoint():
    def hooked(x):
        with use_param_hooks(hook):
            return layer(x)

    layer = nn.Linear(4, 4)
    hook = Noting(layer)
    checkpoint(hooked, torch.ones(4, requires_grad=True), use_reentrant=True).sum().backward()
    assert [entry[0] for entry in hook.log] == ["pre_forward", "post_forward"] * 2 + ["pre_backward", "post_backward"]


def test_inner_parameter_hooks_replace_outer_ones():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    outer, inner = Noting(layer), Noting(layer)
    with use_param_hooks(outer):
        with use_param_hooks(inner):
            layer(x)
            with use_param_hooks():
                layer(x)
        layer(x), layer(x)
    layer(x)
    assert (len(outer.log), len(inner.log)) == (4, 2)


class Nested(nn.Module):
    def forward(self, x, ids, *, extra, label):
        x.mul_(2)
        return {"a": x * extra["scale"], "more": [x + ids, label, ids]}


def test_gradient_hooks_on_nested_values_and_in_place_operations():
    module, seen = Nested(), {}
    leaf, scale = torch.ones(2, requires_grad=True), torch.full((2,), 3.0, requires_grad=True)

    def outputs(_, gradients):
        seen["outputs"] = copy.deepcopy(gradients)
        return gradients | {"a": gradients["a"] * 10}

    def inputs(_, gradients):
        seen["inputs"] = args, kwargs = gradients
        return args, kwargs | {"extra": {"scale": torch.zeros(2)}}

    with on_gradients(module, outputs=outputs, inputs=inputs):
        x = leaf * 1
        out = module(x, torch.arange(2), extra={"scale": scale}, label="text")
        assert x.tolist() == [2, 2] and out["more"][1] == "text"
        out["a"].mul_(5).sum().backward()
    assert_close(seen["outputs"], {"a": torch.full((2,), 5.0), "more": [None, None, None]})
    assert_close(
        seen["inputs"], ((torch.full((2,), 300.0), None), {"extra": {"scale": torch.full((2,), 100.0)}, "label": None})
    )
    assert leaf.grad.tolist() == [300, 300] and scale.grad.tolist() == [0, 0]


def test_input_hook_when_no_input_needs_a_gradient():
    layer, seen = nn.Linear(2, 2), []
    with on_gradients(layer, inputs=lambda _, gradients: seen.append(gradients)):
        layer(torch.ones(2)).sum().backward()
    assert seen == [((None,), {})]


def test_a_hooked_module_changes_the_callers_own_containers():
    class Popping(nn.Module):
        def forward(self, x, skips, notes):
            notes["seen"] = True
            return x * skips.pop()

    module, leaf, seen = Popping(), torch.tensor(3.0, requires_grad=True), []
    skips, notes = [kept := leaf + 1, leaf + 2], {"leaf": leaf}
    with on_gradients(module, inputs=lambda _, gradients: seen.append(gradients[0])):
        module(leaf, skips, notes).backward()
    assert len(skips) == 1 and skips[0] is kept and notes["leaf"] is leaf and notes["seen"] and leaf.grad == 8
    assert seen == [(5, [None, 3], {"leaf": 5})]


def test_an_output_that_is_an_object():
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0)

    policy, log = Policy(2, 2), []
    with on_phases(policy, **logging(log)), on_gradients(policy, inputs=lambda *_: log.append("inputs")):
        policy(torch.ones(2)).rsample().sum().backward()
    assert sorted(log) == sorted(["inputs", *(f"{phase} 0" for phase in PHASES)])
    with on_gradients(policy, outputs=print), pytest.warns(UserWarning, match="cannot fire"):
        policy(torch.ones(2))


def test_hooks_fire_inside_a_compiled_model():
    net, log = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)), []
    with on_phases(net[2], **logging(log)), on_gradients(net[0], outputs=lambda _, gradient: gradient * 0):
        torch.compile(net, backend="eager")(torch.ones(2)).sum().backward()
    assert log == [f"{phase} 0" for phase in PHASES] and not net[0].weight.grad.any()
    assert not net[2]._forward_hooks_with_kwargs


def test_every_beginning_has_an_end_and_transposes_are_operations():
    layer, log = nn.Linear(4, 4), []
    hook = Noting(layer)
    with on_phases(layer, **logging(log)), use_param_hooks(hook):
        with pytest.raises(RuntimeError, match="shapes"):
            layer(torch.ones(1, 3))
        torch.ones(4) @ layer.weight.T
    assert log == ["forward_begin 0", "forward_end 0"]
    assert [entry[0] for entry in hook.log] == ["pre_forward", "post_forward"] * 2


def test_a_backward_that_raises_keeps_no_activations_and_a_retained_graph_runs_again():
    layer, log = nn.Linear(2, 2), []
    with on_phases(layer, **logging(log)):
        x = torch.ones(2, requires_grad=True).exp()
        loss, saved = layer(x).sum(), weakref.ref(x.untyped_storage())
        for _ in range(2):
            loss.backward(retain_graph=True)
        with layer.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            loss.backward()
    del x, loss
    torch.ones((), requires_grad=True).exp().backward()  # only this clears autograd's own queue
    gc.collect()
    assert saved() is None and log[2:] == ["backward_begin 0", "backward_end 0"] * 2 + ["backward_begin 0"]


def test_removal_leaves_nothing():
    net, log = Net(), []
    before = dict(vars(net))
    handles = [on_phases(net, **logging(log)), on_gradients(net, outputs=lambda *_: log.append("late"))]
    loss = mse(net, pairs())
    for handle in handles * 2:
        handle.remove()
    log.clear()
    loss.backward()
    assert not log and vars(net) == before
    reference = weakref.ref(net)
    del net, loss, before
    assert reference() is None


def test_copies_work_and_say_that_hooks_stay_behind():
    net, log, file = Net(), [], io.BytesIO()
    with on_phases(net.first, **logging(log)):
        with pytest.warns(UserWarning, match="not copied or saved"):
            twin = copy.deepcopy(net)
        with pytest.warns(UserWarning, match="not copied or saved"):
            torch.save(net, file)
        x = pairs()[0]
        assert_close(twin(x), net(x))
    assert len(log) == 2 and b"swaprt." not in file.getvalue()
    with on_phases(twin.first, **logging(log)):
        twin(x)
    assert len(log) == 4


def test_memory_is_flat():
    layer, x = nn.Sequential(nn.Linear(2, 2), nn.Identity(), nn.Linear(2, 2)), torch.ones(2, requires_grad=True)
    for module in (layer, *layer):
        on_phases(module, **dict.fromkeys(PHASES, lambda *_: None))
        on_gradients(module, outputs=lambda *_: None, inputs=lambda *_: None)

    class Following(ParamOpHook):
        def pre_backward(self, params):
            pass

    def objects_after(steps):
        for step in range(steps):
            with use_param_hooks(Following()):
                loss = layer(x).sum()
            if step % 2:
                loss.backward()
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(10) + 50 > objects_after(1000)
