"""Running a function on tensors that have no memory, and whose sizes may be torch's symbols."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class FakeRun:
    def __init__(self, device: str) -> None:
        from torch._functorch import config
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._device, self._env = device, ShapeEnv(duck_shape=False)
        # Or a kernel that is called through ctypes would be handed a null pointer.
        with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._mode = FakeTensorMode(
                shape_env=self._env, allow_fallback_kernels=False, allow_non_fake_inputs=True
            )

    def size(self, hint: int) -> tuple[Any, int | torch.SymInt]:
        """A new symbol, and the size that it is. torch takes it to be 2 or more."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size{len(self._env.var_to_range)}")
        symbol = self._env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return symbol, self._env.create_symintnode(symbol, hint=hint, source=source)

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype | None) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Quietly, since a failure is an answer."""
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with self._mode, torch.device(self._device), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            logger.disabled = was_disabled

    @property
    def guards(self) -> list[Any]:
        """All that the run took for granted about its symbols, in sympy."""
        checks = (
            check.expr for each in self._env.deferred_runtime_asserts.values() for check in each
        )
        return [*(guard.expr for guard in self._env.guards), *checks]


def expression_of(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size
