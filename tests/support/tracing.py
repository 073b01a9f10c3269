"""What the tests of the tracer share."""

import copy
import inspect

import torch

from acc import acc_tracer
from acc.ir import metadata, structure


def op_names(module):
    """The targets of a graph's calls, in order."""
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    return [metadata.target_name(node) for node in calls]


def assert_same(actual, expected):
    """The same containers, holding the same Python values and close tensors."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True)
        return
    assert type(actual) is type(expected)
    if (parts := structure.children(expected)) is None:
        assert actual == expected
        return
    others = structure.children(actual)
    assert list(others) == list(parts)
    for key, part in parts.items():
        assert_same(others[key], part)


@torch.no_grad()
def assert_like_eager(traced, model, *args, **kwargs):
    """Compare one call's result, and its arguments afterwards."""
    outcomes = []
    for function in (traced, model):
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        torch.manual_seed(0)
        outcomes.append((function(*own_args, **own_kwargs), own_args, own_kwargs))
    assert_same(*outcomes)


def checked_trace(model, *sample, **options):
    """Trace `model`, and compare it with eager on inputs whose floats are new."""
    traced = acc_tracer.trace(model, list(sample), **options)
    args, kwargs = structure.map_leaves((sample, options.get("sample_kwargs", {})), _redrawn)
    assert_like_eager(traced, model, *args, **kwargs)
    return traced


def _redrawn(leaf):
    is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    return torch.randn_like(leaf) if is_float else leaf


def line_of(function, text):
    """The number of the first line of `function` that has `text`."""
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)
