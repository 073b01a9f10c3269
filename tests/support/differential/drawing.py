"""From a seed to a program.

A program is run in eager as it is drawn, on all its calls at once. So a new input can be given the
size that an op needs on each call, or on all but one.
"""

import functools
import math
import random
from dataclasses import dataclass

import torch

from tests.support.differential.forms import FORMS
from tests.support.differential.programs import CALLS, GLOBALS, Input, Program
from tests.support.differential.table import Flaw

DTYPES = {
    "f": torch.float32,
    "d": torch.float64,
    "l": torch.int64,
    "i": torch.int32,
    "b": torch.bool,
}
_SYMBOLS = "nmk"
_MOST_ELEMENTS = 20_000
_LARGE = 1000  # sums of numbers past this are not exact, and hide their smaller terms
_TRIES = 30


@dataclass(frozen=True)
class Value:
    """A tensor of the program. In a form, `x[1]` is the source text of one of its sizes."""

    text: str
    shapes: list  # on each call that eager has not failed on
    dtype: torch.dtype
    flaws: Flaw

    def __str__(self):
        return self.text

    def __getitem__(self, dim):
        return f"{self}.shape[{dim}]"

    @property
    def rank(self):
        return len(self.shapes[0])

    @property
    def shape(self):
        return [self[dim] for dim in range(self.rank)]

    @property
    def kind(self):
        return next((kind for kind, dtype in DTYPES.items() if dtype == self.dtype), "?")

    def shape_with(self, dim, size):
        return [size if at == dim % self.rank else each for at, each in enumerate(self.shape)]

    def is_fixed(self, dim):
        return len({shape[dim:][:1] for shape in self.shapes}) == 1  # a squeeze's rank may vary


class _UnsuitableError(Exception):
    """The statement being drawn is not wanted."""


