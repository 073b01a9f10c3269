"""On a machine with an NVIDIA GPU: test the cuda backend, and time it beside its peers.

    python tools/gpu.py [--figures FILE] [--seconds N] [STAGE ...]

Each stage has the GPU to itself, in a process of its own, and the most telling come first. Its
result is added to the file at once, so stages that were left out or cut off can be run later.
It needs only torch, torchvision, transformers and pytest. It has not yet run on a GPU.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 240
LEAD = "speed against torch.compile"


def tests(*files: str) -> list[str]:
    workers = ["-n", "4"] if importlib.util.find_spec("xdist") else []
    paths = [f"tests/lowering/{name}.py" for name in files]
    return ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "cuda", *workers, *paths]


def races(*names: str) -> dict[str, list[str]]:
    return {name: ["-m", "tools.gpu_race", name] for name in names}


STAGES = {
    "graphs": tests("backends/test_cuda_on_a_gpu"),
    **races("resnet50-b1", "bert-b1"),
    "kernels": tests("backends/test_cuda"),
    "converters": tests("backends/test_converters"),
    "programs": tests("backends/test_models"),
    **races("gpt2-b1", "vit_b_16-b1", "resnet50-b32", "bert-b32", "gpt2-b32", "vit_b_16-b32"),
    "others": tests(
        *("backends/test_loop_sizes", "backends/test_cpu_math", "test_runtime"),
        *("optimize/test_learning", "artifact/test_saving"),
    ),
}


def run_stage(arguments: Sequence[str], seconds: float) -> dict[str, Any]:
    """Its verdict, and the figures that it printed as lines of JSON, even if it then failed."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=output, start_new_session=True
        )
        try:
            result: dict[str, Any] = {"verdict": "failed" if process.wait(seconds) else "passed"}
        except subprocess.TimeoutExpired:
            result = {"verdict": "timed out"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers would share the GPU
            process.wait()
        output.seek(0)
        for line in output:
            try:
                result |= json.loads(line)
            except (ValueError, TypeError):
                print(line, end="")
    return result


def run(stages: Mapping[str, Sequence[str]], path: Path, seconds: float) -> bool:
    deadline, has_passed = time.monotonic() + seconds, True
    figures = json.loads(path.read_text()) if path.exists() else {}
    for at, (name, arguments) in enumerate(stages.items()):
        if (left := deadline - time.monotonic()) <= 0:
            print("no time was left for:", *list(stages)[at:])
            return False
        figures[name] = run_stage(arguments, min(left, STAGE_SECONDS))
        has_passed &= figures[name]["verdict"] == "passed"
        raced = {name: each for name, each in figures.items() if {"acc", "compile"} <= {*each}}
        if raced:
            ratio = statistics.geometric_mean(t["compile"] / t["acc"] for t in raced.values())
            figures[LEAD] = {"geometric mean": ratio, "of": list(raced)}
        path.write_text(json.dumps(figures, indent=1))
        print(name, figures[name], flush=True)
    print(LEAD, figures.get(LEAD, "is not known"))
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description="Test and time the cuda backend on a GPU.")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--figures", type=Path, default=Path("gpu-figures.json"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=3600, metavar="N", help="for all stages")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    chosen = {name: STAGES[name] for name in options.stages or STAGES}
    return int(not run(chosen, options.figures, options.seconds))


if __name__ == "__main__":
    sys.exit(main())
