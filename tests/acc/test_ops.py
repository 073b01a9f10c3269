"""Every spelling of a call reaches one op, with all of its arguments named."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc import acc_ops, acc_tracer, acc_utils
from tests.support.tracing import assert_like_eager, checked_trace, op_names

aten = torch.ops.aten

SPELLINGS = {
    "relu": [torch.relu, F.relu, nn.ReLU(), lambda x: x.relu(), aten.relu, aten.relu.default],
    "add": [
        lambda x: x + 1,
        lambda x: 1 + x,
        lambda x: torch.add(input=x, other=x),
        lambda x: x.add(other=2),
        lambda x: aten.add.Tensor(x, x),
    ],
    "neg": [operator.neg, torch.negative, lambda x: x.neg()],
    "sum": [
        lambda x: x.sum(axis=1, keepdims=True),
        lambda x: torch.sum(x, (0, -1)),
        lambda x: aten.sum.dim_IntList(x, [0]),
    ],
    "reshape": [lambda x: x.view(-1), lambda x: x.reshape(shape=(4, 3)), lambda x: x.view([2, 6])],
    "permute": [torch.t, lambda x: x.T, lambda x: x.mT, lambda x: x.swapaxes(0, 1)],
    "softmax": [nn.Softmax(1), lambda x: F.softmax(x, dim=0), lambda x: x.softmax(-1)],
    "to_dtype": [lambda x: x.double(), lambda x: x.to(torch.half), lambda x: x.type(torch.int8)],
    "clamp": [lambda x: x.clip(max=0), lambda x: torch.clamp_min(x, 0)],
}


@pytest.mark.parametrize(
    ("name", "spelling"), [(name, each) for name, all_ in SPELLINGS.items() for each in all_]
)
def test_spellings_reach_one_op(name, spelling):
    assert op_names(checked_trace(spelling, torch.randn(3, 4))) == [name]


@pytest.mark.parametrize(
    "spelling", [torch.relu_, nn.ReLU(inplace=True), lambda x: x.relu_(), aten.relu_.default]
)
def test_an_in_place_spelling_is_the_pure_op_and_a_write(spelling):
    assert op_names(checked_trace(spelling, torch.randn(3))) == ["relu", "copy_"]


def test_defaults_are_filled_in():
    traced = checked_trace(F.conv2d, torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3))
    image, weight, conv, _ = traced.graph.nodes
    assert (conv.target, conv.args) == (acc_ops.conv2d, ())
    geometry = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
    assert conv.kwargs == {"input": image, "weight": weight, "bias": None, **geometry}


def test_argmin_breaks_ties_and_orders_nan_as_torch_does():
    traced = acc_tracer.trace(lambda x: x.argmin(1), torch.randn(3, 40))
    assert "topk" in op_names(traced)
    x = torch.zeros(3, 40)
    x[1, [7, 30]], x[2, [5, 9]] = -1, torch.nan
    assert traced(x).tolist() == [0, 7, 5]


def test_addmm_with_beta_zero_ignores_nan():
    def model(bias, a):
        return torch.addmm(bias, a, a, beta=0)

    traced = acc_tracer.trace(model, [torch.randn(2), torch.randn(2, 2)])
    assert_like_eager(traced, model, torch.full((2,), torch.nan), torch.randn(2, 2))


def test_a_scaled_sum_does_not_overflow_in_half():
    a, b = torch.tensor([-60000.0]).half(), torch.tensor([40000.0]).half()
    assert acc_tracer.trace(lambda a, b: a.add(b, alpha=2), [a, b])(a, b).item() == 20000


def test_log1p_is_decomposed_in_float32_only():
    small = torch.tensor([1e-4]).half()
    assert torch.equal(acc_tracer.trace(torch.log1p, small)(small), small.log1p())
    assert op_names(acc_tracer.trace(torch.log1p, torch.rand(1))) == ["add", "log"]


def test_dropout_is_removed_only_when_it_is_the_identity():
    assert op_names(checked_trace(nn.Dropout().eval(), torch.randn(8))) == []
    assert op_names(checked_trace(F.dropout, torch.randn(8))) == ["dropout"]


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"add_bias_kv": True, "add_zero_attn": True}, {"bias": False}],
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_is_linear_ops_and_one_attention_op(options, need_weights):
    model = nn.MultiheadAttention(8, 2, **options).eval()
    padding = torch.ones(3, 3, dtype=torch.bool).triu(1)
    kwargs = {"key_padding_mask": padding, "need_weights": need_weights}
    names = op_names(checked_trace(model, *torch.randn(3, 3, 3, 8), sample_kwargs=kwargs))
    assert (names.count("linear"), names.count("scaled_dot_product_attention")) == (4, 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder_gives_eagers_zeros_at_padded_positions():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, trailing = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    traced = acc_tracer.trace(model, x, sample_kwargs={"src_key_padding_mask": trailing})
    for padding in (trailing, trailing.flip(0), trailing.flip(1)):
        assert_like_eager(traced, model, x, src_key_padding_mask=padding)


@pytest.mark.parametrize(("layer", "name"), [(nn.LSTM, "lstm"), (nn.GRU, "gru")])
def test_a_recurrent_layer_is_one_op(layer, name):
    model = layer(3, 4, num_layers=2, bidirectional=True).eval()
    traced = checked_trace(model, torch.randn(5, 2, 3))
    assert op_names(traced).count(name) == 1
    assert_like_eager(traced, model, torch.randn(7, 3, 3))


def test_an_unknown_function_stays_in_the_graph():
    traced = checked_trace(lambda x: torch.linalg.qr(x + 1).R.digamma(), torch.randn(3, 3))
    foreign = [
        n for n in traced.graph.nodes if n.op.startswith("call") and not acc_utils.is_acc_op(n)
    ]
    assert [node.target for node in foreign] == [torch.linalg.qr, "digamma"]


@torch.library.custom_op("acc_tests::running_total", mutates_args=["total"])
def running_total(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    total += torch.from_numpy(x.numpy() * 2)
    return total.clone()


def test_a_custom_op_stays_in_the_graph_with_its_writes():
    total = torch.zeros(3)
    traced = checked_trace(lambda t, x: running_total(t, x).relu(), total, torch.randn(3))
    assert len(op_names(traced)) == 2
    assert not total.any()


def test_vmap_is_not_frozen():
    def model(x, weight):
        return torch.vmap(lambda row: torch.dot(row, weight) * row.sum())(x + 1).relu()

    traced = checked_trace(model, torch.randn(3, 4), torch.randn(4))
    assert_like_eager(traced, model, torch.randn(5, 4), torch.randn(4))


@pytest.mark.parametrize(
    "wrap",
    [torch.Tensor, nn.Parameter, lambda x: x.as_subclass(torch.Tensor), torch.as_tensor],
)
def test_a_tensor_rewrapped_outside_the_mode_is_not_frozen(wrap):
    checked_trace(lambda x: wrap(x * 2) + 1, torch.randn(3))
