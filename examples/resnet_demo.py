"""Optimize a pretrained ResNet-18, and compare it with eager PyTorch."""

import statistics
import time
from collections.abc import Callable

import timm
import torch

from lowering import optimize, stats

MODEL = "resnet18.a1_in1k"


def load() -> torch.nn.Module:
    try:
        model = timm.create_model(MODEL, pretrained=True)
        print(f"model      timm/{MODEL}, pretrained")
    except Exception as error:  # the hub's client has many ways to say that it is offline
        model = timm.create_model(MODEL, zero_init_last=False)
        print(
            f"model      {MODEL} with RANDOM weights: the download failed ({type(error).__name__})"
        )
    return model.eval()


def milliseconds(model: Callable[[torch.Tensor], object], image: torch.Tensor) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        model(image)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    model, image = load(), torch.randn(1, 3, 224, 224)
    expected, eager = model(image), milliseconds(model, image)

    model = optimize(model)

    start = time.perf_counter()
    actual = model(image)
    print(f"built      in {time.perf_counter() - start:.1f} s, on the first call")
    error = float((actual - expected).norm() / expected.norm())
    same = torch.equal(actual.topk(5).indices, expected.topk(5).indices)
    print(
        f"agreement  relative error {error:.1e}; the top 5 classes {'match' if same else 'differ'}"
    )

    fast = milliseconds(model, image)
    print(f"eager      {eager:.1f} ms")
    print(f"acc        {fast:.1f} ms ({eager / fast:.1f}x, {torch.get_num_threads()} threads)")
    print(f"stats      {stats(model)}")
    if not error < 1e-4:
        raise SystemExit("acc disagrees with eager")


if __name__ == "__main__":
    main()
