import pytest

from tests.support import random_graphs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 400, 50))
def test_every_pass_keeps_eagers_result(first):
    for seed in range(first, first + 50):
        random_graphs.check(seed)
