"""A lowered module follows its model's weights, and says when anything else has changed."""

import copy
import gc
import multiprocessing
import threading
import warnings
import weakref

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from acc.errors import GuardError, UsageError
from lowering import Backend, load, lower, optimize
from lowering.backends import reference
from tests.support.changes import OTHER_CHANGES, WEIGHT_CHANGES, Net, first, ids, shifted

GAIN = 2.0
pytestmark = pytest.mark.filterwarnings("error:.*since the model was lowered")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_a_change_of_weights_is_followed(change, backend):
    model, x = Net(), ids()
    fast, before = lower(model, x, backend=backend), model(x)
    assert_close(fast(x), before, rtol=1e-4, atol=1e-4)
    WEIGHT_CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_any_other_change_is_named_once_and_not_followed(change):
    (apply, named), model, x = OTHER_CHANGES[change], Net(), ids()
    fast, before = lower(model, x), model(x)
    apply(model)
    assert not torch.allclose(model(x), before)
    with pytest.warns(UserWarning, match=f"{named}.* has changed since") as said:
        assert_close(fast(x), before, rtol=1e-4, atol=1e-4)
    assert [each.filename for each in said] == [__file__]
    assert_close(fast(x), before, rtol=1e-4, atol=1e-4)


def test_a_global_and_a_closure_are_watched(monkeypatch):
    options = {"shift": 1}
    for change, named in [
        (lambda: monkeypatch.setitem(globals(), "GAIN", 3.0), "GAIN"),
        (lambda: options.update(shift=2), "options"),
    ]:
        fast = lower(lambda x: x * GAIN + options["shift"], torch.ones(2))
        change()
        with pytest.warns(UserWarning, match=named):
            fast(torch.ones(2))


def test_what_forward_did_not_read_is_no_change():
    class Lazy(Net):
        table = None

        def forward(self, ids):
            if self.table is None:
                self.table = torch.arange(40.0)
            return super().forward(ids) + self.table

    model, x = Lazy(), ids()
    fast, expected = lower(model, x), model(x)
    model.unread, model.extra, model.scale = 1, nn.ReLU(), 2
    model.settings.steps = ["tanh"]
    model.train()
    assert_close(fast(x), expected)


def test_two_modules_of_one_model_both_see_a_write():
    model, x = Net(), ids()
    modules = [lower(model, x), lower(model, x)]
    for _ in range(2):
        first(model).weight.data[3:5] += 1
        for fast in modules:
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="an older torch")
def test_a_write_to_a_few_rows_of_a_mapped_checkpoint_is_seen(tmp_path):
    model, x, path = nn.Linear(256, 64).eval(), torch.randn(2, 256), tmp_path / "w.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    saved = path.read_bytes()
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    model.weight.data[9] = 1
    expected, row = model(x), model.weight.data[7]
    fast = lower(model, x)
    assert torch.equal(model(x), expected)
    row.zero_()
    assert not torch.equal(model(x), expected)
    assert_close(fast(x), model(x))
    assert path.read_bytes() == saved


def test_an_edited_array_over_a_mapped_file_keeps_its_values(tmp_path):
    model, x, path = nn.Linear(256, 64).eval(), torch.randn(2, 256), tmp_path / "w.npy"
    np.save(path, np.zeros((64, 256), np.float32))
    array = np.load(path, mmap_mode="c")
    array[20:30] = 1
    model.weight.data, before = torch.from_numpy(array), torch.tensor(array)
    assert_close(lower(model, x)(x), model(x), rtol=1e-4, atol=1e-4)
    assert np.array_equal(array, before) and torch.equal(model.weight, before)


def test_a_merged_adapter_is_not_added_twice(tmp_path):
    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=32)
    lora = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    model, x = peft.get_peft_model(transformers.BertModel(config), lora).eval(), ids()
    fast, before = lower(model, x), model(x)[0]
    model.merge_adapter()
    with pytest.warns(UserWarning, match="merged_adapters"):
        assert_close(fast(x)[0], before, rtol=1e-4, atol=1e-4)
    for read_its_weights in (
        lambda: fast.save(tmp_path / "model.acc"),
        lambda: fast.export(tmp_path / "library"),
        lambda: fast.refit({}, strict=False),
        lambda: copy.deepcopy(fast),
        lambda: lower(lambda x: fast(x)[0], x),
    ):
        with pytest.raises(UsageError, match=r"merged_adapters.*written over"):
            read_its_weights()
    model.share_memory()
    with pytest.raises(UsageError, match=r"merged_adapters.*moved"):
        fast(x)
    model.unmerge_adapter()
    fast.save(tmp_path / "model.acc")
    model.load_state_dict(shifted(model))
    assert_close(fast(x)[0], model(x)[0], rtol=1e-3, atol=1e-3)


