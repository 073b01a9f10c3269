import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.graphs import B, assert_becomes, weight

G, H = weight(6), weight(6)
ROWS, SLOPE = (B, 4, 6), math.sqrt(2 / math.pi)


def layer_norm(x, dim=-1):
    centered = x - x.mean(dim, keepdim=True)
    return centered / (centered.pow(2).mean(dim, keepdim=True) + 1e-6).sqrt()


def by_variance(x, **options):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, **options) + 1e-5)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


CASES = {
    "silu": ("silu", lambda x: torch.sigmoid(x) * x),
    "a gate on another tensor": ("sin sigmoid mul", lambda x: x.sin().sigmoid() * x),
    "a sigmoid that is used twice": ("sigmoid mul add", lambda x: (s := x.sigmoid()) * x + s),
    "hardsigmoid": ("hardsigmoid", lambda x: F.relu6(x + 3.0) / 6.0),
    "hardswish": ("hardswish", F.hardswish),
    "hardswish by hand": ("hardswish", lambda x: x * F.relu6(x + 3) / 6),
    "hardswish with a product": ("hardswish", lambda x: x * (F.relu6(x + 3) * (1 / 6))),
    "another hard gate": ("add hardtanh div", lambda x: F.relu6(x + 3) / 5),
    "gelu": ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "gelu in digits": ("gelu", lambda x: 0.5 * (x * (torch.erf(x * 0.70710678) + 1))),
    "gelu halved": ("gelu", lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2),
    "not quite gelu": ("mul div erf add mul", lambda x: x * 0.5 * (1 + torch.erf(x / 1.4))),
    "gelu by tanh": ("gelu", lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * x**3)))),
    "the fast gelu": (
        "gelu",
        lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ),
    "layer norm": ("layer_norm", lambda x: G * layer_norm(x) + H),
    "layer norm over two dims": ("layer_norm", lambda x: layer_norm(x, (1, 2))),
    "layer norm by var": ("layer_norm", lambda x: by_variance(x, unbiased=False)),
    "a weight with more dims": ("layer_norm", lambda x: layer_norm(x) * G[None, None]),
    "a bias before the weight": ("layer_norm mul", lambda x: (layer_norm(x) + H) * G),
    "a weight for each row": ("layer_norm mul", lambda x: layer_norm(x) * G[:4, None]),
    "an unbiased variance": ("mean sub var add rsqrt mul", by_variance),
    "a norm over channels": ("mean sub mul mean add sqrt div", lambda x: layer_norm(x, 1)),
    "rms norm": ("rms_norm", lambda x: G * rms_norm(x)),
    "rms norm by pow": ("rms_norm", lambda x: x * ((x * x).mean(-1, True) + 1e-6) ** -0.5),
    "rms norm has no bias": ("rms_norm add", lambda x: rms_norm(x) + H),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_recognized(name):
    assert_becomes(*CASES[name], ROWS)
