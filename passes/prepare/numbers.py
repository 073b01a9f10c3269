"""Giving a backend, as 0-dim tensors, the Python numbers that are computed on each call.

    x * t.item()  =  x * t.to(the dtype that the product is computed in)

Any other number that is no size is still computed by Python, and the runtime wraps it in a tensor.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx

from acc.ir import facts, metadata
from acc.ir.rounding import HALVES
from passes.core import analysis, derived
from passes.core.analysis import argument, dtype_of, is_call
from passes.core.builder import ops
from passes.core.rewrite import require, require_sizes, rewrite_pass, rule
from passes.shapes.inference import symbolic

_WIDE = (torch.float32, torch.float64, torch.int64)  # in which torch holds a number as a tensor's
_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.div)
_COMPARISONS = (ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge)
_OTHERS = (ops.floor_div, ops.trunc_div, ops.remainder, ops.fmod, ops.pow, ops.clamp, ops.where)


def _is_computed(value: Any) -> bool:
    """Whether an argument is a number that a backend cannot follow as a size, or need not."""
    if not isinstance(value, fx.Node) or not isinstance(facts.value.get(value), int | float):
        return False
    return is_call(value, ops.item) or not isinstance(symbolic(value), sympy.Expr)


def _keeps_its_type(number: Any) -> bool:
    """Unlike `max(n, 0.5)` and `2 ** n`, which are ints on some calls and floats on others."""
    if not isinstance(number, fx.Node) or isinstance(symbolic(number), sympy.Expr):
        return True
    if is_call(number, ops.scalar) and argument(number, "op") in ("add", "sub", "mul", "neg"):
        return all(map(_keeps_its_type, argument(number, "operands")))
    return is_call(number, ops.item) or argument(number, "op") in ("truediv", "float")


def _can_stand_in(source: fx.Node, root: fx.Node) -> bool:
    """For its own `item()`. One of a dtype that few backends have would cost more than it saves."""
    is_usual = dtype_of(source) in (torch.float32, torch.int64, torch.int32, dtype_of(root))
    is_near = analysis.device_of(source) == analysis.device_of(root)
    return is_usual and is_near and analysis.is_dense(source) and source not in derived.in_place


def _as_tensor(number: Any, dtype: torch.dtype, root: fx.Node) -> Any:
    device = analysis.device_of(root)
    if not isinstance(number, fx.Node):
        return ops.tensor(data=number, dtype=dtype, device=device)
    if is_call(number, ops.item) and _can_stand_in(source := argument(number, "input"), root):
        source = ops.reshape(input=source, shape=()) if symbolic(source).rank else source
        return source if dtype_of(source) == dtype else ops.to_dtype(input=source, dtype=dtype)
    wrapped = ops.tensor(data=number, dtype=dtype, device=device)
    analysis.reserve_for_caller(wrapped)
    return wrapped


@rule(*_ARITHMETIC, *_COMPARISONS, *_OTHERS, ops.masked_fill)
def number_operand(root: fx.Node, **arguments: Any) -> Any:
    if not (numbers := [value for value in arguments.values() if _is_computed(value)]):
        return None
    tensors = [x for name, x in arguments.items() if metadata.is_tensor(x) and name != "condition"]
    dtype = dtype_of(root)
    if root.target in _COMPARISONS:
        dtype = torch.result_type(metadata.stand_in(tensors[0]), facts.value[numbers[0]])
    on_floats = any(dtype_of(tensor).is_floating_point for tensor in tensors)
    require(on_floats or all(map(_keeps_its_type, numbers)), "the number's type may change")
    if dtype in HALVES and root.target in _ARITHMETIC:
        dtype = torch.float32  # torch does not round the number first
    require(dtype in _WIDE, "torch does not round the number to that dtype")
    is_power = root.target is ops.pow and not dtype.is_floating_point
    require(not is_power, "torch refuses a negative power of an integer only if it is a number")
    if root.target is ops.masked_fill:  # whose value, if it is a tensor, is read as a number
        value = _as_tensor(arguments["value"], dtype, root)
        return ops.where(condition=arguments["mask"], input=value, other=arguments["input"])
    return analysis.op_of(root)(
        **{
            name: x if x is None or metadata.is_tensor(x) else _as_tensor(x, dtype, root)
            for name, x in arguments.items()
        }
    )


@rule(ops.full, ops.full_like)
def number_to_fill(root: fx.Node, fill_value: Any, **_: Any) -> Any:
    if not _is_computed(fill_value):
        return None
    require(dtype_of(root) in (*_WIDE, *HALVES), "the number may overflow")
    value = _as_tensor(fill_value, dtype_of(root), root)
    return ops.clone(input=ops.expand(input=value, sizes=require_sizes(root)))


@rule(ops.tensor)
def numbers_as_data(root: fx.Node, data: Any, dtype: Any, **_: Any) -> Any:
    numbers = root.all_input_nodes
    if root in derived.for_caller or not any(map(_is_computed, numbers)):
        return None
    require(dtype or all(map(_keeps_its_type, numbers)), "a number's type may change")
    require(dtype_of(root) in (*_WIDE, *HALVES), "a number may overflow")
    entries: list[Any] = []
    fx.node.map_aggregate(data, entries.append)
    require(all(isinstance(facts.value.get(x), int | float) for x in numbers), "it has a list")
    parts = [ops.reshape(input=_as_tensor(x, dtype_of(root), root), shape=(1,)) for x in entries]
    return ops.reshape(input=ops.cat(tensors=parts), shape=require_sizes(root))


numbers_to_tensors = rewrite_pass(
    "numbers_to_tensors", [number_operand, number_to_fill, numbers_as_data]
)
