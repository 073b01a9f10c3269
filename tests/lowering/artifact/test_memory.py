"""A loaded model leaves its large weights in the file."""

import copy
import gc
import os
import pickle

import pytest
import torch
from torch import nn

from acc.errors import ArchiveError
from lowering import assert_agrees, load, lower


class Model(nn.Module):
    """Its large weights are packed, read in place, strided, given to PyTorch and written."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(200, 128), nn.Linear(128, 160)
        self.transposed = nn.Parameter(torch.randn(128, 160).t())
        self.points = nn.Parameter(torch.randn(150, 128))
        self.total = nn.Buffer(torch.zeros(120, 150))

    def forward(self, ids):
        x = torch.cdist(self.layer(self.table(ids)) @ self.transposed, self.points)
        return x + self.total.add_(1)[0]


IDS = torch.arange(5)


@pytest.fixture
def saved(tmp_path):
    model = Model().eval().requires_grad_(False)
    lower(model, IDS).save(tmp_path / "m.acc")
    return model, tmp_path / "m.acc"


def test_it_works_as_any_other_once_its_file_is_removed(saved):
    model, path = saved
    loaded, contents = load(path), path.read_bytes()
    path.unlink()
    loaded.save(path)
    assert path.read_bytes() == contents
    for twin in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert_agrees(model, twin, [IDS])
    model.layer.bias += 1
    loaded.refit({"layer.bias": model.layer.bias}, strict=False)
    assert_agrees(model, loaded, [IDS])
    outer = lower(lambda ids: loaded(ids) * 2, IDS)
    assert [op.op for op in outer.report.fallbacks] == [op.op for op in loaded.report.fallbacks]
    torch.testing.assert_close(outer(IDS), model(IDS) * 2)


def test_a_file_that_is_written_over_never_changes_a_result(saved):
    model, path = saved
    loaded = load(path)
    path.write_bytes(bytes(path.stat().st_size // 2))
    with pytest.raises(ArchiveError, match="written over"):
        loaded.refit({"layer.bias": torch.ones(160)}, strict=False)
    torch.testing.assert_close(loaded(IDS), model(IDS))
    loaded.refit(model.state_dict())
    assert_agrees(model, loaded, [IDS])


def test_one_copy_is_resident_and_the_file_is_closed_at_last(tmp_path):
    def resident():
        gc.collect()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model, x = nn.Linear(3000, 4096), torch.randn(1, 3000)  # too large for malloc to keep
    lowered = lower(model, x, verify=False)
    lowered.save(tmp_path / "m.acc")
    before, files = resident(), len(os.listdir("/proc/self/fd"))
    loaded = load(tmp_path / "m.acc")
    assert torch.equal(loaded(x), lowered(x))
    assert resident() - before < 1.4 * model.weight.nbytes
    del loaded
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == files
