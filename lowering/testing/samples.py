"""Small calls of every built-in acc op."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops, acc_utils
from acc.ir.registry import OPS, REQUIRED, Trait
from acc.torch_private import ambient

N = "N"  # the batch size, in the shape of an input
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0)


@dataclass(frozen=True)
class Drawn:
    """A tensor to draw. `below` bounds integers, and `finite` keeps NaN and infinity out."""

    shape: tuple[Any, ...]
    dtype: torch.dtype = torch.float32
    is_weight: bool = False
    below: int | None = None
    finite: bool = False
    then: Callable[[Tensor], Tensor] | None = None

    def draw(self, batch: int, generator: torch.Generator, special: bool) -> Tensor:
        """On torch's default device, with the same values on any."""
        with torch.device("cpu"):
            tensor = self._on_the_host(batch, generator, special)
        return tensor.to(ambient.default_device())

    def _on_the_host(self, batch: int, generator: torch.Generator, special: bool) -> Tensor:
        shape = [batch if size == N else size for size in self.shape]
        if self.dtype.is_floating_point:
            tensor = torch.randn(shape, generator=generator, dtype=self.dtype) * 2
            if special and not self.finite and tensor.numel() > 2 * len(_SPECIAL):
                places = torch.randperm(tensor.numel(), generator=generator)[: len(_SPECIAL)]
                tensor.view(-1)[places] = torch.tensor(_SPECIAL, dtype=self.dtype)
        else:
            low, high = (0, self.below) if self.below else (-9, 10)
            tensor = torch.randint(low, high, shape, generator=generator).to(self.dtype)
        return self.then(tensor) if self.then else tensor

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Sample:
    op: Callable[..., Any]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        return f"{OPS[self.op].name}({', '.join(f'{k}={v}' for k, v in self.kwargs.items())})"

    def _drawn(self, *, weights: bool) -> list[Drawn]:
        leaves: list[Any] = []
        fx.node.map_aggregate(self.kwargs, leaves.append)
        drawn = [x for x in leaves if isinstance(x, Drawn) and x.is_weight == weights]
        return drawn if drawn or weights else [Drawn((N,))]  # for its size alone

    @property
    def is_batched(self) -> bool:
        return any(N in drawn.shape for drawn in self._drawn(weights=False))

    def inputs(self, batch: int = 2, seed: int = 0, *, special: bool = False) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [drawn.draw(batch, generator, special) for drawn in self._drawn(weights=False)]

    def dynamic_shapes(self) -> list[dict[int, Any]]:
        batch = torch.export.Dim("batch", min=2, max=8)
        shapes = (drawn.shape for drawn in self._drawn(weights=False))
        return [{dim: batch for dim, size in enumerate(shape) if size == N} for shape in shapes]

    def model(self) -> Callable[..., Any]:
        """A function of the inputs that makes this call."""
        generator = torch.Generator().manual_seed(9)
        weights = [drawn.draw(0, generator, False) for drawn in self._drawn(weights=True)]
        # A trace watches all that `call` can reach, and `self` would reach the whole registry.
        op, template = self.op, self.kwargs
        is_view = bool(OPS[op].traits & (Trait.VIEW | Trait.MAYBE_VIEW))

        def call(*inputs: Tensor) -> Any:
            supply = {False: iter(inputs), True: iter(weights)}

            def supplied(x: Any) -> Any:
                if isinstance(x, Drawn):
                    return next(supply[x.is_weight])
                return inputs[0].shape[0] if x == N else x

            kwargs: Any = fx.node.map_aggregate(template, supplied)
            result = op(**kwargs)
            # No backend is asked for a view of an input that goes straight to the caller.
            if is_view:
                return result.clone() if isinstance(result, Tensor) else [x.clone() for x in result]
            return result

        return call


def x(*shape: Any, **options: Any) -> Drawn:
    return Drawn(shape, **options)


def w(*shape: Any, **options: Any) -> Drawn:
    return Drawn(shape, is_weight=True, **options)


def ints(*shape: Any, **options: Any) -> Drawn:
    return Drawn(shape, torch.int64, **options)


def mask(*shape: Any) -> Drawn:
    return Drawn(shape, torch.bool, below=2)


def samples_of(op: Callable[..., Any]) -> list[Sample]:
    return _table().get(op, [])


