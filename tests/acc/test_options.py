"""The arguments of `trace`, and the mistakes that users make with them."""

import operator
import warnings

import numpy as np
import pytest
import torch
from torch import fx, nn

from acc import acc_tracer
from acc.errors import GuardError, UsageError
from tests.support.tracing import assert_like_eager, checked_trace, op_names


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU()).eval()


NETWORK_OPS = ["linear", "batch_norm", "relu"]


def test_without_normalization_calls_stay_as_written():
    def model(x):
        return torch.sigmoid(x).view(x.shape[0], -1).max(1).values

    traced = checked_trace(model, torch.randn(2, 3, 4), use_acc_normalization=False)
    assert {torch.sigmoid, "view", "max"} <= {node.target for node in traced.graph.nodes}
    assert_like_eager(traced, model, torch.randn(5, 3, 2))


@pytest.mark.parametrize(
    ("blocked", "model"),
    [
        (("call_function", torch.add), lambda x: torch.add(x, 1).relu()),
        (("call_method", "add"), lambda x: x.add(1).relu()),
        (("call_function", operator.add), lambda x: (x + 1).relu()),
    ],
)
def test_a_blocked_call_stays_as_written(blocked, model):
    traced = checked_trace(model, torch.randn(3), acc_normalization_block_list={blocked})
    _, add, relu, _ = traced.graph.nodes
    assert add.args and not relu.args


