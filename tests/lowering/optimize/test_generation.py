"""`generate` gives eager's tokens, natively, and soon stops building."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from acc import acc_tracer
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


def test_a_thread_generates_while_another_is_in_the_middle_of_a_trace():
    """For a compiler, transformers would keep what each call collects in one global."""
    traced, beside = generation.model_of("llama"), generation.model_of("llama")
    prompt, answers = torch.tensor([[1, 5, 9]]), queue.SimpleQueue()

    def answer():
        options = {"output_hidden_states": True, "return_dict_in_generate": True}
        return beside.generate(prompt, max_new_tokens=2, **options).hidden_states

    def interject(*_):
        with ThreadPoolExecutor(1) as pool:
            answers.put(pool.submit(answer).result())

    expected = answer()
    traced.model.layers[0].self_attn.o_proj.register_forward_hook(interject)
    graph = acc_tracer.trace(traced, [prompt], sample_kwargs={"output_hidden_states": True})
    assert len(graph(prompt, output_hidden_states=True).hidden_states) == 3
    assert_close(answers.get_nowait(), expected)
