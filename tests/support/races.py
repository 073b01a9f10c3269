"""The kernels under ThreadSanitizer, with the arena and the barriers that they have in a library.

python -m tests.support.races THREADS...
"""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lowering import assert_agrees, lower
from tests.support import standalone
from tests.support.odd_layers import OddLayers, every_case


def launcher():
    """Older sanitizers cannot start where addresses are as random as newer kernels make them."""
    command = ["setarch", platform.machine(), "--addr-no-randomize"]
    is_allowed = subprocess.run(["env", *command, "true"], capture_output=True).returncode == 0
    return command if is_allowed else []


def check(cases, thread_counts, folder, monkeypatch, *, lanes=8, **options):
    standalone.only_sources(monkeypatch, lanes)  # it cannot see masked loads and stores
    model = OddLayers(cases)
    lowered = lower(model, model.inputs, backend="cpu", fallback=False, verify=False)
    command = ["cc", f"-DACC_PORTABLE_LANES={lanes}", "-O0", "-fsanitize=thread"]
    program = standalone.build(lowered, folder, command, apart=False, **options)
    for count in thread_counts:
        standalone.run_with(monkeypatch, *launcher(), program, threads=count)
        assert_agrees(model, lowered, [model.inputs])


if __name__ == "__main__":
    counts = list(map(int, sys.argv[1:]))
    for lanes in (8, 16):
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
            check(every_case(), counts, Path(folder), patches, lanes=lanes)
        print(f"{lanes} lanes: no race on {counts} threads", flush=True)
