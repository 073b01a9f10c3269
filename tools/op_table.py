"""Write docs/ops.md: `python -m tools.op_table`."""

from pathlib import Path

from acc import acc_ops
from lowering.kit.discovery import find_backend
from lowering.testing.samples import samples_of

PATH = Path(__file__).parents[1] / "docs" / "ops.md"
BACKENDS = ("cpu", "cuda", "onnx")
_INTRODUCTION = """\
# Ops

`python -m tools.op_table` writes this page. A tick means that the backend has a converter, which
may refuse some dtypes or arguments: `lowered.report` gives the reason. `reference` runs every op.
Ops on sizes and Python values, guards and write-backs belong to the runtime, and are not listed.
"""


def text() -> str:
    backends = list(map(find_backend, BACKENDS))
    lines = [_INTRODUCTION, f"| Op | {' | '.join(BACKENDS)} |", f"|---|{':-:|' * len(BACKENDS)}"]
    for name in sorted(acc_ops.__all__):
        op = getattr(acc_ops, name)
        ticks = ["✓" * (op in each.converters or op in each.decompositions) for each in backends]
        lines += [f"| `{name}` | {' | '.join(ticks)} |"] * bool(samples_of(op))
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PATH.write_text(text(), encoding="utf-8")
