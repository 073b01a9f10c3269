"""compare, minimize, profile and write_report."""

import html
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from acc import acc_ops
from acc.errors import UsageError
from lowering import assert_agrees, compare, lower, minimize, optimize, profile, stats, write_report
from tests.support.models import AWKWARD_NAMES, awkwardly_named, image, planted, small_cnn

X = torch.arange(4.0)


@pytest.mark.parametrize(
    ("candidate", "problem"),
    [
        (lambda x: [x, x.long()], "is a list, not a tuple"),
        (lambda x: (x,), "has the entries"),
        (lambda x: (x.double(), x.long()), r"is torch.float64 \[4\]"),
        (lambda x: (x[None], x.long()), r"is torch.float32 \[1, 4\]"),
        (lambda x: (x * 1.01, x.long()), r"the result\[0\] differs in 3 of 4"),
        (lambda x: (x / x * x, x.long()), "nan"),
        (lambda x: (x, x.long() + (x == 3)), r"the result\[1\] differs in 1 of 4"),
        (lambda x: (x.clone(), x.long(), x.zero_())[:2], r"args\[0\] differs"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_each_kind_of_difference_is_named(candidate, problem):
    with pytest.raises(AssertionError, match=problem):
        assert_agrees(lambda x: (x, x.long()), candidate, [X])
    assert X.tolist() == [0, 1, 2, 3]


def test_tolerances_go_by_dtype_and_can_be_given():
    def off(x):
        return x * 1.005

    result = compare(torch.clone, off, [X.half(), X, torch.zeros(2)])
    assert not result and result.failed == (1,) and "differs on 1 of 3 calls" in str(result)
    assert compare(torch.clone, off, [X], tolerance={torch.float32: 1e-2})
    with pytest.raises(UsageError, match="no inputs"):
        compare(torch.clone, off, [])


def test_the_minimizer_names_the_op_and_writes_a_script_that_shows_it(tmp_path):
    model, x = small_cnn(), image()
    assert minimize(model, lower(model, x), x) is None
    culprit = minimize(
        model, lower(model, x, backend=planted, verify=False), x, script=tmp_path / "bug.py"
    )
    assert (culprit.stage, culprit.op, culprit.source.module) == ("backend", "max_pool2d", "3")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run([sys.executable, culprit.script], capture_output=True, text=True, env=env)
    assert "The candidate differs" in done.stderr


def test_the_minimizer_names_a_pass():
    def swap_sine(module):
        for node in module.graph.find_nodes(op="call_function", target=acc_ops.sin):
            node.target = acc_ops.cos

    wrong = lower(torch.sin, X, verify=False, edit_passes=lambda manager: manager.insert(swap_sine))
    culprit = minimize(torch.sin, wrong, X)
    assert culprit.stage == "passes" and "swap_sine" in culprit.problem


def test_a_profile_has_each_kernels_layer_and_operations(tmp_path):
    model = torch.nn.Sequential(small_cnn(), torch.nn.Softshrink()).eval()
    measured = profile(lower(model, image()), image())
    (linear,) = (kernel for kernel in measured.kernels if kernel.name == "linear")
    assert (linear.layer, linear.flops) == ("0.5", 2 * 2 * 576 * 5) and linear.gflops > 0
    assert measured.kernels[-1].runs_in == "pytorch" and "GFLOP/s" in str(measured)
    measured.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [kernel.name for kernel in measured.kernels]


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    model, x = (
        torch.nn.Sequential(awkwardly_named(), torch.nn.Softshrink()).eval(),
        torch.randn(2, 4),
    )
    lowered = lower(model, x)
    write_report(lowered, tmp_path / "r.html", profile=profile(lowered, x), title="</title><b>")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count("<script") == page.count("</title>") == 1 and "http" not in page.replace(
        "http-equiv", ""
    )
    assert all(html.escape(AWKWARD_NAMES[at]) in page for at in (0, 2, 3))
    assert "it is not an acc op" in page


def test_rtol_and_atol_hold_for_each_value():
    x = torch.tensor([1e-7, 1e-3, 1.0, torch.inf, torch.nan])
    assert compare(torch.clone, lambda x: x + 1e-6, [x])
    assert compare(torch.clone, lambda x: x + 1e-6, [x], atol=2e-6)
    assert "in 2 of 5" in str(compare(torch.clone, lambda x: x + 1e-6, [x], rtol=1e-4))
    assert_agrees(torch.clone, lambda x: x * 1.01, [x], rtol=0.02)
    assert not compare(torch.clone, torch.nan_to_num, [x], rtol=1e9, atol=1e9)
    for bounds in ({"rtol": -1}, {"atol": "1"}, {"rtol": 1, "tolerance": 1}):
        with pytest.raises(UsageError, match="pass rtol and atol"):
            compare(torch.clone, torch.clone, [x], **bounds)


def test_an_expected_result_that_shows_nothing_is_remarked_on():
    assert "is constant" in str(compare(torch.relu, torch.relu, [-X]))
    assert "is all NaN" in str(compare(torch.log, torch.log, [-X - 1]))
    assert not compare(torch.relu, torch.relu, [-X, X]).remarks


def test_a_model_that_is_optimized_in_place_is_compared_with_its_eager_self():
    model, x = torch.nn.Linear(64, 32).eval(), torch.randn(8, 64)
    fast = optimize(model, precision="int8")
    assert 1e-3 < compare(model, fast, [x]).error < 0.05
    assert stats(model).native_calls == 1
    assert not compare(model, fast, [x], tolerance=1e-5)
