"""The cuda backend: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lowering import assert_agrees, lower, profile
from lowering.backends.cuda import replay
from tests.support import networks, zoo
from tests.support.models import awkwardly_named, image, small_cnn

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
interpreted = pytest.mark.skipif(HAS_GPU, reason="is for a machine with no GPU")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["torchvision/vit", "hf/gpt2"])
def test_a_lower_precision_is_close_and_gives_float32(name, precision):
    model, *call = zoo.build(name)
    model.to(DEVICE)
    args, kwargs = zoo.moved(tuple(call), DEVICE)
    fast = lower(
        model, args, sample_kwargs=kwargs, backend="cuda", precision=precision, fallback=False
    )
    assert_agrees(model, fast, [(args, kwargs)])
    with pytest.raises(AssertionError):
        assert_agrees(model, fast, [(args, kwargs)], tolerance=1e-5)


def test_half_precision_adds_no_kernel_between_two_layers():
    model, x = awkwardly_named().to(DEVICE), torch.randn(3, 4, device=DEVICE)
    counts = [
        len(profile(lower(model, x, backend="cuda", precision=p), x, repeat=1).kernels)
        for p in (None, "fp16")
    ]
    assert counts[1] == counts[0] + 1  # the input's cast


def test_a_model_in_half_is_converted_whole():
    model, x = small_cnn().half().to(DEVICE), image().half().to(DEVICE)
    assert_agrees(model, lower(model, x, backend="cuda", fallback=False), [x])


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda x: x.sin().digamma().cos(), "digamma runs in PyTorch"),
        (lambda x: x.exp()[: (x >= 0).sum().item()] * 2, "work to do between its partitions"),
    ],
)
def test_the_report_says_why_a_call_is_not_captured(model, why):
    x = torch.rand(3, device=DEVICE)
    assert why in lower(model, x, backend="cuda").report.notes[0]
    assert not lower(torch.sin, x, backend="cuda").report.notes


@interpreted
def test_random_networks():
    for seed in range(30):
        networks.check(seed, "cuda")


@interpreted
def test_with_no_gpu_and_no_interpreter_it_says_what_is_missing():
    program = "import torch, lowering; lowering.lower(torch.sin, torch.ones(1), backend='cuda')"
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "needs an NVIDIA GPU" in done.stderr and "TRITON_INTERPRET=1" in done.stderr


@interpreted
def test_a_sample_of_the_kernels_compiles_for_real_gpus():
    command = [
        sys.executable,
        "-m",
        "tools.cuda_kernels",
        "--every",
        "12",
        "hf/llama",
        "torchvision/mobilenet_v3_small",
    ]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)


@on_a_gpu
def test_replays_at_many_sizes_from_many_threads_and_streams():
    model = small_cnn().cuda()
    dims = [{0: torch.export.Dim("batch", max=64)}]
    fast = lower(model, image().cuda(), dynamic_shapes=dims, fallback=False)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            batches = [image(1 + (number + n) % (replay.MAX_GRAPHS + 3)).cuda() for n in range(30)]
            outputs = [fast(batch) for batch in batches]
            torch.testing.assert_close(outputs, list(map(model, batches)), rtol=0, atol=2e-2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@on_a_gpu
@pytest.mark.filterwarnings("error:the call runs without a CUDA graph")
def test_a_call_is_one_replay(monkeypatch):
    x, replays = image().cuda(), []
    fast = lower(small_cnn().cuda(), x, fallback=False)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph))
    fast(x)
    assert len(replays) == 1
