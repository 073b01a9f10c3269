"""The forms of the C code for instructions that this processor may lack."""

import platform
import shutil
import subprocess

import pytest
import torch
from torch import nn

from lowering import assert_agrees, lower
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.headers import KERNELS
from tests.support import emulation
from tests.support.odd_layers import OddLayers, attention, image


@pytest.mark.skipif(not emulation.IS_POSSIBLE, reason="needs AVX2")
def test_a_model_lowers_to_the_widest_form(monkeypatch):
    monkeypatch.setenv("CC", emulation.compiler("avx512bf16"))
    assert toolchain.toolchain().vectors.lanes == 16
    model = OddLayers(
        [
            attention(19, 131, 24, 32, torch.rand(2, 1, 1, 131) > 0.3),
            (nn.Sequential(nn.Conv2d(19, 21, 3), nn.SiLU()), image(1, 19, 6, 7)),
            (lambda x: (x.half().bfloat16().float(), (x * 9).to(torch.int8) > 3), torch.randn(37)),
        ]
    )
    assert_agrees(model, lower(model, model.inputs, fallback=False, verify=False), [model.inputs])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize(
    ("compiler", "form"), [("gcc", "avxvnni"), ("gcc", "avx512bf16"), ("clang", "avx512bf16")]
)
def test_the_real_instructions_assemble(compiler, form, tmp_path):
    """Only the narrow kernels use VNNI."""
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    sources = sorted(KERNELS.glob("*/*.c" if form == "avxvnni" else "**/*.c"))
    command = [compiler, *toolchain.FLAGS, "-O0", *emulation.real_flags(form), "-Werror", "-c"]
    done = subprocess.run([*command, *sources], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize(
    ("amx", "target", "speedup"),
    [("-mamx-bf16", "avx512vnni", 1), ("-mno-amx-bf16", "avx512bf16", 2)],
)
def test_cores_with_amx_do_without_their_slow_bf16_instruction(amx, target, speedup, monkeypatch):
    monkeypatch.setenv("CC", " ".join(["cc", *emulation.real_flags("avx512bf16"), amx]))
    assert toolchain.toolchain().vectors.speedups["bf16"] == speedup
    assert toolchain.for_target(None).isa.name == target
