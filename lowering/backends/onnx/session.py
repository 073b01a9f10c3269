"""Running an ONNX model with onnxruntime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, fx

from acc.errors import BuildError, GuardError
from acc.ir import facts, metadata
from lowering.backends.onnx import files
from lowering.kit.fallback import RejectedError
from passes.core import analysis

CHECK = "Check"  # in the name of each node that is there to fail


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        hint = 'pip install onnxruntime (the "onnx" extra)'
        raise BuildError("the onnx backend needs onnxruntime", hint=hint) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def is_quantized(dtype: Any) -> bool:
    return str(dtype) in ("torch.quint8", "torch.qint8")


class Session:
    def __init__(
        self,
        model: onnx.ModelProto,
        constants: Iterable[tuple[str, Tensor]],
        inputs: dict[str, fx.Node],
        outputs: list[fx.Node],
    ) -> None:
        ort = runtime()
        options = ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch runs next
        # A rounding that a quantize/dequantize pair asks for must happen.
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        self._inputs, self._outputs = inputs, outputs
        with tempfile.TemporaryDirectory() as folder:
            path = files.save(model, constants, Path(folder, "model.onnx"))[-1]
            try:
                self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
            except Exception as error:
                raise RejectedError(f"onnxruntime cannot load it: {error}") from error

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        feeds = {
            name: _fed(x, node)
            for (name, node), x in zip(self._inputs.items(), inputs, strict=True)
        }
        try:
            arrays = self._session.run(None, feeds)
        except Exception as error:
            by_design = f"/{CHECK}_" in str(error)
            raise RejectedError(f"onnxruntime failed: {error}", by_design=by_design) from error
        return list(map(_returned, arrays, self._outputs))


def _fed(tensor: Tensor, node: fx.Node) -> Any:
    if tensor.is_quantized:
        traced = metadata.of_tensor(node).qparams
        if "axis" not in traced and (tensor.q_scale(), tensor.q_zero_point()) != (
            traced["scale"],
            traced["zero_point"],
        ):
            raise GuardError(
                f"{node.name} was traced with the quantization {traced}",
                facts.source[node],
                "quantize it as the sample was",
            )
        tensor = tensor.dequantize()
    return tensor.detach().resolve_neg().contiguous().numpy()


def _returned(array: Any, node: fx.Node) -> Tensor:
    tensor, meta = torch.from_numpy(array), metadata.of_tensor(node)
    order = analysis.memory_order(node)
    if list(order) != sorted(order):  # the caller may rely on eager's layout
        tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
    if not meta.is_quantized:
        return tensor
    scale, zero = meta.qparams["scale"], meta.qparams["zero_point"]
    if "axis" not in meta.qparams:
        return torch.quantize_per_tensor(tensor, scale, zero, meta.dtype)
    scales = torch.tensor(scale, dtype=torch.float64)
    return torch.quantize_per_channel(
        tensor, scales, torch.tensor(zero), meta.qparams["axis"], meta.dtype
    )
