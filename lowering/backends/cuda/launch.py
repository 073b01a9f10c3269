"""Compiling a generated kernel, choosing its block sizes, and launching it."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
import triton.testing
from torch import Tensor

from lowering.backends.cuda import functions
from lowering.backends.cuda.kernels import KernelSource
from lowering.backends.cuda.machine import IS_INTERPRETED

OPTIONS = {"enable_fp_fusion": False}  # arithmetic rounds as eager's does, one op at a time
_TILE = 2048  # elements that one program holds at a time
_INTERPRETED_TILE = 1 << 17  # the interpreter's cost is per program


class Blocks(NamedTuple):
    rows: int
    columns: int
    warps: int = 4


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


def function_of(text: str) -> Any:
    """Triton reads a kernel's source with `inspect`, which finds it in `linecache`."""
    name = f"<acc kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, f"{text}\n".splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "fn": functions}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"], do_not_specialize=["magnitude"])


@functools.lru_cache(maxsize=1024)
def _tuned(text: str, choices: tuple[Blocks, ...]) -> Any:
    """Triton times the choices on the first launch at each magnitude, and caches the best."""
    configs = [
        triton.Config({"XBLOCK": blocks.rows, "RBLOCK": blocks.columns}, num_warps=blocks.warps)
        for blocks in choices
    ]
    briefly = functools.partial(triton.testing.do_bench, warmup=1, rep=5)
    tune = triton.autotune(configs, key=["magnitude"], do_bench=briefly, cache_results=True)
    return tune(function_of(text))


class Launcher:
    def __init__(self, source: KernelSource, typical: Callable[[Any], int]) -> None:
        columns = None if source.columns is None else typical(source.columns)
        choices = candidates(typical(source.rows), columns, interpreted=IS_INTERPRETED)
        self._kernel = _tuned(source.text, choices[:1] if source.accumulates else choices)

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int) -> None:
        def grid(blocks: dict[str, int]) -> tuple[int]:
            return (-(-rows // blocks["XBLOCK"]),)

        if rows:
            self._kernel[grid](*tensors, *sizes, rows.bit_length() // 2, **OPTIONS)
