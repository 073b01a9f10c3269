"""Models that torch has quantized, run natively."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.export import Dim

from acc import acc_ops, acc_utils
from acc.agreement.float64 import InFloat64
from acc.errors import VerificationError
from lowering import load, lower
from lowering.backends.cpu.converters import whole

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
BATCH = [{0: Dim("n", min=1)}]


@pytest.fixture(autouse=True)
def _fbgemm(monkeypatch):
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("needs fbgemm")
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem, self.relu = nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.ReLU()
        self.depthwise, self.norm = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16)
        self.swish, self.head = nn.Hardswish(), nn.Linear(32, 21)
        self.sum, self.product, self.join = (FloatFunctional() for _ in range(3))
        self.norm.running_mean.uniform_(-1, 1)

    def forward(self, x):
        x = F.max_pool2d(self.relu(self.stem(self.quantize(x))), 2)
        y = self.sum.add(self.swish(self.depthwise(x)), self.norm(x))
        y = self.join.cat([self.product.mul(y, F.hardsigmoid(x)), F.relu6(y)], 1)
        first, second = y.chunk(2, 1)
        y = F.adaptive_avg_pool2d(torch.cat([second, first], 1), 1)
        return self.dequantize(self.head(y.view(y.size(0), -1)))


def calibrated(weights="default_per_channel_qconfig"):
    model = quantization.fuse_modules(Network().eval(), [["stem", "relu"]])
    half_the_range = quantization.MinMaxObserver.with_args(reduce_range=True)
    model.qconfig = getattr(quantization, weights)._replace(activation=half_the_range)
    model = quantization.prepare(model)
    model(torch.randn(16, 3, 12, 12))
    return quantization.convert(model).eval()


def assert_nearly_same(actual, expected, step):
    """A value on the edge of two steps may fall on either."""
    steps = ((actual - expected) / step).round().abs()
    assert expected.unique().numel() > 10
    assert steps.max() <= 1 and steps.mean() < 0.05


@pytest.mark.parametrize("weights", ["default_qconfig", "default_per_channel_qconfig"])
@torch.no_grad()
def test_a_calibrated_network_is_one_program_and_can_be_saved(weights, tmp_path):
    model, x = calibrated(weights), torch.randn(9, 3, 12, 12)
    lowered = lower(model, x[:2], backend="cpu", dynamic_shapes=BATCH, fallback=False)
    assert len(lowered.report.partitions) == 1
    assert_nearly_same(lowered(x), model(x), model.head.scale)
    lowered.save(tmp_path / "model.acc")
    assert torch.equal(load(tmp_path / "model.acc")(x), lowered(x))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
@torch.no_grad()
def test_dynamic_layers_find_a_scale_on_each_call(dtype, tmp_path):
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(37, 21)).eval(), dtype=dtype)
    x = torch.randn(7, 3, 37)
    lower(model, x[:2], backend="cpu", dynamic_shapes=BATCH, fallback=False).save(tmp_path / "m")
    lowered = load(tmp_path / "m")
    for each in (x, x[:1] * 900, x.abs(), -x.abs(), x * 1e-4, x * 0):
        torch.testing.assert_close(lowered(each), model(each), rtol=1e-5, atol=2e-4)


@torch.no_grad()
def test_float64_shows_how_far_dynamic_layers_drift():
    layers = (each for _ in range(4) for each in (nn.Linear(256, 256), nn.LayerNorm(256)))
    model, x = quantization.quantize_dynamic(nn.Sequential(*layers).eval()), torch.randn(999, 256)
    with InFloat64(shake=1e-5):
        wide = model(x)
    assert 1e-3 < (wide - model(x)).abs().max() < 1


def test_sums_of_extreme_codes_do_not_saturate():
    ends = torch.tensor([[-128.0], [127]]).repeat(1, 64)
    weight = torch.quantize_per_tensor(ends, 1, 0, torch.qint8)

    def model(x):
        codes = torch.quantize_per_tensor(x, 1, 0, torch.quint8)
        out = acc_utils.build_raw_tensor_meta(qparams={"scale": 2.0**14, "zero_point": 128})
        return acc_ops.quantized_linear(input=codes, weight=weight, bias=None, acc_out_ty=out)

    x = torch.full((1, 64), 255.0)
    result = lower(model, x, backend="cpu", fallback=False, verify=False)(x)
    assert result.int_repr().tolist() == [[0, 255]] and result.q_scale() == 2.0**14


def test_pytorch_gets_quantized_tensors_for_the_ops_that_it_runs():
    scale, zero = torch.tensor(0.05), torch.tensor(60)

    def model(x):
        codes = torch.quantize_per_tensor(x, scale, zero, torch.quint8).relu()
        return torch.ops.quantized.add(F.leaky_relu(codes), codes, 0.11, 3).dequantize()

    x = torch.randn(5, 9)
    assert torch.equal(lower(model, x, backend="cpu")(x * 2), model(x * 2))


def test_a_wrong_integer_kernel_is_caught(monkeypatch):
    sums = whole.whole_sums

    def unsigned(b, input, weight, zero, **window):
        wrong = b.derived(weight.shape, weight.dtype, torch.relu, weight)
        return sums(b, input, wrong, zero, **window)

    monkeypatch.setattr(whole, "whole_sums", unsigned)
    with pytest.raises(VerificationError):
        lower(calibrated(), torch.randn(2, 3, 12, 12), backend="cpu")


def test_a_quantized_buffer_that_takes_another_scale():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gate", self.quantized(torch.rand(4, 8), 0.1))

        def quantized(self, x, scale):
            return torch.quantize_per_tensor(x, scale, 3, torch.quint8)

        def forward(self, x):
            return torch.ops.quantized.mul(self.quantized(x, 0.05), self.gate, 0.02, 5).dequantize()

    model, x = Gate().eval(), torch.rand(4, 8)
    lowered = lower(model, [x], backend="cpu")
    model.gate.copy_(model.quantized(torch.rand(4, 8), 0.01))
    torch.testing.assert_close(lowered(x), model(x))
