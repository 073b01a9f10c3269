"""Quantized ops, with calibrated scales and real weights. Results must be eager's exactly."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

from acc import acc_ops, acc_tracer, acc_utils
from tests.support.tracing import op_names

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.relu = nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=2), nn.ReLU()
        self.norm, self.fc = nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.sum, self.product = (torch.ao.nn.quantized.FloatFunctional() for _ in range(2))
        self.norm.running_mean.uniform_(-1, 1)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        h = self.relu(self.conv(self.quantize(x)))
        h = self.product.mul(self.sum.add_relu(h, self.norm(h)), h)
        return self.dequantize(self.fc(h))


@pytest.mark.parametrize("weights", ["default_qconfig", "default_per_channel_qconfig"])
@torch.no_grad()
def test_a_calibrated_network(weights):
    model = quantization.fuse_modules(Network().eval(), [["conv", "relu"]])
    model.qconfig = getattr(quantization, weights)
    model = quantization.prepare(model)
    model(torch.randn(16, 4, 8, 8))
    model = quantization.convert(model).eval()
    traced = acc_tracer.trace(model, torch.randn(2, 4, 8, 8))
    layers = "conv2d batch_norm2d add mul linear".split()
    assert [n for n in op_names(traced) if n.startswith("quantized_")] == [
        f"quantized_{name}" for name in layers
    ]
    x = torch.randn(3, 4, 8, 8)
    assert model(x).unique().numel() > 10
    assert torch.equal(traced(x), model(x))


def test_a_dynamically_quantized_layer_still_runs():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3), nn.Tanh()).eval())
    traced, x = acc_tracer.trace(model, torch.randn(2, 4)), torch.randn(5, 4) * 9
    assert torch.equal(traced(x), model(x))


def test_a_scale_computed_from_the_input_is_not_frozen():
    def model(x):
        q = torch.quantize_per_tensor(x, x.abs().max().item() / 127, 0, torch.qint8)
        return torch.ops.quantized.add(q, q, q.q_scale() * 2, 0).dequantize()

    traced, x = acc_tracer.trace(model, torch.randn(9)), torch.randn(9) * 50
    assert torch.equal(traced(x), model(x))


def test_rescaling():
    q = torch.quantize_per_tensor(torch.randn(2, 5), 0.05, 3, torch.qint8)
    scales, zeros = torch.tensor([0.1, 0.02]), torch.tensor([1, 7])

    def model(q):
        whole = {"scale": 0.1, "zero_point": 60}
        rows = {"scale": scales, "zero_point": zeros, "axis": 0}
        whole, rows = (
            acc_utils.build_raw_tensor_meta(dtype=torch.quint8, qparams=p) for p in (whole, rows)
        )
        return (
            acc_ops.rescale_quantize_per_tensor(input=q, acc_out_ty=whole),
            acc_ops.rescale_quantize_per_channel(input=q, acc_out_ty=rows),
        )

    whole, rows = acc_tracer.trace(model, q)(q)
    real = q.dequantize()
    assert torch.equal(whole, torch.quantize_per_tensor(real, 0.1, 60, torch.quint8))
    assert torch.equal(rows, torch.quantize_per_channel(real, scales, zeros, 0, torch.quint8))


@pytest.mark.parametrize("width", ["byte", "4bit"])
def test_rowwise_embedding_bags(width):
    table = getattr(torch.ops.quantized, f"embedding_bag_{width}_prepack")(torch.randn(10, 8))
    name = f"embedding_bag_{width}_rowwise_offsets"

    def model(indices, offsets, shares):
        bag = getattr(torch.ops.quantized, name)
        return bag(table, indices, offsets, per_sample_weights=shares)

    traced = acc_tracer.trace(model, [torch.arange(4), torch.tensor([0, 2]), torch.rand(4)])
    args = (torch.randint(10, (7,)), torch.tensor([0, 1, 5]), torch.rand(7))
    assert op_names(traced) == [name]
    assert torch.equal(traced(*args), model(*args))


def test_a_linear_layer_with_no_inputs_gives_its_bias():
    x = torch.quantize_per_tensor(torch.ones(18, 0), 0.25, 64, torch.quint8)
    weight, bias = (
        torch.quantize_per_tensor(torch.ones(3, 0), 0.5, 0, torch.qint8),
        torch.arange(3.0),
    )
    out = acc_utils.build_raw_tensor_meta(qparams={"scale": 0.5, "zero_point": 100})
    result = acc_ops.quantized_linear(input=x, weight=weight, bias=bias, acc_out_ty=out)
    assert torch.equal(result.dequantize(), bias.expand(18, 3))


def test_a_scale_that_the_model_computes_is_not_frozen():
    def model(x):
        codes = torch.quantize_per_tensor(x, 0.1, 128, torch.quint8)
        return torch.ops.quantized.add(codes, codes, x.abs().max() / 60, 128).dequantize()

    x = torch.randn(5, 9)
    assert torch.equal(acc_tracer.trace(model, x)(x * 3), model(x * 3))


def test_a_weight_that_the_model_packs_is_not_frozen():
    def model(x):
        weight = torch.quantize_per_tensor(x, 0.05, 0, torch.qint8)
        return torch.ops.quantized.linear_dynamic(x, torch.ops.quantized.linear_prepack(weight))

    x = torch.randn(5, 9)
    assert torch.equal(acc_tracer.trace(model, x)(-x.flip(0)), model(-x.flip(0)))
