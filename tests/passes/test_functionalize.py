import pytest
import torch
from torch import nn

from acc import acc_tracer
from acc.errors import GuardError
from lowering import lower
from passes import default_pipeline
from tests.support.graphs import B, assert_becomes, ops_in, optimized

ROWS = (B, 4, 6)


def in_place(x):
    return x.sin().mul_(2).relu_()


def through_views(x):
    y = x.sin()
    row, turned = y[:, 1], y.mT
    turned[:, :2].zero_()
    return row + 1


def old_value_survives(x):
    y = x.sin()
    before = y.clone()
    y += 1
    return y - before * 2


def writes_its_input(x):
    x[:, 0] += 1
    return x.cos()


def casts_as_it_writes(x):
    counts = x.long()
    counts[:, 0] = x[:, 1] * 0.5
    return counts


def through_a_diagonal(x):
    y = x.sin()
    y.diagonal(0, 1, 2).zero_()
    return y.cos()


def test_writes_to_temporaries_disappear():
    assert_becomes("sin mul relu", in_place, ROWS)
    assert_becomes("sin add mul sub", old_value_survives, ROWS)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [through_views, casts_as_it_writes])
def test_a_write_through_a_view_becomes_a_pure_op(function, dynamic):
    ops = ops_in(optimized(function, ROWS, dynamic=dynamic, nan=False)).split()
    assert "setitem" in ops and "copy_" not in ops


def test_an_input_is_written_back_last():
    ops = ops_in(optimized(writes_its_input, ROWS)).split()
    assert ops.index("copy_") == len(ops) - 1


def test_a_write_that_cannot_be_undone_stays_in_pytorch():
    optimized(through_a_diagonal, ROWS)
    report = lower(through_a_diagonal, torch.randn(2, 4, 6), backend="reference").report
    assert all("diagonal shares the memory" in op.reason for op in report.fallbacks)
    assert "copy_" in [op.op for op in report.fallbacks]


def test_a_copy_of_memory_that_changes_in_place_is_made_before_the_write():
    def model(x):
        source, copy = x.sin(), torch.zeros(2, *x.shape)
        copy.copy_(source)
        source.index_fill_(0, torch.tensor([0]), 2)
        return copy[1] * -1, source

    optimized(model, ROWS)


def test_buffers_are_written_back():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 3))

        def forward(self, x):
            self.total[0].add_(x)
            return self.total.sum(0)

    model, x = Running().eval(), torch.arange(3.0)
    module = default_pipeline().run(acc_tracer.trace(model, x))
    assert not model.total.any()
    assert torch.equal(module(x), x) and torch.equal(module(x), 2 * x)
    assert torch.equal(model.total[0], 2 * x)


def test_inputs_that_overlap_a_written_one_are_refused():
    def model(x, y):
        x.add_(1)
        return y * 2

    lowered, x = lower(model, [torch.ones(3), torch.ones(3)], backend="reference"), torch.ones(4)
    with pytest.raises(GuardError, match="shares memory"):
        lowered(x[:3], x[1:])
    assert torch.equal(x, torch.ones(4))


def test_a_write_through_reshape_guards_the_strides():
    def model(x):
        x.reshape(-1)[0] = 5
        return x + 1

    lowered = lower(model, torch.zeros(2, 3), backend="reference")
    assert lowered(torch.zeros(2, 3))[0, 0] == 6
    with pytest.raises(GuardError):
        lowered(torch.zeros(3, 2).T)


def test_a_failed_guard_writes_nothing_back():
    def model(x):
        x.mul_(2)
        return x + 1 if x.sum() > 0 else x - 1

    lowered, x = lower(model, torch.ones(3), backend="reference"), -torch.ones(3)
    with pytest.raises(GuardError):
        lowered(x)
    assert torch.equal(x, -torch.ones(3))


def checked(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x.abs()


def test_checks_on_values_are_removed_and_listed_unless_kept():
    lowered = lower(checked, torch.ones(3), backend="reference")
    assert torch.equal(lowered(-torch.ones(3)), torch.ones(3))
    assert [at.function for at in lowered.report.removed_checks] == ["checked"]
    with pytest.raises(ValueError, match="negative"):
        lower(checked, torch.ones(3), backend="reference", keep_checks=True)(-torch.ones(3))
