"""One model that reaches every branch of the CPU kernels, at sizes that fit no tile."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from acc.acc_ops import (
    grouped_mm,
    narrow_conv1d,
    narrow_conv2d,
    narrow_embedding,
    narrow_grouped_mm,
    narrow_linear,
    nms_mask,
    rfft_pairs,
)
from acc.ir import mixing


def image(*shape):
    return torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)


def then(layer, activation):
    return nn.Sequential(layer, activation)


class Residual(nn.Sequential):
    def forward(self, x):
        x = x.sin()
        return F.relu(super().forward(x.cos()) + x)


def attention(queries, keys, depth, value_depth, *mask, **options):
    shapes = (2, 4, queries, depth), (2, 2, keys, depth), (2, 2, keys, value_depth)
    return (
        lambda *operands: F.scaled_dot_product_attention(*operands, enable_gqa=True, **options),
        *map(torch.randn, shapes),
        *mask,
    )


def experts(rows, depth, columns, **format):
    weight, ends = torch.randn(3, depth, columns), torch.tensor([1, 1, rows - 2], dtype=torch.int32)
    op = narrow_grouped_mm if format else grouped_mm
    return (lambda x: op(input=x, weight=weight, offs=ends, **format)), torch.randn(rows, depth)


def linear_layers():
    for rows, features, out in ((1, 7, 1), (5, 3, 17), (13, 1100, 70), (251, 9, 130), (7, 33, 48)):
        yield nn.Linear(features, out), torch.randn(rows, features)
    yield then(nn.Linear(19, 37, bias=False), nn.GELU()), torch.randn(3, 5, 19)
    yield Residual(nn.Linear(1030, 1030)), torch.randn(9, 1030)
    yield then(nn.Linear(103, 345), nn.GELU()), torch.randn(3, 103)
    for left, right in (
        ((2, 3, 7, 9), (2, 3, 9, 5)),
        ((250, 3), (3, 67)),
        ((2, 1, 600), (600, 17)),
    ):
        yield torch.matmul, torch.randn(left), torch.randn(right)
        yield (
            (lambda a, b: (a.mT @ b.mT).tanh()),
            torch.randn(left).mT.clone(memory_format=torch.contiguous_format),
            torch.randn(right).mT.contiguous(),
        )
    yield experts(251, 9, 70)
    yield (lambda a, b: a @ b[::2, ::3]), torch.randn(5, 4), torch.randn(7, 50)


def convolutions():
    yield nn.Conv2d(3, 21, 7, 2, 3), torch.randn(2, 3, 19, 23)
    yield nn.Conv2d(17, 70, (3, 2), (1, 2), (2, 1), (2, 1)), image(2, 17, 9, 11)
    yield then(nn.Conv2d(150, 9, 3), nn.SiLU()), image(1, 150, 5, 6)
    yield then(nn.Conv2d(18, 21, 3, padding=1, groups=3), nn.Hardswish()), image(1, 18, 7, 5)
    yield nn.Conv1d(5, 6, 4, 3, 2), torch.randn(3, 5, 41)
    yield nn.Conv3d(19, 7, 3, (1, 2, 1), 1), image(2, 19, 4, 5, 3)
    for channels, out, side in ((32, 80, 27), (64, 48, 9), (128, 128, 6)):  # Winograd, both tiles
        yield (
            then(nn.Conv2d(channels, out, 3, padding=1), nn.Mish()),
            image(1, channels, side, side + 2),
        )
    yield Residual(nn.Conv2d(48, 48, 3, padding=1)), image(3, 48, 21, 18)
    yield nn.Conv2d(48, 32, 3, bias=False), image(1, 48, 20, 23)


def transposed_convolutions():
    yield nn.ConvTranspose2d(6, 10, 3, 2, 1, 1, groups=2), image(2, 6, 5, 7)
    yield then(nn.ConvTranspose2d(5, 128, 2, 2), nn.ReLU()), image(1, 5, 23, 19)
    yield nn.ConvTranspose1d(3, 21, 5, 3, 9, 1, dilation=2, bias=False), torch.randn(2, 3, 300)
    yield nn.ConvTranspose3d(19, 19, (2, 3, 1), (3, 1, 2), groups=19), image(2, 19, 3, 2, 4)


def depthwise_convolutions():
    for kernel in (3, 5, 7):
        for stride in (1, 2):
            layer = nn.Conv2d(21, 21, kernel, stride, kernel // 2, groups=21)
            yield then(layer, nn.ReLU6()), image(2, 21, 9, 17)
    yield nn.Conv2d(70, 70, (2, 4), 3, 3, 2, groups=70), image(1, 70, 6, 7)
    yield nn.Conv1d(19, 19, 31, padding=15, groups=19), torch.randn(1, 19, 20)
    yield nn.Conv2d(7, 21, 3, 2, 1, groups=7), image(2, 7, 9, 15)
    yield nn.Conv1d(9, 18, 4, groups=9), torch.randn(9, 20)
    for stride, group in ((1, 2), (2, 4), (3, 4)):
        yield (
            then(nn.Conv2d(20, 20, 3, stride, 1, groups=20 // group), nn.SiLU()),
            image(1, 20, 11, 9),
        )
    yield Residual(nn.Conv2d(24, 24, 3, padding=1, groups=24)), image(1, 24, 8, 8)
    for stride, kernel, wide in ((1, 3, 100), (2, 5, 72)):
        expand = then(nn.Conv2d(13, wide, 1), nn.SiLU())
        spatial = then(nn.Conv2d(wide, wide, kernel, stride, kernel // 2, groups=wide), nn.ReLU())
        yield nn.Sequential(expand, spatial, nn.Conv2d(wide, 11, 1)), image(2, 13, 37, 45)


def sequences():
    yield attention(1, 3, 5, 7)
    yield attention(1, 333, 64, 64, torch.rand(2, 1, 1, 333) > 0.3)
    yield attention(
        3, 70, 19, 83, torch.randn(4, 3, 70).masked_fill(torch.arange(70) < 65, -math.inf)
    )
    yield attention(4, 9, 32, 16, is_causal=True)
    yield attention(70, 140, 16, 80, is_causal=True)
    yield attention(19, 131, 24, 32, torch.rand(2, 1, 1, 131) > 0.3)
    yield attention(
        21, 9, 8, 3, torch.randn(4, 21, 9).masked_fill(torch.rand(21, 1) > 0.8, -math.inf)
    )
    yield nn.LSTM(5, 19, 2, bidirectional=True), torch.randn(6, 3, 5)
    yield nn.GRU(7, 33, batch_first=True, bias=False), torch.randn(100, 2, 7)
    yield nn.RNN(3, 70, bidirectional=True), torch.randn(4, 5, 3)
    for mode in ("sum", "mean", "max"):
        bags = nn.EmbeddingBag(11, 83, mode=mode, padding_idx=2)
        yield bags, torch.randint(11, (23,)), torch.tensor([0, 0, 5, 22, 23])


def orderings():
    yield (lambda x: (x.sort(), x.topk(2), x.topk(40))), torch.randn(5, 131).round()
    yield (lambda x: x.topk(3, 0, False)), torch.randint(9, (200, 2))
    yield (lambda x: x.nonzero_static(size=99)), torch.rand(3, 67) > 0.6
    boxes = torch.rand(37, 4).cumsum(1)
    yield (lambda x, i: nms_mask(dets=x, order=i, iou_threshold=0.4)), boxes, torch.randperm(37)
    for rows, length in ((19, 120), (3, 77)):
        yield (lambda x: rfft_pairs(input=x)), torch.randn(rows, length)


def loops():
    yield nn.LayerNorm(37), torch.randn(5, 37)
    yield nn.GroupNorm(3, 18), image(2, 18, 5, 3)
    yield nn.MaxPool2d(3, 2, 1, ceil_mode=True), image(1, 19, 8, 7)
    yield nn.AdaptiveAvgPool2d((3, 1)), image(2, 21, 7, 9)
    yield nn.Upsample(scale_factor=1.5, mode="bicubic"), image(1, 5, 6, 7)
    yield (lambda x: x.log_softmax(0) + x.softmax(1)), torch.randn(13, 21)
    yield (lambda x: x.abs().sum(1)), torch.randn(3, 5003)
    yield (lambda x: x.abs().sum(0)), torch.randn(5003, 5)
    yield (lambda x: torch.where(x.mT > 0, x.erf(), x.abs().log1p()).cumsum(1)), torch.randn(19, 19)
    yield (lambda x, i: x[i] * (i[:, None] // 3)), torch.randn(9, 21), torch.randint(-9, 9, (14,))


def narrow(format, x, *shape, **given):
    """A layer with a weight of this shape. Unless it is given, there is a bias."""
    options = {"weight": torch.randn(shape), "bias": torch.randn(shape[0]), "format": format}
    if axes := len(shape) - 2:
        ones = (1,) * axes
        options |= {"stride": ones, "padding": (0,) * axes, "dilation": ones, "groups": 1}
    op = (narrow_linear, narrow_conv1d, narrow_conv2d)[axes]
    return (lambda x: op(input=x, **options | given)), x


def unmixed(chunks):
    """The rows that mixing turns into these, if all the inputs have weights of one size."""
    rows = torch.as_tensor(chunks).float()
    return mixing.unmixed_weights(rows, mixing.factors_for(torch.ones(rows.shape[-1])))


def worst_rows(chunks):
    """Among themselves, these bring each bound on a kernel's 16-bit sums to its limit."""
    places = torch.arange(64 * chunks)
    rows = torch.stack([places % 32 < count for count in (1, 2, 6, 32)])
    return unmixed(torch.cat([rows * 1, rows * -1]))


