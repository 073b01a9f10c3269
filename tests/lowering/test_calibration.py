"""`calibration=` and `max_error=`."""

import copy
import itertools
import logging
import math
import pickle
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from click.testing import CliRunner
from torch import nn

from acc.errors import UsageError, VerificationError
from lowering import load, lower, optimize, stats
from lowering.cli.main import main

pytestmark = pytest.mark.filterwarnings("error:.*far from eager")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def with_outliers(norm):
    """Two loud channels, as trained transformers have."""
    norm.weight.data[[3, 17]] = 40.0
    return norm


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = with_outliers(nn.LayerNorm(64))
        self.up, self.down = nn.Linear(64, 96), nn.Linear(96, 64)
        self.down.weight.data *= 30

    def forward(self, x):
        x = self.norm(x)
        return x + self.down(F.gelu(self.up(x)))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = with_outliers(nn.RMSNorm(64))
        self.gate, self.up = nn.Linear(64, 96, bias=False), nn.Linear(64, 96, bias=False)
        self.down = nn.Linear(96, 64, bias=False)
        self.up.weight.data[5] *= 50

    def forward(self, x):
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


def offset():
    """Its input is far from 0 on average."""
    return nn.Sequential(nn.Sigmoid(), nn.Linear(64, 32))


def cnn():
    first = nn.Conv2d(16, 32, 1)
    first.weight.data[5] *= 50
    return nn.Sequential(nn.Unflatten(1, (16, 2, 2)), first, nn.ReLU(), nn.Conv2d(32, 16, 2))


