"""What the debugging tools are given: a model, as it is or traced, lowered or optimized."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from acc import agreement
from acc.capture import session
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.torch_private.on_demand import OnDemand
from acc.traced import TracedModule
from lowering.runtime import verify
from lowering.runtime.adaptive import stand_in
from lowering.runtime.module import LoweredModule, parts_of
from lowering.runtime.verify import Call


def is_optimized(candidate: Any) -> bool:
    return bool(stand_in.stand_ins_of(candidate))


def graph_of(candidate: Any) -> TracedModule | None:
    if isinstance(candidate, LoweredModule):
        return parts_of(candidate)[1].optimized
    return candidate if isinstance(candidate, TracedModule) else None


def lowered_precision(candidate: Any) -> str | None:
    is_lowered = isinstance(candidate, LoweredModule)
    return parts_of(candidate)[0].settings.precision if is_lowered else None


def usual_tolerances(candidate: Any) -> dict[torch.dtype, float]:
    if isinstance(candidate, LoweredModule):
        recipe, built = parts_of(candidate)
        return verify.tolerances_of(built.optimized, recipe.settings.precision)
    if is_optimized(candidate):
        site, *_ = stand_in.sites_of(candidate).values()
        return verify.tolerances_at(site.optimization.settings.precision)
    return dict(agreement.TOLERANCES)


def undone(models: Iterable[Any], call: Call) -> AbstractContextManager[None]:
    """Put back whatever a call of any of these changes: arguments, state and generators."""
    reachable, written = [], structure.tensors_in(call)
    for model in models:
        if (graph := graph_of(model)) is None:
            reachable.append(model)
            written += model.buffers() if isinstance(model, nn.Module) else ()
            continue
        objects = graph.objects().values()
        reachable += [state.slot.holder for state in graph.convention.state]
        reachable += [value for value in objects if isinstance(value, nn.Module)]
        if any(metadata.traits(n) & Trait.WRITES or n in facts.writes for n in graph.graph.nodes):
            weights = (*graph.parameters(), *graph.buffers())
            written += [each for each in weights if not isinstance(each, OnDemand)]
            written += structure.tensors_in([state.slot.get() for state in graph.convention.state])
    return session.undone(reachable, written)
