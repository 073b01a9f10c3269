"""`precision=` on the cpu backend."""

import copy
import math
import time

import pytest
import torch
from torch import nn

from acc import acc_ops
from acc.errors import RunError, VerificationError
from lowering import compare, load, lower, optimize, stats
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder
from lowering.backends.cpu.headers import KERNELS
from lowering.loops.ops.pointwise import activated
from lowering.runtime.module import parts_of

ERRORS = {"bf16": 0.01, "int8": 0.03, "int4": 0.25}


def mlp():
    return nn.Sequential(nn.Linear(48, 80), nn.GELU(), nn.Linear(80, 32)).eval()


def cnn():
    layers = [nn.Conv2d(3, 24, 1), nn.Conv2d(24, 40, 3, 2, 1), nn.BatchNorm2d(40), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(40, 40, 3, groups=40), nn.Conv2d(40, 64, 1)).eval()


def error(actual, expected):
    return float((actual - expected.detach()).norm() / expected.detach().norm())


def formats(lowered):
    return [layer.format for layer in lowered.report.layers]


@pytest.mark.parametrize("precision", ERRORS)
def test_linear_layers_are_narrow_and_close(precision):
    model, x = mlp(), torch.randn(7, 48)
    lowered = lower(model, x, precision=precision, fallback=False)
    assert formats(lowered) == [precision] * 2
    assert lowered(x).dtype == torch.float32
    assert error(lowered(x), model(x)) < ERRORS[precision]
    assert compare(model, lowered, [x])
    assert not compare(model, lowered, [x], tolerance=1e-5)


def test_the_report_gives_each_layers_format_and_why_one_is_wide():
    model, x = cnn(), torch.randn(2, 3, 15, 13)
    lowered = lower(model, x, precision="int4", fallback=False)
    assert formats(lowered) == ["fp32", "int8", "fp32", "int8"]
    assert "2 layer(s) in int8: 1, 5" in str(lowered.report)
    assert "1 layer(s) in fp32, since it has groups: 4" in str(lowered.report)
    assert error(lowered(x), model(x)) < ERRORS["int8"]


def test_the_report_names_a_layer_of_many_blocks_once():
    blocks = (nn.Sequential(nn.Linear(16, 16, bias=False), nn.GELU()) for _ in range(4))
    model = nn.Sequential(nn.Sequential(*blocks)).eval()
    model[0][2][0] = nn.Identity()
    report = lower(model, torch.randn(2, 16), precision="bf16", verify=False).report
    assert "3 layer(s) in bf16: 0.{0-1,3}.0" in str(report)


@pytest.mark.parametrize(("make", "shape"), [(mlp, (48,)), (cnn, (3, 15, 13))])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_result_is_free_of_its_batch_and_what_is_not_finite_stays_so(make, shape, poison):
    model, x = make(), torch.randn(9, *shape)
    lowered = lower(model, x, precision="int8", dynamic_shapes=[{0: torch.export.Dim("n")}])
    x[1] *= 1e6
    x[2].view(-1)[5] = poison
    together = lowered(x)
    assert torch.equal(together[3:4], lowered(x[3:4]))
    assert not together[2][~model(x)[2].isfinite()].isfinite().any()
    assert together[2].isnan().any()


def test_a_few_huge_inputs_do_not_cost_the_others_their_accuracy():
    model, x = nn.Linear(512, 64, bias=False), torch.randn(7, 512)
    x[:, 100], model.weight.data[:, 100] = 300, 0
    assert error(lower(model, x, precision="int8")(x), model(x)) < 0.025


@pytest.mark.parametrize(("precision", "table"), [("bf16", "bf16"), ("int4", "int8")])
def test_a_large_embedding_is_narrow_and_shares_its_copy_with_the_head(precision, table):
    layers = nn.Embedding(11000, 128), nn.Linear(128, 128), nn.Linear(128, 11000, bias=False)
    model, tokens = nn.Sequential(*layers), torch.tensor([[10999, 0, 17]])
    model[2].weight = model[0].weight
    lowered = lower(model, tokens, precision=precision, fallback=False)
    assert formats(lowered) == [table, precision, table]
    assert error(lowered(tokens), model(tokens)) < ERRORS[precision]
    one_copy = model[0].weight.numel() * (2 if table == "bf16" else 1)
    (builder,) = parts_of(lowered)[1].stitched.builders
    assert one_copy < builder._executable.weight_bytes < 1.1 * one_copy
    with pytest.raises(RunError, match="out of range"):
        lowered(tokens + 1)


