"""Each use of torch's private API, so that a new torch release fails here first, and by name."""

import ctypes

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from acc import torch_private as private
from acc.capture.state.settings import settings_preserved


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


class Writes(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(
            (private.qualified_op_name(func), private.written_operands(func, args, kwargs or {}))
        )
        return func(*args, **kwargs or {})


def test_function_modes_are_switched_off_and_on():
    x = torch.ones(1)
    with Counting() as mode, private.no_torch_function():
        x.sin()
        with private.with_torch_function():
            x.cos()
    assert mode.calls == 1


def test_a_dispatch_mode_sees_writes_and_can_be_lifted():
    x = torch.ones(1)
    with Writes() as mode:
        with mode.lifted():
            x.sin()
        with private.no_dispatch_modes():
            x.cos()
        x.neg_()
    assert mode.seen == [("aten.neg_", [x])] and private.version_of(x) == 1
    assert isinstance(torch.ops.aten.neg, private.OpOverloadPacket)


def test_vmap_is_seen_into():
    batch, seen = torch.ones(2, 3), []
    torch.vmap(
        lambda row: (
            seen.append(
                (private.inside_vmap(), private.storage_of(row), private.unbatched(row).shape)
            )
            or row
        )
    )(batch)
    assert seen == [(True, None, (2, 3))] and not private.inside_vmap()
    assert private.storage_of(batch[1]) is private.storage_of(batch)
    assert all(
        callable(getattr(*entry)) for entry in (*private.VMAP_PRIMITIVES, private.VMAP_SETUP)
    )


def test_a_modules_own_parts():
    norm = nn.BatchNorm1d(2)
    assert [name for _, name, _ in private.own_tensors(norm)][:3] == [
        "weight",
        "bias",
        "running_mean",
    ]
    assert isinstance(norm, private.NORM_LAYERS) and not private.has_hooks(norm)
    norm.register_forward_pre_hook(print)
    assert private.has_hooks(norm)


def test_what_torch_compile_wraps_and_marks():
    model, marks = nn.BatchNorm1d(2).eval(), []

    def backend(graph, inputs):
        marks.extend(private.is_module_state(x) for x in inputs if not isinstance(x, nn.Parameter))
        return graph

    compiled = torch.compile(lambda x: model(x), backend=backend)
    with private.compilation_off():
        compiled(torch.ones(3, 2))
    assert not marks
    compiled(torch.ones(3, 2))
    assert sorted(marks) == [False, True, True]
    assert private.uncompiled(torch.compile(model)) is model


def test_subclasses_autocast_and_constructors():
    class Loud(torch.Tensor):
        __torch_function__ = classmethod(lambda *args: None)

    assert private.overrides_torch_function(Loud) and not private.overrides_torch_function(
        nn.Parameter
    )
    with torch.autocast("cpu"):
        assert private.any_autocast()
    assert torch.zeros in private.device_constructors() and not private.any_autocast()


def test_the_gpu_libraries_settings_and_epilogue():
    with settings_preserved():
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        assert private.tf32_settings() == ("ieee", "tf32")
    bias, a, b = torch.randn(3), torch.randn(2, 4), torch.randn(4, 3)
    torch.testing.assert_close(private.addmm_activation(bias, a, b), (a @ b + bias).relu())


def test_openmp_is_reached_through_torchs_library():
    assert ctypes.CDLL(private.native_library_path()).omp_get_num_threads() == 1
