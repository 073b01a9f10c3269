"""The zoo in half precision: each model's distance from float32, beside half-precision eager's.

python -m tests.support.half_zoo [--dtype float16] [--backend NAME] [-k PART,PART]
"""

import argparse
import copy
import statistics
import sys
import warnings

import torch

from acc.ir import structure
from lowering import lower
from tests.support import zoo

ALLOWED = 1.25  # times eager's error. Two roundings of one model differ by about that
ENOUGH = 100  # values to measure an error on


def cast(call, dtype):
    def leaf(x):
        return x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    return structure.map_leaves(call, leaf)


def results(model, calls):
    """Each of the model's results, joined over the calls."""
    each = [structure.tensors_in(model(*args, **kwargs)) for args, kwargs in calls]
    return [torch.cat([x.flatten() for x in same]) for same in zip(*each, strict=True)]


def error(expected, actual):
    """The largest of the results' relative distances."""
    pairs = zip(expected, actual, strict=True)
    return max(float((a - b.float()).norm() / a.float().norm()) for a, b in pairs if a.any())


@torch.no_grad()
def errors(name, dtype=torch.bfloat16, **options):
    """(the lowered model's error, eager's), against float32 on the same weights and inputs."""
    model, *sample = zoo.build(name)
    model.to(dtype)
    args, kwargs = cast(sample, dtype)
    lowered = lower(model, args, sample_kwargs=kwargs, fallback=False, **options)
    first = structure.tensors_in(lowered(*args, **kwargs))[0]
    seeds = range(1, 2 + ENOUGH // first.numel())
    calls = [cast(zoo.inputs(name, seed=seed), dtype) for seed in seeds]
    exact = results(copy.deepcopy(model).float(), cast(calls, torch.float32))
    ours, eager = results(lowered, calls), results(model, calls)
    assert [x.dtype for x in ours] == [x.dtype for x in eager]
    return error(exact, ours), error(exact, eager)


def main():
    parser = argparse.ArgumentParser(description="Lower the zoo in half precision.")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("-k", default="", metavar="A,B", help="parts of model names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = [name for name in zoo.names() if any(part in name for part in options.k.split(","))]
    ratios = []
    for name in names:
        try:
            ours, eager = errors(name, getattr(torch, options.dtype), backend=options.backend)
        except Exception as failure:
            print(f"{name:36} {type(failure).__name__}: {' '.join(str(failure).split())[:200]}")
            continue
        ratios.append(ours / eager)
        print(f"{name:36} {ours:.1e}, {ratios[-1]:.2f} times eager's", flush=True)
    close = sum(ratio <= ALLOWED for ratio in ratios)
    print(
        f"{len(ratios)} of {len(names)} lower with no fallback, and {close} are as close as eager;"
        f" median {statistics.median(ratios or [0]):.2f} times its error"
    )
    return int(close < len(names))


if __name__ == "__main__":
    sys.exit(main())
