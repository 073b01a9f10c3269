"""Measure exported libraries: ResNet-50 beside its lowered module, and DistilBERT's first answer
beside ONNX Runtime's.

python -m tools.race_export
"""

import contextlib
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers

from lowering import lower
from lowering.debug.timing import median_seconds
from tools import race

LENGTH, ROUNDS = 32, 9
# Each runs in a fresh process, in the folder of its files. Its peak of memory ends its output.
FIRST_ANSWERS = {
    "acc": """
import distilbert
(answer,) = distilbert.Model(threads={threads})(ids).values()
""",
    "ONNX Runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {threads}
session = onnxruntime.InferenceSession("model.onnx", options)
(answer,) = session.run(None, {{session.get_inputs()[0].name: ids}})
""",
}
SCRIPT = """
import numpy, os
ids = numpy.arange(1000, 1000 + {length})[None]
{answer}
peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print(abs(answer).mean(), peak, flush=True)
os._exit(0)
"""
Timed = Callable[[], contextlib.AbstractContextManager[Any]]


def resnet(folder: Path, timed: Timed) -> None:
    image = torch.randn(1, 3, 224, 224)
    lowered = lower(torchvision.models.resnet50().eval(), image)
    lowered.export(folder / "resnet")
    sys.path.insert(0, str(folder / "resnet"))
    served = importlib.import_module("resnet").Model(threads=torch.get_num_threads())
    calls = [lambda: lowered(image), lambda: served(image.numpy())]
    torch.testing.assert_close(torch.from_numpy(calls[1]()["output"]), calls[0]())
    with timed():
        module, library = median_seconds(calls, ([], {}), 10)
    size = (folder / "resnet" / "libresnet.so").stat().st_size
    print(
        f"ResNet-50: the library has {size:,} bytes, and takes {1e3 * library:.1f} ms, "
        f"which is {library / module:.3f} of the lowered module's time"
    )


def distilbert(folder: Path, timed: Timed) -> None:
    model = transformers.DistilBertModel(transformers.DistilBertConfig()).eval()
    ids, folder = torch.ones(1, LENGTH, dtype=torch.long), folder / "distilbert"
    lower(model, ids, dynamic_shapes=True).export(folder)
    race.export_onnx(model, (ids,), str(folder))
    os.sync()
    expected = float(model(torch.arange(1000, 1000 + LENGTH)[None])[0].abs().mean())
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in FIRST_ANSWERS}
    with timed():
        for name, answer in [*FIRST_ANSWERS.items()] * ROUNDS:
            script = SCRIPT.format(
                length=LENGTH, answer=answer.format(threads=torch.get_num_threads())
            )
            start = time.perf_counter()
            mean, peak = subprocess.check_output([sys.executable, "-c", script], cwd=folder).split()
            runs[name].append((time.perf_counter() - start, int(peak) * 1024 / 1e6))
            assert abs(float(mean) / expected - 1) < 1e-4, f"{name} is wrong"
    for name, each in runs.items():
        seconds, megabytes = map(statistics.median, zip(*each, strict=True))
        print(f"DistilBERT's first answer, by {name}: {seconds:.2f} s, {megabytes:.0f} MB")


@torch.no_grad()
def main(timed: Timed = contextlib.nullcontext) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        resnet(Path(folder), timed)
        distilbert(Path(folder), timed)


if __name__ == "__main__":
    main()
