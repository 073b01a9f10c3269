"""fx's own trace, taken through torch's layers and the checks of rewritten code."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx, nn

from acc.capture import patches
from acc.capture.python import reach, rewriter
from acc.errors import AccError, TraceError
from acc.ir.source import Source
from acc.torch_private import NORM_LAYERS, assertion

# Their Python branches on sizes.
_UNTRACEABLE = (
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoder,
    nn.Transformer,
    nn.EmbeddingBag,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
)


def trace(
    model: nn.Module,
    rewritten: tuple[type, ...],
    leaves: tuple[type, ...],
    concrete: Mapping[str, Any] | None,
) -> fx.GraphModule:
    classes = {type(m) for m in model.modules() if isinstance(m, (*NORM_LAYERS, *rewritten))}
    functions = [function for cls in classes for function in reach.methods_run_by(cls)]
    tracer = _Tracer((*leaves, *_UNTRACEABLE))
    try:
        with patches.LOCK, rewriter.rewritten(functions, tracer):
            graph = tracer.trace(model, dict(concrete) if concrete else None)
    except AccError:
        raise
    except Exception as error:  # `len`, `range` and the like each refuse a proxy in their own way
        raise TraceError(
            f"the model cannot be traced without a sample: {error}",
            reach.last_users_line(error) or Source.of_caller(),
            "use acc_tracer.trace(model, sample, use_acc_normalization=False)",
        ) from error
    return fx.GraphModule(tracer.root, graph)


class _Tracer(fx.Tracer):
    """It also listens to rewritten code, and makes an assertion of each check."""

    def __init__(self, leaves: tuple[type, ...]) -> None:
        super().__init__()
        self.proxy_buffer_attributes, self._leaves = True, leaves

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, self._leaves) or type(m).__module__.startswith("torch.ao.")

    @contextlib.contextmanager
    def check(self, site: rewriter.Site) -> Iterator[rewriter.Check]:
        yield self

    def fails(self, condition: Any, when: bool) -> bool:
        if not isinstance(condition, fx.Proxy):
            return bool(condition) is when
        if when:
            condition = self.create_proxy("call_function", operator.not_, (condition,), {})
        message = f"the check at {Source.of_caller()} failed"
        self.create_proxy("call_function", assertion, (condition, message), {})
        return False

    def annotate(self, value: Any, annotation: Any) -> None:
        if isinstance(value, fx.Proxy):
            value.node.type = annotation
