"""Outliers hide no error, and rounding raises no alarm."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc import agreement
from acc.agreement.float64 import InFloat64
from lowering import compare, lower

LEAST = torch.finfo(torch.float32).min


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def differs(expected, actual):
    return agreement.difference({"it": expected}, {"it": actual}) is not None


def most(x):
    return torch.arange(x.shape[-1]) >= 2


def first(x):
    return torch.arange(x.shape[-1]) < 1


BESIDE = {
    "one mask value": lambda x: x.masked_fill(torch.arange(x.numel()).view_as(x) == 0, -1e9),
    "a mask on most": lambda x: x.masked_fill(most(x), -1e9),
    "a mild mask": lambda x: x.masked_fill(most(x), -100),
    "an added mask": lambda x: x - 1e4 * most(x),
    "the least float": lambda x: x.masked_fill(most(x), LEAST),
    "minus infinity": lambda x: x.masked_fill(most(x), -math.inf),
    "two masks": lambda x: (x - 1e4 * most(x)).masked_fill(first(x), LEAST),
    "large rows": lambda x: torch.cat([x[:1], drawn(300, x.shape[1]) * 1e3]),
    "large columns": lambda x: torch.cat([x[:, :1], drawn(x.shape[0], 300) * 1e3], 1),
    "large channels": lambda x: torch.stack([x, *drawn(30, *x.shape) * 1e3])[None],
    "a ramp": lambda x: torch.cat([x, torch.arange(5e3).expand(len(x), -1)], 1),
}


@pytest.mark.parametrize("name", BESIDE)
def test_large_values_hide_no_error_in_the_others(name):
    x, beside = drawn(16, 40), BESIDE[name]
    assert differs(beside(x), beside(x + 0.05))
    assert not differs(beside(x), beside(x + 1e-6 * drawn(16, 40, seed=1)))


def test_a_wrong_zero_in_a_mask_is_seen():
    mask = torch.full((4, 4), LEAST).triu(1)
    assert differs(mask, mask + torch.eye(4))


def test_a_few_scores_beside_one_outlier():
    assert differs(torch.tensor([1e9, 0.3]), torch.tensor([1e9, 0.6]))


AFTER_A_SUM = {
    "cancellation": lambda x: x,
    "relu": lambda x: (x - x.abs().mean() * 2 * drawn(x.shape[1], 1).abs()).relu(),
    "gelu": F.gelu,
    "softmax": lambda x: (x / 20).softmax(-1),
}


@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 3, 1), (1, 4, 3), (3, 64, 49), (500, 8, 2)])
@pytest.mark.parametrize("name", AFTER_A_SUM)
@pytest.mark.parametrize(("size", "rounding"), [(1, 3e-6), (300, 1e-6)])
def test_rounding_of_the_terms_raises_no_alarm(name, shape, size, rounding):
    for seed in range(20):
        x = drawn(*shape, seed=seed) * size
        rounded = x + drawn(*shape, seed=99 + seed) * size * rounding
        assert not differs(AFTER_A_SUM[name](x), AFTER_A_SUM[name](rounded)), seed


def test_winograd_beside_a_bright_region_raises_no_alarm_but_a_wrong_dim_region_does():
    layers = [nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in range(3)]
    model, x = nn.Sequential(*layers, nn.ReLU()).eval(), drawn(2, 64, 32, 32)
    x[:, :, :10] *= 3e3
    expected = model(x).detach()
    assert not differs(expected, lower(model, [x], backend="cpu")(x))
    assert differs(expected, expected * (torch.arange(32) < 31)[:, None])


def test_on_values_of_one_kind_an_error_is_a_share_of_the_largest():
    x = drawn(30, 100)
    (finding,) = agreement.findings({"it": x}, {"it": x + 1e-3})
    assert (
        finding.error
        == finding.error_of_largest
        == pytest.approx(1e-3 / x.abs().max().item(), 1e-3)
    )


def test_bfloat16_may_round_but_not_be_a_twentieth_off():
    x = drawn(8, 64)
    assert not differs(x.bfloat16().sigmoid(), x.sigmoid().bfloat16())
    assert differs(x.bfloat16(), (x * 1.05).bfloat16())


def test_values_that_cancel_by_design_are_judged_by_eagers_own_rounding():
    tone = 100 * torch.cos(torch.arange(256, dtype=torch.float64) * math.pi / 8).float()
    right = lambda x: torch.fft.rfft(x * 1.1).abs()  # noqa: E731
    assert compare(right, lambda x: torch.fft.rfft(x.double() * 1.1).abs().float(), [tone + 0.1])
    assert not compare(right, lambda x: right(x) + 1, [tone + 0.1])


def test_a_draw_is_not_taken_for_rounding():
    noisy = lambda x: x + torch.randn_like(x)  # noqa: E731
    assert not compare(noisy, lambda x: x + 0, [drawn(50, 50)])


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.cache = nn.Buffer(torch.zeros(3, 4))

    def forward(self, x):
        self.cache[1:].add_(x[:2])
        made = torch.zeros(3, 4)
        made[0], (left, right) = x[0], made.chunk(2, 1)
        right.copy_(left + 1)
        y = self.norm(self.layer(x))
        y[torch.tensor([True, False, False])] = self.cache[2]
        return (y + made + self.cache) * self.layer.weight.shape[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_run_in_float64_keeps_views_and_writes_and_converts_no_weight(mode):
    model, x = Stateful().eval(), drawn(3, 4)
    with mode():
        expected = model(x)
        model.cache.zero_()
        with InFloat64():
            actual = model(x)
    torch.testing.assert_close(actual, expected.double(), rtol=1e-5, atol=1e-5)
    assert model.layer.weight.dtype == model.cache.dtype == torch.float32


@pytest.mark.parametrize("is_lookup", [False, True], ids=["linear", "embedding"])
@torch.no_grad()
def test_a_run_in_float64_makes_no_whole_copy_of_a_large_layer(is_lookup):
    layer = torch.nn.Embedding(40_000, 512) if is_lookup else torch.nn.Linear(512, 40_000)
    x = torch.tensor([[7, 39_999]]) if is_lookup else drawn(2, 3, 512)
    with torch.profiler.profile(profile_memory=True) as profile, InFloat64():
        actual = layer(x)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < layer.weight.nbytes / 4
    expected = layer.double()(x if is_lookup else x.double())
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def test_an_outcome_has_one_copy_of_a_tensor_that_a_result_holds_twice():
    x = drawn(2, 3)
    first, second, other = agreement.outcome(lambda x: (x, x, x + 0), [x], {})["the result"]
    assert first is second
    assert len({x.data_ptr(), first.data_ptr(), other.data_ptr()}) == 3
    assert torch.equal(first, x)
