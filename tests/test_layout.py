"""Rules of the source's design that neither mypy nor import-linter can hold."""

import ast
import re
from pathlib import Path

import pytest
from torch import nn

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


def foreign_writes(tree):
    """Assignments to a field of the recorder or of one of its parts, and additions to one."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, _, ast.Store()):
                field = node
            case ast.Subscript(field, _, ast.Store()) | ast.Call(
                ast.Attribute(field, "add" | "append" | "update" | "pop")
            ):
                pass
            case _:
                continue
        if re.fullmatch(
            r"(.*[._])?(recorder|recording|tape|watch)\.(?!tape$)\w+", ast.unparse(field)
        ):
            yield ast.unparse(node)


def test_only_the_recorder_and_its_parts_write_their_fields():
    tracer = {at: tree for at, tree in SOURCES.items() if at.startswith("acc.")}
    assert [(at, code) for at, tree in tracer.items() for code in foreign_writes(tree)] == []


@pytest.mark.parametrize(
    "code", ["tape.place = 1", "run.recorder.written_at[k] = 1", "self._tape.strangers.append(1)"]
)
def test_a_foreign_write_would_be_found(code):
    assert len(list(foreign_writes(ast.parse(code)))) == 1


PYTHONS_OWN = {"_bootstrap", "_getframe", "_current_frames", "_replace", "_asdict", "_fields"}
MODULE_INTERNALS = {name for name in dir(nn.Module()) if re.match("_[a-z]", name)}
OTHER_INTERNALS = {"_stacklevel", "_is_buffer", "_is_param", "_version", "_base", "_erased"}


def names_defined(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(_, name, ast.Store())
                | ast.Name(name, ast.Store())
                | ast.FunctionDef(name)
                | ast.ClassDef(name)
            ):
                yield name


def private_uses(tree, ours):
    """A private name that is torch's: one that it is known to have, or that we never define."""
    torchs = MODULE_INTERNALS | OTHER_INTERNALS
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) if re.match("_[a-zA-Z]", name) and name not in PYTHONS_OWN:
                path = ast.unparse(node)
                if name in torchs or name not in ours or re.match(r"(torch|nn|fx|F)\.", path):
                    yield name
            case ast.Constant(str(name)) | ast.FunctionDef(name) if name in torchs:
                yield name
            case ast.Import() | ast.ImportFrom():
                paths = (f"{getattr(node, 'module', '')}.{each.name}" for each in node.names)
                yield from (path for path in paths if re.match(r"\.?torch\b.*\._[a-zA-Z]", path))


def test_private_torch_apis_are_in_one_package():
    public = {at: tree for at, tree in SOURCES.items() if not at.startswith("acc.torch_private")}
    ours = {name for tree in public.values() for name in names_defined(tree)}
    found = {(at, name) for at, tree in public.items() for name in private_uses(tree, ours)}
    assert not found


@pytest.mark.parametrize(
    "code",
    [
        "torch._C",
        "op._schema",
        "self._modules",
        'vars(m)["_buffers"]',
        "def _apply(self): ...",
        "import torch._dynamo",
        "from torch.utils import _pytree",
    ],
)
def test_a_private_api_would_be_found(code):
    assert len(list(private_uses(ast.parse(code), ours={"_C", "_modules", "_apply"}))) == 1
