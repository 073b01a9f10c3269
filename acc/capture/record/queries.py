"""Calls that ask about a tensor, or take its memory, and return no tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from acc import acc_ops
from acc.capture.python import syntax
from acc.capture.record import tracked
from acc.capture.record.interface import Recorder
from acc.ir import structure
from acc.ir.source import user_frame
from acc.torch_private import MODE_SWITCHES, SETTLED_QUERIES, qualified_op_name

# These become acc ops even when nothing else is normalized, since guards are built on them.
SIZES = frozenset("shape size numel nelement __len__ stride is_contiguous".split())
VALUES = frozenset(
    "item tolist equal allclose is_nonzero _assert sym_max sym_min sym_float "
    "__bool__ __int__ __float__ __index__ __contains__".split()
)
NEEDS_STRIDES = frozenset({"view", "view_as"})  # these fail where their op, reshape, copies

# The guards on the call settle these, so their answers are constants.
_RANK = frozenset("dim ndim ndimension".split())
_DTYPE = frozenset("dtype result_type element_size itemsize".split())
_SETTLED = SETTLED_QUERIES | frozenset(
    "device get_device layout names is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mkldnn "
    "is_nested is_sparse is_sparse_csr is_quantized is_floating_point is_complex is_signed "
    "is_conj is_inference is_leaf requires_grad grad grad_fn can_cast promote_types "
    "__dir__ __hash__".split()
)
_AS_TEXT = frozenset("__repr__ __format__".split())
_AS_MEMORY = frozenset(
    "numpy __array__ __dlpack__ __reduce_ex__ storage untyped_storage data_ptr".split()
)
_AUTOGRAD = frozenset("backward grad".split())


def answer(recorder: Recorder, func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """The result of a query, or NotImplemented if the call is not one."""
    tape = recorder.tape
    if name in MODE_SWITCHES:
        return func(*args, **kwargs)
    if name in _AUTOGRAD and func.__name__ == name:
        raise tape.refuse(
            "the model computes gradients, and acc compiles inference only",
            "put the module that does so in leaf_module_list",
        )
    if name == "requires_grad" and func.__name__ == "__set__":
        with recorder.paused():
            recorder.watch.backups.save_requires_grad(args[0])
    if name == "device" and recorder.on_meta:
        return torch.device("cpu")  # so that the graph is one for real inputs
    if name in _DTYPE or (name == "type" and len(args) == 1 and not kwargs):
        recorder.note_dtype_read()
    elif name in _RANK:
        if origin := tape.origin_of(args[0]):
            tape.node(origin)  # the rank of a squeezed tensor is guarded on first use
    elif name == "tolist" and args[0].dim():
        return _elements(recorder, args[0])
    elif name in _AS_TEXT:
        if not syntax.is_saying_something(user_frame()):
            pin_contents(recorder, args[0])
    elif name in _AS_MEMORY:
        _check_export(recorder, name, args[0])
    elif name not in _SETTLED and not (qualified_op_name(func) or "").startswith("profiler."):
        return NotImplemented
    with recorder.paused():
        return func(*tracked.plain(args), **tracked.plain(kwargs))


def _elements(recorder: Recorder, tensor: Tensor) -> Any:
    with recorder.resumed():
        hash(tensor.shape)  # the lists' lengths are Python's to see
    return acc_ops.tolist(input=tensor)


def _check_export(recorder: Recorder, name: str, tensor: Tensor) -> None:
    tape = recorder.tape
    if tape.is_computed(tensor) and tape.argument(tensor) in tape.from_inputs:
        raise tape.refuse(
            f"{name} takes a tensor that depends on an input out of torch, where what happens "
            "to it cannot be recorded",
            "use torch ops, or put the module in leaf_module_list",
        )
    if name in ("numpy", "__array__"):
        pin_contents(recorder, tensor)


def after_failure(recorder: Recorder, name: str, error: Exception, operands: Any) -> None:
    """The model may catch the error and go another way, so guard all that could cause it."""
    if isinstance(error, torch.linalg.LinAlgError):
        recorder.tape.refuse(
            f"the model's path depends on whether this call fails ({error})",
            "use the `_ex` form of the call, which returns a status",
        )
    for leaf in structure.leaves(operands):
        if isinstance(leaf, tracked.Number):
            leaf.pin()
        elif isinstance(leaf, Tensor) and recorder.tape.is_computed(leaf) and not leaf.is_nested:
            with recorder.resumed():
                hash(leaf.shape)
                if name in NEEDS_STRIDES:
                    hash(leaf.stride())
            if not (leaf.is_floating_point() or leaf.is_complex()):  # it may be an index
                pin_contents(recorder, leaf)


def pin_contents(recorder: Recorder, tensor: Tensor) -> None:
    if tensor.is_meta:
        return
    with recorder.paused():
        seen = tensor.detach().clone()
    recorder.name_constant(seen, "seen")
    bool(acc_ops.equal(input=tensor, other=seen))
