"""What each command does. It returns what to print, as text and as data."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import acc
import lowering
from acc.errors import AccError, UsageError
from acc.ir import facts, metadata
from acc.meta import MetaTensorMode
from lowering.artifact import archive, container, files
from lowering.backends.cpu.export import library
from lowering.build.pipeline import progress
from lowering.build.report import Report
from lowering.cli import inputs, libraries, media, results, runner
from lowering.cli import suite as suites
from lowering.cli.models import Job, Subject, backend_of
from lowering.debug.text import printable, table
from lowering.debug.timing import median_seconds
from lowering.kit import discovery
from lowering.runtime.module import LoweredModule, parts_of
from lowering.runtime.rebuilding import rebuilt
from lowering.runtime.verify import Call
from passes import default_pipeline, format_graph, shape_prop_pass
from passes.core import derived
from passes.core.text import format_type
from passes.shapes import infer_shapes


@dataclass(frozen=True)
class Outcome:
    text: str
    data: Any
    has_failed: bool = False


def _described(node: torch.fx.Node) -> dict[str, Any]:
    source = facts.source[node]
    return {
        "name": node.name,
        "op": metadata.target_name(node) if node.op.startswith("call_") else node.op,
        "inputs": [operand.name for operand in node.all_input_nodes],
        "type": format_type(node),
        "layer": source.module,
        "line": f"{source.file}:{source.line}",
    }


def trace(optimize: bool, **job: Any) -> Outcome:
    subject = Subject(Job(**job))
    traced = subject.traced()
    graph = (default_pipeline().run(traced) if optimize else traced).graph
    text = "\n".join(map(printable, format_graph(graph).splitlines()))
    return Outcome(text, {"nodes": list(map(_described, graph.nodes))})


def shapes(meta: bool, **job: Any) -> Outcome:
    with MetaTensorMode() if meta else contextlib.nullcontext():
        subject = Subject(Job(**job | {"pretrained": False} if meta else job))
    traced = shape_prop_pass(subject.traced(), *subject.sample[0], **subject.sample[1])
    infer_shapes(traced, subject.dynamic_shapes())
    rows = [
        _described(n) | {"flops": derived.info[n].flops, "bytes": derived.info[n].bytes_written}
        for n in traced.graph.nodes
        if n in facts.tensor_meta and n.op not in ("get_attr", "output")
    ]
    flops = sum(row["flops"] for row in rows)
    cells = ([r["name"], r["type"], f"{r['flops']:,}", f"{r['bytes']:,}", r["layer"]] for r in rows)
    text = table(("node", "result", ">FLOPs", ">bytes", "layer"), cells)
    return Outcome(f"{text}\n{flops / 1e9:.3f} GFLOP in all", {"nodes": rows, "flops": flops})


def _coverage(report: Report) -> dict[str, Any]:
    return {
        "backend": report.backend,
        "converted": report.converted,
        "partitions": len(report.partitions),
        "fallbacks": [
            {"op": op.op, "reason": op.reason, "at": str(op.source)} for op in report.fallbacks
        ],
    }


def build(
    output: str, library_name: str | None, target: str | None, full_weights: bool, **job: Any
) -> Outcome:
    is_onnx, is_library = output.endswith(".onnx"), output.endswith(("/", os.sep))
    if full_weights and (is_onnx or is_library):
        raise UsageError("only a saved model has --full-weights", hint="leave it out")
    if is_library:
        library.checked_request(output, library_name, target)
    elif library_name is not None or target is not None:
        hint = "end --output with a slash, to write one into that folder"
        raise UsageError("only a C library has a --name and a --target", hint=hint)
    else:
        files.writable(output)
    if is_onnx and job["backend"] == "auto":
        job["backend"] = "onnx"
    lowered = Subject(Job(**job)).lowered()
    progress.info("writing %s", output)
    if is_onnx or is_library:
        lowered.export(output, name=library_name, target=target)
    else:
        lowered.save(output, full_weights=full_weights)
    written = files.as_path(output)
    size = sum(x.stat().st_size for x in (written, *written.rglob("*")) if x.is_file())
    data = _coverage(lowered.report) | {"output": output, "bytes": size}
    return Outcome(f"{lowered.report}\nwrote {output} ({size / 1e6:.1f} MB)", data)


def _lowered(job: Job) -> tuple[Any, LoweredModule, Call]:
    """(the eager model unless it is a saved one, the lowered model, a call)."""
    if not job.model.endswith(".acc"):
        subject = Subject(job)
        return subject.model, subject.lowered(), subject.sample
    if job.dynamic or job.precision or job.calibration or job.max_error or not job.fallback:
        raise UsageError(
            "a saved model keeps the sizes, the precision and the fallback that it was built with",
            hint="give those options to `acc build`",
        )
    backend = None if job.backend == "auto" else backend_of(job.backend, Path())
    lowered = lowering.load(job.model, backend=backend)
    if not job.inputs:
        raise UsageError(
            "a saved model has no inputs in it",
            hint=f"give them; `acc info {job.model}` lists them",
        )
    prepare = media.Preprocessing()
    if job.processor:
        prepare = libraries.Processor(job.processor.removeprefix("hf:")).preprocessing()
    first, *_ = inputs.expanded(job.inputs, Path())
    return None, lowered, inputs.call_of(parts_of(lowered)[1].optimized, first, prepare)


def bench(
    threads: int | None, seconds: float, profile: bool, chrome_trace: str | None, **job: Any
) -> Outcome:
    if chrome_trace:
        files.writable(chrome_trace)
    torch.set_num_threads(threads or torch.get_num_threads())
    model, lowered, call = _lowered(Job(**job))
    progress.info("timing")
    ours, *eager = median_seconds([lowered, *([] if model is None else [model])], call, seconds)
    data = _coverage(lowered.report) | {"threads": torch.get_num_threads(), "acc_ms": ours * 1e3}
    lines = [lowered.report.summary, f"acc    {ours * 1e3:9.3f} ms"]
    for theirs in eager:
        data |= {"eager_ms": theirs * 1e3, "speedup": theirs / ours}
        lines.append(f"eager  {theirs * 1e3:9.3f} ms  ({theirs / ours:.2f} times as long)")
    if profile or chrome_trace:
        measured = lowering.profile(lowered, call[0], kwargs=call[1])
        data["kernels"] = list(map(dataclasses.asdict, measured.kernels))
        lines += [measured.table()] * profile
        if chrome_trace:
            measured.write_trace(chrome_trace)
    return Outcome("\n".join(lines), data)


def report(output: str, **job: Any) -> Outcome:
    files.writable(output)
    _, lowered, (args, kwargs) = _lowered(Job(**job))
    progress.info("profiling")
    measured = lowering.profile(lowered, args, kwargs=kwargs)
    lowering.write_report(lowered, output, profile=measured, title=job["model"])
    return Outcome(f"wrote {output}", _coverage(lowered.report) | {"output": output})


def check(
    suite: str,
    baseline: str | None,
    update_baseline: bool,
    output: str | None,
    junit: str | None,
    only: str,
    jobs: int,
) -> Outcome:
    if update_baseline and (only or not baseline):
        raise UsageError(
            "--update-baseline takes --baseline FILE, and a whole suite",
            hint="name the file, and leave out --only",
        )
    every = suites.read(suite)
    if not (rows := [row for row in every if only in row.name]):
        raise UsageError(
            f"no row has {only!r} in its name", hint=f"they are {', '.join(r.name for r in every)}"
        )
    for path in filter(None, (output, junit, baseline if update_baseline else None)):
        files.writable(path)
    before = results.read(baseline) if baseline and not update_baseline else None
    ran = runner.run(rows, Path(output or junit or ".").parent, jobs)
    found = [results.judged(result, before, row) for result, row in zip(ran, rows, strict=True)]
    names = {row.name for row in every}
    found += [results.missing(name) for name in before or () if only in name and name not in names]
    has_failed = any(result.status != "ok" for result in found)
    for path in filter(None, (output, baseline if update_baseline and not has_failed else None)):
        results.write_json(path, found)
    if junit:
        results.write_junit(junit, found, suite)
    return Outcome(results.as_text(found), results.as_data(found, whole=False), has_failed)


def info(file: str | None) -> Outcome:
    data = _of_file(file) if file else _of_machine()
    lines = []
    for key, value in data.items():
        is_table = isinstance(value, dict)
        lines.append(f"{key}:" if is_table else f"{key}: {value}")
        lines += [f"  {name}: {entry}" for name, entry in value.items()] if is_table else []
    return Outcome("\n".join(map(printable, lines)), data)


def _of_file(file: str) -> dict[str, Any]:
    recipe = archive.read(file, (), "reference", lambda manager: None)
    wide = dataclasses.replace(recipe.settings, precision=None, tunings={})  # needs no compiler
    with archive.blamed(file):
        built = rebuilt(dataclasses.replace(recipe, settings=wide)).code.built
    manifest, settings = container.describe(file)
    weights = [x for x in recipe.objects.values() if isinstance(x, torch.Tensor)]
    return {
        "format": manifest["format"],
        "written by": manifest["written_by"],
        "backend": settings["backend"],
        "precision": settings["precision"] or "the model's own",
        "inputs": {
            n.name: format_type(n) for n in built.optimized.graph.nodes if n in facts.input_index
        },
        "ops": built.report.converted + len(built.report.fallbacks),
        "weights": sum(weight.numel() for weight in weights),
    }


def _of_machine() -> dict[str, Any]:
    def state_of(name: str) -> str:
        try:
            found = discovery.find_backend(name).check_available()
        except AccError as error:
            return f"unavailable: {error.what}"
        return f"available: {found}" if isinstance(found, str) else "available"

    return {
        "acc": acc.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "threads": torch.get_num_threads(),
        "backends": {name: state_of(name) for name in discovery.backend_names()},
    }
