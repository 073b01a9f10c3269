"""What generated kernels call, written in the functions that Triton's interpreter also has."""

import triton
import triton.language as tl

from lowering.backends.cuda import machine

# The interpreter truncates to bfloat16 where a GPU rounds, and multiplies its bits as integers.
_LACKS_BFLOAT16 = tl.constexpr(machine.IS_INTERPRETED)


@triton.jit
def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A float32 tile in another float dtype."""
    if _LACKS_BFLOAT16 and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _LACKS_BFLOAT16:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def fold_add(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1)[:, None]


@triton.jit
def fold_mul(tile: tl.tensor) -> tl.tensor:
    return tl.reduce(tile, 1, mul)[:, None]


@triton.jit
def fold_maximum(tile: tl.tensor) -> tl.tensor:
    """`tl.max` drops a NaN, so any is added back."""
    return tl.max(tile, 1)[:, None] + fold_add(tl.where(tile != tile, tile, 0))


@triton.jit
def fold_minimum(tile: tl.tensor) -> tl.tensor:
    return tl.min(tile, 1)[:, None] + fold_add(tl.where(tile != tile, tile, 0))


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, and to the even one of two."""
    below = tl.floor(x)
    is_odd = tl.floor(below * 0.5) != below * 0.5
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The rounding of 1 + x is undone by the ratio of x to what was really added."""
    added = (x + 1) - 1
    return tl.where((added == 0) | (x == float("inf")), x, tl.log(x + 1) * tl.div_rn(x, added))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    less = expm1(-2 * tl.abs(x))
    return tl.div_rn(tl.where(x < 0, less, -less), less + 2)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    """Half of exp(x) is finite a little further than exp(x) is."""
    root = tl.exp(0.5 * tl.abs(x))
    return tl.where(tl.abs(x) < 80, 0.5 * tl.exp(x) + 0.5 * tl.exp(-x), 0.5 * root * root)


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    far = tl.where(x < 0, -1.0, 1.0) * cosh(x)
    return tl.where(tl.abs(x) < 80, 0.5 * expm1(x) - 0.5 * expm1(-x), far)


@triton.jit
def pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    is_whole = tl.floor(y) == y
    has_sign = x.to(tl.int32, bitcast=True) < 0  # -0.0 too
    signed = tl.where(has_sign & is_whole & (tl.floor(y * 0.5) != y * 0.5), -size, size)
    return tl.where((x < 0) & (x != float("-inf")) & ~is_whole, float("nan"), signed)
