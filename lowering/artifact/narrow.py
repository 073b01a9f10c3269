"""Saving narrow layers' encodings in place of the weights that they are made from.

`lowering.kit.rounded` says how they are used.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from acc.ir import encodings, metadata
from acc.torch_private.on_demand import real
from lowering.artifact.unfolding import unfoldings
from lowering.artifact.values import Reader, Writer, typed
from lowering.kit.rounded import STEPS, Rounded, Step
from lowering.kit.weights import Weight, Weights
from passes.core import analysis
from passes.optimize.narrowing import formats_of

_FORMATS = ("fp16", "bf16", "int8", "int4")  # the most exact first
_SMALL = 1 / 4  # of a matrix: what else may follow from it, such as a corrected bias, and be saved

_Way = tuple[fx.Node, tuple[Step, ...]]  # a fold, and the steps from it to some rows of a matrix


def write(
    optimized: fx.GraphModule, objects: Mapping[str, Any], kept: Collection[Tensor], writer: Writer
) -> Any:
    """Takes from `writer` the weights that are not needed whole, if there are any."""
    weights = Weights(optimized, objects)
    sources = {node: weights.sources(Weight(node)) for node in _taken(optimized.graph)}
    ways = _dispensable(sources, weights)
    wanted = ways.keys() - set(map(id, kept))
    keys = {id(tensor): key for key, tensor in writer.tensors.items() if id(tensor) in wanted}
    if not keys:
        return None
    fingerprints = {
        node: weights.fingerprint(Weight(node), keys)
        for node, tensors in sources.items()
        if any(id(tensor) in keys for tensor in tensors)
    }
    folds = {name: _fold(node, weights, writer) for node, name in fingerprints.items()}
    rounded = {
        key: {
            "like": writer.plain(metadata.describe(writer.tensors[key])),
            "blocks": [[fingerprints[node], writer.value(steps)] for node, steps in ways[at]],
        }
        for at, key in keys.items()
    }
    for key in rounded:
        del writer.tensors[key]
    return {"folds": folds, "weights": rounded}


def _taken(graph: fx.Graph) -> Iterator[fx.Node]:
    """What calls take of the weights."""
    for node in graph.nodes:
        is_weight = node.op == "get_attr" or analysis.is_constant(node)
        if is_weight and not all(map(analysis.is_constant, node.users)):
            yield node


def _dispensable(sources: Mapping[fx.Node, list[Any]], weights: Weights) -> dict[int, list[_Way]]:
    """By its id, how each matrix that need not be saved can be had again."""
    blocks: dict[tuple[int, int], dict[range, _Way]] = {}
    for format in _FORMATS:
        for node in (node for node in sources if format in formats_of(node)):
            found = unfoldings(node, weights) if analysis.is_constant(node) else ()
            for matrix, rows, steps in (each for each in found if _would_shrink(each[0], format)):
                blocks.setdefault((id(matrix), len(matrix)), {}).setdefault(rows, (node, steps))
    ways = {at: way for (at, count), each in blocks.items() if (way := _cover(each, count))}
    besides: dict[int, float] = dict.fromkeys(ways, 0)
    for node, tensors in sources.items():
        is_known = analysis.is_constant(node) and metadata.is_tensor(node)
        if not (is_known and formats_of(node)):
            count = math.prod(Weight(node).shape) if is_known else math.inf
            for tensor in (each for each in tensors if id(each) in ways):
                besides[id(tensor)] += count / tensor.numel()
    return {at: way for at, way in ways.items() if besides[at] <= _SMALL}


def _cover(blocks: Mapping[range, _Way], count: int) -> list[_Way] | None:
    """Those that make up `count` rows, in order."""
    ways, start = [], 0
    while rows := next((rows for rows in blocks if rows.start == start), None):
        ways.append(blocks[rows])
        start = rows.stop
    return ways if start == count else None


def _would_shrink(matrix: Tensor, format: str) -> bool:
    is_dense = torch.empty_like(_on_meta(metadata.describe(matrix))).stride() == matrix.stride()
    return matrix.is_cpu and is_dense and (format.startswith("int") or matrix.itemsize > 2)


def _fold(node: fx.Node, weights: Weights, writer: Writer) -> Any:
    value = weights[Weight(node)]
    if not (formats := formats_of(node)):
        return {"tensor": writer.tensor(value.clone())}
    parts = {
        format: [writer.tensor(part.contiguous()) for part in encodings.encoded(format, value)]
        for format in _FORMATS
        if format in formats
    }
    like = torch.empty(value.shape, dtype=value.dtype, device="meta")
    return {"like": writer.plain(metadata.describe(like)), "encodings": parts}


def read(saved: Any, reader: Reader) -> None:
    """Gives `reader` the weights that the file lacks."""
    folds = {name: _read_fold(entry, reader) for name, entry in saved["folds"].items()}
    for key, entry in saved["weights"].items():
        like = _on_meta(reader.plain(entry["like"]))
        blocks = [(fold, reader.value(steps)) for fold, steps in entry["blocks"]]
        room = sum(typed(folds[fold], encodings.Decoded).numel() for fold, _ in blocks)
        if like.numel() > room or any(step[0] not in STEPS for _, way in blocks for step in way):
            raise ValueError(f"{key!r:.40} cannot be made from its folds")
        reader.tensors[key] = Rounded(like, key, folds, blocks)


def _read_fold(entry: Any, reader: Reader) -> Tensor:
    if "tensor" in entry:
        return real(reader.tensors[entry["tensor"]])
    like, found = _on_meta(reader.plain(entry["like"])), {}
    for format, keys in entry["encodings"].items():
        encoding = encodings.encoding_of(format, like.dim())
        found[format] = parts = encoding(*(reader.tensors[key] for key in keys))
        if like.numel() > 2 * parts[0].nbytes or _types(parts) != _types_for(encoding, like):
            raise ValueError(f"the {format} parts of a weight do not fit its shape")
    if not found:
        raise ValueError("a fold has no encoding")
    return encodings.Decoded(like, found)


def _types_for(encoding: Any, like: Tensor) -> list[Any]:
    """Native code trusts these. A part has a row for each of the weight's, or is alike for all."""
    rows = torch.ones(2, *like.shape[1:], dtype=torch.float32, device="cpu")
    one, two = _types(encoding.of(rows[:1])), _types(encoding.of(rows))
    return [a if a == b else (a[0], len(like), *a[2:]) for a, b in zip(one, two, strict=True)]


def _types(parts: Any) -> list[Any]:
    return [((part.dtype, part.device, part.is_contiguous()), *part.shape) for part in parts]


def _on_meta(meta: Any) -> Tensor:
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="meta")


def rounded_again(optimized: fx.GraphModule) -> int:
    """How many narrow weights of a loaded model cannot be those that were saved."""
    weights, count = Weights(optimized), 0
    for node in filter(formats_of, _taken(optimized.graph)):
        if any(isinstance(each, Rounded) for each in weights.sources(Weight(node))):
            saved = getattr(weights.saved(Weight(node)), "encodings", {})
            count += not formats_of(node) <= saved.keys()
    return count
