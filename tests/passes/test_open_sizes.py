"""What follows a size that only a run can tell is native, and right on every call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from acc import acc_ops
from acc.errors import GuardError
from lowering import Backend, lower
from lowering.backends.reference import ReferenceBuilder
from lowering.build import handover

on_both = pytest.mark.parametrize("backend", ["cpu", "onnx"])
LINEAR, TABLE = nn.Linear(4, 4).eval(), nn.Embedding(10, 4).eval()


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def in_pytorch(monkeypatch):
    """Counts the times that PyTorch ran a partition in the backend's place."""
    runs, run = [], handover.interpret
    monkeypatch.setattr(handover, "interpret", lambda *args: runs.append(1) or run(*args))
    return runs


def left(fast):
    return [op.op for op in fast.report.fallbacks]


def agree(fast, model, *call):
    torch.testing.assert_close(fast(*call), model(*call), atol=1e-4, rtol=1e-4, equal_nan=True)


class Leaf(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class After(nn.Module):
    def __init__(self, leaf, rest):
        super().__init__()
        self.leaf, self.rest = Leaf(leaf), rest

    def forward(self, x):
        return self.rest(self.leaf(x), x)


def with_rows(count):
    """Five rows, of which `count` start with a positive number."""
    signs = torch.where(torch.arange(5) < count, 1, -1)
    return (torch.rand(5, 4) + 0.1) * signs[:, None]


def positive_rows(x):
    return x[x[:, 0] > 0]


@on_both
@pytest.mark.parametrize("sampled", [0, 3])
@pytest.mark.parametrize("as_leaf", [False, True])
def test_layers_after_a_filter_are_one_partition(backend, sampled, as_leaf, in_pytorch):
    def rest(rows, x):
        y = LINEAR(rows).relu() + rows
        return y.view(y.shape[0], 2, 2).softmax(-1).flatten(1)[1:].sum(0) + x[0]

    model = After(positive_rows, rest).eval()
    leaves = [Leaf] * as_leaf
    fast = lower(model, [with_rows(sampled)], backend=backend, leaf_module_list=leaves)
    assert len(left(fast)) == as_leaf and len(fast.report.partitions) == 2 - as_leaf
    in_pytorch.clear()
    for count in (2, 5):
        agree(fast, model, with_rows(count))
    assert not in_pytorch
    for count in (0, 1):
        agree(fast, model, with_rows(count))


def test_a_broadcast_that_the_sample_did_not_show_is_still_made():
    def model(x, y):
        return (positive_rows(x) + positive_rows(y)).relu()

    fast = lower(model, [with_rows(3), with_rows(3)], backend="cpu")
    assert not left(fast)
    for counts in ((2, 2), (1, 4), (4, 1), (0, 1)):
        agree(fast, model, *map(with_rows, counts))
    with pytest.raises(RuntimeError):
        fast(with_rows(2), with_rows(4))


@pytest.mark.parametrize(
    ("other", "error"),
    [
        (lambda x: x[:, :3], RuntimeError),
        (lambda x: x[0], GuardError),
        (lambda x: x.double(), GuardError),
        (lambda x: x.tolist(), GuardError),
        (lambda x: x.to("meta"), RuntimeError),
        (lambda x: x.to_sparse(), None),
        (lambda x: torch._efficientzerotensor(x.shape), None),
        (lambda x: x.t().contiguous().t(), None),
    ],
)
def test_what_a_leaf_hands_over_is_checked(other, error):
    model = After(lambda x: x * 2 if x.sum() > 0 else other(x), lambda y, x: LINEAR(y) + x).eval()
    fast, x = lower(model, [with_rows(5)], backend="cpu", leaf_module_list=[Leaf]), with_rows(0)
    if error is None:
        agree(fast, model, x)
    else:
        with pytest.raises(error):
            fast(x)


@on_both
def test_an_op_with_no_rule_has_no_guessed_size(backend, in_pytorch):
    def model(wave):
        frames = torch.view_as_real(torch.fft.fft(wave.unfold(0, 400, 160).T))
        return frames.square().sum(-1).log1p() / frames.shape[1]

    fast = lower(model, [torch.rand(1600)], backend=backend, dynamic_shapes=[{0: Dim("n")}])
    assert left(fast) == ["fft_fft", "view_as_real"]
    agree(fast, model, torch.rand(3200))
    assert not in_pytorch


@on_both
@pytest.mark.parametrize(
    ("model", "numbers"),
    [
        (lambda x, t: LINEAR(x) * t.item() + 1, (0.5, -2.0)),
        (lambda x, t: LINEAR(x) / (1 - t.item()) ** 2, (0.5, -2.0)),
        (lambda x, t: LINEAR(x).clamp(-1, t.item()), (0.5, 2.0)),
        (lambda x, t: LINEAR(x).masked_fill(x > t.item(), t.item()), (0.5, -1.0)),
        (lambda x, t: LINEAR(x + torch.full((3, 4), t.item())), (0.5, -1.0)),
        (lambda x, t: LINEAR(x) * torch.tensor([[t.item()], [2], [-t.item()]]), (0.5, 3.0)),
        (lambda x, t: LINEAR(x) * (torch.arange(4) * t.item()), (0.5, 3.0)),
        (lambda x, t: LINEAR(x) * x.shape[0] ** -0.5 + t.item(), (2, -7)),
        (lambda x, t: LINEAR(x) + TABLE(torch.arange(t.item(), t.item() + 3)), (2, 0, 5)),
        (lambda x, t: LINEAR(x)[: t.item()].relu(), (2, 1, 7)),
        (lambda x, t: LINEAR(x)[t.item()].relu(), (-1, -3)),
        (lambda x, t: LINEAR(x).repeat(t.item(), 1).view(t.item(), -1), (2, 1, 5)),
        (lambda x, t: F.pad(LINEAR(x), (t.item(), 0)), (2, 1, 0)),
    ],
)
def test_a_number_read_from_an_input_cuts_nothing(backend, model, numbers, in_pytorch):
    x, dtype = torch.randn(3, 4), torch.int64 if type(numbers[0]) is int else torch.float64
    calls = [(x, torch.tensor(number, dtype=dtype)) for number in numbers]
    fast = lower(model, calls[0], backend=backend, dynamic_shapes=True)
    assert not left(fast) and len(fast.report.partitions) == 1
    for call in calls:
        agree(fast, model, *call)
    assert not in_pytorch


@pytest.mark.parametrize(
    "model",
    [
        lambda x, n: x[:n] * 2,
        lambda x, n: x[n] * 2,
        lambda x, n: (y := (x * 2).view(n, 4)).sum() * y.shape[0],
        lambda x, n: x.narrow(0, n, 1) * 2,
        lambda x, n: torch.ones(n, 4) + x,
        lambda x, n: x.long() * 2 ** (n - 1),
        lambda x, n: x.long() ** n,
    ],
)
def test_a_number_of_any_sign_gives_eagers_result_or_an_error(model):
    x = torch.randn(3, 4)

    def read(x, t):
        return model(x, t.item())

    sample = next(n for n in (3, 1) if not fails(model, x, n))
    fast = lower(read, [x, torch.tensor(sample)], backend="cpu")
    for n in range(-4, 5):
        if fails(model, x, n):
            assert fails(fast, x, torch.tensor(n))
        else:
            agree(fast, read, x, torch.tensor(n))


def fails(function, *call):
    try:
        function(*call)
    except (RuntimeError, IndexError):
        return True
    return False


def test_pytorch_runs_a_call_that_a_converter_did_not_expect(in_pytorch):
    backend = Backend("even", ReferenceBuilder, sizes="symbolic")

    @backend.converter(acc_ops.neg)
    def wrong_for_long_inputs(builder, input):
        builder.expect("lt", builder.result.shape[0], 5)
        return -input[:4]

    fast = lower(torch.neg, [torch.randn(3)], backend=backend, dynamic_shapes=True)
    agree(fast, torch.neg, torch.randn(4))
    assert not in_pytorch
    agree(fast, torch.neg, torch.randn(5))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.nonzero().chunk(3)[-1],
        lambda x: x * len(x.nonzero().chunk(3)),
        lambda x: x * x.nonzero().squeeze().dim(),
    ],
)
def test_the_number_of_parts_or_dims_of_an_open_result_is_guarded(model):
    fast = lower(model, [torch.tensor([1.0, 0, 0])], backend="reference")
    agree(fast, model, torch.tensor([0, 2.0, 0]))
    with pytest.raises(GuardError):
        fast(torch.ones(3))


def test_a_split_into_parts_of_no_rows_fails():
    def model(x):
        return x.split(len(x.nonzero()))[0] * 2

    fast = lower(model, [torch.ones(3)], backend="reference")
    assert fails(model, torch.zeros(3))
    assert fails(fast, torch.zeros(3))


def test_a_split_of_no_rows_into_parts_of_no_rows_is_lowered():
    def model(x):
        rows = x[x > 0]
        rows[:1] += 1
        return rows.split(rows.shape[0] % 3)[-1] * 2

    agree(lower(model, [torch.zeros(3)], backend="reference"), model, torch.zeros(3))


def test_a_division_by_a_count_of_zero_fails_even_if_it_cancels():
    def model(x):
        count = len(x.nonzero())
        return x * (count // count)

    fast = lower(model, [torch.ones(3)], backend="reference")
    with pytest.raises(ZeroDivisionError):
        fast(torch.zeros(3))
