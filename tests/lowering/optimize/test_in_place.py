"""An optimized model is still the model, whatever is done to it."""

import copy
import inspect
import io
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from acc.errors import UsageError
from lowering import Backend, optimize, profile, restore, stats, write_report
from lowering.backends import reference
from tests.support.changes import OTHER_CHANGES, WEIGHT_CHANGES, Net, ids

CHANGES = WEIGHT_CHANGES | {name: change for name, (change, _) in OTHER_CHANGES.items()}
CONVERSIONS = {"double": nn.Module.double, "float": nn.Module.float}


def pair():
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Net())
    return models[0], optimize(models[1])


def apply(change, models, seed=0):
    for model in models:
        torch.manual_seed(seed)
        change(model)


@pytest.mark.filterwarnings("ignore:a gradient")
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_followed_natively(change):
    (eager, model), x = pair(), ids()
    model(x)
    apply(CHANGES[change], (eager, model))
    assert_close(model(x), eager(x), rtol=1e-4, atol=1e-4)
    assert stats(model).native_calls == 2
    assert stats(model).builds == (1 if change in WEIGHT_CHANGES else 2)


@pytest.mark.filterwarnings("ignore:a gradient")
@pytest.mark.parametrize("seed", range(4))
def test_calls_and_changes_in_any_order_give_eagers_results(seed):
    draw, (eager, model), done = random.Random(seed), pair(), []
    changes = CHANGES | CONVERSIONS
    del changes["shared_memory"]  # after which a write to a few rows through .data is not seen
    for step in range(60):
        if draw.random() < 0.3:
            done.append(draw.choice(sorted(changes)))
            apply(changes[done[-1]], (eager, model), step)
        x = ids(draw.choice([1, 2, 7]), draw.choice([1, 3, 20]))
        expected = eager(x)
        gap = (model(x) - expected).abs().max()
        assert gap <= 1e-3 * expected.abs().max(), done
    assert stats(model).native_calls >= 60


def test_going_back_to_an_earlier_state_builds_nothing():
    (eager, model), x = pair(), ids()
    for scale in [2, 3, 2, 3, 2]:
        eager.scale = model.scale = scale
        assert_close(model(x), eager(x))
    assert stats(model).builds == 2


def test_a_patched_class_is_followed(monkeypatch):
    (eager, model), x = pair(), ids()
    model(x)
    for cls, forward in [(nn.Dropout, lambda self, x: -x), (Net, lambda self, x: self.embed(x))]:
        monkeypatch.setattr(cls, "forward", forward)
        assert_close(model(x), eager(x))


def test_hooks_collect_on_every_call():
    (_, model), seen, latest = pair(), [], {}
    model.register_forward_pre_hook(lambda *_: seen.append("root"))
    model.norm.register_forward_hook(lambda _, __, out: seen.append(out))
    model.head.register_forward_hook(lambda _, __, out: latest.update(head=out))
    for _ in range(3):
        result = model(ids())
        assert len(seen) == 2
        assert_close(latest.pop("head"), result)
        seen.clear()
    assert stats(model).native_calls == 3


def test_it_keeps_its_class_signature_and_state():
    eager, model = pair()
    model(ids())
    assert type(model) is Net
    assert str(model) == str(eager)
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert inspect.getfullargspec(model.forward).args[-1] == "ids"
    assert model.forward.__code__ is Net.forward.__code__
    assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)


def _through_a_file(model):
    torch.save(model, stream := io.BytesIO())
    assert b"lowering.runtime" not in stream.getvalue()
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, _through_a_file])
def test_a_copy_is_a_plain_model_of_its_own(duplicate):
    (eager, model), x = pair(), ids()
    before = model(x)
    twin = duplicate(model)
    assert vars(twin).keys() == vars(eager).keys()
    twin.scale = eager.scale = 5
    assert_close(twin(x), eager(x))
    assert_close(model(x), before)


def test_a_module_with_its_own_deepcopy_can_be_copied():
    model = optimize(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).eval())
    before, twin = model(x := torch.randn(2, 4)), copy.deepcopy(model)
    twin.bias.add_(1)
    assert_close(twin(x), before + 1)
    assert_close(copy.deepcopy(twin)(x), before + 1)


def test_restore_undoes_it_all():
    (eager, model), x = pair(), ids()
    model(x)
    held = model.forward
    assert restore(model) is model
    for ours, theirs in zip(model.modules(), eager.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(held(x), eager(x))
    with pytest.raises(UsageError, match="not optimized"):
        stats(model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Net, {}, "not a module"),
        (Net(), {"backend": "cup"}, "did you mean 'cpu'"),
        (Net(), {"precision": "fp7"}, "no precision 'fp7'"),
        (torch.compile(Net(), backend="eager"), {}, "torch.compile"),
    ],
)
def test_a_mistake_is_named_at_once(model, options, message):
    with pytest.raises(UsageError, match=message):
        optimize(model, **options)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
