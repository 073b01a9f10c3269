"""Using what is known of a narrow layer's input, so that its rounding does less harm.

    W x  =  (W s) (x / s)              a channel that dwarfs the others moves into the weights
    W x  ≈  round(W) x + (W - round(W)) mean        the bias takes the error that the mean causes

The first holds for any positive s, and the second is exact without rounding. So the statistics
are mere data, and the graph is right for any weights. `1 / s` goes into the weights of whatever
made x. Where there are none, the layer is not smoothed, since that would take time on each call.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from acc.ir import facts, metadata
from passes.core import analysis
from passes.core.analysis import argument, is_call, is_constant
from passes.core.builder import building, env_of, ops
from passes.core.manager import Pass
from passes.optimize.narrowing import NARROW_OPS
from passes.shapes import sizes
from passes.shapes.inference import infer_node, shape_of

_WIDE_OPS = (ops.linear, ops.fused_linear, ops.conv2d, ops.fused_conv2d)
_NORMS = (ops.layer_norm, ops.rms_norm)
_COMMUTING = (ops.relu, ops.leaky_relu)  # f(x / s) = f(x) / s


@dataclass(frozen=True, eq=False)
class Tuning:
    """What calibration found for the layers of one weight. A vector is over input channels."""

    mean: Tensor | None = None
    factor: Tensor | None = None  # s
    precision: str | None = None  # in place of the model's


Tunings = Mapping[str, Tuning]  # by the path of the weight


def matrices_of(layer: fx.Node) -> list[str]:
    """The paths of the model's matrices that a layer's weight is made from.

    Unlike a node's name, these are the same in every graph of the model, whatever the passes do.
    """
    found, pending, seen = [], [argument(layer, "weight")], set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += reversed(node.all_input_nodes)
            if node.op == "get_attr" and sum(size > 1 for size in shape_of(node)) > 1:
                found.append(str(node.target))
    return found


def tuning_of(layer: fx.Node, tunings: Tunings) -> Tuning:
    return next((tunings[path] for path in matrices_of(layer) if path in tunings), Tuning())


def channel_dim(layer: fx.Node) -> int:
    """Of its input and of its result, counted from the end."""
    is_grouped = layer.target is ops.narrow_grouped_mm
    return -1 if is_grouped else 1 - len(shape_of(argument(layer, "weight")))


def narrow_products(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target in NARROW_OPS and _is_layer(node)]


def calibrate_layers(tunings: Tunings) -> Pass:
    run = functools.partial(_calibrate, tunings=tunings)
    return Pass("calibrate_layers", run, after=("narrow_layers",))


def _calibrate(module: fx.GraphModule, tunings: Tunings) -> bool:
    tuned = {layer: tuning_of(layer, tunings) for layer in narrow_products(module.graph)}
    factors: dict[fx.Node, Tensor] = {}
    for layer, tuning in tuned.items():
        is_scaled = layer.kwargs["format"] != "bf16"  # a float is as exact at any size
        if layer not in factors and is_scaled and _fits(tuning.factor, layer):
            assert tuning.factor is not None
            factors |= dict.fromkeys(_smooth(module, layer, tuning.factor), tuning.factor)
    for layer, tuning in tuned.items():
        if tuning.mean is not None and _fits(tuning.mean, layer):
            _correct_bias(module, layer, tuning.mean / factors.get(layer, 1))
    return True


def _fits(vector: Tensor | None, layer: fx.Node) -> bool:
    """A matrix may also serve as its own transpose."""
    channels = shape_of(argument(layer, "input"))[channel_dim(layer)]
    return vector is not None and vector.shape == (channels,)


def _is_layer(node: Any) -> bool:
    if not is_call(node, *_WIDE_OPS, *NARROW_OPS) or "bias" not in node.kwargs:
        return False
    weight, bias = argument(node, "weight"), argument(node, "bias")
    return (
        is_constant(weight)
        and is_constant(bias)
        and analysis.dtype_of(weight) == torch.float32
        and analysis.is_dense(weight)
        and len(shape_of(weight)) > 1
        and (bias is None or shape_of(bias) == shape_of(weight)[:1])
    )


def _constant(module: fx.GraphModule, values: Tensor, before: fx.Node) -> fx.Node:
    path = f"calibrated_{len(module.graph.nodes)}"
    while hasattr(module, path):
        path += "_"
    module.register_buffer(path, values.to(analysis.device_of(before)))
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(path)
    metadata.set_source(node, facts.source[before])
    metadata.set_result(node, values)
    infer_node(node, env_of(module))
    analysis.mark_constant(node)
    return node


def _by_group(layer: fx.Node, vector: Tensor) -> tuple[Any, Tensor]:
    """The weight as [group][out][in][tap], and a vector over the inputs to broadcast against it."""
    weight, groups = argument(layer, "weight"), argument(layer, "groups") or 1
    out, inputs = shape_of(weight)[:2]
    return (groups, out // groups, inputs, -1), vector.view(groups, 1, -1, 1)


def _correct_bias(module: fx.GraphModule, layer: fx.Node, mean: Tensor) -> None:
    weight, bias = argument(layer, "weight"), argument(layer, "bias")
    shape, mean = _by_group(layer, mean)
    means = _constant(module, mean, layer)
    with building(module, before=layer):
        rounded = ops.rounded_weight(weight=weight, format=layer.kwargs["format"])
        lost = ops.reshape(input=ops.sub(input=weight, other=rounded), shape=shape)
        sums = ops.sum(input=ops.mul(input=lost, other=means), dim=(2, 3))
        shift = ops.reshape(input=sums, shape=(-1,))
        layer.update_kwarg("bias", shift if bias is None else ops.add(input=bias, other=shift))


class _Maker(NamedTuple):
    """A node with constants that scale its channels, and where ours start among those."""

    node: fx.Node
    start: int = 0


def _smooth(module: fx.GraphModule, layer: fx.Node, factor: Tensor) -> list[fx.Node]:
    """Divide a layer's input by `factor`, if that is free. Returns the layers that take it so."""
    value, dim = argument(layer, "input"), channel_dim(layer)
    takers = [
        user
        for user in value.users
        if _is_layer(user) and channel_dim(user) == dim and _roles(value, user) == ["input"]
    ]
    others = [user for user in value.users if user not in takers]
    maker = _maker_of(value, dim)
    if maker is None or layer not in takers or (others and not _is_a_stream(value, others)):
        return []
    _divide(module, maker, factor)
    for taker in takers:
        weight, (shape, grouped) = argument(taker, "weight"), _by_group(taker, factor)
        factors = _constant(module, grouped, taker)
        with building(module, before=taker):
            scaled = ops.mul(input=ops.reshape(input=weight, shape=shape), other=factors)
            taker.update_kwarg("weight", ops.reshape(input=scaled, shape=shape_of(weight)))
    for user in others:
        _restore(module, value, factor, user)
    return takers


