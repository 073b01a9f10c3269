"""Set each kernel's time against its floor, for the workloads of the race.

    python -m tools.floors [--each] [--threads N] WORKLOAD...

A kernel's floor is the larger of its multiply-adds over the processor's peak and its weights over
the bandwidth of main memory. Both limits are measured in the same run. Every time is among the best
of many, since a slow spell of the machine would lower the limits and flatter the kernels.
Winograd's kernel is held to the multiply-adds that it really does.
"""

import argparse
import ctypes
import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from lowering import lower
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.runtime.blocks import allocate
from lowering.debug.text import table
from lowering.kit.weights import Weights
from lowering.loops.schedule import Launch
from lowering.runtime.module import parts_of
from tools.race import WORKLOADS


def limits(threads: int) -> tuple[float, float]:
    """(multiply-adds, bytes) a second."""
    source = Path(__file__).with_name("limits.c").read_text()
    library = toolchain.toolchain().library(source, "")
    floats, products = 2**26, 2**32
    memory = allocate(4 * floats * threads).zero_().view(threads, -1)

    def rate(work: Callable[[int], object], count: int) -> float:
        times = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(50):
                start = time.perf_counter()
                list(pool.map(work, range(threads)))
                times.append(time.perf_counter() - start)
        return threads * count / min(times)

    def read(thread: int) -> None:
        library.add_up(ctypes.c_void_p(memory[thread].data_ptr()), ctypes.c_int64(floats))

    def compute(thread: int) -> None:
        library.multiply_add(ctypes.c_int64(products))

    return rate(compute, products), rate(read, 4 * floats)


def work_of(step: Any) -> tuple[str, int, int]:
    """(a description, multiply-adds, bytes of weights)."""
    if not isinstance(step, Launch):
        return "x".join(str(var.extent) for var in step.variables), 0, 0
    job = step.kernel.fields
    if step.kernel.name == "attention":
        scores = job["batch"] * job["heads"] * job["queries"] * job["keys"]
        return f"{job['queries']}x{job['keys']}", scores * (job["depth"] + job["value_depth"]), 0
    if "x" not in job:
        return "", 0, 0
    cells, places, kernel, stride = (
        [job[axis][field] for axis in "zyx"] for field in ("size", "out_size", "kernel", "stride")
    )
    rows = math.prod(cells if step.kernel.name == "transposed" else places)
    count = job["batch"] * rows * math.prod(kernel)
    if tile := job.get("tile"):
        count = job["batch"] * math.prod(-(-n // tile) for n in places[1:]) * (tile + 2) ** 2
    channels = f"{job['groups'] * job['channels']}>{job['groups'] * job['out_channels']}"
    text = (
        f"{places[1]}x{places[2]} {channels} k{kernel[2]} s{stride[2]} {f'F{tile}' if tile else ''}"
    )
    weights = 4 * step.operands["weights"].buffer.count
    return text, count * job["groups"] * job["channels"] * job["out_channels"], weights


def report(name: str, peak: float, bandwidth: float, each: bool) -> None:
    model, draw = WORKLOADS[name]()
    inputs = draw()
    built = parts_of(lower(model, inputs, backend="cpu", verify=False))[1]
    (builder,) = built.stitched.builders
    program = builder.load(Weights(built.optimized))
    given = [inputs[node.meta["input_index"]] for node in builder.partition.inputs]
    runs, end = [], time.perf_counter() + 1.5
    while time.perf_counter() < end:
        runs.append(program.profile(*given))
    groups = defaultdict(list)
    for step, *samples in zip(builder.steps, *runs, strict=True):
        text, products, weights = work_of(step)
        quick = statistics.quantiles([s.seconds for s in samples], n=20, method="inclusive")[0]
        floor = max(products / peak, weights / bandwidth)
        groups[samples[0].name, text * each].append((quick, floor))
    groups[name, ""] = [pair for pairs in groups.values() for pair in pairs]
    rows = []
    for key, pairs in groups.items():
        seconds, floor = map(sum, zip(*pairs, strict=True))
        rows.append(
            (
                *key,
                len(pairs),
                f"{seconds * 1e3:.3f}",
                f"{floor * 1e3:.3f}",
                f"{floor / seconds:.0%}",
            )
        )
    print(table(("kernel", "", ">count", ">ms", ">floor", ">share"), rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Set each kernel's time against its floor.")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--each", action="store_true", help="a row for each shape of layer")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    peak, bandwidth = limits(options.threads)
    print(f"{2 * peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    for workload in options.workloads:
        report(workload, peak, bandwidth, options.each)
