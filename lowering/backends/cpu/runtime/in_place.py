"""Calling a program that has outputs in the memory of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from acc.torch_private.addresses import address_of
from acc.torch_private.raw_tensors import real_empty, real_ops
from lowering.backends.cpu.runtime.executable import Executable, Plan
from lowering.backends.cpu.runtime.native import Key, NativeProgram, Repeats, laid_out
from passes.shapes import sizes


class InPlaceProgram(NativeProgram):
    """It appends to caches in their spare room, and `overwriting` updates inputs where they are."""

    def __init__(
        self,
        executable: Executable,
        weights: Sequence[Tensor],
        rebuild: Callable[[Repeats], Executable],
    ) -> None:
        super().__init__(executable, weights, rebuild)
        growing = {index for each in executable.caches for index in each.inputs}
        self._others = [index for index in range(len(executable.inputs)) if index not in growing]
        self._overwritten = set(executable.homes.values()) - growing
        self._homes = [executable.homes.get(at) for at in range(len(executable.outputs))]
        added = tuple(each.added for each in executable.caches)
        self._added = sizes.evaluator(executable.symbols, added)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self._run_by(self.plan, inputs)

    def overwriting(self, *inputs: Tensor) -> list[Tensor]:
        return self._run_in(self.plan, list(inputs))

    def _run_by(self, plan_for: Callable[[Key], Plan], inputs: Sequence[Tensor]) -> list[Tensor]:
        with real_ops():
            own = [x.clone() if at in self._overwritten else x for at, x in enumerate(inputs)]
        return self._run_in(plan_for, own)

    def _run_in(self, plan_for: Callable[[Key], Plan], tensors: list[Tensor]) -> list[Tensor]:
        key, addresses = self._key(tensors), [0] * len(tensors)
        for caches, added in zip(self.executable.caches, self._added(*key[1:]), strict=True):
            grown = caches.grown(list(map(tensors.__getitem__, caches.inputs)), added)
            key += (grown.capacity,)
            for index, tensor, address in zip(caches.inputs, grown.tensors, grown.addresses):  # noqa: B905
                tensors[index], addresses[index] = tensor, address
        plan = plan_for(key)
        for index in self._others:
            tensors[index] = tensor = laid_out(tensors[index], plan.inputs[index])
            # Asking for a pointer to write through ends any sharing by copy-on-write.
            addresses[index] = (
                tensor.data_ptr() if index in self._overwritten else address_of(tensor)
            )
        outputs = []
        for home, dense in zip(self._homes, plan.outputs):  # noqa: B905
            outputs.append(real_empty(*dense) if home is None else tensors[home])
            addresses.append(address_of(outputs[-1]) if home is None else 0)
        self.run_at(plan, *addresses)
        return outputs
