"""Random programs of views, in-place writes, broadcasting, mixed dtypes and NaN.

    python -m tests.support.random_graphs COUNT [BACKEND]

A program is Python source, so that a failure can be read and rerun.
"""

import contextlib
import math
import random
import sys
import warnings

import torch
import torch.nn.functional as F

from acc import acc_tracer, agreement
from lowering import lower
from passes import default_pipeline

DTYPES = [torch.float32] * 4 + [torch.int64, torch.bool, torch.float64]
SHAPES = [(4, 6), (2, 3, 4), (6,), (4, 1), (3, 4), (2, 2, 6), ()]

VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.reshape(-1)",
    "{a}.reshape(2, -1)",
    "{a}.flatten({d})",
    "{a}.unsqueeze({d})",
    "{a}.squeeze()",
    "{a}.contiguous()",
    "{a}.detach()",
    "{a}.to({b}.dtype)",
    "{a}[{i}]",
    "{a}[..., {i}:]",
    "{a}[::2]",
    "{a}[None, ..., {i}]",
    "{a}.narrow({d}, {i}, 1)",
    "{a}.chunk(2, {d})[{i}]",
    "{a}.split(2, {d})[{i}]",
    "{a}.split([1, {a}.shape[0] - 1])[{i}]",
    "{a}.unbind({d})[{i}]",
    "{a}.diagonal()",
    "{a}.expand(2, *{a}.shape)",
]
PURE = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * {b}",
    "{a} * {k}",
    "{k} - {a}",
    "{a} / 4",
    "{a} > {b}",
    "{a} == {k}",
    "{a}.clone()",
    "{a}.relu()",
    "{a}.abs()",
    "{a}.float()",
    "{a}.maximum({b})",
    "{a}.clamp(-1, 2)",
    "{a}.sum({d})",
    "{a}.amax({d}, keepdim=True)",
    "{a}.max({d})[{i}]",
    "{a}.cumsum({d})",
    "{a}.flip({d})",
    "{a}[[1, 0]]",
    "{a}.square()",
    "torch.where({a} > 0, {a}, {b})",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {a}])",
    "torch.zeros_like({a})",
    "torch.arange({a}.shape[{d}])",
    "torch.ones({a}.shape)",
    "F.linear({a}, self.weight, self.bias)",
    "{a} @ self.weight.t()",
    "self.memory * 1",
]
WRITES = [
    "{a}.add_({b})",
    "{a}.mul_({k})",
    "{a}.neg_()",
    "{a}.relu_()",
    "{a}.zero_()",
    "{a}.fill_({k})",
    "{a}.copy_({b})",
    "{a}.masked_fill_({a} > 0, {k})",
    "{a}.index_fill_(0, torch.tensor([0]), {k})",
    "{a} += {k}",
    "{a}[{i}] = {k}",
    "{a}[..., :1] = {b}",
    "{a}[{a} < 0] = {k}",
    "self.memory.add_({a})",
]


def draw(shape, dtype, generator):
    """Small whole numbers, so that reordered arithmetic is exact and comparisons cannot flip."""
    tensor = torch.randint(-3, 4, shape, generator=generator).to(dtype)
    if dtype.is_floating_point and tensor.numel() > 4 and torch.rand((), generator=generator) < 0.4:
        tensor.view(-1)[torch.randint(tensor.numel(), (1,), generator=generator)] = math.nan
    return tensor


class Program(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randint(-2, 3, (4, 6), generator=generator).float())
        self.bias = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("memory", torch.ones(4, 6))
        scope = {"torch": torch, "F": F}
        exec(source, scope)
        self.run, self.source = scope["run"], source
        self.eval()

    def forward(self, v0, v1, v2):
        return self.run(self, v0, v1, v2)


def overlaps(statement, scope, a, b):
    """torch leaves a write undefined if its source overlaps its target, or the target itself."""
    target = scope["self"].memory if statement.startswith("self.") else scope[a]
    source = scope[a] if statement.startswith("self.") else scope[b]
    shared = source.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
    return 0 in target.stride() or (shared and (b in statement or statement.startswith("self.")))


@torch.no_grad()
def generate(seed):
    """(the source, a function from a number to inputs)."""
    chance = random.Random(seed)
    specs = [
        (chance.choice(SHAPES), chance.choice(DTYPES), chance.random() < 0.2) for _ in range(3)
    ]

    def inputs(number):
        generator = torch.Generator().manual_seed(number)
        drawn = [(draw(shape, dtype, generator), turned) for shape, dtype, turned in specs]
        return [x.transpose(0, -1) if turned else x for x, turned in drawn]

    names, lines = ["v0", "v1", "v2"], []
    scope = {"torch": torch, "F": F, "self": Program("run = None")}
    scope |= dict(zip(names, inputs(0), strict=True))
    wanted = chance.randint(4, 14)
    while len(lines) < wanted:
        kind = chance.choice([VIEWS, PURE, PURE, WRITES])
        a, b = chance.choice(names[-4:]), chance.choice(names)
        d, e, i = (chance.randint(-1, 1) for _ in range(3))
        line = chance.choice(kind).format(a=a, b=b, d=d, e=e, i=i, k=chance.choice([2, -1, 0, 0.5]))
        if kind is WRITES and overlaps(line, scope, a, b):
            continue
        line = line if kind is WRITES else f"v{len(names)} = {line}"
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, TypeError):
            continue
        lines.append(line)
        names += [] if kind is WRITES else [f"v{len(names)}"]
    returned = ", ".join(chance.sample(names, min(3, len(names))) + names[-1:])
    body = "".join(f"    {line}\n" for line in [*lines, f"return {returned}"])
    return f"def run(self, v0, v1, v2):\n{body}", inputs


def outcomes(model, call, inputs):
    """Two calls in a row, with the buffer as each left it."""
    results = [
        agreement.outcome(call, inputs(n), {}) | {"memory": model.memory.clone()} for n in (1, 2)
    ]
    return {"calls": results}


@torch.no_grad()
def check(seed, backend=None, device="cpu"):
    """Without a backend, the graph is also compared around every pass."""
    source, drawn = generate(seed)
    eager, model = Program(source).to(device), Program(source).to(device)

    def inputs(number):
        with torch.device("cpu"):
            return [x.to(device) for x in drawn(number)]

    try:
        with contextlib.nullcontext() if str(device) == "cpu" else torch.device(device):
            if backend is None:
                traced = acc_tracer.trace(model, inputs(0))
                compiled = default_pipeline().run(traced, compare_on=inputs(1))
            else:
                compiled = lower(model, inputs(0), backend=backend, verify=False)
            problem = agreement.difference(
                outcomes(eager, eager, inputs), outcomes(model, compiled, inputs)
            )
    except Exception as error:
        raise AssertionError(f"program {seed} failed: {error!r}\n{source}") from error
    assert problem is None, f"program {seed}: {problem}\n{source}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    failures = 0
    for number in range(int(sys.argv[1])):
        try:
            check(number, *sys.argv[2:])
        except AssertionError as failure:
            failures += 1
            print(failure, flush=True)
    print(f"{int(sys.argv[1]) - failures} agree, {failures} differ")
    sys.exit(int(failures > 0))
