"""Every shape rule against torch, on the test kit's calls with other sizes and arguments."""

import dataclasses
import os
import random

import pytest
import torch
from torch import fx

from acc import acc_ops
from acc.ir.registry import OPS
from lowering.testing.samples import Drawn, N, samples_of
from passes.shapes import Shaped, ShapeEnv, evaluate
from passes.shapes.env import MisfitError, UnknownError
from passes.shapes.rules.table import RULES, apply_rule
from passes.shapes.rules.views import Pieces
from tests.support import symbolic_zoo

BUILT_IN = [getattr(acc_ops, name) for name in acc_ops.__all__]
SAMPLED = pytest.mark.parametrize(
    "op", [*filter(samples_of, BUILT_IN)], ids=lambda op: OPS[op].name
)
TRIALS = int(os.environ.get("ACC_RULE_TRIALS", "40"))
# torch checks too little of these: it crashes on some calls, and reads garbage on others.
UNCHECKED = (acc_ops.lstm, acc_ops.gru, acc_ops.quantized_conv2d, acc_ops.quantized_linear)
UNCHECKED += (
    acc_ops.rnn_tanh,
    acc_ops.rnn_relu,
    acc_ops.quantized_batch_norm2d,
    acc_ops.embedding_bag,
    acc_ops.embedding_bag_byte_rowwise_offsets,
    acc_ops.embedding_bag_4bit_rowwise_offsets,
    acc_ops.scaled_dot_product_attention,
)
PACKERS = [getattr(torch.ops.quantized, f"embedding_bag_{n}_prepack") for n in ("byte", "4bit")]
DIVISIONS = (acc_ops.floor_div, acc_ops.trunc_div, acc_ops.remainder, acc_ops.fmod)

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_op_has_a_rule():
    assert [op.__name__ for op in BUILT_IN if op not in RULES] == []


def varied(sample, chance, *, arguments=True):
    """Sizes that were equal mostly stay equal, so that many of these calls are valid."""
    sizes = {N: chance.randint(1, 3)}

    def size(old):
        new = sizes.setdefault(old, old if chance.random() < 0.7 else chance.randint(0, 11))
        return new if chance.random() < 0.93 else chance.choice([0, 1, 1, 2, new + 1])

    def leaf(value):
        if isinstance(value, Drawn) and value.then in PACKERS:  # which take only some tables
            return dataclasses.replace(value, shape=tuple(2 * size(n) or 2 for n in value.shape))
        if isinstance(value, Drawn):
            return dataclasses.replace(value, shape=tuple(map(size, value.shape)))
        if type(value) is int and arguments and chance.random() < 0.15:
            return value + chance.choice([-3, -2, -1, 1, 2, 5])
        return sizes[N] if isinstance(value, str) and value == N else value

    return dict(fx.node.map_aggregate(sample.kwargs, leaf))


def torchs_answer(op, kwargs):
    """None if it refuses. Indices are 0, so that only sizes decide."""

    def drawn(value):
        if not isinstance(value, Drawn):
            return value
        if value.dtype == torch.int64 and op not in DIVISIONS:
            return torch.zeros(value.shape, dtype=value.dtype)
        return value.draw(0, torch.Generator().manual_seed(0), special=False)

    try:
        return op(**fx.node.map_aggregate(kwargs, drawn))
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
        return None


def tensors_in(kwargs):
    leaves = []
    fx.node.map_aggregate(kwargs, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Drawn)]


def real_shape(drawn):
    if drawn.then in PACKERS:
        return tuple(drawn.then(torch.zeros(drawn.shape)).shape)
    return drawn.shape[:-1] if drawn.then is torch.view_as_complex else drawn.shape


def rules_answer(op, kwargs, env, size=lambda n: n):
    def shaped(value):
        if not isinstance(value, Drawn):
            return value
        return Shaped(tuple(map(size, real_shape(value))), value.dtype)

    try:
        return apply_rule(env, op, dict(fx.node.map_aggregate(kwargs, shaped)))
    except MisfitError:
        return None


