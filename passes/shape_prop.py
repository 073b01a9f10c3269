"""Concrete shapes, FLOPs and bytes for every node, by running a graph on meta tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from acc import acc_ops
from acc.calls.convention import name_arguments
from acc.capture.record import spellings
from acc.capture.state.backups import rng_preserved
from acc.errors import AccError, TraceError
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.meta import MetaTensorMode
from acc.shape_impls import shape_impl
from acc.torch_private import DispatchMode, no_torch_function
from acc.traced import TracedModule
from passes.core import derived
from passes.shapes.env import Shaped
from passes.shapes.inference import misfit


@dataclass(frozen=True)
class NodeInfo:
    """`inputs` are the node's tensor operands. `outputs` are its tensors, or its one Python value.

    `flops` counts a multiply-add as two, and any other arithmetic as one an element.
    """

    inputs: tuple[Shaped, ...]
    outputs: tuple[Any, ...]
    flops: int
    bytes_read: int
    bytes_written: int


def shape_prop_pass(module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> fx.GraphModule:
    """Set `node.meta["info"]`, a `NodeInfo`, for a call with these arguments. Returns `module`.

    It takes acc graphs and plain fx graphs. Only the arguments' shapes and dtypes are needed.
    """
    inputs = list(args)
    placeholders = module.graph.find_nodes(op="placeholder")
    if isinstance(module, TracedModule):
        named = name_arguments(module.convention.signature, args, kwargs)
        given = [named.get(name, _SAMPLE) for name in module.convention.inputs]
        given += [_SAMPLE] * (len(placeholders) - len(given))
        inputs = [
            metadata.stand_in(n) if x is _SAMPLE else x
            for n, x in zip(placeholders, given, strict=True)
        ]
    else:
        rest = placeholders[len(args) :]
        inputs += [kwargs.get(n.target, *n.args) for n in rest if n.target in kwargs or n.args]
    with torch.no_grad(), rng_preserved(), MetaTensorMode(), _Counter() as counter:
        _Propagation(module, counter).run(*inputs)
    return module


_SAMPLE = object()
_ARITHMETIC = ("norm", "softmax", "pool", "sum", "mean", "max", "min", "var", "std", "prod")


class _Counter(DispatchMode):
    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = structure.tensors_in((result, args))
        if tensors and tensors[0].is_meta:  # not the mode's work on its shadows
            if formula := flop_registry.get(func.overloadpacket):
                self.flops += formula(*args, **kwargs or {}, out_val=result)
            elif torch.Tag.pointwise in func.tags and "clone" not in func.__name__:
                self.flops += tensors[0].numel()
            elif any(word in func.__name__ for word in _ARITHMETIC):
                self.flops += (
                    structure.tensors_in(args)[0].numel() if structure.tensors_in(args) else 0
                )
        return result


class _Propagation(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, counter: _Counter) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._counter = counter

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        seen_by_the_mode = spellings.lookup(target) is not None
        return (target if seen_by_the_mode else shape_impl(target))(*args, **kwargs)

    def run_node(self, n: fx.Node) -> Any:
        operands = structure.tensors_in([self.env[operand] for operand in n.all_input_nodes])
        self._counter.flops = 0
        result = self._result(n, operands)
        with no_torch_function():
            tensors = structure.tensors_in(result)
            moves = n.op.startswith("call_") and bool(tensors)
            if n in facts.aliases or metadata.shares_memory(tensors, operands):
                moves = bool(self._counter.flops or metadata.traits(n) & Trait.WRITES)
            derived.info[n] = NodeInfo(
                tuple(map(_shaped, operands)),
                tuple(map(_shaped, tensors)) or (result,),
                self._counter.flops,
                sum(map(_bytes, operands)) if moves else 0,
                sum(map(_bytes, tensors)) if moves else 0,
            )
        return result

    def _result(self, node: fx.Node, operands: list[Tensor]) -> Any:
        is_check = metadata.traits(node) & Trait.RAISES
        if is_check and (node in facts.from_values or node.target is not acc_ops.guard):
            return None
        try:
            return super().run_node(node)
        except (TraceError, NotImplementedError) as error:
            return self._from_sample(node, error)
        except AccError:
            raise
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            if "data-dependent" in str(error) or "meta tensor" in str(error):
                return self._from_sample(node, error)
            raise misfit(node, error, [_shaped(operand) for operand in operands]) from error

    def _from_sample(self, node: fx.Node, error: Exception) -> Any:
        """What depends on data is taken to be as it was when the graph was traced."""
        if node not in facts.tensor_meta and node not in facts.value:
            raise TraceError(
                f"{metadata.target_name(node)} cannot run on meta tensors: {error}",
                facts.source.get(node),
                "give it a shape function with acc.meta.register_shape_impl",
            ) from error
        with no_torch_function():
            return metadata.stand_in(node)


def _shaped(tensor: Tensor) -> Shaped:
    return Shaped(tensor.shape, tensor.dtype)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
