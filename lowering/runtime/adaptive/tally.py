"""The counts that a site keeps of its calls."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from acc.ir.source import Source
from lowering.runtime.adaptive.learned import Miss

_MAX_REASONS = 16  # of one module; a reason may quote a size or a value


@dataclass
class Tally:
    builds: int = 0
    native_calls: int = 0
    eager_calls: int = 0
    reasons: Counter[tuple[str, Source | str | None]] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        return self.native_calls + self.eager_calls

    def note_eager(self, miss: Miss) -> None:
        self.eager_calls += 1
        reason = miss.why, miss.at
        is_listed = reason in self.reasons or len(self.reasons) < _MAX_REASONS
        self.reasons[reason if is_listed else ("other reasons", None)] += 1
