"""A traced module is called as the model was, and refuses a call that its graph cannot serve."""

import dataclasses
import inspect
import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from acc import acc_tracer
from acc.errors import GuardError, TraceError, UsageError
from tests.support.hazard_harness import module_of
from tests.support.tracing import assert_like_eager, checked_trace, line_of, op_names


def scaled(x, bias=None, *rest, gain=2, **extra):
    return sum((x * gain, *rest, *extra.values()), 0 if bias is None else bias)


def test_any_form_of_the_same_call_is_served():
    x, bias = torch.randn(2, 3)
    traced = acc_tracer.trace(scaled, [x], sample_kwargs={"bias": bias})
    for _ in range(2):  # the second time, from what the first learned of each form
        assert_like_eager(traced, scaled, x, bias)
        assert_like_eager(traced, scaled, bias=x, x=bias)
        assert_like_eager(traced, scaled, x, gain=2, bias=bias)
    assert inspect.signature(traced.forward) == inspect.signature(scaled)


def test_variadic_arguments():
    x = torch.randn(3)
    traced = checked_trace(scaled, x, None, x, x, sample_kwargs={"shift": x})
    with pytest.raises(GuardError, match="extra arguments"):
        traced(x, None, x, shift=x)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    features: dict
    steps: int = 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            Batch({"ids": [torch.ones(2).long()]}),
            r"\['ids'\]\[0\] .* torch.float32, .* torch.int64",
        ),
        (Batch({"ids": [torch.ones(2, 2)]}), "rank 1, and now has 2"),
        (Batch({"ids": [np.ones(2)]}), "type Tensor, and now has ndarray"),
        (Batch({"ids": [None]}), "type Tensor, and now has NoneType"),
        (Batch({"ids": [torch.ones(2, device="meta")]}), "device cpu, and now has meta"),
        (Batch({"ids": []}), "length 1, and now has 0"),
        (Batch({"id": [torch.ones(2)]}), r"keys \['ids'\], and now has \['id'\]"),
        (Batch({"ids": [torch.ones(2)]}, 3), r"batch\.steps .* value 1, and now has 3"),
    ],
)
def test_a_guard_on_the_call_names_the_argument_and_both_values(batch, message):
    def model(batch):
        return Batch({"out": batch.features["ids"][0] * batch.steps})

    traced = checked_trace(model, Batch({"ids": [torch.ones(2)]}))
    with pytest.raises(GuardError, match=message) as caught:
        traced(batch)
    assert caught.value.at.line == line_of(model, "def model")


def test_a_call_that_does_not_fit_the_signature():
    with pytest.raises(UsageError, match="missing a required argument: 'x'"):
        acc_tracer.trace(scaled, torch.ones(2))(gain=2)


def test_a_guard_on_a_size_names_the_line_and_both_values():
    def model(x):
        for row in range(x.shape[0]):
            x = x + row
        return x

    traced = checked_trace(model, torch.ones(2, 3))
    assert_like_eager(traced, model, torch.ones(2, 7))
    with pytest.raises(GuardError, match="was 2 when traced and is 5 now") as caught:
        traced(torch.ones(5, 3))
    assert f"{__file__}:{line_of(model, 'for row')}" in str(caught.value)


