"""Where a module keeps what it has, for code that must watch it without running any of it."""

from __future__ import annotations

from typing import Any

from torch import nn

from acc.torch_private import MODULE_TABLES

# Attributes that a call reads, and that say nothing about its result.
BOOKKEEPING = frozenset({"__class__", "__dict__", "_backward_hooks", "_backward_pre_hooks"})
HOOKS = frozenset({"_forward_hooks", "_forward_pre_hooks"})
REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module
GLOBAL_HOOKS = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
)


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Its parameters, buffers and children."""
    attributes = vars(module)
    return [table for name in MODULE_TABLES if isinstance(table := attributes.get(name), dict)]