@functools.cache
def _table() -> dict[Callable[..., Any], list[Sample]]:
    table: dict[Callable[..., Any], list[Sample]] = {}
    for family in (_pointwise, _creation, _views, _indexing, _reductions, _layers, _quantized):
        for names, kwargs in family():
            for op in (getattr(acc_ops, name) for name in names.split()):
                table.setdefault(op, []).append(Sample(op, kwargs))
    return table


_Calls = Iterator[tuple[str, dict[str, Any]]]
_ROWS, _IMAGE = x(N, 5, 7), x(N, 4, 9, 8)


def _pointwise() -> _Calls:
    def taking(*parameters: str) -> str:
        built_in = (OPS[getattr(acc_ops, name)] for name in acc_ops.__all__)
        required = {
            op.name: [k for k, v in op.parameters.items() if v is REQUIRED]
            for op in built_in
            if op.traits & Trait.POINTWISE
        }
        return " ".join(
            n
            for n, given in required.items()
            if given == list(parameters) and "bitwise" not in n and n not in ("clamp", "gelu")
        )

    divisor = ints(7, then=lambda t: t.where(t != 0, 3))
    bitwise, dividing = (
        "bitwise_and bitwise_or bitwise_xor",
        "div floor_div trunc_div remainder fmod",
    )
    yield taking("input"), {"input": _ROWS}
    yield taking("input", "other"), {"input": _ROWS, "other": x(5, 1)}
    yield "abs neg sign relu sqrt exp logical_not bitwise_not", {"input": ints(N, 5)}
    yield (
        f"add sub mul maximum minimum eq lt {bitwise} {dividing}",
        {"input": ints(N, 7), "other": divisor},
    )
    yield f"add sub mul ge ne {dividing}", {"input": ints(N, 7), "other": -2.5}
    yield f"add mul maximum eq gt logical_xor {bitwise}", {"input": mask(N, 7), "other": mask(7)}
    shifts = "bitwise_left_shift bitwise_right_shift"
    yield shifts, {"input": ints(N, 7), "other": ints(7, then=lambda t: t * 8)}
    yield shifts, {"input": Drawn((N, 37), torch.int32), "other": 3}
    yield "celu", {"input": _ROWS, "alpha": -0.7}
    for weight in (0.3, 1, x(7, finite=True)):
        yield "lerp", {"input": _ROWS, "end": x(5, 1), "weight": weight}
    yield "add mul div", {"input": _ROWS, "other": N}
    yield "sub", {"input": 1, "other": _ROWS}
    yield "add mul", {"input": x(), "other": x(0, 3)}
    yield "gelu", {"input": x(N, 5, 7, finite=True)}  # torch's gelu(inf) depends on the processor
    yield "gelu", {"input": _ROWS, "approximate": "tanh"}
    yield "softplus", {"input": _ROWS, "beta": 2.0, "threshold": 3.0}
    yield "prelu", {"input": _ROWS, "weight": w(5)}
    for exponent in (2, 3, 0.5, -1.5, x(7)):
        yield "pow", {"input": _ROWS, "exponent": exponent}
    yield "clamp", {"input": _ROWS, "min": -1, "max": 0.5}
    yield "clamp", {"input": ints(N, 7), "max": x(7)}
    yield "where", {"condition": mask(7), "input": _ROWS, "other": -1}
    yield "where", {"condition": mask(7), "input": mask(N, 7), "other": mask(1)}
    yield "masked_fill", {"input": _ROWS, "mask": mask(5, 1), "value": -math.inf}
    yield "to_dtype", {"input": x(N, 7, finite=True), "dtype": torch.int32}
    yield "to_dtype", {"input": _ROWS, "dtype": torch.bool}
    yield "full_like", {"input": _ROWS, "fill_value": 3}
    yield "rand_like randn_like", {"input": _ROWS}
    yield "dropout", {"input": _ROWS, "p": 0.5}


def _creation() -> _Calls:
    yield "full", {"size": (N, 3), "fill_value": 1.5, "dtype": torch.float32}
    yield "full", {"size": (2,), "fill_value": N, "dtype": torch.int64}
    yield "arange", {"start": 0, "end": N, "step": 1}
    yield "arange", {"start": 9, "end": N, "step": -2, "dtype": torch.float32}
    yield "linspace", {"start": -1, "end": 2.5, "steps": N}
    yield "tensor", {"data": [[1, N], [N, -4]]}


