"""C programs that are built from exported sources, or linked with the exported libraries."""

import os
import platform
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

from lowering import lower
from tests.support import emulation, exported
from tests.support.exported import packed, served
from tests.support.models import image, small_cnn

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
NAMES = ("cnn", "bert", "narrow")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def text(batch, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (batch, 1))
    return torch.randint(99, (batch, length)), mask.long()


class Export(NamedTuple):
    lowered: nn.Module
    weights: os.PathLike
    calls: list

    def check(self, command, name, **tolerance):
        expected = [exported.distinct_tensors(self.lowered(*call)) for call in self.calls]
        actual = served(command, name, self.weights, self.calls, outputs=len(expected[0]))
        torch.testing.assert_close(actual, expected, **tolerance)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("my exports")


@pytest.fixture(scope="module")
def exports(root):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    dims = {0: Dim("batch", max=8), 1: Dim("length", min=2, max=40)}
    layers = nn.Sequential(nn.Linear(70, 96), nn.GELU(), nn.Linear(96, 33)).eval()
    lowered = (
        lower(small_cnn(), image()),
        lower(transformers.BertModel(config).eval(), text(2, 9), dynamic_shapes=(dims, dims)),
        lower(layers, torch.randn(5, 70), precision="int8", dynamic_shapes=True),
    )
    assert [layer.format for layer in lowered[2].report.layers] == ["int8", "int8"]
    calls = [[image()]], [text(3, 37), text(1, 2)], [[torch.randn(n, 70)] for n in (1, 19)]
    for name, each in zip(NAMES, lowered, strict=True):
        each.export(root / name)
    return {
        name: Export(each, root / name / f"{name}.weights", given)
        for name, each, given in zip(NAMES, lowered, calls, strict=True)
    }


@pytest.fixture(scope="module", params=[*filter(shutil.which, ("gcc", "clang"))])
def program(request, root, exports):
    """One program with all three models in it, from their sources and CMake files."""
    lines = ["cmake_minimum_required(VERSION 3.13)", "project(all C)"]
    lines += [f'add_executable(program "{exported.DRIVER}")']
    lines += [f'target_compile_options(program PRIVATE "{exported.main_options(NAMES)[0]}")']
    for name in NAMES:
        lines += [
            f"add_subdirectory({name})",
            f"target_compile_options({name} PRIVATE -O0 -Wall -Werror)",  # which is quicker
            f'add_library({name}_driver "{exported.DRIVER}")',
            f'target_compile_definitions({name}_driver PRIVATE NAME={name} HEADER="{name}.h")',
            f"target_link_libraries({name}_driver {name})",
            f"target_link_libraries(program {name}_driver)",
        ]
    (root / "CMakeLists.txt").write_text("\n".join(lines))
    env, build = os.environ | {"CC": request.param, "CFLAGS": SANITIZERS}, root / request.param
    run("cmake", "-S", root, "-B", build, env=env)
    run("cmake", "--build", build, "-j", "2")
    return [build / "program"]


@needs("cmake")
class TestUnderSanitizers:
    @pytest.mark.parametrize("name", NAMES)
    def test_it_gives_the_lowered_modules_results(self, name, program, exports):
        # Unoptimized code fuses no products, and one rounding may tip an int8 code.
        exports[name].check(program, name, rtol=0, atol=5e-3 if name == "narrow" else 2e-5)

    def test_wrong_calls_are_refused_and_the_next_is_right(self, program, exports):
        ids, mask = text(2, 9)
        wrong = {
            ("failed_guard", "length is 41 in dim 1 of input_ids"): text(2, 41),
            ("failed_guard", "batch is 0"): (ids[:0], mask[:0]),
            ("failed_guard", "which on this call is [2, 9]"): (ids, mask[:, :8]),
            ("failed_guard", "has rank 3"): (ids[None], mask),
            ("failed_guard", "has rank 12"): (packed(ids, [1] * 12), mask),
            ("bad_argument", "has int32, and must have int64"): (ids.int(), mask),
            ("bad_argument", "[2, -9], which no memory has"): (packed(ids, [2, -9]), mask),
            ("bad_argument", "which no memory has"): (packed(ids, [2**62, 2**62]), mask),
            ("fault", "out of range"): (ids + 99, mask),
            ("fault", "modeling_bert.py"): (ids - 2**40, mask),
        }
        bert = exports["bert"]
        *failures, last = served(
            program, "bert", bert.weights, [*wrong.values(), (ids, mask)], outputs=2
        )
        for (status, part), failure in zip(wrong, failures, strict=True):
            assert failure[0] == status and part in failure[1], failure
        torch.testing.assert_close(last, exported.distinct_tensors(bert.lowered(ids, mask)))

    def test_damaged_weights_are_refused_at_open(self, program, exports, tmp_path):
        good = exports["cnn"].weights.read_bytes()
        flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at:][1:] for at in (64, 9999, -1)]
        swapped = good[:64] + good[4096:8192] + good[64:4096] + good[8192:]
        cases = [(b"", "not a weights file"), (b"PK" + good[2:], "not a weights file")]
        cases += [(good[:64], "truncated"), (good[:-1], "truncated"), (good + b"\0", "too long")]
        cases += [(exports["bert"].weights.read_bytes(), "another export")]
        cases += [(each, "damaged") for each in (*flipped, swapped)]
        for content, part in cases:
            (tmp_path / "file").write_bytes(content)
            status, message = served(program, "cnn", tmp_path / "file")
            assert status == "bad_weights" and part in message
        os.mkfifo(tmp_path / "pipe")
        for path, part in (("none", "No such file"), ("", "not a file"), ("pipe", "not a file")):
            assert part in served(program, "cnn", tmp_path / path)[1]
        assert served(program, "cnn", exports["cnn"].weights, threads=-1)[0] == "bad_argument"


