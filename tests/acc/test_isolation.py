"""Tracing changes nothing but the model's mode, and other threads do not notice it."""

import contextlib
import copy
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from acc import acc_tracer
from tests.support.hazard_harness import module_of
from tests.support.tracing import assert_like_eager, op_names


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.total = nn.Linear(3, 3), nn.Buffer(torch.zeros(3))
        self.history, self.rows = [], 0

    def forward(self, x, parts, error):
        x.mul_(2).t_()
        parts.append(x)
        self.total += torch.rand(3)
        self.fc.weight.data.zero_()
        self.fc.bias.data = self.fc.bias + 1
        self.rows, self.last = x.shape[0], x
        self.history.append(x.shape)
        if error:
            random.random(), np.random.rand()
            raise error
        return x + self.total


def process_state():
    patched = (nn.Module.__call__, nn.Module.__setattr__, torch.manual_seed, np.random.default_rng)
    generators = (torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state()))
    modes = (torch.is_grad_enabled(), torch.compiler.is_compiling, torch.get_default_dtype())
    return patched, generators, modes, set(globals()) & {"len", "next", "type"}


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_the_model_the_sample_and_the_process_are_left_as_they_were(error):
    model, x, parts = Restless().eval(), torch.randn(2, 3).t().contiguous(), []
    weights, old_x, before = copy.deepcopy(model.state_dict()), x.clone(), process_state()
    with pytest.raises(error) if error else contextlib.nullcontext():
        acc_tracer.trace(model, [x, parts, error])
    assert process_state() == before
    torch.testing.assert_close((model.state_dict(), x), (weights, old_x), rtol=0, atol=0)
    assert (parts, model.history, type(model.rows), hasattr(model, "last")) == ([], [], int, False)


def test_torchs_defaults_are_restored_if_the_model_changes_them():
    def model(x):
        torch.set_default_dtype(torch.float64)
        return x + torch.ones(2)

    try:
        traced = acc_tracer.trace(model, torch.ones(2))
        assert torch.get_default_dtype() == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
    assert traced(torch.ones(2)).dtype == torch.float64


def test_two_threads_trace_at_once():
    models = [nn.Sequential(nn.Linear(4, n), nn.BatchNorm1d(n)).eval() for n in range(1, 9)] * 2
    x = torch.randn(2, 4)
    with ThreadPoolExecutor(4) as pool:
        graphs = list(pool.map(lambda model: acc_tracer.trace(model, x), models))
    for traced, model in zip(graphs, models, strict=True):
        assert op_names(traced) == ["linear", "batch_norm"]
        assert_like_eager(traced, model, torch.randn(3, 4))


def test_eager_code_runs_as_usual_beside_a_trace():
    other, seen = nn.BatchNorm1d(2).eval(), []

    def beside():
        seen.append((type(len(other(torch.ones(3, 2)))), torch.compiler.is_compiling()))

    def forward(self, x):
        thread = threading.Thread(target=beside)
        thread.start()
        thread.join()
        reports.put(seen.pop())
        return self.norm(x)

    reports = queue.SimpleQueue()
    traced = acc_tracer.trace(module_of(forward, norm=other), torch.ones(3, 2))
    assert op_names(traced) == ["batch_norm"]
    assert reports.get_nowait() == (int, False)