def test_weights_are_still_followed_after_a_hook_was_added():
    model, x = Net(), ids()
    fast = lower(model, x)
    model.head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="a hook"):
        fast(x)
    model.load_state_dict(shifted(model))
    assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_file_has_the_weights_that_a_call_would_use(tmp_path):
    model, x = Net(), ids()
    fast = lower(model, x)
    WEIGHT_CHANGES["load_and_assign"](model)
    fast.save(tmp_path / "m.acc")
    for twin in (load(tmp_path / "m.acc"), copy.deepcopy(fast)):
        assert_close(twin(x), model(x), rtol=1e-4, atol=1e-4)


def _truncate(model):
    model.weight.data = model.weight.data[:5].clone()


@pytest.mark.parametrize(
    ("change", "now"),
    [
        (nn.Module.half, "float16"),
        (_truncate, r"\[5, 512\]"),
        (lambda model: model.weight.untyped_storage().resize_(0), "freed"),
    ],
)
def test_a_weight_of_another_kind_is_refused_by_name(change, now):
    model, x = nn.Embedding(100, 512).eval(), torch.tensor([99])
    fast = lower(model, x)
    change(model)
    for _ in range(2):
        with pytest.raises(GuardError, match=f"the weight weight was .* is now .*{now}"):
            fast(x)


def test_deleting_both_frees_the_weights_at_once():
    model = Net()
    fast, weight = lower(model, ids()), weakref.ref(first(model).weight)
    gc.collect()
    gc.disable()
    try:
        del model, fast
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_repack_packs_for_itself():
    loading, forked = threading.Event(), threading.Event()

    class Pausing(reference.backend.builder):
        def load(self, weights):
            if threading.current_thread().name == "packer":
                loading.set()
                forked.wait(60)
            torch.ones(1 << 20).add_(1)  # as a backend's own packing would, on torch's threads
            return super().load(weights)

    backend = Backend("pausing", Pausing, sizes="any")
    backend.converters |= reference.backend.converters
    model, x = nn.Linear(4, 4).eval(), torch.randn(1, 4)
    fast = lower(model, x, backend=backend)
    model.weight.mul_(2)
    expected = model(x)
    packer = threading.Thread(target=fast, args=[x], name="packer")
    packer.start()
    assert loading.wait(60)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(fast(x), expected)
    )
    child.start()
    forked.set()
    child.join(60)
    child.kill()
    packer.join()
    assert child.exitcode == 0


def test_assigning_it_to_forward_is_not_ignored_in_silence():
    model = Net()
    fast = lower(model, ids())
    with pytest.warns(UserWarning, match=r"lowering\.optimize"):
        model.forward = fast


def test_leaving_most_of_the_work_to_pytorch_is_a_warning():
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lower(lambda x: torch.special.bessel_j0(layer(x)), x)
    layer.double()
    with pytest.warns(
        UserWarning, match="(?s)left to PyTorch.*linear.*float64.*test_changed_model"
    ):
        lower(lambda x: layer(x.relu().double()), x)


def test_an_lstm_is_packed_again_after_a_write_and_not_after_an_eager_call(caplog):
    model, x = nn.LSTM(8, 8).eval(), torch.randn(5, 2, 8)
    fast = lower(model, x)
    caplog.clear()
    with caplog.at_level("DEBUG", "acc.progress"):
        assert_close(model(x), fast(x))
        assert not caplog.records
        model.weight_hh_l0.data[3:5] += 1
        assert_close(model(x), fast(x))
        assert caplog.messages == ["packing weights"]


def test_an_optimized_model_follows_a_lowered_module_inside_it():
    inner, x = Net(), ids()
    outer = optimize(nn.Sequential(lower(inner, x), nn.Tanh()).eval())
    outer(x)
    WEIGHT_CHANGES["new_parameter"](inner)
    assert_close(outer(x), inner(x).tanh(), rtol=1e-4, atol=1e-4)
    other = Net()
    outer[0].refit(other.state_dict())
    assert_close(outer(x), other(x).tanh(), rtol=1e-4, atol=1e-4)
