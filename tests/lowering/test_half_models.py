"""Models in bfloat16 and float16 on cpu."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc.errors import BuildError, VerificationError
from lowering import assert_agrees, load, lower
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder
from lowering.loops.arrays import Computed
from lowering.runtime.module import parts_of
from tests.support import half_zoo

BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = pytest.mark.filterwarnings("error::lowering.kit.fallback.FallbackWarning")


def native(model, *inputs, **options):
    return lower(model, list(inputs), backend="cpu", fallback=False, **options)


def formats(lowered):
    return [layer.format for layer in lowered.report.layers]


def identity(size, dtype):
    """A product with no error of its own, so that what follows can be compared to the bit."""
    weight = torch.eye(size, dtype=dtype)
    return lambda x: F.linear(x, weight)


def mlp(dtype):
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).eval().to(dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("hf/llama", BF16), ("hf/t5", FP16), ("torchvision/resnet18", BF16), ("nn/dlrm", FP16)],
)
def test_a_model_is_as_close_to_float32_as_eager(name, dtype):
    ours, eager = half_zoo.errors(name, dtype, backend="cpu")
    assert ours <= half_zoo.ALLOWED * eager


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_may_lie_anywhere_in_a_flat_buffer(dtype, start, is_transposed):
    flat, layer = torch.randn(1 + 64 * 64).to(dtype), nn.Linear(64, 64, dtype=dtype).eval()
    weight = flat[start : start + 64 * 64].view(64, 64)
    layer.weight = nn.Parameter(weight.T if is_transposed else weight)
    x = torch.randn(3, 64).to(dtype)
    lowered = native(layer, x)
    assert formats(lowered) == [{BF16: "bf16", FP16: "fp16"}[dtype]]
    assert_agrees(layer, lowered, [x])
    flat.neg_()
    assert_agrees(layer, lowered, [x])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_bits_that_show_are_eagers(dtype):
    same = identity(32, dtype)

    def model(x, y):
        x, wide = same(x), same(y).float().abs() * 1.001
        third, high = x / 3, wide.to(dtype)
        return {
            "cast for its rounding": (wide - high, wide.mul(3).to(dtype).T.float() * 2),
            "compared": (third == y, third.float() * 3),
            "stepped": ((x * 100.3).floor(), (x * 77.7).long(), (x + 100).argmax(1)),
            "returned": ((x * 1.7).float(), torch.cat([y, x * 0.3])),
        }

    x = torch.randn(5, 32).to(dtype)
    torch.testing.assert_close(native(model, x, x / 3)(x, x / 3), model(x, x / 3), rtol=0, atol=0)


def test_float16_overflows_as_in_eager():
    same = identity(32, FP16)

    def model(x):
        return same(x) * 300 / 300, (same(x) @ x.T) / 1000, same(x).exp().log()

    x = torch.full((4, 32), 250.0, dtype=FP16)
    assert all(y.isinf().all() for y in (*model(x), *native(model, x / 1000)(x)))


@pytest.mark.parametrize(
    ("dtype", "precision", "format", "most_bytes"),
    [
        (BF16, None, "bf16", 2.1),
        (FP16, None, "fp16", 2.1),
        (BF16, "int8", "int8", 1.2),
        (FP16, "int4", "int4", 0.8),
    ],
)
def test_packed_weights_are_narrow(dtype, precision, format, most_bytes, tmp_path):
    model, x = mlp(dtype), torch.randn(7, 64).to(dtype)
    fast = native(model, x, precision=precision)
    assert formats(fast) == [format] * 2
    assert_agrees(model, fast, [x])
    (builder,) = parts_of(fast)[1].stitched.builders
    assert builder._executable.weight_bytes <= most_bytes * 2 * 64 * 256
    fast.save(tmp_path / "model.acc")
    assert torch.equal(load(tmp_path / "model.acc")(x), fast(x))


def test_a_float32_layer_of_a_bfloat16_model_is_not_narrowed():
    layer = nn.Linear(64, 64, bias=False).to(BF16)

    def model(x, y):
        return layer(x), F.linear(y, layer.weight.float())

    x, y = torch.randn(3, 64).to(BF16), torch.randn(3, 64)
    torch.testing.assert_close(native(model, x, y)(x, y)[1], model(x, y)[1])


def test_autocast_and_float32_norms():
    body, norm, head = mlp(torch.float32), nn.LayerNorm(64), nn.Linear(64, 32)

    def model(x):
        with torch.autocast("cpu", BF16):
            x = norm(x + body(x))
        return head(x)

    fast = native(model, torch.randn(7, 64))
    assert formats(fast) == ["bf16"] * 2
    assert_agrees(model, fast, [torch.randn(7, 64)])


def test_a_cache_stays_narrow():
    project = nn.Linear(32, 32).to(BF16)

    def model(x, cache):
        cache = torch.cat([cache, project(x)], 2)
        return F.scaled_dot_product_attention(x, cache, cache), cache

    x, cache = torch.randn(1, 2, 1, 32).to(BF16), torch.randn(1, 2, 9, 32).to(BF16)
    fast = native(model, x, cache)
    assert_agrees(model, fast, [(x, cache)])
    (cat,) = (op for op in fast.report.partitions[0] if op.op == "cat")
    assert cat.type.startswith("bf16")


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_verify_finds_a_kernel_that_is_one_percent_off(dtype, monkeypatch):
    launch = CpuBuilder.launch

    def wrong(*arguments, **options):
        (y,) = launch(*arguments, **options)
        return [Computed(y.shape, y.dtype, lambda index: y[index] * 1.01)]

    monkeypatch.setattr(CpuBuilder, "launch", wrong)
    with pytest.raises(VerificationError):
        native(mlp(dtype), torch.randn(7, 64).to(dtype))


def test_a_half_product_never_reaches_a_float32_kernel():
    with pytest.raises(BuildError, match="keep the pass widen_products"):
        x = torch.randn(7, 64).to(FP16)
        native(mlp(FP16), x, edit_passes=lambda passes: passes.remove("widen_products"))
