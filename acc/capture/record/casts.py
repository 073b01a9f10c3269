"""The casts that stand for autocast on one call."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from acc.calls.autocast import settings, switched
from acc.ir import structure
from acc.ir.registry import Op


def is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def explicit_cast(op: Op, kwargs: dict[str, Any]) -> tuple[bool, torch.dtype | None]:
    """(whether casts can stand for autocast on this call, the dtype to cast to if any).

    Which ops are cast differs by device and release, so this tries it rather than look it up.
    """
    expected = structure.tensors_in(op.run(**kwargs))
    for dtype in (None, *{tensor.dtype for tensor in expected if is_eligible(tensor)}):
        cast = _cast(kwargs, dtype) if dtype else kwargs
        with switched(settings(), on=False), contextlib.suppress(RuntimeError):
            if all(map(_identical, structure.tensors_in(op.run(**cast)), expected)):
                return True, dtype
    return False, None


def _cast(operands: Any, dtype: torch.dtype) -> Any:
    return structure.map_leaves(operands, lambda x: x.to(dtype) if is_eligible(x) else x)


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and (a.is_meta or torch.allclose(a, b, 0, 0, equal_nan=True))
