"""Every shape rule against torch, on the test kit's calls with other sizes and arguments."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from acc import acc_ops
from acc.ir.registry import OPS
from lowering.testing.samples import Drawn, N, samples_of
from passes.shapes import Shaped, ShapeEnv, evaluate
from passes.shapes.rules.table import RULES, apply_rule
from tests.support import symbolic_zoo

BUILT_IN = [getattr(acc_ops, name) for name in acc_ops.__all__]


def test_every_op_has_a_rule():
    assert [op.__name__ for op in BUILT_IN if op not in RULES] == []


def varied(sample, draw):
    """Equal sizes stay equal, so that many of these calls are valid."""
    sizes = {}
    is_rigid = sample.op in (acc_ops.lstm, acc_ops.gru)  # torch crashes if their parts do not fit
    no_zeros = sample.op is acc_ops.quantized_conv2d  # torch divides by them, and crashes

    def size(old):
        if is_rigid and old not in (N, 5):
            return old
        if old not in sizes:
            other = st.integers(int(no_zeros), 11)
            sizes[old] = draw(st.integers(1, 3) if old == N else st.just(old) | other)
        return sizes[old]

    def leaf(value):
        if isinstance(value, Drawn):
            resized = dataclasses.replace(value, shape=tuple(map(size, value.shape)))
            return resized.draw(0, torch.Generator().manual_seed(0), special=False)
        if type(value) is int and not is_rigid and draw(st.integers(0, 5)) == 5:
            nearby = [value + step for step in (-2, -1, 1, 2)]
            return draw(st.sampled_from([n for n in nearby if n or not no_zeros]))
        return size(N) if isinstance(value, str) and value == N else value

    return dict(fx.node.map_aggregate(sample.kwargs, leaf))


def assert_predicts(predicted, actual, env):
    if isinstance(actual, torch.Tensor):
        known = [
            None if env.depends_on_data(n) else evaluate(n, env.samples) for n in predicted.shape
        ]
        assert known == [
            None if n is None else size for n, size in zip(known, actual.shape, strict=True)
        ]
    else:
        for at, part in enumerate(actual):
            assert_predicts(predicted[at], part, env)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", list(filter(samples_of, BUILT_IN)), ids=lambda op: OPS[op].name)
@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_a_rule_gives_torchs_shape(op, data):
    try:
        kwargs = varied(data.draw(st.sampled_from(samples_of(op))), data.draw)
        actual = op(**kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
        return
    env, is_symbolic = ShapeEnv(), data.draw(st.booleans())

    def shaped(value):
        if not isinstance(value, torch.Tensor):
            return value
        shape = (env.symbol(f"s{n}", n, 2) if is_symbolic and n > 1 else n for n in value.shape)
        return Shaped(tuple(shape), value.dtype)

    assert_predicts(apply_rule(env, op, dict(fx.node.map_aggregate(kwargs, shaped))), actual, env)
    assert all(
        condition.holds(env.samples)
        for condition in env.conditions
        if not env.depends_on_data(condition.left, condition.right)
    )


@pytest.mark.parametrize(
    "name", ["torchvision/swin_t", "hf/bert", "hf/llama", "hf/t5", "nn/lstm", "nn/dlrm"]
)
def test_a_models_symbolic_sizes_hold_at_other_values(name):
    assert symbolic_zoo.check(name) > 0
