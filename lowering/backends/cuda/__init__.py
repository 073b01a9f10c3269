"""NVIDIA GPUs: generated Triton between torch's library kernels, replayed as one CUDA graph.

    layers      converters that call cuBLAS, cuDNN and flash attention
    kernels     a loop of the schedule, as Triton source; functions has what that calls
    launch      compiling, tuning and launching it
    program     running the steps in turn
    replay      capturing that; the only part that needs a GPU to run at all

It has been interpreted, and compiled for sm_80 and sm_90. It has not yet run on a GPU.
"""

from lowering.backends.cuda import layers  # noqa: F401  (it registers converters)
from lowering.backends.cuda.cuda_builder import backend

__all__ = ["backend"]
