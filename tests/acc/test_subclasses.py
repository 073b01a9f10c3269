"""Tensors whose class decides what a call does are never taken for plain memory."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map_only

from acc import acc_tracer
from acc.errors import GuardError
from lowering import lower
from tests.support.hazard_harness import module_of


class Halves(torch.Tensor):
    """It stores twice its value, and only the dispatcher hands it a call."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, doubled):
        self = torch.Tensor._make_wrapper_subclass(cls, doubled.shape, dtype=doubled.dtype)
        self.doubled = doubled
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.neg.default):
            return cls(func(args[0].doubled))
        if func is torch.ops.aten.mul_.Tensor:
            func(args[0].doubled, args[1])
            return args[0]
        args, kwargs = tree_map_only(cls, lambda t: t.doubled / 2, (args, kwargs or {}))
        return func(*args, **kwargs)


@pytest.fixture(params=["trace", "lower"])
def build(request):
    with torch.no_grad():
        yield acc_tracer.trace if request.param == "trace" else lower


def test_as_a_weight(build):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).eval()
    model[0].weight = nn.Parameter(Halves(torch.randn(4, 4)), requires_grad=False)
    fast, x = build(model, torch.randn(2, 4)), torch.randn(2, 4)
    torch.testing.assert_close(fast(x), model(x))
    model[0].weight.doubled.mul_(3)
    torch.testing.assert_close(fast(x), model(x))


def test_as_an_input_and_by_its_inner_tensors(build):
    def model(x):
        return torch.cat([x, -x]).sin() + x.doubled.sum() + (-x).doubled.max()

    fast, x = build(model, Halves(torch.randn(3))), Halves(torch.randn(3))
    torch.testing.assert_close(fast(x), model(x))
    with pytest.raises(GuardError, match="Halves"):
        fast(torch.randn(3))


def test_a_write_to_one_is_undone_and_repeated(build):
    model = module_of(lambda self, x: x + self.scale.mul_(2), scale=Halves(torch.full((2,), 2.0)))
    fast = build(model, torch.zeros(2))
    assert [fast(torch.zeros(2))[0].item() for _ in range(2)] == [2, 4]


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_torchaos_weights(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).eval()
    quantization.quantize_(model, getattr(quantization, config)())
    fast = lower(model, torch.randn(2, 32), dynamic_shapes=[{0: Dim("rows")}])
    x = torch.randn(5, 32)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=0)