def chain(count=6):
    """Each layer adds to a stream, and the third adds by far the most."""

    class Chain(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = x + layer(x.tanh())
            return x

    model = Chain(nn.Linear(64, 64) for _ in range(count)).eval()
    for index, layer in enumerate(model):
        layer.weight.data *= 3 if index == 2 else 0.05
    return model


def calls(count=4, rows=16):
    return [torch.randn(rows, 64) for _ in range(count)]


def errors(lowered, model, inputs):
    return torch.stack([(lowered(x) - model(x)).norm() / model(x).norm() for x in inputs])


def formats(lowered):
    return [layer.format for layer in lowered.report.layers]


@pytest.mark.parametrize(
    ("make", "precision"), [(PostNorm, "int4"), (Gated, "int4"), (offset, "int4"), (cnn, "int8")]
)
def test_it_is_more_exact_on_other_inputs(make, precision):
    model, known, others = make().eval(), calls(), calls()
    plain = lower(model, known[0], precision=precision)
    calibrated = lower(model, known[0], precision=precision, calibration=known, fallback=False)
    assert errors(calibrated, model, others).mean() < 0.8 * errors(plain, model, others).mean()
    measured, reported = errors(calibrated, model, known), calibrated.report.error
    assert reported.mean == pytest.approx(float(measured.mean()), rel=1e-3)
    assert reported.worst == pytest.approx(float(measured.max()), rel=1e-3)
    assert f"{reported.mean:.2g} on average over 4 calls" in str(calibrated.report)


def test_statistics_that_would_do_harm_are_not_used():
    model, known = nn.Linear(64, 32, bias=False), calls(2)
    known[0] *= 1e-4  # a bias from the other call's mean would swamp it
    known[1] += 5
    plain = lower(model, known[0], precision="int8")
    calibrated = lower(model, known[0], precision="int8", calibration=known)
    assert torch.equal(calibrated(known[0]), plain(known[0]))


def test_it_saves_pickles_and_refits(tmp_path):
    model, other, known = PostNorm().eval(), PostNorm().eval(), calls()
    lowered = lower(model, known[0], precision="int4", calibration=known)
    lowered.save(tmp_path / "model.acc")
    loaded = load(tmp_path / "model.acc")
    for twin in (loaded, pickle.loads(pickle.dumps(lowered))):
        assert torch.equal(twin(known[1]), lowered(known[1]))
        assert twin.report.error == lowered.report.error
    loaded.refit(other.state_dict())
    assert loaded.report.error is None
    plain = lower(other, known[0], precision="int4")
    assert errors(loaded, other, known).mean() < 0.8 * errors(plain, other, known).mean()
    loaded.save(tmp_path / "again.acc")
    assert torch.equal(load(tmp_path / "again.acc")(known[1]), loaded(known[1]))


def test_calls_may_have_other_sizes_than_the_sample():
    model, x = offset().eval(), torch.randn(16, 64)
    known = (torch.randn(rows, 64) for rows in range(20, 40))
    calibrated = lower(model, x, precision="int4", calibration=known)
    assert calibrated.report.error.calls == 20
    plain = lower(model, x, precision="int4")
    assert errors(calibrated, model, [x]) < 0.8 * errors(plain, model, [x])


def test_calls_may_each_bring_an_object_that_the_tracer_cannot_look_into():
    layers, known = offset().eval(), [(x, object()) for x in calls(12)]
    lowered = lower(lambda x, tag: layers(x), known[0], precision="int4", calibration=known)
    assert lowered.report.error.calls == 12


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([offset()])

    def forward(self, x):
        return self.parts[0](torch.from_numpy(x.numpy() * 2))


@pytest.mark.parametrize("make", [offset, Untraceable])
def test_optimize_takes_it(make):
    model, known, others = make().eval(), calls(), calls(2, rows=9)
    plain = optimize(copy.deepcopy(model), precision="int4")
    calibrated = optimize(copy.deepcopy(model), precision="int4", calibration=known)
    assert errors(calibrated, model, others).mean() < 0.8 * errors(plain, model, others).mean()
    assert stats(calibrated).native_calls


def test_optimize_holds_the_calls_of_a_function_to_max_error():
    model, known = chain(), calls()
    eager = copy.deepcopy(model)
    optimize(model, precision="int4", calibration=lambda: [model(x) for x in known], max_error=0.02)
    assert errors(model, eager, known).max() <= 0.02
    assert "5 layer(s) in int4" in str(stats(model))
    assert "on average over 4 calls" in str(stats(model))
    with pytest.warns(UserWarning, match="each of its parts, and not of the whole: parts.0"):
        optimize(Untraceable().eval(), precision="int8", calibration=known, max_error=0.1)
    with pytest.raises(UsageError, match="no calls on which"):
        optimize(eager, precision="int8", max_error=0.1)


def test_a_language_model_is_calibrated_on_prompts_and_then_generates():
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=96, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    with_outliers(model.model.norm)
    prompts = [{"input_ids": torch.randint(96, (1, length))} for length in (9, 12, 20)]
    plain = optimize(copy.deepcopy(model), precision="int4")
    calibrated = optimize(copy.deepcopy(model), precision="int4", calibration=prompts)
    expected = model(**prompts[2]).logits
    gaps = [(each(**prompts[2]).logits - expected).norm() for each in (calibrated, plain)]
    assert gaps[0] < gaps[1]
    assert calibrated.generate(**prompts[0], min_new_tokens=3, max_new_tokens=3).shape == (1, 12)
    assert stats(calibrated).eager_calls == 0


def test_calibrating_leaves_the_model_and_the_calls_as_they_were():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.seen = chain(3), nn.Buffer(torch.zeros(64))

        def forward(self, x):
            self.seen += x.mul_(2).mean(0)
            return self.layers(x + self.seen)

    model, known = Counting().eval(), calls(2)
    before = copy.deepcopy(known)
    lower(model, known[0], precision="int4", calibration=known, max_error=0.02)
    assert not model.seen.any()
    assert not model.seen.requires_grad
    assert all(map(torch.equal, known, before))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "no inputs to calibrate on"),
        ({"calibration": "data.npz"}, "no inputs to calibrate on"),
        ({"calibration": itertools.repeat(torch.ones(16, 64))}, "may have no end"),
        ({"calibration": map(torch.empty(16, 64).copy_, calls(2))}, "overwrote a call"),
        ({"calibration": ["Some text."]}, "only text"),
        ({"calibration": lambda: None}, "never called the model"),
        ({"calibration": [3]}, "a call is a int"),
        ({"calibration": [*calls(1), torch.ones(16, 63)]}, "fails on calibration call 1"),
        ({"calibration": [(torch.ones(16, 64), torch.ones(16))]}, "with no labels"),
        ({"calibration": [torch.ones(16, 64).double()]}, "fails on calibration call 0"),
        ({"calibration": [torch.full((16, 64), math.nan)]}, "call 0 has a NaN"),
        ({"calibration": [torch.full((16, 64), math.inf)]}, "given a NaN or an infinity"),
        ({"calibration": [torch.ones(16, 64, device="meta")]}, "a meta tensor"),
        ({"calibration": calls(1), "precision": None}, "calibration is for a narrow precision"),
        ({"max_error": 0.1, "precision": None}, "max_error is for a narrow precision"),
        *(({"max_error": bad}, "max_error is") for bad in (0, -1, math.nan, "0.1", True)),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        lower(nn.Linear(64, 32), torch.randn(16, 64), **{"precision": "int8"} | options)


