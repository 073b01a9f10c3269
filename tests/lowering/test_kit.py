"""Plug-ins, partitions, the report and torch.compile."""

import importlib
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from acc import acc_ops
from acc.errors import BuildError, UnsupportedOpError, UsageError
from lowering import Backend, assert_agrees, lower
from lowering.testing import check_converter, converter_tests
from tests.support.models import image, planted, small_cnn

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend"
numpy_backend = runpy.run_path(str(EXAMPLE / "acc_numpy.py"))["backend"]
X = torch.randn(4, 6)

test_the_examples_converters = converter_tests(numpy_backend)


def ops_of(lowered):
    return [" ".join(op.op for op in ops) for ops in lowered.report.partitions]


def test_the_test_kit_finds_a_wrong_converter():
    with pytest.raises(AssertionError, match="max_pool2d"):
        check_converter(planted, acc_ops.max_pool2d)


def test_the_example_installs_and_is_found_by_name_beside_a_broken_plug_in(tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", site, source], check=True
    )
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[acc.backends]\nbroken = no_such_module:backend\n")
    monkeypatch.syspath_prepend(site)
    importlib.invalidate_caches()
    model = nn.Sequential(nn.Linear(6, 5), nn.Sigmoid(), nn.Softmax(-1)).eval()
    with pytest.raises(BuildError, match="'broken' failed to load"):
        lower(model, X, backend="broken")
    assert_agrees(model, lower(model, X, backend="numpy", fallback=False), [X * 2])


def test_branches_make_few_partitions():
    def model(x):
        branches = [(x + n).sin().exp() for n in range(1, 4)]
        return branches[0] * branches[1] - branches[2]

    lowered = lower(model, X, backend=numpy_backend)
    assert ops_of(lowered) == ["add add add", "exp exp exp mul sub"]
    assert_agrees(model, lowered, [X * 2])


def test_small_partitions_and_listed_ops_are_left_to_pytorch():
    def model(x):
        return x.exp().tanh().neg().exp().relu()

    lowered = lower(
        model, X, backend=numpy_backend, min_partition_size=2, leave_to_pytorch=[acc_ops.tanh]
    )
    assert ops_of(lowered) == ["neg exp relu"]
    reasons = {op.op: op.reason for op in lowered.report.fallbacks}
    assert "min_partition_size" in reasons["exp"] and "leave_to_pytorch" in reasons["tanh"]


def test_a_refusal_gives_the_checks_reason_and_the_users_line():
    def model(x):
        return x.exp().softmax(0)

    assert "it is over another dim" in str(lower(model, X, backend=numpy_backend).report)
    with pytest.raises(UnsupportedOpError, match=r"(?s)over another dim.*x\.exp\(\)\.softmax\(0\)"):
        lower(model, X, backend=numpy_backend, fallback=False)


def test_side_effects_keep_their_order_across_partitions():
    def model(x):
        first = torch.rand(6) * x.exp()
        x += 1
        return first - torch.randn(6) * x

    lowered, results = lower(model, X.clone(), backend=numpy_backend), []
    for function in (model, lowered):
        torch.manual_seed(1)
        results.append((function(x := X.clone()), x))
    torch.testing.assert_close(*results)


def test_a_converter_that_fails_is_named():
    backend = Backend("clumsy", numpy_backend.builder)
    backend.converter(acc_ops.exp)(lambda builder, input: input.missing)
    with pytest.raises(BuildError, match="clumsy backend's converter for exp"):
        lower(torch.exp, X, backend=backend)
    with pytest.raises(UsageError, match="not an acc op"):
        backend.converter(torch.exp)


@torch.no_grad()
def test_torch_compile_finds_the_backend_and_sees_new_weights():
    model = small_cnn()
    compiled = torch.compile(model, backend="acc")
    for batch in (2, 2, 3):
        torch.testing.assert_close(compiled(x := image(batch)), model(x))
        model.load_state_dict(small_cnn().state_dict())


def test_one_switch_dumps_every_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("ACC_DUMP", str(tmp_path / "dump"))
    lower(small_cnn(), image(), backend="cpu")
    names = " ".join(sorted(file.name for file in (tmp_path / "dump").iterdir()))
    assert all(
        part in names for part in ("00-input.txt", "fuse_epilogues", "loops.c", "report.txt")
    )


def test_importing_needs_no_optional_package():
    blocked = "triton", "torchvision", "transformers", "onnxruntime"
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    program += "import acc, passes; from lowering import *"
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        env={"PATH": "", "PYTHONPATH": EXAMPLE.parents[1]},
    )
