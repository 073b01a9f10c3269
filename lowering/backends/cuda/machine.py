"""Whether this process can run the cuda backend, and on what."""

from __future__ import annotations

import importlib.util
import os

import torch

from acc.errors import BuildError

# Triton decides when it is imported, so this cannot change afterwards either.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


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
