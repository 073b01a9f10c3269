"""Folding and recognition in float16 and bfloat16, and the alignment of merged layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc import acc_tracer
from acc.errors import VerificationError
from lowering import assert_agrees, lower
from passes import default_pipeline
from tests.support.graphs import calls_in, ops_in, optimized, weight

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
GAIN, SDPA = weight(8), "scaled_dot_product_attention"


@torch.no_grad()
def rewritten(model, *inputs):
    module = default_pipeline().run(acc_tracer.trace(model, list(inputs)))
    assert_agrees(model, module, [list(inputs)])
    return module


def conv_and_norm():
    model = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)).eval()
    model[1].running_var.uniform_(0.5, 2)
    model[1].running_mean.normal_()
    return model.requires_grad_(False)


@halves
@pytest.mark.parametrize("norm_stays_wide", [False, True])
def test_batch_norms_fold_in_float32_and_round_once(dtype, norm_stays_wide):
    model = nn.Sequential(*conv_and_norm(), conv_and_norm()[1]).to(dtype)
    model[1:].to(torch.float32 if norm_stays_wide else dtype)
    for norm in model[1:]:
        norm.running_mean.zero_()
    one_hot = torch.eye(4, dtype=dtype).view(4, 4, 1, 1)
    module = rewritten(model, one_hot)
    scales = [(norm.running_var.float() + norm.eps).rsqrt() for norm in model[1:]]
    folded = model[0].weight.view(4, 4).T.float() * scales[0] * scales[1]
    assert ops_in(module) == "conv2d"
    assert torch.equal(module(one_hot).view(4, 4), folded.to(dtype))


def test_a_fold_that_overflows_is_reported():
    model, x = conv_and_norm(), weight(1, 4, 2, 2).half() / 1000
    model[0].weight.fill_(300)
    model[1].running_var.zero_()
    assert model.half()(x).isfinite().all()
    with pytest.raises(VerificationError):
        lower(model, x, backend="reference")


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.float16, "linear mul mul"), (torch.bfloat16, "linear")]
)
def test_other_scales_fold_only_where_the_range_is_float32s(dtype, expected):
    w, gain = weight(8, 8, dtype=dtype) / 100, GAIN.to(dtype) / 1000
    x = weight(2, 8, dtype=dtype) * 1000
    assert ops_in(rewritten(lambda x: F.linear(x, w) * gain * 0.01, x)) == expected


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def shares(x):
    return x @ x.mT / math.sqrt(8)


CASES = {
    "silu": ("silu", lambda x, g: x * x.sigmoid()),
    "gelu": ("gelu", lambda x, g: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    "gelu by tanh": (
        "gelu",
        lambda x, g: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "a norm between casts": ("rms_norm", lambda x, g: g * rms(x.float()).to(x.dtype)),
    "a norm with a widened weight": (
        "layer_norm",
        lambda x, g: F.layer_norm(x.float(), [8], g.float()).to(x.dtype),
    ),
    "a norm with a wide weight": (
        "to_dtype rms_norm to_dtype",
        lambda x, g: (GAIN * rms(x.float())).to(x.dtype),
    ),
    "a norm in half arithmetic": ("mul mean add rsqrt mul", lambda x, g: rms(x)),
    "attention": (SDPA, lambda x, g: shares(x).softmax(-1) @ x),
    "a wide softmax": (SDPA, lambda x, g: shares(x).softmax(-1, torch.float32).to(x.dtype) @ x),
    "widened scores": (SDPA, lambda x, g: shares(x).float().softmax(-1).type_as(x) @ x),
    "a product that fits only when scaled": (
        f"mul {SDPA}",
        lambda x, g: (((y := x * 200) / 4096) @ y.mT).softmax(-1) @ x,
    ),
}


@halves
@pytest.mark.parametrize("name", CASES)
def test_what_is_recognized(name, dtype):
    (expected, function), gain = CASES[name], GAIN.to(dtype)
    assert ops_in(rewritten(lambda x: function(x, gain), weight(2, 5, 8, dtype=dtype))) == expected


def test_each_merged_layer_starts_on_16_bytes():
    weights = [weight(outputs, 6) for outputs in (12, 16, 3)]
    module = optimized(lambda x: sum(F.linear(x, w, w[:, 0]).sum(1) for w in weights), (2, 6))
    merged, *parts = calls_in(module)[:4]
    assert merged.meta["tensor_meta"].shape == (2, 40)
    assert [part.kwargs["start"] for part in parts] == [0, 16, 32]
