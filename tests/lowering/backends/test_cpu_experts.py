"""The grouped products of a mixture of experts."""

import pytest
import torch
import transformers
from torch.export import Dim

from acc.errors import RunError
from lowering import lower, optimize, profile, stats
from tests.support.differential.fences import fenced

WEIGHT = torch.randn(4, 70, 12).mT


def product(x, ends):
    return torch._grouped_mm(x, WEIGHT, ends)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@pytest.fixture
def fast():
    sample, dims = [torch.randn(6, 12), offsets(1, 1, 4, 6)], [{0: Dim("rows")}, None]
    with fenced(0):
        yield lower(product, sample, backend="cpu", dynamic_shapes=dims, fallback=False)


@pytest.mark.parametrize("count", [1, 3])
def test_groups_of_any_sizes(count, fast, threads):
    threads(count)
    for rows, ends in ((1, (0, 0, 1, 1)), (300, (1, 290, 290, 300)), (5, (2, 4, 9, 2**31 - 1))):
        inputs = torch.randn(rows, 12), offsets(*ends)
        torch.testing.assert_close(fast(*inputs), product(*inputs))


def test_rows_in_no_group_are_zero(fast):
    inputs = torch.randn(9, 12), offsets(1, 2, 3, 4)
    result = fast(*inputs)
    torch.testing.assert_close(result[:4], product(*inputs)[:4])
    assert not result[4:].any()


@pytest.mark.parametrize("ends", [(4, 2, 5, 6), (-1, 2, 5, 6), (1, 2, 5, -(2**31))])
def test_offsets_that_fall_are_refused(ends, fast):
    with pytest.raises(RunError, match="negative, or fall"):
        fast(torch.randn(6, 12), offsets(*ends))


def test_a_weight_picked_for_each_row_wraps_and_is_checked():
    def model(x, ids):
        return x[:, None] @ WEIGHT[ids]

    x, ids = torch.randn(5, 12), torch.tensor([3, -1, 0, -4, 3])
    fast = lower(model, [x, ids], backend="cpu", dynamic_shapes=True, fallback=False)
    assert "grouped" in [each.name for each in profile(fast, [x, ids], repeat=1).kernels]
    torch.testing.assert_close(fast(x[1:], ids[1:]), model(x[1:], ids[1:]))
    with pytest.raises(RunError, match="out of range"):
        fast(x, ids + 1)


def mixtral(**options):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "precision", "kernel"),
    [
        ({"experts_implementation": "grouped_mm"}, None, "grouped"),
        ({"experts_implementation": "batched_mm"}, "int8", "int8_grouped"),
        ({"dtype": torch.bfloat16}, None, "bf16_grouped"),
    ],
)
def test_the_experts_of_a_language_model_are_native(options, precision, kernel):
    if kernel == "bf16_grouped" and torch.__version__ < "2.11":
        pytest.skip("transformers reads an activation's address there, which no trace follows")
    model, (sample, other) = mixtral(**options), torch.randint(50, (2, 2, 9))

    def logits(ids):
        return model(ids, use_cache=False).logits

    lowered = lower(logits, sample, backend="cpu", precision=precision, fallback=False)
    error = (lowered(other) - logits(other)).norm() / logits(other).norm()
    assert error < (1e-5 if kernel == "grouped" else 0.03)
    assert sum(each.name == kernel for each in profile(lowered, sample, repeat=1).kernels) == 2


@pytest.mark.filterwarnings("ignore")
def test_generation_is_one_native_call_a_token():
    model, prompt = mixtral(), torch.randint(50, (1, 11))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    expected = model.generate(prompt, **options)
    assert torch.equal(optimize(model).generate(prompt, **options), expected)
    assert (stats(model).native_calls, stats(model).eager_calls) == (6, 0)
    assert "in PyTorch" not in str(stats(model))
