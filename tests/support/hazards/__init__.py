"""Ordinary model code that tracers and compilers get wrong. See hazard_harness.py."""

import pytest

from tests.support.hazard_harness import cases_in
from tests.support.hazards import aliasing, capturing, decisions, optimizing, state

_THEMES = (capturing, optimizing, aliasing, state, decisions)
CASES = [each for module in _THEMES for each in cases_in(module)]
PARAMETERS = [pytest.param(each, id=each.name) for each in CASES]
