"""A file that holds narrow layers' weights alone."""

import copy
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from acc.agreement.float64 import InFloat64
from acc.errors import ArchiveError, UsageError
from lowering import load, lower
from tests.support.forging import forged

pytestmark = pytest.mark.filterwarnings("error:.*rounded twice")


class Model(nn.Module):
    """Its weights are tied, merged, padded, scaled, transposed, and folded with a batch norm."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(8200, 128), nn.LayerNorm(128)
        self.norm.weight.data[3] = 20
        self.first, self.second = nn.Linear(128, 100), nn.Linear(128, 156, bias=False)
        self.conv = nn.Conv2d(64, 128, 2).to(memory_format=torch.channels_last)
        self.batch_norm = nn.BatchNorm2d(128)
        self.batch_norm.running_var.uniform_(0.1, 4)
        self.transposed = nn.Parameter(torch.randn(128, 128) / 11)

    def forward(self, ids):
        x = self.norm(self.table(ids))
        x = torch.cat([self.first(x) * 0.5, self.second(x)], 1).view(-1, 64, 2, 2)
        x = self.batch_norm(self.conv(x)).flatten(1)
        return F.linear(F.linear(x.tanh(), self.transposed.t()), self.table.weight)


IDS = torch.arange(0, 8200, 520)


def error(actual, expected):
    return float((actual - expected.detach()).norm() / expected.detach().norm())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Model().eval(), tmp_path_factory.mktemp("narrow") / "m.acc"
    lowered = lower(model, IDS, precision="int8")
    lowered.save(path)
    return model, lowered, path


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"precision": "bf16"}, 0.55),
        ({"precision": "int8"}, 0.32),
        ({"precision": "int4", "calibration": [IDS, IDS + 1]}, 0.42),
    ],
)
def test_it_is_small_and_gives_the_same_bits(options, share, tmp_path):
    model = Model().eval()
    lowered = lower(model, IDS, **options)
    lowered.save(small := tmp_path / "small.acc")
    lowered.save(full := tmp_path / "full.acc", full_weights=True)
    # Whether the convolution is narrow depends on the processor.
    whole = 0 if "narrow_conv2d" in str(lowered.report) else model.conv.weight.nbytes
    assert small.stat().st_size - whole < share * (full.stat().st_size - whole)
    loaded = load(small)
    for twin in (loaded, load(full), copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(twin(IDS + 2), lowered(IDS + 2))
    loaded.save(again := tmp_path / "again.acc")
    assert again.read_bytes() == small.read_bytes()


def test_a_file_of_format_2_still_opens():
    """Never write this file again. It has every encoding that a precision gives."""
    loaded = load(Path(__file__).with_name("format_2.acc"))
    expected = torch.tensor([0.4131, 0.6936, 0.8128, 0.4473, 0.2888, 0.5568])
    assert error(loaded(torch.arange(64 * 81.0).sin().view(1, 64, 9, 9)), expected) < 0.03


def test_it_refits_whole_and_in_part(saved, tmp_path):
    model, lowered, path = saved
    loaded, other = load(path), copy.deepcopy(model)
    with pytest.raises(UsageError, match="only narrow ones"):
        loaded.save(tmp_path / "full.acc", full_weights=True)
    changed = {"first.weight": model.first.weight.flip(0), "batch_norm.weight": torch.randn(128)}
    other.load_state_dict(changed, strict=False)
    loaded.refit(changed, strict=False)
    assert error(loaded(IDS), other(IDS)) < 0.05 < 0.5 < error(lowered(IDS), other(IDS))
    loaded.refit(model.state_dict())
    assert torch.equal(loaded(IDS), lowered(IDS))
    loaded.save(tmp_path / "full.acc", full_weights=True)


def test_other_passes_round_the_weights_again_and_say_so(saved):
    model, _, path = saved
    with pytest.warns(UserWarning, match="rounded twice"):
        loaded = load(path, edit_passes=lambda passes: passes.remove("merge_linears"))
    assert loaded.report.error is None
    assert error(loaded(IDS), model(IDS)) < 0.05


def test_it_can_be_lowered_and_saved_inside_another_model(saved, tmp_path):
    loaded = load(saved[2])
    outer = lower(lambda ids: loaded(ids).neg(), IDS)
    outer.save(tmp_path / "outer.acc")
    assert torch.equal(load(tmp_path / "outer.acc")(IDS), outer(IDS))
    assert error(outer(IDS), -loaded(IDS)) < 1e-3
    with InFloat64():  # whose copies of tensors native code must not be pointed at
        assert error(loaded(IDS), -outer(IDS)) < 0.05


def test_a_forked_child_loads_and_saves_it(saved, tmp_path):
    program = """
import os, signal, sys, torch
from lowering import load
torch.set_num_threads(2)
torch.ones(1 << 20).sin()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(200)
load(sys.argv[1]).save(sys.argv[2])
"""
    subprocess.run([sys.executable, "-c", program, saved[2], tmp_path / "again.acc"], check=True)
    assert (tmp_path / "again.acc").read_bytes() == saved[2].read_bytes()


def test_layers_that_are_rows_of_one_matrix_are_narrow_too(tmp_path):
    model, call = nn.TransformerDecoderLayer(96, 2, 96).eval(), list(torch.randn(2, 3, 1, 96))
    lowered = lower(model, call, precision="int8")
    lowered.save(tmp_path / "m.acc")
    stored = safetensors.torch.load(zipfile.ZipFile(tmp_path / "m.acc").read("weights.safetensors"))
    assert [key for key in stored if "in_proj_weight" in key] == []
    assert torch.equal(load(tmp_path / "m.acc")(*call), lowered(*call))
    with pytest.warns(UserWarning, match="rounded twice"):
        other = load(tmp_path / "m.acc", edit_passes=lambda passes: passes.remove("merge_linears"))
    assert error(other(*call), model(*call)) < 0.02


def test_a_weight_that_a_fold_wipes_out_or_a_call_reads_stays_whole(tmp_path):
    class Shared(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[2].weight * x[0, 0]

    model = Shared(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32)).eval()
    x = torch.randn(4, 32)
    nn.init.zeros_(model[1].weight)
    lower(model, x, precision="int8").save(tmp_path / "m.acc")
    loaded = load(tmp_path / "m.acc")
    loaded.refit({"1.weight": nn.init.ones_(model[1].weight)}, strict=False)
    assert error(loaded(x)[0], model(x)[0]) < 0.05
    assert torch.equal(loaded(x)[1], model(x)[1])


def a_fold(graph):
    return next(each for each in graph["narrow"]["folds"].values() if "like" in each)


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph: a_fold(graph)["encodings"]["int8"].reverse(),
        lambda graph: a_fold(graph)["encodings"].clear(),
        lambda graph: a_fold(graph)["like"]["type"].update(shape=[8201, 128]),
        lambda graph: a_fold(graph)["like"]["type"].update(shape=[1, 1 << 30]),
        lambda graph: graph["narrow"]["weights"]["first.weight"]["blocks"][0][1]["tuple"].append(
            ["t"]
        ),
        lambda graph: graph["narrow"]["weights"].pop("first.weight"),
    ],
)
def test_parts_that_do_not_fit_are_refused(saved, edit, tmp_path):
    with pytest.raises(ArchiveError, match="malformed"):
        load(forged(saved[2], edit, tmp_path / "forged.acc"))
