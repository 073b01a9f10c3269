"""The C kernels on odd sizes: in this machine's form, portable, sanitized and emulated."""

import shutil

import pytest

from lowering import assert_agrees, lower, profile
from tests.support import emulation, standalone
from tests.support.odd_layers import OddLayers

SANITIZERS = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TOLERANCE = 3e-5


def lowered_layers():
    model = OddLayers()
    return model, lower(model, model.inputs, backend="cpu", fallback=False, verify=False)


def assert_right(model, lowered):
    assert_agrees(model, lowered, [model.inputs], tolerance=TOLERANCE)


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def test_the_native_form_on_any_number_of_threads(threads):
    model, lowered = lowered_layers()
    names = {kernel.name for kernel in profile(lowered, model.inputs, repeat=1).kernels}
    assert names >= {"linear", "conv", "winograd", "depthwise", "matmul", "attention", "bags"}
    for count in (1, 2, 3, 8):
        threads(count)
        assert_right(model, lowered)


def test_the_portable_form(monkeypatch):
    monkeypatch.setenv("ACC_CPU_ISA", "portable4")
    assert_right(*lowered_layers())


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_portable_form_under_sanitizers(lanes, tmp_path, monkeypatch):
    standalone.only_sources(monkeypatch, lanes)
    model, lowered = lowered_layers()
    command = ["cc", f"-DACC_PORTABLE_LANES={lanes}", *SANITIZERS]
    standalone.run_with(monkeypatch, standalone.build(lowered, tmp_path, command))
    assert_right(model, lowered)


@pytest.mark.skipif(not emulation.IS_POSSIBLE, reason="needs AVX2")
@pytest.mark.parametrize("form", ["avx2", "avx512"])
def test_each_x86_form(form, tmp_path, monkeypatch):
    standalone.only_sources(monkeypatch, emulation.lanes(form))
    model, lowered = lowered_layers()
    command = ["cc", *emulation.flags(form), "-O0", "-Wall", "-Werror"]
    standalone.run_with(monkeypatch, standalone.build(lowered, tmp_path, command))
    assert_right(model, lowered)


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_the_neon_form_under_emulation(tmp_path, monkeypatch):
    standalone.only_sources(monkeypatch, 4)
    model, lowered = lowered_layers()
    program = standalone.build(lowered, tmp_path, ["aarch64-linux-gnu-gcc", "-static"])
    standalone.run_with(monkeypatch, "qemu-aarch64", program)
    assert_right(model, lowered)


@needs("clang")
def test_clang_builds_them_too(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    assert_right(*lowered_layers())
