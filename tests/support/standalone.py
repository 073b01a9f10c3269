"""Build a lowered model's C as an executable of its own, and run that in place of the library."""

import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import torch

from lowering.backends.cpu import toolchain
from lowering.backends.cpu.runtime import native
from lowering.runtime.module import parts_of

MAIN = Path(__file__).with_suffix(".c")


def build(lowered, folder, command):
    """`command` is the compiler and its options."""
    sources = parts_of(lowered)[1].stitched.builders[0].sources
    steps = "#include <stdlib.h>\nextern char *slots[];\n" + sources.steps
    steps = steps.replace("(call->arena + call->offsets[slot])", "slots[slot]")
    steps = steps.replace("top = acc_max(top, END(slot))", "slots[slot] = malloc(bytes[slot])")
    (folder / "steps.c").write_text(steps)
    (folder / "loops.c").write_text(sources.loops)
    kernels = [file for file in toolchain.KERNELS.glob("*.c") if file.name != "program.c"]
    options = dict.fromkeys([MAIN, *kernels], ())
    options[folder / "loops.c"] = toolchain.LOOP_FLAGS
    options[folder / "steps.c"] = (*toolchain.STEP_FLAGS, "-Dacc_step=checked_step")

    def compiled(file):
        flags = [*toolchain.FLAGS, *command[1:], *options[file], f"-I{toolchain.KERNELS}"]
        subprocess.run(
            [command[0], *flags, "-c", file, "-o", folder / f"{file.stem}.o"], check=True
        )
        return folder / f"{file.stem}.o"

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compiled, options))
    subprocess.run([*command, *objects, "-lm", "-pthread", "-o", folder / "program"], check=True)
    return folder / "program"


def _bytes_of(tensor, order):
    return tensor.permute(order).contiguous().numpy().tobytes()


def run_with(monkeypatch, *command):
    """From now on, each call of a native program runs this command."""

    def call(program, *inputs):
        ports = program._interface.inputs, program._interface.outputs
        outputs = [
            torch.empty_permuted(p.shape, p.order, dtype=p.dtype).fill_(77) for p in ports[1]
        ]
        weights = [weight.numpy().tobytes() for weight in program._weights]
        tensors = [
            _bytes_of(x, p.order) for x, p in zip([*inputs, *outputs], chain(*ports), strict=True)
        ]
        given = struct.pack("qq", len(weights), len(tensors))
        given += b"".join(struct.pack("q", len(data)) + data for data in weights + tensors)
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(command, input=given, capture_output=True, env=env)
        assert done.returncode == 0, re.sub(
            rb"Shadow bytes.*", b"", done.stderr, flags=re.S
        ).decode()
        at = sum(map(len, tensors[: len(inputs)]))
        assert done.stdout[:at] == b"".join(tensors[: len(inputs)]), "an input was changed"
        for output, port in zip(outputs, ports[1], strict=True):
            flat = torch.frombuffer(
                bytearray(done.stdout[at : at + output.nbytes]), dtype=port.dtype
            )
            output.permute(port.order).view(-1).copy_(flat)
            at += output.nbytes
        return outputs

    monkeypatch.setattr(native.NativeProgram, "__call__", call)
