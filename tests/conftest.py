import os

# Parallel test processes share the cores, so their idle threads should sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # tolerances here are float32's
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads(monkeypatch):
    """`torch.set_num_threads`, as if there were a core for each. It is undone after the test."""
    before = torch.get_num_threads()
    monkeypatch.setattr("lowering.backends.cpu.runtime.team.cores", lambda: 1024)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def device_for():
    """The device whose tensors a backend takes here. A call on it raises its own errors."""
    from lowering.kit.late_errors import raised_at_once

    with raised_at_once():
        yield lambda name: torch.device(
            "cuda" if name == "cuda" and torch.cuda.is_available() else "cpu"
        )


@pytest.fixture
def registrations_undone():
    from acc.capture.record import extensions
    from acc.ir import registry

    tables = [(table, dict(table)) for table in (registry.OPS, extensions.MAPPINGS)]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
