"""Ops whose result shares, or may share, memory with their input."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from acc.acc_ops._arguments import Dims, Ints, axis, number, variadic
from acc.ir.registry import Trait, acc_op, maps


@acc_op(traits=Trait.MAYBE_VIEW)
def reshape(*, input: Tensor, shape: Ints) -> Tensor:
    return input.reshape(shape)


@maps("reshape", "view", "aten._unsafe_view")
def _reshape(input: Tensor, *sizes: Any, shape: Any = None, size: Any = None) -> Any:
    if sizes and isinstance(sizes[0], torch.dtype):
        return NotImplemented
    return reshape(input=input, shape=variadic(sizes, shape, size))


@maps("reshape_as", "view_as")
def _reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshape(input=input, shape=tuple(other.shape))


@acc_op("flatten", traits=Trait.MAYBE_VIEW)
def flatten(*, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return input.flatten(start_dim, end_dim)


@acc_op("unflatten", traits=Trait.VIEW)
def unflatten(*, input: Tensor, dim: int, sizes: Ints) -> Tensor:
    return input.unflatten(dim, sizes)


@acc_op(traits=Trait.VIEW | Trait.VARIABLE_RANK)
def squeeze(*, input: Tensor, dim: Dims = None) -> Tensor:
    return input.squeeze() if dim is None else input.squeeze(dim)


@maps("squeeze")
def _squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    return squeeze(input=input, dim=dims[0] if len(dims) == 1 else dims or dim)


@acc_op("unsqueeze", traits=Trait.VIEW)
def unsqueeze(*, input: Tensor, dim: int) -> Tensor:
    return input.unsqueeze(dim)


@maps("torch.atleast_1d")
def _atleast_1d(input: Any) -> Any:
    return _at_least(input, 1)


@maps("torch.atleast_2d")
def _atleast_2d(input: Any) -> Any:
    return _at_least(input, 2)


def _at_least(input: Any, rank: int) -> Any:
    if not isinstance(input, Tensor):
        return NotImplemented
    while input.dim() < rank:
        input = input.unsqueeze(0)
    return input


@acc_op(traits=Trait.VIEW)
def permute(*, input: Tensor, permutation: Ints) -> Tensor:
    return input.permute(permutation)


@maps("permute")
def _permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    permutation = tuple(axis(dim, input.dim()) for dim in variadic(order, dims))
    return permute(input=input, permutation=permutation)


@maps("transpose", "swapdims", "swapaxes")
def _transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = axis(dim0, input.dim()), axis(dim1, input.dim())
    order = tuple({a: b, b: a}.get(dim, dim) for dim in range(input.dim()))
    return permute(input=input, permutation=order)


@maps("Tensor.T")
def _reverse_dims(input: Tensor) -> Tensor:
    return permute(input=input, permutation=tuple(reversed(range(input.dim()))))


@maps("t")
def _t(input: Tensor) -> Any:
    return _reverse_dims(input) if input.dim() <= 2 else NotImplemented


@maps("Tensor.mT")
def _matrix_transpose(input: Tensor) -> Any:
    return _transpose(input, -2, -1) if input.dim() >= 2 else NotImplemented


@maps("movedim", "moveaxis")
def _movedim(input: Tensor, source: Any, destination: Any) -> Any:
    rank = input.dim()
    sources, places = ([axis(d, rank) for d in variadic((v,))] for v in (source, destination))
    if not rank or not len(sources) == len(places) == len(set(sources)) == len(set(places)):
        return NotImplemented
    moved = dict(zip(places, sources, strict=True))
    rest = (dim for dim in range(rank) if dim not in sources)
    order = tuple(moved[place] if place in moved else next(rest) for place in range(rank))
    return permute(input=input, permutation=order)


@acc_op(traits=Trait.VIEW)
def expand(*, input: Tensor, sizes: Ints) -> Tensor:
    return input.expand(sizes)


@maps("expand", "broadcast_to")
def _expand(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    return expand(input=input, sizes=variadic(sizes, size))


@maps("expand_as")
def _expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input=input, sizes=tuple(other.shape))


@maps("torch.meshgrid")
def _meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    vectors = list(tensors[0] if isinstance(tensors[0], tuple | list) else tensors)
    vectors = [vector if vector.dim() else vector[None] for vector in vectors]
    if any(vector.dim() != 1 or vector.dtype != vectors[0].dtype for vector in vectors):
        return NotImplemented
    if indexing not in (None, "ij", "xy"):
        return NotImplemented
    places = list(range(len(vectors)))
    if indexing == "xy":
        places[:2] = reversed(places[:2])
    shape = [vectors[place].shape[0] for place in places]
    return tuple(
        vector[tuple(slice(None) if dim == place else None for dim in range(len(shape)))].expand(
            shape
        )
        for vector, place in zip(vectors, places, strict=True)
    )


@acc_op(traits=Trait.VIEW)
def slice_tensor(
    *, input: Tensor, dim: int, start: int, stop: int, extent: int | None = None
) -> Tensor:
    """`start:stop` along `dim`. It must fit, and the dim's size must be `extent`, if given."""
    if extent is not None and input.shape[dim] != extent:
        raise RuntimeError(
            f"split sizes must sum to {input.shape[dim]} (the size of dim {dim}), not {extent}"
        )
    return input.narrow(dim, start, stop - start)


@maps("narrow")
def _narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    start = number(start)
    return slice_tensor(input=input, dim=dim, start=start, stop=start + length)


@acc_op(traits=Trait.VIEW | Trait.VARIABLE_LENGTH)
def split(*, input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    return torch.split(input, split_size, dim)


@acc_op("chunk", traits=Trait.VIEW | Trait.VARIABLE_LENGTH)
def chunk(*, input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return input.chunk(chunks, dim)


@acc_op(traits=Trait.VIEW)
def tuple_construct(*, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensors)


@maps("split", "split_with_sizes")
def _split(input: Tensor, split_size: Any, dim: int = 0) -> Any:
    if not isinstance(split_size, tuple | list):
        return split(input=input, split_size=number(split_size), dim=dim)
    edges = [0, *itertools.accumulate(map(number, split_size))]
    parts = [
        slice_tensor(input=input, dim=dim, start=start, stop=stop, extent=edges[-1])
        for start, stop in itertools.pairwise(edges)
    ]
    return tuple_construct(tensors=tuple(parts))


@maps("tensor_split")
def _tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> Any:
    cuts = indices_or_sections
    if isinstance(cuts, Tensor):
        cuts = cuts.tolist()
    if not input.dim() or (isinstance(cuts, int) and cuts <= 0):
        return NotImplemented
    if isinstance(cuts, int):
        length, longer = divmod(input.shape[dim], cuts)
        cuts = [i * length + torch.sym_min(i, longer) for i in range(1, cuts)]
    return tuple(_slice(input, dim, a, b) for a, b in itertools.pairwise([None, *cuts, None]))


@maps("select")
def _select(input: Tensor, dim: int, index: int) -> Any:
    return input[_along(input, dim, index)]


def _along(input: Tensor, dim: int, entry: int | slice) -> tuple[int | slice, ...]:
    return (*(slice(None),) * axis(dim, input.dim()), entry)


@maps("aten.slice")
def _slice(input: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return input[_along(input, dim, slice(start, end, step))]


@maps("unbind")
def _unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(_select(input, dim, index) for index in range(input.shape[dim]))


@acc_op("Tensor.unfold", "aten.unfold", traits=Trait.VIEW)
def windows(*, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return input.unfold(dimension, size, step)


@acc_op("diagonal", traits=Trait.VIEW)
def diagonal(*, input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return input.diagonal(offset, dim1, dim2)


@acc_op("as_strided", traits=Trait.VIEW | Trait.READS_STRIDES)
def as_strided(
    *, input: Tensor, size: Ints, stride: Ints, storage_offset: int | None = None
) -> Tensor:
    return input.as_strided(size, stride, storage_offset)


@acc_op("view_as_real", traits=Trait.VIEW)
def view_as_real(*, input: Tensor) -> Tensor:
    return torch.view_as_real(input)


@acc_op("view_as_complex", traits=Trait.MAYBE_VIEW)
def view_as_complex(*, input: Tensor) -> Tensor:
    """A copy where the pairs are not adjacent, so that a pass is free to change the layout."""
    adjacent = input.stride(-1) == 1 and not any(stride % 2 for stride in input.stride()[:-1])
    return torch.view_as_complex(
        input if adjacent else input.clone(memory_format=torch.contiguous_format)
    )


@maps("real")
def _real(input: Tensor) -> Any:
    if not input.is_complex():
        return input
    return NotImplemented if input.is_conj() else view_as_real(input=input)[..., 0]


@acc_op("detach", "Tensor.data", "aten.alias", traits=Trait.VIEW)
def detach(*, input: Tensor) -> Tensor:
    return input.detach()


@maps("Tensor.requires_grad_")
def _requires_grad(input: Tensor, requires_grad: bool = True) -> Tensor:
    return input


@acc_op("contiguous", traits=Trait.MAYBE_VIEW)
def contiguous(
    *, input: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    return input.contiguous(memory_format=memory_format)


@acc_op()
def laid_out(*, input: Tensor, order: Ints) -> Tensor:
    """A dense copy whose dims lie in memory in this order, outermost first."""
    empty = torch.empty_permuted(input.shape, order, dtype=input.dtype, device=input.device)
    return empty.copy_(input)


@acc_op(traits=Trait.MAYBE_VIEW)
def to_dtype(*, input: Tensor, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """`input` itself if it has the dtype and the device already. None keeps either."""
    return input.to(device=device, dtype=dtype)


@maps("to")
def _to(input: Tensor, *targets: Any, **options: Any) -> Any:
    flags = [target for target in targets if isinstance(target, bool)]
    options |= dict(zip(("non_blocking", "copy"), flags, strict=False))
    for target in (*targets, options.pop("other", None), options.pop("tensor", None)):
        if isinstance(target, Tensor):
            options |= {"dtype": target.dtype, "device": target.device}
        elif isinstance(target, torch.dtype | type):
            options["dtype"] = target
        elif target is not None and not isinstance(target, bool):
            options["device"] = target
    if options.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    result = to_dtype(input=input, dtype=options.get("dtype"), device=options.get("device"))
    return result.clone() if options.get("copy") else result


@maps("type_as")
def _type_as(input: Tensor, other: Tensor) -> Tensor:
    return to_dtype(input=input, dtype=other.dtype, device=other.device)


@maps("Tensor.type")
def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if isinstance(dtype, torch.dtype):
        return to_dtype(input=input, dtype=dtype)
    if getattr(dtype, "__module__", None) == "torch":  # torch.FloatTensor and its like
        return to_dtype(input=input, dtype=dtype.dtype, device="cpu")
    return NotImplemented


@maps("Tensor.cpu")
def _cpu(input: Tensor) -> Tensor:
    return to_dtype(input=input, device="cpu")


def _map_cast(method: str, dtype: torch.dtype) -> None:
    def cast(input: Tensor) -> Tensor:
        return to_dtype(input=input, dtype=dtype)

    maps(f"Tensor.{method}")(cast)


for _method in ("float", "double", "half", "bfloat16", "long", "int", "short", "bool"):
    _map_cast(_method, getattr(torch, _method))
_map_cast("byte", torch.uint8)
_map_cast("char", torch.int8)
