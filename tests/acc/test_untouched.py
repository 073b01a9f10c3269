"""A trace runs no code that the model does not, and leaves the process as it found it."""

import collections
import contextlib
import os
import signal
import sys
import threading
import types
import warnings

import pytest
import torch
from torch import nn

from acc import acc_tracer
from acc.capture import session
from acc.errors import TraceError
from acc.ir import structure
from lowering import lower
from tests.support.hazard_harness import module_of
from tests.support.tracing import assert_like_eager, checked_trace, op_names

SPECIAL = """getitem setitem delitem iter reversed len bool eq contains getattr getattribute
    setattr delattr repr""".split()
ORDINARY = "keys values items get pop clear copy update extend".split()


def tattling(base, ran):
    """A subclass of `base` that notes each use of its own code."""

    def method(name):
        def run(self, *args):
            ran.append(name)
            if not hasattr(base, name):
                raise AttributeError(name)
            return getattr(base, name)(self, *args)

        return run

    names = [*(f"__{name}__" for name in SPECIAL), *ORDINARY]
    members = {name: method(name) for name in names}
    for name in ("__class__", "__wrapped__", "func", "args", "__self__"):
        members[name] = property(lambda self, name=name: ran.append(name))
    return type("Tattling", (base,), members)


@pytest.mark.parametrize(
    ("base", "contents"),
    [
        (dict, [{"a": [1]}]),
        (collections.OrderedDict, [{"a": [1]}]),
        (collections.defaultdict, [list]),
        (list, [[[1]]]),
        (tuple, [[[1]]]),
        (set, [[1]]),
        (collections.deque, [[1], 3]),
        (object, []),
        (types.SimpleNamespace, []),
        (types.ModuleType, ["lazy"]),
    ],
)
def test_an_object_that_the_model_only_holds_is_not_run(base, contents):
    ran = []
    held = tattling(base, ran)(*contents)
    model = module_of(lambda self, x: held if x is None else x.relu())
    vars(model).update(held=held, within=[held])
    ran.clear()
    acc_tracer.trace(model, torch.ones(2))
    lower(model, torch.ones(2), backend="reference")(torch.ones(2))
    structure.tensors_in(structure.map_leaves(held, lambda leaf: leaf))
    assert ran == []


def test_a_table_is_restored_past_its_overrides_and_in_order():
    class Wrapping(collections.OrderedDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, [value])

    def forward(self, x):
        self.table["b"] = self.table.pop("a")
        self.table.last = 1
        return x

    model = module_of(forward, table=Wrapping(a=1, b=2))
    acc_tracer.trace(model, torch.ones(2))
    assert list(model.table.items()) == [("a", [1]), ("b", [2])] and vars(model.table) == {}


