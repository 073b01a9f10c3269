"""What a model keeps from its first call does not make the second an error."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from acc import acc_tracer
from acc.errors import GuardError
from lowering import lower


class LastGrid(nn.Module):
    """As a detector's head does. The class has the first values."""

    shape, anchors, strides = None, torch.empty(0), torch.empty(0)

    def forward(self, x):
        if self.shape != x.shape:
            places = torch.arange(x.shape[1], dtype=x.dtype) + 0.5
            self.anchors, self.strides = (t[None] for t in (places, torch.full_like(places, 8)))
            self.shape = x.shape
        return (x + self.anchors) * self.strides


class LastLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.frequency = 0, nn.Buffer(torch.tensor(0.3))

    def forward(self, x):
        if (length := x.shape[1]) != self.length:
            self.length, self.cos = length, (torch.linspace(0, 1, length) * self.frequency).cos()
        return x * self.cos


class GridOfTheLastShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.grids = [torch.empty(0)]

    def forward(self, x):
        if self.grids[0].shape[1:] != x.shape[1:]:
            self.grids[0] = torch.arange(x.shape[1])[None] * 0.5
        return x + self.grids[0]


class Rebuilt(nn.Module):
    """A rotary table that is made again when it is too short."""

    def __init__(self):
        super().__init__()
        self.fill(2)

    def fill(self, length):
        self.longest = length
        self.register_buffer("cos", torch.linspace(0, 1, length).cos(), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.longest:
            self.fill(x.shape[1])
        return x * self.cos[: x.shape[1]].to(x.dtype)


class Extended(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Buffer(torch.arange(2.0))

    def forward(self, x):
        if (have := len(self.table)) < x.shape[1]:
            self.table = torch.cat([self.table, torch.arange(have, 2 * x.shape[1])])
        return x + self.table[: x.shape[1]]


class ConvertedOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(9, dtype=torch.float64)

    def forward(self, x):
        if self.table.dtype != x.dtype:
            self.table = self.table.to(x.dtype)
        return x + self.table[: x.shape[1]]


class ConvertedAlways(ConvertedOnce):
    def forward(self, x):
        self.table = self.table.to(dtype=x.dtype, device=x.device)
        return x + self.table[: x.shape[1]]


class ByKey(nn.Module):
    def __init__(self):
        super().__init__()
        self.masks = {}

    def forward(self, x):
        if (key := (x.shape[1], x.device)) not in self.masks:
            self.masks[key] = torch.ones(x.shape[1], x.shape[1]).tril()
        return x @ self.masks[key]


class FromTheWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unit = nn.Parameter(torch.arange(1.0, 10)), None

    def forward(self, x):
        if self.unit is None:
            self.unit = self.weight / self.weight.norm()
        return x * self.unit[: x.shape[1]]


class FilledInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bias = nn.Buffer(torch.zeros(9)), nn.Buffer(torch.zeros(2))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            self.table.copy_(torch.arange(9))
            self.bias[:1].fill_(3)
            self.ready = True
        return x * self.table[: x.shape[1]] + self.bias.sum()


class FilledForTheFirstSize(FilledInPlace):
    def forward(self, x):
        if not self.ready:
            self.table[: x.shape[1]], self.ready = torch.linspace(0, 1, x.shape[1]), True
        return x * self.table[: x.shape[1]]


class KeyedByTheWrongSize(nn.Module):
    rows = None

    def forward(self, x):
        if self.rows != x.shape[0]:
            self.rows, self.scale = x.shape[0], torch.ones(()) / x.shape[1]
        return x * self.scale


class DiffersAfterTheFirstMiss(LastGrid):
    def forward(self, x):
        is_first = self.shape is None
        if self.shape != x.shape:
            self.shape, self.anchors = x.shape, torch.arange(x.shape[1]) * (1 if is_first else 2)
        return x + self.anchors


ANY_SIZE = [LastGrid, LastLength, ConvertedOnce, ConvertedAlways, FromTheWeights, FilledInPlace]
PINNED = [
    GridOfTheLastShape,
    Rebuilt,
    Extended,
    ByKey,
    FilledForTheFirstSize,
    KeyedByTheWrongSize,
    DiffersAfterTheFirstMiss,
]


@pytest.mark.parametrize("build", [acc_tracer.trace, lower])
@pytest.mark.parametrize("cls", [*ANY_SIZE, *PINNED])
@torch.no_grad()
def test_calls_like_the_sample(cls, build):
    fast, eager = build(cls().eval(), torch.randn(2, 5)), cls()
    for x in torch.randn(3, 2, 5):
        torch.testing.assert_close(fast(x), eager(x))


@pytest.mark.parametrize("cls", ANY_SIZE)
@torch.no_grad()
def test_a_cache_that_is_only_a_shortcut_pins_no_size(cls):
    sizes = [{0: Dim("rows"), 1: Dim("length", max=9)}]
    traced = acc_tracer.trace(cls().eval(), torch.randn(2, 5))
    lowered, eager = lower(cls().eval(), torch.randn(2, 5), dynamic_shapes=sizes), cls()
    for shape in [(2, 5), (2, 7), (3, 7), (3, 7), (1, 2)]:
        x = torch.randn(shape)
        expected = eager(x)
        torch.testing.assert_close((traced(x), lowered(x)), (expected, expected))


@pytest.mark.parametrize("cls", PINNED)
def test_any_other_cache_pins_the_sizes(cls):
    traced = acc_tracer.trace(cls().eval(), torch.randn(2, 5))
    traced(torch.randn(2, 5))
    with pytest.raises(GuardError):
        traced(torch.randn(2, 4))


@pytest.mark.parametrize("read", ["in the write", "before the write"])
def test_a_write_that_could_not_be_repeated_is_guarded(read):
    class Once(FilledInPlace):
        def forward(self, x):
            before = 0 if read == "in the write" else self.bias.min()
            if not self.ready:
                self.bias[:1] = self.bias[:1] + 1 if read == "in the write" else 3
                self.ready = True
            return x + before + self.bias

    model = Once().eval()
    traced = acc_tracer.trace(model, torch.ones(2))
    assert not model.bias.any()
    torch.testing.assert_close(traced(torch.ones(2)), Once()(torch.ones(2)))
    with pytest.raises(GuardError):
        traced(torch.ones(2))
