"""What `lower` checks before it returns, on backends with a planted fault."""

import pytest
import torch
from torch import nn

from acc import acc_ops
from acc.errors import VerificationError
from lowering import Backend, lower
from lowering.kit.discovery import find_backend
from tests.support.hazard_harness import module_of

REFERENCE = find_backend("reference")


def backend_with(fault, op=acc_ops.tanh):
    """It converts `op` alone, and applies `fault` to its input and its result."""

    class Faulty(REFERENCE.builder):
        def load(self, weights):
            program = super().load(weights)
            return lambda x: [fault(x, y) for y in program(x)]

    backend = Backend("faulty", Faulty, sizes="any")
    backend.converter(op)(REFERENCE.converters[op].convert)
    return backend


LINEAR = backend_with(lambda x, y: x.clone())  # right at zero alone


def announced(name, function):
    return lambda *args: print(name) or function(*args)


def test_a_mask_does_not_blind_it():
    def model(x):
        return x.tanh().masked_fill(torch.arange(8) > 1, -1e9)

    with pytest.raises(VerificationError, match="on the sample"):
        lower(model, [torch.randn(4, 8)], backend=backend_with(lambda x, y: x.sigmoid()))


@pytest.mark.parametrize(
    ("model", "sample"),
    [
        (lambda x: x.tanh(), [torch.zeros(4, 8)]),
        (lambda x: x.tanh(), [torch.zeros(())]),
        (lambda x: (x - 1).tanh(), [torch.ones(4, 8)]),
        (lambda x: x.sqrt().tanh(), [torch.zeros(4, 8)]),
        (lambda x, y: (x * y["gate"]).tanh(), [torch.randn(8), {"gate": torch.zeros(8)}]),
    ],
)
def test_it_does_not_rest_on_a_constant_sample(model, sample):
    with pytest.raises(VerificationError, match="random values"):
        lower(model, sample, backend=LINEAR)
    lower(model, sample, backend=backend_with(lambda x, y: y))


def test_the_variation_leaves_no_trace():
    def forward(self, x):
        self.total.add_(x.add_(1))
        self.last = x * 2
        return x.tanh() + torch.rand(3)

    model, x = module_of(forward, total=nn.Buffer(torch.zeros(3)), last=None), torch.zeros(3)
    state = torch.get_rng_state()
    lower(model, [x], backend="reference")
    assert not x.any() and not model.total.any() and model.last is None
    assert torch.equal(torch.get_rng_state(), state)


def test_a_variation_that_a_guard_or_eager_refuses_is_no_failure():
    def checked(x):
        assert not x.any()
        return x.tanh()

    for model in (checked, lambda x: x.tanh() if x.sum() == 0 else x.exp()):
        assert not lower(model, [torch.zeros(5)], backend=LINEAR)(torch.zeros(5)).any()


@pytest.mark.parametrize(
    ("sample", "runs"),
    [([torch.arange(4.0), torch.tensor(0.0)], 1), ([torch.zeros(4), torch.tensor(0.0)], 2)],
)
def test_only_an_uninformative_sample_costs_a_second_run(sample, runs, capsys):
    model = announced("eager", lambda x, step: (x + step).tanh())
    lower(model, sample, backend=backend_with(announced("backend", lambda x, y: y)))
    printed = capsys.readouterr().out.split()
    assert (printed.count("eager"), printed.count("backend")) == (1 + runs, runs)  # one traces


def cancelling(offset):
    return lambda x: (x.tanh() + offset) - offset


def test_a_backend_is_not_blamed_for_rounding_that_eager_has_too():
    x = torch.randn(50, 50)
    lower(cancelling(1e5), [x], backend=backend_with(lambda x, y: y + 1e-4))
    with pytest.raises(VerificationError):
        lower(cancelling(1e5), [x], backend=backend_with(lambda x, y: y + 0.1))


def test_a_result_that_is_mostly_rounding_is_said_to_be_unverified():
    with pytest.warns(UserWarning, match="cannot verify"):
        lower(cancelling(5e6), [torch.randn(50, 50)], backend=backend_with(lambda x, y: y + 0.2))


def test_near_ties_may_fall_either_way_but_other_choices_may_not():
    layer = nn.Linear(16, 4, bias=False).eval().requires_grad_(False)
    layer.weight[1] = layer.weight[0]
    model, x = (
        module_of(lambda m, x: m.layer(x).tanh().argmax(1), layer=layer),
        torch.randn(400, 16),
    )
    nudge = torch.eye(4)[1] * (torch.arange(400) < 100)[:, None]
    lower(model, [x], backend=backend_with(lambda x, y: y + nudge * 1e-6))
    layer.weight[1] = torch.randn(16)
    with pytest.raises(VerificationError):
        lower(model, [x], backend=backend_with(lambda x, y: y + nudge))
