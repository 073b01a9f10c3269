"""Calls of a model, as users spell them for calibration and for the debugging tools."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch import Tensor

from acc.errors import UsageError
from acc.ir import structure
from acc.ir.source import Source
from lowering.runtime.stamps import sampled_words
from lowering.runtime.verify import Call

MAX_DRAWN = 10_000  # calls from an iterator, which cannot say how many it has


def one_call(inputs: Any, kwargs: Mapping[str, Any] | None) -> Call:
    """From a call spelled as `lower`'s sample is."""
    if not isinstance(inputs, Tensor | list | tuple) or not isinstance(kwargs, Mapping | None):
        raise UsageError(
            f"the inputs are a {type(inputs).__name__}, and kwargs a {type(kwargs).__name__}",
            Source.of_caller(),
            "pass a list of positional arguments, and a dict of keyword arguments as kwargs",
        )
    return [inputs] if isinstance(inputs, Tensor) else list(inputs), dict(kwargs or {})


def several_calls(inputs: Any, purpose: str = "compare") -> list[Call]:
    """From a list of calls, as `compare` takes them."""
    hint = "pass a list of calls: [x1, x2], [(x, mask)] or [{'input_ids': ids}]"
    calls = [inputs] if isinstance(inputs, Tensor | Mapping) else inputs
    most = None if isinstance(calls, Sized) else MAX_DRAWN + 1
    is_listed = hasattr(calls, "__iter__") and not isinstance(calls, str)
    if not (is_listed and (calls := _drawn(itertools.islice(calls, most)))):
        raise UsageError(f"there are no inputs to {purpose} on", Source.of_caller(), hint)
    if len(calls) == most:
        what = f"there are over {MAX_DRAWN} calls to {purpose} on, and they may have no end"
        raise UsageError(what, Source.of_caller(), "pass a list of some of them")
    found: list[Call] = []
    for call in calls:
        match call:
            case Tensor():
                found.append(([call], {}))
            case Mapping():
                found.append(([], dict(call)))
            case (list() | tuple() as args, Mapping() as kwargs):
                found.append((list(args), dict(kwargs)))
            case list() | tuple():
                found.append((list(call), {}))
            case _:
                raise UsageError(f"a call is a {type(call).__name__}", Source.of_caller(), hint)
    return found


def _drawn(calls: Iterable[Any]) -> list[Any]:
    """A loader that fills one buffer again and again would leave them all alike."""

    def words(call: Any) -> list[list[bytes]]:
        return list(map(sampled_words, structure.tensors_in(call)))

    drawn = [(call, words(call)) for call in calls]
    if any(words(call) != then for call, then in drawn):
        what = "the iterator overwrote a call when it made a later one"
        raise UsageError(what, Source.of_caller(), "have it yield clones of its tensors")
    return [call for call, _ in drawn]