def predicts(predicted, actual, env, values):
    if isinstance(predicted, Pieces):
        return evaluate(predicted.length, values) == len(actual)
    if not isinstance(actual, torch.Tensor):
        pairs = zip(predicted, actual, strict=True)
        return all(predicts(*pair, env, values) for pair in pairs)
    pairs = zip(predicted.shape, actual.shape, strict=True)
    return all(env.depends_on_data(size) or evaluate(size, values) == n for size, n in pairs)


def is_up_to_values(op, kwargs):
    """Whether torch may refuse for a reason that no size tells."""
    mask = kwargs.get("idx") if op is acc_ops.setitem else None
    no_pairs = op is acc_ops.view_as_real and tensors_in(kwargs)[0].shape[-1] != 2
    return no_pairs or isinstance(mask, Drawn) or op is acc_ops.masked_scatter


@SAMPLED
def test_a_rule_takes_the_calls_that_torch_takes(op):
    """It may refuse one with an empty tensor, for which torch skips checks. PyTorch runs that."""
    chance, wrong = random.Random(0), []
    for _ in range(TRIALS):
        kwargs, env = varied(chance.choice(samples_of(op)), chance), ShapeEnv()
        try:
            predicted = rules_answer(op, kwargs, env)
        except UnknownError:
            continue
        if predicted is None and op in UNCHECKED:
            continue
        if op in UNCHECKED[:-1] and any(0 in x.shape for x in tensors_in(kwargs)):
            continue
        actual = torchs_answer(op, kwargs)
        if actual is None:
            is_right = predicted is None or is_up_to_values(op, kwargs)
        elif predicted is None:
            is_right = any(0 in x.shape for x in (*tensors_in(kwargs), actual))
        else:
            is_right = predicts(predicted, actual, env, {})
        if not is_right:
            wrong.append(f"{kwargs} gives {getattr(actual, 'shape', actual)}, not {predicted}")
    assert not wrong, "\n".join(wrong[:3])


@SAMPLED
def test_a_rules_conditions_hold_only_where_torch_gives_its_shape(op):
    """Each size of each operand is a symbol of its own."""
    chance, checked = random.Random(0), 0
    samples = samples_of(op)
    for sample in chance.sample(samples, min(len(samples), max(TRIALS // 10, 1))):
        env, symbols = ShapeEnv(), []

        def symbol(size, env=env, symbols=symbols):
            symbols.append(env.symbol(f"s{len(symbols)}", 2 if size == N else size, low=0))
            return symbols[-1]

        base = dict(fx.node.map_aggregate(sample.kwargs, lambda x: 2 if x is N else x))
        predicted = rules_answer(op, base, env, symbol)
        conditions = [c for c in env.conditions if not env.depends_on_data(c.left, c.right)]
        for _ in range(TRIALS):
            kwargs = varied(dataclasses.replace(sample, kwargs=base), chance, arguments=False)
            given = [size for tensor in tensors_in(kwargs) for size in real_shape(tensor)]
            values = dict(zip(symbols, given, strict=True))
            if op in UNCHECKED[:-1] and 0 in given:
                continue
            if all(condition.holds(values) for condition in conditions):
                actual, checked = torchs_answer(op, kwargs), checked + 1
                if actual is not None or not is_up_to_values(op, kwargs):
                    assert actual is not None, f"torch refuses {kwargs}"
                    assert predicts(predicted, actual, env, values), kwargs
    assert checked or op in UNCHECKED


@pytest.mark.parametrize(
    "name", ["torchvision/swin_t", "hf/bert", "hf/llama", "hf/t5", "nn/lstm", "nn/dlrm"]
)
def test_a_models_symbolic_sizes_hold_at_other_values(name):
    assert symbolic_zoo.check(name) > 0
