"""The command line, but for `acc check`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from lowering import load

MODELS = """
import torch

class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 2)

    def forward(self, ids, mask):
        print("noise")
        return self.head(self.table(ids) * mask[..., None])

def with_inputs():
    return torch.nn.Linear(3, 2), [torch.ones(5, 3)]

def broken():
    return 1 / 0
"""
MASKED = "cli_models.py:Masked 2,5:int64:9 mask=2x5:bool"


@pytest.fixture(autouse=True)
def _models(tmp_path):
    (tmp_path / "cli_models.py").write_text(MODELS)


def as_json(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_help_imports_no_torch():
    program = "import sys; sys.modules['torch'] = None; from lowering.cli.main import main; main()"
    for command in ([], ["build"], ["check"]):
        subprocess.run([sys.executable, "-c", program, *command, "--help"], check=True)


def test_trace_and_shapes(acc):
    assert "embedding(input=ids" in acc(f"trace {MASKED}").stdout
    rows = as_json(acc(f"shapes {MASKED} -d 0=batch -d 1=length:64 --json"))["nodes"]
    assert (rows[-1]["type"], rows[-1]["flops"], rows[-1]["layer"]) == (
        "f32[batch, length, 2]",
        160,
        "head",
    )
    assert as_json(acc("shapes torchvision:resnet18 --meta --json"))["flops"] // 10**8 == 36


def test_build_in_fewer_bits(acc, tmp_path):
    (tmp_path / "wide.py").write_text("import torch\nmodel = torch.nn.Linear(32, 16)")
    acc("build wide.py:model 2x32 --precision int8 -o m.acc")
    assert [layer.format for layer in load("m.acc").report.layers] == ["int8"]
    described = as_json(acc("info m.acc --json"))
    assert (described["precision"], described["weights"]) == ("int8", 33 * 16)


def test_build_a_c_library(acc, tmp_path):
    built = as_json(acc(f"build {MASKED} -o out/ --name masked -d 0=batch:4 --json"))
    assert built["bytes"] > (tmp_path / "out" / "libmasked.so").stat().st_size
    assert "int64 [batch, 5]" in (tmp_path / "out" / "masked.h").read_text()


def test_build_then_info_bench_and_report(acc, tmp_path):
    built = acc(f"build {MASKED} -o m.acc -d 0=batch:4")
    assert "verifying against eager" in built.stderr and "wrote m.acc" in built.stdout
    assert load("m.acc")(torch.ones(3, 5).long(), torch.ones(3, 5).bool()).shape == (3, 5, 2)
    assert as_json(acc("info m.acc --json"))["inputs"]["ids"] == "i64[batch, 5]"
    timed = as_json(
        acc("bench m.acc 1x5:int64 1x5:bool --seconds 0.1 --chrome-trace t.json --json")
    )
    assert timed["acc_ms"] > 0 and timed["kernels"] and (tmp_path / "t.json").exists()
    assert "eager" in acc("bench cli_models.py:with_inputs --seconds 0").stdout
    assert as_json(acc("report cli_models.py:with_inputs --json"))["output"] == "report.html"
    assert as_json(acc("build cli_models.py:with_inputs -o m.onnx --json"))["backend"] == "onnx"
    assert as_json(acc("info --json"))["backends"]["cpu"].startswith("available")


def test_inputs_from_files(acc):
    tensors = {"mask": torch.ones(3, 7).bool(), "ids": torch.ones(3, 7).long()}
    safetensors.torch.save_file(tensors, "named.safetensors")
    np.savez("named.npz", **tensors)
    np.savez_compressed("listed.npz", tensors["ids"], tensors["mask"])
    for file in ("named.safetensors", "named.npz", "listed.npz"):
        assert "f32[3, 7, 2]" in acc(f"trace cli_models.py:Masked -i {file}").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trace resnet18", "torchvision:NAME"),
        ("trace torchvision:resnt18", "did you mean 'resnet18'"),
        ("trace cli_models.py", "cli_models.py:factory"),
        ("trace missing.py:f", "no file"),
        ("trace cli_models.py:maskd", "did you mean 'Masked'"),
        ("trace cli_models.py:broken", "cli_models.py:17 in broken"),
        ("trace cli_models.py:Masked", "comes with no inputs"),
        ("trace cli_models.py:Masked 2x5:int64", "missing a required argument: 'mask'"),
        ("trace cli_models.py:Masked 2x5 2x5", "in forward"),
        ("trace cli_models.py:Masked 2y5", "neither a shape nor a file"),
        ("trace cli_models.py:Masked 2x5:int65", "unknown dtype"),
        ("trace cli_models.py:Masked 99999x99999x99999", "larger than this machine's memory"),
        ("trace cli_models.py:Masked none.npz", "cannot read none.npz"),
        ("bench m.acc 1x5 --precision int8", "give those options to `acc build`"),
        (f"build {MASKED} -o no/m.acc", "folder does not exist"),
        (f"build {MASKED} -o m.acc -b cup", "did you mean 'cpu'"),
        (f"build {MASKED} -o m.acc -d batch", "0=batch"),
        (f"build {MASKED} -o m.acc -d idz.0=batch", "did you mean 'ids'"),
        ("info cli_models.py", "not a model that acc saved"),
    ],
)
def test_a_mistake_gives_one_message(acc, line, message):
    result = acc(f"{line} -q")
    assert result.exit_code == 2 and not result.stdout
    assert message in result.stderr and result.stderr.count("error:") == 1
    assert "Traceback" not in result.stderr and "click" not in result.stderr
