import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.graphs import B, assert_becomes, calls_in, ops_in, optimized, weight

SDPA = "scaled_dot_product_attention"
HEADS, KEEP, ADDED = (B, 4, 5, 8), (B, 1, 5, 5, torch.bool), (B, 1, 1, 5)
BIAS, LOWER = weight(4, 5, 5), torch.ones(5, 5, dtype=torch.bool).tril()


def attend(scores_of):
    return lambda q, k, v, *rest: scores_of(q @ k.transpose(-1, -2), *rest).softmax(-1) @ v


CASES = {
    "bare": (SDPA, attend(lambda s: s)),
    "divided": (SDPA, attend(lambda s: s / math.sqrt(8))),
    "a scaled query": (SDPA, lambda q, k, v: ((q * 0.3) @ k.mT).softmax(3) @ v),
    "both scaled": (SDPA, lambda q, k, v: F.scaled_dot_product_attention(q * 0.5, k / 3, v)),
    "einsum": (
        SDPA,
        lambda q, k, v: torch.einsum(
            "bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
        ),
    ),
    "an added mask": (SDPA, attend(lambda s, m: m + s * 0.5), ADDED),
    "a bias and a mask": (f"add {SDPA}", attend(lambda s, m: s + BIAS + m), ADDED),
    "masked_fill": (f"logical_not {SDPA}", attend(lambda s, m: s.masked_fill(m, -math.inf)), KEEP),
    "where": (SDPA, attend(lambda s, m: torch.where(m, s, -math.inf)), KEEP),
    "a query that sees no key": (
        SDPA,
        attend(lambda s: s.masked_fill(~LOWER.tril(-1), -math.inf)),
    ),
    "a finite fill": (
        "permute matmul masked_fill softmax matmul",
        attend(lambda s, m: s.masked_fill(m, -1e9)),
        KEEP,
    ),
    "a scale after the mask": (
        "permute matmul add mul softmax matmul",
        attend(lambda s: (s + BIAS) * 0.5),
    ),
    "a negative scale": ("permute matmul mul softmax matmul", attend(lambda s: s * -1)),
    "scores added to themselves": ("permute matmul add softmax matmul", attend(lambda s: s + s)),
    "a mask that is wider": (
        "permute matmul add softmax matmul",
        attend(lambda s: s + BIAS[:3, None, None]),
    ),
    "a softmax over the queries": (
        "permute matmul softmax matmul",
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    ),
    "shares that are returned": (
        "permute matmul softmax matmul",
        lambda q, k, v: ((shares := (q @ k.mT).softmax(-1)) @ v, shares),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_recognized(name):
    expected, function, *masks = CASES[name]
    assert_becomes(expected, function, HEADS, HEADS, HEADS, *masks)


def test_a_mask_added_to_windows_as_in_swin():
    windows = weight(1, 2, 1, 5, 5)
    function = attend(lambda s: ((s + BIAS).view(1, 2, 4, 5, 5) + windows).view(2, 4, 5, 5))
    assert ops_in(optimized(function, HEADS, HEADS, HEADS)) == SDPA


def arguments_with(mask_of, *specs, dynamic=False):
    def function(q, k, v, *rest):
        return F.scaled_dot_product_attention(q, k, v, mask_of(q.shape[2], *rest))

    heads = (2, 4, B, 8) if dynamic else HEADS
    module = optimized(function, heads, heads, heads, *specs, dynamic=dynamic, nan=False)
    return calls_in(module)[-1].kwargs


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "mask_of",
    [
        lambda n: torch.ones(n, n, dtype=torch.bool),
        lambda n: torch.zeros(1, 1, 1, n),
        lambda n: (1.0 - torch.ones(2, n)[:, None, None, :]) * -1e4,
    ],
)
def test_a_mask_that_hides_nothing_is_dropped(mask_of, dynamic):
    arguments = arguments_with(mask_of, dynamic=dynamic)
    assert arguments["attn_mask"] is None and not arguments["is_causal"]


@pytest.mark.parametrize(
    "mask_of, dynamic",
    [
        (lambda n: torch.ones(n, n, dtype=torch.bool).tril(), False),
        (lambda n: torch.full((n, n), -math.inf).triu(1), False),
        (lambda n: torch.arange(n)[None] <= torch.arange(n)[:, None], True),
    ],
)
def test_a_causal_mask_becomes_the_flag(mask_of, dynamic):
    arguments = arguments_with(mask_of, dynamic=dynamic)
    assert arguments["attn_mask"] is None and arguments["is_causal"]


@pytest.mark.parametrize(
    "mask_of",
    [
        lambda n: LOWER,  # a weight, which may change
        lambda n: torch.ones(n, n, dtype=torch.bool).tril(1),
        lambda n: torch.ones(n, n).tril(),
        lambda n: torch.zeros(n, n, dtype=torch.bool),
        lambda n: torch.arange(n)[None] >= torch.arange(n)[:, None],
        lambda n: torch.arange(n)[None] <= torch.arange(1)[:, None],
    ],
)
def test_other_masks_stay(mask_of):
    assert arguments_with(mask_of)["attn_mask"] is not None


def test_a_mask_is_not_expanded():
    arguments = arguments_with(lambda n, mask: mask.expand(-1, 4, n, -1) * 2, ADDED)
    assert arguments["attn_mask"].meta["tensor_meta"].shape == (2, 1, 1, 5)


@pytest.mark.parametrize(
    "expected, repeated",
    [
        (SDPA, lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)),
        (SDPA, lambda x: x.repeat_interleave(2, 1)),
        (
            f"getitem expand flatten {SDPA}",  # the heads take turns, which is no grouping
            lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2),
        ),
    ],
)
def test_grouped_heads(expected, repeated):
    def function(q, k):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(k))

    assert_becomes(expected, function, HEADS, (B, 2, 5, 8))