def extreme_rows(features):
    rows = torch.randn(13, features)
    rows[0], rows[1], rows[2], rows[3] = 1, -1, 0, rows[3].abs()
    rows[4] *= 1e30
    rows[5] *= 1e-30
    rows[6] = torch.arange(features) % 509 / 2
    rows[7, -1], rows[8, 0], rows[9, 17] = math.nan, math.inf, -math.inf
    rows[10, 70], rows[11, :64] = 1e4, 0
    return rows


def narrow_table(format, rows, features):
    weight, indices = torch.randn(rows, features), torch.arange(rows).flip(0)[::3].contiguous()
    return (lambda at: narrow_embedding(input=at, weight=weight, format=format)), indices


def narrow_layers():
    relu, gelu = ("relu", {}), ("gelu", {"approximate": "none"})
    for format in ("fp16", "bf16", "int8", "int4"):
        for rows, features, out in (
            (1, 7, 1),
            (5, 3, 17),
            (13, 301, 70),
            (251, 9, 45),
            (2, 128, 167),
        ):
            yield narrow(format, torch.randn(rows, features), out, features)
        yield experts(29, 70, 37, format=format)
        yield narrow(format, torch.randn(3, 5, 19), 37, 19, bias=None, activation=gelu)
        yield narrow(format, torch.randn(4, 33), 9, 33, residual=torch.randn(4, 9), activation=relu)
        weight = torch.randn(21, 515)
        weight[0], weight[1], weight[2], weight[3, 5] = 1, -1, 0, math.nan
        yield narrow(format, extreme_rows(515), 21, 515, weight=weight, bias=None)
    for format in ("int8", "int4"):
        weight = torch.cat([worst_rows(2), unmixed(torch.eye(128))])
        yield narrow(format, worst_rows(2), *weight.shape, weight=weight, bias=None)
    for format in ("bf16", "int8"):
        yield narrow_table(format, 37, 75)