def _roles(value: fx.Node, user: fx.Node) -> list[str]:
    return [name for name, operand in user.kwargs.items() if operand is value]


def _is_a_stream(value: fx.Node, others: list[fx.Node]) -> bool:
    """Whether a norm's other users only add it to something, and so can multiply as they do."""

    def adds(user: fx.Node) -> bool:
        is_residual = _roles(value, user) == ["residual"] and not argument(user, "activation")
        return is_residual or is_call(user, ops.add)

    return is_call(value, *_NORMS) and all(map(adds, others))


def _restore(module: fx.GraphModule, value: fx.Node, factor: Tensor, user: fx.Node) -> None:
    """A kernel reads its residual from memory, so that addition becomes an op of its own."""
    factors = _constant(module, factor, user)
    with building(module, before=user):
        restored = ops.mul(input=value, other=factors)
    if argument(user, "residual") is not value:
        user.replace_input_with(value, restored)
        return
    user.update_kwarg("residual", None)
    with building(module, before=user.next, like=user):
        added = ops.add(input=user, other=restored)
    metadata.set_described(added, facts.tensor_meta[user])
    user.replace_all_uses_with(added, lambda each: each is not added)


def _maker_of(value: Any, dim: int) -> _Maker | None:
    if not metadata.is_tensor(value) or is_constant(value) or analysis.is_ordered(value):
        return None
    if is_call(value, *_NORMS):
        affine = argument(value, "weight"), argument(value, "bias")
        is_plain = dim == -len(argument(value, "normalized_shape")) == -1
        is_wide = {*map(analysis.dtype_of, affine)} <= {torch.float32, None}
        return _Maker(value) if is_plain and is_wide and all(map(is_constant, affine)) else None
    if _is_layer(value):
        activation = argument(value, "activation")
        commutes = activation is None or getattr(ops, activation[0]) in _COMMUTING
        is_open = commutes and argument(value, "residual") is None
        return _Maker(value) if is_open and channel_dim(value) == dim else None
    if (start := _start_in_a_layer(value, dim)) is not None:
        maker = _maker_of(argument(value, "input"), dim)
        return maker and maker._replace(start=start)
    found = (_maker_of(each, dim) for each in _proportional(value, dim) if len(each.users) == 1)
    return next(filter(None, found), None)


def _proportional(value: fx.Node, dim: int) -> Iterator[fx.Node]:
    """The operands that, with a channel divided, would divide that channel of `value`."""
    if is_call(value, ops.mul):
        operands = [argument(value, "input"), argument(value, "other")]
    elif is_call(value, *_COMMUTING) or (dim == -1 and analysis.is_reshape(value)):
        operands = [argument(value, "input")]
    else:
        return
    for operand in filter(metadata.is_tensor, operands):
        shape = shape_of(operand)
        has_channels = len(shape) >= -dim and sizes.same(shape[dim], shape_of(value)[dim])
        if has_channels and operands.count(operand) == 1:
            yield operand


def _start_in_a_layer(value: fx.Node, dim: int) -> int | None:
    """Of a part of merged layers' result, if nothing else reads that part."""

    def span(part: fx.Node) -> range | None:
        start, stop = argument(part, "start"), argument(part, "stop")
        if not (is_call(part, ops.slice_tensor) and type(start) is type(stop) is int):
            return None
        return range(start, stop) if argument(part, "dim") == dim and 0 <= start < stop else None

    if (own := span(value)) is None or not _is_layer(whole := argument(value, "input")):
        return None
    others = [span(user) for user in whole.users if user is not value]
    is_apart = all(each and (each.stop <= own.start or own.stop <= each.start) for each in others)
    return own.start if is_apart else None


def _divide(module: fx.GraphModule, maker: _Maker, factor: Tensor) -> None:
    node, start = maker
    weight, bias = argument(node, "weight"), argument(node, "bias")
    inverse = factor.new_ones(len(factor) if weight is None else shape_of(weight)[0])
    inverse[start : start + len(factor)] = factor.reciprocal()
    vector = _constant(module, inverse, node)
    with building(module, before=node):
        if weight is not None:
            column = ops.reshape(input=vector, shape=(-1, *[1] * (len(shape_of(weight)) - 1)))
        node.update_kwarg("weight", ops.mul(input=weight, other=column) if weight else vector)
        if bias is not None:
            node.update_kwarg("bias", ops.mul(input=bias, other=vector))
