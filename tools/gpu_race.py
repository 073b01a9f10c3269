"""Time one model in fp16 on a GPU: `python -m tools.gpu_race resnet50-b1`.

It prints the median milliseconds of a call and the wait for it, as each engine's become known.
"""

import json
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lowering import assert_agrees, lower
from lowering.debug.timing import now
from tools import race

MODELS: dict[str, Callable[[int], race.Workload]] = {
    "resnet50": lambda batch: race.vision("torchvision", "resnet50", batch),
    "vit_b_16": lambda batch: race.vision("torchvision", "vit_b_16", batch),
    "bert": lambda batch: race.text("bert", 64, batch),
    "gpt2": lambda batch: race.text("gpt2", 64, batch),
}


def milliseconds(engine: Any, calls: list[Any]) -> float:
    """The calls take turns, so that no engine can read its input from a fixed address."""
    times = []
    for inputs in calls * 40:
        start = now()
        engine(*inputs)
        times.append(1e3 * (now() - start))
    return statistics.median(times[len(times) // 4 :])


def note(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


@torch.no_grad()
def measure(workload: race.Workload, device: str) -> None:
    model, draw = workload
    model = model.to(device).half()
    calls = [
        tuple(x.to(device, torch.float16 if x.is_floating_point() else None) for x in draw())
        for _ in range(3)
    ]
    note(eager=milliseconds(model, calls))
    fast = lower(model, calls[0], backend="cuda", fallback=False)
    note(acc=milliseconds(fast, calls))
    assert_agrees(model, fast, calls)  # these are replays
    note(compile=milliseconds(torch.compile(model, mode="reduce-overhead"), calls))


if __name__ == "__main__":
    warnings.filterwarnings("error", "the call runs without a CUDA graph")
    note(gpu=torch.cuda.get_device_name(), torch=str(torch.__version__))
    name, batch = sys.argv[1].rsplit("-b", 1)
    measure(MODELS[name](int(batch)), "cuda")
