"""On a machine with an NVIDIA GPU: run the GPU tests, then time the cuda backend beside its peers.

    python tools/gpu.py [FIGURES.json]

It needs no install step beyond torch, torchvision, transformers and pytest, and stops after eight
minutes. Each figure is written as soon as it is known. It has not yet run on a GPU.
"""

import contextlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

from lowering import lower  # noqa: E402
from tools import race  # noqa: E402

SECONDS = 465
WORKLOADS: dict[str, Callable[[int], race.Workload]] = {
    "resnet50": lambda batch: race.vision("torchvision", "resnet50", batch),
    "vit_b_16": lambda batch: race.vision("torchvision", "vit_b_16", batch),
    "bert-s64": lambda batch: race.text("bert", 64, batch),
    "gpt2-s64": lambda batch: race.text("gpt2", 64, batch),
}
TESTS = ["tests/lowering", "-q", "-k", "cuda and not test_converters", "-p", "no:cacheprovider"]


def milliseconds(engine: Any, inputs: Any) -> float:
    times = []
    for _ in range(60):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        engine(*inputs)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[10:])


@torch.no_grad()
def measure(name: str, batch: int, all_ready: Any, gpu: Any) -> dict[str, Any]:
    """Every workload is built at once, in a process of its own. Then they take turns."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    try:
        model, draw = WORKLOADS[name](batch)
        model = model.cuda().half()
        inputs = [x.cuda().half() if x.is_floating_point() else x.cuda() for x in draw()]
        engines = {"eager": model, "compile": torch.compile(model, mode="reduce-overhead")}
        for _ in range(3):
            engines["compile"](*inputs)
        with gpu:  # it tunes by timing
            engines["acc"] = lower(model, inputs, backend="cuda", fallback=False)
    finally:
        all_ready.wait()
    with gpu:
        return {engine: milliseconds(function, inputs) for engine, function in engines.items()}


def main(path: Path) -> int:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU")
    deadline = time.monotonic() + SECONDS
    figures: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}

    def note(key: str, value: Any) -> None:
        figures[key] = value
        path.write_text(json.dumps(figures, indent=1))
        print(key, value, flush=True)

    cases = [(name, batch) for name in WORKLOADS for batch in (1, 32)]
    fresh, ratios = multiprocessing.get_context("spawn"), []
    with fresh.Manager() as manager, fresh.Pool(len(cases)) as pool:
        all_ready, gpu = manager.Barrier(len(cases) + 1), manager.Lock()
        pending = {case: pool.apply_async(measure, (*case, all_ready, gpu)) for case in cases}
        try:
            status = subprocess.run(
                [sys.executable, "-m", "pytest", *TESTS], cwd=ROOT, timeout=330
            ).returncode
        except subprocess.TimeoutExpired:
            status = -1
        note("tests", {0: "passed", -1: "timed out"}.get(status, "failed"))
        with contextlib.suppress(threading.BrokenBarrierError):
            all_ready.wait(deadline - time.monotonic())
        for (name, batch), result in pending.items():
            try:
                times = result.get(max(deadline - time.monotonic(), 0))
            except Exception as error:
                note(f"{name} at batch {batch}", repr(error))
                continue
            note(f"{name} at batch {batch}", times)
            ratios.append(times["compile"] / times["acc"])
    if len(ratios) == len(cases):
        note("speed against torch.compile", statistics.geometric_mean(ratios))
    return int(status != 0 or len(ratios) < len(cases))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "gpu-figures.json")))
