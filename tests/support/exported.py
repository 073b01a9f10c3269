"""Using exported libraries, from Python and from C. As a command, it exports the zoo:

python -m tests.support.exported [PART_OF_A_NAME ...]
"""

import importlib.util
import io
import os
import struct
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from acc.errors import AccError
from acc.ir import structure
from lowering import lower

DRIVER = Path(__file__).with_suffix(".c")
STATUSES = "ok bad_argument wrong_processor bad_weights failed_guard fault no_memory".split()
_DTYPES = {torch.float32: 1, torch.int64: 4, torch.int32: 5, torch.bool: 9}


def imported(folder):
    (file,) = Path(folder).glob("*.py")
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def driver_options(name):
    return [f"-DNAME={name}", f'-DHEADER="{name}.h"']


def main_options(names):
    return [f"-DEACH_NAME={' '.join(f'TRY({name})' for name in names)}"]


def packed(tensor, shape=None):
    """It may claim another shape than it has."""
    shape, data = shape or tensor.shape, tensor.contiguous().numpy().tobytes()
    sizes = [*shape, *[0] * 8][:8]
    return struct.pack("Pii9q", 0, _DTYPES[tensor.dtype], len(shape), *sizes, len(data)) + data


def served(command, name, weights, calls=(), *, outputs=1, threads=3):
    """For each call, its float32 outputs or (status, message). If `open` fails, that alone."""
    given = b"".join(x if isinstance(x, bytes) else packed(x) for call in calls for x in call)
    # LeakSanitizer cannot run in every container.
    env = {"ASAN_OPTIONS": "detect_leaks=0"} | os.environ
    done = subprocess.run(
        [*command, name, weights, str(threads)], input=given, capture_output=True, env=env
    )
    assert done.returncode == 0, done.stderr.decode()
    stream = io.BytesIO(done.stdout)

    def block():
        return bytearray(stream.read(*struct.unpack("q", stream.read(8))))

    def failure():
        (status,) = struct.unpack("i", block())
        return status and (STATUSES[status], block().decode())

    def output():
        shape = memoryview(block()).cast("q").tolist()
        return torch.frombuffer(block(), dtype=torch.float32).view(shape)

    return failure() or [failure() or [output() for _ in range(outputs)] for _ in calls]


def distinct_tensors(value):
    """A `ModelOutput` has each of its own twice."""
    return list({id(x): x for x in structure.tensors_in(value)}.values())


@torch.no_grad()
def check_zoo_model(name):
    from tests.support import zoo

    model, args, kwargs = zoo.build(name)
    lowered = lower(model, list(args), sample_kwargs=kwargs, backend="cpu", verify=False)
    with tempfile.TemporaryDirectory() as folder:
        lowered.export(folder, name="exported")
        args, kwargs = zoo.inputs(name, seed=1)
        tensors = lowered._variant.convention.enter(args, kwargs)[1].tensors
        actual = imported(folder).Model()(*(x.numpy() for x in tensors))
    for reference, tolerance in ((lowered, 1e-5), (model, 1e-3)):
        expected = distinct_tensors(reference(*args, **kwargs))
        for want, got in zip(expected, actual.values(), strict=True):
            atol = tolerance * float(want.abs().max()) if want.is_floating_point() else 0
            torch.testing.assert_close(torch.from_numpy(got), want, rtol=0, atol=atol)


if __name__ == "__main__":
    from tests.support import zoo

    warnings.simplefilter("ignore")
    names = [name for name in zoo.names() if any(part in name for part in sys.argv[1:] or [""])]
    refused = 0
    for name in names:
        try:
            check_zoo_model(name)
        except AccError as error:
            refused += 1
            print(f"{name}: {error}", flush=True)
    print(f"{len(names) - refused} of {len(names)} export and agree, and {refused} are refused")
