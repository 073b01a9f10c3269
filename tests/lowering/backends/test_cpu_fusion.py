"""How many kernels a model takes."""

import pytest
import torch
import torch.nn.functional as F

from lowering import lower, profile

K, W = torch.randn(16, 16, 1, 1), torch.randn(16, 16)


def image():
    return torch.randn(2, 16, 6, 6).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("kernels", "model"),
    [
        ("loop", lambda x: (x.permute(0, 2, 1, 3)[:, 1:].exp() * 2).flip(1).reshape(2, -1) + 1),
        ("loop", lambda x: (x.sin() * x).sum(1)),
        ("conv", lambda x: F.mish(F.conv2d(x, K)) * x + 1),
        ("conv conv", lambda x: torch.cat([F.conv2d(x, K), F.conv2d(x, K.flip(0)).tanh()], 1)),
        ("linear", lambda x: F.gelu(x.permute(0, 2, 3, 1) @ W).permute(0, 3, 1, 2)),
    ],
)
def test_views_cost_nothing_and_loops_join_their_kernels(kernels, model):
    lowered = lower(model, image(), backend="cpu", fallback=False)
    assert " ".join(kernel.name for kernel in profile(lowered, image()).kernels) == kernels