def test_saving_refitting_and_changed_weights(tmp_path):
    model, other, x = mlp(), mlp(), torch.randn(7, 48)
    lowered = lower(model, x, precision="int8")
    lowered.save(tmp_path / "model.acc")
    loaded = load(tmp_path / "model.acc")
    assert formats(loaded) == ["int8"] * 2
    assert torch.equal(loaded(x), lowered(x))
    loaded.refit(other.state_dict())
    model.load_state_dict(other.state_dict())
    assert torch.equal(loaded(x), lowered(x))
    assert error(lowered(x), other(x)) < ERRORS["int8"]


@torch.no_grad()
def test_optimize_takes_it():
    model, x = mlp(), torch.randn(7, 48)
    eager, lowered = copy.deepcopy(model), lower(model, x, precision="int8")
    optimize(model, precision="int8")
    assert torch.equal(model(x), lowered(x))
    assert 1e-4 < error(model(x), eager(x)) < ERRORS["int8"]
    assert stats(model).eager_calls == 0


def test_a_deep_model_is_verified_though_its_roundings_drift():
    blocks = [(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)) for _ in range(8)]
    model, x = nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(4096, 32)
    lowered = lower(model, x, precision="int8")
    in_torch = lower(model, x, precision="int8", min_partition_size=100, verify=False)
    assert formats(lowered) == formats(in_torch) == ["int8"] * 8
    assert not compare(in_torch, lowered, [x], tolerance=1e-3)


@pytest.mark.parametrize("sample", [torch.randn, torch.zeros])
def test_verify_finds_a_kernel_that_is_off_by_less_than_the_rounding(sample, monkeypatch):
    launch = CpuBuilder.launch

    def slightly_wrong(*args, **kwargs):
        return [activated(*launch(*args, **kwargs), ("leaky_relu", {"negative_slope": 0.99}))]

    monkeypatch.setattr(CpuBuilder, "launch", slightly_wrong)
    model = nn.Sequential(nn.Linear(48, 80, bias=False), nn.Linear(80, 32, bias=False))
    with pytest.raises(VerificationError, match="same narrow graph in PyTorch: narrow_linear"):
        lower(model, sample(7, 48), precision="int4")


def test_verify_finds_a_wrong_pass():
    def drop_a_bias(module):
        module.graph.output_node().all_input_nodes[0].update_kwarg("bias", None)
        module.graph.eliminate_dead_code()
        return True

    with pytest.raises(VerificationError, match="disagrees with eager"):
        lower(
            mlp(), torch.randn(7, 48), precision="int4", edit_passes=lambda m: m.insert(drop_a_bias)
        )


def test_a_large_error_is_a_warning():
    model, x = nn.Linear(48, 80, bias=False), torch.randn(7, 48)
    x[:, 0], model.weight.data[:, 0] = 1e4, 0
    with pytest.warns(UserWarning, match="far from eager"):
        lower(model, x, precision="int8")


def test_a_layer_that_is_left_to_pytorch_stays_wide():
    model, x = nn.Linear(48, 80), torch.randn(7, 48)
    lowered = lower(model, x, precision="int8", leave_to_pytorch=[acc_ops.linear])
    assert formats(lowered) == ["fp32"]
    torch.testing.assert_close(lowered(x), model(x))


def test_fp32_is_built_without_the_narrow_kernels(monkeypatch):
    asked, built = [], toolchain.kernel_objects
    monkeypatch.setattr(
        toolchain, "kernel_objects", lambda *args: asked.append(args) or built(*args)
    )
    factor = time.time() % 1000  # which no cached program has
    lower(lambda x: x @ x * factor, torch.randn(16, 16), precision="fp32")
    assert asked
    assert all(KERNELS in args for args in asked)
