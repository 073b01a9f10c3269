"""A pass test in one line: a function, its inputs, and the ops that are left of it."""

import itertools
import math

import torch
from torch import Tensor

from acc import acc_tracer
from acc.ir import metadata, structure
from passes import default_pipeline
from passes.core import analysis

B = "batch"  # in a shape: 2 in the sample, and other sizes as well where it is dynamic
_generator = torch.Generator().manual_seed(0)


def weight(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def inputs_like(specs, batch, seed, *, nan=False):
    """A spec is a shape, which may end with a dtype."""
    generator, inputs = torch.Generator().manual_seed(seed), []
    for spec in specs:
        dtype = next((x for x in spec if isinstance(x, torch.dtype)), torch.float32)
        shape = [batch if x == B else x for x in spec if not isinstance(x, torch.dtype)]
        tensor = torch.randn(shape, generator=generator) * 2
        if nan and dtype.is_floating_point and tensor.numel() > 1:
            tensor.view(-1)[-1] = math.nan
        inputs.append(tensor > -1 if dtype == torch.bool else tensor.to(dtype))
    return inputs


def calls_in(module):
    """The nodes that compute a tensor on each call."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    return [n for n in calls if "tensor_meta" in n.meta and not analysis.is_constant(n)]


def ops_in(module):
    return " ".join(map(metadata.target_name, calls_in(module)))


def newly_shared(expected, actual):
    """Whether two tensors that are apart in `expected` share memory in `actual`."""
    memory = [
        (a.untyped_storage().data_ptr(), b.untyped_storage().data_ptr())
        for a, b in zip(structure.tensors_in(expected), structure.tensors_in(actual), strict=True)
        if a.numel()
    ]
    return any(x[0] != y[0] and x[1] == y[1] for x, y in itertools.combinations(memory, 2))


@torch.no_grad()
def optimized(function, *specs, dynamic=False, nan=True):
    """The function after the standard passes, once it has been held against eager."""
    sample = inputs_like(specs, 2, seed=0)
    batch = torch.export.Dim(B, min=2, max=9)
    dims = [{dim: batch for dim, size in enumerate(spec) if size == B} for spec in specs]
    pipeline = default_pipeline(dynamic_shapes=dims if dynamic else None)
    module = pipeline.run(acc_tracer.trace(function, sample))
    for seed, with_nan in ((1, False), (2, nan)):
        sides = []
        for call in (function, module):
            inputs = inputs_like(specs, 3 + seed if dynamic else 2, seed, nan=with_nan)
            with torch.random.fork_rng(devices=[]):
                sides.append((call(*inputs), inputs))
        expected, actual = (structure.leaves(side) for side in sides)
        for want, got in zip(expected, actual, strict=True):
            loose = isinstance(want, Tensor) and want.dtype == torch.float32
            tolerances = {"rtol": 1e-4, "atol": 1e-4} if loose else {}
            torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
        assert not newly_shared(*sides)
    return module


def assert_becomes(expected, function, *specs, **options):
    """With a fixed batch size, and with a dynamic one if a shape has `B`."""
    for dynamic in (False, True)[: 1 + any(B in spec for spec in specs)]:
        found = ops_in(optimized(function, *specs, dynamic=dynamic, **options))
        assert found == expected, f"{'dynamic' if dynamic else 'static'} sizes give: {found}"
