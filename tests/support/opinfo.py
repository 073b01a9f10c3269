"""Run PyTorch's own samples of every op that we map through acc, and compare with eager.

    python -m tests.support.opinfo [-k PART] [--samples N] [--backend NAME]

Importing `torch.testing._internal` changes torch's global flags, so this has its own process.
"""

import argparse
import copy
import functools
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from acc import acc_tracer, acc_utils, agreement
from acc.capture.record import spellings
from acc.ir import structure
from lowering import LoweredModule, lower
from lowering.kit.fallback import FallbackWarning

DTYPES = (torch.float32, torch.int64, torch.bool, torch.bfloat16)
REORDERED = ("nn.functional.multi_head_attention_forward",)
UNDEFINED_VALUES = ("empty", "empty_like", "new_empty")


def variants(info):
    """The forms of an op that reach a mapper: function, method, in-place, operator, aliases."""
    function = torch
    for part in info.name.split("."):
        function = getattr(function, part, None)
    if not any(spellings.lookup(f) for f in (function, info.op, info.method_variant) if f):
        return []
    forms = [info.op if function is None else function, info.method_variant, info.inplace_variant]
    if function is not None and info.op is not function:
        forms.append(info.op)  # it may wrap the function to fit the samples
    forms += [info.operator_variant, info.inplace_operator_variant]
    forms += [alias.op for alias in info.aliases or ()]
    forms.append(getattr(torch.ops.aten, info.aten_name or info.name, None))
    return [form for form in forms if form is not None]


def outcome(function, operands):
    operands = structure.map_leaves(
        operands, lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else x
    )
    torch.manual_seed(0)
    return function(*operands), operands


def check(info, form, sample, convert):
    """Returns whether the sample ran as acc ops alone. Raises if it differs from eager."""
    arguments = (sample.input, sample.args, sample.kwargs)
    tensors = structure.tensors_in(arguments)

    def program(*given):
        supply = iter(given)
        first, args, kwargs = structure.map_leaves(
            arguments, lambda x: next(supply) if isinstance(x, torch.Tensor) else x
        )
        return form(first, *args, **kwargs)

    try:
        expected = outcome(program, tensors)
    except Exception:
        return None  # this form does not take this sample
    converted = convert(program, copy.deepcopy(tensors))
    actual = outcome(converted, tensors)
    if info.name in UNDEFINED_VALUES:
        expected, actual = (torch.zeros_like(result) for result, _ in (expected, actual))
    if isinstance(converted, LoweredModule):
        return check_lowered(converted, expected, actual)
    try:
        torch.testing.assert_close(numbers(actual), numbers(expected), equal_nan=True)
    except AssertionError:
        # A decomposition rounds in another order. On an ill-conditioned sample that shows, so
        # there it must match in double precision, where rounding cannot hide a wrong formula.
        if info.name not in REORDERED or tensors[0].dtype != torch.float32:
            raise
        return check(info, form, sample.transform(to_double), convert)
    calls = [node for node in converted.graph.nodes if node.op.startswith("call_")]
    return all(map(acc_utils.is_acc_op, calls))


def check_lowered(lowered, expected, actual):
    """Returns whether the backend ran every op. It adds in an order of its own."""
    outcomes = ({"the result": numbers(outcome)} for outcome in (expected, actual))
    for finding in agreement.findings(
        *outcomes, tolerances=agreement.TOLERANCES | {torch.float32: 1e-4}
    ):
        assert finding.problem is None, f"{finding.where} {finding.problem}"
    return not lowered.report.fallbacks


def to_double(value):
    return value.double() if getattr(value, "dtype", None) == torch.float32 else value


def numbers(value):
    return [leaf for leaf in structure.leaves(value) if leaf is not None]


def main(arguments=None, convert=acc_tracer.trace):
    parser = argparse.ArgumentParser()
    parser.add_argument("-k", default="")
    parser.add_argument("--samples", type=int, default=6, help="per op and dtype, evenly spread")
    parser.add_argument("--backend", help="lower for it, and try one form for each sample")
    options = parser.parse_args(arguments)
    if options.backend:
        convert = functools.partial(lower, backend=options.backend, verify=False)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FallbackWarning)
    torch.set_num_threads(1)
    ran, normalized, ops, failures = 0, 0, 0, {}
    for info in op_db:
        forms = variants(info) if options.k in info.name else []
        ops, before = ops + bool(forms), (ran, len(failures))
        for dtype in (d for d in DTYPES if forms and info.supports_dtype(d, "cpu")):
            samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 500))
            wanted = options.samples if dtype == torch.float32 else options.samples // 3
            step = max(1, len(samples) // max(wanted, 1))
            for sample in samples[::step]:
                for form in forms:
                    try:
                        verdict = check(info, form, sample, convert)
                    except Exception as error:
                        key = (info.name, getattr(form, "__name__", ""), dtype)
                        failures.setdefault(key, f"{error!r:.300} on {sample.summary():.300}")
                        continue
                    ran += verdict is not None
                    normalized += bool(verdict)
                    if options.backend and verdict is not None:
                        break
        takes_a_dtype = any(info.supports_dtype(dtype, "cpu") for dtype in DTYPES)
        if forms and takes_a_dtype and (ran, len(failures)) == before:
            failures[info.name, info.variant_test_name] = "eager took none of its samples"
    if not normalized:
        failures["in all",] = "no sample reached an acc op"
    for key, failure in failures.items():
        print(*key, failure)
    how = "with no fallback" if options.backend else "as acc ops alone"
    print(f"{ops} ops, {ran} samples agree, {normalized} {how}, {len(failures)} differ")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
