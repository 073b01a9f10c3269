"""Running a suite. Each row has a process of its own, so a crash or a hang costs only that row.

While a row is timed, the processes of the others are stopped, and so are their clocks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import lowering
from lowering.build.pipeline import progress
from lowering.cli import blame, results
from lowering.cli.results import Result
from lowering.cli.suite import Row

# The files in a worker's folder. It makes the last when it would be timed, and waits until it goes.
REQUEST, ANSWER, WAITING = "row.json", "result.json", "waiting"
POLL_SECONDS = 0.02
_GRACE = 5  # seconds for a process to say where it hung


def run(rows: Sequence[Row], scripts: Path, jobs: int = 1) -> list[Result]:
    """A script that reproduces a wrong op is written in the folder `scripts`."""
    jobs, pending = min(jobs, len(rows)), deque(enumerate(rows, 1))
    running: dict[int, _Worker] = {}
    done: dict[int, Result] = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_unwinding_on_sigterm())
        while pending or running:
            while pending and len(running) < jobs:
                number, row = pending.popleft()
                progress.info("%d of %d: %s", number, len(rows), row.name)
                name = re.sub(r"[^A-Za-z0-9]+", "_", row.name).strip("_")[:80]
                script = scripts.resolve() / f"reproduce_{name}_{number}.py"
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="acc-check-"))
                running[number] = _Worker(row, Path(folder), script, jobs)
                stack.callback(running[number].kill)
            _advance(list(running.values()))
            for number in [number for number, worker in running.items() if worker.is_over()]:
                done[number] = running.pop(number).result()
                progress.info("%d of %d: %s", number, len(rows), done[number].status)
    return [result for _, result in sorted(done.items())]


def _advance(workers: list[_Worker]) -> None:
    """Let all run for a moment, or else one that waits to be timed run alone to its end."""
    alone = next((worker for worker in workers if worker.is_waiting()), None)
    if alone is None:
        return _let_run(workers)
    others = [worker for worker in workers if worker is not alone]
    for other in others:
        other.signal(signal.SIGSTOP)
    alone.release()
    while not alone.is_over():
        _let_run([alone])
    for other in others:
        other.signal(signal.SIGCONT)


def _let_run(workers: list[_Worker]) -> None:
    start = time.monotonic()
    time.sleep(POLL_SECONDS)
    for worker in workers:
        worker.seconds += time.monotonic() - start


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that a cancelled run takes its workers along."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Worker:
    def __init__(self, row: Row, folder: Path, script: Path, jobs: int) -> None:
        self._row, self._folder = row, folder
        self.seconds = 0.0  # that it has been let run
        self._is_reaped = False
        request = {"row": dataclasses.asdict(row), "script": str(script), "jobs": jobs}
        (folder / REQUEST).write_text(json.dumps(request), encoding="utf-8")
        # It must find this very package, installed or not.
        paths = [str(Path(lowering.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        with (folder / "log").open("wb") as stream:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", "lowering.cli.worker", folder],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        """Also to any compiler that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def is_waiting(self) -> bool:
        return (self._folder / WAITING).exists() and not self.is_over()

    def release(self) -> None:
        (self._folder / WAITING).unlink()

    def is_over(self) -> bool:
        has_answered = (self._folder / ANSWER).exists()
        return has_answered or self._process.poll() is not None or self.seconds > self._row.timeout

    def kill(self) -> None:
        if not self._is_reaped:  # after that, its number may be another's
            self.signal(signal.SIGKILL)
            self._process.wait()
            self._is_reaped = True

    def result(self) -> Result:
        if (answer := self._folder / ANSWER).exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)
            result = results.decoded(json.loads(answer.read_text(encoding="utf-8")))
        elif (status := self._process.poll()) is None:
            self._process.send_signal(signal.SIGABRT)  # faulthandler then prints its stack
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)
            result = self._death("timeout", f"it did not finish in {self._row.timeout} s")
        elif status < 0:
            how = f"died of signal {-status} ({signal.strsignal(-status)})"
            result = self._death("crashed", f"its process {how}")
        else:
            result = self._death("crashed", f"its process exited with {status}")
        self.kill()
        return dataclasses.replace(result, seconds=self.seconds)

    def _death(self, status: results.Status, what: str) -> Result:
        output = (self._folder / "log").read_text(encoding="utf-8", errors="replace")
        return Result(self._row.name, status, blame.last_words(what, output))
