"""`acc check`."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from lowering.cli.main import main
from lowering.cli.results import Result, judged

ROOT = Path(__file__).parents[3]
MODELS = """
import os, time, torch

def fine():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softshrink())

def crashes():
    os.abort()

def hangs():
    time.sleep(600)
"""
FINE = '[[models]]\nname = "层 <a>"\nmodel = "suite_models.py:fine"\ninputs = "4x3"\n'


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites" / "suite_models.py").write_text(MODELS)

    def run(suite, options=""):
        content = suite if isinstance(suite, bytes) else suite.encode()
        (tmp_path / "suites" / "suite.toml").write_bytes(content)
        return CliRunner().invoke(main, ["check", "suites/suite.toml", *options.split()])

    return run


def test_a_wrong_converter_a_crash_and_a_hang_each_cost_one_row(check):
    result = check(
        f"""
        [[models]]
        model = "torchvision:resnet18"
        inputs = ["1x3x64x64"]
        backends = ['{ROOT}/tests/support/models.py:planted']
        [[models]]
        model = "suite_models.py:crashes"
        [[models]]
        model = "suite_models.py:hangs"
        timeout = 1
        {FINE}
        backends = ["trace"]
        """,
        "--junit out.xml -o out.json",
    )
    wrong, *others = json.loads(Path("out.json").read_text())["results"]
    assert result.exit_code == 1 and "4 of 4" in result.stderr
    assert [row["status"] for row in (wrong, *others)] == ["wrong", "crashed", "timeout", "ok"]
    assert "max_pool2d is wrong" in wrong["detail"] and "x = self.maxpool(x)" in wrong["detail"]
    assert list(Path().glob("reproduce_*.py"))
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["4", "1", "2"]
    assert suite[3].get("name") == "层 <a> [trace]"


def test_a_baseline_catches_lost_accuracy_coverage_and_speed(check):
    suite = f'max_slowdown = 1e9\n{FINE}dynamic = "0=n"\nalso_on = [["9x3"]]'
    as_windows_saves_it = suite.replace("\n", "\r\n").encode("utf-8-sig")
    assert check(as_windows_saves_it, "--baseline b.json --update-baseline").exit_code == 0
    assert check(suite, "--baseline b.json").exit_code == 0
    baseline = json.loads(Path("b.json").read_text())
    baseline["results"][0] |= {"fallbacks": 0, "acc_ms": 1e-20}
    Path("b.json").write_text(json.dumps(baseline))
    result = check(f'{suite}\nprecision = "fp32"', "--baseline b.json")
    assert result.exit_code == 1
    assert (
        "left to PyTorch rose from 0 to 1" in result.stdout
        and "speed-up over eager fell" in result.stdout
    )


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


def test_a_baseline_with_one_error_is_judged_by_the_measure_that_it_used():
    now = Result("row", "ok", error=1e-4, error_of_largest=1e-7)
    assert judged(now, Result("row", "ok", error=1e-7), 2).status == "ok"
    assert judged(now, replace(now, error=1e-7), 2).status == "regressed"
    worse = replace(now, error_of_largest=1e-4)
    assert judged(worse, Result("row", "ok", error=1e-7), 2).status == "regressed"
