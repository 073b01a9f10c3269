"""The team of a native call under ThreadSanitizer, and calls that are paused or interrupted."""

import shutil
import signal

import pytest
import torch
from torch import nn

from lowering import lower
from lowering.backends.cpu.headers import KERNELS
from lowering.backends.cpu.runtime import executable
from tests.support import races
from tests.support.odd_layers import each_kernel


def test_no_kernel_has_a_data_race(tmp_path, monkeypatch):
    races.check(each_kernel(), (2, 5, 64), tmp_path, monkeypatch)


def test_a_planted_race_is_caught(tmp_path, monkeypatch):
    kernels = shutil.copytree(KERNELS, tmp_path / "kernels")
    source = kernels / "recurrent.c"
    source.write_text(source.read_text().replace("acc_wait(team);", "", 1))
    cases = [(nn.GRU(3, 16), torch.randn(9, 2, 3))]
    with pytest.raises(AssertionError, match="data race"):
        races.check(cases, [2], tmp_path, monkeypatch, kernels=kernels)


@pytest.mark.parametrize("count", [1, 3])
def test_signals_are_handled_between_kernels(count, threads, monkeypatch):
    monkeypatch.setattr(executable, "_PATIENCE", 1)
    threads(count)

    def powers(x):
        for _ in range(30):
            x = (x @ x).softmax(0)
        return x

    x, steps = torch.randn(600, 600), set()
    fast = lower(powers, x, backend="cpu", verify=False)

    def note(number, frame):
        if frame.f_locals.get("status", 0) < 0:
            steps.add(frame.f_locals["status"])

    before = signal.signal(signal.SIGVTALRM, note)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)  # of the processor's time
    try:
        result = fast(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert steps
    torch.testing.assert_close(result, powers(x))
