import subprocess
import sys
from pathlib import Path

# The run takes seconds to import, so the planted faults share its process.
SCRIPT = """
from acc import acc_tracer
from tests.support import opinfo

def off_by_one(program, tensors):
    return acc_tracer.trace(lambda *given: program(*given) + 1, tensors)

assert opinfo.main(["--samples", "2"]) == 0
assert opinfo.main(["-k", "no such op"]) == 1
assert opinfo.main(["-k", "log10"]) == 0
assert opinfo.main(["-k", "log10"], off_by_one) == 1
next(info for info in opinfo.op_db if info.name == "log10").sample_inputs = lambda *_: []
assert opinfo.main(["-k", "log1"]) == 1
"""


def test_pytorchs_own_samples_agree_with_eager_and_a_fault_or_no_samples_would_show():
    command = [sys.executable, "-c", SCRIPT]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
