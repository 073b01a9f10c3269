"""Predict how well each workload would use 16 and 64 cores, on a machine with any number.

    python -m tools.many_cores [--steps] [--precision int8] [WORKLOAD ...]

The real kernels run with that many threads, and with no stealing of work. Each thread counts its
loads and stores, and the cache lines that they touch, between every two barriers. A round is
predicted to take a barrier and its slowest thread: that thread's share of the step's measured time
on one core, or its lines at a core's bandwidth if that is longer. It needs gcc.
"""

import argparse
import ctypes
import dataclasses
import statistics
import subprocess
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from lowering import lower
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.headers import KERNELS
from lowering.backends.cpu.runtime import team
from lowering.backends.cpu.runtime.native import NativeProgram
from lowering.runtime.module import parts_of, variant_in
from tools import race

TEAMS = (16, 64)
BARRIER = 1e-6  # seconds, for a team across several dies
BANDWIDTH = 20e9  # bytes a second, into one core
MOST_ROUNDS = 16  # as in shares.c
_HOOKED = ("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0")


class Prompt(nn.Module):
    """The shape of SmolLM2-135M, reading a prompt."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(vocab_size=49152, **sizes, **heads)
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, ids: Tensor) -> Tensor:
        return self.llama(ids, logits_to_keep=1).logits


def workload(name: str) -> tuple[nn.Module, list[Tensor]]:
    if name == "smollm-prompt":
        return Prompt().eval(), [torch.randint(49152, (1, 512))]
    model, draw = race.WORKLOADS[name]()
    return model, list(draw())


def hooked_library(builder: Any, folder: Path, kernels: Path) -> ctypes.CDLL:
    """`kernels` keeps their objects for the next workload."""
    (folder / "loops.c").write_text(builder.sources.loops)
    (folder / "steps.c").write_text(builder.sources.steps)
    options = {file: _HOOKED for each in (KERNELS, *builder.folders) for file in each.glob("*.c")}
    options[KERNELS / "team.c"] = ("-DWORTH_SHARING=1e30f",)
    options[KERNELS / "program.c"] = options[Path(__file__).with_name("shares.c")] = ()
    options[folder / "loops.c"] = (*_HOOKED, *toolchain.LOOP_FLAGS)
    options[folder / "steps.c"] = toolchain.STEP_FLAGS
    command = toolchain.toolchain().command

    def compiled(file: Path) -> Path:
        built = (folder if file.parent == folder else kernels) / f"{file.stem}.o"
        if not built.exists():
            words = [*command, *options[file], f"-I{KERNELS}", "-c", file, "-o", built]
            subprocess.run(words, check=True)
        return built

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compiled, options))
    link = ["-shared", "-Wl,--wrap=acc_wait,--wrap=acc_meet", "-o", folder / "hooked.so"]
    subprocess.run([*command, *link, *objects, "-lm"], check=True)
    return ctypes.CDLL(str(folder / "hooked.so"))


def counted(program: NativeProgram, inputs: list[Tensor], threads: int) -> np.ndarray:
    """[step][round][thread] of accesses, then lines."""
    library, steps = program.executable.library, len(program.executable.steps)
    tallies = np.zeros((steps, MOST_ROUNDS, threads, 2), np.int64)
    for name, value in {"tallies": tallies.ctypes.data, "steps": steps, "threads": threads}.items():
        ctypes.c_int64.in_dll(library, name).value = value
    with mock.patch.object(team, "count", lambda: threads):
        program.profile(*inputs)  # in which the team meets after every step
    return tallies


def predicted(seconds: np.ndarray, alone: np.ndarray, tallies: np.ndarray) -> np.ndarray:
    """The seconds of each step."""
    each_access = seconds / alone[..., 0].sum((1, 2)).clip(1)
    working = tallies[..., 0] * each_access[:, None, None]
    rounds = np.maximum(working, tallies[..., 1] * 64 / BANDWIDTH).max(2)
    return (rounds + BARRIER * (rounds > 0)).sum(1)


def predict(name: str, args: argparse.Namespace, kernels: Path) -> None:
    model, inputs = workload(name)
    lowered = lower(model, inputs, precision=args.precision, fallback=False, verify=False)
    (builder,) = parts_of(lowered)[1].stitched.builders
    program = builder.load(variant_in(lowered).weights())
    profiles = [program.profile(*inputs) for _ in range(5)]
    seconds = np.array(
        [statistics.median(each.seconds for each in step) for step in zip(*profiles, strict=True)]
    )
    with tempfile.TemporaryDirectory() as folder:
        library = hooked_library(builder, Path(folder), kernels)
    hooked = dataclasses.replace(program.executable, library=library)
    program = NativeProgram(hooked, program.weights, lambda repeats: hooked)
    alone, kinds = counted(program, inputs, 1), defaultdict(list)
    for step, (kernel, _) in enumerate(program.executable.steps):
        kinds[f"{step} {kernel}" if args.steps else kernel].append(step)
    for threads in TEAMS:
        tallies = counted(program, inputs, threads)
        times = predicted(seconds, alone, tallies)
        efficiency = seconds.sum() / threads / times.sum()
        print(f"{name} on {threads}: {1e3 * times.sum():.2f} ms, {efficiency:.0%} efficient")
        for kind, steps in kinds.items():
            longest = tallies[steps].max(2).sum((0, 1))
            work, lines = threads * longest / alone[steps].sum((0, 1, 2)).clip(1)
            share = times[steps].sum() / times.sum()
            print(
                f"  {kind:18} {share:4.0%} of the time. The longest share is {work:.2f} times an"
                f" even one in work, and {lines:.1f} in bytes",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["resnet50", "bert-s128", "smollm-prompt"])
    parser.add_argument("--precision")
    parser.add_argument("--steps", action="store_true", help="a line for each, not for each kernel")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as kernels, torch.no_grad():
        for name in args.workloads:
            predict(name, args, Path(kernels))


if __name__ == "__main__":
    main()
