"""Keeping a variant in step with the model that it was traced from."""

from __future__ import annotations

from torch import Tensor

from acc.arguments import usage_error
from acc.errors import UsageError
from lowering.kit.backend import Program
from lowering.runtime.notices import warn
from lowering.runtime.reads import Findings, Reads
from lowering.runtime.variant import LOADING, Variant


class Follower:
    """A replaced weight is taken over. What to do about any other change is the caller's choice."""

    def __init__(self, variant: Variant, reads: Reads) -> None:
        self.variant, self.reads = variant, reads
        self._traced = {p: v for p, v in variant.recipe.objects.items() if isinstance(v, Tensor)}
        self._seen = reads.now()
        self._has_warned = self._is_frozen = False

    def program_if_unchanged(self) -> Program | Findings:
        """For the model as it is now, or else how that differs."""
        if (findings := self.reads.now()) is not self._seen:
            if findings.changes:
                return findings
            self._take_over(findings)
        return self.variant.program()

    def program_as_traced(self) -> Program:
        """For the model as it was, with the weights that it has now."""
        self._catch_up()
        program = self.variant.program_as_it_was() if self._is_frozen else self.variant.program()
        if program is None:
            raise self._weights_are_gone("called", "moved to other memory")
        return program

    def require_weights(self, purpose: str) -> None:
        """Before the model's tensors are read, in place of what a program has made of them."""
        self._catch_up()
        if self._is_frozen and self.variant.is_stale:
            raise self._weights_are_gone(purpose, "written over")

    def _weights_are_gone(self, purpose: str, how: str) -> UsageError:
        return usage_error(
            f"the lowered module cannot be {purpose}: since it was lowered, {self._seen} has "
            f"changed, and the model's weights have been {how}",
            "undo that change, or lower the model again",
        )

    def _catch_up(self) -> None:
        if (findings := self.reads.now()) is not self._seen:
            self._put_up_with(findings)

    def unload_if_stale(self) -> None:
        findings = self.reads.now()
        if self.variant.is_stale or (findings is not self._seen and self._successors(findings)):
            self.variant.unload()

    def _successors(self, findings: Findings) -> dict[str, Tensor]:
        current = self.variant.recipe.objects
        wanted = {p: findings.replaced.get(id(old), old) for p, old in self._traced.items()}
        return {path: tensor for path, tensor in wanted.items() if tensor is not current[path]}

    def _take_over(self, findings: Findings) -> None:
        with LOADING.held():
            if successors := self._successors(findings):
                self.variant.use(successors)
            self._seen = findings

    def _put_up_with(self, findings: Findings) -> None:
        with LOADING.held():
            if not findings.changes:
                self._is_frozen = False
            elif findings.changes != self._seen.changes:
                # Weights that change with something else may be half of it, as when an adapter is
                # merged: the old graph would then add the adapter twice.
                self._is_frozen |= self.variant.is_stale or bool(self._successors(findings))
            if self._is_frozen:
                self._seen = findings
            else:
                self._take_over(findings)
            must_warn = bool(findings.changes) and not self._has_warned
            self._has_warned |= must_warn
        if must_warn:
            warn(
                f"{findings} has changed since the model was lowered, and the lowered module stays "
                "the model as it was. Lower it again, or use lowering.optimize, which follows it"
            )