class Host(nn.Module):
    """Leaves torch, and counts its calls."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return torch.from_numpy(np.sort(x.detach().numpy()) * self.calls)


def test_a_leaf_module_runs_on_each_call_and_keeps_its_own_state():
    model = nn.Sequential(nn.Tanh(), Host()).eval()
    traced = acc_tracer.trace(model, torch.randn(3), leaf_module_list=[Host])
    assert [node.op for node in traced.graph.nodes][1:3] == ["call_function", "call_module"]
    x = torch.randn(5)
    for call in (1, 2):
        torch.testing.assert_close(traced(x), x.tanh().sort().values * call)


def test_leaf_modules_do_not_leak_into_the_next_trace():
    checked_trace(network(), torch.randn(2, 4), leaf_module_list=[nn.Linear])
    assert op_names(checked_trace(network(), torch.randn(2, 4))) == NETWORK_OPS


def test_a_graph_module_that_is_not_retraced_keeps_its_metadata():
    graph_module = fx.symbolic_trace(network()).eval()
    for node in graph_module.graph.nodes:
        node.meta["mine"] = node.name
    traced = checked_trace(graph_module, torch.randn(2, 4), dont_retrace_gm=True)
    assert op_names(traced) == NETWORK_OPS
    assert [n.meta["mine"] for n in traced.graph.nodes if n.op == "call_function"] == [
        "_0",
        "_1",
        "_3",
    ]


def test_a_graph_module_that_is_not_retraced_takes_keywords_in_any_order():
    graph_module = fx.symbolic_trace(lambda a, b: a - b).eval()
    kwargs = {"b": torch.randn(3), "a": torch.randn(3)}
    checked_trace(graph_module, dont_retrace_gm=True, sample_kwargs=kwargs)


@pytest.mark.parametrize("sample", [[], [True]])
def test_concrete_arguments_are_fixed_and_may_be_left_out(sample):
    def model(x, negate):
        return -x if negate else x

    x = torch.randn(3)
    traced = acc_tracer.trace(model, [x, *sample], concrete_args={"negate": True})
    assert torch.equal(traced(x), -x)
    assert torch.equal(traced(x, True), -x)
    with pytest.raises(GuardError, match="negate was traced with value True, and now has False"):
        traced(x, negate=False)


def test_a_model_in_training_mode_is_put_in_eval_mode_with_a_warning():
    model = network().train()
    with pytest.warns(UserWarning, match="eval mode") as caught:
        traced = checked_trace(model, torch.randn(2, 4))
    assert caught[0].filename != acc_tracer.__file__
    assert not model.training and not traced.training
    assert model[1].num_batches_tracked == 0


def test_a_bound_method_of_a_model_in_training_mode_is_treated_as_the_model_is():
    model = network().train()
    with pytest.warns(UserWarning, match="eval mode"):
        traced = checked_trace(model.forward, torch.randn(2, 4))
    assert list(traced.state_dict())[:2] == ["0.weight", "0.bias"]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_other_precisions(dtype):
    traced = checked_trace(network().to(dtype), torch.randn(2, 4, dtype=dtype))
    with pytest.raises(GuardError, match=f"dtype {dtype}, and now has torch.float32"):
        traced(torch.randn(2, 4))


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, backend="eager"), nn.DataParallel]
)
def test_a_wrapped_model_is_traced_through(wrap):
    assert op_names(checked_trace(wrap(network()), torch.randn(2, 4))) == NETWORK_OPS


def test_compiled_parts_of_a_model_are_traced_through():
    in_place, helper = network(), torch.compile(lambda x: x.sin(), backend="eager")
    in_place.compile(backend="eager")
    model = nn.Sequential(torch.compile(network(), backend="eager"), in_place).eval()
    traced = checked_trace(lambda x: helper(model(x)), torch.randn(2, 4))
    assert op_names(traced) == [*NETWORK_OPS, *NETWORK_OPS, "sin"]


def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2 if bool(x.sum() > 0) else x


@pytest.mark.filterwarnings("ignore:.*torch.jit")
class TestTorchScript:
    def test_a_scripted_part_stays_one_call(self):
        scripted, function = torch.jit.script(network()), torch.jit.script(halve)

        def model(x):
            return function(scripted(x) * x[0, 0]) + scripted.forward(x)

        traced = acc_tracer.trace(model, torch.ones(2, 4))
        assert_like_eager(traced, model, -torch.ones(3, 4))

    @pytest.mark.parametrize(
        "convert", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 4))]
    )
    def test_a_scripted_model_is_refused(self, convert):
        with pytest.raises(UsageError, match=r"(?s)TorchScript.*original"):
            acc_tracer.trace(convert(network()), torch.randn(2, 4))


def test_an_exported_program_is_traced_as_its_module():
    x = torch.randn(2, 4)
    program = torch.export.export(network(), (x,))
    with pytest.raises(UsageError, match=r"\.module\(\)"):
        acc_tracer.trace(program, x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert "linear" in op_names(checked_trace(program.module(), x))


@pytest.mark.parametrize(
    ("model", "sample", "options", "message"),
    [
        (nn.ReLU, [torch.ones(1)], {}, "is a class"),
        ("model.pt", [torch.ones(1)], {}, "is a str"),
        (nn.LazyLinear(2), [torch.ones(1)], {}, "lazy layers"),
        (network(), {"input": torch.ones(2, 4)}, {}, "sample_kwargs"),
        (network(), np.ones((2, 4)), {}, "ndarray"),
        (network(), [np.ones((2, 4))], {}, "from_numpy"),
        (network(), [(2, 4)], {}, "no tensor"),
        (network(), [], {}, "missing a required argument: 'input'"),
        (network(), [torch.ones(2, 4)] * 2, {}, "too many"),
        (network(), torch.ones(2, 4), {"sample_kwargs": [1]}, "sample_kwargs is a list"),
        (network(), torch.ones(2, 4), {"leaf_module_list": [nn.ReLU()]}, "leaf_module_list"),
        (network(), torch.ones(2, 4), {"leaf_module_list": nn.ReLU}, "leaf_module_list"),
        (network(), torch.ones(2, 4), {"ast_rewriter_allow_list": [network()]}, "allow_list"),
        (network(), torch.ones(2, 4), {"acc_normalization_block_list": [torch.add]}, "call_"),
        (network(), torch.ones(2, 4), {"concrete_args": {"inptu": 1}}, "inptu"),
    ],
)
def test_mistakes_are_named(model, sample, options, message):
    with pytest.raises(UsageError, match=message) as caught:
        acc_tracer.trace(model, sample, **options)
    assert caught.value.at.file == __file__


def test_a_sample_that_the_model_rejects_gives_eagers_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        acc_tracer.trace(network(), torch.randn(2, 5))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_a_trace_works_in_and_outside_each_grad_mode(mode):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)).eval()
    with mode():
        traced = acc_tracer.trace(model, torch.randn(2, 4, requires_grad=True))
        x = torch.randn(3, 4)
        torch.testing.assert_close(traced(x), model(x))
    assert_like_eager(traced, model, torch.randn(3, 4))