def linked(compiler, folders, out):
    """A program of the libraries as they came."""
    names, objects = [folder.name for folder in folders], []
    for name, folder in zip(names, folders, strict=True):
        options = (*exported.driver_options(name), f"-I{folder}")
        run(compiler, *options, "-c", exported.DRIVER, "-o", out / f"{name}.o")
        objects += [out / f"{name}.o", folder / f"lib{name}.so", f"-Wl,-rpath,{folder}"]
    run(compiler, *exported.main_options(names), exported.DRIVER, *objects, "-o", out / "program")
    return out / "program"


def test_the_shared_libraries_link_together_and_need_only_libc(root, exports, tmp_path):
    program = linked("cc", [root / name for name in NAMES], tmp_path)
    for name, export in exports.items():
        export.check([program], name)
        library = root / name / f"lib{name}.so"
        visible = run("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
        assert len(visible) == 9 and all(symbol.startswith(f"{name}_") for symbol in visible)
        needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", library))
        assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread", "ld"}


def test_the_example_runs_and_the_header_is_cplusplus_too(root, exports, tmp_path):
    folder, example = root / "cnn", tmp_path / "example"
    strict = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror")
    run("cc", *strict, "example.c", "libcnn.so", f"-Wl,-rpath,{folder}", "-o", example, cwd=folder)
    values = run(example, cwd=folder, env={}).removeprefix("output [2, 5]").split()
    expected = exports["cnn"].lowered(torch.ones(2, 3, 12, 12))[0, :4]
    assert list(map(float, values)) == pytest.approx(expected.tolist(), rel=1e-4)
    if shutil.which("clang"):
        run("clang", "-x", "c++", *strict[1:], "-fsyntax-only", folder / "cnn.h")


def test_the_python_module_needs_neither_torch_nor_a_compiler(root, exports):
    script = """
import sys
sys.modules.update(torch=None, acc=None, lowering=None)
import cnn, numpy
print(*cnn.Model()(numpy.ones((2, 3, 12, 12), "float32"))["output"][0])
"""
    values = run(sys.executable, "-c", script, cwd=root / "cnn", env={"PATH": ""}).split()
    expected = exports["cnn"].lowered(torch.ones(2, 3, 12, 12))[0]
    assert list(map(float, values)) == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.mark.skipif(not emulation.IS_POSSIBLE, reason="needs AVX2")
def test_the_sources_refuse_flags_that_the_weights_are_not_packed_for(root, exports):
    for flags in (["-mno-avx"], ["-march=native", "-ffast-math"]):
        with pytest.raises(AssertionError, match="use the flags in CMakeLists"):
            run("cc", *flags, "-E", "-Ikernels", "loops.c", cwd=root / "cnn" / "src")


@needs("qemu-x86_64")
@pytest.mark.skipif(not emulation.IS_POSSIBLE, reason="needs AVX2")
def test_an_older_processor_is_an_error_at_open(root, exports, tmp_path):
    command = ["qemu-x86_64", "-cpu", "Nehalem", linked("cc", [root / "cnn"], tmp_path)]
    status, message = served(command, "cnn", exports["cnn"].weights)
    assert status == "wrong_processor" and "lacks avx2" in message


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is no other target here")
def test_an_export_for_neon_runs_under_qemu(exports, tmp_path):
    folder = tmp_path / "bert"
    exports["bert"].lowered.export(folder, target="neon")
    program = linked("aarch64-linux-gnu-gcc", [folder], tmp_path)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program]
    exports["bert"]._replace(weights=folder / "bert.weights").check(command, "bert")
    assert "another export" in served(command, "bert", exports["bert"].weights)[1]
