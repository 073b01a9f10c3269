"""Matching a state dict to the tensors that a graph refers to."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from acc.errors import UsageError
from acc.ir import metadata, structure
from acc.ir.source import Source
from acc.torch_private import storage_of
from acc.traced import TracedModule
from lowering.artifact.recipe import StateKeys


def state_keys(model: Callable[..., Any], captured: TracedModule) -> StateKeys:
    module = getattr(model, "__self__", model)
    if not isinstance(module, nn.Module):
        return StateKeys(obstacle="it is a function, which has no state dict")
    outputs = (node for node in captured.graph.nodes if metadata.is_tensor(node))
    if any(metadata.of_tensor(node).is_quantized for node in outputs):
        return StateKeys(obstacle="it is quantized, and its scales are part of the graph")
    try:
        state = module.state_dict(keep_vars=True)
    except Exception as error:  # a hook of the user's, which must not stop `lower`
        return StateKeys(obstacle=f"its state_dict() failed with {error!r}")

    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    obstacles = [
        f"{key} is not a parameter or a buffer" for key in state if id(state[key]) not in own
    ]
    tensors = {key: tensor for key, tensor in state.items() if id(tensor) in own}
    keys_at: dict[Any, list[str]] = {}
    for key, tensor in tensors.items():
        keys_at.setdefault(location(tensor), []).append(key)
    key_in = {storage_of(tensor): key for key, tensor in tensors.items()}

    of_path = {}
    for path, value in captured.objects().items():
        if isinstance(value, nn.Module) and value.state_dict():
            obstacles.append(f"{path} is a leaf module, which keeps its own weights")
        elif isinstance(value, Tensor) and (keys := keys_at.get(location(value))):
            of_path[path] = tuple(keys)
        elif isinstance(value, Tensor) and storage_of(value) in key_in:
            obstacles.append(f"{path} is a stored view of {key_in[storage_of(value)]}")
    for each in captured.convention.state:
        if any(location(tensor) in keys_at for tensor in structure.tensors_in(each.slot.get())):
            obstacles.append(f"its forward assigns to {each.slot.name}")
    used = {key for keys in of_path.values() for key in keys}
    return StateKeys(of_path, tuple(k for k in state if k not in used), next(iter(obstacles), None))


def location(tensor: Tensor) -> Any:
    if (storage := storage_of(tensor)) is None or tensor.is_nested:
        return id(tensor)
    return id(storage), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def replacements(
    keys: StateKeys,
    current: Mapping[str, Any],
    written: Collection[str],
    state_dict: Mapping[str, Any],
    *,
    strict: bool,
) -> dict[str, Tensor]:
    """The new tensor for each path. Those at the paths in `written` are copies."""
    if keys.obstacle:
        raise _refuse(f"the model: {keys.obstacle}", "load the weights into it, and lower it again")
    if not isinstance(state_dict, Mapping):
        raise _refuse(f"from a {type(state_dict).__name__}", "pass model.state_dict()")
    known = dict.fromkeys([*(key for tied in keys.of_path.values() for key in tied), *keys.unused])
    for key in state_dict:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "pass the same model's state dict"
            raise _refuse(f"{key!r}, which is not in the model's state dict", hint)

    found: dict[tuple[str, ...], Tensor] = {}
    for path, tied in keys.of_path.items():
        given = {
            key: _checked(key, state_dict[key], current[path]) for key in tied if key in state_dict
        }
        if not given:
            if strict:
                raise _refuse(f"without {tied[0]!r}", "pass strict=False to keep what is missing")
            continue
        (key, tensor), *others = given.items()
        for other, twin in others:
            if location(twin) != location(tensor) and not torch.equal(twin, tensor):
                raise _refuse(f"{key!r} and {other!r} apart: they are tied", "give one of them")
        found[tied] = _like(current[path], tensor, copy=path in written)
    return {path: found[tied] for path, tied in keys.of_path.items() if tied in found}


def _checked(key: str, new: Any, old: Tensor) -> Tensor:
    if not isinstance(new, Tensor) or new.is_meta:
        kind = "a meta tensor" if isinstance(new, Tensor) else f"a {type(new).__name__}"
        raise _refuse(f"{key!r} from {kind}", "pass tensors that have values")
    if (new.dtype, new.shape, new.layout) != (old.dtype, old.shape, old.layout):
        raise _refuse(
            f"{key!r}, which is {old.dtype} {list(old.shape)}, from {new.dtype} {list(new.shape)}",
            "convert it, or lower the new model",
        )
    return new.detach()


def _like(old: Tensor, new: Tensor, *, copy: bool) -> Tensor:
    """The graph was specialized to the old tensor's device and strides."""
    with torch.inference_mode(False), torch.no_grad():
        if old.layout != torch.strided:
            return new.to(old.device, copy=copy)
        if copy or (new.device, new.stride()) != (old.device, old.stride()):
            return torch.empty_like(old).copy_(new)
        return new


def _refuse(what: str, hint: str) -> UsageError:
    return UsageError(f"cannot refit {what}", Source.of_caller(), hint)
