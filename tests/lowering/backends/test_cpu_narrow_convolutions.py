"""Narrow convolutions on odd sizes and extreme values, in every form, against their ops."""

import functools
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc import acc_ops
from lowering import lower, profile
from lowering.backends.cpu import toolchain
from tests.support import emulation, races, standalone
from tests.support.odd_layers import OddLayers, extreme_rows, image, narrow

SANITIZERS = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
RELU, GELU = ("relu", {}), ("gelu", {"approximate": "none"})
PADDED = {"padding": (1, 1)}


def extreme_images(channels):
    """Each row is the top of an image, which has a pixel of zeros below."""
    return F.pad(extreme_rows(channels)[:, :, None, None], (0, 0, 0, 1))


def extreme_weight(*shape):
    weight = torch.randn(shape)
    weight[0], weight[1], weight[2] = 1, -1, 0
    weight[3].view(-1)[5] = math.nan
    return {"weight": weight, "bias": None}


def direct(format):
    window = {"stride": (1, 2), "padding": (2, 1), "dilation": (2, 3)}
    yield narrow(format, image(2, 8, 5, 9), 70, 8, 3, 2, **window, activation=GELU)
    yield narrow(format, torch.randn(2, 3, 9, 26), 9, 3, 3, 7, stride=(2, 2), padding=(1, 3))
    yield narrow(format, torch.randn(5, 7, 6), 19, 5, 1, 1, stride=(2, 3))
    added = {"residual": image(1, 7, 11, 11), "activation": RELU}
    yield narrow(format, image(1, 6, 11, 11).relu(), 7, 6, 1, 1, **added)
    yield narrow(format, torch.randn(2, 5, 12), 17, 5, 3, stride=(2,), padding=(1,))
    images = extreme_images(133)
    yield narrow(format, images, 5, 133, 1, 1, **extreme_weight(5, 133, 1, 1))
    yield narrow(format, images, 5, 133, 2, 1, **extreme_weight(5, 133, 2, 1))


def winograd():
    added = {"residual": image(1, 80, 5, 7), "activation": RELU}
    yield narrow("int8", image(1, 16, 5, 7), 80, 16, 3, 3, **PADDED, tile=4, **added)
    yield narrow("bf16", image(2, 16, 7, 11), 16, 16, 3, 3, tile=2, activation=GELU)
    options = PADDED | extreme_weight(16, 80, 3, 3)
    yield narrow("int8", extreme_images(80), 16, 80, 3, 3, tile=2, **options)


def whole(zero, x_shape, w_shape, **given):
    x, weight = torch.randint(256, x_shape), torch.randint(-128, 128, w_shape).float()
    x[0], weight[0], weight[1] = 255, -128, 127
    options = {"weight": weight, "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)} | given
    return (lambda x: acc_ops.whole_conv2d(input=x, zero=zero, **options)), x.float() - zero


def whole_cases():
    yield whole(101, (2, 3, 6, 25), (9, 3, 3, 7), stride=(2, 2), padding=(1, 3))
    yield whole(255, (2, 5, 4, 4), (3, 5, 2, 2), dilation=(2, 2), **PADDED)
    yield whole(0, (2, 131, 1, 3), (19, 131, 1, 1))


def lowered_cases():
    model = OddLayers([*direct("bf16"), *direct("int8"), *winograd(), *whole_cases()])
    return model, lower(model, model.inputs, backend="cpu", fallback=False, verify=False)


def assert_right(model, lowered):
    """One wrong code would be off by far more: each image is measured against its own size."""
    pairs = zip(model(*model.inputs), lowered(*model.inputs), strict=True)
    for case, (expected, actual) in enumerate(pairs):
        size = expected.nan_to_num(0, 0, 0).abs().amax((-3, -2, -1), keepdim=True).clamp_min(1e-37)
        torch.testing.assert_close(
            actual / size,
            expected / size,
            rtol=0,
            atol=5e-6,
            equal_nan=True,
            msg=f"case {case}: {{}}".format,
        )


@functools.cache
def packed_for(lanes, has_dot):
    with pytest.MonkeyPatch.context() as patch:
        standalone.only_sources(patch, lanes)
        patch.setitem(toolchain.toolchain().vectors.speedups, "uint8", 4 if has_dot else 2)
        return lowered_cases()


def test_the_native_form_on_any_number_of_threads(threads):
    model, lowered = lowered_cases()
    names = {kernel.name for kernel in profile(lowered, model.inputs, repeat=1).kernels}
    assert names >= {"conv_bf16", "conv_int8", "winograd_int16"}
    for count in (1, 2, 3, 8):
        threads(count)
        assert_right(model, lowered)


@pytest.mark.parametrize("form", ["portable", "avx2", "avxvnni", "avx512", "avx512bf16"])
def test_each_form_under_sanitizers(form, tmp_path, monkeypatch):
    if form == "portable":
        lanes, flags = 8, ["-DACC_PORTABLE_LANES=8"]
    elif emulation.IS_POSSIBLE:
        lanes, flags = emulation.lanes(form), emulation.flags(form)
    else:
        pytest.skip("needs AVX2")
    model, lowered = packed_for(lanes, form not in ("avx2", "avx512"))
    program = standalone.build(lowered, tmp_path, ["cc", *flags, *SANITIZERS, "-Wall", "-Werror"])
    standalone.run_with(monkeypatch, program)
    assert_right(model, lowered)


@pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))), reason="needs qemu"
)
def test_neons_dot_product_under_emulation(tmp_path, monkeypatch):
    model, lowered = packed_for(4, True)
    command = ["aarch64-linux-gnu-gcc", "-static", "-O0", "-march=armv8.2-a+dotprod"]
    standalone.run_with(monkeypatch, "qemu-aarch64", standalone.build(lowered, tmp_path, command))
    assert_right(model, lowered)


