"""Building, running and tracing with no storage."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from acc import acc_ops, shape_impls
from acc.errors import TraceError
from acc.meta import MetaTensorMode, patched_function, register_shape_impl, symbolic_trace
from tests.support.tracing import assert_like_eager, op_names


def one_classifier_per_family():
    names = torchvision.models.list_models(torchvision.models)
    builders = {name: torchvision.models.get_model_builder(name) for name in names}
    smallest = {
        builders[name].__module__: name
        for name in sorted(names, key=lambda name: -parameter_count(name))
    }
    return sorted(smallest.values())


def parameter_count(name):
    return next(iter(torchvision.models.get_model_weights(name))).meta["num_params"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", one_classifier_per_family())
def test_a_torchvision_classifier_builds_and_runs_with_no_storage(name):
    with MetaTensorMode():
        options = {"aux_logits": False} if name == "googlenet" else {}  # as it is counted
        model = torchvision.models.get_model(name, **options).eval()
        scores = model(torch.randn(2, 3, *[299 if name == "inception_v3" else 224] * 2))
    assert scores.is_meta and scores.shape == (2, 1000)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count(name)


def test_small_tensors_can_be_read_through_views_and_writes():
    with MetaTensorMode():
        widths = torch.arange(4) * 2
        widths[1:3] += 10
        widths[0] = 7
        assert widths.is_meta
        assert widths.tolist() == [7, 12, 14, 6]
        assert widths[widths > 10].shape == (2,)


def test_a_value_that_came_from_a_large_tensor_cannot_be_read():
    with MetaTensorMode():
        total = torch.zeros(())
        total += torch.ones(1000, 1000).sum()
        with pytest.raises(TraceError, match="has no values"):
            total.item()


def test_real_operands_are_not_changed():
    real = torch.ones(3)
    with MetaTensorMode():
        assert real.add_(1).is_meta
    assert real.tolist() == [1, 1, 1]


def test_a_trace_with_no_data_serves_real_inputs():
    class Model(nn.Linear):
        def forward(self, x, repeats):
            ramp = torch.arange(x.shape[0], device=x.device)
            return super().forward(x).repeat(1, repeats) + ramp[:, None]

    model, huge = Model(4, 2).eval(), torch.empty(10**6, 4, device="meta")
    traced = symbolic_trace(model, meta_args={"x": huge}, concrete_args={"repeats": 3})
    assert list(traced.graph.nodes)[-2].meta["tensor_meta"].shape == (10**6, 6)
    assert_like_eager(traced, model, torch.randn(3, 4), 3)


def test_a_trace_with_no_data_cannot_branch_on_a_value():
    def through_a_real_tensor(x):
        total = torch.zeros(())
        total += x.sum()
        return x if total > 0 else -x

    for model in (lambda x: x if x.sum() > 0 else -x, through_a_real_tensor):
        with pytest.raises(TraceError, match="trace with real inputs"):
            symbolic_trace(model, {"x": torch.ones(2)})


def test_a_shape_impl_stands_in_for_the_function_and_its_op(monkeypatch):
    monkeypatch.setattr(shape_impls, "_IMPLS", {})

    @register_shape_impl(torch.nonzero)
    def all_nonzero(input):
        return torch.empty(input.numel(), input.dim(), dtype=torch.long, device="meta")

    with MetaTensorMode():
        x = torch.empty(500, 500)
        assert torch.nonzero(x).shape == acc_ops.nonzero(input=x).shape == (250_000, 2)
    traced = symbolic_trace(lambda x: x.nonzero(), {"x": x})
    assert op_names(traced) == ["nonzero"]
    assert traced(torch.eye(2)).shape == (2, 2)


def test_shape_functions_agree_with_torch():
    image, weight = torch.randn(1, 4, 9, 9), torch.randn(4, 2, 3, 3)
    options = {"stride": 2, "padding": 1, "groups": 2}
    for ours, theirs in (
        (patched_function.torch_nn_functional_conv2d, F.conv2d),
        (patched_function.torch_nn_functional_convtranspose2d, F.conv_transpose2d),
    ):
        result = ours(image, weight, **options)
        assert result.is_meta and result.shape == theirs(image, weight, **options).shape
    repeats = torch.tensor([1, 0, 2, 5])
    assert patched_function.torch_repeat_interleave(image, repeats, 1).shape == (1, 8, 9, 9)
