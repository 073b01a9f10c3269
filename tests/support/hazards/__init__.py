"""Ordinary model code that tracers and compilers get wrong. See hazard_harness.py."""

from tests.support.hazard_harness import cases_in
from tests.support.hazards import capturing, optimizing

CASES = [each for module in (capturing, optimizing) for each in cases_in(module)]
