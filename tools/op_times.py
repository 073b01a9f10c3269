"""Time each of PyTorch's OpInfo ops that acc maps, at a realistic size, beside eager.

    python -m tools.op_times [-k NAME,NAME] [--all]

OpInfo's samples have a few dozen elements. One of each op's is grown until it has a million, or
takes eager some milliseconds. Layers have the sizes of real models instead, and constant weights.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, randn
from torch.testing._internal.common_methods_invocations import op_db

from acc.errors import AccError
from acc.ir import metadata, structure
from lowering import lower
from lowering.debug.timing import median_seconds
from tests.support.opinfo import variants

SLOW = 1.5  # times eager's time
ELEMENTS, LONG_SECONDS = 2**20, 0.005  # a call is grown until it reaches either
TRIED_SAMPLES = 60
Program = tuple[Callable[..., Any], list[Tensor]]

_IMAGES = {1: (4, 64, 4096), 2: (4, 64, 56, 56), 3: (1, 32, 16, 40, 40)}
# By the name of each op that takes sizes or weights: its layer, and the shape of the input.
LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "linear": (lambda: nn.Linear(768, 768), (128, 768)),
    "batch_norm": (lambda: nn.BatchNorm2d(64), _IMAGES[2]),
    "group_norm": (lambda: nn.GroupNorm(8, 64), _IMAGES[2]),
    "instance_norm": (lambda: nn.InstanceNorm2d(64), _IMAGES[2]),
    "layer_norm": (lambda: nn.LayerNorm(768), (1024, 768)),
    "rms_norm": (lambda: nn.RMSNorm(768), (1024, 768)),
    "prelu": (lambda: nn.PReLU(64), _IMAGES[2]),
    "unfold": (lambda: nn.Unfold(3), (1, 32, 56, 56)),
    "adaptive_max_pool2d": (lambda: nn.AdaptiveMaxPool2d(7), _IMAGES[2]),
    **{
        f"{name}{axes}d": (functools.partial(getattr(nn, f"{kind}{axes}d"), *arguments), shape)
        for axes, shape in _IMAGES.items()
        for name, kind, arguments in (
            ("conv", "Conv", (shape[1], 32, 3, 2)),
            ("conv_transpose", "ConvTranspose", (shape[1], 8, 2, 2)),
            ("max_pool", "MaxPool", (3, 2, 1)),
            ("avg_pool", "AvgPool", (3, 2, 1)),
            ("adaptive_avg_pool", "AdaptiveAvgPool", (7,)),
        )
    },
}


@dataclass(frozen=True)
class Timing:
    name: str
    shapes: str
    eager: float
    ratio: float

    def __str__(self) -> str:
        return f"| `{self.name}` | {self.shapes} | {self.eager * 1e3:.2f} | {self.ratio:.2f} |"


def _grown(tensor: Tensor, factor: int, dims: int) -> Tensor:
    """Its first `dims` are longer, unless they broadcast, and its values are in the same range."""
    shape = [n * factor if n > 1 and dim < dims else n for dim, n in enumerate(tensor.shape)]
    if tensor.numel() == 1:
        return tensor.detach()
    if tensor.is_floating_point():
        low, high = tensor.detach().nan_to_num(0, 0, 0).aminmax()
        return torch.rand(shape) * (high - low) + low
    return torch.randint(int(tensor.min()), int(tensor.max()) + 1, shape).to(tensor.dtype)


def _program(op: Callable[..., Any], sample: Any) -> Program:
    """A view costs eager nothing, so it is copied."""
    arguments = (sample.input, sample.args, sample.kwargs)

    def call(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        first, args, kwargs = structure.map_leaves(
            arguments, lambda x: next(supply) if isinstance(x, Tensor) else x
        )
        return op(first, *args, **kwargs)

    def copied(*tensors: Tensor) -> Any:
        parts = structure.tensors_in(call(*tensors))
        return [part.clone(memory_format=torch.contiguous_format) for part in parts]

    tensors = structure.tensors_in(arguments)
    return copied if metadata.shares_memory(call(*tensors), tensors) else call, tensors


def _at_size(function: Callable[..., Any], small: list[Tensor], dims: int) -> list[Tensor] | None:
    """The grown inputs, or None if eager does not take them, or they do not grow."""
    factor = 2
    while factor <= ELEMENTS:
        tensors, start = [_grown(x, factor, dims) for x in small], time.process_time()
        results = structure.tensors_in(function(*tensors))
        is_long = time.process_time() - start > LONG_SECONDS * torch.get_num_threads()
        elements = max(x.numel() for x in (*tensors, *results))
        if not results or (is_long and elements > ELEMENTS / 64) or elements > ELEMENTS * 0.7:
            return tensors if results else None
        factor += (factor + 2) // 3
    return None


def _candidates(info: Any) -> Iterator[Program]:
    """Those with most dims, up to four, come first."""
    if (layer := LAYERS.get(info.name.removeprefix("nn.functional."))) and "." in info.name:
        yield layer[0]().eval(), [randn(layer[1])]
        return
    dtypes = [d for d in (torch.float32, torch.int32) if info.supports_dtype(d, "cpu")]
    samples = itertools.islice(
        info.sample_inputs("cpu", dtypes[0]) if dtypes else (), TRIED_SAMPLES
    )

    def spread(sample: Any) -> tuple[int, int]:
        tensors = structure.tensors_in((sample.input, sample.args, sample.kwargs))
        if not tensors or not all(x.numel() and not x.is_complex() for x in tensors):
            return 0, 0
        dims = [sum(size > 1 for size in x.shape) for x in tensors]
        return dims[0] * (dims[0] <= 4), sum(dims)

    usable = sorted((s for s in samples if spread(s)[0]), key=spread, reverse=True)
    for dims, sample in itertools.product((5, 1), usable):
        try:
            function, small = _program(info.op, sample)
            tensors = _at_size(function, small, dims)
        except (RuntimeError, IndexError, ValueError, AssertionError):  # an argument held a size
            continue
        if tensors:
            yield function, tensors


def timed(name: str, function: Callable[..., Any], inputs: list[Tensor]) -> Timing | None:
    """None if it is all left to PyTorch."""
    fast = lower(function, inputs, backend="cpu")
    if not fast.report.partitions:
        return None
    eager, ours = median_seconds([function, fast], (inputs, {}), 0.1)
    shapes = ", ".join("x".join(map(str, x.shape)) for x in inputs if x.dim())
    return Timing(name, shapes, eager, ours / eager)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", help="only the ops of these names")
    parser.add_argument("--all", action="store_true", help=f"also print those under {SLOW}x")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    timings: list[Timing] = []
    untimed: dict[str, list[str]] = {"left to PyTorch": [], "with no sample that grows": []}
    print("| Op | Inputs | Eager, ms | acc over eager |\n|---|---|--:|--:|")
    for info in filter(variants, op_db):
        name = info.full_name.removeprefix("nn.functional.")
        if options.k and name not in options.k.split(","):
            continue
        torch.manual_seed(0)
        program = next(_candidates(info), None)
        try:
            timing = program and timed(name, *program)
        except AccError as error:
            untimed.setdefault("refused", []).append(f"{name} ({error.what})")
            continue
        if not timing:
            untimed["left to PyTorch" if program else "with no sample that grows"].append(name)
            continue
        timings.append(timing)
        if options.all or timing.ratio > SLOW:
            print(timing, flush=True)
    for why, names in untimed.items():
        if names:
            print(f"\n{len(names)} {why}: {', '.join(names)}")
    ratios = [timing.ratio for timing in timings]
    slow, mean = sum(ratio > SLOW for ratio in ratios), statistics.geometric_mean(ratios or [1])
    print(f"\n{slow} of {len(ratios)} take over {SLOW}x eager's time (geometric mean {mean:.2f}x)")
    return int("refused" in untimed)


if __name__ == "__main__":
    sys.exit(main())
