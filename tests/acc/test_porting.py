"""What code that was written for fx2trt's tracer uses."""

import io
import math
import operator

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import fx, nn, package

from acc import acc_normalizer, acc_ops, acc_tracer, acc_utils
from acc.acc_op_properties import (
    AccOpProperty,
    acc_op_properties,
    acc_ops_with_property,
    add_optimization_properties_to_meta,
    register_acc_op_properties,
)
from acc.acc_shape_prop import AccShapeProp
from acc.errors import TraceError, UsageError
from tests.support.tracing import assert_like_eager, checked_trace, op_names

pytestmark = pytest.mark.usefixtures("registrations_undone")


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        if x.shape[1] != 3:
            raise ValueError("not a colour image")
        y = F.relu(self.norm(self.conv(x)), inplace=True)
        first, _ = y.split(2, 1)
        return first.contiguous().view(x.size(0) * 2, -1) + 1, 2 - y.reshape(x.shape[0], -1).max(1)[
            0
        ]


def others(module):
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    return [getattr(n.target, "__name__", n.target) for n in calls if not acc_utils.is_acc_op(n)]


def test_a_graph_is_traced_and_normalized_with_no_sample():
    model, x = Checked().eval(), torch.randn(2, 3, 8, 8)
    traced = acc_tracer.rewriter_base_trace(model, [Checked], None)
    acc_normalizer.normalize(traced)
    assert set(others(traced)) <= {"_assert", "dim", "ne", "not_", "mul"}
    assert {"conv2d", "batch_norm", "relu", "reshape", "add", "split"} <= set(op_names(traced))
    torch.testing.assert_close(traced(x), model(x))
    with pytest.raises(AssertionError, match="test_porting"):
        traced(torch.randn(2, 4, 8, 8))
    with pytest.raises(TraceError, match="without a sample"):
        acc_tracer.rewriter_base_trace(model, None, None)


@pytest.mark.parametrize("use", [len, int, range, [1, 2].__getitem__])
def test_what_a_proxy_cannot_do_is_a_trace_error(use):
    class Model(nn.Module):
        def forward(self, x):
            return use(x)

    with pytest.raises(TraceError, match=r"(?s)without a sample.*return use\(x\)"):
        acc_tracer.rewriter_base_trace(Model())


def test_shapes_let_more_be_normalized():
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    traced = fx.symbolic_trace(model)
    acc_normalizer.normalize(traced, acc_normalization_block_list=[("call_function", operator.add)])
    assert {"bn1", "add"} <= set(others(traced)) and "conv1" not in others(traced)
    AccShapeProp(traced).propagate(x)
    acc_normalizer.normalize(traced, expect_nodes_have_shapes=True)
    assert others(traced) == []
    assert list(traced.graph.nodes)[-2].meta["tensor_rank"] == 2
    torch.testing.assert_close(traced(x), model(x))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.view(x.shape[:2][0], -1).relu(),
        lambda x: (x.relu(), 1 / math.sqrt(x.size(1)), x.stride()[0] * 2, x.element_size() * 2),
        lambda x: (x.relu(), x[0, 0].tolist()[0] + 1, torch.equal(x, x) + 1),
        lambda x: torch.stack(x.unbind(0) + x.unbind(0)) + x.unbind(0)[1:][0].relu(),
        lambda x: torch.cat((x.sort(1) + x.sort(2))[::2]) + x.sort(1)[0].relu().sum(),
    ],
)
def test_numbers_and_tuples_are_not_taken_for_tensors(model):
    acc_normalizer.normalize(traced := fx.symbolic_trace(model))
    assert "relu" not in others(traced)
    assert_like_eager(traced, model, torch.randn(2, 3, 4))


def test_a_trace_may_be_normalized_later_and_a_write_to_an_input_is_kept():
    def model(x):
        return F.relu(x, inplace=True).flatten().sum(0) * x.shape[0]

    traced = acc_tracer.trace(model, [torch.randn(2, 3)], use_acc_normalization=False)
    acc_normalizer.normalize(traced)
    assert {"relu", "copy_", "flatten", "sum"} <= set(op_names(traced))
    x = torch.randn(4, 3)
    torch.testing.assert_close((traced(ours := x.clone()), ours), (model(x), x))


def test_a_mapper_may_wait_for_shapes_and_replace_the_node_itself():
    @acc_normalizer.register_custom_acc_mapper_fn(
        ("call_function", torch.special.bessel_y1),
        [],
        needs_shapes_for_normalization=True,
        skip_normalization_if_none=True,
    )
    def last_dim(node, module):
        kwargs = {"input": node.args[0], "dim": node.args[0].meta["tensor_rank"] - 1}
        with node.graph.inserting_after(node):
            node.replace_all_uses_with(node.graph.call_function(acc_ops.softmax, kwargs=kwargs))
        node.graph.erase_node(node)

    x, model = torch.randn(2, 3), lambda x: torch.special.bessel_y1(x)
    acc_normalizer.normalize(symbolic := fx.symbolic_trace(model))
    assert others(symbolic) == ["special_bessel_y1"]
    AccShapeProp(symbolic).propagate(x)
    acc_normalizer.normalize(symbolic, True)
    for graph in (symbolic, acc_tracer.trace(model, [x])):
        torch.testing.assert_close(graph(x), x.softmax(1))


