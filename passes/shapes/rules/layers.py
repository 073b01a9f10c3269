"""Products, norms, attention and recurrent layers."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from passes.shapes.env import MisfitError, Shaped, ShapeEnv
from passes.shapes.rules.table import (
    broadcast,
    replaced,
    require_at_least,
    require_broadcasts_to,
    require_dims,
    require_rank,
    require_shape,
    rule,
    shaped,
    with_residual,
)
from passes.shapes.sizes import Shape, Size, product


@rule("linear fused_linear")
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
    return with_residual(env, shape, residual)


@rule("quantized_linear quantized_dynamic_linear")
def _quantized_linear(env: ShapeEnv, *, weight: Shaped, bias: Any, **others: Any) -> Shaped:
    require_rank(weight, 2)
    if bias is not None:
        require_shape(env, "the bias's and weight's features", bias.shape, weight.shape[:1])
    return _linear(env, weight=weight, bias=bias, **others)


@rule("whole_linear")
def _whole_linear(env: ShapeEnv, *, input: Shaped, weight: Shaped, **_: Any) -> Shaped:
    return _linear(env, input=input, weight=weight, bias=None)


@rule("narrow_linear")
def _narrow_linear(env: ShapeEnv, *, weight: Shaped, **others: Any) -> Shaped:
    require_at_least(env, 1, "a size of the weight", weight.shape)
    return _quantized_linear(env, weight=weight, **others)


@rule("rounded_weight")
def _rounded_weight(env: ShapeEnv, *, weight: Shaped, format: str) -> Shaped:
    require_dims(weight, 2)
    require_at_least(env, 1, "a size of the weight", weight.shape)
    return shaped(weight.shape)


@rule("matmul")
def _matmul(env: ShapeEnv, *, input: Shaped, other: Shaped) -> Shaped:
    if not input.rank or not other.rank:
        raise MisfitError("an operand has no dims")
    env.equal(input.shape[-1], other.shape[-min(other.rank, 2)], "the inner sizes")
    columns = other.shape[-1:] if other.rank > 1 else ()
    return shaped(
        (*broadcast(env, input.shape[:-2], other.shape[:-2]), *input.shape[-2:-1], *columns)
    )


@rule("grouped_mm")
def _grouped_mm(env: ShapeEnv, *, input: Shaped, weight: Shaped, offs: Shaped) -> Shaped:
    require_rank(input, 2)
    require_rank(weight, 3)
    require_shape(env, "the numbers of offsets and of groups", offs.shape, weight.shape[:1])
    env.equal(input.shape[1], weight.shape[1], "the inner sizes")
    return shaped((input.shape[0], weight.shape[2]))


@rule("narrow_grouped_mm")
def _narrow_grouped_mm(env: ShapeEnv, *, weight: Shaped, format: str, **others: Any) -> Shaped:
    require_at_least(env, 1, "a size of the weight", weight.shape)
    return _grouped_mm(env, weight=weight, **others)


@rule("einsum")
def _einsum(env: ShapeEnv, *, equation: str, operands: Any) -> Shaped:
    terms, arrow, result = equation.replace("...", ".").partition("->")
    letters: dict[str, Size] = {}
    batch: Shape = ()
    env.equal(terms.count(",") + 1, len(operands), "the numbers of terms and operands")
    for term, operand in zip(terms.split(","), operands, strict=True):
        before, dots, after = term.partition(".")
        end = operand.rank - len(after)
        if end < len(before) or (end > len(before) and not dots):
            raise MisfitError(f"{term!r} does not suit a tensor of rank {operand.rank}")
        batch = broadcast(env, batch, operand.shape[len(before) : end])
        named = operand.shape[: len(before)] + operand.shape[end:]
        own: dict[str, Size] = {}
        for letter, size in zip(before + after, named, strict=True):
            own[letter] = env.equal(own.get(letter, size), size, f"the sizes of {letter}")
        for letter, size in own.items():
            letters[letter] = env.broadcast(letters.get(letter, 1), size)
    if not arrow:
        result = "." + "".join(
            sorted(x for x, n in Counter(terms).items() if n == 1 and x in letters)
        )
    if len(set(result)) < len(result) or not set(result) <= {".", *letters}:
        raise MisfitError(f"{equation!r} has no such result")
    return shaped(size for x in result for size in (batch if x == "." else [letters[x]]))


def _per_channel(env: ShapeEnv, input: Shaped, others: dict[str, Any]) -> Shaped:
    require_dims(input, 2)
    require_at_least(env, 1, "the number of channels", [channels := input.shape[1]])
    for vector in others.values():
        if isinstance(vector, Shaped):
            channels = env.equal(channels, product(vector.shape), "the numbers of channels")
    return replaced(input.shape, 1, channels)


def _require_several(env: ShapeEnv, shape: Shape) -> None:
    env.require("ne", product(shape), 1, "statistics need more than {1} value")


@rule("batch_norm quantized_batch_norm2d")
def _batch_norm(env: ShapeEnv, *, input: Shaped, **others: Any) -> Shaped:
    result = _per_channel(env, input, others)
    if (others["running_mean"] is None) != (others["running_var"] is None):
        raise MisfitError("it has only one of the running statistics")
    if others["running_mean"] is None:
        _require_several(env, (input.shape[0], *input.shape[2:]))
    return result


@rule("instance_norm")
def _instance_norm(env: ShapeEnv, *, input: Shaped, **others: Any) -> Shaped:
    _require_several(env, input.shape[2:])
    require_at_least(env, 1, "a size", input.shape)
    return _per_channel(env, input, others)


@rule("group_norm")
def _group_norm(env: ShapeEnv, *, input: Shaped, num_groups: Size, **others: Any) -> Shaped:
    result = _per_channel(env, input, others)
    require_at_least(env, 1, "the number of groups, or a side,", (num_groups, *input.shape[2:]))
    _require_several(
        env, (input.shape[0], env.exact_div(result.shape[1], num_groups), *input.shape[2:])
    )
    return result


@rule("prelu")
def _prelu(env: ShapeEnv, *, input: Shaped, weight: Shaped) -> Shaped:
    require_rank(weight, 0, 1)
    if env.is_special(product(weight.shape), 1):
        return shaped(input.shape)
    return _per_channel(env, input, {"weight": weight})


@rule("layer_norm rms_norm")
def _trailing_norm(env: ShapeEnv, *, input: Shaped, normalized_shape: Any, **others: Any) -> Shaped:
    require_at_least(env, 1, "the number of normalized dims", [count := len(normalized_shape)])
    features = require_shape(env, "the normalized sizes", input.shape[-count:], normalized_shape)
    for affine in (x for x in others.values() if isinstance(x, Shaped)):
        features = require_shape(env, "the normalized sizes", features, affine.shape)
    return shaped((*input.shape[:-count], *features))


@rule("quantized_add quantized_mul")
def _quantized_arithmetic(env: ShapeEnv, *, input: Shaped, other: Shaped, **_: Any) -> Shaped:
    return shaped(broadcast(env, input.shape, other.shape))


@rule("scaled_dot_product_attention")
def _attention(
    env: ShapeEnv, *, query: Shaped, key: Shaped, value: Shaped, attn_mask: Any, **options: Any
) -> Shaped:
    for operand in (query, key, value):
        require_dims(operand, 3 if options["enable_gqa"] else 2)
    env.equal(query.shape[-1], key.shape[-1], "the query's and key's features")
    keys = env.equal(key.shape[-2], value.shape[-2], "the numbers of keys and values")
    shared = [x.shape[:-2] for x in (key, value)]
    # Where one of these is 0, torch does not broadcast.
    apart = (size for lead in shared for size in lead if size not in query.shape[:-2])
    require_at_least(env, 1, "a size", (query.shape[-1], *apart))
    if options["enable_gqa"]:
        for operand in (key, value):
            env.exact_div(query.shape[-3], operand.shape[-3])
        shared = [(*lead[:-1], 1) for lead in shared]
    lead = broadcast(env, query.shape[:-2], *shared)
    if attn_mask is not None:
        scores = lead if options["plain_softmax"] else broadcast(env, query.shape[:-2], shared[0])
        require_broadcasts_to(env, attn_mask.shape, (*scores, query.shape[-2], keys))
    return shaped((*lead, query.shape[-2], value.shape[-1]))


def _recurrent(
    gates: int, env: ShapeEnv, *, input: Shaped, hx: Any, params: Any, **options: Any
) -> tuple[Shaped, ...]:
    require_rank(input, 3)
    states = hx if isinstance(hx, tuple | list) else [hx]
    for state in states:
        require_rank(state, 3)
    length, batch = input.shape[1::-1] if options["batch_first"] else input.shape[:2]
    layers, ways = options["num_layers"], 2 if options["bidirectional"] else 1
    require_at_least(env, 1, "the length, or the number of layers,", (length, layers))
    for state in states:
        require_shape(env, "the state's sizes", state.shape[:2], (layers * ways, batch))
    # An LSTM has a second state, and a projection if that is the wider.
    width, hidden = states[0].shape[2], states[-1].shape[2]
    rows, biases = gates * hidden, 2 if options["has_biases"] else 0
    projection = [] if env.assume("eq", width, hidden) else [(width, hidden)]
    each = 2 + biases + len(projection)
    env.equal(len(params), layers * ways * each, "the numbers of weights given and needed")
    for at in range(len(params) // each):
        features = input.shape[2] if at < ways else width * ways
        wanted = [(rows, features), (rows, width), *[(rows,)] * biases, *projection]
        for weight, shape in zip(params[at * each :], wanted, strict=False):
            require_shape(env, "the sizes of a weight and of its place", weight.shape, shape)
    return (shaped((*input.shape[:2], width * ways)), *(shaped(state.shape) for state in states))


for _names, _gates in {"lstm": 4, "gru": 3, "rnn_tanh rnn_relu": 1}.items():
    rule(_names)(functools.partial(_recurrent, _gates))
