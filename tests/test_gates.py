"""The checks that guard the product, each shown to fail on a planted fault."""

import pytest
from torch import nn

from acc.errors import GuardError, TraceError
from tests.support import hazard_harness
from tests.support.hazards import CASES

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
