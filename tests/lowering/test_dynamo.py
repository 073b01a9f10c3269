"""`torch.compile(backend="acc")`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from acc.errors import UnsupportedOpError
from lowering import lower, optimize, stats


@pytest.fixture
def builds(caplog):
    torch.compiler.reset()
    with torch.no_grad(), caplog.at_level("INFO", "acc.progress"):
        yield lambda: caplog.messages.count("tracing")


def test_symbolic_sizes_give_one_build(builds):
    layer = nn.Linear(4, 4)

    def model(x, past):
        return torch.cat([past, layer(x).view(x.shape[0], -1, 2)], 1) / past.shape[1]

    fast = torch.compile(model, backend="acc", dynamic=True, options={"fallback": False})
    for rows in range(5, 30, 3):
        call = torch.randn(rows, 4), torch.randn(rows, rows + 6, 2)
        assert_close(fast(*call), model(*call))
    assert builds() == 1


def test_blocks_of_one_class_share_a_build_and_keep_their_weights(builds):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12)]
    compiled, x = [torch.compile(block, backend="acc") for block in blocks], torch.randn(2, 4)
    for _ in range(2):
        for block, fast in zip(blocks, compiled, strict=True):
            assert_close(fast(x), block(x))
            block[0].weight.data = block[0].weight.data + 1
            block[0].bias.data[1:2] += 1
    assert builds() == 1
    weight = weakref.ref(blocks[5][0].weight)
    del blocks, compiled
    gc.collect()
    assert weight() is None


def test_a_block_with_tied_weights_does_not_stand_for_one_without(builds):
    free = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied, x = copy.deepcopy(free), torch.randn(2, 4)
    tied[1].weight.data = tied[0].weight.data
    for block in (tied, free, tied):
        assert_close(torch.compile(block, backend="acc")(x), block(x))


def test_changing_numbers_do_not_build_without_end(builds):
    fast, x = torch.compile(lambda x, n, f: x.sin() * n + f, backend="acc"), torch.randn(3)
    for n in range(2, 30):
        assert_close(fast(x, n, n / 7), x.sin() * n + n / 7)
    assert builds() <= 4


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_it_takes_a_mode(builds, mode):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    assert_close(torch.compile(layer, backend="acc", mode=mode)(x), layer(x))
    assert builds() == 1


def test_a_break_inside_autocast(builds):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
            torch._dynamo.graph_break()
            y = layer(y)
        return y, layer(x)

    fast = torch.compile(model, backend="acc")
    for _ in range(2):
        assert_close(fast(x), model(x))
        assert not torch.is_autocast_enabled("cpu")


def test_cond_takes_either_branch(builds):
    layer = nn.Linear(3, 3)

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: layer(x), torch.cos, (x.tanh(),))

    fast = torch.compile(model, backend="acc")
    for x in (torch.rand(3), -torch.rand(3)):
        assert_close(fast(x), layer(x.tanh()) if x.sum() > 0 else x.tanh().cos())


def test_options_are_those_of_lower(builds):
    strict = torch.compile(torch.special.bessel_j0, backend="acc", options={"fallback": False})
    with pytest.raises(UnsupportedOpError):
        strict(torch.ones(2))
    with pytest.raises(Exception, match="options has 'bakend'"):
        torch.compile(lambda x: x + 1, backend="acc", options={"bakend": "cpu"})(torch.ones(2))


def test_dynamo_never_enters_the_runtime(builds):
    layer, x, graphs = nn.Linear(4, 4).eval(), torch.randn(2, 4), []

    def noting(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    fast = lower(layer, [x])
    assert_close(torch.compile(lambda x: fast(x).relu(), backend=noting)(x), layer(x).relu())
    assert_close(torch.compile(fast, backend=noting)(x), layer(x))
    assert graphs == [["relu"]]

    # Past its limit of recompilations, Dynamo runs a frame as it is.
    expected, model = layer(x), optimize(layer)
    with torch._dynamo.config.patch(recompile_limit=0):
        assert_close(torch.compile(model, backend=noting)(x), expected)
    assert stats(model).builds == 0
