"""A file that is not as it was saved loads to the same model, or gives a typed error."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from acc.errors import ArchiveError
from lowering import load

FORMAT_1 = Path(__file__).with_name("format_1.acc")


def rezipped(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(FORMAT_1) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))


def newer(name, data):
    return json.dumps(json.loads(data) | {"format": 3}) if name == "manifest.json" else data


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-99]), "truncated"),
        (lambda path: torch.save({}, path), "not a model that acc saved"),
        (lambda path: rezipped(path, newer), "upgrade"),
        (
            lambda path: rezipped(path, lambda _, data: data.replace(b"linear", b"lineal")),
            "altered",
        ),
        (lambda path: rezipped(path, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (lambda path: rezipped(path, lambda _, data: data + b" " * 70_000), "too large"),
    ],
)
def test_the_error_names_the_cause(write, message, tmp_path):
    write(tmp_path / "m.acc")
    with pytest.raises(ArchiveError, match=message):
        load(tmp_path / "m.acc")


def test_mutations_under_a_cap_on_memory_and_time():
    command = [sys.executable, "-m", "tests.support.mutations", FORMAT_1, "500"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=400)
