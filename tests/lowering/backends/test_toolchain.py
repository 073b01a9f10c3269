"""The C compiler and the cache, when things go wrong."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from acc.errors import BuildError, UsageError
from lowering import assert_agrees, load, lower
from lowering.backends.cpu import target, toolchain
from lowering.kit import disk_cache
from lowering.kit.weights import Weights
from lowering.runtime.module import parts_of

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
    with pytest.warns(UserWarning, match="onnx backend.*no-such-compiler"):
        assert lower(torch.sin, X).report.backend == "onnx"
    with pytest.raises(BuildError, match="apt install gcc"):
        lower(torch.sin, X, precision="int4")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match="reference backend"):
        assert lower(torch.sin, X).report.backend == "reference"


def test_a_failing_compiler_is_quoted_and_leaves_nothing_behind(cache, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("CC", compiler(tmp_path, "echo No space left on device >&2; exit 1"))
        with pytest.raises(BuildError, match="No space left"):
            works(2)
    assert not list(cache.glob("building-*"))
    works(2)


def test_kernels_that_failed_to_build_are_not_tried_again_at_once(tmp_path, monkeypatch):
    log, path = tmp_path / "log", tmp_path / "cc"
    first = min(toolchain.KERNELS.glob("*.c"))
    script = f'case "$*" in *{first}*) echo >> {log}; exit 1;; *" -c "*) exit 1;; esac'
    path.write_text(f'#!/bin/sh\n{script}\nexec cc "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CC", str(path))
    for scale in (2, 3):
        with pytest.raises(BuildError, match="compiler failed"):
            works(scale)
    assert log.read_text() == "\n"
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 61)
    with pytest.raises(BuildError, match="compiler failed"):
        works(2)
    assert log.read_text() == "\n\n"


@pytest.mark.parametrize("precision", [None, "int8"])
def test_load_needs_no_compiler_if_the_cache_has_the_model(precision, tmp_path, monkeypatch):
    lowered = lower(torch.nn.Linear(64, 64), x := torch.randn(3, 64), precision=precision)
    lowered.save(tmp_path / "model.acc")
    monkeypatch.setattr(toolchain, "_libraries", {})  # as in another process
    load(tmp_path / "model.acc")
    monkeypatch.setattr(toolchain, "_libraries", {})
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    served = load(tmp_path / "model.acc")
    assert served.report.backend == "cpu" and torch.equal(served(x), lowered(x))


@pytest.mark.parametrize("change", ["model", "processor"])
def test_with_no_compiler_code_for_something_else_is_not_used(change, cache, tmp_path, monkeypatch):
    lower(lambda x: x * 5, X).save(tmp_path / "model.acc")
    monkeypatch.setattr(toolchain, "_libraries", {})
    if change == "model":
        next(cache.glob("*.so")).unlink()
    else:
        monkeypatch.setattr(target, "processor_for", lambda isa: "another")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BuildError, match="apt install gcc"):
        load(tmp_path / "model.acc", backend="cpu")
    with pytest.warns(UserWarning, match="needs a C compiler"):
        assert load(tmp_path / "model.acc", backend="auto").report.backend != "cpu"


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
    assert not list(cache.glob("building-*"))


def test_the_cache_keeps_what_was_used_last_and_all_that_is_not_its_own(cache, monkeypatch):
    def built(scale):
        before = set(cache.glob("*.so"))
        works(scale)
        (path,) = set(cache.glob("*.so")) - before
        return path

    foreign = [cache / "my-library.so", cache / "building-plans" / "house"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(2**20))
    first, second = built(2), built(3)
    monkeypatch.setattr(toolchain, "_libraries", {})  # as in another process
    works(2)
    (record,) = cache.glob("*.json")
    monkeypatch.setenv(
        "ACC_CACHE_MB", str((2.5 * first.stat().st_size + record.stat().st_size) / 2**20)
    )
    third = built(4)
    assert first.exists() and third.exists() and not second.exists()
    assert all(path.exists() for path in foreign)


def test_a_cache_with_no_room_still_builds_and_what_is_loaded_still_runs(cache, monkeypatch):
    earlier = lower(torch.sin, X, backend="cpu")
    monkeypatch.setenv("ACC_CACHE_MB", "0")
    works(2)
    assert not list(cache.iterdir())
    assert_agrees(torch.sin, earlier, [X])


@pytest.mark.parametrize("text", ["1G", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(text, cache, monkeypatch):
    monkeypatch.setenv("ACC_CACHE_MB", text)
    with pytest.raises(UsageError, match="ACC_CACHE_MB"):
        works(2)


def test_equal_programs_share_a_library_and_another_process_compiles_nothing(cache, monkeypatch):
    def library(name):
        model = torch.nn.Sequential()
        model.add_module(name, torch.nn.Linear(5, 2))
        built = parts_of(lower(model, X, backend="cpu"))[1]
        return built.stitched.builders[0].load(Weights(built.optimized)).executable.library

    assert library("one") is library("other")
    monkeypatch.setattr(toolchain, "_libraries", {})
    toolchain.kernel_objects.cache_clear()
    monkeypatch.delattr(toolchain, "_run")
    library("one")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_build_builds_too_and_spares_that_one(cache, monkeypatch):
    started, forked, run = threading.Event(), threading.Event(), toolchain._run

    def slow_once(*command):
        if "-shared" in command and not started.is_set():
            started.set()
            forked.wait()
        return run(*command)

    monkeypatch.setattr(toolchain, "_run", slow_once)
    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(works, 2)
        started.wait(120)
        child = multiprocessing.get_context("fork").Process(target=works, args=[3], daemon=True)
        child.start()
        child.join(120)
        forked.set()
    assert child.exitcode == 0 and built.exception() is None


def test_a_build_that_holds_no_lock_is_removed_only_when_it_is_old(cache):
    for name in ("building-abcd1234", "building-abcd5678"):
        (cache / name).mkdir()
        (cache / name / "loops.c").touch()
    os.utime(cache / "building-abcd1234", (0, 0))
    works(2)
    assert [path.name for path in cache.glob("building-*")] == ["building-abcd5678"]
