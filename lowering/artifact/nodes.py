"""A captured graph's nodes as JSON, and back.

fx writes a graph out as Python code, so no name in a file gets there unless it is known to be safe.
"""

from __future__ import annotations

import builtins
import copy
import functools
import importlib
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor, fx

from acc import acc_ops
from acc.capture.python.checks import ConditionalExceptionWrapper
from acc.ir import facts, metadata
from acc.ir.registry import OPS, Op
from lowering.artifact import functions
from lowering.artifact.values import Reader, UnsavableError, Writer, cannot_save, typed

# The facts about a node that only a run could tell, by their names in the file.
_FLAGS = {
    "aliases": facts.aliases,
    "from_values": facts.from_values,
    "literal": facts.literal,
    "random": facts.random,
    "writes": facts.writes,
}
_FACTS: dict[str, facts.Fact[Any]] = {
    "called": facts.called,
    "check": facts.check,
    "input": facts.input_index,
}


class UnknownOpError(Exception):
    """The file has an op that nobody has registered in this process."""


def op_name(op: Op) -> str:
    """Users' ops have a prefix, so that one of ours can never come to take their place."""
    return op.name if getattr(acc_ops, op.name, None) is op.function else f"custom:{op.name}"


def ops_by_name() -> dict[str, Callable[..., Any]]:
    return {op_name(op): op.function for op in OPS.values()}


def write(graph: fx.Graph, objects: Mapping[str, Any], writer: Writer) -> list[dict[str, Any]]:
    _refuse_code(graph, objects)
    entries = []
    for node in graph.nodes:
        try:
            entries.append(_entry(node, objects, writer))
        except UnsavableError as what:
            raise cannot_save(
                f"{metadata.target_name(node)} has {what}, which a file cannot hold",
                facts.source[node],
                "pickle the lowered module instead",
            ) from None
    return entries


def _refuse_code(graph: fx.Graph, objects: Mapping[str, Any]) -> None:
    ops, found = ops_by_name(), {}
    for node in graph.nodes:
        name = metadata.target_name(node)
        if node.op == "call_module" and node not in facts.check:
            found[f"the leaf module {name} ({type(objects[name]).__name__})"] = node
        elif node.op in ("call_function", "call_method") and node.target not in OPS:
            if functions.name_of(node) is None:
                found[f"{name}, which is neither an acc op nor a standard function"] = node
        elif callable(node.target) and ops[op_name(OPS[node.target])] is not node.target:
            found[f"{name}, which shares its name with an op that was registered later"] = node
    if found:
        raise cannot_save(
            f"a file holds no code, and the model calls {'; and '.join(found)}",
            facts.source[next(iter(found.values()))],
            "wrap the call in a function given to acc_normalizer.register_acc_op, or pickle the "
            "lowered module instead",
        )


def _entry(node: fx.Node, objects: Mapping[str, Any], writer: Writer) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": node.name, "source": writer.source(facts.source[node])}
    if node.op == "placeholder":
        entry["kind"] = "argument"
    elif node.op == "output":
        return entry | {"kind": "return", "values": writer.plain(node.args[0])}
    elif node.op == "get_attr":
        if not isinstance(value := objects[str(node.target)], Tensor):
            raise UnsavableError(f"a {type(value).__name__}")
        entry |= {"kind": "weight", "tensor": writer.tensor(value)}
    elif node.op == "call_module":
        entry |= {"kind": "check", "condition": writer.plain(node.args[0])}
        entry |= _check(objects[str(node.target)])
    else:
        if callable(node.target) and node.target in OPS:
            entry |= {"kind": "call", "op": op_name(OPS[node.target])}
        else:
            entry |= {"kind": "function", "function": functions.name_of(node)}
            entry["positional"] = writer.plain(list(node.args))
        entry["arguments"] = {name: writer.plain(value) for name, value in node.kwargs.items()}

    if node in facts.tensor_meta and node.op != "get_attr":
        entry["result"] = writer.plain(facts.tensor_meta[node])
    if node in facts.value and node.op != "placeholder":
        entry["value"] = writer.plain(facts.value[node])
    if flags := [name for name, flag in _FLAGS.items() if node in flag]:
        entry["flags"] = flags
    return entry | {name: fact[node] for name, fact in _FACTS.items() if node in fact}


