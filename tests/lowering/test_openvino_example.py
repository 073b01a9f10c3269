"""examples/openvino_backend, as its author would use it."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch
import torchvision
import transformers

from acc.errors import RunError
from lowering import assert_agrees, load, lower
from tests.support.hazard_harness import trained

EXAMPLE = Path(__file__).parents[2] / "examples" / "openvino_backend"
sys.modules.setdefault("openvino_telemetry", None)  # or importing OpenVINO reports to its makers
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(EXAMPLE)
    plug_in = importlib.import_module("acc_openvino")
    test_converters = importlib.import_module("test_acc_openvino").test_converters

Dim = torch.export.Dim


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACC_CACHE_DIR", str(tmp_path / "cache"))


def ops_of(lowered):
    (partition,) = lowered.report.partitions
    return [op.op for op in partition]


def test_resnet18_is_one_partition_at_dynamic_sizes():
    model = trained(torchvision.models.resnet18())
    sizes = [{0: Dim("batch"), 2: Dim("height", min=33), 3: Dim("width", min=33)}]
    image = torch.randn(2, 3, 64, 64)
    lowered = lower(model, image, backend=plug_in.backend, dynamic_shapes=sizes, fallback=False)
    assert ops_of(lowered).count("conv2d") == 20
    assert_agrees(model, lowered, [torch.randn(1, 3, 33, 47), torch.randn(3, 3, 70, 40)])


def sentences(batch, length):
    mask = torch.ones(batch, length).tril(length // 2).long()
    return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask}


def test_bert_is_one_partition_with_fused_norms_and_loads_without_a_build(tmp_path, monkeypatch):
    widths = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 96}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **widths)).eval()
    sample = sentences(2, 6)
    sizes = dict.fromkeys(sample, (Dim("batch"), Dim("length", max=512)))
    options = {"backend": plug_in.backend, "dynamic_shapes": sizes, "fallback": False}
    lowered = lower(model, [], sample_kwargs=sample, **options)
    assert ops_of(lowered).count("add_layer_norm") == 5 and "layer_norm" not in ops_of(lowered)
    calls = [sentences(1, 2), sentences(5, 77)]
    assert_agrees(model, lowered, calls)

    with pytest.raises(RunError, match="out of range"):
        lowered(**sample | {"input_ids": sample["input_ids"] + 99})

    lowered.save(tmp_path / "bert.acc")
    with monkeypatch.context() as patch:
        patch.delattr(plug_in.OpenVinoBuilder, "compile")
        loaded = load(tmp_path / "bert.acc", backend=plug_in.backend)
        assert_agrees(model, loaded, calls)
    model.pooler.dense.bias.data += 1
    assert_agrees(model, lowered, calls)


def test_it_imports_public_names_only():
    for node in ast.walk(ast.parse((EXAMPLE / "acc_openvino.py").read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            path = getattr(node, "module", None) or node.names[0].name
            if path.partition(".")[0] in ("acc", "passes", "lowering"):
                assert {each.name for each in node.names} <= {
                    *importlib.import_module(path).__all__
                }
