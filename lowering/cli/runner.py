"""Running a suite. Each row has a process of its own, so a crash or a hang costs only that row."""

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
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import lowering
from lowering.build.pipeline import progress
from lowering.cli.results import Result, judged
from lowering.cli.suite import Row

_LAST_WORDS = 1500  # characters of a crashed process's output


def run(rows: Sequence[Row], baseline: Mapping[str, Result], scripts: Path) -> list[Result]:
    """A script that reproduces a wrong op is written in the folder `scripts`."""
    results = []
    for number, row in enumerate(rows, 1):
        progress.info("%d of %d: %s", number, len(rows), row.name)
        script = (
            scripts.resolve()
            / f"reproduce_{re.sub(r'[^A-Za-z0-9]+', '_', row.name).strip('_')[:80]}_{number}.py"
        )
        start = time.monotonic()
        result = dataclasses.replace(_in_a_process(row, script), seconds=time.monotonic() - start)
        results.append(judged(result, baseline.get(row.name), row.max_slowdown))
        progress.info("%d of %d: %s", number, len(rows), results[-1].status)
    return results


def _in_a_process(row: Row, script: Path) -> Result:
    with tempfile.TemporaryDirectory(prefix="acc-check-") as folder:
        request, answer, log = (Path(folder, name) for name in ("row.json", "result.json", "log"))
        request.write_text(json.dumps(dataclasses.asdict(row)), encoding="utf-8")
        # It must find this very package, installed or not.
        paths = [str(Path(lowering.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        with log.open("wb") as stream:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-X",
                    "faulthandler",
                    "-m",
                    "lowering.cli.worker",
                    request,
                    answer,
                    script,
                ],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,
            )
        try:
            status = process.wait(row.timeout)
        except subprocess.TimeoutExpired:
            return Result(row.name, "timeout", f"it did not finish in {row.timeout} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and any compiler that it started
            process.wait()
        if answer.exists():
            return Result(**json.loads(answer.read_text(encoding="utf-8")))
        how = (
            f"died of signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"exited with {status}"
        )
        output = log.read_bytes().decode(errors="replace").partition("\nExtension modules:")[0]
        return Result(row.name, "crashed", f"its process {how}\n{output[-_LAST_WORDS:]}".strip())
