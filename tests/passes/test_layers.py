"""Folding into layers, their epilogues, merging them, and moving views across them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowering import lower
from tests.support.graphs import B, assert_becomes, calls_in, ops_in, optimized, weight

W, V, K = weight(6, 6), weight(4, 6), weight(4, 4, 3, 3) / 3
BIAS, GAIN = weight(6), weight(6)
ROWS, IMAGE = (B, 4, 6), (B, 4, 6, 6)


def norm(x):
    channels = x.shape[1]
    return F.batch_norm(x, BIAS[:channels], GAIN[:channels].exp(), GAIN[:channels], W[0, :channels])


def conv(x):
    return F.conv2d(x, K, padding=1)


def linear(x):
    return F.linear(x, W, BIAS)


def block(x):
    return x + linear(F.gelu(F.linear(F.layer_norm(x, [6]), W / 9)))


CASES = {
    "conv and norm": ("conv2d", lambda x: norm(conv(x)), IMAGE),
    "conv1d and norm": ("conv1d", lambda x: norm(F.conv1d(x, K[..., 0], BIAS[:4])), ROWS),
    "grouped transposed conv and norm": (
        "conv_transpose2d",
        lambda x: norm(F.conv_transpose2d(x, K[:, :3], groups=2)),
        IMAGE,
    ),
    "linear and norm": ("linear", lambda x: norm(linear(x)), (B, 6)),
    "a norm over another dim": ("linear mul add", lambda x: norm(linear(x)), (B, 6, 6)),
    "a norm of flattened rows": ("reshape linear", lambda x: norm(linear(x).flatten(0, 1)), ROWS),
    "an output with two users": ("conv2d mul add add", lambda x: norm(y := conv(x)) + y, IMAGE),
    "a shared weight": ("conv2d neg conv2d sub", lambda x: norm(conv(x)) - conv(-x), IMAGE),
    "a norm alone": ("mul add", norm, IMAGE),
    "the batch's own statistics": (
        "conv2d batch_norm",
        lambda x: F.batch_norm(conv(x), None, None, training=True),
        IMAGE,
    ),
    "a weight that is an input": (
        "conv2d mul add",
        lambda x, k: norm(F.conv2d(x, k)),
        IMAGE,
        (4, 4, 1, 1),
    ),
    "scale and shift": ("linear", lambda x: (linear(x) * GAIN - BIAS) / 3 + GAIN, ROWS),
    "a scale for each channel": ("conv2d", lambda x: GAIN[:4, None, None] * conv(x), IMAGE),
    "a scale for each column": ("conv2d mul", lambda x: conv(x) * GAIN, IMAGE),
    "a scale that widens": ("linear mul", lambda x: F.linear(x, W[:1]) * GAIN, ROWS),
    "a scale that promotes": ("linear mul", lambda x: linear(x) * GAIN.double(), ROWS),
    "a constant less the layer": ("linear sub", lambda x: BIAS - linear(x), ROWS),
    "a huge scale": ("linear mul", lambda x: linear(x) * 1e38, ROWS),
    "a divisor of 0": ("linear div", lambda x: linear(x) / (GAIN * 0), ROWS),
    "a residual block": ("fused_conv2d", lambda x: (norm(conv(x)) + x).relu(), IMAGE),
    "an activation, then a residual": ("fused_linear add", lambda x: linear(x).relu() + x, ROWS),
    "a residual that broadcasts": ("linear add", lambda x, y: linear(x) + y, ROWS, (4, 1)),
    "a layer added to itself": ("linear add", lambda x: (y := linear(x)) + y, ROWS),
    "a result used before its activation": (
        "linear relu mul",
        lambda x: (y := linear(x)).relu() * y,
        ROWS,
    ),
    "addmm between views": (
        "fused_linear",
        lambda x: torch.addmm(BIAS, x.view(-1, 6), W).view(x.shape) + x,
        ROWS,
    ),
    "a reshape that splits the features": (
        "reshape linear reshape",
        lambda x: linear(x.view(-1, 6)).view(-1, 2, 3),
        ROWS,
    ),
    "channels last in a block": (
        "permute fused_linear permute sum",
        lambda x: (linear(x.permute(0, 2, 1)).permute(0, 2, 1) * GAIN[:, None] + x).sum(0),
        (B, 6, 5),
    ),
    "time first in a block": (
        "fused_linear sum",
        lambda x: linear(x.transpose(0, 1)).transpose(0, 1).relu().sum(),
        ROWS,
    ),
    "q, k and v": (
        "linear slice_tensor slice_tensor slice_tensor mul sub",
        lambda x: linear(x) * F.linear(x, W.T) - F.linear(x, W.flip(0), GAIN),
        ROWS,
    ),
    "layers that are returned": ("linear linear", lambda x: (linear(x), F.linear(x, V)), ROWS),
    "a gate with an epilogue": (
        "fused_linear linear mul",
        lambda x: F.silu(linear(x)) * F.linear(x, W),
        ROWS,
    ),
    "one row of a block": (
        "getitem layer_norm fused_linear fused_linear",
        lambda x: block(x)[:, -1],
        ROWS,
    ),
    "one feature of a layer": ("linear getitem", lambda x: linear(x)[..., 0], ROWS),
    "a row of a broadcast": (
        "getitem getitem mul",
        lambda x, y: (x * y)[:, 2, 1:],
        ROWS,
        (B, 1, 6),
    ),
    "an element that would promote otherwise": (
        "add getitem",
        lambda x, y: (x + y)[:, 0],
        (B, 4, torch.float16),
        (4,),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    assert_becomes(*CASES[name])


def test_two_permuted_layers_do_not_pass_a_permute_back_and_forth():
    def model(x, y):
        return (linear(x).permute(2, 0, 1) + linear(y).permute(1, 2, 0)).sum(0)

    assert "fused_linear" in ops_in(optimized(model, (6, 6, 6), (6, 6, 6)))


def test_a_selection_moves_through_any_number_of_blocks():
    def model(x):
        for _ in range(25):
            x = x + F.linear(x, W / 99).tanh()
        return x[:, 0]

    shapes = {node.meta["tensor_meta"].shape for node in calls_in(optimized(model, ROWS))}
    assert shapes == {(2, 6)}


def test_folding_follows_the_weights_and_leaves_them_alone():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    before, x = {k: v.clone() for k, v in model.state_dict().items()}, weight(1, 3, 2, 2)
    lowered = lower(model, x, backend="reference")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.no_grad():
        model[1].running_var.mul_(9)
        torch.testing.assert_close(lowered(x), model(x))


def test_a_missed_rewrite_says_why():
    lowered = lower(lambda x: linear(x) * 1e38, weight(2, 6), backend="reference")
    reasons = [missed.reason for missed in lowered.report.missed_rewrites]
    assert reasons == ["fold_scale: the weights could overflow or vanish"]
