"""`torch.cond`, `while_loop` and checkpoints, as users call them and as Dynamo hands them on."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

from acc import acc_tracer
from acc.errors import GuardError, TraceError
from lowering import lower
from tests.support.hazard_harness import module_of
from tests.support.tracing import assert_same, op_names

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0), torch.compiler.reset()
    with torch.no_grad():
        yield


def branches(self, x):
    """They close over a weight, an activation, a size and parts that nothing has used yet."""
    hidden, rows, (left, right) = self.a(x), x.shape[0], x.chunk(2, 1)
    y, z = torch.cond(
        x.sum() > 0,
        lambda x: (self.b(hidden).relu_() + x, left * rows),
        lambda x: (hidden - self.a.bias, right.cos()),
        (x,),
    )
    return self.b(y) + 1, z + left


ALIASING = pytest.mark.skipif(torch.__version__ < "2.10", reason="eager's cond refuses aliases")
BRANCHES = pytest.param(branches, marks=ALIASING)


def loop(self, x):
    limit = x.sum().abs()
    _, y = torch.while_loop(
        lambda i, y: i < limit, lambda i, y: (i + 1, self.a(y).tanh() + x), (torch.tensor(0), x + 1)
    )
    return y * 2


def nested(self, x):
    def body(i, y):
        return i + 1, torch.cond(y.sum() > 0, lambda: self.a(y) - x, lambda: y + 1)

    return torch.while_loop(lambda i, y: i < 3, body, (0, x + 0))[1]


def model_of(forward):
    return module_of(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def inputs():
    return [torch.rand(2, 4), -torch.rand(2, 4), -torch.rand(5, 4), torch.zeros(3, 4)]


def through_dynamo(model, graphs):
    def backend(graph, example_inputs):
        graphs.append(acc_tracer.trace(graph.forward, list(example_inputs)))
        return graphs[-1]

    return torch.compile(model, backend=backend, dynamic=False)


@pytest.mark.parametrize("forward", [BRANCHES, loop, nested])
def test_one_graph_takes_every_path(forward):
    model, calls = model_of(forward), inputs()
    traced = acc_tracer.trace(model, calls[0])
    lowered = lower(model, calls[0], dynamic_shapes=[{0: Dim("rows")}])
    again = acc_tracer.trace(traced, calls[0])
    twins = copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))
    for x in calls:
        expected = model(x)
        for candidate in (traced, lowered, again, *twins):
            assert_same(candidate(x), expected)
    model.a.weight.mul_(0.5), model.b.weight.mul_(2)
    assert_same(lowered(calls[0]), model(calls[0]))


@pytest.mark.parametrize("forward", [BRANCHES, loop])
def test_as_dynamo_hands_them_on(forward):
    model, graphs = model_of(forward), []
    compiled = through_dynamo(model, graphs)
    for x in inputs()[:2]:
        assert_same(compiled(x), model(x))
    assert len(graphs) == 1


def test_a_branch_that_the_sample_cannot_take_is_guarded():
    table = nn.Embedding(3, 2)

    def model(i):
        return torch.cond(i.max() < 3, table, lambda i: torch.zeros(i.shape[0], 2), (i,))

    good, bad = torch.tensor([1]), torch.tensor([7])
    assert_same(acc_tracer.trace(model, good)(bad), torch.zeros(1, 2))
    with pytest.raises(GuardError):
        acc_tracer.trace(model, bad)(good)


def test_a_guard_inside_a_branch_does_not_stand_for_one_outside():
    def model(x):
        rows = x.shape[0]
        y = torch.cond(x.sum() > 0, lambda: x * int(rows), lambda: x + 1)
        return y * int(rows)

    with pytest.raises(GuardError):
        acc_tracer.trace(model, torch.ones(2))(-torch.ones(3))


def test_a_branch_may_not_reach_outside_itself():
    kept = []
    with pytest.raises(TraceError, match="did not make"):
        acc_tracer.trace(
            lambda x: torch.cond(x.sum() > 0, torch.sin, lambda x: x[:].add_(1) * 1, (x * 2,)),
            torch.ones(2),
        )
    with pytest.raises(TraceError, match="may not run"):
        acc_tracer.trace(
            lambda x: (
                torch.cond(x.sum() > 0, torch.sin, lambda x: kept.append(-x) or x * 1, (x,))
                + kept[0]
            ),
            torch.ones(2),
        )


def test_nested_operands_and_results():
    def model(x):
        parts = ({"both": [x, x * 2]},)
        first, second = (lambda d: {"y": d["both"][0].sin()}), (lambda d: {"y": -d["both"][1]})
        return torch.cond(x.sum() > 0, first, second, parts)

    for sample in (inputs()[0], inputs()[0].to("meta")):
        assert_same(acc_tracer.trace(model, sample)(x := inputs()[1]), model(x))


@ALIASING
def test_inside_a_leaf_module():
    leaf = model_of(branches)
    traced = acc_tracer.trace(
        nn.Sequential(leaf).eval(), inputs()[0], leaf_module_list=[type(leaf)]
    )
    assert_same(traced(x := inputs()[1]), leaf(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_leaves_nothing_in_the_graph(reentrant):
    model = model_of(lambda self, x: checkpoint(self.a, x, use_reentrant=reentrant).relu())
    x, graphs = torch.randn(2, 4), []
    assert_same(through_dynamo(model, graphs)(x), model(x))
    for traced in (acc_tracer.trace(model, x), *graphs):
        assert op_names(traced) == ["linear", "relu"]


def test_a_higher_order_op_that_may_have_effects_is_refused():
    class Launch(torch._ops.HigherOrderOperator):
        def __call__(self, x):
            return super().__call__(x)

    with pytest.raises(TraceError, match="launch is a higher-order op"):
        acc_tracer.trace(lambda x, op=Launch("launch"): op(x), torch.ones(2))  # noqa: B008


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def test_other_regions_in_dynamos_graphs():
    region = torch.compiler.nested_compile_region(lambda x: x.sin())

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.a(x)
            torch._dynamo.graph_break()
            y = self.b(y)
        with torch.enable_grad():
            x = Doubling.apply(self.a(region(x)))
        return y, torch._higher_order_ops.map(lambda row: row.cumsum(0), x.detach())

    model, graphs = model_of(forward), []
    compiled = through_dynamo(model, graphs)
    for x in inputs()[:2]:
        assert_same(compiled(x), model(x))
    assert graphs and not torch.is_autocast_enabled("cpu")
