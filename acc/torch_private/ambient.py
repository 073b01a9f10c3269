"""What other machinery of torch's is at work around a call, or inside one of its tensors."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _device

_KEYS = torch._C.DispatchKey
_STAND_INS = {
    "a zero tensor": _KEYS.ZeroTensor,
    "a tensor of torch.vmap": _KEYS.FuncTorchBatched,
    "a tensor of torch.func": _KEYS.FuncTorchGradWrapper,
    "a functionalized tensor": _KEYS.Functionalize,
}
_jit_state = torch._C._get_tracing_state
_dispatch_modes = torch._C._len_torch_dispatch_stack
_swap_frame_hook = torch._C._dynamo.eval_frame.set_eval_frame

without_dynamo = torch._disable_dynamo  # a decorator, which imports Dynamo on the first call


def is_under_dynamo() -> bool:
    """Whether Dynamo traces this frame, or has passed over it and would trace those it calls."""
    if torch.compiler.is_dynamo_compiling():
        return True
    _swap_frame_hook(hook := _swap_frame_hook(None))
    return hook is not None


def is_intercepted() -> bool:
    """Whether something expects to see each op: a tracer, a dispatch mode, forward-mode AD."""
    return bool(_dispatch_modes() or _jit_state() or forward_ad._current_level >= 0)


def is_making_a_graph() -> bool:
    """As `make_fx` does. Other dispatch modes only watch the ops that there are."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FUNCTIONAL))


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_transformed() -> bool:
    """Whether torch's functions mean something else now: under a mode or torch.func."""
    if torch._C._are_functorch_transforms_active():
        return True
    return bool(torch._C._len_torch_function_stack()) and not all(
        isinstance(mode, _device.DeviceContext) for mode in _function_modes()
    )


def default_devices() -> list[torch.device]:
    """Those that are set, innermost last. `torch.get_default_device` takes microseconds."""
    return [mode.device for mode in _function_modes() if isinstance(mode, _device.DeviceContext)]


def default_device() -> torch.device:
    """torch 2.9's own `get_default_device` fails once the default has been set to None."""
    return torch.get_default_device() if default_devices() else torch.device("cpu")


def set_default_device(device: torch.device) -> None:
    """The CPU needs no mode, and leaves torch as if no default had ever been set."""
    torch.set_default_device(None if device.type == "cpu" else device)
    if device.type == "cpu":
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def _function_modes() -> list[object]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def stand_in_kind(tensor: Tensor) -> str | None:
    """What a tensor is, if its elements are not where its sizes and strides say."""
    keys = torch._C._dispatch_keys(tensor)
    if keys.has(_KEYS.Python):
        return f"a {type(tensor).__name__}"
    return next((kind for kind, key in _STAND_INS.items() if keys.has(key)), None)
