"""What the passes work out about a node or a graph. `acc.ir.facts` says how facts are used."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from acc.ir.facts import Fact, Flag
from acc.ir.source import Source

if TYPE_CHECKING:
    from passes.shape_prop import NodeInfo
    from passes.shapes.env import ShapeEnv

_ANALYSIS, _SPECIALIZE = "passes.core.analysis", "passes.prepare.specialize"

# The result over all the sizes allowed: a `Shaped`, a size, a `Condition`, a constant, or a
# container of them.
symbolic = Fact[Any]("symbolic", "passes.shapes.inference")
# A run may give other sizes than `symbolic` has, which is only what the backend is built for.
expected = Flag("expected", "passes.shapes.expectation")
# No rule tells the result's sizes, or which calls are valid, so only running it in PyTorch can.
unruled = Flag("unruled", "passes.shapes.inference")
# The tensor follows from the weights alone, so it is computed at load time.
constant = Flag("constant", _ANALYSIS)
# Why the writes to this tensor's memory could not be made pure.
in_place = Fact[str]("in_place", _ANALYSIS)
# The runtime runs the node, not a backend: a write-back, or a view or copy for the caller to keep.
for_caller = Flag("for_caller", _ANALYSIS)
# Where the node's tensors are. Ask `analysis.device_of`, which fills it in.
device = Fact[torch.device]("device", _ANALYSIS)
# A call writes to this input or weight.
mutated = Flag("mutated", "passes.prepare.functionalize")
# The `cat` appends to a cache, which is its first operand.
appends = Flag("appends", "passes.optimize.caches")
# The node only picks a part out of one of the call's arguments.
argument = Flag("argument", _SPECIALIZE)
# The node belongs to a guard on sizes, which runs before everything else.
hoisted = Flag("hoisted", "passes.core.guards")
# The rules that matched the node and did not apply, each with its reason.
declined = Fact[dict[str, str]]("declined", "passes.core.rewrite")
# The half dtype that the model has where this cast gives float32; of a module, anywhere.
widened_from = Fact[torch.dtype]("widened_from", "passes.optimize.widening")
# Concrete shapes, FLOPs and bytes, for one call.
info: Fact[NodeInfo] = Fact("info", "passes.shape_prop")

# Of a module: its symbols, and the conditions that its shapes rest on.
shape_env: Fact[ShapeEnv] = Fact("shape_env", _SPECIALIZE)
# Of a module: for each symbol, the first node and dim that had it when that was last looked up.
holders = Fact[dict[Any, tuple[Any, int | None]]]("holders", "passes.core.builder")
# Of a module: the multiply-adds of each op. Ask `work_by_op`, which fills it in.
work = Fact[Counter[Any]]("work", "passes.core.work")
# Of a module whose quantized ops have become ops on floats: the largest of their scales.
coarsest_step = Fact[float]("coarsest_step", "passes.optimize.quantized")
# Of a module: the lines of the checks on tensor values that were dropped.
removed_checks = Fact[tuple[Source, ...]]("removed_checks", "passes.optimize.cleanup")
# Of a module: the names of the rules in `declined` that a third party wrote.
foreign_rules = Fact[frozenset[str]]("foreign_rules", "passes.core.rewrite")
