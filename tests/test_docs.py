"""Every example in the docs runs, and the generated page is current."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from tools import op_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)


def run(folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, input="", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def blocks_of(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def steps_of(page):
    """(the Python blocks as one program, the acc commands)."""
    untitled = [(language, text) for language, title, text in blocks_of(page) if not title]
    lines = "".join(text for language, text in untitled if language == "sh").splitlines()
    program = "\n".join(text for language, text in untitled if language == "python")
    return program, [shlex.split(line)[1:] for line in lines if line.startswith("acc ")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(steps_of(page))], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path):
    for _, title, text in blocks_of(page):
        if title:
            (tmp_path / title).write_text(text)
    program, commands = steps_of(page)
    (tmp_path / "page.py").write_text(program)
    run(tmp_path, "page.py")
    for command in commands:
        run(tmp_path, "-m", "lowering.cli", *command)


def test_a_killed_ray_worker_loses_no_row(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    run(ROOT, "-m", "tests.support.killed_worker", tmp_path)


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_table_of_ops_is_current():
    assert op_table.PATH.read_text(encoding="utf-8") == op_table.text(), "python -m tools.op_table"


@pytest.mark.parametrize(
    ("example", "model"),
    [
        ("sentence_encoder.py", "sentence-transformers/all-MiniLM-L6-v2"),
        ("generate_text.py --tokens=9 --precision=fp32", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_an_example_with_a_pretrained_model(example, model, tmp_path):
    try:
        huggingface_hub.hf_hub_download(model, "model.safetensors")
    except Exception as error:  # the hub's client has many ways to say that it is offline
        pytest.skip(f"{model} cannot be downloaded: {error}")
    script, *options = example.split()
    run(tmp_path, ROOT / "examples" / script, *options)
