"""Ordinary model code that tracers and compilers get wrong. See hazard_harness.py."""

import pytest

from tests.support.hazard_harness import cases_in
from tests.support.hazards import aliasing, capturing, decisions, optimizing, state

_THEMES = (capturing, optimizing, aliasing, state, decisions)
CASES = [each for module in _THEMES for each in cases_in(module)]
OPEN_FAULTS = {"fallback_when_a_view_fails_on_strides": "torch's error escapes the model's `try`"}
PARAMETERS = [
    pytest.param(each, id=each.name, marks=[pytest.mark.xfail(reason=why)] if why else [])
    for each in CASES
    for why in [OPEN_FAULTS.get(each.name)]
]
