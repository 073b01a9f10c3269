"""Where onnxruntime would depart from eager: sizes, long sums, NaN, and what it rejects."""

import gc
import itertools
import math
import weakref

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from acc import acc_ops
from acc.errors import AccError, RunError
from lowering import assert_agrees, lower
from lowering.backends.onnx import backend, session
from lowering.kit.backend import Converter
from lowering.kit.fallback import FallbackWarning
from lowering.testing import check_converter
from tests.support.hazard_harness import module_of

pytestmark = pytest.mark.filterwarnings("error::lowering.kit.fallback.FallbackWarning")
TABLE = torch.arange(10.0).view(5, 2)


def on_onnx(model, *sample, dynamic=None):
    dims = dynamic and [{dim: Dim(f"n{dim}") for dim in dynamic}] * len(sample)
    return lower(model, list(sample), backend="onnx", dynamic_shapes=dims, fallback=False)


def exported(lowered, folder):
    lowered.export(folder / "m.onnx")
    runtime = onnxruntime.InferenceSession(folder / "m.onnx")
    (given,) = runtime.get_inputs()
    return lambda x: torch.from_numpy(runtime.run(None, {given.name: x.numpy()})[0])


def rows(x):
    return x.shape[0]


AT_EVERY_SIZE = {
    "mean of nothing": lambda x: x[2:].mean(0),
    "count of nothing": lambda x: (x[2:] > 0).sum(),
    "any of nothing": lambda x: (x[2:] > 9).any(),
    "maximum of nothing": lambda x: x[2:].amax(0),
    "product over nothing": lambda x: x[2:].T @ x[2:],
    "softmax of nothing": lambda x: x[2:].softmax(0),
    "views of nothing": lambda x: x[2:].T.reshape(3, 1, -1).expand(3, 2, -1) * 2,
    "roll of nothing": lambda x: x[2:].roll(2, 0),
    "start from the end": lambda x: x.narrow(0, -1 - rows(x) // 2, 1) * 2,
    "slice from the end": lambda x: x[-1 - rows(x) // 2 : 5] * 2,
    "position that turns negative": lambda x: x[rows(x) - 5] * 2,
    "count that turns negative": lambda x: x.repeat(rows(x) - 3, 1),
    "fill that turns negative": lambda x: torch.ones(rows(x) - 3, 3) + x[:1],
    "range that turns empty": lambda x: torch.arange(3, rows(x)) * x[0, 0],
    "k that turns negative": lambda x: x.topk(rows(x) - 3, 0)[0],
    "pad that turns to a crop": lambda x: F.pad(x, (0, 0, rows(x) - 4, 3), value=7.0),
    "crop of everything": lambda x: F.pad(x, (0, 0, 2, -3), value=7.0),
    "reflection that turns to a crop": lambda x: F.pad(x.T, (rows(x) - 4, 1), "reflect"),
    "wide reflection": lambda x: F.pad(x.T, (3, 1), "reflect"),
    "wide wrap": lambda x: F.pad(x.T, (1, 3), "circular"),
    "wide edge": lambda x: F.pad(x.T, (4, 3), "replicate"),
    "padding wider than the image": lambda x: F.conv1d(x.T, torch.ones(2, 3, 5), padding=4),
    "resize to the same": lambda x: F.interpolate(x.T[None], size=4, mode="linear"),
    "resize by three": lambda x: F.interpolate(x.T[None], scale_factor=3, mode="nearest-exact"),
    "division by a size": lambda x: (x * 9).long() // (rows(x) - 3),
    "sizes as data": lambda x: torch.tensor([rows(x), 2.5, -rows(x)]) * x[0],
}


@pytest.mark.parametrize("name", AT_EVERY_SIZE)
def test_at_every_size_it_agrees_or_fails_as_eager_does(name):
    model = AT_EVERY_SIZE[name]
    lowered = on_onnx(model, torch.randn(6, 3), dynamic=[0])
    for x in (torch.randn(count, 3) for count in range(1, 9)):
        try:
            model(x)
        except (RuntimeError, IndexError) as error:
            with pytest.raises((AccError, type(error))):
                lowered(x)
        else:
            assert_agrees(model, lowered, [x], tolerance=1e-5)


def test_a_size_of_one_is_expanded_to_none():
    lowered = on_onnx(lambda x: (x * 2)[None].expand(0, 2, 3).clone(), x := torch.randn(2, 3))
    assert lowered(x).shape == (0, 2, 3)


def test_a_file_fails_on_an_empty_tensor_that_runtimes_would_get_wrong(tmp_path):
    run = exported(on_onnx(lambda x: x[1:].mean(), torch.randn(4), dynamic=[0]), tmp_path)
    assert run(torch.arange(3.0)) == 1.5
    with pytest.raises(Exception, match=session.CHECK):
        run(torch.ones(1))


def test_a_factor_that_torch_rounds_down_takes_the_pixels_that_it_does():
    def model(x):
        return F.interpolate(x, scale_factor=41.0)

    lowered = lower(model, [torch.randn(1, 1, 2)], backend="onnx", dynamic_shapes=[{2: Dim("n")}])
    assert_agrees(model, lowered, [torch.randn(1, 1, 9)])


WITH_AN_INDEX = {
    "getitem": lambda i: TABLE[i],
    "two indices": lambda i: TABLE[i, i * 0],
    "embedding": lambda i: F.embedding(i, TABLE),
    "index_select": lambda i: TABLE.index_select(0, i),
    "gather": lambda i: TABLE.gather(0, i[:, None]),
    "scatter": lambda i: TABLE.scatter(0, i[:, None], 1.0),
    "index_add": lambda i: TABLE.index_add(0, i, TABLE[:2]),
    "index_copy": lambda i: TABLE.index_copy(0, i, TABLE[:2]),
    "index_put": lambda i: TABLE.index_put((i,), TABLE[:2]),
    "one_hot": lambda i: F.one_hot(i, 5),
    "bag": lambda i: F.embedding_bag(i[None], TABLE),
}


@pytest.mark.parametrize("name", WITH_AN_INDEX)
def test_an_index_wraps_only_where_it_does_in_eager(name):
    model = WITH_AN_INDEX[name]
    lowered = on_onnx(model, torch.tensor([1, 2]))
    for index in (torch.tensor([1, last]) for last in (4, 5, -1, -5, -6, 2**32, -(2**63))):
        try:
            expected = model(index)
        except (RuntimeError, IndexError):
            with pytest.raises(RunError, match="test_onnx_edges"):
                lowered(index)
        else:
            torch.testing.assert_close(lowered(index), expected)


LONG = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "std": lambda x: x.std(0),
    "norm": lambda x: x.norm(dim=0),
    "logsumexp": lambda x: (x / 100).logsumexp(0),
    "pool": lambda x: F.adaptive_avg_pool1d(x.T[None], 1),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True)[:9],
    "rms_norm": lambda x: F.rms_norm(x, x.shape)[:9],
    "layer_norm": lambda x: F.layer_norm(x, x.shape)[:9],
    "softmax": lambda x: x.log_softmax(0)[:9],
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_sum_does_not_drift(name):
    model, x = LONG[name], torch.rand(500_000, 2) + 100
    lowered = on_onnx(model, torch.randn(5, 2), dynamic=[0])
    torch.testing.assert_close(lowered(x), model(x.double()).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("norm", [nn.GroupNorm(1, 2), nn.InstanceNorm1d(2), nn.LayerNorm(1000)])
def test_a_flat_signal_is_normalized_to_zero(norm):
    lowered = on_onnx(norm.eval(), torch.randn(1, 2, 1000))
    assert lowered(torch.full((1, 2, 1000), 123.7)).abs().max() < 1e-2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_nan_and_infinity_go_through_a_recurrent_layer_as_in_eager(kind):
    model, x = kind(4, 6, num_layers=2, bidirectional=True).eval(), torch.randn(3, 2, 4)
    lowered = on_onnx(model, x)
    for value, count in itertools.product((math.nan, math.inf), (1, 4)):
        x[1, 0, :count] = value
        assert_agrees(model, lowered, [x])
        x.normal_()
    with torch.no_grad():
        model.weight_hh_l1[0] = math.nan
    assert_agrees(model, lowered, [x])


@pytest.mark.parametrize(
    ("model", "sample"),
    [
        (nn.ConvTranspose1d(2, 2, 3, dilation=2, output_padding=1).eval(), torch.ones(1, 2, 5)),
        (lambda x: torch.einsum("...i,...i->...", x, x[0]), torch.ones(3, 3)),
    ],
)
def test_what_onnxruntime_is_known_to_reject_is_in_the_report(model, sample):
    assert len(lower(model, [sample], backend="onnx").report.fallbacks) == 1


def cannot_load(b, *, input):
    return input.named(b.op("NoSuchOp", input))


def cannot_run(b, *, input):
    far = b.cast(b.op("Add", input, b.cast(99, input.dtype)), torch.int64)
    return input.named(b.op("GatherElements", input, far))


@pytest.mark.parametrize("convert", [cannot_load, cannot_run])
def test_whatever_else_it_rejects_runs_in_pytorch_with_a_warning(convert, monkeypatch):
    monkeypatch.setitem(backend.converters, acc_ops.tanh, Converter(convert, ()))
    layer = nn.Linear(3, 3).eval()

    def model(x):
        return layer(x).tanh().T / rows(x)

    with pytest.warns(FallbackWarning, match="onnxruntime") as caught:
        assert_agrees(model, on_onnx(model, torch.randn(2, 3), dynamic=[0]), [torch.randn(5, 3)])
    assert sum(each.category is FallbackWarning for each in caught) == 1
    with pytest.raises(FallbackWarning):
        check_converter(backend, acc_ops.tanh)


def test_a_session_is_freed_as_soon_as_the_weights_change(monkeypatch):
    sessions, start = [], session.Session.__init__
    monkeypatch.setattr(
        session.Session,
        "__init__",
        lambda self, *parts: sessions.append(weakref.ref(self)) or start(self, *parts),
    )
    model, x = nn.Linear(3, 3).eval().requires_grad_(False), torch.randn(2, 3)
    lowered = on_onnx(model, x)
    gc.disable()
    try:
        model.weight.mul_(2)
        lowered(x)
        assert [each() is None for each in sessions] == [True, False]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_an_empty_sample_does_not_decide_the_scale_of_a_quantized_norm():
    vectors = [torch.ones(2)] * 4

    def model(x):
        image = torch.quantize_per_tensor(x[1:], 0.25, 4, torch.quint8)
        return torch.ops.quantized.batch_norm2d(image, *vectors, 0.0, 0.5, 100).dequantize()

    lowered = lower(model, torch.zeros(1, 2, 1, 1), backend="onnx", dynamic_shapes=[{0: Dim("n")}])
    x = torch.full((3, 2, 1, 1), 100.0)
    assert torch.equal(lowered(x), model(x))


def test_a_buffer_may_have_the_name_of_a_folded_op():
    def forward(self, x):
        return (x * self.table.mean(0)).relu() - self.mean

    model = module_of(forward, table=nn.Buffer(torch.randn(4, 3)), mean=nn.Buffer(torch.randn(3)))
    x = torch.randn(2, 3)
    torch.testing.assert_close(on_onnx(model, x)(x), model(x))
