import pytest
import torch


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield
