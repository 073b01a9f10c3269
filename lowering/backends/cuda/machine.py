"""Whether this process can run the cuda backend, and on what."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import threading
from typing import Any

import torch

from acc.errors import BuildError

# Triton decides when it is imported, so this cannot change afterwards either.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
IS_BLOCKING = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
gpu: Any = None if IS_INTERPRETED else torch.cuda  # all streams, events and graphs come from here
# Held by whatever captures, and by whatever may wait for the whole device, which breaks a capture.
exclusive = threading.RLock()
ALIGNMENT = 16  # bytes, of all memory that a step is given
_NON_BLOCKING = 1  # a stream that does not wait for the default one, as torch's do not


def private_stream() -> Any:
    """`torch.cuda.Stream()` lends one of 32, so others' work would land in a capture on it."""
    handle = ctypes.c_void_p()
    if code := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {code}")
    return gpu.ExternalStream(handle.value)


def shared_with_host(count: int) -> torch.Tensor:
    """Zeros that a kernel can write, and that the host can read without waiting."""
    return torch.zeros(count, dtype=torch.int32, device="cpu", pin_memory=not IS_INTERPRETED)


def check_available() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BuildError(
            "the cuda backend needs Triton, which is not installed",
            hint="install a CUDA build of torch, which includes it, or `pip install triton`",
        )
    if not IS_INTERPRETED and not torch.cuda.is_available():
        why = "torch sees none" if torch.version.cuda else "this build of torch has no CUDA"
        raise BuildError(
            f"the cuda backend needs an NVIDIA GPU, and {why}",
            hint='use backend="cpu", or start Python with TRITON_INTERPRET=1 to run the '
            "generated kernels slowly on CPU tensors",
        )
