"""save, load, refit, copy and pickle."""

import collections
import copy
import multiprocessing
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from acc.errors import ArchiveError, GuardError, PassError, UsageError
from lowering import Record, assert_agrees, load, lower
from lowering.backends.cpu import toolchain
from tests.support import zoo
from tests.support.hazard_harness import module_of
from tests.support.models import awkwardly_named, image, small_cnn

FORMAT_1 = Path(__file__).with_name("format_1.acc")
Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.acc"


def lowered_bert():
    model, args, kwargs = zoo.build("hf/bert")
    dims = zoo.batch_dims(model, args, kwargs)
    return (
        model,
        lower(model, args, sample_kwargs=kwargs, dynamic_shapes=dims),
        zoo.inputs("hf/bert", 3, 1)[1],
    )


def test_a_saved_model_is_the_same_model_with_the_same_guards(path):
    model = small_cnn()
    lower(model, image(), dynamic_shapes=[{0: torch.export.Dim("batch", max=4)}]).save(path)
    loaded = load(path)
    assert_agrees(model, loaded, [image(1), image(4)])
    with pytest.raises(GuardError, match="from 1 to 4"):
        loaded(image(5))
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first
    stored = safetensors.torch.load(zipfile.ZipFile(path).read("weights.safetensors"))
    assert torch.equal(stored["0.weight"], model[0].weight)


def test_a_file_of_format_1_still_opens():
    """Never write this file again: it stands for those that users have."""
    ids, mask = torch.tensor([[1, 2, 3], [4, 0, 0]]), torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    result = load(FORMAT_1)(ids, mask=mask)
    expected = torch.tensor([[1.41503, 0.90653, 0.53041], [1.93731, 1.66607, 0.75898]])
    torch.testing.assert_close(result.scores, expected, rtol=0, atol=1e-4)
    assert result.best.tolist() == expected.argmax(1).tolist()


def test_a_result_class_loads_as_a_record_unless_it_is_given(path):
    lower(lambda x: Pair(x.min(), x.max()), torch.arange(3.0)).save(path)
    record = load(path)(torch.arange(3.0))
    assert isinstance(record, Record) and record.high == record["high"] == record[1] == 2
    assert type(load(path, types=[Pair])(torch.arange(3.0))) is Pair


def test_bert_loads_where_transformers_cannot_be_imported(path, tmp_path):
    model, lowered, kwargs = lowered_bert()
    lowered.save(path)
    torch.save((kwargs, model(**kwargs).last_hidden_state), tmp_path / "call.pt")
    (tmp_path / "module.pickle").write_bytes(pickle.dumps(lowered))
    program = f"""
import pickle, sys
sys.modules["transformers"] = None
import lowering, torch
kwargs, expected = torch.load("call.pt")
for module in lowering.load({path.name!r}), pickle.load(open("module.pickle", "rb")):
    torch.testing.assert_close(module(**kwargs).last_hidden_state, expected, rtol=0, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_lowered_module_runs_in_a_spawned_worker():
    model, lowered, kwargs = lowered_bert()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(lowered, kwds=kwargs)
    torch.testing.assert_close(dict(result), dict(model(**kwargs)), rtol=0, atol=1e-4)


def test_a_deep_copy_has_weights_of_its_own():
    model, x = small_cnn(), image()
    twin, before = copy.deepcopy(lower(model, x)), model(x)
    model.load_state_dict(small_cnn().state_dict())
    torch.testing.assert_close(twin(x), before)


def test_refit_swaps_weights_with_no_compile_and_leaves_the_model(path, monkeypatch):
    model, other, x = small_cnn(), small_cnn(), image()
    before = model(x)
    lower(model, x).save(path)
    modules = lower(model, x), load(path)
    monkeypatch.delattr(toolchain.Toolchain, "library")
    for module in modules:
        module.refit(other.state_dict())
        assert_agrees(other, module, [x])
    torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("0.bias"), "0.bias"),
        (lambda state: state.update({"0.wieght": state["0.weight"]}), "0.weight"),
        (lambda state: state.update({"5.bias": torch.ones(6)}), "5.bias"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(edit, message):
    model, state = small_cnn(), small_cnn().state_dict()
    lowered = lower(model, image())
    edit(state)
    with pytest.raises(UsageError, match=message):
        lowered.refit(state)
    assert_agrees(model, lowered, [image()])


@pytest.mark.parametrize(
    ("model", "options", "name"),
    [
        (nn.Sequential(nn.Tanh()).eval(), {"leaf_module_list": [nn.Tanh]}, "Tanh"),
        (lambda x: torch.ops.aten._neg_view(x), {}, "_neg_view"),
    ],
)
def test_what_needs_code_is_refused_by_name_and_the_old_file_stays(model, options, name, path):
    path.write_bytes(b"old")
    with pytest.raises(ArchiveError, match=name):
        lower(model, torch.ones(2), **options).save(path)
    assert path.read_bytes() == b"old" and len(list(path.parent.iterdir())) == 1


def test_state_is_saved_as_it_is_now(path):
    model = module_of(lambda self, x: self.total.add_(x) * 1, total=nn.Buffer(torch.zeros(2)))
    lowered = lower(model, torch.ones(2))
    lowered(torch.ones(2))
    lowered.save(path)
    loaded = load(path)
    assert [loaded(torch.ones(2))[0].item() for _ in range(2)] == [2, 3]


@pytest.mark.parametrize("backend", ["cpu", "cuda", "onnx", "reference"])
def test_awkward_names_stay_text(backend, path, device_for, monkeypatch):
    monkeypatch.setenv("ACC_DUMP", str(path.parent))
    model, x = awkwardly_named().to(device_for(backend)), torch.randn(2, 4).to(device_for(backend))
    lower(model, x, backend=backend, fallback=False).save(path)
    loaded = load(path)
    loaded.refit(model.state_dict())
    assert_agrees(model, loaded, [x])


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda passes: 1 / 0, "edit_passes failed: ZeroDivisionError"),
        (lambda passes: passes.insert(lambda module: 1 / 0), "failed: ZeroDivisionError"),
        (lambda passes: passes.remove("recognise"), "no pass named"),
    ],
)
def test_a_fault_in_edit_passes_is_not_blamed_on_the_file(edit, said, tmp_path):
    lower(torch.sin, torch.ones(2), backend="reference").save(tmp_path / "m.acc")
    with pytest.raises(PassError, match=said):
        load(tmp_path / "m.acc", edit_passes=edit)