def test_optimize_is_not_begun_on_bad_calls():
    model = nn.Linear(64, 32)
    with pytest.raises(UsageError, match="training mode"):
        optimize(model, precision="int8", calibration=lambda: pytest.fail("it was run"))
    with pytest.raises(UsageError, match="fails on calibration call 0"):
        optimize(model.eval(), precision="int8", calibration=[torch.ones(3)])
    assert "forward" not in vars(model)


def test_max_error_widens_the_layer_that_matters_and_the_choice_saves(tmp_path):
    model, known = chain(), calls()
    assert lower(model, known[0], precision="int4").report.error.worst > 0.04
    lowered = lower(model, known[0], precision="int4", calibration=known, max_error=0.02)
    assert errors(lowered, model, known).max() <= 0.02
    assert formats(lowered) == ["int4", "int4", "int8", "int4", "int4", "int4"]
    lowered.save(tmp_path / "model.acc")
    loaded = load(tmp_path / "model.acc")
    assert formats(loaded) == formats(lowered)
    assert torch.equal(loaded(known[0]), lowered(known[0]))


def test_max_error_alone_is_measured_on_the_sample_even_with_no_gradient():
    model, x = chain(), torch.randn(200, 64)
    with torch.inference_mode():
        lowered = lower(lambda x: model(x).argmax(1), x, precision="int4", max_error=0.03)
    assert (lowered(x) != model(x).argmax(1)).float().mean() <= 0.03
    assert "int4" in formats(lowered)


def test_max_error_says_when_nothing_or_no_layer_can_be_narrow():
    model, x = chain(2), torch.randn(16, 64)
    with pytest.warns(UserWarning, match="no layer is narrow"):
        lowered = lower(model, x, precision="int8", max_error=2e-6)
    assert "2 layer(s) in fp32, since max_error keeps it wide" in str(lowered.report)
    with pytest.raises(VerificationError, match="cannot be kept within max_error=1e-12"):
        lower(model, x, precision="int8", max_error=1e-12)


def test_max_error_takes_a_few_builds_however_many_layers_there_are(caplog):
    model, x = chain(24), torch.randn(16, 64)
    with caplog.at_level(logging.INFO, "acc.progress"):
        lowered = lower(model, x, precision="int4", max_error=0.008, verify=False)
    assert 1 <= sum("widenings" in record.message for record in caplog.records) <= 5
    assert errors(lowered, model, [x]) <= 0.008
    assert "int4" in formats(lowered)


def test_the_command_line_takes_both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text("import torch\ndef make(): return torch.nn.Linear(64, 32)")
    Path("calls").mkdir()
    for index, x in enumerate(calls(3)):
        np.save(f"calls/{index}.npy", x.numpy())
    words = "build model.py:make 16x64 -q -o model.acc --precision int4 --max-error 0.02".split()
    built = CliRunner().invoke(main, [*words, "--calibration", "calls"])
    assert "on average over 3 calls" in built.output
    assert formats(load("model.acc")) == ["int8"]
    CliRunner().invoke(main, [*words, "--full-weights"])
    load("model.acc").save("again.acc", full_weights=True)
    refused = CliRunner().invoke(main, [*words, "--calibration", "16x64"])
    assert refused.exit_code == 2
    assert "neither a file of tensors nor a folder" in refused.output


def test_a_calibrated_model_follows_its_adapters():
    config = peft.LoraConfig(r=4, target_modules=["1"], init_lora_weights=False)
    eager, known = peft.get_peft_model(offset(), config).eval(), calls(2)
    model = optimize(copy.deepcopy(eager), precision="int4", calibration=known)
    assert errors(model, eager, known).max() < 0.1
    with model.disable_adapter():
        assert errors(model, eager, known).min() > 0.1
        with eager.disable_adapter():
            assert errors(model, eager, known).max() < 0.1
    model.merge_adapter()
    assert errors(model, eager, known).max() < 0.1
    assert stats(model).eager_calls == 0


def test_max_error_widens_an_embedding_too():
    model, ids = nn.Embedding(1 << 14, 64), torch.arange(50)
    assert formats(lower(model, ids, precision="int8", max_error=0.003)) == ["bf16"]


def test_under_max_error_optimize_narrows_only_what_it_has_measured():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen, self.unseen = nn.Linear(64, 32), nn.Linear(64, 32)

        def forward(self, x, both):
            return self.seen(x), self.unseen(-x) if both else None

    model, x = Either().eval(), torch.randn(16, 64)
    expected = model.unseen(-x)
    optimize(model, precision="int8", calibration=[(x, False)], max_error=0.05)
    torch.testing.assert_close(model(x, True)[1], expected)
    assert "1 layer(s) in int8: seen" in str(stats(model))
