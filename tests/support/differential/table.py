"""The table of forms, each of which is a kind of statement.

A form is the text of an f-string. It may call the public methods of `drawing._Draw`, and has `x`,
its first operand, `d` and `e`, two of the dims of that, and `y`, the name of its result. Forms may
draw arguments that eager rejects: such a statement is drawn again.
"""

import enum
import functools
from dataclasses import dataclass


class Flaw(enum.Flag):
    """How a value may rightly differ from eager's, or be unfit for some ops. An op that would
    magnify a flaw, as `floor` does a rounding error, is never given a value with it."""

    NONE = 0
    ZERO = enum.auto()  # the sign of a zero is not certain
    ROUNDED = enum.auto()
    SPECIAL = enum.auto()  # it has NaN, infinity or large numbers


ZERO, ROUNDED, SPECIAL = Flaw.ZERO, Flaw.ZERO | Flaw.ROUNDED, Flaw.SPECIAL


@dataclass(frozen=True)
class Form:
    text: str
    kinds: str = "fffffffllbid"  # the dtypes of `x`, as in `drawing.DTYPES`
    ranks: tuple = (1, 2, 2, 3, 3, 4)
    fixed: tuple = ()  # the dims of `x` that a weight must fit
    bears: Flaw = ROUNDED | SPECIAL
    adds: Flaw = ZERO
    slack: float = 0  # the step of a quantized result
    weight: float = 1  # how often it joins other forms

    @functools.cached_property
    def code(self):
        statement = self.text if "{y}" in self.text else f"{{y}} = {self.text}"
        return compile(f'f"""{statement}"""', "<form>", "eval")


FORMS = []


def forms(*texts, names="_", **options):
    """Each `@` in a text stands for each of `names` in turn."""
    options.setdefault("weight", 1 / len(names.split()) ** 0.5)
    FORMS.extend(Form(text.replace("@", n), **options) for text in texts for n in names.split())
