import subprocess
import sys
from pathlib import Path


def test_pytorchs_own_samples_of_every_mapped_op_agree_with_eager():
    command = [sys.executable, "-m", "tests.support.opinfo", "--samples", "3"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
