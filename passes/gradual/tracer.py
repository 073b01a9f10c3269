"""Tracing with no inputs, for type checking."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from acc.capture import patches
from acc.capture.python import checks, reach, rewriter
from acc.ir import metadata
from acc.ir.source import Source


class RewritingTracer(fx.Tracer):
    """`fx.Tracer` behind acc's AST rewriter.

    Annotated assignments become node types, `assert` and `if ...: raise` become nodes, and each
    node knows its line. `root` is a shallow copy of the model that also holds the checks.
    """

    def trace(self, root: Any, concrete_args: dict[str, Any] | None = None) -> fx.Graph:
        functions = list(reach.functions_behind(root))
        if isinstance(root, nn.Module):
            classes = {
                type(m) for m in root.modules() if m is root or not self.is_leaf_module(m, "")
            }
            functions = list({f: None for cls in classes for f in reach.methods_run_by(cls)})
            root = copy.copy(root)
            vars(root).update({k: v.copy() for k, v in vars(root).items() if isinstance(v, dict)})
        with patches.LOCK, rewriter.rewritten(functions, _Listener(self)):
            return super().trace(root, concrete_args)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        metadata.set_source(node, Source.of_caller(self.scope.module_path))
        return node


class _Listener:
    def __init__(self, tracer: RewritingTracer) -> None:
        self._tracer = tracer

    def annotate(self, value: Any, annotation: Any) -> None:
        if isinstance(value, fx.Proxy):
            value.node.type = annotation

    @contextlib.contextmanager
    def check(self, site: rewriter.Site) -> Iterator[rewriter.Check]:
        yield _ProxyCheck(self._tracer, site)


class _ProxyCheck:
    def __init__(self, tracer: RewritingTracer, site: rewriter.Site) -> None:
        self._tracer, self._site = tracer, site

    def fails(self, condition: Any, when: bool) -> bool:
        if not isinstance(condition, fx.Proxy):
            return bool(condition) is when
        wrapper, variables = checks.wrapper_for(
            self._site, when, sys._getframe(1), lambda value: isinstance(value, fx.Proxy)
        )
        name = self._tracer.get_fresh_qualname(checks.wrapper_name(wrapper))
        self._tracer.root.add_module(name, wrapper)
        proxy = self._tracer.create_proxy("call_module", name, (condition, variables), {})
        metadata.set_check(proxy.node, wrapper.kind)
        return False
