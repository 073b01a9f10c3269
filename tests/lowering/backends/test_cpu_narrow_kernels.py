"""The narrow kernels on odd sizes and extreme values, in every form, against their ops in torch."""

import shutil

import pytest
import torch

from lowering import lower, profile
from tests.support import emulation, races, standalone
from tests.support.odd_layers import OddLayers, narrow, narrow_layers, worst_rows

SANITIZERS = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def lowered_layers(cases):
    model = OddLayers(cases)
    return model, lower(model, model.inputs, backend="cpu", fallback=False, verify=False)


def assert_right(model, lowered):
    """One wrong code would be off by far more: each row is measured against its own size."""
    for expected, actual in zip(model(*model.inputs), lowered(*model.inputs), strict=True):
        dim = -1 if expected.dim() == 2 else tuple(range(expected.dim()))
        size = expected.nan_to_num(0, 0, 0).abs().amax(dim, keepdim=True).clamp_min(1e-37)
        torch.testing.assert_close(
            actual / size, expected / size, rtol=0, atol=5e-6, equal_nan=True
        )


@pytest.fixture(scope="module")
def packed_for():
    """The layers, with their weights packed for so many lanes."""
    built = {}

    def layers(lanes):
        if lanes not in built:
            with pytest.MonkeyPatch.context() as patch:
                standalone.only_sources(patch, lanes)
                built[lanes] = lowered_layers(narrow_layers())
        return built[lanes]

    return layers


def test_the_native_form_on_any_number_of_threads(threads):
    model, lowered = lowered_layers(narrow_layers())
    names = {kernel.name for kernel in profile(lowered, model.inputs, repeat=1).kernels}
    assert names >= {"fp16", "bf16", "int8", "int4", "bf16_lookup", "int8_lookup"}
    for count in (1, 2, 3, 8):
        threads(count)
        assert_right(model, lowered)


def test_the_longest_sum_of_integers_does_not_overflow():
    x = worst_rows(2**10)[3::4].clone()
    model, lowered = lowered_layers([narrow("int8", x, *x.shape, weight=x.clone(), bias=None)])
    # Every code is the same, about 40 or 50, so their roundings add up.
    torch.testing.assert_close(lowered(*model.inputs)[0], x @ x.T, rtol=0.5 / 40 + 0.5 / 50, atol=0)


@pytest.mark.parametrize("form", ["portable", "avx2", "avxvnni", "avx512", "avx512bf16"])
def test_each_form_under_sanitizers(form, packed_for, tmp_path, monkeypatch):
    if form == "portable":
        lanes, flags = 4, ["-DACC_PORTABLE_LANES=4"]
    elif emulation.IS_POSSIBLE:
        lanes, flags = emulation.lanes(form), emulation.flags(form)
    else:
        pytest.skip("needs AVX2")
    model, lowered = packed_for(lanes)
    program = standalone.build(lowered, tmp_path, ["cc", *flags, *SANITIZERS, "-Wall", "-Werror"])
    standalone.run_with(monkeypatch, program)
    assert_right(model, lowered)


@pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))), reason="needs qemu"
)
@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.2-a+dotprod"])
def test_the_neon_forms_under_emulation(architecture, packed_for, tmp_path, monkeypatch):
    model, lowered = packed_for(4)
    command = ["aarch64-linux-gnu-gcc", "-static", "-O0", f"-march={architecture}"]
    standalone.run_with(monkeypatch, "qemu-aarch64", standalone.build(lowered, tmp_path, command))
    assert_right(model, lowered)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_builds_them_too(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    assert_right(*lowered_layers(narrow_layers()))


def test_the_driver_has_no_data_race(tmp_path, monkeypatch):
    cases = [
        narrow("int4", torch.randn(37, 70), 50, 70),
        narrow("int8", torch.randn(13, 70), 300, 70),  # the team narrows its rows together
        narrow("bf16", torch.randn(2, 70), 300, 70),
    ]
    races.check(cases, (2, 5, 64), tmp_path, monkeypatch)
