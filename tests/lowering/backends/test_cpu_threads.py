"""The team of a native call under ThreadSanitizer, and calls that are paused or interrupted."""

import shutil
import signal

import pytest
import torch
from torch import nn

from lowering import lower
from lowering.backends.cpu.headers import KERNELS
from lowering.backends.cpu.runtime import executable, team
from tests.support import races
from tests.support.odd_layers import each_kernel


def test_no_kernel_has_a_data_race(tmp_path, monkeypatch):
    races.check(each_kernel(), (2, 5, 64), tmp_path, monkeypatch)


def test_a_planted_race_is_caught(tmp_path, monkeypatch):
    kernels = shutil.copytree(KERNELS, tmp_path / "kernels")
    source = kernels / "recurrent.c"
    source.write_text(source.read_text().replace("acc_wait(team);", "", 1))
    cases = [(nn.GRU(3, 96), torch.randn(9, 4, 3))]  # large enough to be shared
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


QUOTAS = {
    "none": ("0::/a", {"a/cpu.max": "max 100000"}, 64),
    "own": ("0::/a", {"a/cpu.max": "250000 100000"}, 3),
    "a parent's": ("0::/a/b", {"cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
    "version 1, in a container": (
        "5:memory:/x\n4:cpu,cpuacct:/docker/x",
        {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
        4,
    ),
    "version 1, with none": (
        "4:cpu:/",
        {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        64,
    ),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_a_call_has_no_more_threads_than_its_container_has_cores(case, tmp_path, monkeypatch):
    groups, files, expected = QUOTAS[case]
    for name, text in (files | {"process": groups}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(team, "_PROCESS", tmp_path / "process")
    monkeypatch.setattr(team, "_GROUPS", tmp_path)
    monkeypatch.setattr(team, "_processors", lambda: 96)
    monkeypatch.setattr(team, "cores", team.cores.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert team.count() == expected


def test_a_call_says_that_it_has_no_threads(threads, monkeypatch, caplog):
    fast, x = lower(torch.relu, torch.randn(300, 300)), torch.randn(300, 300)
    threads(7)
    monkeypatch.setattr(team, "openmp", lambda: None)
    assert torch.equal(fast(x), x.relu()) and torch.equal(fast(-x), (-x).relu())
    assert caplog.text.count("acc uses 1 of 7 threads, since this torch has no OpenMP") == 1
