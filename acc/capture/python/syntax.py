"""Questions about running code that only its source can answer."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import re
from types import CodeType, FrameType

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

_MESSAGE_NAME = re.compile(r"msg|message|err|warn", re.IGNORECASE)
_SAYING_CALL = re.compile(r"assert|check|print|log|warn|info|debug|error|write", re.IGNORECASE)
_POP_EXCEPT = dis.opmap["POP_EXCEPT"]


def parse(code: CodeType) -> FunctionNode | None:
    """A fresh tree of the `def` that made `code`, with its real lines and columns."""
    try:
        lines, first = inspect.getsourcelines(code)
        indented = lines[0][:1].isspace()
        tree = ast.parse("if 1:\n" * indented + "".join(lines))
    except (OSError, TypeError, SyntaxError, IndexError, ValueError):
        return None
    ast.increment_lineno(tree, first - 1 - indented)
    node = tree.body[0].body[0] if indented else tree.body[0]  # type: ignore[attr-defined]
    return node if isinstance(node, FunctionNode) and node.name == code.co_name else None


@functools.lru_cache(maxsize=1024)
def _statements(code: CodeType, file: str) -> list[ast.stmt] | None:
    """`file` is part of the key because equal code in two files compares equal."""
    tree = parse(code)
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)] if tree else None


def _covers(first: ast.stmt, last: ast.stmt, line: int) -> bool:
    return first.lineno <= line <= (last.end_lineno or last.lineno)


def may_catch(frame: FrameType) -> bool:
    """Whether an exception raised now could be handled by this frame."""
    code = frame.f_code
    if _POP_EXCEPT not in code.co_code[::2] and "suppress" not in code.co_names:
        return False
    statements = _statements(code, code.co_filename)
    return statements is None or any(
        _catches(node) and _covers(node.body[0], node.body[-1], frame.f_lineno)  # type: ignore[attr-defined]
        for node in statements
    )


def _catches(node: ast.stmt) -> bool:
    if isinstance(node, ast.With):
        return any("suppress" in ast.unparse(item.context_expr) for item in node.items)
    return bool(getattr(node, "handlers", None))


def is_saying_something(frame: FrameType) -> bool:
    """Whether the running statement only builds a message: a print, a log call, an error."""
    if frame.f_globals.get("__name__") in ("logging", "warnings", "pprint"):
        return True
    code = frame.f_code
    statements = _statements(code, code.co_filename) or []
    running = [node for node in statements if _covers(node, node, frame.f_lineno)]
    match running[-1:]:
        case [ast.Raise() | ast.Assert()]:
            return True
        case [ast.Expr(ast.Call(function))]:
            return bool(_SAYING_CALL.search(ast.unparse(function)))
        case [ast.Assign([ast.Name(name)])]:
            return bool(_MESSAGE_NAME.search(name))
    return False
