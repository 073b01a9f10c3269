"""Products, convolutions, pooling, norms, attention and recurrent layers."""

from __future__ import annotations

from collections import Counter
from typing import Any

from passes.shapes.env import MisfitError, Shaped, ShapeEnv
from passes.shapes.rules.scalars import scaled
from passes.shapes.rules.table import (
    broadcast,
    position,
    replaced,
    require_broadcasts_to,
    require_rank,
    rule,
    shaped,
)
from passes.shapes.sizes import Shape, Size, product


def _with_residual(env: ShapeEnv, shape: Shape, residual: Shaped | None) -> Shaped:
    return shaped(shape if residual is None else broadcast(env, shape, residual.shape))


@rule("linear quantized_linear fused_linear")
def _linear(
    env: ShapeEnv, *, input: Shaped, weight: Shaped, bias: Any, residual: Any = None, **_: Any
) -> Shaped:
    require_rank(weight, 1, 2)
    if not input.rank:
        raise MisfitError("the input has no dims")
    env.equal(input.shape[-1], weight.shape[-1], "the features of the input and the weight")
    shape = (*input.shape[:-1], *weight.shape[:-1])
    if bias is not None:
        require_broadcasts_to(env, bias.shape, shape)
    return _with_residual(env, shape, residual)


@rule("matmul")
def _matmul(env: ShapeEnv, *, input: Shaped, other: Shaped) -> Shaped:
    if not input.rank or not other.rank:
        raise MisfitError("an operand has no dims")
    env.equal(input.shape[-1], other.shape[-min(other.rank, 2)], "the inner sizes")
    columns = other.shape[-1:] if other.rank > 1 else ()
    return shaped(
        (*broadcast(env, input.shape[:-2], other.shape[:-2]), *input.shape[-2:-1], *columns)
    )


@rule("einsum")
def _einsum(env: ShapeEnv, *, equation: str, operands: Any) -> Shaped:
    terms, arrow, result = equation.replace("...", ".").partition("->")
    letters: dict[str, Size] = {}
    batch: Shape = ()
    for term, operand in zip(terms.split(","), operands, strict=True):
        before, dots, after = term.partition(".")
        end = operand.rank - len(after)
        if end < len(before) or (end > len(before) and not dots):
            raise MisfitError(f"{term!r} does not suit a tensor of rank {operand.rank}")
        batch = broadcast(env, batch, operand.shape[len(before) : end])
        named = operand.shape[: len(before)] + operand.shape[end:]
        for letter, size in zip(before + after, named, strict=True):
            letters[letter] = env.broadcast(letters.get(letter, 1), size)
    if not arrow:
        result = "." + "".join(
            sorted(x for x, n in Counter(terms).items() if n == 1 and x in letters)
        )
    return shaped(size for x in result for size in (batch if x == "." else [letters[x]]))


