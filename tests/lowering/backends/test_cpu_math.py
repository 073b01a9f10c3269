"""The accuracy of generated arithmetic, against double precision."""

import math

import pytest
import torch
import torch.nn.functional as F

from lowering import assert_agrees, lower

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 1e-38, 3e38, -3e38, 88.7, -103.0, -1.0]


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.log,
        torch.log1p,
        torch.expm1,
        torch.erf,
        torch.tanh,
        torch.sigmoid,
        F.silu,
        F.softplus,
    ],
)
def test_a_function_is_exact_to_six_digits_over_its_whole_range(function, backend, device_for):
    sizes = torch.logspace(-30, 30, 20_000)
    x = torch.cat([sizes, -sizes, torch.linspace(-100, 100, 40_001), torch.tensor(SPECIAL)])
    x = x.to(device_for(backend))
    actual = lower(function, x, backend=backend, fallback=False, verify=False)(x)
    digits = 1e-6 if actual.is_cpu else 2e-5  # a GPU's exp rounds its argument
    torch.testing.assert_close(
        actual, function(x.double()).float(), rtol=digits, atol=1e-36, equal_nan=True
    )


def test_a_long_sum_keeps_its_digits():
    x = torch.rand(3_000_000) + 1
    assert_agrees(torch.sum, lower(torch.sum, x, backend="cpu"), [x], tolerance=1e-6)


def test_integers_wrap_and_divide_as_in_eager():
    def arithmetic(a, b):
        return a * b, a + b, a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), -a, a.abs()

    for dtype in (torch.int32, torch.int64):
        limits = torch.iinfo(dtype)
        a = torch.tensor([limits.min, limits.max, -7, 7, 0], dtype=dtype)[:, None]
        b = torch.tensor([limits.min, limits.max, -2, 2, 1], dtype=dtype)
        assert_agrees(
            arithmetic, lower(arithmetic, [a, b], backend="cpu", fallback=False), [(a, b)]
        )


def test_empty_and_zero_dim_tensors():
    def model(empty, scalar):
        product = empty.mT @ empty
        return empty * scalar, empty.sum(0), product, scalar.softmax(0), torch.cat([empty, product])

    inputs = torch.randn(0, 3), torch.randn(())
    assert_agrees(model, lower(model, inputs, backend="cpu", fallback=False), [inputs])


def test_without_winograd_a_nan_reaches_only_its_own_window(monkeypatch):
    layer, x = torch.nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(1, 64, 24, 24)
    x[0, 0, 9, 9] = math.nan
    wide = lower(layer, x, backend="cpu", verify=False)(x).isnan()
    assert wide[layer(x).isnan()].all() and 9 < wide[0, 0].sum() <= 64
    monkeypatch.setenv("ACC_CPU_WINOGRAD", "0")
    assert_agrees(layer, lower(layer, x, backend="cpu"), [x])
