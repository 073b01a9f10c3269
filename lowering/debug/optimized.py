"""Finding, for the debugging tools, the variants that an optimized model runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from acc.ir import structure
from lowering.debug import candidates
from lowering.debug.timing import now
from lowering.runtime import verify
from lowering.runtime.adaptive import stand_in
from lowering.runtime.adaptive.forms import Call
from lowering.runtime.adaptive.learned import Learned, Miss
from lowering.runtime.adaptive.site import Site
from lowering.runtime.module import LoweredModule


@dataclass(frozen=True)
class NativeCall:
    path: str  # of the module that it stood in for
    lowered: LoweredModule
    call: verify.Call
    seconds: float


def busiest_variants(model: Any) -> dict[str, LoweredModule]:
    """For each module that has any, by its path."""
    return {
        path: LoweredModule(max(site.learned, key=lambda learned: learned.calls).variant)
        for path, site in stand_in.sites_of(model).items()
        if site.learned
    }


def native_calls(model: Callable[..., Any], call: verify.Call) -> tuple[list[NativeCall], float]:
    """Those that one call of the model makes, and the seconds that it spends outside them."""
    found: list[NativeCall] = []
    for _ in range(2):  # the first may build
        found.clear()
        args, kwargs = _copied(call)
        with candidates.undone([model], call), contextlib.ExitStack() as stack:
            for path, site in stand_in.sites_of(model).items():
                stack.enter_context(_noting(site, path, found))
            start = now()
            model(*args, **kwargs)
            seconds = now() - start
    return found, max(seconds - sum(each.seconds for each in found), 0)


@contextlib.contextmanager
def _noting(site: Site, path: str, found: list[NativeCall]) -> Iterator[None]:
    def attempt(learned: Learned, subject: Any, call: Call) -> Any:
        before, start = Call(*_copied((call.args, call.kwargs))), now()
        outcome = Site.attempt(site, learned, subject, call)
        if type(outcome) is not Miss:
            given = list(learned.numbers.arguments(before)), before.kwargs
            found.append(NativeCall(path, LoweredModule(learned.variant), given, now() - start))
        return outcome

    vars(site)["attempt"] = attempt
    try:
        yield
    finally:
        del vars(site)["attempt"]


def _copied(call: Any) -> Any:
    return structure.map_leaves(call, lambda leaf: leaf)
