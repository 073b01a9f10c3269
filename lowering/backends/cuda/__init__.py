"""NVIDIA GPUs: generated Triton between torch's library kernels, replayed as one CUDA graph.

    layers        converters that call cuBLAS, cuDNN and flash attention, or masked_attention
    stages        from a schedule to launches, by way of checks, splitting and merging
    kernels       a loop as Triton source; tiled_product puts a linear layer before it
    tuning        choosing among the ways to compute a stage
    program       running the stages in turn
    replay        capturing that
    reporting     telling of a failed check with no wait
    cuda_program  a call, from the runtime's side

It has been interpreted, run against a stand-in for CUDA, and compiled for sm_80 and sm_90.
It has not yet run on a GPU.
"""

from lowering.backends.cuda import layers  # noqa: F401  (it registers converters)
from lowering.backends.cuda.cuda_builder import backend

__all__ = ["backend"]
