"""Shapes, FLOPs and gradual types of whole graphs."""

import functools
import itertools
import random

import pytest
import sympy
import torch
from torch import fx, nn

from acc import acc_tracer
from acc.errors import ShapeError
from passes import shape_prop_pass
from passes.gradual import Dyn, GraphTypeChecker, RewritingTracer, TensorType, infer_symbolic_types
from passes.shapes import ShapeEnv, evaluate, infer_shapes, shape_of, sizes
from passes.shapes.env import Condition
from passes.shapes.rules.indexing import slice_bounds


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3, 2, 1), nn.Linear(8, 5, bias=False)
        self.eval()

    def forward(self, x: TensorType((Dyn, 3, Dyn, 10))):
        features: TensorType((Dyn, 8, Dyn, Dyn)) = self.conv(x).relu()
        return self.head(features.permute(0, 2, 3, 1))


def rewritten(model):
    return fx.GraphModule(model, RewritingTracer().trace(model))


def result_of(module):
    return module.graph.output_node().all_input_nodes[0]


@pytest.mark.parametrize(
    "trace", [fx.symbolic_trace, lambda m: acc_tracer.trace(m, torch.ones(1, 3, 4, 10))]
)
def test_every_node_gets_its_shapes_flops_and_bytes(trace):
    module = shape_prop_pass(trace(Stem()), torch.empty(10**6, 3, 6, 10, device="meta"))
    info = result_of(module).meta["info"]
    assert (info.inputs[0].shape, info.outputs[0].shape) == ((10**6, 3, 5, 8), (10**6, 3, 5, 5))
    assert (info.flops, info.bytes_written) == (2 * 15 * 10**6 * 8 * 5, 4 * 75 * 10**6)


def test_a_mismatch_names_the_op_both_shapes_and_the_line():
    def model(x, y):
        return x.relu() @ y

    traced = acc_tracer.trace(model, [torch.ones(2, 3), torch.ones(3, 4)])
    with pytest.raises(TypeError, match=r"(?s)matmul.*\[2, 3\].*\[5, 4\].*x\.relu\(\) @ y"):
        shape_prop_pass(traced, torch.ones(2, 3), torch.ones(5, 4))


def test_a_size_that_depends_on_data_is_a_fresh_symbol():
    traced = acc_tracer.trace(lambda x: x[x[:, 0] > 0].repeat(1, 2), torch.randn(5, 3))
    env = infer_shapes(traced, [{1: torch.export.Dim("width")}])
    rows, columns = shape_of(result_of(traced))
    assert env.depends_on_data(rows) and evaluate(columns, dict.fromkeys(env.samples, 7)) == 14


@pytest.mark.parametrize(
    "trace", [rewritten, lambda m: acc_tracer.trace(m, torch.ones(1, 3, 4, 10))]
)
def test_the_gradual_checker_takes_both_kinds_of_graph(trace):
    module = trace(Stem())
    assert GraphTypeChecker({}, module).type_check()
    assert result_of(module).type == TensorType((Dyn, Dyn, 5, 5))
    infer_symbolic_types(module)
    batch, _, height, _ = next(iter(module.graph.nodes)).type.__args__
    dims = result_of(module).type.__args__
    assert [sympy.sympify(size).subs({batch: 2, height: 7}) for size in dims] == [2, 4, 5, 5]


def test_a_wrong_annotation_is_a_type_error_at_its_line():
    class Wrong(nn.Module):
        def forward(self, x: TensorType((2, 3))):
            turned: TensorType((2, 3)) = x.transpose(0, 1)
            return turned

    with pytest.raises(ShapeError, match=r"(?s)\[3, 2\].*\[2, 3\].*x\.transpose"):
        GraphTypeChecker({}, rewritten(Wrong())).type_check()


def test_an_unknown_op_gives_dyn():
    module = fx.symbolic_trace(lambda x: torch.linalg.pinv(x))
    GraphTypeChecker({"x": TensorType((2, 3))}, module).type_check()
    assert result_of(module).type == Dyn


BOUNDS = (None, -3, -1, 0, 2, 5)


def test_a_slice_of_a_slice_has_pythons_length():
    env = ShapeEnv()
    size = env.symbol("n", 4, low=0)
    parts = [slice(start, stop) for start in BOUNDS for stop in BOUNDS]
    for first, second in zip(parts * 3, parts[::-1] + parts + sorted(parts, key=str), strict=True):
        start, length, _ = slice_bounds(env, second, slice_bounds(env, first, size)[1])
        for n in range(12):
            outer = list(range(n))[first]
            at, count = (evaluate(x, {size: n}) for x in (start, length))
            assert count == len(outer[second]) and outer[at : at + count] == outer[second]
    assert not env.conditions


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[1:],
        lambda x: x[1:] - x[:-1],
        lambda x: torch.cat([x[3:], x[:3]]),
        lambda x: x[-99:],
    ],
)
def test_sizes_do_not_grow_along_a_chain_of_slices(step):
    traced = acc_tracer.trace(
        lambda x: functools.reduce(lambda y, _: step(y), range(40), x), torch.ones(50)
    )
    infer_shapes(traced, True)
    assert len(str(shape_of(result_of(traced)))) < 40


def test_what_is_decided_holds_wherever_the_conditions_do():
    chance, ops = random.Random(0), ("eq", "ne", "lt", "le", "gt", "ge")

    def drawn(env, symbols, depth):
        if not depth:
            return chance.choice([*symbols, *symbols, chance.randint(-4, 6)])
        a, b, k = (
            drawn(env, symbols, depth - 1),
            drawn(env, symbols, depth - 1),
            chance.randint(2, 4),
        )
        forms = (a + b, a - b, a * b, k * a, env.floor_div(a, k), a - k * env.floor_div(a, k))
        return sizes.simplest(chance.choice([*forms, env.minimum(a, b), env.maximum(a, b)]))

    decided = 0
    for _ in range(100):
        env = ShapeEnv()
        symbols = [env.symbol(name, 3, low=chance.randint(0, 2)) for name in "ab"]
        learned = drawn(env, symbols, 2)
        for _ in range(2):
            env.assume(chance.choice(ops), learned, chance.randint(-2, 6))
        points = itertools.product(*(range(env.ranges[s][0], 8) for s in symbols))
        calls = [dict(zip(symbols, point, strict=True)) for point in points]
        calls = [call for call in calls if all(c.holds(call) for c in env.conditions)]
        for size in (drawn(env, symbols, 2), -2 * learned + 1, learned + drawn(env, symbols, 1)):
            claim = Condition(chance.choice(ops), sizes.simplest(size), chance.randint(-3, 5))
            if (outcome := env.decide(claim.op, claim.left, claim.right)) is not None:
                decided += 1
                assert all(claim.holds(call) == outcome for call in calls), (claim, env.conditions)
    assert decided > 50
