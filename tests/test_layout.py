"""Rules of the source's design that neither mypy nor import-linter can hold."""

import ast
from pathlib import Path

import pytest

from acc.ir import facts
from passes.core import derived

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for package in ("acc", "passes", "lowering")
    for path in (ROOT / package).rglob("*.py")
}
FACTS = {
    f"{table.__name__.rpartition('.')[2]}.{name}": fact
    for table in (facts, derived)
    for name, fact in vars(table).items()
    if isinstance(fact, facts.Fact)
}


def written(tree):
    for node in ast.walk(tree):
        stores = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if stores or (isinstance(node, ast.Attribute) and node.attr in ("add", "discard")):
            yield ast.unparse(node.value)


def string_keys(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.Subscript(ast.Attribute(_, "meta"), ast.Constant(key))
                | ast.Compare(ast.Constant(key), _, [ast.Attribute(_, "meta")])
                | ast.Call(ast.Attribute(ast.Attribute(_, "meta")), [ast.Constant(key), *_])
            ):
                yield key


def test_each_fact_is_set_by_its_writer_alone():
    writes = {(name, at) for at, tree in SOURCES.items() for name in written(tree) if name in FACTS}
    assert writes
    assert {(name, at) for name, at in writes if at != FACTS[name].writer} == set()
    assert {fact.writer for fact in FACTS.values()} <= SOURCES.keys()


def test_no_fact_goes_by_a_bare_string():
    assert [(at, key) for at, tree in SOURCES.items() for key in string_keys(tree)] == []


@pytest.mark.parametrize("code", ['n.meta["k"] = 1', '"k" in n.meta', 'n.meta.get("k", 0)'])
def test_a_bare_string_would_be_found(code):
    assert list(string_keys(ast.parse(code))) == ["k"]
