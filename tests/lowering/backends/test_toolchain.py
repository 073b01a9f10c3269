"""The C compiler and the cache, when things go wrong."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from acc.errors import BuildError, UsageError
from lowering import assert_agrees, lower
from lowering.backends.cpu import disk_cache, toolchain

X = torch.randn(3, 5)
PROGRAM = """
import torch
from lowering import lower
lower(lambda x: x.sin() * 41, torch.ones(7), backend="cpu")
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache but for the kernels, in a folder with an awkward name."""
    folder = tmp_path / "my cache; $(x)"
    folder.mkdir()
    for name, content in toolchain.kernel_objects(
        toolchain.toolchain(), disk_cache.folder()
    ).items():
        (folder / name).write_bytes(content)
    monkeypatch.setenv("ACC_CACHE_DIR", str(folder))
    return folder


def compiler(folder, script):
    """A wrapper of cc that runs `script` before it builds a model."""
    path = folder / "my cc"
    path.write_text(f'#!/bin/sh\ncase "$*" in *steps.c*) {script};; esac\nexec cc "$@"\n')
    path.chmod(0o755)
    return str(path)


def works(scale):
    assert_agrees(lambda x: x * scale, lower(lambda x: x * scale, X, backend="cpu"), [X])


def test_with_no_compiler_cpu_says_what_to_install_and_auto_warns(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BuildError, match="apt install gcc"):
        lower(torch.sin, X, backend="cpu")
    with pytest.warns(UserWarning, match="reference backend"):
        assert lower(torch.sin, X).report.backend == "reference"


def test_a_failing_compiler_is_quoted_and_leaves_nothing_behind(cache, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("CC", compiler(tmp_path, "echo No space left on device >&2; exit 1"))
        with pytest.raises(BuildError, match="No space left"):
            works(2)
    assert not list(cache.glob("building-*"))
    works(2)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("ACC_CPU_ISA", "avx3")
    with pytest.raises(UsageError, match="avx512"):
        works(2)


def test_weights_are_no_part_of_the_key(cache):
    built = []
    for _ in range(2):
        lower(torch.nn.Linear(5, 2).eval(), X, backend="cpu")
        built.append({file: file.stat().st_mtime_ns for file in cache.glob("*.so")})
    assert built[0] and built[0] == built[1]


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ACC_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="cannot write its cache"):
        works(3)


def test_processes_share_a_cache_and_repair_it(cache):
    def run_two():
        processes = [subprocess.Popen([sys.executable, "-c", PROGRAM]) for _ in range(2)]
        assert [process.wait() for process in processes] == [0, 0]

    run_two()
    for file in (*cache.glob("*.so"), *cache.glob("team-*.o")):
        file.write_bytes(file.read_bytes()[:999])
    run_two()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_next_build_is_sound_after_one_is_cut_short(ending, cache, tmp_path):
    started = tmp_path / "started"
    slow = compiler(tmp_path, f'test -e "{started}" || {{ : > "{started}"; exec sleep 60; }}')
    command, env = [sys.executable, "-c", PROGRAM], os.environ | {"CC": slow}
    # A background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, env=env, start_new_session=True, stderr=subprocess.DEVNULL)
    signal.signal(signal.SIGINT, before)
    while not started.exists() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, ending)
    assert process.wait(30) != 0
    subprocess.run(command, env=env, check=True)