class _Draw:
    """The methods whose names have no underscore are what forms may call."""

    def __init__(self, seed):
        self._chance = chance = random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._ranges, self._sizes = {}, {}
        for name in _SYMBOLS:
            low, high = self.pick(1, 1, 1, 1, 2), self.pick(4, 6, 9, 19, 34)
            sample = self.pick(low, low, 2, 3, 4, high, chance.randint(low, high))
            mixed = [self.pick(low, 2, 3, high, chance.randint(low, high)) for _ in range(3)]
            beyond = self.pick(low, high, high + 1)
            self._sizes[name] = [sample, sample, low, 2, high, *mixed, beyond]
            self._ranges[name] = low, self.pick(high, high, math.inf)
        self._scopes = {
            call: GLOBALS | {name: sizes[call] for name, sizes in self._sizes.items()}
            for call in range(CALLS)
        }
        self._inputs, self._weights, self._values, self._lines = [], {}, [], []
        self._needed = set()  # the lines whose results must be returned
        self._slack = 0

    def _program(self, first):
        forms = self._chance.choices(FORMS, [f.weight for f in FORMS], k=self.pick(0, 1, 1, 2, 3))
        forms.insert(self._chance.randint(0, len(forms)), first)
        for form in forms:
            # Now and then the sample itself is invalid, which `lower` must not overlook.
            may_fail = form is forms[-1] and form is not first and self._often(0.1)
            tries = range(_TRIES**2 if form is first else _TRIES)
            if any(self._try(form, may_fail) for _ in tries) and form is first:
                self._needed.add(len(self._lines) - 1)
            if 0 not in self._scopes:
                break
        returned = [f"v{at}" for at in range(len(self._lines)) if self._is_returned(at)]
        head = f"def run({', '.join(f'a{at}' for at in range(len(self._inputs)))}):"
        source = "\n    ".join([head, *self._lines, f"return [{', '.join(returned)}]"]) + "\n"
        return Program(source, self._inputs, self._weights, self._ranges, self._slack)

    def _is_returned(self, at):
        if at == len(self._lines) - 1 or at in self._needed:
            return True
        is_read = any(f"v{at}" in line for line in self._lines[at + 1 :])
        return self._often(0.2 if is_read else 0.8)

    def _try(self, form, may_fail):
        saved = list(self._inputs), dict(self._weights), dict(self._ranges), dict(self._sizes)
        self._form, self._operands, name = form, [], f"v{len(self._lines)}"
        calls = len(self._scopes)
        try:
            line = self._written(form, name)
            self._run(line, name, may_fail)
        except _UnsuitableError:
            self._inputs, self._weights, self._ranges, self._sizes = saved
            return False
        # A bad index must fail even where nothing reads the result. Any other op is then dropped,
        # with its errors, as limits.md says.
        if len(self._scopes) < calls and "index(" not in form.text:
            self._needed.add(len(self._lines))
        self._lines.append(line)
        self._slack = max(self._slack, form.slack)
        if 0 in self._scopes and isinstance(self._scopes[0][name], torch.Tensor) and not form.slack:
            inherited = (operand.flaws & ~Flaw.SPECIAL for operand in self._operands)
            self._values.append(
                self._value(name, functools.reduce(Flaw.__or__, inherited, form.adds))
            )
        return True

    def _written(self, form, name):
        x = self.operand(form.kinds, *form.ranks, fixed=form.fixed)
        dims = [*self.shuffled(x.rank), 0, 0]
        d, e = (dim - self.pick(0, x.rank) for dim in dims[:2])
        names = {each: getattr(self, each) for each in dir(self) if not each.startswith("_")}
        return eval(form.code, {**names, "x": x, "y": name, "d": d, "e": e})

    def _run(self, line, name, may_fail):
        code, failed = compile(line, "<form>", "exec"), []
        for call, scope in self._scopes.items():
            try:
                exec(code, scope)
            except Exception:
                if call == 0 and not may_fail:
                    raise _UnsuitableError from None
                failed.append(call)
            else:
                # torch lets an empty tensor be expanded to a negative size.
                shape = getattr(scope[name], "shape", ())
                if math.prod(shape) > _MOST_ELEMENTS or min(shape, default=0) < 0:
                    raise _UnsuitableError
        for call in failed:
            del self._scopes[call]

    def _value(self, text, flaws):
        tensors = self._evaluate(text).values()
        dtype = next(iter(tensors)).dtype
        if not dtype.is_floating_point:
            flaws &= ~Flaw.ZERO
        if dtype in DTYPES.values() and not all(
            (t.abs() < _LARGE).all() for t in tensors if t.dtype != torch.bool
        ):
            flaws |= Flaw.SPECIAL
        return Value(text, [tuple(tensor.shape) for tensor in tensors], dtype, flaws)

    def _evaluate(self, text):
        code = compile(str(text), "<form>", "eval")
        try:
            return {call: eval(code, scope) for call, scope in self._scopes.items()}
        except (IndexError, ZeroDivisionError):
            raise _UnsuitableError from None

    def _often(self, share):
        return self._chance.random() < share

    def _dim(self, size):
        """(the name of a dynamic dim or None, its size on each call, cells to slice off)."""
        known = {call: max(n, 0) for call, n in self._evaluate(size).items()}
        if len(set(known.values())) == 1:
            return None, [known[0]] * CALLS, 0
        spare = int(0 in known.values())  # no dynamic dim can be 0, but a slice of it can
        for name, sizes in self._sizes.items():
            is_equal = all(sizes[call] == n + spare for call, n in known.items())
            if is_equal and (size in (name, f"{name} - 1") or self._often(0.8)):
                return name, sizes, spare
        name, sizes = f"s{len(self._sizes)}", [known.get(c, 1) + spare for c in range(CALLS)]
        misfit = self._chance.randrange(2, CALLS)
        sizes[misfit] = max(self.pick(1, sizes[misfit] - 1, sizes[misfit] + 1), 1)
        self._sizes[name], self._ranges[name] = sizes, (1, math.inf)
        return name, sizes, spare

    def _input(self, shape, fill, *, is_boxed=False):
        """`fill(call, shape)` gives its elements."""
        dims = [self._dim(size) for size in shape]
        shapes = [[sizes[call] for _, sizes, _ in dims] for call in range(CALLS)]
        if max(map(math.prod, shapes)) > _MOST_ELEMENTS:
            raise _UnsuitableError
        tensors = [fill(call, shape) for call, shape in enumerate(shapes)]
        if len(shape) > 1 and self._often(0.15):
            tensors = [t.transpose(0, -1).contiguous().transpose(0, -1) for t in tensors]
        named = {at: name for at, (name, _, _) in enumerate(dims) if name}
        text = f"a{len(self._inputs)}"
        self._inputs.append(Input(tensors, named, is_boxed))
        for call, scope in self._scopes.items():
            scope[text] = self._inputs[-1].argument(call)
        text += ".value" * is_boxed
        if any(spare for _, _, spare in dims):
            text += f"[{', '.join('1:' if spare else ':' for _, _, spare in dims)}]"
        self._operands.append(self._value(text, Flaw.NONE))
        return self._operands[-1]

    def _numbers(self, kind, shape, low=-6, high=7):
        """Halves or whole numbers, with which reordered arithmetic is exact."""
        low, high = (0, 2) if kind == "b" else (low, high)
        numbers = torch.randint(low, high, shape, generator=self._generator).to(DTYPES[kind])
        return numbers / 2 if kind in "fd" else numbers

    def _reused(self, suits):
        found = [v for v in self._values if not v.flaws & ~self._form.bears and suits(v)]
        if not found or self._often(0.1):
            return None
        self._operands.append(self.pick(found[-1], *found))
        return self._operands[-1]

    def pick(self, *options):
        return self._chance.choice(options)

    def flag(self):
        return self._often(0.5)

    def several(self, count, *options):
        return f"({''.join(f'{self.pick(*options)}, ' for _ in range(count))})"

    def shuffled(self, count):
        return tuple(self._chance.sample(range(count), count))

    def free(self):
        """A size for a new input."""
        name = self.pick(*_SYMBOLS)
        return self.pick(
            *[name] * 9, *[f"{name} - 1"] * 3, 1, 1, 2, 2, 3, 4, 5, 17, self.pick(0, 6)
        )

    def size(self):
        """A number for an argument, which may be computed from a size and change its sign."""
        tensors = [value for value in (*self._operands, *self._values) if value.rank]
        if not tensors or self._often(0.35):
            return self.pick(-3, -2, -1, 0, 0, 1, 1, 2, 2, 3, 5)
        value = self.pick(*tensors)
        size = value[self._chance.randrange(value.rank)]
        spelling = ("{}", "{}", "({} - 1)", "({} - 3)", "-{}", "(4 - {})", "({} // 2)", "({} % 3)")
        return self.pick(*spelling).format(size)

    def sizes(self, count):
        return f"({''.join(f'{self.size()}, ' for _ in range(count))})"

    def operand(self, kinds, *ranks, fixed=()):
        """An earlier result or a new input. The dims in `fixed` are not dynamic."""
        found = self._reused(
            lambda v: v.kind in kinds and v.rank in ranks and all(map(v.is_fixed, fixed))
        )
        shape = [self.free() for _ in range(self.pick(*ranks))]
        for dim in fixed:
            shape[dim] = self.pick(1, 2, 3, 4, 4, 6, 18)
        return found or self.new(self.pick(*kinds), *shape)

    def new(self, kind, *shape, is_boxed=False):
        is_special = kind in "fd" and Flaw.SPECIAL in self._form.bears and self._often(0.15)

        def fill(call, shape):
            tensor = self._numbers(kind, shape)
            for value in (math.nan, math.inf, -math.inf) if is_special and tensor.numel() else ():
                tensor.view(-1)[self._chance.randrange(tensor.numel())] = self.pick(value, 0)
            return tensor

        return self._input(shape, fill, is_boxed=is_boxed)

    def like(self, x, kinds=None):
        """An operand that broadcasts to `x`."""

        def fits(other):
            pairs = zip(other.shapes[0][::-1], x.shapes[0][::-1], strict=False)
            return other.rank <= x.rank and all(mine in (1, its) for mine, its in pairs)

        kinds = kinds or x.kind
        shape = [self.pick(size, size, size, 1) for size in x.shape[self.pick(0, 0, 1, 2) :]]
        found = self._reused(lambda other: other.kind in kinds and fits(other))
        return found or self.new(self.pick(*kinds), *shape)

    def index(self, bound, *shape, wraps=False, kind="l"):
        """Positions in a dim of size `bound`. On one call, one may be just outside it."""
        bounds, bad = self._evaluate(bound), self._chance.randrange(1, 2 * CALLS)

        def fill(call, shape):
            high = max(bounds.get(call, 1), 1)
            tensor = self._numbers(kind, shape, -high if wraps else 0, high)
            if call == bad and tensor.numel():
                tensor.view(-1)[-1] = self.pick(high, -high - 1 if wraps else -1)
            return tensor

        return self._input(shape, fill)

    def offsets(self, bound):
        """Rising from 0 to at most `bound`."""
        bounds = self._evaluate(bound)

        def fill(call, shape):
            starts = self._numbers("l", shape, 0, bounds.get(call, 0) + 1).sort().values
            return starts * (torch.arange(len(starts)) > 0)

        return self._input([self.pick(*_SYMBOLS, 1, 3)], fill)

    def w(self, *shape, low=-6):
        """A weight, with the sizes that the sample has."""
        name, sizes = f"w{len(self._weights)}", [self._evaluate(size)[0] for size in shape]
        if min(sizes, default=0) < 0:
            raise _UnsuitableError
        self._weights[name] = self._numbers("f", sizes, low)
        for scope in self._scopes.values():
            scope[name] = self._weights[name]
        return name

    def held(self, *shape):
        """A weight, or now and then an input in its place."""
        return self.w(*shape) if self._often(0.75) else self.new("f", *shape)

    def maybe(self, *shape):
        return self.held(*shape) if self._often(0.7) else None


@torch.no_grad()
def draw(seed):
    """Consecutive seeds take the forms in turn, so any `len(FORMS)` of them have every one."""
    return _Draw(seed)._program(FORMS[seed % len(FORMS)])
