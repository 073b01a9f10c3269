"""What an exported library computes, guards and refuses, through its Python module."""

import itertools
import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

from acc import acc_ops
from acc.errors import BuildError, GuardError, RunError, UnsupportedOpError, UsageError
from lowering import load, lower
from lowering.backends.cpu import toolchain
from tests.support.exported import imported
from tests.support.hazard_harness import module_of
from tests.support.models import AWKWARD_NAMES

ROWS = {0: Dim("rows", max=64)}


@pytest.fixture
def exported(tmp_path):
    """The Python module of a lowered model's export."""
    numbers = itertools.count()

    def export(lowered, **options):
        lowered.export(folder := tmp_path / f"out{next(numbers)}", **options)
        return imported(folder)

    return export


def assert_same(outputs, expected):
    """With the strides that an export has."""
    assert all(array.flags.c_contiguous for array in outputs)
    torch.testing.assert_close(list(map(torch.from_numpy, outputs)), list(expected))


def test_names_layouts_and_results_that_are_no_new_tensors(exported):
    def forward(self, x, pair, scale, flags):
        y = self.last = self.conv(x) * scale
        same = {"input": x, "weight": self.conv.bias, "again": y, "none": None}
        return {"y": y, "Y": y.mT, "卷": pair[1][1:], "empty": y[:, :0], "any": flags.any()} | same

    model = module_of(forward, conv=nn.Conv2d(3, 5, 1))
    x = torch.randn(2, 3, 4, 6).to(memory_format=torch.channels_last)
    pair, flags = (torch.ones(1), torch.arange(4, dtype=torch.int16)), torch.tensor([True, False])
    module = exported(lower(model, [x, pair, 0.5, flags]))
    assert [port.name for port in module.INPUTS] == ["x", "pair_0", "pair_1", "flags"]
    served, given = module.Model(), (x.numpy(), [1], pair[1].numpy())
    outputs = served(*given, flags=[True, False])
    assert list(outputs) == ["y", "Y_", "_", "empty", "any", "input", "weight", "again"]
    assert_same(outputs.values(), [x for x in model(x, pair, 0.5, flags).values() if x is not None])
    for args, message in (
        (given, "inputs are"),
        ((x.double().numpy(), *given[1:], flags.numpy()), "x has float64, and must have float32"),
        ((*given[:2], [0.5, 1, 2, 3], flags.numpy()), "pair_1 has float64"),
        ((*given[:2], [2**20, 1, 2, 3], flags.numpy()), "pair_1 has int64"),
        ((np.ones([1] * 9, "float32"), *given[1:], flags.numpy()), "x has rank 9"),
    ):
        with pytest.raises(module.ModelError, match=message):
            served(*args)


