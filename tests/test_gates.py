"""The checks that guard the product, each shown to fail on a planted fault."""

from pathlib import Path

import pytest
from torch import nn

from acc import acc_ops
from acc.errors import ArchiveError, GuardError, TraceError
from lowering import Backend, load
from lowering.kit.discovery import find_backend
from lowering.testing import converter_tests
from tests.support import hazard_harness, mutations
from tests.support.hazards import CASES

ROOT = Path(__file__).parents[1]
MAY_REFUSE = [case for case in CASES if case.may_refuse]
pytestmark = pytest.mark.filterwarnings("ignore")


def raising_after_one_call(error):
    def optimize(model):
        calls = []

        def hook(module, args):
            calls.append(args)
            if len(calls) > 1:
                raise error

        model.register_forward_pre_hook(hook)
        return model

    return optimize


def verdicts(results):
    return {result.verdict for result in results}


class UntypedError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "verdict"), [(UntypedError(), "CRASHED"), (GuardError(""), "ok")]
)
def test_only_a_typed_error_is_a_refusal(error, verdict):
    optimize = raising_after_one_call(error)
    assert verdicts(hazard_harness.run(MAY_REFUSE, lambda model, _: optimize(model))) == {verdict}


@pytest.mark.parametrize(
    ("error", "verdict"), [(KeyError(), "CRASHED"), (TraceError(""), "refused")]
)
def test_a_compiler_that_raises_never_passes(error, verdict):
    def compile_fn(model, sample):
        raise error

    assert verdicts(hazard_harness.run(MAY_REFUSE, compile_fn)) == {verdict}


def test_in_place_a_compiler_may_refuse_only_what_eager_does():
    assert verdicts(hazard_harness.run_in_place(CASES, lambda model: model)) == {"ok"}
    results = hazard_harness.run_in_place(MAY_REFUSE, raising_after_one_call(GuardError("")))
    assert sum(result.verdict == "refused" for result in results) > len(results) / 2
    assert verdicts(hazard_harness.run_in_place(CASES[:3], nn.Sequential)) == {"CRASHED"}


def test_a_converter_that_refuses_every_sample_fails_its_test():
    reference = find_backend("reference")
    backend = Backend("shy", reference.builder, sizes="static")
    for op, checks in (
        (acc_ops.relu, [lambda node: "never"]),
        (acc_ops.neg, []),
        (acc_ops.full, []),
    ):
        backend.converter(op, requires=checks)(reference.converters[op].convert)
    test = converter_tests(backend)
    test(acc_ops.neg)
    with pytest.raises(AssertionError, match="takes none of the samples"):
        test(acc_ops.relu)
    (case,) = converter_tests(backend, exclude=[acc_ops.relu]).pytestmark[0].args[1]
    assert case.values == (acc_ops.neg,)


def refusing_the_file():
    raise ArchiveError("no")


def failing_when_called():
    return lambda *args, **kwargs: {}["untyped"]


@pytest.mark.parametrize(
    ("fault", "message"), [(refusing_the_file, "no file was"), (failing_when_called, "KeyError")]
)
def test_the_mutation_run_fails(fault, message):
    source = ROOT / "tests/lowering/artifact/format_1.acc"

    def faulty_load(path):
        if path == source:
            return load(path)
        return fault() if int(path.stem) % 2 else refusing_the_file()  # the odd ones are forged

    with pytest.raises(AssertionError, match=message):
        mutations.run(source, 10, faulty_load)