def test_sizes_that_python_does_not_decide_from_stay_free(capsys):
    def model(x):
        print(f"{x.shape} {x.size(0)}", x)
        return x.view(len(x), x.numel() // x.size(0)) / x.shape[-1] ** 0.5

    traced = checked_trace(model, torch.ones(2, 3, 4))
    assert capsys.readouterr().out.startswith("torch.Size([2, 3, 4]) 2")
    assert "guard" not in op_names(traced)
    assert_like_eager(traced, model, torch.randn(5, 1, 9))


def test_an_attribute_of_an_input_is_seen_and_guarded():
    x = torch.ones(2)
    x.gain = 3
    traced = acc_tracer.trace(lambda x: x * getattr(x, "gain", 1), x)
    assert traced(x).tolist() == [3, 3]
    with pytest.raises(GuardError, match="gain"):
        traced(torch.ones(2))


def test_hooks_with_keywords_and_global_hooks_take_effect():
    model = nn.Sequential(nn.Linear(3, 3)).eval()
    model[0].register_forward_pre_hook(
        lambda _, args, kwargs: ((), {"input": args[0] * 2}), with_kwargs=True
    )
    handle = nn.modules.module.register_module_forward_hook(
        lambda module, args, out: out + 1 if isinstance(module, nn.Linear) else out
    )
    try:
        checked_trace(model, torch.randn(2, 3))
    finally:
        handle.remove()


def test_a_hook_that_collects_outputs_goes_on_collecting():
    seen, model = [], nn.Sequential(nn.Tanh(), nn.ReLU()).eval()
    model[0].register_forward_hook(lambda _, args, out: seen.append(out))
    traced = acc_tracer.trace(model, torch.randn(3))
    inputs = list(torch.randn(2, 3))
    for x in inputs:
        traced(x)
    torch.testing.assert_close(seen, [x.tanh() for x in inputs])


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_parametrized_weight_follows_its_parameters(wrap):
    model = wrap(nn.Linear(4, 4)).eval()
    traced = checked_trace(model, torch.randn(2, 4))
    for parameter in model.parameters():
        parameter.data.add_(torch.rand_like(parameter).tril() / 4 if parameter.dim() > 1 else 1)
    assert_like_eager(traced, model, torch.randn(2, 4))


def test_autocast_around_the_call_is_recorded_and_guarded():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1), nn.PReLU(), nn.Linear(4, 2)).eval()
    x = torch.randn(2, 4)
    plain = acc_tracer.trace(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        low = checked_trace(model, x)
        assert low(x).dtype == torch.bfloat16
        with pytest.raises(GuardError, match="autocast"):
            plain(x)
    with pytest.raises(GuardError, match="autocast"):
        low(x)


def test_autocast_reaches_unknown_functions_and_leaf_modules():
    @torch.autocast("cpu", torch.bfloat16)
    def forward(self, x):
        return torch.addbmm(x, x[None], x[None]), self.fc(x)

    model = module_of(forward, fc=nn.Linear(3, 3))
    checked_trace(model, torch.randn(3, 3), leaf_module_list=[nn.Linear])


def test_a_counter_that_is_never_read_goes_on_counting():
    def forward(self, x):
        self.calls += 1
        return x.relu()

    model = module_of(forward, calls=10)
    traced = acc_tracer.trace(model, torch.ones(2))
    for expected in (11, 12):
        traced(torch.ones(2))
        assert model.calls == expected


def test_a_guard_on_state_names_the_write():
    def forward(self, x):
        self.step += 1
        return x * self.step

    traced = acc_tracer.trace(module_of(forward, step=0), torch.ones(2))
    traced(torch.ones(2))
    with pytest.raises(GuardError, match=r"self\.step.* value 0, and now has 1") as caught:
        traced(torch.ones(2))
    assert caught.value.at.line == line_of(forward, "+= 1")


def test_the_users_code_is_not_told_that_it_is_being_compiled():
    checked_trace(lambda x: x + torch.compiler.is_compiling(), torch.ones(2))


def on_another_thread(self, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * 2))
    thread.start()
    thread.join()
    return results[0] + 1


def catches_everything(self, x):
    try:
        return x * float(x.numpy().sum())
    except Exception:
        return x


def gradient(self, x):
    with torch.enable_grad():
        return torch.autograd.grad(x.requires_grad_().sin().sum(), x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: torch.from_numpy(x.numpy() * 2), "out of torch"),
        (lambda self, x: x * float(np.sum(np.asarray(x + 1))), "out of torch"),
        (catches_everything, "out of torch"),
        (lambda self, x: x * random.random(), "random generator"),
        (lambda self, x: x * np.random.rand(), "random generator"),
        (lambda self, x: x * self.python.random(), "random generator"),
        (lambda self, x: x * self.numpy.random(), "random generator"),
        (lambda self, x: x * np.random.default_rng().random(), "no seed"),
        (lambda self, x: x * next(self.steps), "iterator"),
        (lambda self, x: (row * 2 for row in [x]), "generator"),
        (lambda self, x: x.apply_(abs), "takes a function"),
        (on_another_thread, "another thread"),
        (gradient, "gradients"),
    ],
)
def test_what_a_graph_cannot_reproduce_is_refused(forward, message):
    state = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    model = module_of(forward, steps=itertools.count(), **state)
    with pytest.raises(TraceError, match=message) as caught:
        acc_tracer.trace(model, torch.ones(2))
    assert caught.value.at.file == __file__
    assert next(model.steps) == 0
    assert model.python.random() == random.Random(0).random()
    assert model.numpy.random() == np.random.default_rng(0).random()
