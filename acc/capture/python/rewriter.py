"""Rewriting a function so that a tracer hears of its checks and its annotated assignments.

    if a or not b:              with LISTENER.check(site) as check:
        raise Error(text)           failed = check.fails(a, True) or check.fails(b, False)
                                if failed:
                                    raise Error(text)

    y: T = value                y = LISTENER.annotate(value, lambda: T)

The result is a code object with the same free variables, file and lines, so it can be swapped
into the function itself. That is what keeps closures, `super()` and decorators. With no tracer
listening, it behaves as the original does.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import dis
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, Protocol

from acc.capture.python import syntax

_MARK = "<acc listener>"


@dataclass(frozen=True, eq=False)
class Site:
    """One check in the source."""

    kind: str  # "assert" or "raise"
    failure: list[ast.stmt]  # what runs when it fails; the last statement raises
    class_name: str

    @functools.cached_property
    def names(self) -> list[str]:
        nodes = (node for statement in self.failure for node in ast.walk(statement))
        return sorted({node.id for node in nodes if isinstance(node, ast.Name)})

    @property
    def exception(self) -> ast.expr:
        raised: Any = self.failure[-1]
        return raised.exc.func if isinstance(raised.exc, ast.Call) else raised.exc

    def failure_function(self, names: list[str], code: CodeType, scope: Any) -> FunctionType:
        """`failure` as a function of the local variables `names`."""
        definition: Any = ast.parse(f"def {code.co_name}({', '.join(names)}): pass").body[0]
        definition.body = self.failure
        ast.copy_location(definition, self.failure[0])
        return FunctionType(_compile(definition, code, self.class_name, free=()), scope)


class Check(Protocol):
    def fails(self, condition: Any, when: bool) -> bool:
        """Whether the truth of `condition` is `when`, in which case the function raises."""


class Listener(Protocol):
    def check(self, site: Site) -> contextlib.AbstractContextManager[Check]: ...

    def annotate(self, value: Any, annotation: Any) -> None: ...


class Unobserved:
    """A check as plain Python runs it."""

    def fails(self, condition: Any, when: bool) -> bool:
        return bool(condition) is when


class _Relay(threading.local):
    """What rewritten code calls. Other threads may be running the same functions."""

    listener: Listener | None = None

    def check(self, site: Site) -> contextlib.AbstractContextManager[Check]:
        return self.listener.check(site) if self.listener else contextlib.nullcontext(Unobserved())

    def annotate(self, value: Any, annotation: Callable[[], Any]) -> Any:
        if self.listener:
            try:
                evaluated = annotation()
            except Exception:  # Python never evaluates these, so they need not be valid
                return value
            self.listener.annotate(value, evaluated)
        return value


_RELAY = _Relay()


@contextlib.contextmanager
def rewritten(functions: list[FunctionType], listener: Listener) -> Iterator[None]:
    """Run `functions` in their rewritten form. One with no usable source stays as it is."""
    originals = {function: function.__code__ for function in functions}
    previous, _RELAY.listener = _RELAY.listener, listener
    try:
        for function, code in originals.items():
            owner = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
            function.__code__ = _rewrite(code, code.co_filename, owner) or code
        yield
    finally:
        _RELAY.listener = previous
        for function, code in originals.items():
            function.__code__ = code


@functools.lru_cache(maxsize=4096)
def _rewrite(code: CodeType, file: str, owner: str) -> CodeType | None:
    if (tree := syntax.parse(code)) is None:
        return None
    tree.decorator_list = []
    class_name = owner if owner.isidentifier() else "_"
    transformer = _Transformer(class_name)
    try:
        as_parsed = _compile(tree, code, class_name, code.co_freevars)
        asserts = {line for n in ast.walk(tree) if isinstance(n, ast.Assert) for line in _lines(n)}
        transformer.generic_visit(tree)
        # The file may have been edited since. Asserts are left out: pytest rewrites them too.
        if not transformer.changed or _essence(as_parsed, asserts) != _essence(code, asserts):
            return None
        new = _compile(ast.fix_missing_locations(tree), code, class_name, code.co_freevars)
    except SyntaxError:
        return None
    if new.co_freevars != code.co_freevars:
        return None
    constants = {_MARK: _RELAY} | {f"{_MARK}{i}": site for i, site in enumerate(transformer.sites)}
    filled = tuple(constants.get(c, c) if isinstance(c, str) else c for c in new.co_consts)
    return new.replace(co_consts=filled)


def _compile(definition: Any, like: CodeType, class_name: str, free: tuple[str, ...]) -> CodeType:
    """Compile a `def` inside the scopes that give it its free variables and private names."""
    names = ", ".join(name for name in free if name != "__class__")
    module: Any = ast.parse(f"def outer({names}):\n class {class_name}: pass")
    module.body[0].body[0].body = [definition]
    if class_name not in free:  # the class's name must not become a variable of `outer`
        module.body[0].body.insert(0, ast.copy_location(ast.Global([class_name]), module.body[0]))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for name in ("outer", class_name, definition.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


_OPERANDS = frozenset({*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare})


def _essence(code: CodeType, skipped_lines: set[int]) -> dict[int, list[str]]:
    """The names, constants and operators on each line, whatever scope it was compiled in."""
    lines = {offset: n for start, end, n in code.co_lines() for offset in range(start, end, 2)}
    essence: dict[int, list[str]] = {}
    for step in dis.get_instructions(code):
        line, value = lines.get(step.offset), step.argval
        if line is None or line in skipped_lines or value is None or "<locals>" in str(value):
            continue
        if isinstance(value, CodeType):
            token = str(_essence(value, skipped_lines))
        elif step.opcode in _OPERANDS or step.opname.startswith(("BINARY", "UNARY", "INPLACE")):
            token = str(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
        else:
            continue
        if token not in essence.setdefault(line, []):
            essence[line].append(token)
    return essence


class _Transformer(ast.NodeTransformer):
    def __init__(self, class_name: str) -> None:
        self.class_name = class_name
        self.sites: list[Site] = []
        self.changed = False

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _leave_alone

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value is not None:
            call: Any = self._parse("LISTENER.annotate(0, lambda: 0)", node).value
            call.args[0], call.args[1].body = node.value, copy.deepcopy(node.annotation)
            node.value = call
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        if not __debug__ or not _is_simple(node.test):
            return node
        failure: Any = ast.parse("raise AssertionError()").body[0]
        for part in ast.walk(failure):
            ast.copy_location(part, node)
        failure.exc.args = [node.msg] if node.msg else []
        return self._check("assert", node, _clauses(node.test, False), [failure], [])

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        *preamble, last = node.body
        raises = isinstance(last, ast.Raise) and last.exc is not None
        if not (
            raises and all(isinstance(s, ast.Assign) for s in preamble) and _is_simple(node.test)
        ):
            return node
        return self._check("raise", node, _clauses(node.test, True), node.body, node.orelse)

    def _check(
        self,
        kind: str,
        at: ast.stmt,
        clauses: list[tuple[ast.expr, bool]],
        failure: list[ast.stmt],
        otherwise: list[ast.stmt],
    ) -> list[ast.stmt]:
        site = f"{_MARK}{len(self.sites)}"
        self.sites.append(Site(kind, failure, self.class_name))
        tests = " or ".join(f"_acc_check.fails(0, {when})" for _, when in clauses)
        block = self._parse(
            f"with LISTENER.check({site!r}) as _acc_check: _acc_failed = {tests}", at
        )
        test = block.body[0].value
        for call, (condition, _) in zip(getattr(test, "values", [test]), clauses, strict=True):
            call.args[0] = condition
        branch = self._parse("if _acc_failed: pass", at)
        branch.body, branch.orelse = failure, otherwise
        return [block, branch]

    def _parse(self, statement: str, at: ast.stmt) -> Any:
        self.changed = True
        node = ast.parse(statement.replace("LISTENER", repr(_MARK))).body[0]
        for part in ast.walk(node):
            ast.copy_location(part, at)
            part.end_lineno, part.end_col_offset = at.lineno, at.col_offset  # type: ignore[attr-defined]
        return node


def _is_simple(test: ast.expr) -> bool:
    """False if a condition binds a name, or could tell a tracked bool from a real one."""
    for node in ast.walk(test):
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.Await):
            return False
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            if isinstance(getattr(node.comparators[0], "value", None), bool):
                return False
    return True


def _clauses(test: ast.expr, when: bool) -> list[tuple[ast.expr, bool]]:
    """Split a condition into parts that each decide alone, by having the truth value `when`."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _clauses(operand, not when)
        case ast.BoolOp(operator, values) if isinstance(operator, ast.Or) == when:
            return [clause for value in values for clause in _clauses(value, when)]
        case ast.Compare(left, [first, second], [middle, right]) if not when:  # a <= b < c
            kept = ast.NamedExpr(ast.Name("_acc_middle", ast.Store()), middle)
            again = ast.Name("_acc_middle", ast.Load())
            halves = ast.Compare(left, [first], [kept]), ast.Compare(again, [second], [right])
            return [(half, False) for half in halves]
    return [(test, when)]
