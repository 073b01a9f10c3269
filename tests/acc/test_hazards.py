import pytest

from acc import acc_tracer
from tests.support import hazard_harness
from tests.support.hazards import PARAMETERS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", PARAMETERS)
def test_hazard(case):
    (result,) = hazard_harness.run([case], lambda model, args: acc_tracer.trace(model, args))
    assert result.verdict == "ok", result.detail