def test_sizes_and_numbers_are_guarded_as_in_python(exported):
    def model(x, y):
        rows = x.shape[0]
        if rows % 5 == 0 or math.sqrt(2) > rows / 2:
            return x
        scale = (rows**2 // 3 - abs(-rows) % 4) / 7 + rows**-0.5 + round(rows / 2) + (rows / 3) % 2
        return y.view(rows, 2) * scale + x[:, None] + torch.sym_min(rows, 6.5)

    rows = Dim("rows", max=30)
    lowered = lower(
        model, [torch.ones(4), torch.ones(8)], dynamic_shapes=({0: rows}, {0: 2 * rows})
    )
    served, refused = exported(lowered).Model(), 0
    for rows, length in [*((n, 2 * n) for n in range(33)), (4, 9), (4, 6)]:
        x, y = torch.randn(rows), torch.randn(length)
        try:
            expected = lowered(x, y)
        except GuardError:
            refused += 1
            with pytest.raises(RuntimeError, match=r"must|exported only|depends on") as caught:
                served(x.numpy(), y.numpy())
            assert caught.value.status == "failed_guard"
        else:
            assert_same(served(x.numpy(), y.numpy()).values(), [expected])
    assert refused == 13


def test_values_and_indices_are_guarded_as_in_python(exported):
    def model(x, index, mode):
        assert (x < 50).all(), "too large"
        if x.sum() > 0 and x.max().item() * 2 < 30 and mode.tolist() == [1, 2]:
            if not torch.equal(x[0], x[1]) and not torch.allclose(x[1], x[2], atol=0.1):
                return x[index]
        return x

    x, index, mode = torch.tensor([1.0, 2, 3]), torch.tensor([2, -3]), torch.tensor([1, 2])
    lowered = lower(model, [x, index, mode], keep_checks=True)
    served = exported(lowered).Model()
    others = [[99.0, 2, 3], [-9.0, 2, 3], [1.0, 2, 15], [2.0, 2, 3], [1.0, 2, 2.05]]
    calls = [(torch.tensor(each), index, mode) for each in others]
    calls += [(x, index, mode + 1), (-x, index * 9, mode), (x, index * 9, mode)]
    for call in calls:
        with pytest.raises((AssertionError, GuardError, RunError)) as expected:
            lowered(*call)
        with pytest.raises(RuntimeError, match=r"test_libraries\.py:\d+ in model") as caught:
            served(*(each.numpy() for each in call))
        assert caught.value.status == ("fault" if expected.type is RunError else "failed_guard")
        assert str(getattr(expected.value, "at", "too large")) in str(caught.value)
    assert_same(served((x * 4).numpy(), [0, 1], [1, 2]).values(), [x[:2] * 4])


def stateful():
    def forward(self, x, at, total):
        old = self.hidden
        self.hidden = torch.tanh(self.hidden.flip(0) + x)
        self.calls += 1
        self.cache.index_copy_(0, at, x[None])
        total += x
        return old + self.cache.sum(0) * self.calls

    buffers = {"cache": nn.Buffer(torch.randn(5, 3)), "calls": nn.Buffer(torch.tensor(7))}
    return module_of(forward, hidden=torch.randn(3), **buffers)


def test_state_goes_in_and_out(exported):
    model, total = stateful(), torch.zeros(3)
    module = exported(lower(model, [torch.ones(3), torch.tensor([0]), torch.zeros(3)]))
    served = module.Model()
    state = served.initial_state() | {"total": total.numpy().copy()}
    assert set(state) == {"hidden", "cache", "calls", "total"}
    for step in range(4):
        x, before = torch.randn(3), {name: array.copy() for name, array in state.items()}
        outputs = served(x.numpy(), [step], **state)
        np.testing.assert_equal(state, before)
        assert_same([outputs["output"]], [model(x, torch.tensor([step]), total)])
        state = served.next_state(outputs)
    assert_same([state["cache"], state["total"]], [model.cache, total])

    def in_place(x, at, **instead):
        arrays = {"x": x.numpy(), "at": np.array([at]), "output": np.empty(3, "float32"), **state}
        arrays |= {f"next_{name}": array for name, array in state.items()} | instead

        def tensors(ports):
            kinds = [(arrays[port.name], module._DTYPES.index(port.dtype)) for port in ports]
            return (module._Tensor * len(ports))(
                *((array.ctypes.data, dtype, array.ndim, array.shape) for array, dtype in kinds)
            )

        run = module._library.out0_run
        return run(served._handle, tensors(module.INPUTS), tensors(module.OUTPUTS)), arrays

    before = {name: array.copy() for name, array in state.items()}
    assert in_place(x, 5)[0] == module._STATUSES.index("fault")
    for wrong in ({"output": state["total"]}, {"next_hidden": state["cache"][0]}):
        assert in_place(x, 1, **wrong)[0] == module._STATUSES.index("bad_argument")
    np.testing.assert_equal(state, before)
    status, arrays = in_place(x, 4)
    expected = [model(x, torch.tensor([4]), total), model.cache, model.hidden, total]
    assert status == 0
    assert_same([arrays[name] for name in ("output", "cache", "hidden", "total")], expected)


@torch.no_grad()
def test_a_language_model_decodes_with_its_cache(exported):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    cache, token = model(torch.randint(50, (1, 5))).past_key_values, torch.tensor([[3]])
    given = {"past_key_values": cache}
    module = exported(lower(model, [token], sample_kwargs=given, dynamic_shapes=True))
    served, (layer,) = module.Model(), cache.layers
    names = [port.name for port in module.INPUTS[1:]]
    state = dict(zip(names, (layer.keys.numpy(), layer.values.numpy()), strict=True))
    for _ in range(3):
        outputs, logits = served(token.numpy(), **state), model(token, **given).logits
        assert_same([outputs["logits"]], [logits])
        state, token = served.next_state(outputs), logits.argmax(-1)
    assert_same(state.values(), [layer.keys, layer.values])


@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
def test_fewer_bits_from_a_saved_and_refitted_model(kind, exported, tmp_path):
    dtype, precision = (torch.bfloat16, None) if kind == "bfloat16" else (torch.float32, kind)
    model, other = (nn.Linear(256, 128).to(dtype).eval() for _ in range(2))
    x = torch.randn(3, 256).to(dtype)
    lower(model, x, precision=precision).save(tmp_path / "model.acc")
    lowered = load(tmp_path / "model.acc")
    lowered.refit(other.state_dict() if precision else {}, strict=False)
    (actual,) = exported(lowered).Model()(x.float().numpy()).values()
    assert torch.equal(torch.from_numpy(actual), lowered(x).float())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_from_many_threads_and_from_a_forked_child(exported):
    model = nn.Sequential(nn.Linear(128, 9000), nn.Linear(9000, 128)).eval()  # several chunks
    lowered = lower(model, torch.ones(2, 128), dynamic_shapes=(ROWS,))
    served = exported(lowered).Model(threads=3)
    cases = [(x.numpy(), lowered(x).numpy()) for x in map(torch.randn, range(1, 20), [128] * 19)]

    def check(case):
        np.testing.assert_allclose(served(case[0])["output"], case[1], atol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, cases))
    child = multiprocessing.get_context("fork").Process(target=check, args=cases[-1:], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_users_names_stay_text(exported):
    class Table(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids)  # */ "??/ \ %s %n

    name, ids = "".join(AWKWARD_NAMES) + "\n#error??/", torch.tensor([1])
    model = module_of(lambda self, given: {name: self.get_submodule(name)(given[name])})
    model.add_module(name, Table(3, 2))
    served = exported(lower(model, [{name: ids, "*/\n#error": "\n#error\\"}])).Model()
    assert_same(served([2]).values(), [model({name: ids + 1})[name].detach()])
    with pytest.raises(RuntimeError) as caught:
        served([3])
    assert "<script>卷积层" in str(caught.value) and '*/ "??/ \\ %s %n' in str(caught.value)


def counting(self, x):
    self.count += 1
    return x * self.count


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x.digamma().erfinv(), r"digamma would need PyTorch.*\n.*refused: erfinv"),
        (lambda self, x: x.relu(), "relu would need PyTorch, since it is in leave_to_pytorch"),
        (lambda self, x: x[x > 0] * 2, "would need PyTorch"),
        (lambda self, x: x[: x.long().sum()], "would need PyTorch"),
        (lambda self, x: x + torch.rand(3), "rand would need PyTorch"),
        (lambda self, x: x * (x.sum().item() + 1), "from the values of another"),
        (lambda self, x: (x + 1, x.sum().item()), "a Python number"),
        (lambda self, x: x.view(1, 1, 1, 1, 1, 1, 1, 1, 3), "output has 9 dims"),
        (lambda self, x: None, "returns no tensor"),
        (counting, "changes .*count"),
    ],
)
def test_what_needs_pytorch_is_refused_by_name(forward, message, tmp_path):
    model = module_of(forward, count=1)
    lowered = lower(model, torch.ones(3), leave_to_pytorch=[acc_ops.relu], verify=False)
    with pytest.raises(UnsupportedOpError, match=message):
        lowered.export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_bad_request_is_refused(tmp_path):
    lowered = lower(torch.sin, torch.ones(3))
    (tmp_path / "file").touch()
    (tmp_path / "project" / "src").mkdir(parents=True)
    for path, options, message in (
        ("file", {}, "not a folder"),
        ("none/out", {}, "does not exist"),
        ("project", {}, "has a src that is not from an export"),
        ("out.onnx", {}, 'backend="onnx"'),
        ("out", {"target": "native"}, "choose from avx512bf16"),
        ("out", {"name": "my-model"}, "cannot be the name"),
        ("out", {"name": "json"}, "is taken"),
    ):
        with pytest.raises(UsageError, match=message):
            lowered.export(tmp_path / path, **options)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "project", "src"]


def test_an_export_replaces_an_earlier_one_whole_or_not_at_all(tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def fail(*_):
        raise BuildError("no room")

    folder, model, x = tmp_path / "3 Models; $(x)", nn.Linear(3, 2).eval(), torch.ones(3)
    lowered = lower(model, x)
    lowered.export(folder)
    (folder / "notes.txt").write_text("mine")
    module = imported(folder)
    served, earlier = module.Model(), lowered(x)
    assert module.__name__ == "model_3_models_x"
    before = contents()
    with torch.no_grad():
        model.bias += 1
    with monkeypatch.context() as patched:
        patched.setattr(toolchain.Toolchain, "symbols", fail)
        for path in (folder, tmp_path / "new"):
            with pytest.raises(BuildError):
                lowered.export(path)
    assert contents() == before and list(tmp_path.iterdir()) == [folder]
    lowered.export(folder)
    assert contents().keys() == before.keys() and contents() != before
    assert_same(served(x.numpy()).values(), [earlier])
    with pytest.raises(module.ModelError, match="another export"):
        module.Model()  # this process still has the earlier library
    assert_same(imported(folder.rename(tmp_path / "a")).Model()([1] * 3).values(), [earlier + 1])
