"""The AST rewriter: the model's own checks, and its annotations."""

import functools
import pickle
import traceback

import pytest
import torch
from torch import nn
from torch.fx.tensor_type import Dyn, TensorType

from acc import acc_tracer
from acc.errors import GuardError
from tests.support.tracing import assert_like_eager, line_of, op_names

KEEP = {"remove_assertions": False, "remove_exceptions": False}


class RangeError(ValueError):
    pass


class Checked(nn.Module):
    def forward(self, x):
        assert x.shape[0] < 4, f"{x.shape[0]} rows are too many"
        assert x.isfinite().all(), "not finite"
        self._check_range(x, 10)
        return x * 2

    def _check_range(self, x, limit):
        if x.max() > limit:
            raise RangeError(f"{x.max():.0f} is over {limit}")


def trace(model, **options):
    listed = [type(model)] if isinstance(model, nn.Module) else [model]
    return acc_tracer.trace(model, torch.ones(2), ast_rewriter_allow_list=listed, **options)


def test_checks_on_values_are_removed():
    traced = trace(Checked())
    assert not {"truth", "max_full_reduce"} & set(op_names(traced))
    assert traced(torch.tensor([50.0, torch.inf])).tolist() == [100, torch.inf]


def test_a_removed_check_on_a_size_stays_as_a_guard():
    traced = trace(Checked())
    assert traced(torch.ones(3)).shape == (3,)
    with pytest.raises(GuardError, match="rows are too many"):
        traced(torch.ones(4))


def test_a_kept_check_raises_the_users_exception_from_the_users_line():
    traced = trace(Checked(), **KEEP)
    with pytest.raises(AssertionError, match=r"^5 rows are too many$"):
        traced(torch.ones(5))
    with pytest.raises(RangeError, match=r"^50 is over 10$") as caught:
        traced(torch.tensor([1.0, 50.0]))
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.filename, frame.lineno) == (__file__, line_of(Checked, "raise RangeError"))


def test_assertions_and_exceptions_are_removed_separately():
    infinite = torch.tensor([1.0, torch.inf])
    with pytest.raises(RangeError):
        trace(Checked(), remove_exceptions=False)(infinite)
    with pytest.raises(AssertionError, match="not finite"):
        trace(Checked(), remove_assertions=False)(infinite)


def test_a_kept_check_survives_pickling_and_tracing_again():
    traced = trace(Checked(), **KEEP)
    for twin in (pickle.loads(pickle.dumps(traced)), trace(traced, **KEEP)):
        with pytest.raises(AssertionError, match=r"^not finite$"):
            twin(torch.tensor([1.0, torch.nan]))
        with pytest.raises(RangeError, match="is over"):
            twin(torch.tensor([1.0, 50.0]))


def test_a_check_that_the_sample_fails_raises_while_tracing():
    with pytest.raises(RangeError, match="99 is over 10"):
        acc_tracer.trace(Checked(), torch.tensor([99.0]), ast_rewriter_allow_list=[Checked])


def test_a_check_in_code_that_is_not_listed_is_a_guard():
    with pytest.raises(GuardError, match=r"x\.max\(\) > limit"):
        acc_tracer.trace(Checked(), torch.ones(2))(torch.tensor([1.0, 50.0]))


def test_a_raise_that_may_be_caught_is_never_removed():
    class Forgiving(Checked):
        def forward(self, x):
            try:
                self._check_range(x, 10)
            except RangeError:
                x = x.clamp(max=10)
            return x * 2

    with pytest.raises(GuardError):
        trace(Forgiving())(torch.tensor([1.0, 50.0]))


def test_a_condition_keeps_its_side_effects_and_its_else():
    def model(x):
        if x.add_(1).min() < -100:
            raise RangeError
        elif x.dim() == 1:
            x = x * 3
        return x

    assert_like_eager(trace(model), model, torch.randn(2))


def test_closures_super_decorators_and_private_names_are_kept():
    offset = 3

    def doubled(method):
        @functools.wraps(method)
        def call(self, x):
            return method(self, x) * 2

        return call

    class Child(Checked):
        __gain = 5

        @doubled
        def forward(self, x):
            assert x.min() > -offset
            return super().forward(x) * self.__gain + offset

    code = Child.forward.__wrapped__.__code__
    traced = trace(Child())
    assert traced(torch.tensor([-9.0, 50.0])).tolist() == [-174, 1006]
    assert Child.forward.__wrapped__.__code__ is code
    (add,) = (node for node in traced.graph.nodes if node.name == "add")
    source = add.meta["source"]
    assert (source.file, source.line) == (__file__, line_of(Child.forward, "return super"))


def test_annotations_become_node_types():
    def model(x: TensorType((Dyn,))):
        doubled: TensorType((2,)) = x * 2
        return doubled + 1

    types = [node.type for node in trace(model).graph.nodes]
    assert types[:3] == [TensorType((Dyn,)), TensorType((2,)), None]


def test_code_with_no_source_traces_and_its_checks_are_guards():
    scope = {}
    exec("def model(x):\n assert x.min() > 0\n return x.log()", scope)
    traced = trace(scope["model"])
    assert_like_eager(traced, scope["model"], torch.rand(2))
    with pytest.raises(GuardError):
        traced(-torch.ones(2))
    assert op_names(trace(lambda x: x.exp())) == ["exp"]


def test_a_file_that_was_edited_since_its_import_is_not_believed(tmp_path):
    path, scope = tmp_path / "edited.py", {}
    text = "def model(x):\n    assert x.dim() == 1\n    return x * 2\n"
    exec(compile(text, str(path), "exec"), scope)
    path.write_text(text.replace("* 2", "* 7"))
    assert trace(scope["model"])(torch.ones(2)).tolist() == [2, 2]
