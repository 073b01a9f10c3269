"""A drawn program: its source, its `dynamic_shapes` and the arguments of its calls."""

import inspect
import linecache
import math
import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision  # noqa: F401  (it registers nms)
from torch.export import Dim

from acc import acc_ops, acc_utils

CALLS = 9  # the first is the sample


@dataclass
class Box:
    value: torch.Tensor


def _quantized_as(dtype, scale, zero_point, **qparams):
    qparams |= {"scale": scale, "zero_point": zero_point}
    return acc_utils.build_raw_tensor_meta(dtype=dtype, qparams=qparams)


GLOBALS = {
    "math": math,
    "torch": torch,
    "F": F,
    "ops": acc_ops,
    "inf": math.inf,
    "quantized_as": _quantized_as,
}


@dataclass(frozen=True)
class Input:
    tensors: list  # for each call
    dims: dict  # the name of each dynamic one
    is_boxed: bool

    def argument(self, call):
        tensor = self.tensors[call].clone()
        return Box(tensor) if self.is_boxed else tensor


@dataclass(frozen=True)
class Program:
    source: str
    inputs: list
    weights: dict
    ranges: dict  # of each dynamic dim
    slack: float  # the step of its quantized results
    calls = range(1, CALLS)

    def function(self):
        name = f"<program {zlib.crc32(self.source.encode())}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        inspect.modulesbyfile[name] = __name__  # or reading the source looks at every module
        scope = {"__name__": "program", **GLOBALS, **self.weights}
        exec(compile(self.source, name, "exec"), scope)
        return scope["run"]

    def arguments(self, call):
        return [each.argument(call) for each in self.inputs]

    def dynamic_shapes(self):
        dims = {
            name: Dim(name, min=low, max=None if math.isinf(high) else high)
            for name, (low, high) in self.ranges.items()
        }
        specs = [{at: dims[name] for at, name in each.dims.items()} for each in self.inputs]
        return [{"value": s} if x.is_boxed else s for x, s in zip(self.inputs, specs, strict=True)]

    def is_in_range(self, call):
        return all(
            self.ranges[name][0] <= each.tensors[call].shape[at] <= self.ranges[name][1]
            for each in self.inputs
            for at, name in each.dims.items()
        )

    def sample_sizes(self):
        return {name: x.tensors[0].shape[at] for x in self.inputs for at, name in x.dims.items()}

    def describe(self, call):
        def line(name, tensor, dims):
            shape = [f"{dims[at]}={n}" if at in dims else n for at, n in enumerate(tensor.shape)]
            return f"  {name}: {tensor.dtype} [{', '.join(map(str, shape))}]"

        inputs = (line(f"a{at}", x.tensors[call], x.dims) for at, x in enumerate(self.inputs))
        return "\n".join([*inputs, *(line(name, w, {}) for name, w in self.weights.items())])
