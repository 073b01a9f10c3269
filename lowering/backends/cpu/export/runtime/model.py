"""A model that acc exported. It needs NumPy, and the library and the weights beside this file.

    outputs = Model()(*inputs, **inputs_by_name)  # a dict of arrays

`INPUTS` and `OUTPUTS` describe them. NumPy has no bfloat16, so such a tensor is float32 here.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import os
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

__all__ = ["INPUTS", "OUTPUTS", "Model", "ModelError", "Port"]

_FOLDER = os.path.dirname(os.path.realpath(__file__))
_MAX_RANK = 8
_DTYPES = "- float32 bfloat16 float16 int64 int32 int16 int8 uint8 bool".split()
_STATUSES = "ok bad_argument wrong_processor bad_weights failed_guard fault no_memory".split()
_Shape = ctypes.c_int64 * _MAX_RANK


class ModelError(RuntimeError):
    """`status` names one of those in model.h, as "failed_guard" does."""

    def __init__(self, message: str, status: str = "bad_argument") -> None:
        super().__init__(message)
        self.status = status


class Port(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | None, ...]  # with None for a size that varies
    feeds: str | None  # for an output that is state, the input that it is on the next call


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", _Shape),
    )


class _Port(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", _Shape),
        ("sample", _Shape),
        ("dims", ctypes.c_char_p),
        ("feeds", ctypes.c_int),
    )


_library = ctypes.CDLL(os.path.join(_FOLDER, "libmodel.so"))
_library.model_input.restype = _library.model_output.restype = ctypes.POINTER(_Port)
_library.model_initial_state.restype = ctypes.c_void_p
_library.model_error.restype = ctypes.c_char_p


def _ports(port_at: Any) -> tuple[Port, ...]:
    found = []
    for pointer in itertools.takewhile(bool, map(port_at, itertools.count())):
        port = pointer.contents
        shape = tuple(None if size < 0 else size for size in port.shape[: port.rank])
        feeds = None if port.feeds < 0 else INPUTS[port.feeds].name
        found.append(Port(port.name.decode(), _DTYPES[port.dtype], shape, feeds))
    return tuple(found)


INPUTS: tuple[Port, ...] = _ports(_library.model_input)
OUTPUTS = _ports(_library.model_output)


class Model:
    """It may be called from many threads at once, and in a forked child.

    Args:
        weights: The file, if it is not beside this one.
        threads: For each call. With 0, one for each processor that this process may use.
    """

    def __init__(self, weights: str | os.PathLike[str] | None = None, *, threads: int = 0) -> None:
        self._handle = ctypes.c_void_p()
        path = os.fsencode(os.path.join(_FOLDER, "model.weights") if weights is None else weights)
        if b"\0" in path or not 0 <= operator.index(threads) < 2**31:
            raise ModelError(f"{weights!r} cannot be opened with {threads} threads")
        _check(_library.model_open(path, int(threads), ctypes.byref(self._handle)))
        # Not at exit, when a daemon thread may still be in a call.
        weakref.finalize(self, _library.model_close, self._handle).atexit = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        names = [port.name for port in INPUTS]
        if len(args) > len(names) or sorted(kwargs) != sorted(names[len(args) :]):
            given = f"{len(args)} by position and {sorted(kwargs)} by name"
            raise ModelError(f"the model's inputs are {names}, and it was given {given}")
        values = [*args, *(kwargs[name] for name in names[len(args) :])]
        inputs, outputs = (_Tensor * len(INPUTS))(), (_Tensor * len(OUTPUTS))()
        arrays: dict[tuple[int, str], Any] = {}  # one that is given twice stays one
        for tensor, port, value in zip(inputs, INPUTS, values):  # noqa: B905
            if (key := (id(value), port.dtype)) not in arrays:
                arrays[key] = _stored(value, port)
            array = arrays[key]
            tensor.data, tensor.dtype = array.ctypes.data, _DTYPES.index(port.dtype)
            tensor.rank, tensor.shape = array.ndim, array.shape[:_MAX_RANK]
        _check(_library.model_output_shapes(inputs, outputs))
        results = {}
        for tensor, port in zip(outputs, OUTPUTS):  # noqa: B905
            results[port] = np.empty(tensor.shape[: tensor.rank], _storage(port))
            tensor.data = results[port].ctypes.data
        _check(_library.model_run(self._handle, inputs, outputs))
        return {port.name: _shown(array, port) for port, array in results.items()}

    def initial_state(self) -> dict[str, Any]:
        """The inputs that the model kept for itself, as they were when it was exported."""
        state = {}
        for index, port in enumerate(INPUTS):
            if address := _library.model_initial_state(self._handle, index):
                array = np.empty([size or 0 for size in port.shape], _storage(port))
                ctypes.memmove(array.ctypes.data, address, array.nbytes)
                state[port.name] = _shown(array, port)
        return state

    @staticmethod
    def next_state(outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a call's outputs that the next call takes, by their names as inputs."""
        return {port.feeds: outputs[port.name] for port in OUTPUTS if port.feeds}

    def __reduce__(self) -> Any:
        raise ModelError("a Model cannot be copied or pickled: open one in each process")


def _check(status: int) -> None:
    if status:
        raise ModelError(_library.model_error().decode(errors="replace"), _STATUSES[status])


def _storage(port: Port) -> str:
    return "uint16" if port.dtype == "bfloat16" else port.dtype


def _stored(value: Any, port: Port) -> Any:
    """An array must have the dtype, as a tensor must in PyTorch. Python's numbers are converted."""
    dtype, array = np.dtype(port.dtype.replace("bfloat16", "float32")), np.asarray(value)
    if isinstance(value, (list, tuple, int, float)) and array.dtype.kind in "biuf":
        if dtype.kind == "f" or np.array_equal(array, array.astype(dtype)):
            array = array.astype(dtype)
    if array.dtype != dtype:
        raise ModelError(f"{port.name} has {array.dtype}, and must have {dtype}")
    array = np.require(array, requirements=["C", "A"])
    if port.dtype != "bfloat16":
        return array
    bits = np.where(np.isnan(array), np.uint32(0x7FC00000), array.view("uint32"))
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16", order="C")


def _shown(array: Any, port: Port) -> Any:
    if port.dtype != "bfloat16":
        return array
    return np.asarray(array.astype("uint32") << np.uint32(16)).view("float32")
