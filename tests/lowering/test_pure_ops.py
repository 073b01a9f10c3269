"""A third party's pure ops, from registering one to its converter, its tests and its files."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acc import acc_ops
from acc.acc_normalizer import register_acc_op, register_acc_op_mapping
from acc.errors import ArchiveError, GuardError, UsageError
from lowering import Backend, Builder, assert_agrees, cached_build, load, lower
from lowering.testing import check_converter, converter_tests
from passes import require, rewrite_pass, rule
from passes.shapes import evaluate

pytestmark = pytest.mark.usefixtures("registrations_undone")

DIMS = {name: torch.export.Dim(name) for name in ("batch", "length")}
FREE = [dict(enumerate(DIMS.values()))]


class Closures(Builder):
    """Runs each op in PyTorch, and holds it to the shape that the converter was told."""

    def input(self, node):
        return lambda given: given[node]

    def constant(self, weight):
        return lambda given: given["weights"][weight]

    def finish(self, outputs):
        self.outputs = outputs

    def load(self, weights):
        def run(*inputs):
            given = dict(zip(self.partition.inputs, inputs, strict=True)) | {"weights": weights}
            given["sizes"] = {s: at.read(inputs) for s, at in self.partition.symbols.items()}
            return [output(given).clone() for output in self.outputs]

        return run


def backend_for(*ops, rules=(), spoil=lambda result: result):
    backend = Backend("toy", Closures, sizes="symbolic", passes=[rewrite_pass("own", rules)])

    @backend.converter(*ops)
    def convert(builder, **kwargs):
        op, told = builder.node.target, builder.result

        def run(given, index=None):
            result = op(**{k: v(given) if callable(v) else v for k, v in kwargs.items()})
            result, wanted = (result, told) if index is None else (result[index], told[index])
            assert list(result.shape) == [evaluate(n, given["sizes"]) for n in wanted.shape]
            assert result.dtype == wanted.dtype
            return spoil(result)

        if isinstance(told, tuple):
            return [lambda given, index=index: run(given, index) for index in range(len(told))]
        return run

    return backend


def pure(function, **options):
    function.__name__ = function.__name__.replace("<lambda>", "op")
    return register_acc_op(pure=True, **options)(function)


def native_ops(lowered):
    return [op.op for ops in lowered.report.partitions for op in ops]


@register_acc_op(pure=True)
def add_norm(*, input, other, weight):
    return F.layer_norm(input + other, weight.shape, weight)


SHAPES = {
    "pointwise": lambda *, input: input.exp().tanh(),
    "cat": lambda *, input: torch.cat([input, input], 1).flatten(0, 1),
    "strided": lambda *, input: input[:, ::2] > 0,
    "several": lambda *, input: (input.sum(1), input.argmax(-1)),
    "convolution": lambda *, input: F.conv2d(input[:, None], torch.ones(2, 1, 3, 3), padding=1),
    "product": lambda *, input: (input @ input.mT).softmax(-1),
    "view": lambda *, input: input.view(-1),
}


@pytest.mark.parametrize("name", SHAPES)
def test_its_shapes_come_from_running_it(name):
    if name in ("strided", "product") and torch.__version__ < "2.10":
        pytest.skip("its fake tensors guard on these sizes, so other sizes are refused")
    op = pure(SHAPES[name])

    def model(x):
        return op(input=x.transpose(0, 1).contiguous())

    backend = backend_for(op, acc_ops.permute, acc_ops.contiguous)
    lowered = lower(model, torch.randn(1, 6, 4), backend=backend, dynamic_shapes=FREE)
    assert not lowered.report.fallbacks
    assert_agrees(model, lowered, [torch.randn(*sizes, 4) for sizes in ((1, 1), (5, 1), (19, 33))])


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda *, input: input.squeeze(0), (1, 6)),
        (lambda *, input: input[:4] + 1 if input.shape[0] > 4 else input + 1, (5, 6)),
        (lambda *, input: input.view(input.shape[0], -1, 2) + 1, (3, 5)),
    ],
)
def test_a_size_at_which_its_shapes_change_is_refused(function, refused):
    op = pure(function)
    model = lambda x: op(input=x)  # noqa: E731
    lowered = lower(model, torch.randn(3, 6), backend=backend_for(op), dynamic_shapes=FREE)
    assert not lowered.report.fallbacks
    assert_agrees(model, lowered, [torch.randn(2, 8)])
    with pytest.raises(GuardError):
        lowered(torch.randn(refused))


def test_a_kernel_that_needs_memory_is_given_a_rule():
    def reversed_copy(*, input):
        result = torch.empty_like(input)
        ctypes.memmove(result.data_ptr(), input.data_ptr(), input.nbytes)
        return result.flip(0)

    op, x = pure(reversed_copy), torch.randn(3, 4)
    model = lambda x: op(input=x.t())  # noqa: E731
    (left,) = lower(model, x, backend=backend_for(op, acc_ops.permute)).report.fallbacks
    assert "shapes=" in left.reason
    pure(op, shapes=lambda *, input: torch.empty_like(input))
    lowered = lower(model, x, backend=backend_for(op), dynamic_shapes=True)
    assert "reversed_copy" in native_ops(lowered)
    assert_agrees(lambda x: x.t().flip(0), lowered, [torch.randn(5, 2)])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda *, input: input[input > 0], None),
        (lambda *, input: input[1:] * 2, lambda *, input: torch.empty_like(input)),
    ],
)
def test_sizes_from_data_and_a_wrong_rule_leave_it_to_pytorch(function, shapes):
    op = pure(function, shapes=shapes)
    model = lambda x: op(input=x).exp()  # noqa: E731
    lowered = lower(model, torch.randn(9), backend=backend_for(op, acc_ops.exp))
    assert native_ops(lowered) == ["exp"]
    assert_agrees(model, lowered, [torch.randn(9)])


@pytest.mark.parametrize(
    "function", [lambda *, input: input.mul_(2), lambda *, input: torch.rand_like(input)]
)
def test_a_false_claim_of_purity_is_found_out(function):
    op, x = pure(function), torch.randn(4)
    model = lambda x: op(input=x) - op(input=x)  # noqa: E731
    with pytest.warns(UserWarning, match="is registered as pure, and"):
        lowered = lower(model, x.clone(), backend="reference")
    assert lowered(x).abs().sum() > 0


def test_equal_calls_are_merged_and_those_on_weights_are_folded():
    op, weight = pure(lambda *, input: input.sin()), torch.randn(4)
    model = lambda x: op(input=x) * op(input=x) + op(input=weight)  # noqa: E731
    lowered = lower(model, torch.randn(4), backend=backend_for(op, acc_ops.mul, acc_ops.add))
    assert native_ops(lowered) == ["op", "mul", "add"]


def test_a_rule_fuses_into_it_and_the_report_says_where_it_declined():
    @rule(
        lambda x, y, n, w: acc_ops.layer_norm(
            input=acc_ops.add(input=x, other=y), normalized_shape=n, weight=w
        )
    )
    def fuse(root, x, y, n, w):
        require(n[0] % 4 == 0, "the width is no multiple of 4")
        return add_norm(input=x, other=y, weight=w)

    def lowered_at(width):
        norm = nn.LayerNorm(width, bias=False)
        backend = backend_for(add_norm, acc_ops.add, acc_ops.layer_norm, rules=[fuse])
        pair = [torch.randn(2, 3, width), torch.randn(2, 3, width)]
        return lower(lambda x, y: norm(x + y), pair, backend=backend, dynamic_shapes=FREE * 2)

    assert native_ops(lowered_at(8)) == ["add_norm"]
    assert "fuse: the width is no multiple of 4\n  at " + __file__ in str(lowered_at(6).report)


def test_dynamo_sees_through_it():
    call = {name: torch.randn(4) for name in ("input", "other", "weight")}
    compiled = torch.compile(lambda: add_norm(**call), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(), add_norm(**call))


def test_it_is_saved_by_name(tmp_path):
    weight, backend = torch.randn(4), backend_for(add_norm)
    model = lambda x: add_norm(input=x, other=x, weight=weight)  # noqa: E731
    lower(model, torch.randn(2, 3, 4), backend=backend, dynamic_shapes=FREE).save(tmp_path / "m")
    loaded = load(tmp_path / "m", backend=backend)
    assert native_ops(loaded) == ["add_norm"]
    assert_agrees(model, loaded, [torch.randn(5, 1, 4)])
    with pytest.raises(ArchiveError, match="toy"):
        load(tmp_path / "m")


def test_a_library_op_needs_only_a_mapping():
    @torch.library.custom_op("acc_tests::halves", mutates_args=())
    def halves(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy()[: len(x) // 2].copy())

    halves.register_fake(lambda x: x.new_empty(x.shape[0] // 2, x.shape[1]))

    @register_acc_op_mapping(("call_function", halves))
    def first_half(*, x):
        return halves(x)

    model = lambda x: torch.ops.acc_tests.halves(halves(x))  # noqa: E731
    lowered = lower(model, torch.randn(8, 3), backend=backend_for(first_half), dynamic_shapes=FREE)
    assert native_ops(lowered) == ["first_half"] * 2
    assert_agrees(model, lowered, [torch.randn(5, 1), torch.randn(21, 2)])


def test_the_kit_guesses_samples_and_takes_an_authors():
    assert check_converter(backend_for(add_norm), add_norm) == 3
    with pytest.raises(AssertionError, match="add_norm"):
        check_converter(backend_for(add_norm, spoil=torch.neg), add_norm)

    pick = pure(lambda *, table, rows: table[rows])
    (case,) = converter_tests(backend_for(pick)).pytestmark[0].args[1]
    with pytest.raises(AssertionError, match="samples="):
        converter_tests(backend_for(pick))(*case.values)
    call = {"table": nn.Parameter(torch.randn(5, 3)), "rows": torch.tensor([4, 0])}
    assert check_converter(backend_for(pick), pick, samples=[call]) == 2


def test_the_kit_waives_only_the_kind_that_is_named():
    careless = backend_for(acc_ops.sqrt, spoil=lambda x: x.masked_fill(x.isnan(), 0))
    for waive in (None, {"infinity": "a reason"}, {(acc_ops.exp, "NaN"): "a reason"}):
        with pytest.raises(AssertionError, match="not nan"):
            check_converter(careless, acc_ops.sqrt, waive=waive)
    assert check_converter(careless, acc_ops.sqrt, waive={"NaN": "it flushes them"})
    *_, skipped = converter_tests(careless, waive={"NaN": "it flushes them"}).pytestmark[0].args[1]
    assert skipped.marks[0].args == ("NaN: it flushes them",)
    for waive in ({"NaN": ""}, {"nans": "a reason"}, ["NaN"]):
        with pytest.raises(UsageError, match="give a reason"):
            converter_tests(careless, waive=waive)


def test_a_build_is_cached_by_the_contents_of_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("ACC_CACHE_DIR", str(tmp_path))
    weight = torch.ones(2, 3, dtype=torch.bfloat16)
    assert cached_build(["v1", weight], lambda: b"first") == b"first"
    assert cached_build(["v1", weight.clone()], lambda: b"again") == b"first"
    (kept,) = tmp_path.iterdir()
    kept.write_bytes(kept.read_bytes()[1:])
    assert cached_build(["v1", weight], lambda: b"mended") == b"mended"
    for key in (["v1", weight * 2], ["v1", weight.t()], ["v", "1", weight], [["v1"], weight]):
        assert cached_build(key, lambda: b"other") == b"other"
    with pytest.raises(UsageError, match="has a object"):
        cached_build([object()], bytes)
    odd = torch.ones(1, 5)[:, 0], torch.ones(0), torch.ones(2, dtype=torch.cfloat).conj()
    assert cached_build(odd, lambda: b"odd") == b"odd"
    with pytest.raises(FileNotFoundError):
        cached_build("v2", (tmp_path / "missing").read_bytes)


def test_mistakes_in_registering_are_named():
    with pytest.raises(UsageError, match="is for a pure op"):
        register_acc_op(shapes=torch.empty_like)(lambda *, input: input)
    with pytest.raises(UsageError, match="returns a float"):
        pure(lambda *, input: input.item())(input=torch.ones(()))
