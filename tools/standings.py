"""What the races in fewer bits share. An engine's name ends in its class, as in `acc-int8`."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tools.race import markdown

PEERS_FILES = Path.home() / ".cache" / "acc-race"
SLACK = 1.1  # acc's error may be so many times a peer's


def kept(path: Path, write: Callable[[str], object]) -> str:
    """A file that is slow to make, and is written only once."""
    if not (done := path.with_suffix(".done")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(str(path))
        done.touch()
    return str(path)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:110]}"


@dataclass
class Standing:
    """The outcome on one workload."""

    milliseconds: dict[str, float]
    errors: dict[str, float]
    leads: dict[str, float] = field(default_factory=dict)  # over the fastest peer, by class
    inexact: set[str] = field(default_factory=set)  # the classes in which a lead does not count

    def peers(self, kind: str) -> list[str]:
        return [e for e in self.milliseconds if e.endswith(f"-{kind}") and e != f"acc-{kind}"]

    def judge(self, kind: str, allowed_error: float) -> None:
        ours, fastest = f"acc-{kind}", min(self.milliseconds[peer] for peer in self.peers(kind))
        self.leads[kind] = fastest / self.milliseconds.get(ours, math.inf)
        if not self.errors.get(ours, math.inf) <= allowed_error:
            self.inexact.add(kind)

    def cell(self, engine: str) -> str:
        if (time := self.milliseconds.get(engine)) is None:
            return ""
        error = f" ({self.errors[engine]:.2g})" if engine in self.errors else ""
        return (f"{time:.3g}" if time < 100 else f"{time:.0f}") + error

    def lead(self, kind: str) -> str:
        if kind not in self.leads:
            return ""
        return f"{self.leads[kind]:.2f}{', inexact' if kind in self.inexact else ''}"

    def __str__(self) -> str:
        return "\n".join(f"  {engine:10} {self.cell(engine)}" for engine in self.milliseconds)


def conclude(standings: Mapping[str, Standing], engines: Sequence[str], at_least: float) -> int:
    """Print the table, and the mean lead in each class. Returns the exit status."""
    judged = {kind for each in standings.values() for kind in each.leads}
    kinds = [kind for kind in dict.fromkeys(e.partition("-")[2] for e in engines) if kind in judged]
    header = ["ms (error)", *engines, *(f"Lead, {kind}" for kind in kinds)]
    rows = (
        [name, *map(each.cell, engines), *map(each.lead, kinds)] for name, each in standings.items()
    )
    print(markdown(header, rows), end="\n\n")
    falls_short = not all(each.leads for each in standings.values())
    for kind in kinds:
        raced = [each for each in standings.values() if kind in each.leads]
        leads = [each.leads[kind] for each in raced if kind not in each.inexact]
        mean = statistics.geometric_mean(leads) if leads else 0.0
        falls_short |= len(leads) < len(raced) or mean < at_least
        print(
            f"{kind}: {mean:.2f}x the fastest peer on the {len(leads)} of {len(raced)} that count"
            f" (worst {min(leads, default=0):.2f}x)"
        )
    return int(falls_short)
