"""`optimize` learns from calls, within bounds, and every call is eager's in effect."""

import copy
import logging
import time
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lowering import optimize, stats
from tests.support import hazards
from tests.support.hazard_harness import run_in_place
from tests.support.models import image, planted, small_cnn


class Around(nn.Module):
    """Two layers, and a `forward` that the test writes."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.written = nn.Linear(4, 4), nn.Linear(4, 4), forward
        self.eval()

    def forward(self, *args, **kwargs):
        return self.written(self, *args, **kwargs)


def twins(forward):
    model = Around(forward)
    return copy.deepcopy(model), optimize(model)


def counts(model):
    found = stats(model).modules
    return {each.path: (each.builds, each.native_calls, each.eager_calls) for each in found}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", hazards.CASES, ids=lambda case: case.name)
def test_no_hazard_is_wrong_or_refused(case):
    (result,) = run_in_place([case], optimize)
    assert result.verdict == "ok", result.detail


@pytest.mark.parametrize("backend", ["cpu", "cuda", "onnx", "reference"])
def test_sizes_that_change_become_symbols(backend, device_for):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU()).eval().to(device := device_for(backend))
    eager = copy.deepcopy(model)
    assert optimize(model, backend=backend) is model
    for shape in [(2, 3), (2, 5), (2, 9), (4, 9), (1, 1), (7, 2), (2, 3)]:
        x = torch.randn(*shape, 4, device=device)
        assert_close(model(x), eager(x))
    assert counts(model) == {"": (3, 7, 0)}


def test_numbers_that_keep_changing_become_symbols():
    def forward(self, x, step, options):
        options["seen"] += 1
        return self.a(x * options["gain"][0]) + torch.tensor([step]) + options["seen"], step + 1

    eager, model = twins(forward)
    for step in range(12):
        x, ours, theirs = torch.randn(2, 4), *({"gain": (step / 3,), "seen": step} for _ in "ab")
        assert_close(model(x, step, options=ours), eager(x, step, options=theirs))
        assert ours == theirs
    assert counts(model) == {"": (3, 12, 0)}
    assert_close(model(x, 2.5, options=ours), eager(x, 2.5, options=theirs))


def test_a_number_that_python_decides_on_is_still_guarded():
    eager, model = twins(lambda self, x, n: self.a(x) * n if n % 5 else self.b(x)[: n // 5])
    for n in range(1, 22):
        assert_close(model(x := torch.randn(3, 4), n), eager(x, n))
    assert counts(model)[""][2] == 0


def test_each_side_of_a_branch_on_values_gets_a_variant():
    eager, model = twins(lambda self, x: self.a(x) if x.sum() > 0 else self.b(x))
    for sign in [1, -1, -1, 1, -1, 1]:
        assert_close(model(x := sign * torch.rand(2, 4)), eager(x))
    assert counts(model) == {"": (2, 6, 0)}


def test_a_miss_repeats_no_draw_and_no_effect():
    def forward(self, x, log):
        self.calls += 1
        noisy = self.a(x.add_(1)) + torch.randn(4)
        log.append(noisy)
        return self.b(noisy) if x.sum() > 0 else noisy * torch.rand(4)

    outcomes = []
    for model in twins(forward):
        torch.manual_seed(1)
        model.register_buffer("calls", torch.zeros(()))
        calls = [(sign * torch.rand(2, 4) * 9, []) for sign in [1, -1, 1, -1, -1]]
        outcomes.append(([model(*call) for call in calls], calls, model.calls, torch.rand(1)))
    assert_close(*outcomes)
    assert counts(model) == {"": (2, 5, 0)}


def _prints(self, x):
    print("called")
    return self.b(self.a(x))


def _logs(self, x):
    logging.getLogger(__name__).warning("called")
    return self.b(self.a(x))


@pytest.mark.parametrize("forward", [_prints, _logs])
def test_what_a_model_says_it_says_once_a_call(forward, capsys, caplog):
    model = optimize(Around(forward))
    for _ in range(3):
        model(torch.randn(2, 4))
    assert (capsys.readouterr().out + caplog.text).count("called") == 3
    assert counts(model) == {"": (0, 0, 3), "a": (1, 3, 0), "b": (1, 3, 0)}


def test_the_clock_is_not_frozen():
    model, x = optimize(Around(lambda self, x: (self.a(x), time.perf_counter_ns()))), torch.ones(4)
    assert model(x)[1] < model(x)[1]


def test_children_take_over_from_a_module_that_cannot_be_captured():
    def forward(self, x):
        return self.b(torch.from_numpy(self.a(x).numpy() ** 2))

    eager, model = twins(forward)
    for _ in range(3):
        assert_close(model(x := torch.randn(2, 4)), eager(x))
    eager.b = nn.Linear(4, 4).eval()
    model.b = copy.deepcopy(eager.b)
    assert_close(model(x), eager(x))
    assert counts(model) == {"": (0, 0, 4), "a": (1, 4, 0), "b": (1, 1, 0)}
    assert f"{__file__}:{forward.__code__.co_firstlineno + 1}" in str(stats(model))
    assert "numpy" in str(stats(model))


@pytest.mark.parametrize(
    ("forward", "argument", "most"),
    [
        (lambda self, x, n: self.a(x)[: int(n)], lambda n: torch.tensor(n), 1),
        (lambda self, x, y: self.a(x) + sum(y[i] for i in range(len(y))), torch.ones, 9),
        (lambda self, x, text: self.a(x) * len(text), lambda n: "a" * n, 6),
        (lambda self, x, thing: self.a(x), lambda n: object(), 1),
        (lambda self, x, y: self.a(x) + sum(map(float, y)), lambda n: torch.rand(20), 0),
        (lambda self, x, items: self.a(x) * len(items), lambda n: [None] * n, 16),
    ],
    ids=["values", "sizes", "texts", "objects", "many_values", "forms"],
)
def test_builds_are_bounded(forward, argument, most):
    eager, model = twins(forward)
    optimize(model, backend="reference")
    for n in range(1, 41):
        assert_close(model(x := torch.randn(3, 4), given := argument(n)), eager(x, given))
    found = counts(model)
    assert found[""][0] <= most
    assert found[""][1] + found["a"][1] == 40


@pytest.mark.parametrize(
    "select",
    [lambda y, chosen: y[chosen], lambda y, chosen: y[torch.where(chosen)[0]]],
    ids=["mask", "where"],
)
@pytest.mark.parametrize(("classes", "steps_down"), [(3, False), (65, True)])
def test_a_long_loop_over_classes_stays_in_python(select, classes, steps_down):
    def forward(self, x, labels):
        y = self.a(x)
        return sum(select(y, labels == label).sum(0) for label in labels.unique())

    eager, model = twins(forward)
    x, labels = torch.randn(130, 4), torch.arange(130) % classes
    assert_close(model(x, labels), eager(x, labels))
    assert counts(model) == ({"": (0, 0, 1), "a": (1, 1, 0)} if steps_down else {"": (1, 1, 0)})
    assert ("unrolls into 65 selections" in str(stats(model))) == steps_down


def test_eagers_own_exceptions_are_raised():
    class TooLargeError(Exception):
        pass

    def forward(self, x, rows):
        if x.max() > 100:
            raise TooLargeError(float(x.max()))
        return self.a(x)[rows]

    eager, model = twins(forward)
    x, rows = torch.randn(3, 4), torch.tensor([0, 2])
    bad = [(x + 200, rows), (x, rows + 1), (torch.ones(3, 5), rows), (x,), (x.double(), rows)]
    for call in bad * 10:
        with pytest.raises(Exception) as expected:
            eager(*call)
        with pytest.raises(expected.type) as caught:
            model(*call)
        assert str(caught.value) == str(expected.value)
        assert_close(model(x, rows), eager(x, rows))
    model(torch.randn(5, 4), rows)
    assert counts(model)[""][:2] == (2, 51)


def test_a_failed_verification_is_one_warning_and_eagers_result():
    model = small_cnn()
    eager = copy.deepcopy(model)
    optimize(model, backend=planted)
    with pytest.warns(UserWarning, match="could not be built.*disagrees") as said:
        for batch in (2, 2, 3):
            assert_close(model(x := image(batch)), eager(x))
    assert len(said) == 1
    assert "disagrees with eager" in str(stats(model))
    assert counts(model)["0"][1] == 2


def test_a_call_that_records_gradients_is_eagers():
    eager, model = twins(lambda self, x: self.b(self.a(x)))
    model(x := torch.randn(2, 4))
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad") as said:
        for each in (eager, model, eager, model):
            each(x).sum().backward()
    assert [each.filename for each in said] == [__file__]
    assert_close(model.a.weight.grad, eager.a.weight.grad)
    model.requires_grad_(False)
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not model(x).requires_grad
        assert model(x.requires_grad_()).requires_grad
    assert counts(model) == {"": (1, 2, 3)}


def test_a_model_in_training_mode_is_left_in_it():
    model = optimize(nn.Sequential(nn.Linear(4, 64), nn.Dropout()))
    with pytest.warns(UserWarning, match=r"model\.eval\(\)"):
        assert (model(torch.ones(4)) == 0).any()
    assert counts(model) == {"": (0, 0, 1)}


def test_settings_around_a_call_are_respected():
    eager, model = twins(lambda self, x: (self.a(x), torch.ones(1), torch.is_inference(x + 1)))
    x = torch.randn(2, 4)
    assert_close(model(x), eager(x))
    with torch.autocast("cpu"):
        assert_close(model(x), eager(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(model(x), eager(x))
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.inference_mode():
        assert_close(model(x), eager(x))


def test_a_result_is_contiguous_where_eagers_is():
    model = optimize(nn.Conv2d(3, 4, 1).eval())
    model(image().to(memory_format=torch.channels_last))
    assert model(image()).is_contiguous()


def test_lazy_layers_get_their_weights_from_the_first_call():
    model, x = optimize(nn.Sequential(nn.LazyLinear(3)).eval()), torch.randn(2, 4)
    assert_close(model(x), model(x))
    assert counts(model) == {"": (1, 1, 1)}


def test_a_function_comes_back_wrapped():
    fast = optimize(lambda x, y=2: x.sin() * y)
    assert_close(fast(x := torch.randn(3)), x.sin() * 2)
    assert stats(fast).native_calls == 1