def test_variants_share_one_packed_copy():
    class Wide(nn.Linear):
        def forward(self, x, act):
            return getattr(super().forward(x), act)()

    model, x = optimize(Wide(5000, 5000).eval()), torch.randn(2, 5000)  # 100 MB
    model(x, "relu")
    before = resident_megabytes()
    for _ in range(2):
        for act in ("tanh", "sin", "relu"):
            model(x, act)
        model.weight.mul_(2)
        model(x, "relu")
        assert resident_megabytes() - before < 60
    assert stats(model).builds == 3


def test_threads_are_served_while_a_variant_is_built():
    building, served = threading.Event(), threading.Event()

    class Pausing(reference.backend.builder):
        def finish(self, outputs):
            if threading.current_thread().name == "builder":
                building.set()
                served.wait(60)
            super().finish(outputs)

    backend = Backend("pausing", Pausing, sizes="any")
    backend.converters |= reference.backend.converters
    eager, model = pair()
    optimize(model, backend=backend)(ids())
    builder = threading.Thread(target=torch.no_grad()(model), args=[ids(9)], name="builder")
    builder.start()
    assert building.wait(60)
    for x in (ids(), ids(4)):
        assert_close(model(x), eager(x))
    served.set()
    builder.join()
    assert (stats(model).native_calls, stats(model).eager_calls) == (3, 1)


def test_a_build_undoes_nothing_under_another_threads_call():
    class Lazy(nn.Linear):
        table = None

        def forward(self, x, seconds):
            if self.table is None:
                self.table = torch.ones(4)
            if outside.locked():
                outside.release()
            held.acquire(timeout=seconds)  # a trace stops at `time.sleep`
            return super().forward(x) + self.table

    outside, held = threading.Lock(), threading.Lock()
    outside.acquire(), held.acquire()
    model, x = optimize(Lazy(4, 4).eval()), torch.randn(2, 4)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(torch.no_grad()(model), x, 0.02)
        assert outside.acquire(timeout=60)
        assert_close(model(x, 0.3), first.result())
    assert stats(model).builds == 1


def test_a_forward_that_waits_for_a_thread_of_its_own_is_not_stuck(monkeypatch):
    class Delegating(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.no_grad()(self[0]), x).result()

    monkeypatch.setattr("lowering.runtime.adaptive.turns.PATIENCE", 0.05)
    model, x = optimize(Delegating(nn.Linear(4, 4)).eval()), torch.randn(2, 4)
    assert_close(model(x), x @ model[0].weight.T + model[0].bias)


def test_many_threads_learn_together():
    eager, model = pair()
    calls = [ids(1 + n % 4, 1 + n % 7) for n in range(28)]
    expected = [eager(x) for x in calls]

    @torch.no_grad()
    def work(start):
        for turn in range(start, start + 150):
            assert_close(model(calls[turn % 28]), expected[turn % 28], rtol=1e-4, atol=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    work(0)
    assert stats(model).native_calls >= 150


def test_the_debugging_tools_take_it(tmp_path):
    _, model = pair()
    model.norm.register_forward_hook(lambda _, __, out: out + torch.from_numpy(out.numpy()))
    times = profile(model, ids(), repeat=1)
    assert {"blocks.0.0", "head"} <= {kernel.layer for kernel in times.kernels}
    write_report(model, tmp_path / "report.html", profile=times)
    page = (tmp_path / "report.html").read_text()
    assert "takes a tensor that depends on an input out of torch" in page
    assert "blocks.1" in page


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_build_shows_itself_on_a_terminal_only(is_terminal, monkeypatch):
    class Screen(io.StringIO):
        shown = threading.Event()

        def isatty(self):
            return is_terminal

        def flush(self):
            self.shown.set()

    class Slow(reference.backend.builder):
        def finish(self, outputs):
            Screen.shown.wait(60 if is_terminal else 0.2)
            super().finish(outputs)

    backend = Backend("slow", Slow, sizes="any")
    backend.converters |= reference.backend.converters
    monkeypatch.setattr("lowering.runtime.notices._PATIENCE", 0.01)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    optimize(Net(), backend=backend)(ids())
    assert ("acc: building Net" in screen.getvalue()) == is_terminal


def test_a_second_process_compiles_nothing(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    program = (
        "import torch, lowering; from tests.support.changes import Net, ids\n"
        "torch.set_grad_enabled(False); model = lowering.optimize(Net())\n"
        "for batch in (2, 3, 4): model(ids(batch))\n"
        "assert lowering.stats(model).native_calls == 3"
    )
    env = os.environ | {"CC": str(compiler), "ACC_CACHE_DIR": str(tmp_path / "cache")}
    compiles = []
    for _ in range(2):
        log.write_text("")
        subprocess.run(
            [sys.executable, "-c", program], env=env, cwd=Path(__file__).parents[3], check=True
        )
        compiles.append(log.read_text().count("-shared"))
    assert compiles[0] > 0
    assert compiles[1] == 0
