"""A file's calls are held to what torch takes and gives."""

import pytest
import torch
import torch.nn.functional as F

from acc import acc_ops, acc_tracer
from acc.errors import ArchiveError
from lowering import load, lower
from lowering.artifact import audit
from lowering.testing.samples import samples_of
from tests.support.forging import forged

WEIGHT = torch.randn(4, 2, 3, 3)


def model(x, y):
    z = F.gelu(F.conv2d(x, WEIGHT, padding=1, groups=2))
    z = F.pad(F.max_pool2d(z, 2), (1, 1, 0, 0), mode="reflect")
    return F.interpolate(z, scale_factor=2.0).permute(0, 2, 3, 1).softmax(-1) + y


@pytest.fixture(scope="module", params=[4, 80], ids=["small", "large"])
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "model.acc"
    sample = [torch.randn(1, 4, request.param, request.param), torch.randn(4)]
    lower(model, sample, backend="reference").save(path)
    return path


def with_nodes_edited(path, target, edit):
    def by_op(graph):
        edit({node.get("op", node["name"]): node for node in graph["nodes"]})

    return forged(path, by_op, target)


def setting(op, name, value):
    given = {"tuple": list(value)} if isinstance(value, tuple) else value
    return lambda nodes: nodes[op]["arguments"].update({name: given})


def swap_inputs(nodes):
    for key in ("input", "result"):
        nodes["x"][key], nodes["y"][key] = nodes["y"][key], nodes["x"][key]


@pytest.mark.parametrize(
    "edit",
    [
        setting("conv2d", "dilation", (0, 0)),
        setting("conv2d", "stride", (1.0, 1.0)),
        setting("conv2d", "padding", (-1, 1)),
        setting("conv2d", "groups", 0),
        setting("gelu", "approximate", "sigmoid"),
        setting("max_pool2d", "ceil_mode", "no"),
        setting("max_pool2d", "padding", (2, 2)),
        setting("pad", "pad", (99, -97, 0, 0)),
        setting("pad", "mode", "mirror"),
        setting("interpolate", "align_corners", True),
        setting("softmax", "dim", 4),
        lambda nodes: nodes["gelu"]["result"]["type"].update(dtype="int8"),
        lambda nodes: nodes["max_pool2d"]["result"]["type"].update(dtype="float64"),
        lambda nodes: nodes["add"]["result"]["type"].update(shape=[1, 1, 1, 1]),
        lambda nodes: nodes["permute"].pop("flags"),
        swap_inputs,
    ],
)
def test_what_no_trace_could_record_is_refused(saved, tmp_path, edit):
    with pytest.raises(ArchiveError, match="malformed"):
        load(with_nodes_edited(saved, tmp_path / "forged.acc", edit))


def test_a_file_that_is_written_again_unchanged_loads(saved, tmp_path):
    assert load(
        with_nodes_edited(saved, tmp_path / "same.acc", lambda nodes: None)
    ).report.converted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("small", [0, 1 << 30], ids=["on meta", "for real"])
def test_every_ops_own_trace_passes(small, monkeypatch):
    monkeypatch.setattr(audit, "_SMALL", small)
    for name in acc_ops.__all__:
        for sample in samples_of(getattr(acc_ops, name)):
            traced = acc_tracer.trace(sample.model(), sample.inputs())
            audit.check_inputs(traced.graph, traced.convention)
            audit.check_calls(traced.graph)
