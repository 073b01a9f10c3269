"""The narrow storage types. What no product comes before is eager's to the bit."""

import math

import pytest
import torch
import torch.nn.functional as F

from acc.errors import RunError
from lowering import lower
from tests.lowering.backends.test_cpu_kernels import SANITIZERS, needs
from tests.support import standalone

HALVES = [torch.bfloat16, torch.float16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32]


def lowered(function, *inputs):
    return lower(function, list(inputs), backend="cpu", fallback=False, verify=False)


def assert_same(function, fast, *inputs):
    torch.testing.assert_close(fast(*inputs), function(*inputs), rtol=0, atol=0, equal_nan=True)


def conversions(bf16, f16, floats, small, flags):
    """Each type is loaded and stored, in rows that end inside a vector."""
    integers = {str(dtype): small.to(dtype)[:, 1:].clone() for dtype in INTEGERS}
    return {
        "widened": (bf16.float(), f16.float(), bf16[:, 3:].half(), f16[:, 5:].bfloat16()),
        "rounded": [(floats[:, 1:].to(dtype), floats.to(dtype).float()) for dtype in HALVES],
        "wrapped": integers,
        "read again": [(x.float(), x[:, 2:] * 3, x.bool()) for x in integers.values()],
        "flags": (flags[:, 1:] ^ flags[:, :-1], flags.half(), floats[:, :1].bfloat16()),
    }


def every_value():
    bits = torch.arange(-(2**15), 2**15).short().view(-1, 64)
    bf16, f16 = (bits.view(dtype) for dtype in HALVES)
    # Each tie between two values of either type, and the floats on both sides of it.
    ties = torch.cat([(x.float() / 2 + x.float().roll(1) / 2) for x in (bf16, f16)])
    ties[0, :4] = torch.tensor([65520.0, -65520.0, 2.0**-25, 3.4e38])
    floats = torch.cat([ties, *(ties.nextafter(torch.tensor(end)) for end in (0.0, math.inf))])
    return bf16, f16, floats, bits[::7, :43].int() * 1001, bits[::50, :21] % 3 == 0


def test_every_value_is_converted_as_in_eager():
    assert_same(conversions, lowered(conversions, *every_value()), *every_value())


with_avx2 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)


@pytest.mark.parametrize(
    ("lanes", "command", "runner"),
    [
        (4, ["cc", "-DACC_PORTABLE_LANES=4", *SANITIZERS], []),
        pytest.param(8, ["cc", "-mavx2", "-mfma", "-mf16c"], [], marks=with_avx2),
        pytest.param(8, ["clang", "-mavx2", "-mfma"], [], marks=[with_avx2, needs("clang")]),
        pytest.param(
            4,
            ["aarch64-linux-gnu-gcc", "-static"],
            ["qemu-aarch64"],
            marks=needs("aarch64-linux-gnu-gcc", "qemu-aarch64"),
        ),
    ],
)
def test_so_it_is_in_the_other_forms(lanes, command, runner, tmp_path, monkeypatch):
    standalone.only_sources(monkeypatch, lanes)
    fast = lowered(conversions, *every_value())
    program = standalone.build(fast, tmp_path, command, only=["team.c"])
    standalone.run_with(monkeypatch, *runner, program)
    assert_same(conversions, fast, *every_value())


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap(dtype):
    def arithmetic(a, b):
        divisor = b.masked_fill((b == 0) | (b == -1), 5)
        return {
            "wrapped": (a + b, a - b, a * b, -a, a.abs(), ~a, a + 100, 3 - a, a**3, (a * b) // 7),
            "divided": (a // divisor, a % divisor, a.fmod(divisor), a % 7, a / divisor, a / 255),
            "compared": (a + b < a, a == b, a > 100, a < -1, a == 256, a.maximum(b), a.sign()),
            "chosen": (a.clamp(3, 90), a.where(a > b, b), a.relu(), a & b, F.pad(a, (1, 2))),
            "reduced": (a.sum(1), a.amax(0), a.argmin(1), a.any(1), a.all(0), a.cumsum(1)),
            "in its own type": (a.sum(1, dtype=dtype), a @ b.T, a.T.contiguous()),
            "promoted": (a * 0.5, a + b.long(), a.half() * 2, (a.float() / 3).to(dtype)),
        }

    limits = torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max + 1, (2, 9, 37)).to(dtype)
    a[0, :3], b[0, :3] = torch.tensor([[limits.min, limits.max, 0], [limits.max, limits.max, 0]])
    assert_same(arithmetic, lowered(arithmetic, a, b), a, b)


def test_a_divisor_that_wraps_to_zero_is_an_error():
    def divide(x, y):
        return x // (y * 2)

    x = torch.full((5,), 128, dtype=torch.uint8)
    with pytest.raises(RunError, match="divided by zero"):
        lowered(divide, x, x + 1)(x, x)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_op_on_halves_rounds(dtype):
    def arithmetic(a, b, index):
        return {
            "rounded": ((a + 256) - 256, a * b + a, a / b, (a * 0.1).floor(), a * 300 * 300 / 300),
            "compared": (a * 3 == b, a < 0.1, (a * 1e4).isinf(), a.maximum(b), a.argmax(1)),
            "chosen": (a.masked_fill(a > b, 0.1) == 0.1, a.clamp(max=0.3), a.nan_to_num()),
            "moved": (a[index], a.T.contiguous(), torch.cat([a, b], 1), a.amax(0), a.tril()),
            "cast": (a.long(), index.mul(1001).to(dtype), a.float().add(1e-3).to(dtype).float()),
        }

    a, b = (torch.randn(2, 9, 37) * 4).to(dtype)
    index = torch.tensor([8, 0, 3])
    assert_same(arithmetic, lowered(arithmetic, a, b, index), a, b, index)


def test_an_image_of_bytes():
    layer = torch.nn.Conv2d(3, 8, 3).eval()

    def model(image):
        return layer(F.max_pool2d(image.permute(0, 3, 1, 2).contiguous(), 2) / 255 - 0.5)

    image = torch.randint(256, (2, 19, 23, 3), dtype=torch.uint8)
    torch.testing.assert_close(lowered(model, image)(image), model(image))


def test_bytes_as_an_index_are_a_mask():
    def model(x, keep):
        return x[keep] * 2

    x, keep = torch.randn(3), torch.tensor([1, 0, 1], dtype=torch.uint8)
    with pytest.warns(UserWarning, match="uint8"):
        assert_same(model, lower(model, [x, keep], backend="cpu"), x, keep)
