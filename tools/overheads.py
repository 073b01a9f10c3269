"""Measure what lowering costs: the time to build, the time to call, and memory.

python -m tools.overheads
"""

import multiprocessing
import os
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import torch

from lowering import lower, profile
from lowering.backends.cpu import toolchain
from lowering.kit.weights import Weights
from lowering.loops.schedule import buffers_of
from lowering.runtime.module import parts_of
from tools import race


@torch.no_grad()
def time_to_build(engine: str, workload: str, cache: str) -> float:
    """In a process of its own, and with the first call."""
    os.environ["ACC_CACHE_DIR"] = cache
    warnings.simplefilter("ignore")
    model, draw = race.WORKLOADS[workload]()
    start = time.perf_counter()
    race.ENGINES[engine](model, draw())(*draw())
    return time.perf_counter() - start


def builds() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ACC_CACHE_DIR"] = cache
        start = time.perf_counter()
        toolchain.kernel_objects(toolchain.toolchain(), Path(cache))
        print(f"the kernel library: {time.perf_counter() - start:.1f} s")
        for workload in ("resnet50", "bert-s128"):
            times = []
            for engine in ("acc", "acc", "ort"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    times.append(pool.apply(time_to_build, [engine, workload, cache]))
            print(
                "{}: cold {:.2f} s, warm {:.2f} s, export and onnxruntime {:.2f} s".format(
                    workload, *times
                )
            )
        del os.environ["ACC_CACHE_DIR"]


@torch.no_grad()
def a_call() -> None:
    for features in (8, 256):
        x = torch.randn(1, features)
        fast = lower(torch.nn.Linear(features, features).eval(), x)
        whole = min(timeit.repeat(lambda: fast(x), number=2000, repeat=9)) / 2000  # noqa: B023
        kernel = profile(fast, x, repeat=200).seconds
        print(f"a layer of {features}: {(whole - kernel) * 1e6:.1f} us more than its kernel")


@torch.no_grad()
def memory_and_time(batch: int) -> tuple[int, int, float]:
    """ResNet-50's (bytes of arena, most bytes alive in it at once, seconds)."""
    model, draw = race.vision("torchvision", "resnet50", batch)
    fast, inputs = lower(model, draw(), verify=False), draw()
    built = parts_of(fast)[1]
    (builder,) = built.stitched.builders
    used = [{b for b in buffers_of(step) if b.role == "temporary"} for step in builder.steps]
    alive = (set().union(*used[: at + 1]) & set().union(*used[at:]) for at in range(len(used)))
    peak = max(sum(b.count * b.dtype.itemsize for b in buffers) for buffers in alive)
    arena = builder.load(Weights(built.optimized)).plan((torch.get_num_threads(),)).arena_bytes
    return arena, peak, race.time_calls(fast, inputs, seconds=3)


def scaling() -> None:
    (arena, peak, seconds), (larger, _, longer) = map(memory_and_time, (1, 10))
    print(
        f"resnet50: an arena of {arena / 1e6:.1f} MB, {arena / peak:.2f} times the live activations"
    )
    print(
        f"ten times the batch: {larger / arena:.1f} times the memory, "
        f"{longer / seconds:.1f} times the time"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    builds()
    a_call()
    scaling()
