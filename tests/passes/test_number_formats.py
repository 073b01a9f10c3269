"""The edges of the passes that compute complex, quantized, half and narrow values another way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc import acc_tracer
from acc.ir.rounding import without_rounding
from passes import default_pipeline
from passes.optimize.calibration import Tuning, calibrate_layers
from passes.optimize.narrowing import narrow_layers
from passes.optimize.quantized import unpack_quantized
from passes.optimize.widening import widen_bfloat16, widen_products
from tests.support.graphs import ops_in, optimized, weight

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
TURNS = torch.polar(torch.full((4,), 0.5), weight(4))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def after(passes, model, x):
    pipeline = default_pipeline()
    for each in passes:
        pipeline.insert(each)
    return pipeline.run(acc_tracer.trace(model, x))


def test_a_long_complex_recurrence():
    def model(x):
        state = pushed = torch.view_as_complex(x)
        for _ in range(200):
            state = TURNS * state + pushed
        return state.abs()

    optimized(model, (4, 2), nan=False)


def test_lazy_conjugates():
    conjugate = TURNS.conj()
    optimized(lambda x: (torch.view_as_complex(x) * conjugate).abs(), (4, 2))
    optimized(lambda x: torch.view_as_complex(x).conj().clone().imag * 2, (4, 2))


def quantized(x):
    return torch.quantize_per_tensor(x, 0.05, 60, torch.quint8)


def scaled_to_fit(x):
    return F.leaky_relu(torch.quantize_per_tensor(x, x.abs().max() / 127, 0, torch.qint8))


def written_to(x):
    source = F.leaky_relu(quantized(x))
    copy = source.clone().copy_(source.view(5, 9))
    return torch.ops.quantized.add(copy, quantized(x), 0.11, 3), copy


@pytest.mark.parametrize(
    "model", [scaled_to_fit, written_to, lambda x: quantized(x).expand(2, 5, 9).sigmoid().relu()[0]]
)
def test_quantized_tensors_that_are_left_to_pytorch(model):
    x = weight(5, 9)
    module = after([unpack_quantized(())], model, x)
    torch.testing.assert_close(module(x * 9), model(x * 9), rtol=0, atol=0)


def test_constants_that_are_quantized_keep_their_own_scales():
    x, token, kept = weight(5, 9), weight(1, 9), quantized(weight(6, 9))

    def model(x):
        joined = torch.cat([quantized(token).expand(1, 9), quantized(x)])
        return torch.ops.quantized.mul(joined, kept, 0.0113, 100).dequantize()

    module = after([unpack_quantized(())], model, x)
    assert "round" in ops_in(module)
    for tensor in (kept, *(b for b in module.buffers() if b.is_quantized)):
        tensor.copy_(torch.quantize_per_tensor(x[:1].expand(6, 9) / 9, 0.0013, 128, torch.quint8))
    torch.testing.assert_close(module(x), model(x))


@pytest.mark.parametrize("widen", [widen_bfloat16, widen_products])
def test_a_half_result_that_stays_in_place_keeps_its_dtype(widen):
    layer, x = nn.RNN(3, 4).bfloat16().eval(), weight(2, 1, 3, dtype=torch.bfloat16)

    def model(x):
        return layer(x)[0].sinc_()

    torch.testing.assert_close(after([widen], model, x)(x), model(x))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(8, 128), nn.Linear(64, 8)
        self.both.weight.data[64 + 5] *= 1000
        self.down.weight.data[:, 5] /= 1000

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def test_smoothing_reaches_one_part_of_a_layers_result():
    model, x, factor = Gated().eval(), weight(16, 8), torch.ones(64)
    factor[5] = 1000
    narrow = narrow_layers(lambda layer: "int8")
    plain = after([narrow], model, x)
    smooth = after([narrow, calibrate_layers({"down.weight": Tuning(factor=factor)})], model, x)
    assert (smooth(x) - model(x)).norm() < 0.5 * (plain(x) - model(x)).norm()
    with without_rounding():
        torch.testing.assert_close(smooth(x), model(x))
