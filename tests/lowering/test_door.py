"""Only real, plain memory reaches native code, and a call may spell out its defaults."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from acc.errors import GuardError, TraceError, UsageError
from lowering import load, lower, optimize, stats


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval().requires_grad_(False)


def freed(x):
    x = torch.cat([x, x])[2:]
    x.untyped_storage().resize_(0)
    return x


def with_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


USES = {
    "a zero tensor": lambda f, x: f(torch._efficientzerotensor(x.shape)),
    "a TwoTensor": lambda f, x: f(TwoTensor(x, x + 1)).b,
    "torch.vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "torch.func": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "functionalized": lambda f, x: torch.func.functionalize(f)(x),
    "a tangent": with_tangent,
    "torch.jit.trace": lambda f, x: torch.jit.trace(f, x)(-x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("what", USES)
def test_a_lowered_module_refuses_by_name(model, what):
    x = torch.randn(2, 8)
    with pytest.raises((GuardError, UsageError), match=what):
        USES[what](lower(model, x), x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("what", USES)
def test_an_optimized_model_leaves_the_call_to_eager(model, what):
    x = torch.randn(2, 8)
    expected = USES[what](model, x)
    optimize(model)(x)
    assert stats(model).native_calls == 1
    assert_close(USES[what](model, x), expected)


def test_a_tensor_with_no_memory_is_refused(model):
    fast = lower(model, x := torch.randn(2, 8))
    with pytest.raises(GuardError, match="freed"):
        fast(freed(x))
    with FakeTensorMode(allow_non_fake_inputs=True):
        with pytest.raises(GuardError, match="FakeTensor"):
            fast(torch.empty(2, 8))
        with pytest.raises(UsageError, match="FakeTensorMode"):
            fast(x)


@pytest.mark.parametrize("wrap", [lambda model: lower(model, torch.randn(2, 8)), optimize])
def test_make_fx_sees_the_ops(model, wrap):
    x = torch.randn(2, 8)
    expected = model(-x)
    assert_close(make_fx(wrap(model))(x)(-x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_tracers_see_through_an_optimized_model(model):
    x = torch.randn(2, 8)
    expected = model(x)
    optimize(model)(x)
    assert_close(torch.fx.symbolic_trace(nn.Sequential(model))(x), expected)
    assert_close(torch.jit.script(model)(x), expected)
    assert_close(torch.export.export(model, (-x,)).module()(x), expected)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    assert_close(lower(model, -x, fallback=False)(x), expected)
    assert stats(model).modules[0].builds == 1


def copies(fast, tmp_path):
    fast.save(tmp_path / "m.acc")
    return load(tmp_path / "m.acc"), pickle.loads(pickle.dumps(fast)), fast


def test_a_keyword_may_be_passed_with_its_default(tmp_path):
    def model(x, act=torch.relu, **options):
        return act(x) / options.get("temperature", 2.0) + options.get("shift", 0)

    x = torch.randn(3)
    for fast in copies(lower(model, x), tmp_path):
        assert_close(fast(x, act=torch.relu, temperature=2.0, shift=0), model(x))
        for other in ({"temperature": 3.0}, {"shift": 1}, {"act": torch.tanh}):
            with pytest.raises(GuardError):
                fast(x, **other)


def test_a_library_may_pass_its_usual_keywords(tmp_path):
    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=32)
    model, x = transformers.BertModel(config).eval(), torch.randint(99, (2, 5))
    usual = {"return_dict": True, "output_attentions": False, "output_hidden_states": None}
    for fast in copies(lower(model, x), tmp_path):
        assert_close(fast(x, **usual)[0], model(x)[0])
        for other in ({"return_dict": False}, {"output_hidden_states": True}):
            with pytest.raises(GuardError):
                fast(x, **other)


def test_a_tensor_subclass_made_in_forward_is_refused_by_name():
    def model(q, k):
        return F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7))

    sample = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    with pytest.raises(TraceError, match=r"(?s)tensor subclass.*causal_lower_right"):
        lower(model, sample)
    assert_close(optimize(model)(*sample), model(*sample))
    with pytest.raises(RuntimeError) as caught:
        lower(torch.mm, sample)
    assert not isinstance(caught.value, TraceError)


@pytest.mark.filterwarnings("ignore:a global hook")
def test_a_lowered_module_stays_native_under_a_mode_that_only_watches(model):
    fast = lower(model, x := torch.randn(2, 8))
    with FlopCounterMode(display=False) as counter:
        result = fast(x)
    assert counter.get_total_flops() == 0
    assert_close(result, model(x))
