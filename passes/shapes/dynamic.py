"""Reading `dynamic_shapes`, which is spelled as in `torch.export`."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from acc.calls.patterns import ContainerPattern, Pattern, TensorPattern, tensor_patterns
from acc.errors import UsageError
from acc.ir import facts, structure
from acc.ir.source import Source
from acc.traced import TracedModule
from passes.shapes.env import ShapeEnv
from passes.shapes.sizes import Shape, Size

_EXAMPLE = 'for example dynamic_shapes={"x": {0: torch.export.Dim("batch", max=64)}}'
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class FreeSizes:
    """Like True, for these sizes alone. Each is (which of the call's tensors, dim)."""

    dims: frozenset[tuple[int, int]]


@dataclass(frozen=True)
class DynamicSize:
    """Dim `dim` of the call's tensor number `input` is `scale * symbol + offset`.

    A tuple of these is a `dynamic_shapes` too, in plain data.
    """

    input: int
    dim: int
    symbol: str
    min: int
    max: int | None
    scale: int
    offset: int


def _refuse(what: str, hint: str = _EXAMPLE) -> UsageError:
    return UsageError(f"dynamic_shapes {what}", Source.of_caller(), hint)


def input_shapes(traced: TracedModule, spec: Any, env: ShapeEnv) -> list[Shape]:
    """The shape of each input tensor, in the order of the convention, with symbols in `env`."""
    convention = traced.convention
    if isinstance(spec, tuple) and spec and isinstance(spec[0], DynamicSize):
        return _listed_shapes(convention.tensor_patterns(), spec, env)
    if isinstance(spec, tuple | list):
        if len(spec) > len(convention.inputs):
            raise _refuse(f"has {len(spec)} entries for {len(convention.inputs)} arguments")
        spec = dict(zip(convention.inputs, spec, strict=False))
    if not isinstance(spec := spec or {}, Mapping):
        raise _refuse(f"is a {type(spec).__name__}")
    for name in spec.keys() - convention.inputs:
        close = difflib.get_close_matches(str(name), convention.inputs, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the sample has {convention.inputs}"
        raise _refuse(f"names {name!r}, which is not an argument of the sample", hint)

    shapes = [
        shape
        for name, pattern in convention.patterns.items()
        for shape in _shapes(pattern, spec.get(name), (name,), env)
    ]
    carried = [
        p for state in convention.state if state.before for p in tensor_patterns(state.before)
    ]
    return shapes + [pattern.sample_shape for pattern in carried]


def _listed_shapes(
    patterns: list[TensorPattern], listed: tuple[DynamicSize, ...], env: ShapeEnv
) -> list[Shape]:
    shapes = [list(pattern.sample_shape) for pattern in patterns]
    for size in listed:
        sample, rest = divmod(shapes[size.input][size.dim] - size.offset, size.scale)
        if rest or size.scale < 1 or min(size.input, size.dim) < 0:
            raise ValueError(f"{size} does not describe the sample")
        where = f"dim {size.dim} of tensor {size.input}"
        symbol = _symbol(size.symbol, sample, size.min, size.max, where, env)
        shapes[size.input][size.dim] = size.scale * symbol + size.offset
    return list(map(tuple, shapes))


def input_nodes(graph: fx.Graph, shapes: list[Shape]) -> dict[fx.Node, Shape]:
    return {n: shapes[facts.input_index[n]] for n in graph.nodes if n in facts.input_index}


def _shapes(pattern: Pattern, spec: Any, path: structure.Path, env: ShapeEnv) -> list[Shape]:
    name = structure.describe_path(path)
    if isinstance(spec, tuple | list):
        spec = dict(enumerate(spec))
    if not isinstance(spec := spec or {}, Mapping):
        raise _refuse(f"gives {name} a {type(spec).__name__}, not a dict of dims")
    if isinstance(pattern, TensorPattern):
        shape = list(pattern.sample_shape)
        for dim, entry in spec.items():
            if not isinstance(dim, int) or not -pattern.rank <= dim < pattern.rank:
                raise _refuse(f"names dim {dim!r} of {name}, which has rank {pattern.rank}")
            shape[dim] = _size(entry, pattern.sample_shape[dim], f"{name}.shape[{dim}]", env)
        return [tuple(shape)]
    parts = pattern.parts if isinstance(pattern, ContainerPattern) else {}
    for key in spec.keys() - {getattr(key, "name", key) for key in parts}:
        raise _refuse(f"names {key!r} in {name}, which has no such tensor")
    return [
        shape
        for key, part in parts.items()
        for shape in _shapes(part, spec.get(getattr(key, "name", key)), (*path, key), env)
    ]


def _size(dim: Any, sample: int, where: str, env: ShapeEnv) -> Size:
    hint = getattr(getattr(dim, "type", None), "name", None)  # Dim.AUTO, Dim.DYNAMIC, Dim.STATIC
    if dim is None or hint == "STATIC" or (isinstance(dim, int) and dim == sample):
        return sample
    if hasattr(dim, "root"):  # a derived dim, such as 2 * n + 1
        offset, scale = dim.fn(0), dim.fn(1) - dim.fn(0)
        if (sample - offset) % scale:
            raise _refuse(f"says {where} is {dim.__name__}, but the sample's is {sample}")
        return scale * _size(dim.root, (sample - offset) // scale, where, env) + offset
    if hint is None and not hasattr(dim, "min"):
        raise _refuse(f"gives {where} the value {dim!r}, and the sample's is {sample}")

    return _symbol(where if hint else dim.__name__, sample, dim.min, dim.max, where, env)


def _symbol(name: str, sample: int, least: Any, most: Any, where: str, env: ShapeEnv) -> Size:
    low = max(int(least or 0), 1)
    high = math.inf if most is None or most > _NO_LIMIT else int(most)
    if not low <= sample <= high:
        raise _refuse(f"allows {name} from {low} to {high}, but {where} is {sample} in the sample")
    earlier = {symbol.name: value for symbol, value in env.samples.items()}.get(name, sample)
    if earlier != sample:
        raise _refuse(f"uses {name} for two sizes of the sample, {earlier} and {sample} ({where})")
    return env.symbol(name, sample, low, high)
