"""The commands and their options."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import click

_Decorator = Callable[[Any], Any]

_MODELS = """\b
MODEL is one of
  file.py:factory       a function that returns a module, or (module, inputs)
  torchvision:resnet50  timm:NAME  hf:NAME

\b
Each INPUT is one of
  1x3x224x224           random floats of that shape
  1,128:int64           random 0s and 1s; 1,128:int64:30000 draws from 0 to 29999
  mask=1x128:bool       a keyword argument
  x.npy  x.npz  x.pt  x.safetensors
  cat.jpg  speech.wav  lines.txt  'text:A sentence.'
  folder/  'val/*.png'  a call for each file, of which the first is the sample
With none, a factory's own inputs are used, or the usual ones for a library's model.
"""


def _all_of(*decorators: _Decorator) -> _Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


_prints = _all_of(
    click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts."),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
    click.option("--traceback", is_flag=True, help="Show Python's traceback on an error."),
)
_takes_a_model = _all_of(
    click.argument("model"),
    click.argument("inputs", nargs=-1, metavar="[INPUT]..."),
    click.option("--input", "-i", "more_inputs", multiple=True, metavar="INPUT", help="An input."),
    click.option(
        "--pretrained/--random-weights",
        default=None,
        help="The weights of a library's model.  [default: pretrained for hf only]",
    ),
    click.option(
        "--processor",
        metavar="NAME",
        help="A repository or folder with the tokenizer or processor for text, images and sound.",
    ),
)
_takes_dims = click.option(
    "--dynamic",
    "-d",
    multiple=True,
    metavar="[ARG.]DIM=NAME[:MAX]",
    help="A size that may vary: 0=batch:64 for every input, or x.2=height for one.",
)
_lowers = _all_of(
    _takes_a_model,
    _takes_dims,
    click.option(
        "--backend", "-b", default="auto", show_default=True, help="A name, or file.py:variable."
    ),
    click.option("--precision", help="bf16, int8 or int4 on cpu; fp16 or bf16 on cuda."),
    click.option(
        "--calibration",
        multiple=True,
        metavar="FILE",
        help="A real call's file, or a folder or a glob of them, to make --precision more exact.",
    ),
    click.option("--max-error", type=float, help="Keep layers wider until the error is this."),
    click.option(
        "--fallback/--no-fallback", default=True, help="Leave unsupported ops to PyTorch."
    ),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="acc-compiler")
def main() -> None:
    """Compile PyTorch models for inference, and check them against eager."""


@main.command(epilog=_MODELS)
@_takes_a_model
@click.option("--optimize", is_flag=True, help="Show the graph after the passes.")
@_prints
def trace(**options: Any) -> None:
    """Print a model's graph of acc ops."""
    _run("trace", **options)


@main.command(epilog=_MODELS)
@_takes_a_model
@_takes_dims
@click.option("--meta", is_flag=True, help="Give the model and the inputs no memory.")
@_prints
def shapes(**options: Any) -> None:
    """Print each op's shape, FLOPs and bytes."""
    _run("shapes", **options)


@main.command(epilog=_MODELS)
@_lowers
@click.option(
    "--output",
    "-o",
    required=True,
    metavar="PATH",
    help="A saved model, an .onnx file, or FOLDER/ for a C library.",
)
@click.option("--name", "library_name", metavar="NAME", help="Of a C library, and its prefix.")
@click.option("--target", metavar="NAME", help="A C library's instruction set, such as avx2.")
@click.option("--full-weights", is_flag=True, help="Save a narrow model's weights unrounded.")
@_prints
def build(**options: Any) -> None:
    """Lower a model, check it against eager, and save it."""
    _run("build", **options)


@main.command()
@click.argument("suite")
@click.option("--baseline", metavar="FILE", help="An earlier run's JSON, to compare with.")
@click.option(
    "--update-baseline", is_flag=True, help="Write the baseline, if every row agrees with eager."
)
@click.option("--output", "-o", metavar="FILE", help="Write the results as JSON.")
@click.option("--junit", metavar="FILE", help="Write the results as JUnit XML.")
@click.option(
    "--only", "-k", default="", metavar="TEXT", help="Run the rows whose names have this."
)
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 1024),
    default=1,
    help="Run this many rows at once. A row is alone while it is timed.",
)
@_prints
def check(**options: Any) -> None:
    """Run a TOML suite of models against eager, and exit with 1 on a regression."""
    _run("check", **options)


@main.command(epilog=f"MODEL may also be a saved .acc file.\n\n{_MODELS}")
@_lowers
@click.option("--threads", type=click.IntRange(1, 1024), help="The number of CPU threads.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="How long to measure.",
)
@click.option("--profile", is_flag=True, help="Also time each kernel.")
@click.option("--chrome-trace", metavar="FILE", help="Write those times for ui.perfetto.dev.")
@_prints
def bench(**options: Any) -> None:
    """Time a lowered model beside eager."""
    _run("bench", **options)


@main.command(epilog=f"MODEL may also be a saved .acc file.\n\n{_MODELS}")
@_lowers
@click.option("--output", "-o", default="report.html", show_default=True, metavar="FILE")
@_prints
def report(**options: Any) -> None:
    """Write one HTML page: the graphs, what runs where, and the time profile."""
    _run("report", **options)


@main.command()
@click.argument("file", required=False)
@_prints
def info(**options: Any) -> None:
    """Describe this machine's backends, or a saved FILE."""
    _run("info", **options)


def _run(name: str, *, as_json: bool, quiet: bool, traceback: bool, **options: Any) -> None:
    """Exit with 0, with 1 if a check fails, or with 2 on a mistake."""
    if not quiet:
        _show_progress()
    if "more_inputs" in options:
        options["inputs"] += options.pop("more_inputs")
    from lowering.cli import blame, commands

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a model may print
            outcome = getattr(commands, name)(**options)
    except Exception as error:
        if traceback:
            raise
        click.echo(f"error: {blame.explained(error)}", err=True)
        sys.exit(2)
    click.echo(json.dumps(outcome.data, indent=1, allow_nan=False) if as_json else outcome.text)
    sys.exit(int(outcome.has_failed))


def _show_progress() -> None:
    start = time.monotonic()

    class Stages(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            click.echo(f"[{time.monotonic() - start:5.1f} s] {record.getMessage()}", err=True)

    progress = logging.getLogger("acc.progress")
    progress.handlers, progress.propagate = [Stages()], False
    progress.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: click.echo(f"warning: {message}", err=True)
