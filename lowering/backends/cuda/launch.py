"""Compiling a generated kernel and launching it, and the block sizes that are worth trying."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from lowering.backends.cuda import functions
from lowering.backends.cuda.kernels import KernelSource
from lowering.backends.cuda.machine import IS_INTERPRETED
from lowering.backends.cuda.program import Memory
from lowering.kit.forking import Lock
from lowering.loops.arrays import Buffer

OPTIONS = {"enable_fp_fusion": False}  # arithmetic rounds as eager's does, one op at a time
_TILE = 2048  # elements that one program holds at a time
_INTERPRETED_TILE = 1 << 17  # the interpreter's cost is per program
_triton = Lock()  # it loads a kernel without one, and its interpreter patches its globals


class Blocks(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    depth: int = 1  # of a product's step
    stages: int = 3  # of loads that are under way


# Estimates, and not measured. Few rows need narrow tiles, or there would be too few programs.
_PRODUCTS = (
    Blocks(16, 32, 4, 256, 3),
    Blocks(16, 64, 4, 128, 4),
    Blocks(32, 32, 4, 128, 4),
    Blocks(64, 64, 4, 64, 4),
    Blocks(128, 128, 8, 64, 3),
    Blocks(128, 256, 8, 64, 3),
)


def product_candidates(rows: int, *, interpreted: bool = False) -> tuple[Blocks, ...]:
    most = max(triton.next_power_of_2(rows), 16)
    if interpreted:
        return (Blocks(min(most, 128), 256, depth=128),)
    return tuple(each for each in _PRODUCTS if min(most // 8, 128) <= each.rows <= most)


def candidates(rows: int, columns: int | None, *, interpreted: bool = False) -> tuple[Blocks, ...]:
    """The likeliest first. `rows` and `columns` are typical ones."""
    tile = _INTERPRETED_TILE if interpreted else _TILE
    most_rows = triton.next_power_of_2(max(rows, 1))
    if columns is None:
        found = [Blocks(tile // 2, 1), Blocks(tile // 8, 1), Blocks(tile, 1, 8)]
    else:
        width = min(triton.next_power_of_2(max(columns, 1)), tile)
        # Along rows that lie apart, one each or several; and across rows that lie side by side.
        found = [
            Blocks(tile // width, width),
            Blocks(max(128 // width, 1), width),
            Blocks(32, min(width, 64)),
        ]
    fitted = (blocks._replace(rows=min(blocks.rows, most_rows)) for blocks in found)
    return tuple(dict.fromkeys(fitted))[: 1 if interpreted else None]


@functools.lru_cache(maxsize=1024)
def function_of(text: str, unspecialized: tuple[str, ...] = ()) -> Any:
    """Triton reads a kernel's source with `inspect`, which finds it in `linecache`."""
    name = f"<acc kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, f"{text}\n".splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "fn": functions}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"], do_not_specialize=unspecialized)


def _interpreted_range(*bounds: Any) -> range:
    """Triton 3.6's interpreter takes `int` of a 1-element array, which NumPy 2.4 refuses."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


def launch(
    function: Any, programs: int, arguments: Sequence[Any], warps: int = 4, stages: int = 3
) -> None:
    if not programs:
        return
    quiet: Any = contextlib.nullcontext()
    if IS_INTERPRETED:
        function.fn.__globals__["range"] = _interpreted_range
        quiet = np.errstate(all="ignore")
    with _triton.held(), quiet:
        function[(programs,)](*arguments, num_warps=warps, num_stages=stages, **OPTIONS)


@dataclass(frozen=True)
class Generated:
    source: KernelSource
    blocks: Blocks
    nodes: tuple[str, ...]

    @property
    def name(self) -> str:
        return "triton product" if self.source.is_product else "triton"

    @property
    def buffers(self) -> Sequence[Buffer]:
        return self.source.buffers

    @functools.cached_property
    def _function(self) -> Any:
        return function_of(self.source.text)

    def bound_to(self, memory: Memory) -> Callable[[], None]:
        source, blocks = self.source, self.blocks
        programs = triton.cdiv(memory.size(source.rows), blocks.rows)
        if source.is_product:
            programs *= triton.cdiv(source.columns, blocks.columns)
        tensors: list[Tensor] = list(map(memory.flat, source.buffers))
        numbers = (*map(memory.size, source.sizes), blocks.rows, blocks.columns, blocks.depth)
        arguments = (*tensors, *numbers)
        return lambda: launch(self._function, programs, arguments, blocks.warps, blocks.stages)
