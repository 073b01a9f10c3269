"""Writing an ONNX model, with its weights beside it if they are too large for one file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import external_data_helper, numpy_helper
from torch import Tensor

MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph
_SMALL_BYTES = 1024  # shape inference must be able to read the small constants


def save(model: onnx.ModelProto, constants: Iterable[tuple[str, Tensor]], path: Path) -> list[Path]:
    """Returns the files written: the external data, if there is any, then the model."""
    arrays = {name: tensor.resolve_neg().contiguous().numpy() for name, tensor in constants}
    external = sum(array.nbytes for array in arrays.values()) > MAX_INLINE_BYTES
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as file:
        for name, array in arrays.items():
            initializer = numpy_helper.from_array(array, name)
            if external and array.nbytes > _SMALL_BYTES:
                file.write(bytes(-file.tell() % 4096))  # so that runtimes can map it
                external_data_helper.set_external_data(
                    initializer, data.name, file.tell(), array.nbytes
                )
                file.write(initializer.raw_data)
                initializer.ClearField("raw_data")
            model.graph.initializer.append(initializer)
    path.write_bytes(model.SerializeToString())
    if not external:
        data.unlink()
    return [data, path] if external else [path]


def write(model: onnx.ModelProto, constants: Iterable[tuple[str, Tensor]], path: Path) -> None:
    """Check the model, and only then put it in place."""
    with tempfile.TemporaryDirectory(prefix=".acc-", dir=path.parent) as folder:
        written = save(model, constants, Path(folder, path.name))
        onnx.checker.check_model(written[-1], full_check=True)
        for file in written:
            os.replace(file, path.with_name(file.name))