def _check(wrapper: ConditionalExceptionWrapper) -> dict[str, Any]:
    """The user's `raise`, as a fixed message and the nearest built-in class."""
    message = wrapper.text
    try:
        copy.copy(wrapper).fail()  # a copy needs no variables
    except Exception as error:
        message = str(error)
    base = next(cls for cls in wrapper.error.__mro__ if cls.__module__ == "builtins")
    name = base.__name__ if issubclass(base, Exception) else "RuntimeError"
    return {"fails_if": wrapper.when, "error": name, "message": message}


def read(entries: Any, reader: Reader) -> tuple[fx.Graph, dict[str, Any]]:
    """The graph, and what it refers to by path."""
    graph, ops = fx.Graph(), ops_by_name()
    objects: dict[str, Any] = {}
    for entry in typed(entries, list):
        name = entry["name"]
        if not re.fullmatch(r"\w+", name) or name == "self" or name in reader.nodes:
            raise ValueError(f"{name!r:.40} cannot be a node's name")
        node = reader.nodes[name] = _node(entry, graph, objects, ops, reader)
        metadata.set_source(node, reader.source(entry["source"]))
        if "result" in entry:
            metadata.set_described(node, reader.plain(entry["result"]))
        if "value" in entry:
            metadata.set_value(node, reader.plain(entry["value"]))
        node.meta |= {f.name: True for key, f in _FLAGS.items() if key in entry.get("flags", ())}
        node.meta |= {fact.name: entry[key] for key, fact in _FACTS.items() if key in entry}
    if [node for node in graph.nodes if node.op == "output"] != [*graph.nodes][-1:]:
        raise ValueError("the graph does not end with its one return")
    return graph, objects


def _node(
    entry: Any, graph: fx.Graph, objects: dict[str, Any], ops: Mapping[str, Any], reader: Reader
) -> fx.Node:
    name = re.sub(r"[^A-Za-z0-9_]", "_", entry["name"])
    match entry:
        case {"kind": "argument"}:
            node = graph.create_node("placeholder", name, name=name)
            node.target = node.name  # fx has made that one a legal identifier
        case {"kind": "weight", "tensor": str(key)}:
            path = f"w{len(objects)}_{re.sub(r'[^A-Za-z0-9_]', '_', key)}"
            objects[path] = reader.tensors[key]
            node = graph.create_node("get_attr", path, name=name)
            metadata.set_result(node, objects[path])
        case {"kind": "call", "op": str(op), "arguments": dict(arguments)}:
            if op not in ops:
                raise UnknownOpError(op)
            if ops[op] is acc_ops.nms:
                importlib.import_module("torchvision")  # to fail now if it is missing
            kwargs = OPS[ops[op]].complete({k: reader.plain(v) for k, v in arguments.items()})
            if ops[op] is acc_ops.attribute and typed(kwargs["name"], str).startswith("__"):
                raise ValueError(f"it reads the attribute {kwargs['name']!r:.40}")
            node = graph.create_node("call_function", ops[op], (), kwargs, name)
        case {"kind": "function", "function": str(function), "arguments": dict(arguments)}:
            if (target := functions.target_named(function)) is None:
                raise UnknownOpError(function)
            args = tuple(reader.plain(typed(entry["positional"], list)))
            if any(not key.isidentifier() or keyword.iskeyword(key) for key in arguments):
                raise ValueError(f"{name} has an argument with no legal name")
            if target[0] == "call_method" and not metadata.is_tensor(args[0]):
                raise ValueError(f"{function} is called on what is no tensor")
            kwargs = {key: reader.plain(value) for key, value in arguments.items()}
            node = graph.create_node(*target, args, kwargs, name)
        case {"kind": "check", "check": str(kind), "fails_if": bool(when), "message": str(text)}:
            error = vars(builtins)[entry["error"]]
            if not issubclass(error, Exception):
                raise ValueError(f"{error} is not an exception")
            fail = functools.partial(_raise, error, text)
            path = f"check{len(objects)}"
            objects[path] = ConditionalExceptionWrapper(kind, when, error, fail, text)
            condition = reader.plain(entry["condition"])
            node = graph.create_node("call_module", path, (condition, {}), {}, name)
        case {"kind": "return"}:
            node = graph.output(typed(reader.plain(entry["values"]), tuple))
            metadata.describe_output(node)
        case _:
            raise ValueError(f"the node {name} makes no sense")
    return node


def _raise(error: type[Exception], message: str) -> NoReturn:
    raise error(message)
