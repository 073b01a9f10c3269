"""Helpers for code that reads or builds acc graphs."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc.errors import UsageError
from acc.ir import facts
from acc.ir.registry import OPS

__all__ = ["build_raw_tensor_meta", "get_tensor_meta", "is_acc_op"]


def build_raw_tensor_meta(
    shape: Any = None,
    dtype: Any = None,
    requires_grad: Any = None,
    stride: Any = None,
    memory_format: Any = None,
    is_quantized: Any = None,
    qparams: Any = None,
) -> TensorMetadata:
    """A partly filled `TensorMetadata`, as quantized ops take for `acc_out_ty`."""
    return TensorMetadata(shape, dtype, requires_grad, stride, memory_format, is_quantized, qparams)


def get_tensor_meta(node: fx.Node) -> Any:
    """The `TensorMetadata` of a node's tensor, or a container of them."""
    if node not in facts.tensor_meta:
        raise UsageError(f"node {node.name} yields no tensor", facts.source.get(node))
    return facts.tensor_meta[node]


def is_acc_op(node_or_target: Any) -> bool:
    """Whether a node calls, or a function is, a registered acc op."""
    target = node_or_target.target if isinstance(node_or_target, fx.Node) else node_or_target
    return target in OPS
