"""Standard ONNX, built with the `onnx` package and run by onnxruntime."""

from lowering.backends.onnx import (  # noqa: F401  (they register converters)
    indexing,
    layers,
    pointwise,
    pooling,
    quantized,
    reductions,
    views,
)
from lowering.backends.onnx.onnx_builder import backend

__all__ = ["backend"]
