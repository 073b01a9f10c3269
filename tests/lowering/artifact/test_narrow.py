"""A file that holds narrow layers' weights alone."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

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
    assert small.stat().st_size < share * full.stat().st_size
    loaded = load(small)
    for twin in (loaded, load(full), copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(twin(IDS + 2), lowered(IDS + 2))
    loaded.save(again := tmp_path / "again.acc")
    assert again.read_bytes() == small.read_bytes()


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
        lambda graph: graph["narrow"]["weights"]["first.weight"].update(steps=[["numpy"]]),
        lambda graph: graph["narrow"]["weights"].pop("first.weight"),
    ],
)
def test_parts_that_do_not_fit_are_refused(saved, edit, tmp_path):
    with pytest.raises(ArchiveError, match="malformed"):
        load(forged(saved[2], edit, tmp_path / "forged.acc"))