def _views() -> _Calls:
    yield "clone contiguous detach flatten tril triu nonzero", {"input": _ROWS}
    yield "tril triu", {"input": _ROWS, "diagonal": -1}
    yield "laid_out", {"input": _ROWS, "order": (2, 0, 1)}
    yield "reshape", {"input": _ROWS, "shape": (7, -1)}
    yield "unflatten", {"input": _IMAGE, "dim": -1, "sizes": (2, -1)}
    yield "squeeze unsqueeze", {"input": x(N, 1, 3), "dim": -2}
    yield "permute", {"input": _ROWS, "permutation": (2, 0, 1)}
    yield "expand", {"input": x(N, 1, 3), "sizes": (4, -1, 5, 3)}
    yield "slice_tensor", {"input": _ROWS, "dim": -1, "start": -3, "stop": 0}
    yield "split", {"input": _ROWS, "split_size": 3, "dim": 2}
    yield "chunk", {"input": _ROWS, "chunks": 2, "dim": 1}
    yield "tuple_construct cat", {"tensors": [_ROWS, _ROWS]}
    yield "cat", {"tensors": [_ROWS, ints(N, 2, 7), x(0)], "dim": 1}
    yield "windows", {"input": _ROWS, "dimension": 1, "size": 2, "step": 2}
    yield "diagonal", {"input": _ROWS, "offset": 1, "dim1": 2, "dim2": 1}
    yield "view_as_complex", {"input": x(N, 3, 2)}
    yield "view_as_real", {"input": x(N, 3, 2, finite=True, then=torch.view_as_complex)}
    yield "tile", {"input": _ROWS, "dims": (2, 1, 1, 3)}
    yield "flip", {"input": _ROWS, "dims": (0, -1)}
    yield "roll", {"input": _ROWS, "shifts": (1, -9), "dims": (0, 2)}
    yield "roll", {"input": _ROWS, "shifts": (4,), "dims": ()}
    yield "repeat_interleave", {"input": _ROWS, "repeats": 2, "dim": 1}
    yield "repeat_interleave", {"input": _ROWS, "repeats": 3}
    yield "pad", {"input": _IMAGE, "pad": (1, -2, 0, 3), "value": 1.5}
    for mode in ("reflect", "replicate", "circular"):
        yield "pad", {"input": _IMAGE, "pad": (1, 2, 3, 0), "mode": mode}
    window = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
    yield "im2col", {"input": _IMAGE, **window}
    yield "col2im", {"input": x(N, 12, 30), "output_size": (9, 8), **window}


def _indexing() -> _Calls:
    every, rows, distinct = slice(None), ints(3, below=5), ints(5, then=torch.argsort)
    for idx in (
        (..., None, slice(1, None, 2)),
        (every, -1, slice(-99, 4)),
        (every, ints(2, 3, below=5, then=torch.neg)),
        (every, distinct, ints(1, below=7)),
        (ints(1, below=2), every, ints(1, 1, below=7)),
        (0, ints(below=5), None, distinct),
    ):
        yield "getitem", {"input": _ROWS, "idx": idx}
        yield "setitem", {"input": _ROWS, "idx": idx, "value": x()}
    yield "getitem", {"input": _ROWS, "idx": mask(N, 5)}
    yield "setitem", {"input": _ROWS, "idx": mask(N, 5), "value": 2}
    for places, value in (((ints(9, below=2), ints(1, below=5)), x(7)), ((mask(N, 5),), x())):
        yield "index_accumulate", {"input": _ROWS, "idx": places, "value": value}
    for size in (0, 9, 200):
        yield "nonzero_static", {"input": mask(N, 5, 7), "size": size, "fill_value": -2}
    if importlib.util.find_spec("torchvision"):
        boxes = {"dets": x(40, 4, then=lambda t: t.abs().cumsum(-1)), "iou_threshold": 0.2}
        yield "nms", {**boxes, "scores": x(40)}
        yield "nms_mask", {**boxes, "order": ints(40, then=torch.argsort)}
    yield "index_select", {"input": _ROWS, "dim": 1, "index": rows}
    yield "index_copy index_add", {"input": _ROWS, "dim": 1, "index": distinct, "source": _ROWS}
    yield "gather", {"input": _ROWS, "dim": -1, "index": ints(N, 4, 9, below=7)}
    spots = {"input": _ROWS, "dim": 1, "index": ints(N, 1, 6, below=5)}
    yield "scatter", {**spots, "src": _ROWS}
    yield "scatter", {**spots, "src": 2.0}
    yield (
        "scatter_reduce",
        {**spots, "index": ints(N, 4, 6, below=5), "src": _ROWS, "reduce": "sum"},
    )
    yield "masked_scatter", {"input": _ROWS, "mask": mask(7), "source": _ROWS}
    yield "one_hot", {"input": ints(N, 3, below=4), "num_classes": 4}
    yield "embedding", {"input": ints(N, 3, below=6), "weight": w(6, 4)}
    offsets = ints(4, below=9, then=lambda t: t.sort().values - t.min())
    for mode in ("sum", "mean", "max"):
        yield "embedding_bag", {"input": ints(N, 3, below=6), "weight": w(6, 4), "mode": mode}
        yield (
            "embedding_bag",
            {"input": ints(9, below=6), "weight": w(6, 4), "offsets": offsets, "mode": mode},
        )


