"""What the user is told without asking."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Iterator

from acc.ir import facts, metadata
from acc.ir.source import Source
from lowering.artifact.recipe import Settings
from lowering.build.pipeline import Built
from passes.core.work import work_of

_PATIENCE = 2.0  # seconds before a build shows itself


def warn(message: str) -> None:
    """At the user's own line, however deep in torch and acc the cause was met."""
    at = Source.of_caller()
    warnings.warn_explicit(message, UserWarning, at.file, at.line)


@contextlib.contextmanager
def at_work(what: str) -> Iterator[None]:
    """On a terminal, a line that counts the seconds of a long job, and goes when the job ends."""
    stream, start, done = sys.stderr, time.monotonic(), threading.Event()
    if stream is None or not stream.isatty():
        yield
        return

    def show() -> None:
        if done.wait(_PATIENCE):
            return
        while not done.is_set():
            line = f"acc: {what} ({time.monotonic() - start:.0f} s)"
            print(f"\0337{line}\0338", end="", file=stream, flush=True)  # the cursor stays put
            done.wait(1)
        print("\033[K", end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def warn_if_mostly_pytorch(built: Built, settings: Settings) -> None:
    plan = built.stitched.plan
    if not plan.reasons or settings.leave_to_pytorch:
        return
    work = {node: work_of(node) for node in plan.places}
    left = sum(work[node] for node in plan.reasons)
    taken = sum(work[node] for partition in plan.partitions for node in partition.nodes)
    if left > taken:
        node = max(plan.reasons, key=work.__getitem__)
        name = metadata.target_name(node)
        warn(
            f"{left / (left + taken):.0%} of the work is left to PyTorch, so the lowered module "
            f"will be little faster; its `report` lists the ops. The largest is {name}, since "
            f"{plan.reasons[node]}\n  at {facts.source[node]}"
        )
