"""What folding, fusion and hand-written kernels get wrong."""

from itertools import combinations
from math import inf, nan

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.support.hazard_harness import case, randn_calls, trained


@case("folding")
def one_conv_two_batch_norms():
    """Folding a batch norm into a shared conv leaves its other call alone."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 3, bias=False)
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2))

        def forward(self, fine, coarse):
            return self.norms[0](self.conv(fine)), self.norms[1](self.conv(coarse))

    return trained(M()), randn_calls((1, 2, 8, 8), (1, 2, 4, 4))


@case("folding")
def conv_output_also_skips_batch_norm():
    """A second user of the conv's output gets it without the batch norm."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 1)
            self.norm = nn.BatchNorm2d(3, eps=0.1)

        def forward(self, x):
            h = self.conv(x)
            return self.norm(h).relu() + h

    return trained(M()), randn_calls((2, 2, 4, 4))


@case("folding")
def grouped_transposed_conv_batch_norm():
    """The scale goes on the output channels of a grouped transposed conv."""
    up = nn.ConvTranspose2d(6, 6, 3, stride=2, output_padding=1, groups=3)
    return trained(nn.Sequential(up, nn.BatchNorm2d(6))), randn_calls((1, 6, 3, 3))


@case("folding")
def constant_used_as_accumulator():
    """A tensor made in forward starts afresh on every call."""

    class M(nn.Module):
        def forward(self, x):
            total = torch.zeros(4)
            total.add_(x[0])
            total.add_(x[1])
            return total * 2

    return M().eval(), randn_calls((2, 4), n=3)


def _all_draws_differ(outputs: list[tuple[Tensor, ...]]) -> bool:
    draws = [draw for output in outputs for draw in output]
    normal = all(abs(d.mean()) < 0.3 and 0.7 < d.std() < 1.3 for d in draws)
    return normal and not any(torch.equal(a, b) for a, b in combinations(draws, 2))


@case("random", check=_all_draws_differ)
def noise_is_neither_folded_nor_merged():
    """Two equal randn calls give two draws, and new ones on each call."""

    class M(nn.Module):
        def forward(self, x):
            return x + torch.randn(512), x + torch.randn(512)

    return M().eval(), [(torch.zeros(512),) for _ in range(2)]


@case("fusion")
def alpha_and_beta_survive_fusion():
    """Scalar multipliers of addmm and sub are kept."""

    class M(nn.Module):
        def forward(self, bias, a, b):
            h = torch.addmm(bias, a, b, beta=-2, alpha=0.25).tanh()
            return torch.sub(h, bias, alpha=3)

    return M().eval(), randn_calls((5,), (3, 4), (4, 5))


@case("fusion")
def attention_lookalike_over_queries():
    """A softmax over the queries is not rewritten as ordinary attention."""

    class M(nn.Module):
        def forward(self, q, k, v):
            scores = q @ k.transpose(-2, -1) / 8**0.5
            return scores.softmax(dim=-2) @ v

    return M().eval(), randn_calls(*[(2, 2, 5, 8)] * 3)


@case("dtype")
def type_promotion():
    """Integers, bools, scalars and 0-dim tensors promote as in eager."""

    class M(nn.Module):
        def forward(self, x, counts, scale):
            return (
                counts / 2,
                counts.clamp(max=2.5),
                counts.sum(),
                (x > 0) + (counts > 2),
                x * scale,
                counts * scale,
            )

    def args():
        counts = torch.randint(6, (5,), dtype=torch.int32)
        return torch.randn(5), counts, torch.rand((), dtype=torch.float64)

    return M().eval(), [args(), args()]


@case("dtype")
def autocast_region():
    """An autocast block inside forward sets the dtype of its results."""

    class M(nn.Module):
        def forward(self, a, b):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                low = a @ b
            return low, a @ b

    # Small whole numbers are exact in bfloat16.
    return M().eval(), [(a.round(), b.round()) for a, b in randn_calls((3, 4), (4, 2))]


@case("integer")
def floor_division_with_negatives():
    """`//` rounds down and `%` takes the divisor's sign, also beyond 2**53."""

    class M(nn.Module):
        def forward(self, a, b):
            return a // b, a % b, a // 4, a % -4

    a = torch.tensor([7, -7, 7, -7, 0, 2**60 + 5])
    b = torch.tensor([2, 2, -2, -2, 5, 3])
    return M().eval(), [(a.abs(), b.abs()), (a, b)]