def _reductions() -> _Calls:
    several = "sum mean amax amin any all logsumexp var std vector_norm linalg_norm"
    yield several, {"input": _ROWS, "dim": (0, -1), "keepdim": True}
    yield f"{several} prod max_dim_reduce min_dim_reduce", {"input": _ROWS, "dim": 1}
    yield "sum mean amax any var max_full_reduce min_full_reduce", {"input": _ROWS}
    yield (
        "sum amax cumsum max_dim_reduce",
        {"input": ints(N, 9, then=lambda t: t * 2**55 + 1), "dim": 1},
    )
    yield "sum amax any all cumsum max_dim_reduce", {"input": mask(N, 3), "dim": 1}
    for dim in (1, -1):
        yield "cumsum cumprod cummax softmax log_softmax", {"input": _ROWS, "dim": dim}
        yield "sort", {"input": _ROWS, "dim": dim, "descending": dim == 1, "stable": True}
        yield "topk", {"input": _ROWS, "k": 2, "dim": dim, "largest": dim == 1}
    yield "topk", {"input": ints(N, 9, below=3), "k": 1, "largest": False, "first": True}
    yield "searchsorted", {"sorted_sequence": w(6, then=torch.msort), "input": _ROWS}
    yield "histc", {"input": _ROWS, "bins": 4, "min": -2, "max": 2}
    for length, norm in ((1, None), (2, None), (63, "ortho"), (40, "forward"), (176, None)):
        yield "rfft_pairs", {"input": x(N, 5, length, finite=True), "norm": norm}
    yield "rfft_pairs", {"input": x(N, 30, finite=True), "window": w(30)}
    for p, points in ((2, 3), (2, 30), (1, 3), (0, 3), (1.5, 3), (math.inf, 3)):
        sets = {"input": x(N, 5, 7, finite=points > 3), "other": x(points, 7, finite=points > 3)}
        yield "cdist", {**sets, "p": p, "compute_mode": "use_mm_for_euclid_dist_if_necessary"}
    yield "fftn", {"input": x(N, 5, 7, finite=True), "s": (4, -1)}


