"""Sorting and selecting: ties and NaN fall as they do in eager."""

import math

import pytest
import torch
import torchvision
from torch.export import Dim

from acc.errors import AccError
from lowering import load, lower

on_both = pytest.mark.parametrize("backend", ["cpu", "onnx"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def same(fast, model, *call):
    torch.testing.assert_close(fast(*call), model(*call), rtol=0, atol=0, equal_nan=True)


def unlucky(length):
    """Musser's sequence, on which a median of three is nearly the least, time after time."""
    half = length // 2
    low = [at + 1 if at % 2 == 0 else half + at for at in range(half)]
    return torch.tensor(low + list(range(2, 2 * half + 1, 2)))


def hard_rows(length):
    rows = torch.randn(6, length)
    rows[0, length // 2] = math.nan if length % 2 else 0
    rows[1], rows[2], rows[3] = rows[1].round(), rows[2].relu(), 0
    rows[4] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40])[
        torch.randint(7, (length,))
    ]
    rows[5, : length // 2 * 2] = unlucky(length) // 2
    return rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_ties_fall_as_in_eager(dtype, threads):
    def model(x):
        n = x.shape[1]
        return [
            *(x.sort(descending=d, stable=s) for d in (False, True) for s in (False, True)),
            *(x.topk(k, 1, d) for k in (1, n // 70, n // 3, n - 1, n) for d in (False, True)),
            *(x.topk(k, sorted=False) for k in (n // 70, n // 3)),
            x.T.argsort(0),
        ]

    def rows(length):
        x = hard_rows(length)
        return (
            x.to(dtype)
            if dtype.is_floating_point
            else (x.nan_to_num(9, 9, 9).long() * 3**37).to(dtype)
        )

    threads(3)
    dims = [{1: Dim("length")}]
    fast = lower(model, [rows(300)], backend="cpu", dynamic_shapes=dims, fallback=False)
    for length in (1, 2, 4, 16, 17, 64, 65, 141, 3000):
        same(fast, model, rows(length))


def test_a_sort_that_torch_does_faster_is_left_to_it_unless_that_is_forbidden():
    ids = torch.randint(9, (40_000,))
    (left,) = lower(torch.argsort, [ids], backend="cpu").report.fallbacks
    assert "PyTorch is the faster" in left.reason
    same(lower(torch.argsort, [ids], backend="cpu", fallback=False), torch.argsort, ids)


def test_more_than_there_are_is_refused():
    fast = lower(lambda x: x.topk(3), [torch.randn(4)], backend="cpu", dynamic_shapes=True)
    with pytest.raises(AccError):
        fast(torch.randn(2))


def filters(x, y):
    keep = x[:, 0] > 0
    return [
        x.nonzero(),
        *torch.where(x > 1),
        x.masked_select(y > 0),
        x[keep] * 2 + x.abs()[keep],
        x[..., y.bool()],
        (kept := x[keep])[kept[:, 1] < 0],
    ]


@on_both
def test_filters_are_native_at_any_count(backend, threads):
    threads(3)
    sample, dims = [torch.randn(9, 5).relu() - 0.1, torch.randn(5)], [{0: Dim("n")}, None]
    fast = lower(filters, sample, backend=backend, dynamic_shapes=dims, fallback=False)
    for x in (torch.randn(1, 5), torch.randn(2001, 5).round(), torch.zeros(3, 5), hard_rows(5)):
        same(fast, filters, x, torch.randn(5).relu())
        same(fast, filters, x, torch.zeros(5))


@on_both
def test_a_mask_of_another_length_than_a_filtered_tensor_is_refused(backend):
    def model(x, y):
        return x[x > 0][y[y > 0] > 1]

    x = torch.tensor([1.0, 2, 3])
    fast = lower(model, [x, x], backend=backend, fallback=False)
    same(fast, model, x - 1.5, x - 1.5)
    with pytest.raises((RuntimeError, IndexError)):
        fast(x, x - 1)


def test_values_go_under_a_mask_if_there_are_enough():
    def model(x, rows):
        y = x.clone()
        y[x[:, 0] > 0] = rows
        return y, x.index_put((x[:, 0] > 0,), rows, accumulate=True), x.masked_scatter(x > 1, rows)

    x, dims = torch.tensor([[1.0, 2], [0, 1], [1, 0]]), [None, {0: Dim("n")}]
    fast = lower(model, [x, torch.randn(2, 2)], backend="cpu", dynamic_shapes=dims, fallback=False)
    for count in (1, 2):
        same(fast, model, x, torch.randn(count, 2))
    for call in ((x, torch.randn(3, 2)), (x + 5, torch.randn(1, 2))):
        with pytest.raises(AccError, match="the mask"):
            fast(*call)


def boxes(count):
    """Small whole numbers, so that overlaps are often exactly at the threshold."""
    corners = torch.randint(12, (count, 2)).float()
    found = torch.cat([corners, corners + torch.randint(-1, 6, (count, 2))], 1)
    found[7::31, 1], found[9::41, 2] = math.nan, math.inf
    scores = torch.rand(count).round(decimals=1)
    scores[5::23] = math.nan
    return found, scores


@on_both
def test_nms_keeps_the_boxes_that_torchvision_keeps(backend, tmp_path):
    def model(found, scores):
        kept = [torchvision.ops.nms(found, scores, overlap) for overlap in (0, 0.2, 1 / 3, 0.5)]
        return kept, found[kept[1][:5]]

    dims = [{0: Dim("boxes")}] * 2
    fast = lower(model, boxes(50), backend=backend, dynamic_shapes=dims, fallback=False)
    for count in (1, 17, 900):
        same(fast, model, *boxes(count))
    if backend == "onnx":
        with pytest.raises(AccError, match="depends on data"):
            fast.export(tmp_path / "model.onnx")
    else:
        fast.save(tmp_path / "model.acc")
        same(load(tmp_path / "model.acc"), model, *boxes(30))


@on_both
def test_nms_after_a_threshold_that_may_leave_nothing(backend):
    def model(found, scores):
        likely = scores > 0.5
        return torchvision.ops.nms(found[likely], scores[likely], 0.3)

    fast = lower(model, boxes(50), backend=backend, fallback=False)
    found, scores = boxes(50)
    for scale in (1, 0):
        same(fast, model, found, scores * scale)


def test_the_turns_of_a_loop_that_filters_share_their_code(tmp_path, monkeypatch):
    def loops_for(turns):
        def model(x, labels):
            return [x[labels == label].exp().sum() for label in range(turns)]

        monkeypatch.setenv("ACC_DUMP", str(folder := tmp_path / str(turns)))
        lowered = lower(model, [torch.randn(50), torch.arange(50) % 8], backend="cpu")
        other = torch.randn(50), torch.randint(6, (50,))
        torch.testing.assert_close(lowered(*other), model(*other))
        return sum(file.read_text().count("vec_exp(") for file in folder.rglob("*-loops.c"))

    assert 0 < loops_for(2) == loops_for(8)