def _slid(
    env: ShapeEnv, sizes: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Shape:
    """How many places a window takes along each axis."""
    counts = []
    for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        room = size + 2 * p - d * (k - 1) - 1
        count = (env.ceil_div if ceil else env.floor_div)(room, s) + 1
        if ceil:  # the last window must start before the padding does
            count = env.minimum(count, env.ceil_div(size + p, s))
        env.require("gt", count, 0, f"a window of {k} does not fit in {size}")
        counts.append(count)
    return tuple(counts)


@rule("conv1d conv2d conv3d quantized_conv2d fused_conv2d")
def _convolution(
    env: ShapeEnv, *, input: Shaped, weight: Shaped, bias: Any, groups: int, **options: Any
) -> Shaped:
    stride, padding, dilation = (options[name] for name in ("stride", "padding", "dilation"))
    axes = len(stride)
    require_rank(weight, axes + 2)
    require_rank(input, axes + 1, axes + 2)
    env.equal(input.shape[-axes - 1], weight.shape[1] * groups, "the input's and weight's channels")
    if bias is not None:
        env.equal(product(bias.shape), weight.shape[0], "the bias's and weight's channels")
    sides = _slid(env, input.shape[-axes:], weight.shape[2:], stride, padding, dilation, False)
    shape = (*input.shape[: -axes - 1], weight.shape[0], *sides)
    return _with_residual(env, shape, options.get("residual"))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(
    env: ShapeEnv, *, input: Shaped, weight: Shaped, groups: int, **options: Any
) -> Shaped:
    geometry = [options[name] for name in ("stride", "padding", "dilation", "output_padding")]
    axes = len(geometry[0])
    require_rank(weight, axes + 2)
    require_rank(input, axes + 1, axes + 2)
    env.equal(input.shape[-axes - 1], weight.shape[0], "the input's and weight's channels")
    sides = (
        (size - 1) * s - 2 * p + d * (k - 1) + extra + 1
        for size, k, s, p, d, extra in zip(
            input.shape[-axes:], weight.shape[2:], *geometry, strict=True
        )
    )
    return shaped((*input.shape[: -axes - 1], weight.shape[1] * groups, *sides))


@rule("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def _pool(
    env: ShapeEnv, *, input: Shaped, kernel_size: Any, stride: Any, padding: Any, **options: Any
) -> Shaped:
    axes = len(kernel_size)
    require_rank(input, axes + 1, axes + 2)
    window = (kernel_size, stride, padding, options.get("dilation", (1,) * axes))
    sides = _slid(env, input.shape[-axes:], *window, options["ceil_mode"])
    return shaped((*input.shape[:-axes], *sides))


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d")
def _adaptive_pool(env: ShapeEnv, *, input: Shaped, output_size: Any) -> Shaped:
    axes = len(output_size)
    require_rank(input, axes + 1, axes + 2)
    return shaped((*input.shape[:-axes], *output_size))


@rule("im2col")
def _im2col(env: ShapeEnv, *, input: Shaped, kernel_size: Any, **window: Any) -> Shaped:
    require_rank(input, 3, 4)
    geometry = (window[name] for name in ("stride", "padding", "dilation"))
    places = product(_slid(env, input.shape[-2:], kernel_size, *geometry, ceil=False))  # type: ignore[misc]
    return shaped((*input.shape[:-3], input.shape[-3] * product(kernel_size), places))


@rule("col2im")
def _col2im(
    env: ShapeEnv, *, input: Shaped, output_size: Any, kernel_size: Any, **_: Any
) -> Shaped:
    require_rank(input, 2, 3)
    channels = env.exact_div(input.shape[-2], product(kernel_size))
    return shaped((*input.shape[:-2], channels, *output_size))


@rule("interpolate")
def _interpolate(env: ShapeEnv, *, input: Shaped, size: Any, scale_factor: Any, **_: Any) -> Shaped:
    require_rank(input, 3, 4, 5)
    given = scale_factor if size is None else size
    each = given if isinstance(given, tuple | list) else [given] * (input.rank - 2)
    if len(each) != input.rank - 2:
        raise MisfitError(f"{len(each)} sizes do not suit a tensor of rank {input.rank}")
    if size is None:
        each = [scaled(env, old, factor) for old, factor in zip(input.shape[2:], each, strict=True)]
    return shaped((*input.shape[:2], *each))


@rule("grid_sample")
def _grid_sample(env: ShapeEnv, *, input: Shaped, grid: Shaped, **_: Any) -> Shaped:
    require_rank(grid, input.rank)
    batch = env.equal(input.shape[0], grid.shape[0], "the batch sizes")
    return shaped((batch, input.shape[1], *grid.shape[1:-1]))


@rule("batch_norm instance_norm group_norm quantized_batch_norm2d")
def _per_channel(env: ShapeEnv, *, input: Shaped, num_groups: Size = 1, **others: Any) -> Shaped:
    if input.shape == (0,):  # torch lets an empty vector through
        return shaped(input.shape)
    channels = input.shape[position(1, input.rank)]
    for vector in others.values():
        if isinstance(vector, Shaped):
            channels = env.equal(channels, product(vector.shape), "the numbers of channels")
    if num_groups != 1:
        env.exact_div(channels, num_groups)
    return replaced(input.shape, 1, channels)


@rule("prelu")
def _prelu(env: ShapeEnv, *, input: Shaped, weight: Shaped) -> Shaped:
    if product(weight.shape) == 1:
        return shaped(input.shape)
    return _per_channel(env, input=input, weight=weight)


@rule("layer_norm rms_norm")
def _trailing_norm(env: ShapeEnv, *, input: Shaped, normalized_shape: Any, **_: Any) -> Shaped:
    lead = input.rank - len(normalized_shape)
    if lead < 0:
        raise MisfitError(f"{list(normalized_shape)} has more dims than the input")
    pairs = zip(input.shape[lead:], normalized_shape, strict=True)
    return shaped(
        (*input.shape[:lead], *(env.equal(a, b, "the normalized sizes") for a, b in pairs))
    )


@rule("quantized_add quantized_mul")
def _quantized_arithmetic(env: ShapeEnv, *, input: Shaped, other: Shaped, **_: Any) -> Shaped:
    return shaped(broadcast(env, input.shape, other.shape))


@rule("scaled_dot_product_attention")
def _attention(
    env: ShapeEnv, *, query: Shaped, key: Shaped, value: Shaped, attn_mask: Any, **options: Any
) -> Shaped:
    for operand in (query, key, value):
        position(-2, operand.rank)
    env.equal(query.shape[-1], key.shape[-1], "the query's and key's features")
    keys = env.equal(key.shape[-2], value.shape[-2], "the numbers of keys and values")
    shared = [x.shape[:-2] for x in (key, value)]
    if options["enable_gqa"]:
        env.exact_div(query.shape[-3], key.shape[-3])
        shared = [(*lead[:-1], 1) for lead in shared]
    lead = broadcast(env, query.shape[:-2], *shared)
    if attn_mask is not None:
        require_broadcasts_to(env, attn_mask.shape, (*lead, query.shape[-2], keys))
    return shaped((*lead, query.shape[-2], value.shape[-1]))


@rule("lstm gru")
def _recurrent(
    env: ShapeEnv, *, input: Shaped, hx: Any, params: Any, **options: Any
) -> tuple[Shaped, ...]:
    require_rank(input, 3)
    env.equal(input.shape[2], params[0].shape[1], "the input's and weight's features")
    states = hx if isinstance(hx, tuple | list) else [hx]
    for state in states:
        env.equal(state.shape[1], input.shape[0 if options["batch_first"] else 1], "batch sizes")
    width = states[0].shape[2] * (2 if options["bidirectional"] else 1)
    return (shaped((*input.shape[:2], width)), *(shaped(state.shape) for state in states))
