"""`acc check`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from lowering.cli import suite as suites
from lowering.cli.results import Result, judged
from tests.support import planted_faults

ROOT = Path(__file__).parents[3]
MODELS = """
import torch

def fine():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softshrink())

def wide():
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU())

def only_nan():
    return lambda x: (-x.exp()).sqrt()

def constant():
    return lambda x: x.sum() > 1e9

def one_score():
    return lambda x: x.exp()[:, 0]

def branches():
    return lambda x: x[1:].exp() if len(x) > 20 else x.sin() if len(x) > 1 else x
"""
FINE = '[[models]]\nname = "层 <a>"\nmodel = "suite_models.py:fine"\ninputs = "4x3"\n'


@pytest.fixture
def check(acc, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites" / "suite_models.py").write_text(MODELS)

    def run(suite, options=""):
        content = suite if isinstance(suite, bytes) else suite.encode()
        (tmp_path / "suites" / "suite.toml").write_bytes(content)
        return acc(f"check suites/suite.toml {options}")

    return run


def rows_of(result):
    return {row["name"]: row for row in json.loads(result.stdout)["results"]}


def test_a_crash_and_a_hang_each_cost_one_row_and_name_their_line(check):
    crash, hang = planted_faults.FATAL
    suite = f'{crash}{hang}timeout = 20\n{FINE}backends = ["trace"]\n{FINE}backends = "reference"'
    result = check(suite, "--junit out.xml -o out.json --jobs 4")
    rows = json.loads(Path("out.json").read_text())["results"]
    assert result.exit_code == 1 and "4 of 4" in result.stderr
    assert [row["status"] for row in rows] == ["crashed", "timeout", "ok", "ok"]
    assert "os.abort()" in rows[0]["detail"] and "lowering" not in rows[0]["detail"]
    assert rows[2]["acc_ms"] > 0 and rows[3]["expected"]
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "0", "2"]
    assert suite[2].get("name") == "层 <a> [trace]"


@pytest.mark.usefixtures("in_process")
def test_each_planted_fault_is_caught_and_blamed_on_the_users_line(acc, tmp_path):
    status, rows = planted_faults.check(tmp_path, planted_faults.WRONG)
    assert status == 1 and [row["status"] for row in rows.values()] == ["wrong"] * 4
    for row, op in zip(rows.values(), ("masked_fill", "mul", "linear", "mul"), strict=True):
        assert row["detail"].startswith(f"{op} is wrong in the backend")
        assert f"at {planted_faults.__file__}:" in row["detail"]
    assert "on a mask that hides the end:" in rows["a mask that is ignored"]["detail"]
    assert "on batch = 9:" in rows["wrong above batch 8"]["detail"]
    assert "def layer():" in rows["wrong above batch 8"]["detail"]


@pytest.mark.usefixtures("in_process")
def test_a_removed_model_and_a_changed_weight_file_fail(acc, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_WEIGHTS", str(tmp_path / "weights.pt"))
    status, rows = planted_faults.against_a_baseline(tmp_path)
    assert status == 1 and [row["status"] for row in rows.values()] == [
        "regressed",
        "ok",
        "missing",
    ]
    assert "eager's own result has moved" in rows["a changed weight file"]["detail"]


@pytest.mark.usefixtures("in_process")
def test_a_reproducer_runs_elsewhere_and_sees_the_fix(check):
    plug_in = (ROOT / "examples" / "numpy_backend" / "acc_numpy.py").read_text()
    plug_in = plug_in.replace("NumpyBuilder, requires", 'NumpyBuilder, sizes="symbolic", requires')
    fixed = plug_in.replace("builder.result.shape", "(-1, *builder.result.shape[1:])")
    plug_in = plug_in.replace(
        "np.reshape, input, builder.result.shape", "lambda x: x.reshape(5, -1), input"
    )
    Path("suites/plug_in.py").write_text("from own_kernels import backend")
    Path("suites/own_kernels.py").write_text(plug_in)
    Path("suites/flat.py").write_text(
        "model = lambda: lambda x: x.exp().reshape(x.shape[0], 6) + 1"
    )
    Path("out").mkdir()
    suite = "[[models]]\nmodel = 'flat.py:model'\ninputs = '5x2x3'\ndynamic = '0=n:15'\n"
    assert (
        "reshape is wrong"
        in check(f"{suite}backends = 'plug_in.py:backend'", "-o out/r.json").stdout
    )

    def run(script):
        return subprocess.run([sys.executable, script], capture_output=True, text=True)

    os.renames("suites", "gone")
    shutil.copytree("out", "far/away")
    assert "The candidate differs" in run("far/away/reproduce_0.py").stderr
    os.renames("gone", "suites")
    Path("suites/own_kernels.py").write_text(fixed)
    assert "agrees with PyTorch" in run("out/reproduce_0.py").stdout


@pytest.mark.usefixtures("in_process")
def test_a_size_that_a_guard_refuses_fails_only_at_a_declared_end(check):
    suite = (
        "[[models]]\nmodel = 'suite_models.py:branches'\ninputs = '4x3'\nbackends = 'reference'\n"
    )
    result = check(f"{suite}dynamic = '0=batch'")
    assert result.exit_code == 0
    assert "batch = 1 was not checked" in result.stdout and "batch = 64 was not" in result.stdout
    result = check(f"{suite}dynamic = '0=batch:32'")
    assert result.exit_code == 1 and "on batch = 32" in result.stdout


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("model", "note"), [("only_nan", "is all NaN"), ("constant", "the same for different inputs")]
)
def test_a_result_that_shows_nothing_is_called_out(check, model, note):
    result = check(f'{FINE.replace("fine", model)}backends = "trace"', "--junit out.xml")
    assert result.exit_code == 0 and note in result.stdout and note in Path("out.xml").read_text()


@pytest.mark.usefixtures("in_process")
def test_a_suite_tests_optimize_and_each_precision(check):
    suite = "[[models]]\nname = 'm'\nmodel = 'suite_models.py:wide'\ninputs = '8x64'\n"
    rows = rows_of(
        check(f"{suite}precision = ['fp32', 'int8']\noptimize = [false, true]", "--json")
    )
    assert list(rows) == [f"m [auto, {p}{o}]" for p in ("fp32", "int8") for o in ("", ", optimize")]
    assert [(row["status"], row["error"] > 1e-3) for row in rows.values()] == [
        ("ok", False)
    ] * 2 + [("ok", True)] * 2
    assert check(f"{suite}precision = 'int8'\nrtol = 0.1\natol = 1e-4").exit_code == 1
    assert check(f"{suite}precision = 'int8'\nrtol = 0.1\natol = 0.1").exit_code == 0
    (row,) = rows_of(check(f"{planted_faults.WRONG[0]}optimize = true", "--json")).values()
    assert row["status"] == "wrong" and "masked_fill is wrong" in row["detail"]


@pytest.mark.usefixtures("in_process")
def test_a_released_baseline_opens_and_a_new_row_is_named(check):
    shutil.copy(Path(__file__).with_name("baseline_format_1.json"), "b.json")
    suite = f"max_slowdown = 1e9\n{FINE}backends = ['trace', 'reference']"
    result = check(suite, "--baseline b.json")
    assert result.exit_code == 0 and "[reference]: it is new" in result.stdout
    assert "[trace]: the baseline lacks eager's results" in result.stdout
    assert check(suite.replace("'trace', ", ""), "--baseline b.json -k reference").exit_code == 0


@pytest.mark.usefixtures("in_process")
def test_large_results_are_stored_in_part_and_a_new_torch_is_named(check, monkeypatch):
    suite = FINE.replace("4x3", "30000x3") + "backends = 'trace'\n"
    assert check(suite, "--baseline b.json --update-baseline").exit_code == 0
    assert Path("b.json").stat().st_size < 400_000
    assert check(f"{suite}calls = 1", "--baseline b.json").exit_code == 0
    assert check(f"{suite}calls = 4", "--baseline b.json").exit_code == 0
    monkeypatch.setattr(torch, "__version__", "9.9")
    monkeypatch.setattr(torch.nn.Softshrink, "forward", lambda self, x: x.relu())
    assert "to 9.9" in check(suite, "--baseline b.json").stdout
    Path("b.json").write_text(Path("b.json").read_text().replace('"values": "', '"values": "!'))
    assert "cannot read the baseline" in check(suite, "--baseline b.json").stderr


@pytest.mark.usefixtures("in_process")
def test_a_baseline_catches_lost_accuracy_coverage_and_speed(check):
    suite = f'max_slowdown = 1e9\n{FINE}dynamic = "0=n"\nalso_on = [["9x3"]]'
    as_windows_saves_it = suite.replace("\n", "\r\n").encode("utf-8-sig")
    assert check(as_windows_saves_it, "--baseline b.json --update-baseline").exit_code == 0
    assert check(suite, "--baseline b.json").exit_code == 0
    baseline = json.loads(Path("b.json").read_text())
    baseline["results"][0] |= {"fallbacks": 0, "acc_ms": 1e-20, "registered": {"fused": 2}}
    Path("b.json").write_text(json.dumps(baseline))
    result = check(f'{suite}\nprecision = "fp32"', "--baseline b.json")
    assert result.exit_code == 1
    assert "calls of fused fell from 2 to 0" in result.stdout
    assert (
        "left to PyTorch rose from 0 to 1" in result.stdout
        and "speed-up over eager fell" in result.stdout
    )


@pytest.mark.usefixtures("in_process")
def test_an_error_that_grows_within_the_tolerance_is_a_regression(check):
    suite = f'max_slowdown = 1e9\n{FINE}backends = "cuda"\n'.replace("4x3", "64x3")
    assert check(suite, "--baseline b.json --update-baseline").exit_code == 0
    assert "its error grew" in check(f'{suite}precision = "fp16"', "--baseline b.json").stdout


@pytest.mark.parametrize(
    ("suite", "options", "message"),
    [
        (f"{FINE}tolerence = 1", "", "did you mean 'tolerance'"),
        (FINE.replace("models", "model", 1), "", "did you mean 'models'"),
        (f'{FINE}tolerance = "low"', "", "make it a number"),
        (f"{FINE}tolerance = 1\nrtol = 1", "", "keep one kind"),
        (f"{FINE}optimize = []", "", "true, false or"),
        (f"{FINE}calls = 0", "", "from 1 to 1000"),
        (f"{FINE}{FINE}", "", "two rows are both named"),
        ("[[models]]\nname = 'x'", "", "'model' is missing"),
        ("", "", "lists no models"),
        ("[[models]\n", "", "line 1"),
        (FINE.encode("utf-16"), "", "save it as UTF-8"),
        (FINE, "--baseline none.json", "--update-baseline"),
        (FINE, "-k other", "no row has 'other'"),
        (FINE, "--junit no/out.xml", "folder does not exist"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(check, suite, options, message):
    result = check(suite, options)
    assert result.exit_code == 2 and message in result.stderr and "1 of" not in result.stderr


def test_a_baseline_with_one_error_is_judged_by_the_measure_that_it_used(tmp_path):
    (tmp_path / "suite.toml").write_text(FINE, encoding="utf-8")
    (row,) = suites.read(str(tmp_path / "suite.toml"))

    def status(now, before):
        return judged(now, {"row": before}, row).status

    now = Result("row", "ok", error=1e-4, error_of_largest=1e-7)
    assert status(now, Result("row", "ok", error=1e-7)) == "ok"
    assert status(now, replace(now, error=1e-7)) == "regressed"
    assert (
        status(replace(now, error_of_largest=1e-4), Result("row", "ok", error=1e-7)) == "regressed"
    )


@pytest.mark.usefixtures("in_process")
def test_a_result_of_one_strided_element_is_stored(check):
    suite = FINE.replace("fine", "one_score").replace("4x3", "1x3") + "backends = 'trace'\n"
    assert check(suite, "--baseline b.json --update-baseline").exit_code == 0
    assert check(suite, "--baseline b.json").exit_code == 0


@pytest.mark.usefixtures("in_process")
def test_a_suite_bounds_the_error_of_optimize(check):
    torch.save(torch.randn(8, 64), "suites/x.pt")
    suite = FINE.replace("fine", "wide").replace("4x3", "8x64") + "optimize = true\ncalls = 1\n"
    suite += "precision = 'int8'\ncalibration = 'x.pt'\nmax_error = 1e-5\ntolerance = 1e-5"
    assert check(suite).exit_code == 0


@pytest.mark.parametrize("figure", ["NaN", "Infinity", '"1e-7"'])
def test_a_baseline_that_no_row_could_fall_short_of_is_refused(check, figure):
    row = f'{{"name": "m", "status": "ok", "error": {figure}}}'
    Path("b.json").write_text(f'{{"format": 2, "results": [{row}]}}')
    result = check(FINE, "--baseline b.json")
    assert result.exit_code == 2 and "error of m is" in result.stderr
