"""`generate` gives eager's tokens, natively, and soon stops building."""

import copy

import pytest

from lowering import optimize
from tests.support import generation


@pytest.mark.parametrize(("family", "way"), [("llama", "beams"), ("t5", "sampling")])
def test_generate(family, way):
    eager = generation.model_of(family)
    model = optimize(copy.deepcopy(eager))
    builds = generation.builds_after(eager, model, way, (4, 9, 5, 12, 3))
    assert generation.is_all_native(model)
    assert builds[-1] == builds[1]


def test_a_window_that_fills_costs_a_build_for_each_of_its_states():
    eager = generation.model_of("gemma2")
    model = optimize(copy.deepcopy(eager))
    assert generation.builds_after(eager, model, "padded", (5, 9, 7, 12)) == [3, 4, 4, 4]
    assert generation.is_all_native(model)
