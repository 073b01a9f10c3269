import sys

import pytest
from click.testing import CliRunner

from lowering.cli import runner, worker
from lowering.cli.main import main


@pytest.fixture
def acc(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line, *words: CliRunner().invoke(main, [*line.split(), *words])


@pytest.fixture
def in_process(monkeypatch):
    """A suite's rows start no processes, and all take the same time."""

    def run(rows, scripts, jobs):
        return [
            worker.check(row, scripts.resolve() / f"reproduce_{n}.py") for n, row in enumerate(rows)
        ]

    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(worker, "median_seconds", lambda *_: (1e-3, 1e-3))
