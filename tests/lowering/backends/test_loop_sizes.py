"""The converters that cpu and cuda share, at other sizes than the sample's."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from acc.errors import RunError
from lowering import lower, profile
from tests.support.differential.fences import fenced

ROWS, BOTH = [{0: Dim("n")}], [{0: Dim("n"), 1: Dim("m")}]
on_both = pytest.mark.parametrize("backend", ["cpu", "cuda"])

AT_ANY_LENGTH = {
    "tiled backwards": lambda x: x.repeat(3, 1).flip(0),
    "rolled nothing": lambda x: x[1:].roll(2, 0) * 2,
    "nothing padded": lambda x: F.pad(x[1:], (0, 0, 2, 3 - x.shape[0] // 2)),
    "no rows picked from none": lambda x: x[1:][torch.arange(x.shape[0] - 1)],
    "nothing divided by zero": lambda x: x[1:].long() // (x.shape[0] - 1),
    "variance of nothing": lambda x: x[1:].var(0, correction=0),
    "pooled to nothing": lambda x: F.adaptive_avg_pool1d(x.T, x.shape[0] - 1),
    "pooled to nothing on the sample": lambda x: F.adaptive_avg_pool1d(x.T, x.shape[0] % 6),
    "as many channels as rows": lambda x: F.group_norm(x.repeat(2, 1)[None], 2),
    "whole numbers from a float": lambda x: torch.arange(1e9, 10**9 + x.shape[0], dtype=torch.long),
    "products that wrap": lambda x: (torch.arange(x.shape[0]) * 6364136223846793005 + 1) * 3 >= 0,
    "rounded to the same size": lambda x: F.interpolate(
        x.T[None], scale_factor=1.25, mode="linear"
    ),
    "rounded to twice the size": lambda x: F.interpolate(x[None, None], scale_factor=(2.25, 1)),
}


@pytest.mark.filterwarnings("ignore:var")
@on_both
@pytest.mark.parametrize("name", AT_ANY_LENGTH)
def test_a_sample_says_nothing_of_other_lengths(name, backend, device_for):
    model = AT_ANY_LENGTH[name]
    sample, *calls = (torch.randn(n, 5, device=device_for(backend)) * 9 for n in (6, 1, 2, 3, 9))
    with torch.device(sample.device):
        with fenced(seed=0):
            lowered = lower(model, sample, backend=backend, dynamic_shapes=ROWS, fallback=False)
        for x in calls:
            torch.testing.assert_close(lowered(x), model(x), equal_nan=True, rtol=1e-4, atol=1e-4)


@on_both
@pytest.mark.parametrize("read", [lambda rows: rows[:1] * 2, lambda rows: rows[:0].sum()])
def test_a_bad_index_fails_where_its_element_is_not_read(read, backend, device_for):
    x, good, bad = (torch.tensor(v, device=device_for(backend)) for v in ([1, 2], [0, 1], [0, 2]))
    lowered = lower(lambda x, index: read(x[index]), [x, good], backend=backend)
    with pytest.raises(RunError, match="out of range"):
        lowered(x, bad)


@on_both
def test_dtype_arguments_far_offsets_and_a_resize_that_keeps_the_size(backend, device_for):
    def model(x):
        yield (x > -9).sum(0, dtype=torch.bool)
        yield (x + 1000).softmax(1, dtype=torch.bfloat16)
        yield (x * 1e5).sum(1, dtype=torch.float16).isnan()
        yield torch.arange(x.shape[0], device=x.device) + (2**63 - 2) >= 0
        yield x.triu(-(2**63))
        yield F.interpolate(x.sqrt().T[None], size=256, mode="linear").isnan()

    sample, x = (torch.randn(n, 5, device=device_for(backend)) for n in (6, 256))
    lowered = lower(lambda x: [*model(x)], sample, backend=backend, dynamic_shapes=ROWS)
    torch.testing.assert_close(lowered(x), [*model(x)])


@pytest.mark.parametrize("model", [lambda x: F.layer_norm(x, [4000]), lambda x: x.std(1)])
def test_equal_values_have_no_spread(model):
    lowered = lower(model, torch.randn(2, 4000), backend="cpu")
    assert not lowered(torch.full((2, 4000), 123.7)).any()


CHAINS = {
    "reshapes and transposes": (lambda x, _: x.reshape(10, 21).t().reshape(6, 35).t(), None),
    "dynamic ones": (lambda x, _: x.t().reshape(x.shape), BOTH),
    "rolls": (lambda x, step: x.roll(step + 1, step % 2), BOTH),
    "slices joined": (lambda x, _: torch.cat([x[:, 3:], x[:, :3]], 1), BOTH),
    "sums of integers": (lambda x, step: x + x.roll(step * step + 1, step % 2), None),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_of_views_builds(name):
    step, dynamic_shapes = CHAINS[name]

    def model(x):
        for number in range(40):
            x = step(x, number)
        return x + 1

    x = torch.arange(210).view(6, 35)
    lowered = lower(model, x, backend="cpu", dynamic_shapes=dynamic_shapes, fallback=False)
    assert torch.equal(lowered(x), model(x))


def test_a_sample_of_one_row_does_not_hide_that_rows_share_work():
    def model(x, y):
        return x[:, None] * y.sin().exp()

    sample = [torch.randn(1), torch.randn(7)]
    lowered = lower(model, sample, backend="cpu", dynamic_shapes=[*ROWS, None])
    shared, _ = profile(lowered, sample, repeat=1).kernels
    assert len(shared.nodes) == 2


def test_an_empty_sample_does_not_decide_the_layout():
    def model(x):
        return x[1:].contiguous().clone()

    lowered = lower(model, torch.ones(3, 4, 1).permute(2, 1, 0), dynamic_shapes=ROWS)
    assert lowered(torch.ones(3, 4, 5).permute(2, 1, 0)).is_contiguous()
