"""A program with its weights, as the runtime calls it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils import dlpack

from acc.torch_private import tf32_settings
from acc.torch_private.addresses import address_of
from lowering import KernelTime, Weights
from lowering.backends.cuda import machine, reporting
from lowering.backends.cuda.replay import Replays
from lowering.kit.late_errors import must_wait
from lowering.loops.arrays import Given

if TYPE_CHECKING:
    from lowering.backends.cuda.cuda_builder import CudaBuilder

_FEW = 2  # launches, which cost no more than a replay with its copies


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if address_of(tensor) % machine.ALIGNMENT else tensor


def _stored(array: Given, weights: Weights) -> Tensor:
    if (tensor := weights.find(array.source.recipe)) is None:
        weights.keep(array.source.recipe, tensor := _dense(array.source(weights)))
    return tensor


def _unwatched(tensor: Tensor) -> Tensor:
    """The same memory as another storage. Triton asks for a pointer to write through on each
    launch, and on the model's own storage that would count as a change of the weight."""
    return dlpack.from_dlpack(dlpack.to_dlpack(tensor.view(-1)))


class CudaProgram:
    def __init__(self, builder: CudaBuilder, weights: Weights) -> None:
        self._builder, self._device = builder, builder.device
        self._stored = [_stored(array, weights) for array in builder.weights]
        self._weights = list(map(_unwatched, self._stored))
        self._written = sorted(builder.homes.values())
        is_long = len(builder.steps.stages) > _FEW
        self._replays = Replays(self._device, self._written) if is_long else None
        self._streams: set[Any] = set()
        if gpu := machine.gpu:
            with gpu.device(self._device):
                if builder.reporter:
                    builder.reporter.prepare(self._device)
                gpu.current_stream().synchronize()  # any stream may read the weights from now on

    def __call__(self, *inputs: Tensor, times: list[KernelTime] | None = None) -> list[Tensor]:
        own = (x.clone() if at in self._written else x for at, x in enumerate(inputs))
        return self.overwriting(*own, times=times)

    def overwriting(self, *inputs: Tensor, times: list[KernelTime] | None = None) -> list[Tensor]:
        reporting.raise_for_earlier_calls()
        builder = self._builder
        known = {symbol: at.read(inputs) for symbol, at in builder.partition.symbols.items()}
        for at in self._written:
            inputs[at].data_ptr()  # ends any sharing by copy-on-write, which a replay would not
        dense = [
            _dense(tensor.detach().permute(port.order))
            for tensor, port in zip(inputs, builder.inputs, strict=True)
        ]
        outputs = self._run(dense, known, times)
        for at, home in sorted(builder.homes.items()):
            order = builder.inputs[home].order
            outputs.insert(at, dense[home].movedim(tuple(range(len(order))), order))
        return outputs

    def _run(
        self, dense: list[Tensor], known: Mapping[Any, int], times: list[KernelTime] | None
    ) -> list[Tensor]:
        builder = self._builder
        run = functools.partial(builder.steps, weights=self._weights, known=known, times=times)
        if not (gpu := machine.gpu):
            return self._checked(run(dense), waits=True)
        with gpu.device(self._device):
            is_capturing = gpu.is_current_stream_capturing()
            if not is_capturing:
                self._keep_weights_for(gpu.current_stream())
            if self._replays and times is None and not is_capturing:
                results = self._replays((*known.values(), *tf32_settings()), run, dense)
            else:
                with machine.exclusive:
                    results = run(dense)
            waits = machine.IS_BLOCKING or must_wait.get() or builder.why_it_waits is not None
            return self._checked(results, waits=waits and not is_capturing)

    def _keep_weights_for(self, stream: Any) -> None:
        """torch reuses freed memory at once, unless it is told of other streams that read it."""
        if stream not in self._streams:
            for tensor in self._stored:
                tensor.record_stream(stream)
            self._streams.add(stream)

    def _checked(self, results: Sequence[Tensor], *, waits: bool) -> list[Tensor]:
        *outputs, status = results
        if (reporter := self._builder.reporter) and waits:
            reporter.wait_for(status)
        elif reporter:
            reporter.post(status, outputs)
        return outputs

    def profile(self, *inputs: Tensor) -> list[KernelTime]:
        """Each kernel is launched and waited for by itself, which a replay does not do."""
        times: list[KernelTime] = []
        self(*inputs, times=times)
        return times
