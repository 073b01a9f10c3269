import pytest
import torch
from torch import fx, nn

from acc import acc_ops, acc_tracer
from acc.errors import PassError, UsageError
from passes import (
    Pass,
    PassManager,
    default_pipeline,
    fixed_point,
    format_graph,
    require,
    rewrite_pass,
    rule,
)
from tests.support.graphs import ops_in

X = torch.linspace(-2, 2, 12).view(3, 4)


def traced(function=lambda x: x.exp().log().relu()):
    return acc_tracer.trace(function, X)


def find(module, op):
    return module.graph.find_nodes(op="call_function", target=op)[0]


def nothing(module):
    return False


def with_pass(new):
    manager = default_pipeline()
    manager.insert(new, after="functionalize")
    return manager


@rule(lambda x: acc_ops.log(input=acc_ops.exp(input=x)))
def log_of_exp(root, x):
    return x


def test_a_rewrite_takes_a_few_lines():
    assert ops_in(with_pass(rewrite_pass("mine", [log_of_exp])).run(traced())) == "relu"


def test_a_pattern_is_left_if_its_middle_has_another_user():
    module = traced(lambda x: (y := x.exp()).log() * y)
    module = with_pass(rewrite_pass("mine", [log_of_exp])).run(module)
    assert find(module, acc_ops.log).meta["declined"] == {"log_of_exp": "exp has another user"}


def test_a_rule_that_declines_or_changes_the_type_leaves_no_trace():
    @rule(acc_ops.relu)
    def undecided(root, input):
        acc_ops.abs(input=input)
        require(False, "not today")

    @rule(acc_ops.relu)
    def to_booleans(root, input):
        return acc_ops.gt(input=input, other=0)

    module = with_pass(rewrite_pass("mine", [undecided, to_booleans])).run(traced())
    assert ops_in(module) == "exp log relu"
    reasons = find(module, acc_ops.relu).meta["declined"]
    assert reasons == {"undecided": "not today", "to_booleans": "the dtype would change"}


def test_rules_that_undo_each_other_are_named():
    @rule(acc_ops.relu)
    def there(root, input):
        return acc_ops.clamp(input=input, min=0)

    @rule(acc_ops.clamp)
    def back(root, input, **_):
        return acc_ops.relu(input=input)

    with pytest.raises(PassError, match="the busiest rules are there, back"):
        with_pass(rewrite_pass("mine", [there, back])).run(traced())


def test_a_pass_may_use_plain_fx_calls():
    def doubled(module):
        relu = find(module, acc_ops.relu)
        with module.graph.inserting_after(relu):
            new = module.graph.call_function(acc_ops.mul, kwargs={"input": relu, "other": 2})
        module.graph.output_node().replace_input_with(relu, new)

    module = with_pass(doubled).run(traced())
    torch.testing.assert_close(module(X), 2 * X.relu())
    assert "mul(input=relu, other=2) : f32[3, 4]" in format_graph(module.graph)


def test_a_constant_that_is_given_a_changing_operand_is_one_no_more():
    def rewired(module):
        find(module, acc_ops.sin).update_kwarg("input", next(iter(module.graph.nodes)))

    module = with_pass(rewired).run(traced(lambda x: x + torch.ones(3, 4).sin().cos()))
    assert ops_in(module) == "sin cos add"


def test_the_callers_module_is_not_changed():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)).eval()
    module = traced(model)
    text, state = format_graph(module.graph), {k: v.clone() for k, v in model.state_dict().items()}
    assert ops_in(default_pipeline().run(module, compare_on=[X])) == "fused_linear"
    assert format_graph(module.graph) == text
    assert module(torch.ones(7, 4)).shape == (7, 4)  # its guards are as they were, too
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_order_is_checked_up_front():
    late = Pass("late", nothing, needs=("nothing",))
    with pytest.raises(PassError, match=r"(?s)late must come after nothing.*move nothing"):
        PassManager([late, nothing])
    with pytest.raises(PassError, match="add nothing"):
        PassManager([late])
    PassManager([Pass("late", nothing, after=("absent",))])
    manager = default_pipeline()
    with pytest.raises(PassError, match="must come after functionalize"):
        manager.remove("functionalize")
    assert "functionalize" in [each.name for each in manager.passes]


def test_passes_are_inserted_and_dropped_by_name():
    manager = default_pipeline()
    manager.insert(nothing, before="recognize")
    manager.remove("simplify")
    assert ops_in(manager.run(traced(lambda x: x.clone().relu()))) == "clone relu"
    names = [name for name, _ in manager.timings]
    assert names[names.index("nothing") + 1] == "recognize" and "simplify" not in names
    assert all(seconds >= 0 for _, seconds in manager.timings)
    with pytest.raises(PassError, match="did you mean 'recognize'"):
        manager.remove("recognise")
    with pytest.raises(UsageError, match="not a pass"):
        manager.insert("recognize")


def test_a_fixed_point_repeats_until_nothing_changes():
    answers = iter([True, True, False])
    manager = PassManager([fixed_point("loop", [Pass("step", lambda module: next(answers))])])
    manager.run(traced())
    assert len(manager.timings) == 3
    with pytest.raises(PassError, match="no fixed point: restless still changed"):
        PassManager([fixed_point("loop", [nothing, Pass("restless", lambda m: True)])]).run(
            traced()
        )


def positional(module):
    relu = find(module, acc_ops.relu)
    relu.args, relu.kwargs = (relu.kwargs["input"],), {}


def misspelled(module):
    find(module, acc_ops.relu).update_kwarg("inplace", True)


def out_of_order(module):
    find(module, acc_ops.exp).prepend(find(module, acc_ops.relu))


def reshaping(module):
    find(module, acc_ops.relu).target = acc_ops.flatten


def crashing(module):
    raise KeyError("oops")


def copying(module):
    return fx.GraphModule(module, fx.Graph())


@pytest.mark.parametrize(
    "broken, message",
    [
        (positional, "keyword arguments only"),
        (misspelled, "takes no argument 'inplace'"),
        (out_of_order, "used before it is defined"),
        (reshaping, r"its shape was \[3, 4\] and is now \[12\]"),
        (crashing, "KeyError"),
        (copying, "returned a new GraphModule"),
    ],
)
def test_a_broken_pass_is_named_with_what_it_broke(broken, message):
    with pytest.raises(PassError, match=f"pass {broken.__name__} .*{message}"):
        with_pass(broken).run(traced())


def test_comparing_names_the_pass_that_changes_the_result():
    def wrong(module):
        find(module, acc_ops.relu).target = acc_ops.abs

    with_pass(wrong).run(traced())
    with pytest.raises(PassError, match="pass wrong changed the result: the result differs in 6"):
        with_pass(wrong).run(traced(), compare_on=[X])


def test_comparing_leaves_inputs_and_the_generator_as_they_were():
    x, state = X.clone(), torch.get_rng_state()
    default_pipeline().run(traced(lambda x: x.add_(torch.rand(4))), compare_on=[x])
    assert torch.equal(x, X) and torch.equal(torch.get_rng_state(), state)


def test_each_step_is_dumped_in_a_numbered_file(tmp_path):
    manager = PassManager([nothing, Pass("../up", nothing)], dump=tmp_path / "new")
    module = manager.run(traced())
    files = sorted((tmp_path / "new").iterdir())
    assert [file.name for file in files] == ["00-input.txt", "01-nothing.txt", "02-___up.txt"]
    assert files[-1].read_text() == format_graph(module.graph)


def test_a_plain_module_is_refused():
    with pytest.raises(UsageError, match="trace it first"):
        default_pipeline().run(nn.ReLU())
