"""Build a lowered model's C as an executable of its own, and run that in place of the library."""

import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from lowering.backends.cpu import toolchain
from lowering.backends.cpu.headers import KERNELS, STRUCTS
from lowering.backends.cpu.runtime import native
from lowering.runtime.module import parts_of

MAIN = Path(__file__).with_suffix(".c")
# In terms of the names in standalone.c. So little patience makes it pause and go on all the time.
_OPENMP = {"parallel": "parallel", "thread_index": "index_of_thread"}
_OPENMP |= {"thread_count": "count_of_threads"}
_CALL = {name: name for name in ("threads", "sizes", "offsets", "weights")}
_CALL |= {"openmp": "&openmp", "seconds": "NULL", "patience": "20"}


def only_sources(monkeypatch, lanes):
    """From now on, models are lowered for so many lanes, and only `run_with` can run them."""
    monkeypatch.setenv("ACC_CPU_ISA", f"portable{lanes}")
    library = mock.Mock(acc_plan=mock.Mock(return_value=0))
    monkeypatch.setattr(toolchain.Toolchain, "library", lambda *_: library)


def build(lowered, folder, command, *, apart=True, kernels=KERNELS, only=None):
    """`command` is the compiler and its options. Unless its buffers are `apart`, the program has
    the arena and the barriers that it has in a library. `only` lists the kernels' files to link."""
    builder = parts_of(lowered)[1].stitched.builders[0]
    (folder / "steps.c").write_text(builder.sources.steps)
    (folder / "loops.c").write_text(builder.sources.loops)
    options = {file: () for file in kernels.glob("*.c") if file.name != "program.c"}
    if builder.folders:  # its cases have no other layers
        names = ["team.c", "strided.c", "grouped.c", "gemm.c"]
        names += [f"{folder.name}/*.c" for folder in builder.folders]
        names += ["winograd.c"] * ("acc_winograd" in builder.sources.steps)
        options = {file: () for name in names for file in kernels.glob(name)}
    if only is not None:
        options = dict.fromkeys([kernels / name for name in only], ())
    options[folder / "loops.c"] = toolchain.LOOP_FLAGS
    options[folder / "steps.c"] = (*toolchain.STEP_FLAGS, *["-Dacc_step=step_apart"] * apart)
    options[MAIN] = (
        f"-DWEIGHTS={len(builder._weights)}",
        f"-DOPENMP={STRUCTS['acc_openmp'].initializer(_OPENMP)}",
        f"-DCALL={STRUCTS['acc_call'].initializer(_CALL)}",
        *["-DAPART"] * apart,
    )

    def compiled(file):
        flags = [*toolchain.FLAGS, *command[1:], *options[file], f"-I{kernels}"]
        subprocess.run(
            [command[0], *flags, "-c", file, "-o", folder / f"{file.stem}.o"], check=True
        )
        return folder / f"{file.stem}.o"

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, options))
    subprocess.run([*command, *objects, "-lm", "-pthread", "-o", folder / "program"], check=True)
    return folder / "program"


def _raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _bytes_of(tensor, port):
    return _raw(tensor.permute(port.order))


def run_with(monkeypatch, *command, threads=3):
    """From now on, each call of a native program runs this command."""

    def call(program, *inputs):
        built = program.executable
        values = [binding.read(inputs) for binding in built.symbols.values()]
        outputs = [native.real_empty(*x).fill_(77) for x in program.plan((1, *values)).outputs]
        tensors = list(map(_bytes_of, [*inputs, *outputs], [*built.inputs, *built.outputs]))
        blocks = [struct.pack("q", threads), struct.pack(f"{len(values)}q", *values)]
        blocks += [*map(_raw, program.weights), *tensors]
        given = b"".join(struct.pack("q", len(block)) + block for block in blocks)
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
        done = subprocess.run(command, input=given, capture_output=True, env=env)
        assert done.returncode == 0, re.sub(
            rb"Shadow bytes.*", b"", done.stderr, flags=re.S
        ).decode()
        at = sum(map(len, tensors[: len(inputs)]))
        assert done.stdout[:at] == b"".join(tensors[: len(inputs)]), "an input was changed"
        for output, port in zip(outputs, built.outputs, strict=True):
            if written := bytearray(done.stdout[at : at + output.nbytes]):
                flat = torch.frombuffer(written, dtype=port.dtype)
                output.permute(port.order).view(-1).copy_(flat)
            at += output.nbytes
        return outputs

    monkeypatch.setattr(native.NativeProgram, "__call__", call)
