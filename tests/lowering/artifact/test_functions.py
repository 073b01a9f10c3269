"""Saving the standard functions that run in PyTorch."""

import json
import pickle
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

from acc.errors import ArchiveError
from lowering import load, lower
from tests.support.forging import forged

pytestmark = pytest.mark.filterwarnings("ignore:.*left to PyTorch")

IMAGE = torch.randn(1, 4, 6, 6)


def detector(boxes, scores):
    kept = ops.nms(boxes, scores, 0.5)
    window = torch.hann_window(4)
    return (
        ops.roi_align(IMAGE, [boxes[kept]], 2).relu(),
        ops.deform_conv2d(IMAGE, IMAGE[:, :2] * scores[0], torch.ones(1, 4, 1, 1)),
        (kept // 2).unique(),
        torch.unique(kept % 3, return_counts=True)[1] + 1,
        torch.where(scores > 0)[0],
        torch.stft(scores, 4, window=window, return_complex=True).abs(),
        F.softshrink(scores).digamma_().nan_to_num(),
        torch.linalg.svd(boxes).S,
    )


def boxes_and_scores(count):
    return torch.rand(count, 4).cumsum(1), torch.randn(count)


def test_they_are_saved_and_pickled_at_any_size(tmp_path):
    lowered = lower(detector, boxes_and_scores(6), dynamic_shapes=True)
    lowered.save(tmp_path / "m.acc")
    for twin in (load(tmp_path / "m.acc"), pickle.loads(pickle.dumps(lowered))):
        for call in map(boxes_and_scores, (6, 40)):
            torch.testing.assert_close(twin(*call), detector(*call))


@pytest.mark.parametrize(("model", "format"), [(torch.sin, 1), (lambda x: x.digamma(), 2)])
def test_a_file_has_the_oldest_format_that_holds_it(model, format, tmp_path):
    lower(model, torch.ones(2), backend="reference").save(tmp_path / "m.acc")
    assert json.loads(zipfile.ZipFile(tmp_path / "m.acc").read("manifest.json"))["format"] == format


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"function": name}, "unknown")
            for name in ("torch.load", "Tensor.numpy", "this.s", "torchvision.ops", "F.torch")
        ),
        ({"arguments": {"a=1, b": 2}}, "no legal name"),
        ({"positional": ["text"]}, "no tensor"),
    ],
)
def test_a_file_can_name_nothing_else(change, message, tmp_path):
    lower(lambda x: x.digamma(), torch.ones(2), backend="reference").save(tmp_path / "m.acc")
    forged(tmp_path / "m.acc", lambda graph: graph["nodes"][1].update(change))
    with pytest.raises(ArchiveError, match=message):
        load(tmp_path / "m.acc")
    assert "this" not in sys.modules


def test_a_missing_torchvision_is_named(tmp_path, monkeypatch):
    lowered = lower(lambda *call: ops.nms(*call, 0.5), boxes_and_scores(6), backend="reference")
    lowered.save(tmp_path / "m.acc")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ArchiveError, match="pip install torchvision"):
        load(tmp_path / "m.acc")
