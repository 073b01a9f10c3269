"""The C kernels at the edges of their dynamic sizes, between guard pages."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from acc import acc_ops
from acc.errors import AccError, RunError
from lowering import lower
from lowering.backends.cpu.runtime.native import NativeProgram
from tests.support.differential.fences import fenced

ATTEND = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fenced():
    with torch.no_grad(), fenced(0):
        yield


def assert_same(fast, model, *inputs):
    try:
        expected = model(*inputs)
    except (RuntimeError, IndexError, ValueError):
        with pytest.raises(AccError):
            fast(*inputs)
        return
    with mock.patch.object(
        NativeProgram, "run", autospec=True, side_effect=NativeProgram.run
    ) as run:
        torch.testing.assert_close(fast(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert run.called, "PyTorch ran it"


def after_a_cut(layer):
    """The layer on all of a batch but its first element."""
    return lambda x: layer(x[1:])


# A function, and its input's shape with None for each dynamic size.
EMPTYING = {
    "depth": (lambda x: (x[1:].T @ x[1:] + 1).relu(), (None, 19)),
    "rows and columns": (lambda x: x[1:] @ x[1:].T, (None, 5)),
    "matrices": (lambda x: x[1:] @ x[1:].mT, (None, 3, 5)),
    "keys": (lambda x: ATTEND(x, x[:, :, 1:], x[:, :, 1:]), (1, 2, None, 8)),
    "queries": (lambda x: ATTEND(x[:, :, 1:], x, x), (1, 2, None, 8)),
    "plain softmax": (lambda x: (x @ x[:, 1:].mT).softmax(-1) @ x[:, 1:], (2, None, 8)),
    "linear": (after_a_cut(nn.Linear(5, 70)), (None, 5)),
    "conv": (after_a_cut(nn.Conv2d(3, 5, 3, padding=1)), (None, 3, None, 4)),
    "winograd": (after_a_cut(nn.Conv2d(32, 32, 3, padding=4)), (None, 32, None, 9)),
    "depthwise": (after_a_cut(nn.Conv2d(20, 20, 3, 1, (9, 1), groups=20)), (None, 20, None, 8)),
    "wide padding": (nn.Conv2d(17, 5, 3, 2, 7, dilation=3), (1, 17, None, None)),
    "transposed": (after_a_cut(nn.ConvTranspose2d(4, 5, 3, 2, 1)), (None, 4, None, 3)),
    "lstm": (after_a_cut(nn.LSTM(3, 5, batch_first=True, bidirectional=True)), (None, None, 3)),
    "gru": (after_a_cut(nn.GRU(3, 5, batch_first=True)), (None, 2, 3)),
}


@pytest.mark.parametrize("name", EMPTYING)
def test_sizes_down_to_nothing(name, threads):
    model, shape = EMPTYING[name]

    def drawn(*values):
        given = iter(values)
        return torch.randn([size or next(given) for size in shape])

    dims = {dim: Dim(f"n{dim}") for dim, size in enumerate(shape) if size is None}
    fast = lower(model, drawn(6, 7), backend="cpu", dynamic_shapes=[dims], fallback=False)
    for count, values in itertools.product((1, 3), itertools.product((1, 2, 21), repeat=len(dims))):
        threads(count)
        assert_same(fast, model, drawn(*values))


def test_values_that_are_one_row_repeated():
    def model(query, key, row):
        return ATTEND(query, key, row.expand(1, 2, 9, 32))

    inputs = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 9, 8), torch.randn(1, 2, 1, 32)
    assert_same(lower(model, inputs, backend="cpu", verify=False), model, *inputs)


def test_a_fused_residual_does_not_broadcast():
    weight = torch.randn(8, 8)

    def model(x, y):
        return acc_ops.fused_linear(input=x, weight=weight, bias=None, residual=y)

    dims = [{0: Dim("n")}, {0: Dim("m")}]
    fast = lower(model, list(torch.randn(2, 5, 8)), backend="cpu", dynamic_shapes=dims)
    for rows in (500, 1):
        assert_same(fast, model, torch.randn(500, 8), torch.randn(rows, 8))


def test_a_product_deeper_than_is_packed_at_once():
    left, right = torch.randint(-3, 4, (250, 17000)).float(), torch.randint(4, (17000, 3)).float()
    assert torch.equal(lower(torch.matmul, [left, right], backend="cpu")(left, right), left @ right)


@pytest.mark.parametrize(
    ("rank", "groups", "channels", "out_channels"),
    [
        *((rank, 1, 7, 21) for rank in (1, 2, 3)),
        *((rank, 18, 1, 1) for rank in (1, 2)),
        *((2, 1, 7, 1), (3, 1, 1, 3), (1, 3, 7, 8), (2, 3, 2, 96), (2, 18, 2, 2)),
    ],
)
def test_transposed_convolutions_of_any_geometry(rank, groups, channels, out_channels, threads):
    pick = random.Random(rank * 1000 + groups * out_channels).choice

    def each(*options):
        return [pick(options) for _ in range(rank)]

    stride = each(1, 2, 3)
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        groups * channels,
        groups * out_channels,
        each(1, 2, 3, 4),
        stride,
        each(0, 0, 1, 2),
        [pick(range(step)) for step in stride],
        groups,
        dilation=each(1, 1, 2),
    )
    dims = {dim: Dim(f"n{dim}") for dim in (0, *range(2, rank + 2))}
    sample = torch.randn(2, layer.in_channels, *[6] * rank)
    fast = lower(layer, sample, backend="cpu", dynamic_shapes=[dims], fallback=False)
    for count in (1, 2, 3, 7):
        threads(count)
        sides = each(5, 6, round(900 ** (1 / rank)))
        assert_same(fast, layer, torch.randn(pick((1, 2)), layer.in_channels, *sides))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_last", [False, True])
def test_bags_of_any_offsets(mode, has_last):
    layer = nn.EmbeddingBag(11, 19, mode=mode, include_last_offset=has_last)

    def model(indices, offsets):
        return layer(indices[1:], offsets)

    sample, dims = [torch.arange(6), torch.tensor([0, 2, 5])], [{0: Dim("n")}, {0: Dim("m")}]
    fast = lower(model, sample, backend="cpu", dynamic_shapes=dims, fallback=False)
    for count, offsets in ((0, [0, 0]), (1, [0, 0, 1, 1]), (9, [0, 9, 9]), (9, [0, 1, 4, 9])):
        assert_same(fast, model, torch.arange(count + 1), torch.tensor(offsets))
    short = torch.arange(10), torch.tensor([0, 4, 7])
    if has_last and mode != "sum":
        with pytest.raises(RunError, match="last offset"):
            fast(*short)
    else:
        assert_same(fast, model, *short)
    for offsets in ([1, 5], [0, 4, 2, 5], [0, 6], [0, -1, 5], [0, 2**62], [0, -(2**63)]):
        with pytest.raises(RunError, match="offsets"):
            fast(torch.arange(6), torch.tensor(offsets))
