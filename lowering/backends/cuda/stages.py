"""From the steps of a schedule to the stages of a program, each with its ways."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from lowering.backends.cuda import checks, launch, merging
from lowering.backends.cuda.kernels import KernelSource, write_kernel
from lowering.backends.cuda.launch import Generated
from lowering.backends.cuda.machine import IS_INTERPRETED
from lowering.backends.cuda.program import Called, Stage, Way
from lowering.backends.cuda.splitting import split_reductions
from lowering.backends.cuda.tiled_product import can_be_tiled, write_product
from lowering.backends.cuda.tuning import Choice
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.schedule import Launch, Step
from passes.shapes import ShapeEnv


class Stages:
    def __init__(self, steps: Sequence[Step], env: ShapeEnv, typical: Sample) -> None:
        self._env, self._typical = env, typical
        self.generated: list[tuple[KernelSource, tuple[str, ...]]] = []  # each with its nodes
        split: list[Step] = []
        for step in checks.guarded(steps):
            split += split_reductions(step, typical) if isinstance(step, Loop) else [step]
        steps = checks.joined(merging.sums_into_norms(split, typical))
        products = [at for at, step in enumerate(steps) if can_be_tiled(step)]
        epilogues = merging.epilogues(steps, products, typical)
        moved = set(epilogues.values())
        self.stages = [
            self._stage(step, steps[epilogues[at]] if at in epilogues else None)
            for at, step in enumerate(steps)
            if at not in moved
        ]

    def _stage(self, step: Step, product: Step | None) -> Stage:
        if isinstance(step, Launch):
            return self._product(step, None) if can_be_tiled(step) else Called(step)
        if isinstance(product, Launch):
            return self._product(product, step)
        kernels = self._kernels_for(step)[: None if merging.can_repeat(step) else 1]
        source, ways = kernels[0].source, [(kernel,) for kernel in kernels]
        kind = _kind(source), tuple(kernel.blocks for kernel in kernels)
        return Choice(kind, source.rows, lambda _: ways, source.buffers)

    def _kernels_for(self, loop: Loop) -> list[Generated]:
        source = write_kernel(loop, self._env, self._typical)
        self.generated.append((source, loop.nodes))
        columns = None if source.columns is None else self._typical(source.columns)
        found = launch.candidates(self._typical(source.rows), columns, interpreted=IS_INTERPRETED)
        return [Generated(source, blocks, loop.nodes) for blocks in found]

    def _product(self, product: Launch, epilogue: Loop | None) -> Stage:
        library: Way = (Called(product), *(self._kernels_for(epilogue)[:1] if epilogue else ()))
        source = write_product(product, epilogue, self._env, self._typical)
        nodes = tuple(dict.fromkeys(node for kernel in library for node in kernel.nodes))
        self.generated.append((source, nodes))

        def ways(rows: int) -> list[Way]:
            found = launch.product_candidates(rows, interpreted=IS_INTERPRETED)
            return [library, *((Generated(source, blocks, nodes),) for blocks in found)]

        buffers = [buffer for kernel in library for buffer in kernel.buffers]
        return Choice(_kind(source), source.rows, ways, buffers)


def _kind(source: KernelSource) -> Hashable:
    return source.text, *(buffer.dtype for buffer in source.buffers)
