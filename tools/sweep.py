"""Compare the models of torchvision, timm and transformers with eager.

    python -m tools.sweep [torchvision] [timm] [transformers] [-k PART,PART] [--optimize] [--each]

Each model is traced, and compared on inputs other than its sample. A detector, whose Python code
branches on how many boxes survive, may answer those with a guard error; it is then compared on its
sample, and counted apart. With `--optimize`, each goes through `optimize` on cpu at three sizes of
input, and its share of native arithmetic is measured on a further call. One whose random weights
amplify rounding, so that changing their last bits moves eager about as far as we are from it, is
counted apart as unstable. A model that eager itself cannot build or run from a small default
configuration is skipped.
"""

import argparse
import copy
import importlib
import math
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from acc import acc_tracer
from acc.errors import GuardError
from acc.ir import structure
from lowering import optimize, restore, stats
from tools.library_models import LIBRARIES, Built, Call, Draw

TOLERANCE = 1e-3  # of an output's largest value
NUDGE = 2e-7  # of each weight: its last bit or two
AMPLIFIED = 10  # times what the nudge does to eager
MOSTLY = 0.9
SIZES = [(1, 0), (2, -1), (1, 1)]  # the batch, and the steps from the usual size
BATCHES = [(1, 0), (2, 0), (3, 0)]  # for a model that takes one size alone


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    native: float = 0.0  # the share of the arithmetic


def error(expected: Any, actual: Any) -> float:
    want, got = structure.tensors_in(expected), structure.tensors_in(actual)
    if [(t.shape, t.dtype) for t in want] != [(t.shape, t.dtype) for t in got]:
        return math.inf
    return max((gap(a, b) for a, b in zip(want, got, strict=True) if a.numel()), default=0.0)


def gap(a: Tensor, b: Tensor) -> float:
    if not torch.equal(a.isfinite(), b.isfinite()):
        return math.inf
    a, b = (t.double().nan_to_num(0, 0, 0) for t in (a, b))
    return float((a - b).abs().max() / (a.abs().max() + 1e-30))


def calibrate(model: nn.Module, call: Call) -> None:
    """Scale each batch norm to its input. With fresh statistics activations vanish, any output is
    close to any other, and a detector's scores all tie."""

    def fit(norm: Any, args: tuple[Tensor, ...]) -> None:
        norm.running_var.fill_(args[0].square().mean().clamp(min=1e-6))

    twin = copy.deepcopy(model)  # so that the model's lazy caches stay empty
    norms = [m for m in twin.modules() if getattr(m, "running_var", None) is not None]
    for norm in norms:
        norm.register_forward_pre_hook(fit)
    if norms:
        seeded(twin, call)
        model.load_state_dict(twin.state_dict())


def seeded(function: Callable[..., Any], call: Call) -> Any:
    torch.manual_seed(1)
    np.random.seed(1)
    args, kwargs = copy.deepcopy(call)
    return function(*args, **kwargs)


def arithmetic(function: Callable[..., Any], call: Call) -> tuple[Any, int]:
    """A call's result, and the multiply-adds of the products and convolutions that torch ran."""
    with torch.profiler.profile(record_shapes=True) as profile:
        result = seeded(function, call)
    events = profile.profiler.kineto_results.events()
    return result, sum(multiply_adds(e.name(), e.shapes, e.concrete_inputs) for e in events)


def multiply_adds(name: str, shapes: Callable[[], Any], values: Callable[[], Any]) -> int:
    match name.removeprefix("aten::"):
        case "mm" | "bmm":
            return math.prod(shapes()[0]) * shapes()[1][-1]
        case "addmm" | "baddbmm" | "_addmm_activation":
            return math.prod(shapes()[1]) * shapes()[2][-1]
        case "convolution":
            (batch, _, *sides), weight, *_ = shapes()
            stride = 1 if values()[6] else math.prod(values()[3])
            return batch * math.prod(sides) * math.prod(weight) // stride
        case "_scaled_dot_product_flash_attention_for_cpu":
            return 2 * math.prod(shapes()[0]) * shapes()[1][-2]
        case "mkldnn_rnn_layer":
            return math.prod(shapes()[0][:-1]) * sum(map(math.prod, shapes()[1:3]))
    return 0


def prepared(build: Callable[[], Built]) -> Built:
    torch.manual_seed(0)
    model, draw = build()
    for parameter in model.eval().parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.normal_(0, 0.02)  # a zero scale or head would hide any fault
    calibrate(model, draw())
    return model, draw


def refused(failure: Exception) -> Outcome:
    return Outcome("refused", f"{type(failure).__name__}: {' '.join(str(failure).split())[:400]}")


