"""Random programs over all the ops, with dynamic sizes."""

from dataclasses import replace

import pytest
import torch

from acc import acc_ops
from lowering.backends.cpu.converters import cpu_builder
from lowering.loops import views
from lowering.loops.loop_builder import LoopBuilder
from tests.support.differential import judging
from tests.support.differential.forms import FORMS

# A trace takes a tuple apart, and the passes make their own ops only for a backend that needs them.
IN_NO_GRAPH = {
    "cpu": {"tuple_construct"},
    "onnx": {"tuple_construct", "fused_conv2d", "fused_linear", "whole_conv2d", "whole_linear"},
    "reference": {"tuple_construct", "nms_mask"},
}
ONLY_WITH_A_PRECISION = {
    "rounded_weight",
    *(f"narrow_{op}" for op in ("linear", "conv1d", "conv2d", "embedding", "grouped_mm")),
}


@pytest.mark.parametrize(("turn", "backend"), list(enumerate(IN_NO_GRAPH)))
def test_programs_agree_with_eager_and_few_calls_are_refused(turn, backend, monkeypatch):
    if torch.__version__ < "2.10":  # its oneDNN is wrong on an image narrower than the kernel
        monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    tally, seeds = judging.Tally(), range(turn * len(FORMS), (turn + 1) * len(FORMS))
    while seeds and not tally.failures:
        results = dict(zip(seeds, judging.tallies(seeds, backend), strict=True))
        for each in results.values():
            tally += each
        # A program that is invalid on its sample has no graph, so its form gets another turn.
        seeds = [n + 3 * len(FORMS) for n, each in results.items() if not (each.ops or each.valid)]
    assert not tally.failures, "\n\n".join(f"seed {n}:\n{f}" for n, f in tally.failures.items())
    assert set(acc_ops.__all__) - set(tally.ops) == IN_NO_GRAPH[backend] | ONLY_WITH_A_PRECISION
    assert tally.invalid > tally.programs / 4
    assert tally.refused_share < 0.05, tally


def failures_with(text):
    """Those of 20 programs that have a form with this text, as they are found."""
    at = next(at for at, form in enumerate(FORMS) if text in form.text)
    for tally in judging.tallies(range(at, 20 * len(FORMS), len(FORMS)), "cpu"):
        yield from tally.failures.values()


def test_a_planted_start_that_ignores_the_sizes_is_found(monkeypatch):
    narrowed = views.narrowed

    def frozen(array, dim, start, length):
        return narrowed(array, dim, start if isinstance(start, int) else 0, length)

    monkeypatch.setattr(views, "narrowed", frozen)
    assert "differs" in next(failures_with(".roll("))


def test_a_planted_index_that_is_not_checked_is_found(monkeypatch):
    monkeypatch.setattr(LoopBuilder, "check", lambda *_: None)
    assert "it returns; eager raises" in next(failures_with(".index_select("))


def test_a_planted_write_past_the_end_is_found_and_survived(monkeypatch):
    compile_ = cpu_builder.CpuBuilder.compile

    def shrunk(builder, schedule):
        builder.outputs[:] = [replace(port, shape=(1,), order=(0,)) for port in builder.outputs]
        compile_(builder, schedule)

    monkeypatch.setattr(cpu_builder.CpuBuilder, "compile", shrunk)
    crashes = (each for each in failures_with("torch.neg(") if "it dies of SIGSEGV" in each)
    assert "torch.neg(" in next(crashes)
    assert "torch.neg(" in next(crashes)
