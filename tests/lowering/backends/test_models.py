"""Whole programs on every backend: hazards, random graphs, random networks and real models."""

import functools

import pytest

from lowering import assert_agrees, lower
from tests.support import hazard_harness, networks, random_graphs, zoo
from tests.support.hazards import PARAMETERS

BACKENDS = ["reference", "cpu", "cuda", "onnx"]
FAMILIES = {
    "cpu": "torchvision/mobilenet_v3_small torchvision/shufflenet_v2_x0_5 torchvision/densenet121 "
    "torchvision/swin_t hf/bert hf/gpt2 hf/llama hf/t5 hf/whisper nn/lstm nn/dlrm",
    "cuda": "torchvision/resnet18 torchvision/vit hf/bert hf/llama",
    "onnx": "torchvision/resnet18 hf/bert hf/llama nn/gru",
}
pytestmark = pytest.mark.filterwarnings("ignore", "error::lowering.kit.fallback.FallbackWarning")


@pytest.mark.parametrize("case", PARAMETERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_hazard(backend, case, device_for):
    if device_for(backend).type == "cuda" and case.name == "token_out_of_range":
        pytest.skip("eager's own failure would leave the GPU unusable")
    with device_for(backend):
        (result,) = hazard_harness.run([case], functools.partial(lower, backend=backend))
    assert result.verdict == "ok", result.detail


@pytest.mark.parametrize("first", range(0, 60, 20))
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_graphs(backend, first, device_for):
    for seed in range(first, first + 20):
        random_graphs.check(seed, backend, device_for(backend))


@pytest.mark.parametrize("first", range(0, 80, 10))
def test_random_networks(first):
    for seed in range(first, first + 10):
        networks.check(seed)


@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend, names in FAMILIES.items() for name in names.split()],
)
def test_a_model_runs_whole_at_other_batch_sizes(backend, name, device_for):
    device = device_for(backend)
    model, args, kwargs = zoo.build(name)
    model.to(device)
    args, kwargs = zoo.moved((args, kwargs), device)
    dims = zoo.batch_dims(model, args, kwargs)
    lowered = lower(
        model, args, sample_kwargs=kwargs, backend=backend, dynamic_shapes=dims, fallback=False
    )
    assert_agrees(
        model, lowered, [zoo.moved(zoo.inputs(name, batch, seed=1), device) for batch in (3, 1)]
    )
