"""The cuda backend: on a GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from acc.errors import RunError
from lowering import assert_agrees, lower, optimize, profile
from lowering.runtime import stamps
from lowering.runtime.module import parts_of
from tests.support import generation, networks, zoo
from tests.support.models import awkwardly_named, image, small_cnn
from tests.support.row_writes import read_then_write, shift, write_rows, write_then_check
from tools import gpu

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
interpreted = pytest.mark.skipif(HAS_GPU, reason="is for a machine with no GPU")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["torchvision/vit", "hf/gpt2"])
def test_a_lower_precision_is_close_and_gives_float32(name, precision):
    model, *call = zoo.build(name)
    model.to(DEVICE)
    args, kwargs = zoo.moved(tuple(call), DEVICE)
    fast = lower(
        model, args, sample_kwargs=kwargs, backend="cuda", precision=precision, fallback=False
    )
    assert_agrees(model, fast, [(args, kwargs)])
    with pytest.raises(AssertionError):
        assert_agrees(model, fast, [(args, kwargs)], tolerance=1e-5)


def test_half_precision_adds_no_kernel_between_two_layers():
    model, x = awkwardly_named().to(DEVICE), torch.randn(3, 4, device=DEVICE)
    counts = [
        len(profile(lower(model, x, backend="cuda", precision=p), x, repeat=1).kernels)
        for p in (None, "fp16")
    ]
    assert counts[1] == counts[0] + 1  # the input's cast


def test_a_model_in_half_is_converted_whole():
    model, x = small_cnn().half().to(DEVICE), image().half().to(DEVICE)
    assert_agrees(model, lower(model, x, backend="cuda", fallback=False), [x])


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_networks(first):
    for seed in range(first, first + 10):
        networks.check(seed, "cuda", DEVICE)


def test_a_power_of_minus_zero_and_hyperbolic_functions_that_nearly_overflow():
    def model(x, y):
        return x**y, x**-3, (-0.0) ** y, x.half() ** y.half(), x.sinh(), x.cosh()

    x = torch.tensor([-0.0, -0.0, 0.0, 80, 89, -89.4, 89.5, -math.inf, math.nan], device=DEVICE)
    y = torch.tensor([-1.0, -2, -1, 1, 1, 1, 1, 3, 1], device=DEVICE)
    fast = lower(model, [x, y], backend="cuda", fallback=False)
    assert_close(fast(x, y), model(x, y), rtol=1e-5, atol=0, equal_nan=True)


def launches(model, args, **options):
    """Where Triton's product is the faster, and so takes the loop after it along."""
    fast = lower(model.eval(), args, backend="cuda", fallback=False, verify=False, **options)
    (builder,) = parts_of(fast)[1].stitched.builders
    return len(builder.steps.stages)


def test_launches_of_resnet_50():
    from torchvision.models import resnet50

    assert launches(resnet50().half().to(DEVICE), image(1).half().to(DEVICE)) <= 60


@pytest.mark.parametrize(("kind", "attention"), [("bert", "sdpa"), ("gpt2", "eager")])
def test_launches_of_a_transformer_layer(kind, attention):
    import transformers as hf

    def count(layers):
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": layers}
        config = hf.AutoConfig.for_model(kind, use_cache=False, **sizes, **zoo.TOKENS)
        model = hf.AutoModel.from_config(config, attn_implementation=attention)
        args, kwargs = zoo.moved(((), zoo.text(2)), DEVICE)
        return launches(model.half().to(DEVICE), args, sample_kwargs=kwargs)

    assert count(2) - count(1) <= 7


def agrees(model, *shapes, dtype=torch.float32, **options):
    """Returns the lowered model, having compared it with eager at dynamic batch sizes."""

    def drawn(batch):
        return [torch.randn(batch, *shape, device=DEVICE).to(dtype) for shape in shapes]

    dims = [{0: torch.export.Dim("batch", max=200)}] * len(shapes)
    fast = lower(model, drawn(2), backend="cuda", dynamic_shapes=dims, fallback=False, **options)
    assert_agrees(model, fast, [tuple(drawn(1)), tuple(drawn(3))])
    return fast


def kernels(fast, *shapes, dtype=torch.float32):
    inputs = [torch.randn(2, *shape, device=DEVICE).to(dtype) for shape in shapes]
    return [kernel.name for kernel in profile(fast, inputs, repeat=1).kernels]


