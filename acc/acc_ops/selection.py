"""Ops whose number of results depends on data, and those that passes write them with."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acc.ir.registry import acc_op, maps


@acc_op("argwhere")
def nonzero(*, input: Tensor) -> Tensor:
    return input.nonzero()


@maps("nonzero")
def _nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    if not as_tuple:
        return nonzero(input=input)
    places = nonzero(input=torch.atleast_1d(input))
    return tuple(places[:, dim] for dim in range(max(input.dim(), 1)))


@acc_op("nonzero_static")
def nonzero_static(*, input: Tensor, size: int, fill_value: int = -1) -> Tensor:
    return torch.nonzero_static(input, size=size, fill_value=fill_value)


@maps("masked_select")
def _masked_select(input: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    both = torch.where(mask, input, input)  # for its shape, with no guard on which is the larger
    return input.expand_as(both).flatten()[mask.expand_as(both).flatten()]


def _suppressed(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    importlib.import_module("torchvision")  # a saved model may be the first to need it
    kept: Tensor = torch.ops.torchvision.nms(boxes, scores, iou_threshold)
    return kept


@acc_op("torchvision.nms")
def nms(*, dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return _suppressed(dets, scores, iou_threshold)


@acc_op()
def nms_mask(*, dets: Tensor, order: Tensor, iou_threshold: float) -> Tensor:
    """Which of `dets[order]` are kept by `nms`, if their scores fall."""
    scores = -torch.arange(len(dets), dtype=torch.float64, device=dets.device).to(dets.dtype)
    kept = _suppressed(dets.index_select(0, order), scores, iou_threshold)
    return torch.zeros_like(order, dtype=torch.bool).index_fill(0, kept, True)


def float32_at_most(threshold: float) -> float:
    """`nms` compares with a double. A float32 is over that exactly if it is over this."""
    nearest = np.float32(threshold)
    return float(
        np.nextafter(nearest, -np.inf, dtype=np.float32) if float(nearest) > threshold else nearest
    )
