"""The shape rule of a third party's pure op: what it gives on fake tensors.

Each dynamic size of a call becomes one of torch's symbols, and what torch assumed of them becomes
our conditions. torch takes a symbol to be 2 or more, so the op is also run where sizes are 1.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor

from acc.ir.registry import OPS, Op, activated
from acc.shape_impls import shape_impl
from acc.torch_private.fake_runs import FakeRun, expression_of
from passes.shapes import sizes
from passes.shapes.env import Condition, Shaped, ShapeEnv, UnknownError
from passes.shapes.sizes import Size

_ROOMY = 8  # a size that is seldom 1 once the op has halved it
_REACH = 64  # how large a size is tried for one that follows from it to be 1
_EVERY_CORNER = 4  # with more sizes than this, they are 1 singly and all together
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": sizes.Max,
    "Min": sizes.Min,
    "CeilDiv": lambda a, b: sizes.floor_div(a + b - 1, b),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), sizes.floor_div),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - b * sizes.floor_div(a, b)),
}


@dataclass(frozen=True)
class _Outcome:
    """In torch's symbols, of which there is one for each dynamic size."""

    symbols: tuple[Any, ...]
    result: Any  # a `Shaped`, or a tuple of them
    guards: tuple[Any, ...]


def result_of(env: ShapeEnv, op: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """Raises `UnknownError` if the op does not run without values."""
    found: dict[Size, None] = {}
    _with_sizes(kwargs, lambda size: found.setdefault(size), Shaped)
    if env.depends_on_data(*found):
        raise UnknownError
    run = functools.partial(_run, OPS[op], kwargs)
    # A sample of batch 1 stands for other batches too, if the op treats them alike.
    tried = ({s: max(value, least) for s, value in env.samples.items()} for least in (_ROOMY, 2, 0))
    for samples in tried:
        trial = env.scratch()
        try:
            result = _general(trial, run, {size: sizes.evaluate(size, samples) for size in found})
        except UnknownError:
            continue
        env.restore(trial)
        return result
    raise UnknownError


def _general(env: ShapeEnv, run: Callable[..., _Outcome | None], hints: dict[Size, int]) -> Any:
    free = [size for size, hint in hints.items() if hint > 1]
    if (outcome := run(hints, free)) is None:
        raise UnknownError
    ours = dict(zip(outcome.symbols, free, strict=True))
    at_hints = {symbol: hints[size] for symbol, size in ours.items()}
    guards = {guard: _conditions(guard, ours, at_hints) for guard in outcome.guards}
    # torch asks whether a size is 1 wherever it works out strides, which seldom bears on shapes.
    doubtful = [guard for guard in guards if isinstance(guard, sympy.Ne) and guard.rhs == 1]
    firm = [guard for guard in guards if guard not in doubtful]
    needed = [condition for guard in firm for condition in guards[guard]]
    needed += [Condition("gt", size, 0) for size in free]
    needed += [Condition("eq", size, hint) for size, hint in hints.items() if size not in free]

    small = [symbol for symbol, size in ours.items() if not env.decide("gt", size, 1)]
    for changes in _corners(small, doubtful, at_hints):
        at = at_hints | changes
        if all(guard.subs(at) for guard in firm):
            there = run(hints | {size: at[symbol] for symbol, size in ours.items()}, [])
            if there is None or there.result != _translated(outcome.result, at):
                broken = [c for guard in doubtful if not guard.subs(at) for c in guards[guard]]
                needed += broken or [Condition("gt", sizes.product(map(ours.get, changes)), 1)]
    if not all(env.assume(each.op, each.left, each.right) for each in needed):
        raise UnknownError
    return _translated(outcome.result, ours)


def _corners(
    small: Sequence[Any], doubtful: Sequence[Any], hints: dict[Any, int]
) -> Iterator[dict[Any, int]]:
    """Values for some of torch's symbols: 1, or such that a size which follows from one is 1."""
    counts = range(1, len(small) + 1) if len(small) <= _EVERY_CORNER else (1, len(small))
    for count in counts:
        yield from (dict.fromkeys(ones, 1) for ones in itertools.combinations(small, count))
    for guard in doubtful:
        for symbol in guard.free_symbols:
            lower = ({symbol: value} for value in range(2, min(hints[symbol], _REACH)))
            yield from itertools.islice((at for at in lower if not guard.subs(hints | at)), 1)


def _with_sizes(value: Any, size: Callable[[Size], Any], tensor: Callable[..., Any]) -> Any:
    """Symbolic arguments, with `size` applied to each dynamic size and `tensor` to each tensor."""
    if isinstance(value, Shaped):
        return tensor(_with_sizes(tuple(value.shape), size, tensor), value.dtype)
    if isinstance(value, Mapping):
        return {key: _with_sizes(part, size, tensor) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [_with_sizes(part, size, tensor) for part in value]
        if hasattr(value, "_fields"):
            return type(value)(*parts)
        return parts if isinstance(value, list) else tuple(parts)
    return size(value) if isinstance(value, sympy.Expr) else value


_OUTCOMES: dict[tuple[Any, ...], _Outcome | None] = {}  # layers repeat, and each pass is verified
_REMEMBERED = 4096


def _run(
    op: Op, kwargs: Mapping[str, Any], values: Mapping[Size, int], free: Sequence[Size]
) -> _Outcome | None:
    """With `values` for the sizes. Those in `free` are symbols, and their values only hints."""
    function = shape_impl(op.function)
    key = function, repr((kwargs, values, free))
    if key not in _OUTCOMES:
        if len(_OUTCOMES) >= _REMEMBERED:
            _OUTCOMES.clear()
        # On the cpu, torch's choice of a convolution kernel would put conditions on the sizes.
        tried = (_run_on(device, function, kwargs, values, free) for device in ("meta", "cpu"))
        _OUTCOMES[key] = next(filter(None, tried), None)
    return _OUTCOMES[key]


def _run_on(
    device: str,
    function: Callable[..., Any],
    kwargs: Mapping[str, Any],
    values: Mapping[Size, int],
    free: Sequence[Size],
) -> _Outcome | None:
    def shaped(tensor: Tensor) -> Shaped:
        return Shaped(tuple(sizes.simplest(expression_of(n)) for n in tensor.shape), tensor.dtype)

    fake = FakeRun(device)
    made = {size: fake.size(values[size]) for size in free}
    given = {**values, **{size: number for size, (_, number) in made.items()}}
    try:
        with activated(None), fake.running():
            result = function(**_with_sizes(kwargs, given.__getitem__, fake.tensor))
        result = shaped(result) if isinstance(result, Tensor) else tuple(map(shaped, result))
    except Exception:  # it reads values, or does not take these sizes
        return None
    return _Outcome(tuple(symbol for symbol, _ in made.values()), result, tuple(fake.guards))


def _translated(value: Any, symbols: Mapping[Any, Size]) -> Any:
    """From torch's expressions to ours. A symbol that torch added depends on data."""
    if isinstance(value, Shaped):
        return Shaped(_translated(value.shape, symbols), value.dtype)
    if isinstance(value, tuple):
        return tuple(_translated(part, symbols) for part in value)
    if isinstance(value, int | sympy.Integer):
        return int(value)
    if value in symbols:
        return symbols[value]
    if value.is_Pow and value.exp.is_Integer and value.exp > 0:
        return _translated(value.base, symbols) ** int(value.exp)
    if (apply := _ARITHMETIC.get(type(value).__name__)) is None:
        raise UnknownError
    return sizes.simplest(functools.reduce(apply, _translated(value.args, symbols)))


def _conditions(guard: Any, ours: Mapping[Any, Size], hints: Mapping[Any, int]) -> list[Condition]:
    """Enough to make a guard hold. Of alternatives, they are one that holds at the hints."""
    if not guard.free_symbols <= ours.keys():
        raise UnknownError
    if isinstance(guard, sympy.And | sympy.Or):
        holding = [part for part in guard.args if part.subs(hints)]
        parts = holding[:1] if isinstance(guard, sympy.Or) else guard.args
        return [condition for part in parts for condition in _conditions(part, ours, hints)]
    if not isinstance(guard, sympy.Rel):
        raise UnknownError
    return [Condition(_RELATIONS[guard.rel_op], *_translated(guard.args, ours))]
