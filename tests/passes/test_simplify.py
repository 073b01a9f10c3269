import math

import pytest
import torch
import torch.nn.functional as F

from acc import acc_tracer
from passes import default_pipeline, format_graph
from passes.core import analysis
from tests.support.graphs import B, assert_becomes, calls_in, ops_in, optimized, weight

W, K = weight(6, 5), weight(4, 3, 3, 3)
ROWS, IMAGE, LONG = (B, 4, 6), (B, 3, 7, 7), (B, 6, torch.long)

CASES = {
    "reshapes merge": ("reshape sin", lambda x: x.flatten(1)[:, None].reshape(-1, 3).sin(), ROWS),
    "reshapes cancel": ("sin", lambda x: x.flatten(1).view(x.shape).sin(), ROWS),
    "permutes merge": ("permute sin", lambda x: x.permute(1, 2, 0).transpose(0, 1).sin(), ROWS),
    "permutes cancel": ("sin", lambda x: x.mT.contiguous().mT.sin(), ROWS),
    "copies": ("sin", lambda x: x.clone().detach().float()[:, :].repeat(1, 1, 1).sin(), ROWS),
    "a real cast stays": ("to_dtype to_dtype", lambda x: x.half().float(), ROWS),
    "cat of one": ("sin", lambda x: torch.cat([x], 1).sin(), ROWS),
    "an uneven split": ("slice_tensor sin", lambda x: x.split(4, 2)[-1].sin(), ROWS),
    "times one": ("sin", lambda x: ((1.0 * x) / 1).pow(1).sin(), ROWS),
    "times nearly one": ("mul sin", lambda x: (x * 1.00000001).sin(), (3, torch.float64)),
    "times one that promotes": ("mul sin", lambda x: (x * 1.0).sin(), LONG),
    "integers plus zero": ("neg", lambda x: -(x + 0), LONG),
    "floats plus zero": ("mul add reciprocal", lambda x: (x * 0 + 0).reciprocal(), ROWS),
    "square": ("mul", lambda x: x**2, ROWS),
    "nearly a square": ("pow", lambda x: x**2.00000001, (5, torch.float64)),
    "no padding": ("sin", lambda x: F.pad(x, (0, 0, 0, 0)).sin(), ROWS),
    "even padding": ("conv2d", lambda x: F.conv2d(F.pad(x, (1, 1, 2, 2)), K, padding=1), IMAGE),
    "uneven padding": ("pad conv2d", lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), K), IMAGE),
    "padding by ones": ("pad conv2d", lambda x: F.conv2d(F.pad(x, [1] * 4, value=1), K), IMAGE),
    "product with a weight": ("linear", lambda x: x @ W, ROWS),
    "product with an input": ("matmul", lambda x, y: x @ y, ROWS, (6, 5)),
    "einsum with a weight": ("linear", lambda x: torch.einsum("btd,de->bte", x, W), ROWS),
    "einsum in batches": (
        "permute matmul permute",
        lambda x, y: torch.einsum("bid,bjd->jbi", x, y),
        ROWS,
        (B, 3, 6),
    ),
    "einsum that broadcasts": (
        "einsum",
        lambda x, y: torch.einsum("bid,bjd->bij", x, y),
        ROWS,
        (B, 3, 1),
    ),
    "einsum of a diagonal": ("einsum", lambda x: torch.einsum("ii,ij->ij", x, W), (6, 6)),
    "log1p": ("log1p", lambda x: x.log1p(), ROWS),
    "the user's own log": ("add log", lambda x: (x + 1).log(), ROWS),
    "dead code": ("cos", lambda x: [x.sin(), x.cos()][1], ROWS),
    "work done twice": ("sin add", lambda x: x.sin() + x.sin(), ROWS),
    "1 is not 1.0": ("add add sub", lambda x: (x + 2) - (x + 2.0), LONG),
    "0.0 is not -0.0": ("div div sub", lambda x: x / 0.0 - x / -0.0, ROWS),
    "two results": ("sin sin", lambda x: (x.sin(), x.sin()), ROWS),
    "a returned clone": ("clone", lambda x: x.clone(), ROWS),
    "a returned product": ("mul", lambda x: x * 1, ROWS),
    "a view of a clone": ("clone permute", lambda x: x.clone().mT, ROWS),
    "constants": ("add", lambda x: x + torch.arange(x.shape[2]).cos() * W[:, 0], ROWS),
    "draws": ("randn randn add add", lambda x: x + (torch.randn(6) + torch.randn(6)), ROWS),
    "an unused draw": ("rand rand add", lambda x: x + [torch.rand(6), torch.rand(6)][1], ROWS),
    "expand goes last": ("sin expand mul", lambda x, y: y.expand_as(x).sin() * x, ROWS, (B, 1, 6)),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    assert_becomes(*CASES[name])