def test_a_cast_to_bfloat16_rounds_to_the_nearest():
    x = torch.cat([torch.randn(500), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, math.nan])])
    fast = lower(lambda x: x.bfloat16().float(), x := x.to(DEVICE), backend="cuda", fallback=False)
    assert_close(fast(x), x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


NORMS = {
    "layer": lambda x: F.layer_norm(x, [24]),
    "rms": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "across": lambda x: F.layer_norm(x.transpose(1, 2), [5]),
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_residual_sum_joins_its_norm(norm):
    fast = agrees(lambda x, y: (NORMS[norm](z := x + y), z), (5, 24), (5, 24))
    assert kernels(fast, (5, 24), (5, 24)) == ["triton"]


@pytest.mark.parametrize(
    "model", [lambda x: x.sum(), lambda x: x.amax(), lambda x: x.flatten().softmax(0)]
)
def test_a_long_reduction_is_shared_out(model):
    assert len(kernels(agrees(model, (7, 1171)), (7, 1171))) > 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_takes_the_loop_that_reads_it(dtype):
    layer = nn.Linear(150, 270).to(DEVICE, dtype)

    def model(x, y):
        return (F.gelu(layer(x)) * y).view(-1, 50, 9, 30).permute(2, 0, 3, 1).contiguous()

    shapes = (50, 150), (1, 270)
    found = kernels(agrees(model, *shapes, dtype=dtype), *shapes, dtype=dtype)
    assert found == ["triton product"] or HAS_GPU


def test_a_stem_is_padded_to_whole_channels():
    stem, x = nn.Conv2d(3, 8, 3).half().to(DEVICE), image().half().to(DEVICE)
    fast = agrees(stem, x.shape[1:], dtype=x.dtype)
    with torch.profiler.profile(record_shapes=True) as seen:
        lower(stem, x, backend="cuda", verify=False)(x)
    assert [e.input_shapes[0][1] for e in seen.events() if e.name == "aten::conv2d"][-1] == 4
    assert len(kernels(fast, x.shape[1:], dtype=x.dtype)) == 3


def test_attention_gets_aligned_operands_and_a_mask_that_is_not_expanded(monkeypatch):
    layers = [nn.Linear(32, width).half().to(DEVICE) for width in (12, 32, 32, 32)]

    def model(x, odd):
        g, *heads = (layer(x) for layer in layers)
        q, k, v = (each.view(-1, 11, 4, 8).transpose(1, 2) for each in heads)
        mask = (x[:, None, None, :, 0] < 1).expand(-1, 4, 11, -1)
        shifted = odd[:, None, :, 1:9].expand(-1, 4, -1, -1)
        return F.scaled_dot_product_attention(q, k, v + 0 * shifted, mask), g, attend(q, k, shifted)

    attend, given = F.scaled_dot_product_attention, []
    fast = agrees(model, (11, 32), (11, 9), dtype=torch.float16)
    monkeypatch.setattr(
        F,
        "scaled_dot_product_attention",
        lambda *x, **named: given.append(x) or attend(*x, **named),
    )
    fast(*(torch.randn(2, 11, width, device=DEVICE).half() for width in (32, 9)))
    tensors = [x for call in given for x in call if x is not None]
    places = [(x.data_ptr() // 2, *x.stride()[:3]) for x in tensors]
    assert not [each for each in places if any(n % 8 for n in each)]
    masks = [call[3] for call in given if call[3] is not None]
    assert masks and all(mask.untyped_storage().nbytes() == 2 * 16 * 2 for mask in masks)


@pytest.mark.parametrize(
    ("dtype", "is_added"), [(torch.float32, False), (torch.float16, True), (torch.bfloat16, False)]
)
def test_attention_that_is_written_out_with_a_mask_is_one_kernel(dtype, is_added):
    def model(q, k, v, mask):
        scores = q @ k.transpose(2, 3) / 5
        scores = scores + mask if is_added else scores.masked_fill(mask > 1, -math.inf)
        return scores.softmax(-1) @ v

    shapes = (2, 5, 24), (2, 70, 24), (2, 70, 10), (1, 5, 70)
    fast = agrees(model, *shapes, dtype=dtype)
    assert "triton attention" in kernels(fast, *shapes, dtype=dtype)
    inputs = [torch.randn(2, *shape, device=DEVICE).to(dtype) for shape in shapes]
    inputs[3][0, 0, 1] = inputs[3][1, 0, 2, :66] = -math.inf if is_added else 2
    assert model(*inputs)[0, :, 1].isnan().all()
    assert_agrees(model, fast, [tuple(inputs)])


def add_rows(table, at, rows):
    table.index_add_(0, at, rows)
    return table[at - 1]


@pytest.mark.parametrize("model", [write_rows, read_then_write, shift, write_then_check, add_rows])
def test_an_input_is_updated_wholly_or_not_at_all(model):
    with torch.device(DEVICE):
        table, at, rows = torch.randn(50, 6), torch.tensor([4, 1]), torch.randn(2, 6)
    fast = lower(model, [table.clone(), at, rows], backend="cuda", fallback=False)
    for ours in (table.clone(), table.T.contiguous().T, torch._lazy_clone(table)):
        theirs, before = ours.clone(), table.clone()
        with pytest.raises(RunError):
            fast(ours, at + 46, rows)
        assert torch.equal(ours, theirs)
        assert_close(fast(ours, at, rows), model(theirs, at, rows))
        assert torch.equal(ours, theirs) and torch.equal(table, before) and ours._version


def test_a_value_that_two_checks_share_is_stored_before_it_is_read():
    def model(keys, values, at, page):
        start = page * page + 1
        keys[at + start], values[at * 2 + start] = 1, 2

    with torch.device(DEVICE):
        given = torch.arange(20), torch.tensor([2])
        sample, ours, theirs = ([torch.zeros(50), torch.zeros(50)] for _ in range(3))
    lower(model, [*sample, *given], backend="cuda", fallback=False, verify=False)(*ours, *given)
    model(*theirs, *given)
    assert_close(ours, theirs)


def test_a_write_to_some_rows_touches_no_others():
    with torch.device(DEVICE):
        table, at, rows = torch.zeros(5, 400, 64).transpose(0, 1), torch.tensor([4]), torch.ones(64)

    def model(table, at, rows):
        table[at] = rows
        return table[:9].sum(0)

    fast = lower(model, [table, at, rows], backend="cuda", fallback=False)
    with torch.profiler.profile(profile_memory=True) as seen:
        assert fast(table, at, rows).eq(1).all()
    sizes = (max(event.cpu_memory_usage, event.device_memory_usage) for event in seen.events())
    assert max(sizes) < table.nbytes / 100


@pytest.mark.parametrize("wrap", [lambda model, x: lower(model, x, backend="cuda"), None])
def test_a_write_through_data_is_seen_with_no_look_at_the_values(wrap, monkeypatch):
    monkeypatch.setattr(stamps, "_is_on_host", lambda tensor: False)
    model, x = small_cnn().to(DEVICE), image().to(DEVICE)
    eager = copy.deepcopy(model)
    fast = wrap(model, x) if wrap else optimize(model, backend="cuda")
    for name in ("", "0.weight", "1.running_var", "5.weight"):
        for each in (model, eager) if name else ():
            each.state_dict(keep_vars=True)[name].data.mul_(2)
        with torch.no_grad():
            assert_close(fast(x), eager(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("way", ["greedy", "static"])
def test_generate(way):
    eager = generation.model_of("llama").to(DEVICE)
    model = optimize(copy.deepcopy(eager), backend="cuda")
    prompt, options = torch.tensor([[5, 9, 7]], device=DEVICE), generation.WAYS[way]
    options = options | {"disable_compile": True}
    tokens = [
        m.generate(prompt, min_new_tokens=4, max_new_tokens=4, **options) for m in (model, eager)
    ]
    assert torch.equal(*tokens) and generation.is_all_native(model)


@interpreted
def test_with_no_gpu_and_no_interpreter_it_says_what_is_missing():
    program = "import torch, lowering; lowering.lower(torch.sin, torch.ones(1), backend='cuda')"
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "needs an NVIDIA GPU" in done.stderr and "TRITON_INTERPRET=1" in done.stderr


@interpreted
def test_a_sample_of_the_kernels_compiles_for_real_gpus():
    command = [sys.executable, "-m", "tools.cuda_kernels", "--every", "13", "hf/llama"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)


def test_each_stage_of_the_gpu_tool_stands_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "STAGE_SECONDS", 2)
    path, ours = tmp_path / "figures.json", """print('{"acc": 1}', flush=True)"""
    stages = {
        "hangs": ["-c", f"{ours}; import time; time.sleep(99)"],
        "crashes": ["-c", "print('[1]'); raise SystemExit(3)"],
    }
    assert not gpu.run(stages, path, 60)
    assert gpu.run({"races": ["-c", f"""{ours}; print('{{"compile": 2}}')"""]}, path, 60)
    figures = json.loads(path.read_text())
    assert figures["hangs"] == {"verdict": "timed out", "acc": 1}
    assert figures["crashes"] == {"verdict": "failed"}
    assert figures[gpu.LEAD] == {"geometric mean": pytest.approx(2), "of": ["races"]}
    named = (each for stage in gpu.STAGES.values() for each in stage if each.endswith(".py"))
    assert all((gpu.ROOT / each).exists() for each in named)
