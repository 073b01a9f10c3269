"""The `GraphModule` that `trace` returns."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc.calls import autocast
from acc.calls.convention import Convention, Signature
from acc.capture.record import attributes, interface
from acc.capture.record.replay import replay
from acc.errors import UsageError
from acc.ir import codec, metadata, structure
from acc.torch_private import MODULE_TABLES, Convertible, own_tensors

_MODULE_STATE = frozenset(vars(nn.Module())) - {*MODULE_TABLES}


class TracedModule(Convertible, fx.GraphModule):
    """A graph, called as the model was. `convention` guards each call and rebuilds its result."""

    convention: Convention
    run_graph: Callable[..., Any]  # the generated code, without the guards on the call

    def __init__(self, graph: fx.Graph, objects: dict[str, Any], convention: Convention) -> None:
        super().__init__(nn.Module(), fx.Graph(), type(self).__mro__[1].__name__)
        attributes.install(self, objects)
        self.training = False
        self.convention = convention
        self.graph = graph

    def recompile(self) -> Any:
        code = super().recompile()
        cls: Any = type(self)  # fx makes a class for each instance
        cls.run_graph = cls.forward

        def forward(self: TracedModule, /, *args: Any, **kwargs: Any) -> Any:
            return self._guarded_call(args, kwargs)

        if hasattr(self, "convention"):
            own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            parameters = [own, *self.convention.signature.parameters.values()]
            forward.__signature__ = Signature(parameters, __validate_parameters__=False)  # type: ignore[attr-defined]
        cls.forward = forward
        return code

    def _guarded_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        convention = self.convention
        inputs, found = convention.enter(args, kwargs)
        recorder = interface.current()
        if recorder is None and not convention.autocast:
            outputs = self.run_graph(*inputs)
        else:
            with autocast.switched(convention.autocast, on=False):  # the casts are nodes
                outputs = (
                    replay(recorder.tape, self, inputs) if recorder else self.run_graph(*inputs)
                )
        return outputs if convention.returns_result else convention.leave(outputs, found)

    def objects(self) -> dict[str, Any]:
        """What the graph refers to, by path."""
        named = (n.target for n in self.graph.nodes if n.op in ("get_attr", "call_module"))
        return {str(path): metadata.fetch_attribute(self, path) for path in named}

    def __reduce__(self) -> Any:
        state = {name: value for name, value in vars(self).items() if name in _MODULE_STATE}
        parts = (codec.encode(self.graph), self.objects(), self.convention)
        return _restore, parts, state | {"meta": self.meta}

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedModule:
        restore, parts, state = self.__reduce__()
        twin = memo[id(self)] = restore(*copy.deepcopy(parts, memo))
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __copy__(self) -> TracedModule:
        twin = _restore(codec.encode(self.graph), self.objects(), self.convention.copy())
        twin.meta = dict(self.meta)
        return twin

    def before_conversion(self, fn: Callable[[Tensor], Tensor]) -> None:
        """The guards follow, and the model keeps its own weights."""
        convention = self.convention.copy()
        old = {(t.dtype, t.device) for t in (*self.parameters(), *self.buffers())}
        old |= {(p.dtype, p.device or torch.device("meta")) for p in convention.tensor_patterns()}
        probes = {
            (d, at): fn(torch.empty(0, dtype=d, device=at))
            for d, at in old
            if not metadata.is_quantized(d)
        }
        dtypes = {dtype: new.dtype for (dtype, _), new in probes.items() if new.dtype != dtype}
        devices = {
            device: new.device for (_, device), new in probes.items() if new.device != device
        }
        if not dtypes and not devices:
            return
        if dtypes and convention.dtype_read_at:
            raise UsageError(
                "the graph cannot change dtype, because the model read a dtype while it was traced",
                convention.dtype_read_at,
                "convert the model, then trace it",
            )

        self._stop_sharing()
        for pattern in convention.tensor_patterns():
            pattern.dtype = dtypes.get(pattern.dtype, pattern.dtype)
            pattern.device = devices.get(pattern.device, pattern.device)  # type: ignore[arg-type]
        for state in convention.state:
            state.slot = copy.deepcopy(state.slot)
            value = state.slot.get()
            state.slot.set(
                structure.map_leaves(value, lambda v: fn(v) if isinstance(v, Tensor) else v)
            )
        for node in self.graph.nodes:
            if isinstance(device := node.kwargs.get("device"), torch.device):
                node.update_kwarg("device", devices.get(device, device))
            if metadata.is_tensor(node) and (meta := metadata.of_tensor(node)).dtype in dtypes:
                metadata.set_described(node, meta._replace(dtype=dtypes[meta.dtype]))
        self.convention = convention
        self.recompile()

    def _stop_sharing(self) -> None:
        """torch converts a parameter in place, which would convert half of the model too."""
        twins = {
            id(parameter): nn.Parameter(parameter.data, parameter.requires_grad)
            for parameter in self.parameters()
        }
        shared = twins | {id(buffer): buffer for buffer in self.buffers()}
        for path, value in self.objects().items():
            if isinstance(value, nn.Module):
                self.set_submodule(path, copy.deepcopy(value, dict(shared)))
        for module in self.modules():
            for holder, name, tensor in own_tensors(module):
                holder[name] = twins.get(id(tensor), tensor)


def _restore(
    records: list[codec.NodeRecord], objects: dict[str, Any], convention: Convention
) -> TracedModule:
    return TracedModule(codec.decode(records), objects, convention)
