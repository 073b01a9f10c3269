"""Every use of torch's private API, so that a new torch release can break only this package.

What one area alone needs is in a file of its own, beside this one.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.vmap as _vmap
from torch import Tensor, nn
from torch.utils import _device, _python_dispatch, _pytree

no_torch_function = torch._C.DisableTorchFunction
with_torch_function = torch._C._EnableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
assertion = torch._assert
any_autocast = torch._C._is_any_autocast_enabled
addmm_activation = torch._addmm_activation  # a GEMM with cuBLAS's ReLU or GELU epilogue
NORM_LAYERS = (nn.modules.batchnorm._NormBase,)  # batch and instance norms of every rank
# In the error of `Subclass(...)` under any dispatch mode.
SUBCLASS_UNDER_A_MODE = "already associated to a python object"
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # in a module's `__dict__`
ScriptMethod = torch._C.ScriptMethod
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket

# The names of calls that a mode sees: those that ask what no call of a graph can change, and
# those that switch a mode of torch's own.
SETTLED_QUERIES = frozenset({"_version", "_has_compatible_shallow_copy_type", "_parse_to"})
MODE_SWITCHES = frozenset({"_set_grad_enabled", "_enter_autocast", "_exit_autocast"})

# (owner, name) of the calls into C++ that make up `torch.vmap`, which no mode sees.
VMAP_PRIMITIVES = [
    (_vmap, name)
    for name in (
        "_vmap_increment_nesting",
        "_add_batch_dim",
        "_remove_batch_dim",
        "_vmap_decrement_nesting",
    )
]
VMAP_SETUP = (_vmap, "lazy_load_decompositions")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode whose first use does not spend seconds importing Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Run without this mode, if it is the innermost."""
        if _python_dispatch._get_current_dispatch_mode() is not self:
            yield
            return
        with _python_dispatch._pop_mode_temporarily():
            yield


class Convertible(nn.Module):
    """A module that hears of `.to()`, `.half()` and their like."""

    def before_conversion(self, fn: Callable[[Tensor], Tensor]) -> None:
        """`fn` is about to be applied to each parameter and buffer."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.before_conversion(fn)
        return super()._apply(fn, recurse)


def without_torchs_own(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a function of `torch.nn.functional` that bear on its result."""
    return {name: value for name, value in kwargs.items() if name != "_stacklevel"}


def is_buffer_object(tensor: Tensor) -> bool:
    """Whether `nn.Buffer` made it."""
    return "_is_buffer" in vars(tensor)


def inside_vmap() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def unbatched(tensor: Tensor) -> Tensor:
    """Inside vmap, the tensor that holds the whole batch."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def global_hook_tables() -> list[dict[int, Any]]:
    """Of the hooks that apply to every module."""
    found = vars(nn.modules.module).items()
    return [
        table for name, table in found if name.startswith("_global_") and isinstance(table, dict)
    ]


def has_hooks(module: nn.Module) -> bool:
    everywhere = (
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_forward_pre_hooks,
    )
    return any((module._forward_hooks, module._forward_pre_hooks, *everywhere))


def compilation_off() -> contextlib.AbstractContextManager[Any]:
    """What `torch.compile` has wrapped runs as it was written. Dynamo is slow to import."""
    in_use = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return torch.compiler.set_stance("force_eager") if in_use else contextlib.nullcontext()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The same object for as long as the memory lives; None for sparse and batched tensors."""
    if not torch._C._has_storage(tensor) or torch._C._functorch.is_batchedtensor(tensor):
        return None
    return tensor.untyped_storage()


# A count of a tensor's in-place writes. It misses those through `.data`.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_module_state(value: Any) -> bool:
    """Whether an input of a Dynamo graph is a module's buffer, as opposed to an argument."""
    return bool(getattr(value, "_dynamo_static_input_type", None))


def overrides_torch_function(cls: type) -> bool:
    handler = getattr(cls, "__torch_function__", None)
    default = getattr(handler, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not default and handler is not torch._C._disabled_torch_function_impl


def overrides_dispatch(cls: Any) -> bool:
    """False for fake tensors, which stand for plain ones."""
    is_fake = issubclass(cls, torch._subclasses.FakeTensor)
    return not is_fake and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def qualified_op_name(function: Any) -> str | None:
    """`aten.add` for `torch.ops.aten.add` and its overloads; None for any other function."""
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    if not isinstance(packet, OpOverloadPacket):
        return None
    return str(packet._qualified_op_name.replace("::", "."))


def written_operands(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a dispatched op is about to change."""
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    names = [a.name for a in schema if a.alias_info is not None and a.alias_info.is_write]
    if given.get("training") and "running_mean" in given:  # batch norm's schemas do not say so
        names += ["running_mean", "running_var"]
    operands = _pytree.tree_leaves([given.get(name) for name in names])
    return [operand for operand in operands if isinstance(operand, Tensor)]


def register_as_dict(cls: type) -> None:
    """Let torch's tree utilities see through a subclass of dict."""
    _pytree.register_pytree_node(
        cls,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


def own_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """(holder, name, tensor) for the parameters, buffers and tensor attributes of one module."""
    holders: tuple[Any, ...] = (module._parameters, module._buffers, vars(module))
    for holder in holders:
        for name, value in list(holder.items()):
            if issubclass(type(value), Tensor):  # `isinstance` would run a `__class__` property
                yield holder, name, value


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module or function behind a `torch.compile` wrapper."""
    if isinstance(model, nn.Module):
        return model._modules.get("_orig_mod", model)  # type: ignore[return-value]
    return getattr(model, "_torchdynamo_orig_callable", model)


def native_library_path() -> str:
    """A library through which everything that torch links to can be looked up."""
    return str(torch._C.__file__)


def device_constructors() -> Any:
    """The functions that make a tensor from nothing, and take a `device`."""
    return _device._device_constructors()


def tf32_settings() -> tuple[str, str]:
    """How float32 products and convolutions are computed on a GPU: "tf32" if they are rounded."""
    precision_of: Any = torch._C._get_fp32_precision_getter  # the public flags raise if mixed
    return precision_of("cuda", "matmul"), precision_of("cuda", "conv")