def test_a_module_that_the_model_imports_keeps_nothing_of_the_trace(tmp_path, monkeypatch):
    source = (
        "import torch\nCALL, TABLE = torch.nn.Module.__call__, torch.rand(2)\nN = TABLE.shape[0]"
    )
    (tmp_path / "imported_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def model(x):
        import imported_late

        return nn.functional.relu(x.view(len(x), -1)) + imported_late.TABLE

    traced = acc_tracer.trace(model, torch.ones(3, 2))
    assert_like_eager(traced, model, torch.randn(4, 2))
    module = sys.modules.pop("imported_late")
    assert module.CALL is nn.Module.__call__ and type(module.N) is int


def settings():
    return (
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.get_deterministic_debug_mode(),
        torch.get_float32_matmul_precision(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.allow_tf32,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.is_autocast_enabled("cpu"),
        list(warnings.filters),
        nn.Identity()(0),
    )


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_settings_that_the_model_changes_are_put_back(error):
    def model(x):
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.set_deterministic_debug_mode(1)
        torch.set_float32_matmul_precision("medium")
        torch.backends.mkldnn.enabled = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.autocast("cpu").__enter__()
        torch.set_default_device("meta")
        warnings.simplefilter("error", BytesWarning)
        nn.modules.module.register_module_forward_hook(lambda *call: 1)
        if error:
            raise error
        return x

    before = settings()
    with pytest.raises(error) if error else contextlib.nullcontext():
        acc_tracer.trace(model, torch.ones(2))
    assert settings() == before


def test_a_weight_keeps_its_version_its_flag_and_its_attributes():
    def forward(self, x):
        self.fc.weight[0].mul_(2)
        self.fc.weight.requires_grad_(False)
        self.fc.bias.requires_grad = False
        self.fc.bias.uses += 1
        return self.fc(x)

    model = module_of(forward, fc=nn.Linear(2, 2))
    model.fc.bias.uses = 0
    loss = model.fc.weight.square().sum()
    acc_tracer.trace(model, torch.ones(2))
    loss.backward()  # which checks the version
    assert model.fc.weight.requires_grad and model.fc.bias.requires_grad
    assert model.fc.bias.uses == 0


@pytest.mark.parametrize("where", ["built", "traced", "forward"])
def test_inference_mode(where):
    def forward(self, x):
        with torch.inference_mode(where == "forward" or torch.is_inference_mode_enabled()):
            return x + self.total.add_(1)

    with torch.inference_mode(where == "built"):
        model = module_of(forward, total=nn.Buffer(torch.zeros(2)))
    with torch.inference_mode(where != "forward"):
        traced = acc_tracer.trace(model, torch.ones(2))
        assert model.total.tolist() == [0, 0] and traced(torch.ones(2)).tolist() == [2, 2]
    assert model.total.is_inference() == (where == "built")
    assert not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def another_thread(work):
    """Gives a function that has a thread, which is already running, do `work`, and waits."""
    start, done, results = threading.Event(), threading.Event(), []
    over = threading.Event()

    def serve():
        start.wait()
        try:
            results.append(work())
        finally:
            done.set()
        over.wait()

    class Interjection:  # its state is out of a snapshot's reach
        __module__ = "threading"
        __call__ = staticmethod(lambda: (start.set(), done.wait()))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield Interjection(), results
    finally:
        start.set(), over.set()
        thread.join()


def test_another_threads_draws_are_neither_refused_nor_undone():
    torch.manual_seed(0)
    expected = torch.rand(2), torch.rand(2)
    torch.manual_seed(0)
    with another_thread(lambda: torch.rand(2)) as (interject, drawn):
        acc_tracer.trace(lambda x: interject() and x.cumsum(0).erfinv(), torch.ones(2))
    torch.testing.assert_close((drawn[0], torch.rand(2)), expected)


def test_unseen_seeding_is_refused_beside_another_thread():
    torch.manual_seed(0), torch.rand(1)
    with another_thread(int), pytest.raises(TraceError, match="random state"):
        acc_tracer.trace(lambda x: torch.default_generator.manual_seed(0) and x, torch.ones(2))


def test_seeding_of_a_gpu_is_recorded_or_else_refused(monkeypatch):
    generator, x = torch.Generator().manual_seed(1), torch.ones(2)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda.random, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda.random, "_lazy_call", lambda call, **_: call())
    traced = acc_tracer.trace(lambda x: torch.cuda.manual_seed(7) or x + 1, x)
    assert generator.initial_seed() == 1
    traced(x)
    assert generator.initial_seed() == 7
    imported = torch.cuda.manual_seed
    with pytest.raises(TraceError, match="random state"):
        acc_tracer.trace(lambda x: imported(8) or x + 1, x)
    with another_thread(lambda: torch.rand(2, generator=generator)) as (interject, _):
        acc_tracer.trace(lambda x: interject() and x + 1, x)


def test_another_thread_may_call_the_model_that_is_being_traced():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])
    call = torch.no_grad()(lambda: encoder(x, src_key_padding_mask=padding))
    expected, main = call(), threading.current_thread()
    with another_thread(call) as (interject, results):

        @encoder.register_forward_hook
        def meanwhile(*_):
            if threading.current_thread() is main:
                interject()

        checked_trace(encoder, x, sample_kwargs={"src_key_padding_mask": padding})
    torch.testing.assert_close(results, [expected])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("forker", ["the model", "another thread"])
def test_a_forked_child_is_free_of_the_trace(forker):
    call = nn.Module.__call__

    def fork():
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        status = 1
        try:
            signal.alarm(60)
            names = []
            thread = threading.Thread(
                target=lambda: names.extend(op_names(acc_tracer.trace(nn.ReLU().eval(), x)))
            )
            thread.start(), thread.join()
            clean = nn.Module.__call__ is call and "len" not in globals()
            status = int(not (clean and names == ["relu"] and torch.rand(1).item() < 1))
        finally:
            os._exit(status)

    x, (read, write) = torch.ones(2), os.pipe()
    report = lambda: os.write(write, b"%d" % fork())  # noqa: E731
    with another_thread(report if forker == "another thread" else int) as (interject, _):
        acc_tracer.trace(lambda x: (report if forker == "the model" else interject)() and x, x)
    assert os.read(read, 8) == b"0"
    os.close(read), os.close(write)


class StandIn:
    stands_in_for_forward = True

    def __init__(self, module):
        self.module, self.calls = module, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return type(self.module).forward(self.module, *args, **kwargs)


@pytest.mark.parametrize("bound", [False, True])
def test_a_stand_in_for_forward_is_ignored(bound):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])
    stand_in = encoder.forward = StandIn(encoder)
    model = types.MethodType(nn.TransformerEncoder.forward, encoder) if bound else encoder
    traced = acc_tracer.trace(model, [x, None, padding])
    assert encoder.forward is stand_in and not traced.convention.state
    assert_like_eager(traced, encoder, src=x, mask=None, src_key_padding_mask=padding)
    with session.undone(encoder, []):
        stand_in.calls = 7
    assert stand_in.calls == 7


def test_a_bound_method_is_traced_as_its_module_is():
    inner = module_of(lambda self, x: x.view(len(x), -1))
    model = nn.Sequential(inner).eval()
    traced = acc_tracer.trace(model.forward, torch.ones(2, 3, 4))
    assert_like_eager(traced, model, torch.randn(5, 3, 4))
