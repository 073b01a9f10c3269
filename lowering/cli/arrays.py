"""Files of tensors, as NumPy, torch and safetensors save them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowering.artifact import tensors

# Members by name, or by position. Each is read when it is called, since the model may not want it.
Members = Mapping[str | int, Callable[[], Any]]


def _of_numpy(path: Path) -> Members:
    loaded = np.load(path, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {0: lambda: _tensor(loaded)}
    return {
        int(name[4:]) if name.startswith("arr_") and name[4:].isdecimal() else name: (
            lambda name=name: _tensor(loaded[name])
        )
        for name in loaded
    }


def _tensor(array: np.ndarray[Any, Any]) -> Tensor:
    if array.dtype.kind not in "biufc":
        raise ValueError(f"it holds {array.dtype}, not numbers")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _of_torch(path: Path) -> Members:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors, or torch did not save it") from error
    return held(loaded if isinstance(loaded, Mapping | list | tuple) else [loaded])


def _of_safetensors(path: Path) -> Members:
    with path.open("rb") as stream:
        return held(tensors.read(stream.read, path.stat().st_size, None))


def held(values: Any) -> Members:
    """From a dict or a list."""
    pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
    return {key: lambda value=value: value for key, value in pairs}


READERS: dict[str, Callable[[Path], Members]] = {
    ".npy": _of_numpy,
    ".npz": _of_numpy,
    ".pt": _of_torch,
    ".pth": _of_torch,
    ".safetensors": _of_safetensors,
}
