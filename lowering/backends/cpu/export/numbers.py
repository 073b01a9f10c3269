"""A graph's arithmetic on Python numbers, and its guards, as C."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from acc.errors import UnsupportedOpError
from acc.ir import facts, metadata
from lowering.backends.cpu.codegen import c_syntax
from lowering.backends.cpu.formats import FORMATS
from lowering.export.state import unexportable
from passes.core import analysis, derived
from passes.core.builder import ops
from passes.shapes import sizes
from passes.shapes.env import Condition, ShapeEnv
from passes.shapes.inference import symbolic

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# runtime/numbers.h has the functions. Each sets `*overflow` where Python would raise, or would
# need more than 64 bits.
_ON_INTS = {
    **{op: f"acc_checked_{op}({{}}, {{}}, overflow)" for op in ("add", "sub", "mul", "floordiv")},
    **{op: f"acc_checked_{op}({{}}, {{}}, overflow)" for op in ("mod", "pow", "lshift", "rshift")},
    **dict.fromkeys(("ceil", "floor", "trunc", "round"), "{}"),
    "neg": "acc_checked_sub(0, {}, overflow)",
    "abs": "acc_max({0}, acc_checked_sub(0, {0}, overflow))",
    "and_": "{} & {}",
    "or_": "{} | {}",
    "xor": "{} ^ {}",
    "invert": "~{}",
    "min": "acc_min({}, {})",
    "max": "acc_max({}, {})",
}
_ON_FLOATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "truediv": "acc_true_divide({}, {}, overflow)",
    "floordiv": "acc_floor_divide({}, {}, overflow)",
    "mod": "acc_remainder({}, {}, overflow)",
    "pow": "acc_power({}, {}, overflow)",
    "neg": "-{}",
    "abs": "fabs({})",
    "float": "{}",
    "min": "{1} < {0} ? {1} : {0}",
    "max": "{1} > {0} ? {1} : {0}",
}
_ROUNDINGS = {"ceil": "ceil", "floor": "floor", "trunc": "trunc", "round": "nearbyint"}
_BEYOND = "a number divides by 0, or needs more than 64 bits"


@dataclass(frozen=True)
class Number:
    text: str
    is_float: bool = False


class Function:
    """The body of one that returns null, or the message of the first guard that fails. `probes`
    has the address of each tensor that it may read."""

    def __init__(
        self, env: ShapeEnv, size: c_syntax.Sizes, probes: Mapping[fx.Node, str] | None = None
    ) -> None:
        self._env, self._size, self._probes = env, size, probes or {}
        self._values: dict[fx.Node, Any] = {}
        self._lines: list[str] = []

    @property
    def lines(self) -> list[str]:
        start = ["int failed = 0, *const overflow = &failed;"] if self._lines else []
        return [*start, *self._lines, "return NULL;"]

    def require(self, holds: str, what: str, at: Any) -> None:
        message = c_syntax.string(f"{what}\n  at {at}" if at else what)
        self._lines.append(f"if (!({holds}) || *overflow) return {message};")

    def condition(self, condition: Condition, at: Any) -> None:
        left, right = map(self._size.checked, (condition.left, condition.right))
        holds = f"{left} {_COMPARISONS[condition.op]} {right}"
        self.require(holds, f"the model was exported only for sizes where {condition}", at)

    def guard(self, node: fx.Node) -> None:
        at = facts.source[node]
        if node.op == "call_module":
            check = metadata.fetch_attribute(node.graph.owning_module, node.target)
            value = _truth(self._value(node.args[0], node))
            self.require(f"({value}) != {int(check.when)}", f"a check failed: {check.text}", at)
            return
        what, expected = node.kwargs["what"], node.kwargs["expected"]
        value, wanted = self._value(node.kwargs["value"], node), self._constant(expected, node)
        message = f"the model's Python code depends on {what}, which was {expected!r} when traced"
        self.require(_same(value, wanted, with_nan=True), f"{message} and is not now", at)

    def store(self, node: fx.Node, address: str) -> None:
        """The one element of a tensor that is made of a number."""
        format = FORMATS[analysis.dtype_of(node)]
        value = format.to_store(self._value(node.kwargs["data"]).text)
        self._lines.append(f"*({format.stored} *){address} = {value};")

    def _value(self, node: Any, user: fx.Node | None = None) -> Any:
        """A `Number`, or a tuple or a list of such values."""
        if not isinstance(node, fx.Node):
            return self._constant(node, user)
        if node not in self._values:
            self._values[node] = self._computed(node)
        return self._values[node]

    def _constant(self, value: Any, user: fx.Node | None) -> Any:
        if isinstance(value, tuple | list):
            items = [self._value(item, user) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, float):
            special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
            return Number(f"({special.get(repr(float(value)), repr(float(value)))})", True)
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return Number(f"(int64_t){c_syntax.number(value)}")
        if isinstance(value, sympy.Expr):
            return self._named(self._size.checked(value), False, user)
        raise _beyond_c(f"Python computes with {value!r}", user)

    def _computed(self, node: fx.Node) -> Any:
        known = derived.symbolic.get(node)
        parts = known if isinstance(known, tuple) else (known,)
        is_size = all(isinstance(part, int | sympy.Expr) for part in parts)
        if is_size and not self._env.depends_on_data(*parts):
            return self._constant(known, node)
        given: Any = node.kwargs
        if node.target in (ops.item, ops.truth, ops.tolist):
            return self._read(node, given["input"])
        if node.target is ops.scalar:
            return self._scalar(node, given["op"], self._constant(tuple(given["operands"]), node))
        if analysis.is_element(node) and node.all_input_nodes == [given["input"]]:
            return self._value(given["input"])[given["idx"]]
        raise _beyond_c(f"Python computes with the result of {metadata.target_name(node)}", node)

    def _read(self, node: fx.Node, tensor: fx.Node) -> Any:
        if tensor not in self._probes:
            raise _beyond_c("Python computes a tensor from the values of another", node)
        shape, dtype = symbolic(tensor).shape, analysis.dtype_of(tensor)

        def element(at: int) -> Number:
            text = f"((const {FORMATS[dtype].stored} *){self._probes[tensor]})[{at}]"
            is_truth = node.target is ops.truth or dtype is torch.bool
            is_float = dtype.is_floating_point and not is_truth
            return self._named(f"{text} != 0" if is_truth else text, is_float, node)

        if node.target is not ops.tolist:
            count = self._size.checked(sizes.product(shape))
            what = "a tensor that is read as a number must have one element"
            if count != "1":
                self.require(f"{count} == 1", what, facts.source[node])
            return element(0)
        if not sizes.is_static(*shape):
            raise _beyond_c("Python reads a list whose length varies", node)
        return _nested(element, shape)

    def _scalar(self, node: fx.Node, op: str, operands: Sequence[Any]) -> Number:
        if op in ("min", "max") and len(operands) != 2:
            items: Sequence[Number] = operands[0] if len(operands) == 1 else operands
            return functools.reduce(lambda a, b: self._scalar(node, op, [a, b]), items)
        if op == "len":
            return Number(f"(int64_t){len(operands[0])}")
        if op == "isin":
            options = [_same(operands[0], option) for option in operands[1]]
            return self._named(" || ".join(options) or "0", False, node)
        if op in ("eq", "ne"):
            return self._named(f"{'!' * (op == 'ne')}{_same(*operands)}", False, node)
        if all(isinstance(each, Number) for each in operands):
            if found := _operation(op, operands, isinstance(facts.value.get(node), float)):
                return self._named(*found, node)
        raise _beyond_c(f"Python computes {op} of such values", node)

    def _named(self, text: str, is_float: bool, node: fx.Node | None) -> Number:
        name = f"v{len(self._lines)}"
        self._lines.append(f"const {'double' if is_float else 'int64_t'} {name} = {text};")
        if "overflow" in text:
            self.require("1", _BEYOND, node and facts.source[node])
        return Number(name, is_float)


def _operation(op: str, operands: Sequence[Number], gave_float: bool) -> tuple[str, bool] | None:
    """C for it, and whether that is a double. A power of ints is a float if it was on the sample,
    and else fails where it would be one."""
    texts, has_float = [each.text for each in operands], any(each.is_float for each in operands)
    if op in _COMPARISONS:
        return f" {_COMPARISONS[op]} ".join(texts), False
    if op in _ROUNDINGS and len(operands) > 1:
        return None
    if op in _ROUNDINGS and has_float:
        return f"acc_whole({_ROUNDINGS[op]}({texts[0]}), overflow)", False
    if has_float or op not in _ON_INTS or (op == "pow" and gave_float):
        doubles = [f"(double){text}" for text in texts]
        return (_ON_FLOATS[op].format(*doubles), True) if op in _ON_FLOATS else None
    return _ON_INTS[op].format(*texts), False


def _truth(value: Any) -> str:
    return f"{value.text} != 0" if isinstance(value, Number) else str(int(bool(value)))


def _same(a: Any, b: Any, *, with_nan: bool = False) -> str:
    if isinstance(a, Number) and isinstance(b, Number):
        both_nan = f" || (isnan({a.text}) && isnan({b.text}))"
        return f"({a.text} == {b.text}{both_nan * (with_nan and a.is_float and b.is_float)})"
    if type(a) is not type(b) or len(a) != len(b):
        return "0"
    return f"({' && '.join(map(_same, a, b)) or 1})"


def _nested(element: Callable[[int], Number], shape: Sequence[int], start: int = 0) -> Any:
    if not shape:
        return element(start)
    step = math.prod(shape[1:])
    return [_nested(element, shape[1:], start + at * step) for at in range(shape[0])]


def _beyond_c(what: str, node: fx.Node | None) -> UnsupportedOpError:
    return unexportable(what, node and facts.source[node], "compute it with tensor ops")
