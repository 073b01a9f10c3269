"""Generated loops: in vectors, in tiles, in stages, and on any number of threads."""

import pytest
import torch
from torch.export import Dim

from acc.ir import structure
from lowering import assert_agrees, lower, profile
from tests.support import loop_nests
from tests.support.differential.fences import fenced
from tests.support.odd_layers import OddLayers


@pytest.mark.parametrize("family", loop_nests.FAMILIES)
def test_a_result_is_the_same_on_any_number_of_threads(family, threads):
    model = OddLayers(family())
    with fenced(seed=0):
        lowered = lower(model, model.inputs, backend="cpu", fallback=False, verify=False)
    threads(1)
    assert_agrees(model, lowered, [model.inputs])
    alone = structure.tensors_in(lowered(*model.inputs))
    threads(7)
    assert all(map(torch.equal, alone, structure.tensors_in(lowered(*model.inputs))))


def test_stages_that_a_sample_of_one_gets_hold_at_any_size():
    def model(x, y):
        return x.mean(), x.amax(0), x.T.contiguous(), x[:, 0] @ x, y.sum(), y.softmax(1)

    sample, shapes = [torch.randn(1, 37), torch.randn(1, 33_001)], [{0: Dim("n")}, {0: Dim("m")}]
    with fenced(seed=0):
        lowered = lower(model, sample, backend="cpu", dynamic_shapes=shapes, fallback=False)
    sizes = (1, 1), (110, 2), (111, 1), (2500, 3)
    assert_agrees(model, lowered, [(torch.randn(n, 37), torch.randn(m, 33_001)) for n, m in sizes])


@pytest.mark.parametrize(("most", "kernels"), [(100, 1), (None, 2)])
def test_a_sum_is_shared_out_if_its_range_has_long_ones(most, kernels):
    x = torch.randn(1)
    lowered = lower(torch.sum, x, backend="cpu", dynamic_shapes=[{0: Dim("n", max=most)}])
    assert len(profile(lowered, x, repeat=1).kernels) == kernels


def test_a_histogram_over_more_than_float32_holds_is_eagers():
    def model(x):
        return x.histc(4, -3e38, 3e38), x.histc(4, -1e38, 1e38)

    x = torch.tensor([-2e38, -1e37, 0, 1, 1e37, 2e38])
    assert all(map(torch.equal, lower(model, x, backend="cpu")(x), model(x)))


def test_the_middle_of_a_linspace_is_counted_from_eagers_end():
    def model(x):
        return torch.linspace(-1000, 1000, x.shape[0])

    lowered = lower(model, torch.ones(9), backend="cpu", dynamic_shapes=True, fallback=False)
    for x in map(torch.ones, (1, 2, 27, 31)):
        torch.testing.assert_close(lowered(x), model(x), rtol=0, atol=2**-14)  # a last bit of 1,000
