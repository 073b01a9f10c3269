"""What the pipeline leaves of real architectures."""

from collections import Counter

import pytest
import torch

from acc import acc_tracer
from passes import default_pipeline
from tests.support import zoo
from tests.support.graphs import ops_in

VIEWS = {"reshape", "flatten", "unflatten", "unsqueeze", "permute", "slice_tensor", "getitem"}
ATTENTION = "scaled_dot_product_attention"


def work_in(name, attention=None):
    model, args, kwargs = zoo.build(name)
    if attention:
        model.set_attn_implementation(attention)
    with torch.no_grad():
        traced = acc_tracer.trace(model, args, sample_kwargs=kwargs)
        module = default_pipeline().run(traced)
        expected, actual = (call(*args, **kwargs)[0] for call in (model, module))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    return Counter(op for op in ops_in(module).split() if op not in VIEWS)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "name, layers",
    [
        ("hf/bert", {ATTENTION: 2, "layer_norm": 5, "linear": 2, "fused_linear": 7}),
        ("hf/gpt2", {ATTENTION: 2, "layer_norm": 5, "linear": 3, "fused_linear": 6}),
        ("hf/llama", {ATTENTION: 2, "rms_norm": 5, "linear": 5, "fused_linear": 6}),
        ("hf/t5", {ATTENTION: 6, "rms_norm": 12, "linear": 8, "fused_linear": 14}),
    ],
)
def test_a_transformer_is_made_of_whole_layers(name, layers, attention):
    work = work_in(name, attention)
    assert {op: work[op] for op in layers} == layers
    assert not work.keys() & {"matmul", "softmax", "mean", "tanh", "erf", "clone", "contiguous"}


@pytest.mark.parametrize(
    "name, others",
    [
        ("torchvision/resnet18", {"max_pool2d"}),
        ("torchvision/mobilenet_v3_small", {"mul"}),
        ("torchvision/convnext_tiny", {"layer_norm"}),
    ],
)
def test_a_convolutional_network_is_made_of_whole_layers(name, others):
    layers = {"conv2d", "fused_conv2d", "linear", "fused_linear", "adaptive_avg_pool2d"}
    assert work_in(name).keys() - layers == others