def each_kernel():
    """A few of the ways in which each kernel shares its work."""
    yield then(nn.Linear(130, 130), nn.GELU()), torch.randn(251, 130)  # enough to steal work
    yield Residual(nn.Linear(200, 200)), torch.randn(2, 200)
    yield (lambda a, b: (a @ b).tanh()), torch.randn(2, 17, 9), torch.randn(2, 9, 21)
    yield nn.Conv2d(6, 21, 3, 2, 1, groups=3), torch.randn(2, 6, 19, 23)
    yield then(nn.ConvTranspose2d(6, 10, 3, 2, 1, groups=2), nn.SiLU()), image(2, 6, 5, 7)
    yield nn.ConvTranspose1d(3, 32, 4, 2), torch.randn(1, 3, 9)
    for side in (8, 36):  # Winograd, with one block for the team and with one for each thread
        yield Residual(nn.Conv2d(32, 32, 3, padding=1)), image(1, 32, side, side)
    yield then(nn.Conv2d(21, 21, 3, padding=1, groups=21), nn.SiLU()), image(2, 21, 9, 17)
    yield experts(13, 5, 37)
    yield attention(40, 9, 8, 3, is_causal=True)
    yield attention(2, 200, 8, 3)
    yield nn.LSTM(5, 41, bidirectional=True), torch.randn(3, 3, 5)
    yield from orderings()
    yield nn.EmbeddingBag(11, 19), torch.randint(11, (23,)), torch.tensor([0, 0, 5, 22, 23])
    yield (lambda x: x.softmax(0).cumsum(1).sum(0)), torch.randn(70, 21)
    yield (lambda x, i: x.index_add(0, i, x)), torch.randn(9, 21), torch.randint(9, (9,))


def every_case():
    for family in (linear_layers, convolutions, transposed_convolutions, depthwise_convolutions):
        yield from family()
    yield from (*sequences(), *orderings(), *loops())


class OddLayers(nn.Module):
    """Each case is called on inputs of its own. Call the model on `inputs`."""

    def __init__(self, cases=None):
        super().__init__()
        cases = list(cases or every_case())
        self.functions = [function for function, *_ in cases]
        self.layers = nn.ModuleList(f for f in self.functions if isinstance(f, nn.Module))
        self.inputs = [[tuple(operands) for _, *operands in cases]]
        self.eval()

    def forward(self, operands):
        return [function(*each) for function, each in zip(self.functions, operands, strict=True)]
