"""The accuracy of generated arithmetic, against double precision."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lowering import assert_agrees, lower
from tests.support import emulation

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


# The most units in the last place that each is off by.
ULPS = {
    **dict.fromkeys("floor ceil round trunc fmod".split(), 0),
    **{"sqrt": 0.5, "pow": 0.51, "exp": 3, "expm1": 2, "erf": 7, "tanh": 6},
    **{"log": 3, "log2": 4, "log10": 5, "log1p": 5, "sinh": 4, "cosh": 4},
    **{"sin": 2.5, "cos": 2.5, "tan": 4, "asin": 3, "acos": 2, "atan": 2, "atan2": 3},
}
OF_TWO = ("pow", "atan2", "fmod")


def every_function(x, y):
    return {name: getattr(torch, name)(*(x, y)[: 1 + (name in OF_TWO)]) for name in ULPS}


def arguments(count):
    """Floats of every size, then many of ordinary sizes, and each pair of special ones."""
    anything = torch.randint(-(2**31), 2**31, (2, count)).int().view(torch.float32)
    ordinary = torch.randn(2, 2 * count) * 10 ** torch.randint(-1, 3, (2, 2 * count)).float()
    near_one = torch.stack([1 + torch.randn(count) / 300, torch.randn(count) * 9000])
    near_roots = (torch.randint(400_000, (2, count)).double() * (math.pi / 2)).float()
    special = torch.tensor([*SPECIAL, 1, 2, -2, 3, -3, 0.5, -0.5, 89.2, 2**24 + 2, -(2**23) - 1])
    pairs = torch.cartesian_prod(special, special).T
    return tuple(torch.cat([anything, ordinary, near_one, near_roots, pairs], 1))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("form", ["native", "portable4", "avx512"])
def test_each_function_is_within_its_units_in_the_last_place(form, monkeypatch):
    if form == "avx512":
        if not emulation.IS_POSSIBLE:
            pytest.skip("needs AVX2")
        monkeypatch.setenv("CC", emulation.compiler(form))
    else:
        monkeypatch.setenv("ACC_CPU_ISA", form)
    x, y = arguments(60_000 if form == "native" else 4000)
    actual = lower(every_function, [x, y], backend="cpu", fallback=False, verify=False)(x, y)
    exact = every_function(x.double(), y.double())
    exact["fmod"] = torch.from_numpy(np.fmod(x.double().numpy(), y.double().numpy()))
    worst = {}
    for name, expected in exact.items():
        rounded, ours = expected.float(), actual[name]
        assert torch.equal(ours.isnan(), rounded.isnan()), name
        assert (ours.signbit() == rounded.signbit())[~ours.isnan()].all(), name
        limited = [each.double().clamp(-(2.0**128), 2.0**128) for each in (ours, expected)]
        place = (expected.abs().log2().floor().clamp(-126, 127) - 23).exp2()
        errors = (limited[0] - limited[1]).abs() / place
        worst[name] = errors.nan_to_num().where(ours != rounded, 0).max().item()
    assert {name: error for name, error in worst.items() if error > ULPS[name]} == {}


def test_whole_powers_and_their_logarithms_are_exact():
    def model(base, n):
        return base**n, (2**n).log2(), (10**n).log10()

    base, n = torch.arange(-5.0, 6)[:, None], torch.arange(11.0)
    powers, *logarithms = lower(model, [base, n], backend="cpu", fallback=False)(base, n)
    assert torch.equal(powers, (base.double() ** n).float())
    assert all(torch.equal(each, n) for each in logarithms)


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