def _layers() -> _Calls:
    relu: Any = ("relu", {})
    six = ("hardtanh", {"min_val": 0.0, "max_val": 6.0})
    yield "linear fused_linear", {"input": _ROWS, "weight": w(70, 7), "bias": w(70)}
    yield "linear", {"input": x(7), "weight": x(3, 7)}
    yield (
        "fused_linear",
        {
            "input": _ROWS,
            "weight": w(3, 7),
            "bias": None,
            "residual": x(N, 5, 3),
            "activation": relu,
        },
    )
    for left, right in (((N, 1, 5, 7), (3, 7, 2)), ((7,), (N, 7, 2)), ((N, 7), (7,))):
        yield "matmul", {"input": x(*left), "other": x(*right)}
    ends = ints(3, below=7, then=lambda t: t.sort().values.int())
    yield "grouped_mm", {"input": x(N, 7), "weight": w(3, 7, 5), "offs": ends}
    yield "einsum", {"equation": "...ij,jk->...ki", "operands": [_ROWS, x(7, 3)]}
    plain = {"bias": w(6), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
    yield "conv2d", {"input": _IMAGE, "weight": w(6, 4, 3, 3), **plain}
    for format in ("bf16", "int8"):
        yield "narrow_conv2d", {"input": _IMAGE, "weight": w(6, 4, 3, 3), **plain, "format": format}
        along = {name: value[:1] for name, value in plain.items() if isinstance(value, tuple)}
        line = {"input": x(N, 4, 9), "weight": w(6, 4, 3), **plain, **along}
        yield "narrow_conv1d", line | {"format": format}
        table = {"weight": w(6, 70), "format": format}
        yield "narrow_embedding", {"input": ints(N, 3, below=6), **table}
    for format in ("fp16", "bf16", "int8", "int4"):
        experts = {"input": x(N, 7, finite=True), "weight": w(3, 7, 5), "offs": ends}
        yield "narrow_grouped_mm", {**experts, "format": format}
        yield "narrow_linear", {"input": _ROWS, "weight": w(70, 7), "bias": w(70), "format": format}
        yield "rounded_weight", {"weight": x(70, 7), "format": format}
    yield (
        "fused_conv2d",
        {
            "input": _IMAGE,
            "weight": w(6, 4, 3, 3),
            **plain,
            "residual": x(N, 6, 9, 8),
            "activation": six,
        },
    )
    for axes in (1, 2, 3):
        image = x(N, 4, *(9, 8, 5)[:axes])
        window = {"stride": (2, 1, 1)[:axes], "padding": (1, 0, 1)[:axes]}
        spaced, kernel = {**window, "dilation": (1, 2, 1)[:axes]}, (3, 2, 2)[:axes]
        for groups in (1, 2):
            yield (
                f"conv{axes}d",
                {"input": image, "weight": w(6, 4 // groups, *kernel), **spaced, "groups": groups},
            )
        extra = {"bias": w(6), "groups": 2, "output_padding": (1, 0, 0)[:axes]}
        yield (
            f"conv_transpose{axes}d",
            {"input": image, "weight": w(4, 3, *kernel), **spaced, **extra},
        )
        for ceil_mode in (False, True):
            pool = {
                "input": x(N, 4, *(8, 8, 5)[:axes]),
                "kernel_size": kernel,
                "ceil_mode": ceil_mode,
            }
            yield f"max_pool{axes}d", {**pool, **spaced}
            yield f"avg_pool{axes}d", {**pool, **window}
            yield f"avg_pool{axes}d", {**pool, **window, "count_include_pad": False}
        for sides in ((1, 1, 1), (3, 4, 5), (4, 11, 2)):
            yield f"adaptive_avg_pool{axes}d", {"input": image, "output_size": sides[:axes]}
    yield "adaptive_max_pool2d", {"input": _IMAGE, "output_size": (2, 3)}
    smooth = x(N, 2, 9, 8, finite=True)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        for target in ({"size": (5, 13)}, {"scale_factor": 2.0}, {"scale_factor": 1.5}):
            yield "interpolate", {"input": smooth, "mode": mode, **target}
    yield (
        "interpolate",
        {"input": smooth, "mode": "bilinear", "size": (12, 3), "align_corners": True},
    )
    ways = itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"))
    for turn, (mode, padding_mode) in enumerate(ways):
        how = {"mode": mode, "padding_mode": padding_mode, "align_corners": turn % 2 == 1}
        image = x(N, 2 + 9 * (turn % 2), 4, 3, finite=True)
        yield "grid_sample", {"input": image, "grid": x(N, 3, 4, 2, finite=True), **how}
    yield "grid_sample", {"input": x(N, 5, 3, 4, 5), "grid": x(N, 2, 3, 4, 3, then=torch.sin)}
    affine = {"weight": w(4), "bias": w(4)}
    yield (
        "batch_norm",
        {"input": _IMAGE, "running_mean": w(4), "running_var": w(4, then=torch.abs), **affine},
    )
    yield "batch_norm", {"input": _IMAGE, "running_mean": None, "running_var": None}
    yield "instance_norm", {"input": _IMAGE, **affine}
    yield "group_norm", {"input": _IMAGE, "num_groups": 2, **affine}
    yield "layer_norm rms_norm", {"input": _ROWS, "normalized_shape": (7,), "weight": w(7)}
    yield "layer_norm rms_norm", {"input": _IMAGE, "normalized_shape": (9, 8)}
    query, key = x(N, 4, 5, 8, finite=True), x(N, 4, 6, 8, finite=True)
    for options in (
        {"is_causal": True},
        {"attn_mask": mask(5, 1), "scale": 0.3},
        {"attn_mask": mask(5, 1), "plain_softmax": True},
        {"attn_mask": x(N, 1, 5, 6, finite=True)},
        {
            "key": x(N, 2, 6, 8, finite=True),
            "value": x(N, 2, 6, 8, finite=True),
            "enable_gqa": True,
        },
    ):
        yield "scaled_dot_product_attention", {"query": query, "key": key, "value": key, **options}
    state = x(2, N, 3, finite=True)
    for name, rows, hx in (
        ("lstm", 12, (state, state)),
        ("gru", 9, state),
        ("rnn_tanh rnn_relu", 3, state),
    ):
        layers = {"has_biases": True, "num_layers": 1, "bidirectional": True, "batch_first": True}
        params = [w(rows, 7), w(rows, 3), w(rows), w(rows)] * 2
        yield name, {"input": x(N, 5, 7, finite=True), "hx": hx, "params": params, **layers}


def _quantized() -> _Calls:
    if not hasattr(torch, "quint8"):
        return

    def out_type(dtype: Any = None, **qparams: Any) -> Any:
        return acc_utils.build_raw_tensor_meta(
            dtype=dtype, qparams={"scale": 0.1, "zero_point": 120} | qparams
        )

    def quantize(tensor: Tensor) -> Tensor:
        return torch.quantize_per_tensor(tensor, 0.13, 60, torch.quint8)

    def quantize_weight(tensor: Tensor) -> Tensor:
        return torch.quantize_per_tensor(tensor / 8, 0.02, 0, torch.qint8)

    image, floats = x(N, 4, 6, 5, finite=True, then=quantize), x(N, 3, 4, finite=True)
    by_channel = out_type(torch.qint8, scale=[0.1, 0.2, 0.05], zero_point=[0, 1, -2], axis=1)
    yield "dequantize", {"input": image}
    for width in ("byte", "4bit"):
        table = w(6, 22, then=getattr(torch.ops.quantized, f"embedding_bag_{width}_prepack"))
        bags = {"weight": table, "indices": ints(N, 3, below=6)}
        yield f"embedding_bag_{width}_rowwise_offsets", bags
    yield "quantize_per_tensor", {"input": floats, "acc_out_ty": out_type(torch.quint8)}
    yield "quantize_per_channel", {"input": floats, "acc_out_ty": by_channel}
    yield "rescale_quantize_per_tensor", {"input": image, "acc_out_ty": out_type(torch.quint8)}
    yield (
        "rescale_quantize_per_channel",
        {"input": x(N, 3, finite=True, then=quantize), "acc_out_ty": by_channel},
    )
    result = {"input": image, "acc_out_ty": out_type()}
    yield "quantized_hardswish", result
    yield "quantized_cat", {"tensors": [image, image], "dim": 1, "acc_out_ty": out_type()}
    yield "quantized_add quantized_mul", {**result, "other": image}
    yield "quantized_linear", {**result, "weight": w(3, 5, then=quantize_weight), "bias": w(3)}
    dynamic = {"input": floats, "weight": w(3, 4, then=quantize_weight), "bias": w(3)}
    yield "quantized_dynamic_linear", {**dynamic, "reduce_range": True}

    def whole(tensor: Tensor) -> Tensor:
        return (tensor * 60).round().clamp(-128, 127)

    steps = {"input": x(N, 4, 6, 5, finite=True, then=whole), "zero": 128}
    window = {"stride": (1, 2), "padding": (1, 0), "dilation": (1, 1)}
    yield "whole_linear", {**steps, "weight": w(3, 5, then=whole)}
    yield "whole_conv2d", {**steps, "weight": w(3, 4, 3, 2, then=whole), **window}
    geometry = {**window, "groups": 1}
    yield (
        "quantized_conv2d",
        {**result, "weight": w(3, 4, 3, 2, then=quantize_weight), "bias": w(3), **geometry},
    )
    statistics = {"running_mean": w(4), "running_var": w(4, then=torch.exp), "eps": 1e-5}
    yield "quantized_batch_norm2d", {**result, **statistics, "weight": w(4), "bias": w(4)}
