"""Programs for each way in which the cpu backend writes a loop, at sizes that leave remainders.

`python -m tests.support.loop_nests` runs them in the forms that the tests have no time for.
"""

import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from lowering import assert_agrees, lower
from tests.support import emulation, races, standalone
from tests.support.odd_layers import OddLayers

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _any_of(dtype, *shape):
    if dtype == torch.bool:
        return randn(shape) > 0
    if dtype.is_floating_point:
        return randn(shape).to(dtype)
    return (randint(-(2**63), 2**63 - 1, shape) >> randint(64, shape)).to(dtype)


def integers():
    def arithmetic(a, b):
        divisor = b.where((b != 0) & (b != -1), 3)
        yield from (a * b - a, -a ^ (a & b) | 5, a.abs().minimum(b), a.where(a <= b, b), a == b)
        yield from (a // divisor, a % 7, a.float(), a.long() + 1, a.bool(), a.amax(1), a.sum(0))

    for dtype in INTEGERS:
        yield (lambda a, b: [*arithmetic(a, b)]), _any_of(dtype, 5, 141), _any_of(dtype, 5, 141)
    truths = randn(9, 141) > 2.3, randn(9, 141) > 0
    yield (lambda a, b: (a & ~b, a == b, a < b, a.where(b, ~a))), *truths
    yield (lambda a, b: (a.any(1), b.all(0), a.sum(1))), *truths
    yield (lambda x: (x.long(), (x * 1e12).long(), x.argmax(0), x.argmin(1))), randn(37, 45) * 9
    yield (lambda x: x.tril(2) + torch.arange(45) * torch.arange(37)[:, None]), randn(37, 45)


def strides():
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool):
        yield (lambda x: x.mT.contiguous()), _any_of(dtype, 2, 75, 43)
        yield (lambda x: (x.flip(1), x[:, ::2] * x[:, 1::2], x.roll(5, 1))), _any_of(dtype, 3, 74)
    yield (lambda x, y: x + y.T * x.T), randn(70, 70), randn(70, 70)
    yield (lambda x: (x.permute(2, 0, 1) / 255).contiguous()), _any_of(torch.uint8, 9, 21, 3)
    yield (lambda x: x.exp().permute(1, 2, 0).contiguous()), randn(3, 9, 21)
    for mode in ("reflect", "replicate", "circular"):
        yield (lambda x, mode=mode: F.pad(x, (3, 9, 2, 1), mode)), randn(2, 5, 37)
    yield (lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1)), randn(2, 9, 77)
    yield (lambda x, at: x.gather(1, (at.sigmoid() * 20).long())), randn(5, 21), randn(5, 43)
    yield (lambda x: (x.softmax(1), x.cumsum(0), (x * 9).long().cumsum(0))), randn(43, 3)
    yield (lambda x: (x.cumsum(0), x.cumprod(0), x.int().cumsum(0))), randn(9, 43)


def tables():
    for mode in ("nearest", "bilinear", "bicubic"):
        yield (lambda x, mode=mode: F.interpolate(x, (41, 53), mode=mode)), randn(1, 3, 29, 31)
    image = randn(2, 24, 53, 55).to(memory_format=torch.channels_last)
    yield (lambda x, w: F.group_norm(x, 4, w, w)), image, randn(24)


def stages():
    yield (lambda x: (x.mean(), x.max(), x.argmax(), x.std(), (x > 4).any())), randn(40_003)
    yield (lambda x: (x.log_softmax(1), F.layer_norm(x, x.shape[1:]))), randn(2, 33_001)
    yield (lambda x: (x.mean(0), x.softmax(0), x.min(0), x.var(0))), randn(301, 261)
    yield (lambda x: (x[:, 1:].mean(), x[::2, :, 1:].amax((0, 1)))), randn(19, 1201, 7)


def scatters():
    at = randint(50, (83,))
    yield (lambda x, i, rows: x.index_add(0, i, rows)), randn(50, 45), at, randn(83, 45)
    yield (lambda x, i, rows: x.index_add(1, i, rows)), randn(21, 50, 9), at, randn(21, 83, 9)
    each_its_own = randint(50, (83, 45))  # large enough for several threads
    yield (lambda x, i, y: x.scatter(0, i, y)), randn(50, 45), each_its_own, randn(83, 45)
    for dim in (0, 1):
        given = randn(21, 43), randint(21, (19, 37)), randn(19, 37)
        yield (lambda x, i, y, dim=dim: x.scatter_reduce(dim, i, y, "amax")), *given


def thin_products():
    for left, right in (
        ((35, 301), (301,)),
        ((3, 301), (301, 261)),
        ((33_001,), (33_001,)),
        ((43, 3, 3), (43, 3, 3)),
        ((21, 2), (2, 45)),
    ):
        yield torch.matmul, randn(left) / 9, randn(right)
    yield (lambda a, b: a @ b.T), randn(3, 301) / 9, randn(261, 301)
    yield torch.nn.Linear(77, 1), randn(43, 77)


FAMILIES = (integers, strides, tables, stages, scatters, thin_products)
_PORTABLE, _FATAL = ["cc", "-DACC_PORTABLE_LANES=16", "-O0"], "-fno-sanitize-recover=all"
FORMS = {  # the lanes, the compiler, and what starts its program
    "sanitizers": (16, [*_PORTABLE, "-fsanitize=address,undefined", _FATAL], []),
    "races": (16, [*_PORTABLE, "-fsanitize=thread"], races.launcher()),
    "avx512": (16, ["cc", *emulation.flags("avx512")], []),
    "clang": (8, ["clang", *emulation.flags("avx2")], []),
    "neon": (4, ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
}


def main():
    torch.manual_seed(0)
    model, built = OddLayers(case for family in FAMILIES for case in family()), {}
    for name, (lanes, command, launcher) in FORMS.items():
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
            patches.setenv("ACC_CPU_ISA", f"portable{lanes}")
            if lanes not in built:
                built[lanes] = lower(model, model.inputs, backend="cpu", verify=False)
            options = {"apart": name != "races", "only": ["team.c", "strided.c"]}
            program = standalone.build(built[lanes], Path(folder), command, **options)
            standalone.run_with(patches, *launcher, program, threads=5)
            assert_agrees(model, built[lanes], [model.inputs])
        print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()
