"""Where a lowered module spends its time."""

from __future__ import annotations

import contextlib
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import fx

from acc.calls import autocast
from acc.errors import AccError, UsageError
from acc.ir import facts, metadata
from acc.ir.source import Source
from lowering.artifact import files
from lowering.build.partition import Place
from lowering.build.pipeline import Built
from lowering.debug import candidates, optimized
from lowering.debug.stepper import Stepper
from lowering.debug.text import table
from lowering.debug.timing import now
from lowering.kit.backend import KernelTime, Partition, Program
from lowering.kit.weights import Weight, Weights
from lowering.runtime import verify
from lowering.runtime.given_calls import one_call
from lowering.runtime.module import parts_of
from passes import shape_prop_pass
from passes.core import derived


@dataclass(frozen=True)
class Kernel:
    name: str
    runs_in: str  # the backend's name, or "pytorch"
    nodes: tuple[str, ...]
    layer: str  # the path of the module that its heaviest op came from
    line: str  # and that op's file and line
    seconds: float
    flops: int  # of the ops as written, so a kernel that saves multiplications may pass the peak

    @property
    def gflops(self) -> float:
        """Billions of operations a second."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """The kernels of one call in running order, each with its median time. Print it for a table."""

    kernels: tuple[Kernel, ...]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def table(self, limit: int | None = None) -> str:
        """The slowest kernels first."""
        slowest = sorted(self.kernels, key=lambda kernel: -kernel.seconds)[:limit]
        rows = (
            (
                f"{k.seconds * 1e3:.3f}",
                f"{k.seconds / (self.seconds or 1):.1%}",
                f"{k.gflops:.1f}" if k.flops else "",
                *(k.name, k.runs_in, k.layer, k.line),
            )
            for k in slowest
        )
        header = (">ms", ">share", ">GFLOP/s", "kernel", "runs in", "layer", "line")
        return (
            f"{table(header, rows)}\n{self.seconds * 1e3:.3f} ms in {len(self.kernels)} kernel(s)"
        )

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def write_trace(self, path: files.StrPath) -> None:
        """For chrome://tracing or ui.perfetto.dev. The kernels are laid end to end."""
        events, start = [], 0.0
        for kernel in self.kernels:
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": kernel.seconds * 1e6}
            details = asdict(kernel) | {"GFLOP/s": kernel.gflops}
            events.append({"name": kernel.name, "cat": kernel.runs_in, **span, "args": details})
            start += kernel.seconds * 1e6
        files.write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def profile(
    lowered: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    repeat: int = 10,
) -> Profile:
    """Time each kernel of a call, which is spelled as `lower`'s sample is.

    A partition whose backend cannot time its kernels counts as one. State is left as it is.
    For an optimized model, all that runs outside its variants counts as one.
    """
    if not isinstance(repeat, int) or repeat < 1:
        raise UsageError(f"repeat is {repeat!r}", Source.of_caller(), "pass 1 or more")
    call = one_call(inputs, kwargs)
    if not candidates.is_optimized(lowered):
        return Profile(tuple(_kernels(lowered, call, repeat)))
    native, outside = optimized.native_calls(lowered, call)
    kernels = [
        replace(kernel, layer=".".join(filter(None, (each.path, kernel.layer))))
        for each in native
        for kernel in _kernels(each.lowered, each.call, repeat)
    ]
    return Profile((*kernels, Kernel("outside any variant", "pytorch", (), "", "", outside, 0)))


def _kernels(lowered: Any, call: verify.Call, repeat: int) -> list[Kernel]:
    _, built = parts_of(lowered)
    timer = _Timer(built)
    runs = []
    for _ in range(1 + repeat):  # the first warms up
        with candidates.undone([lowered], call):
            runs.append(timer.run(call))
    with contextlib.suppress(AccError):  # an op may have no meta kernel: then it has no FLOPs
        shape_prop_pass(built.optimized, *call[0], **call[1])

    by_name = {node.name: node for node in built.optimized.graph.nodes}
    medians = [
        statistics.median(time.seconds for _, time in each) for each in zip(*runs[1:], strict=True)
    ]
    timed = list(zip(runs[0], medians, strict=True))
    # An op that takes several kernels counts its operations in the slowest of them.
    owners = {
        name: step for (_, step), _ in sorted(timed, key=lambda t: t[1]) for name in step.nodes
    }
    kernels = []
    for (runs_in, step), seconds in timed:
        nodes = [by_name[name] for name in step.nodes if name in by_name]
        owned = [node for node in nodes if owners[node.name] is step]
        where, flops = _origin(owned or nodes), sum(map(_flops, owned))
        kernels.append(Kernel(step.name, runs_in, step.nodes, *where, seconds, flops))
    return kernels


def _flops(node: fx.Node) -> int:
    return int(derived.info[node].flops) if node in derived.info else 0


def _origin(nodes: Sequence[fx.Node]) -> tuple[str, str]:
    if not nodes:  # a backend's own work, such as a change of layout
        return "", ""
    source = facts.source[max(nodes, key=_flops)]
    return source.module, short_line(source)


def short_line(source: Source) -> str:
    """A saved model may come from a system with either slash."""
    return f"{PureWindowsPath(source.file).name}:{source.line}"


class _Timer:
    def __init__(self, built: Built) -> None:
        self._module, self._stitched = built.optimized, built.stitched
        weights, plan = Weights(built.optimized), built.stitched.plan
        with torch.no_grad():
            self._programs = [builder.load(weights) for builder in built.stitched.builders]
        self._constants = {
            operand: weights[Weight(operand)]
            for node, place in plan.places.items()
            for operand in node.all_input_nodes
            if place in (Place.PYTORCH, Place.RUNTIME) and plan.places[operand] is Place.LOAD
        }

    def run(self, call: verify.Call) -> list[tuple[str, KernelTime]]:
        stepper = Stepper(self._module, call)
        stepper.values |= self._constants
        with autocast.switched(self._module.convention.autocast, on=False):
            return list(self._steps(stepper))

    def _steps(self, stepper: Stepper) -> Iterator[tuple[str, KernelTime]]:
        plan, programs = self._stitched.plan, enumerate(self._programs)
        for step in plan.steps:
            if isinstance(step, Partition):
                for kernel in _run_partition(step, *next(programs), stepper):
                    yield self._stitched.backend.name, kernel
            elif plan.places[step] is Place.PYTORCH:
                start = now()
                stepper.run(step)
                seconds = now() - start
                yield "pytorch", KernelTime(metadata.target_name(step), (step.name,), seconds)
            elif plan.places[step] is Place.RUNTIME:
                stepper.run(step)


def _run_partition(
    partition: Partition, index: int, program: Program, stepper: Stepper
) -> list[KernelTime]:
    inputs = [stepper.values[node] for node in partition.inputs]
    start = now()
    stepper.values |= zip(partition.outputs, program(*inputs), strict=True)
    seconds = now() - start
    if hasattr(program, "profile"):
        return list(program.profile(*inputs))
    return [KernelTime(f"partition {index}", tuple(n.name for n in partition.nodes), seconds)]