@case("non-finite")
def nan_through_relu_clamp_and_max():
    """NaN and infinity pass through comparisons as in eager."""

    class M(nn.Module):
        def forward(self, x, y):
            return x.relu(), x.clamp(-1, 1), x.maximum(y), x.amax(1), x.softmax(1)

    calls = randn_calls((4, 19), (4, 19))
    x, y = calls[1]
    x[0, 0], x[1, 18], x[2, 3], x[3, 5], y[3, 7] = nan, nan, inf, -inf, nan
    return M().eval(), calls


@case("non-finite")
def fully_masked_attention_row():
    """scaled_dot_product_attention gives zeros for a row with no visible key."""

    class M(nn.Module):
        def forward(self, q, k, v, visible):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    masks = [torch.ones(4, 4, dtype=torch.bool).tril(shift) for shift in (0, -1)]
    calls = randn_calls(*[(1, 2, 4, 8)] * 3)
    return M().eval(), [(*qkv, mask) for qkv, mask in zip(calls, masks, strict=True)]


@case("precision")
def layer_norm_with_large_mean():
    """The variance does not cancel away when the mean dwarfs it."""
    norm = nn.LayerNorm(32)
    # Results near 10 leave room within rtol for any stable algorithm's rounding.
    nn.init.constant_(norm.bias, 10.0)
    calls = [(torch.randn(3, 32) + mean,) for mean in (0.0, 1000.0)]
    return nn.Sequential(norm).eval(), calls


@case("op-options")
def average_pool_edge_windows():
    """ceil_mode and count_include_pad give eager's divisors at the edges."""

    class M(nn.Module):
        def forward(self, x):
            return (
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            )

    return M().eval(), randn_calls((1, 2, 6, 8))


@case("op-options")
def same_padding_and_padding_mode():
    """'same' pads an even kernel unevenly, and padding_mode is honoured."""
    model = nn.Sequential(
        nn.Conv2d(2, 3, (2, 4), padding="same"),
        nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect"),
    )
    return model.eval(), randn_calls((1, 2, 6, 7))


@case("op-options")
def interpolate_modes():
    """Each mode samples the same source pixels as eager."""

    class M(nn.Module):
        def forward(self, x):
            return (
                F.interpolate(x, scale_factor=1.7, mode="nearest"),
                F.interpolate(x, size=(3, 4), mode="nearest-exact"),
                F.interpolate(x, scale_factor=1.5, mode="bilinear"),
                F.interpolate(x, size=(8, 9), mode="bilinear", align_corners=True),
            )

    return M().eval(), randn_calls((1, 2, 5, 7))


@case("layout")
def empty_and_zero_dim_tensors():
    """Empty tensors broadcast and reduce, and 0-dim results stay 0-dim."""

    class M(nn.Module):
        def forward(self, boxes, scale):
            scaled = boxes * scale
            return scaled + 1, scaled.sum(0), scaled.mean(), scale.exp()

    return M().eval(), randn_calls((0, 4), ())


@case("layout")
def strides_differ_from_sample():
    """channels_last and transposed inputs are read by their strides."""
    model = nn.Sequential(nn.Hardswish(), nn.Conv2d(3, 2, 3), nn.Flatten())
    a, b, c = (torch.randn(2, 3, 5, 5) for _ in range(3))
    b, c = b.contiguous(memory_format=torch.channels_last), c.transpose(2, 3)
    return model.eval(), [(a,), (b,), (c,)]


@case("indexing")
def negative_indices_and_dims():
    """Negative indices count from the end, also inside an index tensor."""

    class M(nn.Module):
        def forward(self, x, rows):
            return x[rows], x.select(-2, -1), x[:, -3:-1, -99:99:2]

    rows = [torch.tensor([0, 2]), torch.tensor([-1, -3])]
    return M().eval(), [(torch.randn(3, 4, 5), r) for r in rows]


@case("indexing", may_refuse=True)
def token_out_of_range():
    """An index that eager rejects is an error, not some other row."""
    calls = [(torch.tensor([1, token]),) for token in (4, 5, -1)]
    return nn.Sequential(nn.Embedding(5, 4), nn.Tanh()).eval(), calls


@case("output")
def outputs_survive_the_next_call():
    """An output, even a view of an intermediate, is not reused by a later call."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 6)

        def forward(self, x):
            h = self.fc(x).relu()
            return h[:, :2], h.sum(1)

    return M().eval(), randn_calls((3, 4), n=3)


@case("output")
def identity_arithmetic_returns_a_copy():
    """Writing to the result of `x * 1` or `x.clone()` leaves the input alone."""

    class M(nn.Module):
        def forward(self, x, y):
            return x * 1, y.clone()

    return M().eval(), randn_calls((3, 4), (3, 4))
