"""Calls that are written in several ops, or that have a kernel to themselves."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

from acc import acc_tracer, acc_utils
from acc.errors import AccError
from lowering import lower

on_both = pytest.mark.parametrize("backend", ["cpu", "onnx"])
WINDOW = torch.hann_window(400)
TURNS = torch.polar(torch.ones(6, 4), torch.arange(24.0).view(6, 4))


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def close(fast, model, *call, within=1e-4):
    torch.testing.assert_close(fast(*call), model(*call), atol=within, rtol=within, equal_nan=True)


class Composites(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(8, 5), nn.GRUCell(8, 5, bias=False)
        self.tanh, self.relu = nn.RNNCell(8, 5), nn.RNNCell(8, 5, nonlinearity="relu")
        self.rnn = nn.RNN(8, 19, 2, nonlinearity="relu", batch_first=True)

    def forward(self, x):
        state = None
        for step in range(3):
            state = self.lstm(x[:, step], state)
        image, whole = x[:, None], (x * 9).long()
        grid = F.affine_grid(x[:, :2, :3], (x.shape[0], 1, 5, 7), align_corners=False)
        whole <<= 2
        return [
            state,
            [cell(x[:, 0], state[0]) for cell in (self.gru, self.tanh, self.relu)],
            self.gru(x[0, 0]),
            self.rnn(x),
            F.softsign(x) + F.selu(x) + F.celu(x, 2.0) + x.lerp(x.sin(), 0.7),
            F.pixel_unshuffle(image, 2),
            F.cosine_similarity(x[:, :, None], x[:, None], dim=-1),
            F.cosine_similarity(x, x[:, :1]),
            F.pairwise_distance(x, x.flip(1)),
            F.grid_sample(image, grid, align_corners=False),
            F.affine_grid(x[:, :3, :4], (x.shape[0], 1, 1, 2, 3), align_corners=False),
            (whole >> 3) | (1 << whole % 9),
            x.index_put((whole[0, 0] * 0, whole[0, 1] % 6), x[0, 0], accumulate=True),
            torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * TURNS).flatten(2),
            torch.fft.rfft(x, 9, dim=1).real,
        ]


def test_a_trace_has_only_acc_ops():
    model, x = Composites().eval(), randn(3, 6, 8)
    traced = acc_tracer.trace(model, [x])
    assert all(acc_utils.is_acc_op(n) for n in traced.graph.nodes if n.op.startswith("call_"))
    close(traced, model, x, within=1e-6)


@on_both
def test_they_are_native_at_any_batch_size(backend):
    model, dims = Composites().eval(), [{0: Dim("batch")}]
    fast = lower(model, [randn(3, 6, 8)], backend=backend, dynamic_shapes=dims, fallback=False)
    for batch in (1, 7):
        close(fast, model, randn(batch, 6, 8))


def test_a_cell_refuses_a_state_that_would_broadcast():
    cell, dims = nn.GRUCell(3, 4), [{0: Dim("n")}, {0: Dim("m")}]
    fast = lower(cell, [randn(2, 3), randn(2, 4)], backend="reference", dynamic_shapes=dims)
    with pytest.raises(AccError):
        fast(randn(2, 3), randn(1, 4))
    with pytest.raises(RuntimeError, match="batch size"):
        lower(cell, [randn(2, 3), randn(1, 4)])


def spectra(wave):
    full = torch.stft(wave, 400, 160, window=WINDOW, return_complex=True)
    options = {"center": False, "normalized": True, "onesided": False, "return_complex": True}
    other = wave.stft(450, 99, 400, WINDOW, **options)
    return full[..., :-1].abs() ** 2 / 100, other, other.mT.imag, (full / 20).abs()


@on_both
def test_a_spectrogram_of_any_length_is_native(backend, threads):
    threads(3)
    dims = [{1: Dim("samples")}]
    fast = lower(spectra, [randn(2, 1600)], backend=backend, dynamic_shapes=dims, fallback=False)
    for samples in (450, 9001):
        close(fast, spectra, randn(2, samples))
    with pytest.raises(AccError):
        fast(randn(2, 449))


def test_a_loud_frame_leaves_its_neighbours_alone():
    x = randn(5, 512) * torch.tensor([[1e30], [0], [1e-30], [math.nan], [1]])

    def model(x):
        return torch.fft.rfft(x).abs()

    actual = lower(model, [randn(5, 512)], backend="cpu", fallback=False)(x)
    torch.testing.assert_close(actual, model(x), rtol=1e-3, atol=0, equal_nan=True)


@on_both
def test_few_points_are_at_no_distance_from_themselves(backend):
    def model(x):
        return torch.cdist(x, x)

    dims = [{0: Dim("points")}]
    fast = lower(model, [randn(40, 9)], backend=backend, dynamic_shapes=dims, fallback=False)
    close(fast, model, randn(25, 9) + 5)
    close(fast, model, randn(70, 9), within=1e-2)


@pytest.mark.parametrize("axes", [2, 3])
def test_a_grid_may_hold_anything(axes):
    modes = ("bilinear", "nearest", "bicubic")[: 5 - axes]

    def model(image, grid):
        paddings = ("zeros", "border", "reflection")
        return [F.grid_sample(image, grid, m, p, m == "nearest") for m in modes for p in paddings]

    image, grid = randn(2, 9, *(4, 1, 5)[:axes]), randn(2, *[5] * axes, axes) * 2
    fast = lower(model, [image, grid], backend="cpu", fallback=False)
    grid.view(-1)[:35:5] = torch.tensor([math.nan, math.inf, -math.inf, 1, -1, 0, 40])
    close(fast, model, image, grid)
