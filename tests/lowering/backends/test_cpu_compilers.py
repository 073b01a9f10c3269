"""Generated code under each compiler, at each instruction set that this machine has."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from lowering import lower
from tests.support import compilers, networks, random_graphs

SUMS = [
    lambda x: x.flip(-1).sum((1, 2)),
    lambda x: x.roll(1, -1).sum((1, 2)),
    lambda x: x.flip(-1).prod(2).sum(1),
    lambda x: F.layer_norm(x.flip(-1), x.shape[1:]),
    lambda x: x.flip(-1).flatten(1).cumsum(1),
    lambda x: x.long().flip(-1).sum((1, 2)),
    lambda x: x.int().roll(1, -1).amax((1, 2)),
]


@pytest.fixture(params=compilers.available(), ids="-".join)
def number(request, monkeypatch):
    """Selects a compiler and an instruction set, and counts them."""
    for name, value in zip(compilers.VARIABLES, request.param, strict=True):
        monkeypatch.setenv(name, value)
    return compilers.available().index(request.param)


def test_sums_over_a_short_permuted_dim(number):
    """gcc 12's loop vectorizer gets some of them wrong."""

    def model(*inputs):
        return [total(x) for total, x in itertools.product(SUMS, inputs)]

    inputs = [
        torch.randint(-9, 9, shape).float() for shape in ((3, 17, 2), (3, 8, 3), (2, 2100, 2))
    ]
    torch.testing.assert_close(lower(model, inputs, verify=False)(*inputs), model(*inputs))


@pytest.mark.filterwarnings("ignore")
def test_random_programs(number):
    for seed in (1000 + number, 2000 + number):
        random_graphs.check(seed, "cpu")
        networks.check(seed)