def test_the_text_form_shows_a_graph_before_and_after():
    def model(x):
        return x.view(x.shape[0], -1).contiguous().view(-1, 6).matmul(W)

    assert format_graph(optimized(model, ROWS).graph) == (
        "x = input : f32[2, 4, 6]\n"
        "reshape_2 = reshape(input=x, shape=(8, 6)) : f32[8, 6]\n"
        "permute = permute(input=@_constant, permutation=(1, 0)) : f32[5, 6]\n"
        "linear = linear(input=reshape_2, weight=permute) : f32[8, 5]\n"
        "return linear\n"
    )


def test_log1p_keeps_small_values():
    x = torch.tensor([1e-8, -1e-10])
    assert torch.equal(default_pipeline().run(acc_tracer.trace(torch.log1p, x))(x), x.log1p())


def test_fixed_sizes_leave_no_arithmetic():
    module = optimized(lambda x: x.view(x.shape[0] * 2, -1) * math.sqrt(x.shape[2]), ROWS)
    assert [node.name for node in module.graph.nodes] == ["x", "reshape", "mul", "output"]


def test_a_copy_stays_for_code_that_needs_the_layout():
    module = optimized(lambda x: x.mT.contiguous().view(torch.int16) + 1, ROWS)
    assert ops_in(module) == "permute contiguous view add"


def test_a_buffer_that_changes_is_not_folded():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1
            return x * self.count.exp()

    module = default_pipeline().run(acc_tracer.trace(Counter().eval(), torch.ones(1)))
    assert not any(analysis.is_constant(node) for node in module.graph.nodes)
    assert [module(torch.ones(1)).log().round().item() for _ in range(3)] == [1, 2, 3]


def test_indexing_by_aranges_is_a_reshape_only_if_it_takes_everything_in_order():
    def picked(rows, columns):
        return lambda x: -x[rows(torch.arange(x.shape[0])), columns(torch.arange(x.shape[1]))]

    down, across = (lambda n: n[:, None, None]), (lambda n: n[None, None])
    assert_becomes("reshape neg", picked(down, across), (B, 5))
    for rows, columns in (
        (across, down),
        (down, lambda n: across(n[:3])),
        (down, lambda n: across(n.flip(0))),
        (lambda n: n, lambda n: n),
    ):
        assert "getitem" in ops_in(optimized(picked(rows, columns), (5, 5)))


def test_and_with_a_mask_that_is_true_everywhere():
    def model(mask):
        always = torch.ones((), dtype=torch.bool) & (torch.arange(mask.shape[0])[:, None] >= 0)
        return ~(always & mask)

    assert_becomes("bitwise_not", model, (B, 5, torch.bool))
    sometimes = torch.arange(5) >= 0  # a weight, whose value may change
    assert_becomes("bitwise_and bitwise_not", lambda m: ~(m & sometimes), (B, 5, torch.bool))
    assert len(calls_in(optimized(lambda m: ~(m & (torch.arange(5) >= 1)), (5, torch.bool)))) == 2
