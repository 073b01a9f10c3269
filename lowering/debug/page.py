"""One self-contained HTML page that shows what lowering made of a model."""

from __future__ import annotations

import base64
import hashlib
import html
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

from torch import fx

from acc.arguments import usage_error
from acc.ir import facts, metadata
from acc.ir.registry import Trait
from acc.ir.source import Source
from lowering.artifact import files
from lowering.build.pipeline import Built
from lowering.build.report import Report, ReportedOp
from lowering.debug import candidates, optimized
from lowering.debug.drawing import lanes_svg
from lowering.debug.profiler import Kernel, Profile, short_line
from lowering.runtime.adaptive.stand_in import sites_of
from lowering.runtime.adaptive.statistics import Stats
from lowering.runtime.module import parts_of
from passes.core import analysis
from passes.core.text import format_type

_COLOURS = 7  # of kinds of kernel, in page.css; all the rest share one more


class _Html(str):
    """Markup. Any other string is text, and is escaped."""


def _tag(name: str, *content: object, **attributes: object) -> _Html:
    """`_tag("td.num", ...)` has the class `num`."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    inner = "".join(c if isinstance(c, _Html) else html.escape(str(c)) for c in content)
    return _Html(f"<{name}{written}>{inner}</{name}>")


def write_report(
    lowered: Callable[..., Any],
    path: files.StrPath,
    *,
    profile: Profile | None = None,
    title: str = "Lowered model",
) -> None:
    """Write the graph before and after the passes, what runs where and why, and the profile.

    An optimized model gets its `stats`, and the graph of each module's most used variant.
    """
    if not isinstance(profile, Profile | None):
        raise usage_error(f"profile is {profile!r}", "pass what lowering.profile returned")
    is_optimized = candidates.is_optimized(lowered)
    body = (_optimized if is_optimized else _lowered)(lowered, title, profile)
    style, script = (
        resources.files("lowering.debug").joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    files.write_text(
        path,
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"{_tag('title', title)}<style>{style}</style></head>"
        f"<body>{''.join(body)}<script>{script}</script></body></html>\n",
    )


def _lowered(lowered: Any, title: str, profile: Profile | None) -> list[_Html]:
    recipe, built = parts_of(lowered)
    before, after = _rows(recipe.captured().graph), _rows(built.optimized.graph)
    return [
        _tag("header", _tag("h1", title), _tiles(built.report, before, after, profile)),
        *([_time(profile)] if profile else []),
        _placement(built.report),
        _graphs(before, after, built, profile),
    ]


def _optimized(model: Any, title: str, profile: Profile | None) -> list[_Html]:
    rows = (
        (
            f"{each.path or 'the model'} ({each.kind})",
            *(each.native_calls, each.eager_calls, each.builds),
            "; ".join(f"{why}, at {at}" if at else why for _, why, at in each.reasons),
        )
        for each in Stats.of(sites_of(model)).modules
    )
    columns = ("module", ">native calls", ">eager calls", ">builds", "why it ran in PyTorch")
    variants = optimized.busiest_variants(model).items()
    return [
        _tag("header", _tag("h1", title)),
        _tag("section", _tag("h2", "Calls"), _table(columns, rows)),
        *([_time(profile)] if profile else []),
        *(part for path, each in variants for part in _lowered(each, path or "the model", None)),
    ]


def _rows(graph: fx.Graph) -> list[fx.Node]:
    """Weights and arithmetic on sizes would treble the rows, and say little."""
    from_weights: set[fx.Node] = set()
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op == "get_attr" or (operands and from_weights.issuperset(operands)):
            from_weights.add(node)
    return [
        node
        for node in graph.nodes
        if node.op == "output"
        or metadata.traits(node) & Trait.OPAQUE
        or (
            node in facts.tensor_meta
            and node not in from_weights
            and not analysis.is_constant(node)
        )
    ]


def _tiles(
    report: Report, before: Sequence[fx.Node], after: Sequence[fx.Node], profile: Profile | None
) -> _Html:
    ops = [sum(node.op.startswith("call_") for node in rows) for rows in (before, after)]
    tiles: list[tuple[object, str]] = [
        (report.backend, "backend"),
        (f"{ops[0]} → {ops[1]}", "ops before and after the passes"),
        (len(report.partitions), "partition(s)"),
        (len(report.fallbacks), "left to PyTorch"),
    ]
    if profile and profile.seconds:
        gflops = sum(kernel.flops for kernel in profile.kernels) / profile.seconds / 1e9
        tiles += [(f"{profile.seconds * 1e3:.2f} ms", "a call"), (f"{gflops:.0f}", "GFLOP/s")]
    return _tag("div.tiles", *(_tag("div", _tag("b", value), label) for value, label in tiles))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> _Html:
    """A heading that starts with `>` is that of a column of numbers."""
    kinds = [".num" * name.startswith(">") for name in header]

    def row(tag: str, cells: Iterable[object]) -> _Html:
        return _tag(
            "tr", *(_tag(tag + kind, cell) for kind, cell in zip(kinds, cells, strict=True))
        )

    head = row("th", (name.removeprefix(">") for name in header))
    return _tag("div.scroll", _tag("table", head, *(row("td", cells) for cells in rows)))


def _time(profile: Profile) -> _Html:
    total = profile.seconds or 1
    kinds: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in profile.kernels:
        kinds[kernel.name + " (PyTorch)" * (kernel.runs_in == "pytorch")].append(kernel)
    ranked = sorted(kinds.items(), key=lambda kind: -sum(k.seconds for k in kind[1]))
    colour = {id(k): min(rank, _COLOURS) for rank, (_, alike) in enumerate(ranked) for k in alike}

    def figures(kernels: Sequence[Kernel], name: str) -> list[object]:
        seconds, flops = sum(k.seconds for k in kernels), sum(k.flops for k in kernels)
        rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
        label = _tag("span", _tag(f"i.c{colour[id(kernels[0])]}"), name)
        return [label, f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}", rate]

    spans = (
        _tag(
            f"span.c{colour[id(k)]}",
            style=f"flex-grow:{k.seconds / total * 1e3:.3f}",
            title=f"{k.name}\n{k.layer}\n{k.seconds * 1e3:.3f} ms",
            data_layer=k.layer,
        )
        for k in profile.kernels
    )
    columns = ("kernel", ">ms", ">share", ">GFLOP/s")
    slowest = sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    by_kind = _table((*columns, ">count"), ([*figures(ks, name), len(ks)] for name, ks in ranked))
    each = _table(
        (*columns, "layer"), ([*figures([k], k.name), _layer(k.layer, k.line)] for k in slowest)
    )
    return _tag(
        "section",
        _tag("h2", "Time", _tag("small", "one call, from left to right")),
        _tag("div.timeline", *spans),
        _tag("div.pair", by_kind, each),
    )


def _layer(layer: str, line: str) -> _Html:
    return _tag("span.link", layer or line, title=line, data_layer=layer)


def _placement(report: Report) -> _Html:
    def counted(ops: Sequence[ReportedOp]) -> str:
        return ", ".join(f"{n} {op}" for op, n in Counter(op.op for op in ops).most_common())

    def with_reasons(ops: Sequence[ReportedOp]) -> _Html:
        rows = ((op.op, op.type, op.reason, _place(op.source)) for op in ops)
        return _table(("op", "result", "reason", "layer"), rows)

    def folded(summary: str, count: int, content: _Html, **attributes: object) -> list[_Html]:
        heading = _tag("summary", f"{summary} ({count})")
        return [_tag("details", heading, content, **attributes)] if count else []

    partitions = ((at, len(ops), counted(ops)) for at, ops in enumerate(report.partitions))
    checks = _table(("check",), ([str(source)] for source in report.removed_checks))
    missed = report.missed_rewrites
    return _tag(
        "section",
        _tag("h2", "What runs where"),
        _table((">partition", ">ops", f"on the {report.backend} backend"), partitions),
        *folded("Left to PyTorch", len(report.fallbacks), with_reasons(report.fallbacks), open=""),
        *folded("Rewrites that did not apply", len(missed), with_reasons(missed)),
        *folded("Checks that were removed", len(report.removed_checks), checks),
    )


def _place(source: Source) -> _Html:
    return _layer(source.module, short_line(source))


def _graphs(
    before: Sequence[fx.Node], after: Sequence[fx.Node], built: Built, profile: Profile | None
) -> _Html:
    plan = built.stitched.plan
    badges = {
        node: _tag("span.badge", f"{built.report.backend} {index}")
        for index, partition in enumerate(plan.partitions)
        for node in partition.nodes
    } | {
        node: _tag("span.badge.fallback", "PyTorch", title=why)
        for node, why in plan.reasons.items()
    }
    times: Counter[str] = Counter()
    for kernel in profile.kernels if profile else ():
        times.update(dict.fromkeys(kernel.nodes[-1:], kernel.seconds))
    search = _Html('<input type="search" placeholder="Find an op or a layer" aria-label="Find">')
    return _tag(
        "section",
        _tag("h2", "Graph", _tag("small", "click a row to see its layer on both sides"), search),
        _tag(
            "div.pair",
            _graph("As traced", before, {}, {}),
            _graph("As it runs", after, badges, times),
        ),
    )


def _graph(
    heading: str,
    nodes: Sequence[fx.Node],
    badges: Mapping[fx.Node, _Html],
    times: Mapping[str, float],
) -> _Html:
    def row(node: fx.Node) -> _Html:
        source, seconds = facts.source[node], times.get(node.name)
        return _tag(
            "div.node",
            _tag("b", _label(node)),
            _tag("span.type", format_type(node) if node.op != "output" else ""),
            _tag("span.layer", _tag("bdi", source.module)),
            *([_tag("span.ms", f"{seconds * 1e3:.3f} ms" if seconds else "")] if times else []),
            *([badges.get(node, _tag("span.badge.none"))] if badges else []),
            title=f"{node.name}({_arguments(node)})\n{source}",
            data_layer=source.module,
        )

    drawn = _tag("div.graph", _Html(lanes_svg(nodes)), _tag("div.nodes", *map(row, nodes)))
    return _tag("div", _tag("h3", heading), drawn)


def _label(node: fx.Node) -> str:
    if node.op == "output":
        return "return"
    name = metadata.target_name(node)
    if node.op == "placeholder" or not name.startswith("fused_"):
        return name
    activation = node.kwargs.get("activation")
    parts = [name.removeprefix("fused_"), *["add"] * (node.kwargs.get("residual") is not None)]
    return " + ".join([*parts, str(activation[0])] if isinstance(activation, tuple) else parts)


def _arguments(node: fx.Node) -> str:
    named = (f"{name}={value}" for name, value in node.kwargs.items() if value is not None)
    return ", ".join([*map(str, node.args), *named])[:400]