def test_there_is_no_data_race(tmp_path, monkeypatch):
    cases = [
        narrow("int8", image(2, 6, 7, 5), 19, 6, 3, 3, **PADDED),
        narrow("bf16", image(2, 6, 7, 5), 40, 6, 1, 1),
        narrow("int8", image(1, 16, 9, 9), 32, 16, 3, 3, **PADDED, tile=2),
    ]
    races.check(cases, (2, 4, 64), tmp_path, monkeypatch)


def test_the_longest_sums_do_not_overflow():
    """Winograd's largest points come from a checkerboard."""
    board = torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(3, 3)
    cases = [
        (torch.ones(1, 2**16, 1, 1), torch.ones(2, 2**16, 1, 1), 0),
        (board.repeat(1, 512, 1, 1), board[:3, :3].repeat(16, 512, 1, 1), 4),
    ]
    model = OddLayers(
        [narrow("int8", x, *w.shape, weight=w, bias=None, tile=m) for x, w, m in cases]
    )
    results = lower(model, model.inputs, fallback=False, verify=False)(*model.inputs)
    for (x, weight, _), result in zip(cases, results, strict=True):
        torch.testing.assert_close(result, F.conv2d(x, weight), rtol=5e-3, atol=0)


def test_whole_sums_are_exact_by_winograds_algorithm_too():
    model = OddLayers([whole(128, (2, 96, 13, 14), (96, 96, 3, 3), **PADDED)])
    model.inputs[0][0][0][0] //= 4  # which keeps the largest sums under 2^22
    lowered = lower(model, model.inputs, fallback=False, verify=False)
    assert torch.equal(*lowered(*model.inputs), *model(*model.inputs))
    names = {kernel.name for kernel in profile(lowered, model.inputs, repeat=1).kernels}
    assert ("winograd_int16" in names) == (1 <= toolchain.toolchain().vectors.speedups["int16"] < 2)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@torch.no_grad()
def test_winograd_is_as_exact_as_bf16_however_the_channels_are_scaled():
    sizes = torch.logspace(-3, 3, 64).view(-1, 1, 1)
    x, weight = torch.randn(1, 64, 12, 12).relu() * sizes, torch.randn(16, 64, 3, 3) / sizes
    model = OddLayers([narrow("bf16", x, *weight.shape, weight=weight, bias=None, tile=4)])
    (result,) = lower(model, model.inputs, fallback=False)(*model.inputs)
    expected = F.conv2d(x, weight)
    assert error(result, expected) < 1.1 * error(
        F.conv2d(x.bfloat16(), weight.bfloat16()), expected
    )


@torch.no_grad()
def test_the_errors_of_a_kernels_weights_cancel_on_a_smooth_image():
    weight = torch.randn(32, 32, 3, 3)
    rounded = acc_ops.rounded_weight(weight=weight, format="int8")
    step = (rounded - weight).abs().max()
    assert (rounded - weight).sum((2, 3)).std() < 0.6 * step  # and not 0.87 steps


@torch.no_grad()
def test_convolutions_along_time_are_narrow_at_any_length():
    if toolchain.toolchain().vectors.speedups["uint8"] < 1:
        pytest.skip("needs an instruction for int8")
    model = nn.Sequential(nn.Conv1d(80, 64, 3, padding=1), nn.GELU(), nn.Conv1d(64, 64, 3, 2, 1))
    lowered = lower(
        model, torch.randn(2, 80, 50), precision="int8", dynamic_shapes=True, fallback=False
    )
    assert [layer.format for layer in lowered.report.layers] == ["int8"] * 2
    for x in (torch.randn(1, 80, 1), torch.randn(3, 80, 333)):
        assert error(lowered(x), model(x)) < 0.03


@torch.no_grad()
def test_a_small_front_end_keeps_more_bits_than_the_layers_behind_it():
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Conv1d(48, 64, 3)
            self.rest = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64))

        def forward(self, x):
            return self.rest(self.front(x).mT)

    model, x = Speech().eval(), torch.randn(1, 48, 50)
    lowered = lower(model, x, precision="int8", fallback=False)
    front, *rest = (layer.format for layer in lowered.report.layers)
    assert front in ("bf16", "fp32")
    assert rest == ["int8"] * 2
    assert error(lowered(x), model(x)) < 0.03
