"""The traced module: what its nodes know, and what it survives."""

import collections
import copy
import io
import pickle

import pytest
import torch
from torch import fx, nn

from acc import acc_ops, acc_tracer
from acc.errors import GuardError, UsageError
from tests.support.tracing import assert_like_eager, checked_trace, line_of, op_names


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.offset = torch.rand(4)

    def forward(self, x):
        h = self.norm(self.fc(x)) + self.offset
        return h.relu_() if len(x) < 9 else h


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(4, 4)
        self.head.weight = self.blocks[0].fc.weight

    def forward(self, x, gain=2):
        h = torch.ops.aten.erfc.default(self.blocks(x)).digamma()
        return {"out": self.head(h).contiguous(memory_format=torch.contiguous_format) * gain}


@pytest.fixture
def model():
    return Model().eval()


@pytest.fixture
def traced(model):
    return checked_trace(model, torch.randn(2, 4))


def test_every_node_knows_its_line_its_module_and_its_tensor(traced):
    assert isinstance(traced, fx.GraphModule)
    traced.graph.lint()
    assert {node.meta["source"].file for node in traced.graph.nodes} == {__file__}
    second = traced.graph.find_nodes(op="call_function", target=acc_ops.linear)[1]
    source, tensor = second.meta["source"], second.meta["tensor_meta"]
    assert (source.line, source.module) == (line_of(Block, "h = self.norm"), "blocks.1.fc")
    assert (tensor.shape, tensor.dtype) == ((2, 4), torch.float32)
    assert "h = self.norm" in second.stack_trace


def test_parameters_are_shared_under_their_own_names(model, traced):
    assert dict(traced.named_parameters()).keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(Model().state_dict())
    assert_like_eager(traced, model, torch.randn(3, 4))


def test_the_models_state_dict_loads_into_the_traced_module(model, traced):
    other = Model().eval()
    other.blocks[0].offset, other.blocks[1].offset = (b.offset for b in model.blocks)
    twin = copy.deepcopy(traced)
    twin.load_state_dict(other.state_dict(), strict=False)
    assert_like_eager(twin, other, torch.randn(3, 4))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "twin_of",
    [
        copy.copy,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        saved_and_loaded,
        lambda module: acc_tracer.trace(module, torch.randn(2, 4)),
    ],
)
def test_a_twin_has_the_same_ops_sources_and_guards(model, traced, twin_of):
    twin = twin_of(traced)
    assert op_names(twin) == op_names(traced)
    assert [n.meta["source"] for n in twin.graph.nodes if n.target is acc_ops.linear] == [
        n.meta["source"] for n in traced.graph.nodes if n.target is acc_ops.linear
    ]
    assert_like_eager(twin, model, torch.randn(3, 4))
    with pytest.raises(GuardError, match="gain"):
        twin(torch.randn(3, 4), gain=3)
    with pytest.raises(GuardError, match=r"len\(x\) < 9"):
        twin(torch.randn(9, 4))


def test_a_deep_copy_has_its_own_weights_and_keeps_hooks(model, traced):
    traced.register_forward_hook(lambda module, args, out: out["out"] + 1)
    twin, x = copy.deepcopy(traced), torch.randn(2, 4)
    expected = traced(x)
    nn.init.zeros_(model.head.bias)
    assert torch.equal(twin(x), expected)
    assert not torch.equal(traced(x), expected)


def test_changing_the_dtype_moves_the_guards_and_leaves_the_model(model, traced):
    x, wide = torch.randn(3, 4, dtype=torch.double), copy.deepcopy(model).double()
    assert_like_eager(traced.to(torch.double), wide, x)
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    with pytest.raises(GuardError, match="dtype"):
        traced(x.float())


def test_changing_the_device_moves_constants_too():
    model = nn.Linear(4, 4).eval()
    traced = acc_tracer.trace(lambda x: model(x) + torch.ones(4, device=x.device), torch.ones(4))
    assert traced.to("meta")(torch.ones(4, device="meta")).is_meta
    assert model.weight.is_cpu


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + torch.finfo(x.dtype).eps,
        lambda x: x.new_ones(2) / 3,
        lambda x: torch.arange(2).type_as(x) / 3,
    ],
)
def test_a_graph_that_has_a_dtype_written_into_it_refuses_another(model):
    with pytest.raises(UsageError, match="convert the model, then trace it"):
        acc_tracer.trace(model, torch.ones(2)).double()


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Buffer(torch.zeros(2))

    def forward(self, x):
        self.level = (self.level + x) / 2
        return self.level * 1


@pytest.mark.parametrize("twin_of", [copy.deepcopy, saved_and_loaded])
def test_a_copy_carries_on_with_state_of_its_own(twin_of):
    model, x = Average().eval(), torch.ones(2)
    traced = acc_tracer.trace(model, x)
    traced(x)
    twin = twin_of(traced)
    assert [twin(x)[0].item() for _ in range(2)] == [0.75, 0.875]
    assert model.level.tolist() == [0.5, 0.5]


def test_a_stateful_graph_can_be_traced_again():
    x = torch.ones(2)
    again = acc_tracer.trace(acc_tracer.trace(Average().eval(), x), x)
    assert [again(x)[0].item() for _ in range(3)] == [0.5, 0.75, 0.875]


def test_an_edited_graph_runs_after_recompile():
    traced = acc_tracer.trace(lambda x: x.relu(), torch.ones(2))
    list(traced.graph.nodes)[1].target = acc_ops.neg
    traced.recompile()
    assert traced(torch.ones(2)).tolist() == [-1, -1]


def test_awkward_names_stay_names():
    layers = {name: nn.Linear(2, 2) for name in ('a"b', "class", "graph", "x y", "é", "1")}
    model = nn.Sequential(collections.OrderedDict(layers)).eval()
    checked_trace(model, torch.randn(2))
    checked_trace(lambda torch, input, len: torch.abs() + input * len.shape[0], *torch.randn(3, 2))
