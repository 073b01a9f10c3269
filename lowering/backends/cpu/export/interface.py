"""What tells the runtime about one model: its tensors, its sizes and its guards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from acc.ir import metadata
from lowering.artifact.terminals import Terminal
from lowering.backends.cpu.codegen import c_syntax
from lowering.backends.cpu.export.builder import LibraryBuilder
from lowering.backends.cpu.export.numbers import Function
from lowering.backends.cpu.export.weights import WeightsFile
from lowering.backends.cpu.target import InstructionSet
from lowering.export.whole import Whole
from passes.shapes import sizes
from passes.shapes.inference import symbolic


def dtype_name(node: fx.Node) -> str:
    return str(symbolic(node).dtype).removeprefix("torch.")


def dims_of(node: fx.Node) -> str:
    return f"[{', '.join(map(str, symbolic(node).shape))}]"


def _list(items: Iterable[Any], separator: str = " ") -> str:
    return "{" + (f",{separator}".join(map(str, items)) or "0") + "}"


def _table(kind: str, rows: Iterable[str]) -> str:
    """C has no empty arrays."""
    lines = "".join(f"\n        {row}," for row in rows)
    return f"(const {kind}[]){{{lines}\n    }}" if lines else "NULL"


class Interface:
    """Making it refuses a model whose Python arithmetic C cannot do."""

    def __init__(self, whole: Whole, builder: LibraryBuilder, name: str) -> None:
        self._whole, self._builder, self._name = whole, builder, name
        self._size = c_syntax.Sizes(whole.program.symbols)
        self._functions = [self._shapes(), self._before(), self._after()]

    def source(self, weights: WeightsFile, isa: InstructionSet) -> str:
        whole, builder, name = self._whole, self._builder, self._name
        count = len(builder.weights)
        initial = iter(weights.offsets[count:])
        in_place = (int(at in builder.homes) for at in range(len(whole.outputs)))
        same = whole.module.convention.same_tensors or ()
        inputs = (
            _list([same[at] if at < len(same) else at, 0 if x.initial is None else next(initial)])
            for at, x in enumerate(whole.inputs)
        )
        fields = {
            "target": c_syntax.string(isa.name),
            "features": f"(const char *const[]){_list([*map(c_syntax.string, isa.features), 0])}",
            "file": _list(
                [weights.length, f'"{weights.fingerprint}"', *(f"{n}u" for n in weights.checksum)]
            ),
            "weights": count,
            "offsets": f"(const int64_t[]){_list(weights.offsets[:count])}",
            "ports": _table(f"{name}_port", map(self._port, [*whole.inputs, *whole.outputs])),
            "inputs": _table("acc_input", inputs),
            "in_place": f"(const char[]){_list(in_place)}",
            "symbols": len(whole.program.symbols),
            "bindings": _table("acc_binding", self._bindings()),
            "numbers": len(whole.numbers),
            "probes": len(whole.probes),
            "faults": _table(
                "char *const", (c_syntax.string(f"{x.what}\n  at {x.at}") for x in builder.faults)
            ),
            **{function: function for function in ("shapes", "before", "after")},
        }
        lines = "".join(f"\n    .{field} = {text}," for field, text in fields.items())
        headers = ['#include "runtime/description.h"', '#include "runtime/numbers.h"']
        if any(symbolic(node).dtype.itemsize == 2 for node in whole.numbers):
            headers.append('#include "kernels/storage.h"')
        parts = ["\n".join(headers), *self._functions]
        return "\n\n".join([*parts, f"const acc_description acc_described = {{{lines}\n}};\n"])

    def _port(self, terminal: Terminal) -> str:
        node = terminal.node
        return _list(
            [
                c_syntax.string(terminal.name),
                f"{self._name.upper()}_{dtype_name(node).upper()}",
                symbolic(node).rank,
                _list(n if sizes.is_static(n) else -1 for n in symbolic(node).shape),
                _list(metadata.of_tensor(node).shape),
                c_syntax.string(dims_of(node)),
                -1 if terminal.feeds is None else terminal.feeds,
            ]
        )

    def _bindings(self) -> Iterator[str]:
        for symbol, at in self._whole.program.symbols.items():
            low, high = self._builder.env.ranges[symbol]
            limits = int(low), "INT64_MAX" if math.isinf(high) else int(high)
            name = c_syntax.string(symbol.name)
            yield _list([name, at.index, at.dim, at.scale, at.offset, *limits])

    def _shapes(self) -> str:
        whole = self._whole
        lines = [
            f"shapes[{at}][{dim}] = {self._size.checked(size)};"
            for at, terminal in enumerate((*whole.inputs, *whole.outputs))
            for dim, size in enumerate(symbolic(terminal.node).shape)
        ]
        for at, probe in enumerate(map(symbolic, whole.probes)):
            length = sizes.product((*probe.shape, probe.dtype.itemsize))
            lines.append(f"probe_bytes[{at}] = {self._size.checked(length)};")
        parameters = "const int64_t *sizes, acc_shape *shapes, int64_t *probe_bytes, int *overflow"
        return c_syntax.block(f"static void shapes({parameters})", lines)

    def _guards(self, *, on_values: bool) -> list[fx.Node]:
        late: set[fx.Node] = set()
        for node in self._whole.module.graph.nodes:
            if node in self._whole.probes or not late.isdisjoint(node.all_input_nodes):
                late.add(node)
        return [guard for guard in self._whole.guards if (guard in late) == on_values]

    def _before(self) -> str:
        env = self._builder.env
        function = Function(env, self._size)
        for condition, at in env.conditions.items():
            if not env.depends_on_data(condition.left, condition.right):
                function.condition(condition, at)
        for guard in self._guards(on_values=False):
            function.guard(guard)
        for index, node in enumerate(self._whole.numbers):
            function.store(node, f"&numbers[{index}]")
        head = "static const char *before(const int64_t *sizes, acc_number *numbers)"
        return c_syntax.block(head, function.lines)

    def _after(self) -> str:
        probes = {node: f"probes[{at}]" for at, node in enumerate(self._whole.probes)}
        function = Function(self._builder.env, self._size, probes)
        for guard in self._guards(on_values=True):
            function.guard(guard)
        head = "static const char *after(const int64_t *sizes, char *const *probes)"
        return c_syntax.block(head, function.lines)
