"""What Python makes of the structs in the C headers."""

import struct
import subprocess

import pytest
import torch

from lowering import lower
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder
from lowering.backends.cpu.headers import JOBS, KERNELS, STRUCTS


def test_the_compiler_finds_each_packed_field_where_python_put_it():
    lines = ['#include "program.h"']
    for name in ("acc_call", "acc_openmp"):
        values = {field: 1 + at for at, field in enumerate(STRUCTS[name].types)}
        data = STRUCTS[name].packed(**values)
        lines.append(f'_Static_assert(sizeof({name}) == {len(data)}, "");')
        for field, value in values.items():
            offset = data.index(struct.pack("q", value))
            lines.append(f'_Static_assert(offsetof({name}, {field}) == {offset}, "");')
    command = ["cc", f"-I{KERNELS}", "-fsyntax-only", "-x", "c", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_each_kernel_has_its_job():
    assert JOBS["winograd"] is JOBS["conv"] is STRUCTS["acc_layer_job"]
    assert JOBS["attention"].types["scale"] == "float"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda job: job.pop("depth"), "acc_matmul_job is not given its depth"),
        (lambda job: job.pop("left"), "acc_matmul_job is not given its left"),
        (lambda job: job.update(dpeth=3), "acc_matmul_job has no field dpeth"),
    ],
)
def test_a_missing_or_misspelt_field_is_an_error(edit, message, monkeypatch):
    launch = CpuBuilder.launch

    def edited(builder, kernel, job, **results):
        edit(job)
        return launch(builder, kernel, job, **results)

    monkeypatch.setattr(CpuBuilder, "launch", edited)
    with pytest.raises(TypeError, match=message):
        lower(lambda x: x @ x, torch.ones(20, 20), backend="cpu")