def test_arguments_move_to_acc_out_ty():
    @acc_normalizer.register_acc_op_mapping(
        ("call_function", torch.cumsum),
        [("input", "input"), ("dim", "dim"), ("dtype", "dtype", True)],
        kwargs_to_move_to_acc_out_ty=[("dtype", "dtype"), ("dim", "axis", True)],
    )
    def running(*, input, acc_out_ty):
        return input.cumsum(acc_out_ty.qparams["axis"], dtype=acc_out_ty.dtype)

    traced = checked_trace(lambda x: torch.cumsum(x, axis=1, dtype=torch.float64), torch.ones(2, 3))
    assert op_names(traced) == ["running"]
    assert acc_utils.is_acc_op_with_kwarg(running, "acc_out_ty")
    assert not acc_utils.is_acc_op_with_kwarg(torch.cumsum, "input")


def test_a_packaged_copy_is_mapped(tmp_path, monkeypatch):
    source = "def twice(x):\n    return x + x\ndef model(x):\n    return twice(x)\n"
    (tmp_path / "shipped.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with package.PackageExporter(stream := io.BytesIO()) as exporter:
        exporter.save_source_string("shipped", source)
    packaged = package.PackageImporter(io.BytesIO(stream.getvalue())).import_module("shipped")

    @acc_normalizer.register_custom_acc_mapper_fn(
        ("call_function", __import__("shipped").twice),
        [("x", "input")],
        allow_normalize_from_torch_package=True,
    )
    def twice(node, module):
        return node.graph.call_function(acc_ops.mul, kwargs={**node.kwargs, "other": 2})

    assert op_names(checked_trace(packaged.model, torch.randn(3))) == ["mul"]


def test_normalized_kwargs():
    graph = fx.Graph()
    node = graph.call_method("permute", (x := graph.placeholder("x"), 1, 0))
    tuples = [(("input",), "input", False), (("*",), "permutation", False)]
    assert acc_normalizer.get_normalized_kwargs(node, tuples) == {"input": x, "permutation": [1, 0]}
    node = graph.call_function(torch.sum, (x,))
    assert acc_normalizer.get_normalized_kwargs(node, [("input", "x"), ("dim", "d", True)]) == {
        "x": x
    }
    with pytest.raises(UsageError, match="no argument 'dim'"):
        acc_normalizer.get_normalized_kwargs(node, [("input", "x"), ("dim", "d")])


def test_properties():
    pointwise, quantized, unary = AccOpProperty
    assert acc_op_properties[acc_ops.relu] == {pointwise, unary}
    assert acc_op_properties[acc_ops.add] == {pointwise}
    assert acc_ops.sum in acc_ops_with_property[unary]
    assert acc_ops.quantized_linear in acc_ops_with_property[quantized]
    op = register_acc_op_properties(unary)(acc_normalizer.register_acc_op(lambda *, input: -input))
    add_optimization_properties_to_meta(
        traced := checked_trace(lambda x: op(input=x), torch.ones(2))
    )
    assert [n.meta["acc_op_properties"] for n in traced.graph.nodes] == [set(), {unary}, set()]


def test_utilities(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU()).eval()
    traced = acc_tracer.trace(model, [torch.randn(2, 3)])
    weight, _ = traced.graph.find_nodes(op="get_attr")
    assert acc_utils.get_attr(weight) is acc_utils.get_target_from_module(model, "0.weight")
    assert acc_utils.get_target_from_module(model, "") is model
    with pytest.raises(RuntimeError, match=r"0\.wait"):
        acc_utils.get_target_from_module(model, "0.wait")

    model.a_b = model.a_b_1 = 0
    names = [
        acc_utils.get_unique_attr_name_in_module(model, n) for n in ("a.b", "a_b_1", "2 x", "")
    ]
    assert names == ["a_b_2", "a_b_2", "_2_x", "_"]
    metas = [weight.meta["tensor_meta"], (weight.meta["tensor_meta"],)]
    assert acc_utils.map_tensor_metadata(metas, lambda meta: len(meta.shape)) == [2, (2,)]
    info = acc_utils.get_model_info_str(traced, "small")
    assert info.startswith("Model Info [small]:\n> placeholder: 1\n> get_attr: 2\n> output: 1\n")
    assert "> acc.acc_ops.relu: 1\n" in info
    acc_utils.draw_graph(traced, str(tmp_path / "graph.dot"))
    assert "linear -> relu" in (tmp_path / "graph.dot").read_text()