def judge_trace(build: Callable[[], Built]) -> Outcome:
    try:
        model, draw = prepared(build)
        sample, other = draw(), draw()
        twin = copy.deepcopy(model)  # so that the model's lazy caches stay empty
        expected = seeded(twin, other)
    except Exception:
        return Outcome("skipped")
    outcome = Outcome("ok")
    try:
        traced = acc_tracer.trace(model, list(sample[0]), sample_kwargs=sample[1])
        try:
            actual = seeded(traced, other)
        except GuardError as failure:
            outcome = Outcome("guarded", str(failure.at))
            expected, actual = seeded(twin, sample), seeded(traced, sample)
    except Exception as failure:
        return refused(failure)
    worst = error(expected, actual)
    return outcome if worst <= TOLERANCE else Outcome("WRONG", f"error {worst:.1e}")


def eager_runs(model: nn.Module, draw: Draw) -> list[tuple[Call, Any, int]]:
    """Each call with its result and its arithmetic, for the first sizes that the model takes."""
    for sizes in (SIZES, BATCHES):
        twin = copy.deepcopy(model)
        try:
            return [(call := draw(*size), *arithmetic(twin, call)) for size in sizes]
        except Exception:
            continue
    return [(call := draw(), *arithmetic(twin, call)) for _ in BATCHES]


def judge_optimize(build: Callable[[], Built]) -> Outcome:
    try:
        model, draw = prepared(build)
        runs = eager_runs(model, draw)
    except Exception:
        return Outcome("skipped")
    try:
        optimize(model, backend="cpu")
        errors = [error(expected, seeded(model, call)) for call, expected, _ in runs]
        call, _, whole = runs[-1]
        native = 1 - arithmetic(model, call)[1] / max(whole, 1)
    except Exception as failure:
        return refused(failure)
    found, worst = stats(model), max(errors)
    reasons = [why for module in found.modules for _, why, _ in module.reasons]
    reasons += [
        f"{op.op}: {op.reason}" for m in found.modules for r in m.reports for op in r.fallbacks
    ]
    why = "; ".join(" ".join(reason.split())[:160] for reason in list(dict.fromkeys(reasons))[:3])
    detail = f"{native:.0%} native, {found.builds} builds, error {worst:.0e}. {why}"
    if worst <= TOLERANCE:
        return Outcome("ok", detail, native)
    suspects = [(gap, *run[:2]) for gap, run in zip(errors, runs, strict=True) if gap > TOLERANCE]
    noises = [(gap, rounding(restore(model), call, expected)) for gap, call, expected in suspects]
    is_noise = all(gap <= AMPLIFIED * noise for gap, noise in noises)
    detail += f" A nudge moves eager by {min(noise for _, noise in noises):.0e}."
    return Outcome("unstable" if is_noise else "WRONG", detail, native)


def rounding(model: nn.Module, call: Call, expected: Any) -> float:
    """How far eager's own result moves when its weights are rounded another way."""
    moves = []
    for seed in range(3):
        twin, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
        for weight in filter(Tensor.is_floating_point, twin.parameters()):
            weight.mul_(1 + NUDGE * torch.randn(weight.shape, generator=generator))
        moves.append(error(expected, seeded(twin, call)))
    return max(moves)


def apart(judge: Callable[[Any], Outcome], build: Callable[[], Built]) -> Outcome:
    """In a process of its own, so that neither memory nor a crash carries over."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(torch.no_grad()(judge)(build)))
    child.start()
    child.join()
    return Outcome("CRASHED", f"exit {child.exitcode}") if results.empty() else results.get()


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the libraries' models with eager.")
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES), metavar="LIBRARY")
    parser.add_argument("-k", default="", metavar="A,B", help="parts of model names")
    parser.add_argument(
        "--part", default="1/1", help="such as 2/3: every third model, from the second"
    )
    parser.add_argument("--optimize", action="store_true", help="optimize them, and not just trace")
    parser.add_argument("--each", action="store_true", help="print a line for every model")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a forked child has no others
    importlib.import_module("lowering.backends.cpu").backend.check_available()  # once, for all
    judge, failures = judge_optimize if options.optimize else judge_trace, 0
    for library in options.libraries:
        count: Counter[str] = Counter()
        for name, build in list(LIBRARIES[library]())[part - 1 :: parts]:
            if not any(piece in name for piece in options.k.split(",")):
                continue
            start = time.perf_counter()
            verdict, detail, native = apart(judge, build)
            count.update([verdict, *["native"] * (native > MOSTLY)])
            is_plain = verdict == "ok" and (native > MOSTLY or not options.optimize)
            if options.each or not (is_plain or verdict == "skipped"):
                seconds = time.perf_counter() - start
                print(f"{verdict:7} {library}/{name} ({seconds:.0f} s): {detail}", flush=True)
        verdicts = ("ok", "guarded", "unstable", "refused", "WRONG", "CRASHED", "skipped")
        summary = ", ".join(f"{count[verdict]} {verdict.lower()}" for verdict in verdicts)
        mostly = f"; {count['native']} over {MOSTLY:.0%} native" if options.optimize else ""
        print(f"{library}: {summary}{mostly}", flush=True)
        failures += count["WRONG"] + count["CRASHED"] + count["refused"] * options.optimize
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
