"""Ops and mappings that third parties add."""

import pytest
import torch
from torch import nn

from acc import acc_normalizer, acc_ops, acc_tracer, acc_utils
from acc.errors import TraceError, UsageError
from tests.support.tracing import assert_like_eager, checked_trace, op_names

pytestmark = pytest.mark.usefixtures("registrations_undone")


def only_call(traced):
    (node,) = (node for node in traced.graph.nodes if node.op.startswith("call_"))
    return node


def test_a_registered_op_is_one_node():
    @acc_normalizer.register_acc_op
    def swish(*, input, beta=1.5):
        return input * (beta * input).sigmoid()

    node = only_call(checked_trace(lambda x: swish(input=x), torch.randn(3)))
    assert acc_utils.is_acc_op(node)
    assert (node.target, node.kwargs["beta"]) == (swish, 1.5)
    assert acc_utils.get_tensor_meta(node).shape == (3,)


def test_a_function_and_a_method_map_to_one_op():
    @acc_normalizer.register_acc_op_mapping(op_and_target=("call_method", "lerp"))
    @acc_normalizer.register_acc_op_mapping(op_and_target=("call_function", torch.lerp))
    @acc_normalizer.register_acc_op
    def lerp(*, input, end, weight):
        return torch.lerp(input, end, weight)

    def model(a, b):
        return torch.lerp(a, b, 0.3).lerp(weight=0.5, end=a)

    assert op_names(checked_trace(model, torch.randn(3), torch.randn(3))) == ["lerp", "lerp"]


def test_arguments_are_renamed_and_collected():
    tuples = [("input", "x"), (("*", "repeats"), "counts", True)]

    @acc_normalizer.register_acc_op_mapping(("call_method", "repeat"), tuples)
    def repeated(*, x, counts):
        return x.repeat(counts)

    for model in (lambda x: x.repeat(2, 3), lambda x: x.repeat(repeats=(2, 3))):
        node = only_call(checked_trace(model, torch.randn(3)))
        assert (node.target, node.kwargs["counts"]) == (repeated, (2, 3))


def test_a_call_with_an_argument_that_the_mapping_would_lose_is_not_mapped():
    @acc_normalizer.register_acc_op_mapping(("call_function", torch.logit))
    def logit(*, input):
        return torch.logit(input)

    assert only_call(checked_trace(lambda x: torch.logit(x, 0.1), torch.rand(3))).target is (
        torch.logit
    )


def test_an_option_that_is_off_is_not_lost_when_its_default_is_on():
    @acc_normalizer.register_acc_op_mapping(("call_function", torch.var_mean))
    def var_mean(*, input):
        return torch.var_mean(input)

    checked_trace(lambda x: torch.var_mean(x, unbiased=False), torch.randn(3))


def gated(x, gate):
    return x * gate.sigmoid()


def test_a_python_function_of_the_users_is_mapped():
    original = gated

    @acc_normalizer.register_acc_op_mapping(("call_function", gated))
    def gate_op(*, x, gate):
        return original(x, gate)

    assert op_names(checked_trace(lambda x: gated(x, x), torch.randn(3))) == ["gate_op"]
    assert gated is original


def test_a_custom_mapper_replaces_a_call():
    @acc_normalizer.register_custom_acc_mapper_fn(("call_function", torch.exp2), [("input", "x")])
    def exp2(node, module):
        with node.graph.inserting_before(node):
            return node.graph.call_function(
                acc_ops.pow, kwargs={"input": 2, "exponent": node.kwargs["x"]}
            )

    node = only_call(checked_trace(lambda x: torch.exp2(x), torch.randn(3)))
    assert node.target is acc_ops.pow
    assert node.meta["tensor_meta"].shape == (3,)
    assert node.meta["source"].file == __file__


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(3))

    def forward(self, x):
        return x / self.gain.reciprocal()


def map_gain():
    @acc_normalizer.register_custom_acc_mapper_fn(("call_module", Gain), [("x", "input")])
    def gain(node, module):
        kwargs = {**node.kwargs, "other": node.graph.get_attr(f"{node.target}.gain")}
        return node.graph.call_function(acc_ops.mul, kwargs=kwargs)


def test_a_custom_mapper_replaces_a_module():
    map_gain()
    model = nn.Sequential(Gain(), nn.Tanh()).eval()
    assert op_names(checked_trace(model, torch.randn(3))) == ["mul", "tanh"]


def test_a_mapped_module_keeps_its_hooks_and_may_be_the_root():
    map_gain()
    model = nn.Sequential(Gain()).eval()
    model[0].register_forward_hook(lambda module, args, out: out + 1)
    checked_trace(model, torch.randn(3))
    checked_trace(Gain().eval(), torch.randn(3))


def test_a_mapper_leaves_the_models_other_submodules_alone():
    acc_normalizer.register_custom_acc_mapper_fn(("call_function", torch.exp2), [("input", "x")])(
        lambda node, module: node.kwargs["x"]
    )
    leaf = nn.Sequential(nn.Tanh(), nn.Linear(3, 3))
    model = nn.ModuleList([leaf]).eval()
    model.forward = lambda x: leaf(torch.exp2(x))
    traced = acc_tracer.trace(model, torch.randn(3), leaf_module_list=[nn.Sequential])
    assert len(leaf) == 2
    assert_like_eager(traced, leaf, torch.randn(3))


def test_a_mapper_must_return_a_node():
    acc_normalizer.register_custom_acc_mapper_fn(("call_method", "exp2"), [("input", "x")])(
        lambda node, module: 3
    )
    with pytest.raises(TraceError, match="mapper of exp2 returned a int"):
        acc_tracer.trace(lambda x: x.exp2(), torch.randn(3))


def test_malformed_registrations_are_refused():
    with pytest.raises(UsageError, match=r"'x' .* is not keyword-only"):
        acc_normalizer.register_acc_op(lambda x: x)
    with pytest.raises(UsageError, match="op_and_target"):
        acc_normalizer.register_acc_op_mapping(torch.add)
