"""An op that can fail runs only on the calls on which the model would run it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from acc.errors import AccError, GuardError
from lowering import lower

TABLE = torch.randn(10, 4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "work",
    [
        lambda i: F.embedding(i, TABLE),
        lambda i: TABLE[i],
        lambda i: TABLE.index_fill(0, i, 0),
        lambda i: F.one_hot(i, 10),
        lambda i: 7 // (i - 10**15),
        lambda i: torch.ones(i.max().item()),
        lambda i: TABLE * (1 / (i.max().item() - 10**15)),
        lambda i: TABLE[i.tolist()[1]] * 2,
        lambda i: TABLE[:2][i < 10].view(2, 4) * 2,
    ],
)
def test_work_behind_a_guard_waits_for_it(backend, work):
    fast = lower(lambda i: work(i) if i.max() < 10 else i, [torch.tensor([1, 2])], backend=backend)
    with pytest.raises(GuardError, match="depends on"):
        fast(torch.tensor([1, 10**15]))


def test_work_on_weights_behind_a_guard_is_not_done_at_load_time():
    rows = torch.tensor([1, 2])
    fast = lower(lambda x: x + TABLE[rows] if rows.max() < 10 else x, [torch.ones(4)])
    rows += 10
    with pytest.raises(GuardError, match="depends on"):
        fast(torch.ones(4))


def test_harmless_work_passes_a_guard():
    def model(x):
        y = x.exp()
        return (y // 2).relu() @ TABLE if y.sum() > 0 else x

    assert len(lower(model, [torch.randn(2, 10)], backend="cpu").report.partitions) == 1


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2


def test_no_write_is_made_before_the_fault_that_came_first():
    counter = Counter()

    def model(i, x):
        rows = TABLE[i]
        x.add_(1)
        return rows, counter(x)

    fast = lower(model, [torch.tensor([1]), torch.ones(2)], leaf_module_list=[Counter])
    x, calls = torch.ones(2), counter.calls
    with pytest.raises(AccError):
        fast(torch.tensor([10]), x)
    assert x.tolist() == [1, 1] and counter.calls == calls


def test_indexing_a_uniform_mask_still_fails_out_of_range():
    def model(i, mask):
        return torch.ones(3, dtype=torch.bool)[i] & mask

    fast = lower(model, [torch.tensor([1]), torch.tensor([True])])
    with pytest.raises(AccError):
        fast(torch.tensor([3]), torch.tensor([True]))


@pytest.mark.parametrize(
    ("select", "sample", "other"),
    [(slice(3), 3, 5), (slice(3), 5, 3), (slice(None, None, 2), 4, 5)],
)
def test_whether_a_reshape_copies_is_not_taken_from_the_sample(select, sample, other):
    def model(x):
        y = x * 2
        y[:, select].reshape(-1).add_(1)
        return y

    try:
        fast = lower(model, [torch.randn(2, sample)], dynamic_shapes=[{1: Dim("n", min=2)}])
        result = fast(x := torch.randn(2, other))
    except GuardError:
        return
    torch.testing.assert_close(result, model(x))


@pytest.mark.parametrize("backend", ["cpu", "onnx", "reference"])
@pytest.mark.parametrize("use", [lambda y: 2, lambda y: y.shape[0], torch.zeros_like])
def test_a_result_that_nothing_reads_still_fails(backend, use):
    fast = lower(lambda x, i: x * use(x[i]), [torch.ones(1), torch.tensor([0])], backend=backend)
    with pytest.raises((AccError, IndexError)):
        fast(torch.ones(1), torch.tensor([5]))
