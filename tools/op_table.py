"""Write docs/ops.md: `python -m tools.op_table`."""

from pathlib import Path
from typing import Any

from acc import acc_ops
from acc.ir.registry import OPS, REQUIRED
from lowering import Backend
from lowering.kit.discovery import find_backend
from passes.optimize.quantized import QUANTIZED_OPS

PATH = Path(__file__).parents[1] / "docs" / "ops.md"
BACKENDS = ("cpu", "cuda", "onnx")
_INTRODUCTION = """\
# Ops

`python -m tools.op_table` writes this page. Each op is a function in `acc.acc_ops` that takes these
keywords, and a converter is given all of them. A tick means that the backend has a converter, which
may refuse some dtypes or arguments: `lowered.report` gives the reason. `reference` runs every op.
Ops on sizes and Python values, guards and write-backs are the runtime's, and reach no converter.
"""


def _takes(backend: Backend, op: Any) -> bool:
    is_unpacked = op in QUANTIZED_OPS and acc_ops.whole_linear in backend.converters
    return is_unpacked or op in backend.converters or op in backend.decompositions


def text() -> str:
    backends = list(map(find_backend, BACKENDS))
    header = f"| Op | Keywords | {' | '.join(BACKENDS)} |"
    lines = [_INTRODUCTION, header, f"|---|---|{':-:|' * len(BACKENDS)}"]
    for name in sorted(acc_ops.__all__):
        op = getattr(acc_ops, name)
        keywords = ", ".join(
            key if default is REQUIRED else f"{key}={default!r}"
            for key, default in OPS[op].parameters.items()
        )
        ticks = ["✓" * _takes(each, op) for each in backends]
        lines.append(f"| `{name}` | `{keywords}` | {' | '.join(ticks)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PATH.write_text(text(), encoding="utf-8")
