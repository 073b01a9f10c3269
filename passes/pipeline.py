"""The passes that `lower` runs, in order."""

from __future__ import annotations

from typing import Any

from passes.core.manager import PassManager, fixed_point
from passes.optimize.cleanup import merge_common_subexpressions, remove_dead_code, remove_exceptions
from passes.optimize.complex_pairs import complex_pairs
from passes.optimize.experts import group_experts
from passes.optimize.fold_weights import affine_batch_norms, fold_weights
from passes.optimize.fuse import fuse_epilogues
from passes.optimize.merge_linears import merge_linears
from passes.optimize.recognize import recognize
from passes.optimize.simplify import log1p, simplify
from passes.prepare.functionalize import functionalize
from passes.prepare.numbers import numbers_to_tensors
from passes.prepare.specialize import infer_shapes_pass


def default_pipeline(*, dynamic_shapes: Any = None, keep_checks: bool = False) -> PassManager:
    """A new manager with the standard passes, to run as it is or to edit."""
    return PassManager(
        [
            *([] if keep_checks else [remove_exceptions]),
            infer_shapes_pass(dynamic_shapes),
            functionalize,
            log1p,
            numbers_to_tensors,
            complex_pairs,
            fixed_point("clean_up", [simplify, merge_common_subexpressions]),
            group_experts,
            recognize,
            fold_weights,
            affine_batch_norms,
            merge_linears,
            fuse_epilogues,
            simplify,
            merge_common_subexpressions,
            remove_dead_code,
        ]
    )
