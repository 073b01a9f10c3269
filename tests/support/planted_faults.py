"""Faults that `acc check` must catch with its default settings.

`python -m tests.support.planted_faults` plants each one, and prints what the gate made of it. The
hang takes the default timeout, ten minutes, of sleep.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from click.testing import CliRunner
from torch import nn

from acc import acc_ops
from lowering import Backend
from lowering.backends import reference
from lowering.cli.main import main


def with_fault(op, spoil):
    """The reference backend, but for `spoil(result, *tensors)` after each call of `op`."""
    backend = Backend("planted", reference.backend.builder, sizes="any")
    backend.converters |= reference.backend.converters

    def spoiled(**kwargs):
        return spoil(op(**kwargs), **kwargs)

    @backend.converter(op)
    def convert(builder, **kwargs):
        return builder.proxy(builder.graph.call_function(spoiled, kwargs=reference._nodes(kwargs)))

    return backend


def _first_row_off(result, **_):
    return torch.cat([result[:1] * 1.5, result[1:]])


wrong_scores = with_fault(acc_ops.masked_fill, lambda y, mask, **_: y.where(mask, y + 1))
ignores_masks = with_fault(acc_ops.mul, lambda y, input, **_: input)
wrong_above_8 = with_fault(acc_ops.linear, lambda y, **_: y[torch.arange(len(y)) % 8])
wrong_small_row = with_fault(acc_ops.mul, _first_row_off)
crashes = with_fault(acc_ops.linear, lambda y, **_: os.abort())
hangs = with_fault(acc_ops.linear, lambda y, **_: time.sleep(1e6))


def layer():
    return nn.Sequential(nn.Linear(16, 4), nn.Softmax(1))


def stored_layer():
    model = layer()
    model.load_state_dict(torch.load(os.environ["PLANTED_WEIGHTS"]))
    return model


def scores():
    banned = torch.arange(16) % 4 == 0
    return lambda x: x.masked_fill(banned, -1e9)


def pooled():
    return lambda x, mask: (x * mask).sum(1), [torch.randn(4, 16), torch.ones(4, 16).long()]


def rows():
    scales = torch.tensor([1e-3, *[100.0] * 7])[:, None]
    return lambda x: x * scales


def row(name, model, backend=None, more='inputs = "8x16"'):
    backend = f"{__file__}:{backend}" if backend else "reference"
    keys = {"name": name, "model": f"{__file__}:{model}", "backends": backend}
    return "\n".join(["[[models]]", *(f"{key} = '{text}'" for key, text in keys.items()), more, ""])


WRONG = [
    row("wrong behind a mask", "scores", "wrong_scores"),
    row("a mask that is ignored", "pooled", "ignores_masks", ""),
    row("wrong above batch 8", "layer", "wrong_above_8", 'inputs = "2x16"\ndynamic = "0=batch"'),
    row("wrong in a row of small values", "rows", "wrong_small_row"),
]
FATAL = [row("a crash", "layer", "crashes"), row("a hang", "layer", "hangs")]


def check(folder, suite, *options):
    """The exit status, and each row's result by the name of its model."""
    (folder / "suite.toml").write_text("\n".join(suite))
    words = ["check", folder / "suite.toml", "--output", folder / "out.json", *options]
    done = CliRunner().invoke(main, list(map(str, words)))
    assert done.exit_code != 2, done.output
    found = json.loads((folder / "out.json").read_text())["results"]
    return done.exit_code, {each["name"].partition(" [")[0]: each for each in found}


def against_a_baseline(folder):
    """The results after one model is removed from a suite, and one of another's weights changed."""
    weights, baseline = layer().state_dict(), ("--baseline", folder / "baseline.json")
    torch.save(weights, os.environ["PLANTED_WEIGHTS"])
    kept = [row("a changed weight file", "stored_layer"), row("no fault", "layer")]
    status, _ = check(
        folder, [*kept, row("a removed model", "layer")], *baseline, "--update-baseline"
    )
    assert status == 0
    weights["0.weight"][2, 5] += 0.01
    torch.save(weights, os.environ["PLANTED_WEIGHTS"])
    return check(folder, kept, *baseline)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["PLANTED_WEIGHTS"] = f"{name}/weights.pt"
        _, results = against_a_baseline(Path(name))
        results |= check(Path(name), [*WRONG, *FATAL], "--jobs", 2)[1]
    for fault, result in results.items():
        print(f"{fault:32}{result['status']:11}{result['detail'].splitlines()[:1]}")
    sys.exit([fault for fault, each in results.items() if each["status"] == "ok"] != ["no fault"])
