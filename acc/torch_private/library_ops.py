"""What the schemas of the ops under `torch.ops` say."""

from __future__ import annotations

from typing import Any

import torch
from torch._library import utils

from acc.torch_private import OpOverload, OpOverloadPacket


def _only_overload(function: Any) -> Any:
    if isinstance(function, torch.library.CustomOpDef):
        return function._opoverload
    if isinstance(function, OpOverloadPacket) and len(names := function.overloads()) == 1:
        return getattr(function, names[0])
    return function if isinstance(function, OpOverload) else None


def spellings_of(function: Any) -> list[Any]:
    """All that a mode may see where a model calls what `function` does."""
    if (overload := _only_overload(function)) is None:
        is_packet = isinstance(function, OpOverloadPacket)
        return (
            [function, *(getattr(function, n) for n in function.overloads())]
            if is_packet
            else [function]
        )
    packet = overload.overloadpacket
    return [overload, packet] if len(packet.overloads()) == 1 else [overload]


def aten_results(name: str) -> list[str]:
    """The type that each overload returns, such as `Tensor`, `int` or `tuple[Tensor, Tensor]`."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    results = ([str(each.type) for each in schema.returns] for schema in schemas)
    return [each[0] if len(each) == 1 else f"tuple[{', '.join(each)}]" for each in results]


def is_pure(function: Any) -> bool:
    """Whether it is a third party's op whose schema has no effects, and that has a fake kernel."""
    overload = _only_overload(function)
    if overload is None or overload.namespace == "aten":
        return False
    return (
        utils.is_functional_schema(overload._schema)
        and all(str(each.type) in ("Tensor", "List[Tensor]") for each in overload._schema.returns)
        and torch.Tag.nondeterministic_seeded not in overload.tags
        and utils.has_fake_kernel(overload)
    )
