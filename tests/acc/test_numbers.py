"""Numbers that come out of tensors and sizes stay free, and a trace holds on to no activation."""

import math
import weakref

import pytest
import torch
import torch.nn.functional as F

from acc import acc_tracer
from acc.errors import GuardError
from acc.torch_private import no_torch_function
from tests.support.tracing import assert_like_eager

USES = {
    "kind": lambda x, t: x + t if not torch.is_tensor(t) and isinstance(t, int | float) else x,
    "tensor": lambda x, t: x * torch.tensor([t], dtype=torch.float64).expand(len(x)),
    "as_tensor": lambda x, t: x * torch.as_tensor(t) + x.new_tensor([t, t, t]),
    "arithmetic": lambda x, t: (1 - t / 1000) ** 0.5 * x - t * x / t + x**t,
    "full": lambda x, t: torch.full((3,), t) + torch.full_like(x, t) + x.new_full((3,), -t),
    "arange": lambda x, t: torch.arange(t, t + 3) + torch.linspace(0, t, 3),
    "rounding": lambda x, t: x * abs(t) + math.floor(t) + round(t) + t // 2,
    "limits": lambda x, t: x.clamp(-t, t) + x.clamp(max=t) + torch.where(x > t, t, x),
    "options": lambda x, t: torch.add(x, x, alpha=t) + F.leaky_relu(-x, t) + x.lerp(-x, t),
    "writes": lambda x, t: x.clone().fill_(t).mul_(t).masked_fill(x > 1, t),
}


@pytest.mark.parametrize("numbers", [(3, 5), (2.5, 0.75)], ids=["int", "float"])
@pytest.mark.parametrize("use", USES)
def test_a_number_is_not_pinned(use, numbers):
    def model(x, t):
        return USES[use](x, t.item())

    sample, other = map(torch.tensor, numbers)
    traced = acc_tracer.trace(model, [torch.rand(3), sample])
    assert_like_eager(traced, model, torch.rand(3) * 2, other)


def test_a_part_from_the_front_does_not_pin_the_number_of_parts():
    first, last = (lambda x: x.split(4)[0] * 2), (lambda x: x.split(4)[-1] * 2)
    assert_like_eager(acc_tracer.trace(first, torch.randn(8)), first, torch.randn(13))
    every = lambda x: x.split(4)  # noqa: E731
    assert_like_eager(acc_tracer.trace(every, torch.randn(8)), every, torch.randn(13))
    with pytest.raises(GuardError):
        acc_tracer.trace(last, torch.randn(8))(torch.randn(13))


def test_an_activation_is_freed_when_eager_frees_it():
    def model(x):
        alive = 0
        for step in (torch.sin, torch.erfinv, lambda x: torch.cat(x.chunk(2)), torch.squeeze):
            hidden = x * 0.5
            with no_torch_function():
                memory = weakref.ref(hidden.untyped_storage())
            x = step(hidden) + 0
            del hidden
            alive += memory() is not None
        return x, alive

    assert acc_tracer.trace(model, torch.rand(4))(torch.rand(4))[1] == 0
